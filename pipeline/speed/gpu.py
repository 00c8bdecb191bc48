"""A GPU's data-sheet figures, from a built-in or a user's TOML file."""

import re
from pathlib import Path

from pydantic import ValidationError

from pipeline.core.errors import InputError, MachineError
from pipeline.core.formats import check_version, describe_invalid, read_toml
from pipeline.core.speed_records import GpuSpec
from pipeline.execution import machine

BUILT_IN_GPUS = Path(__file__).with_name("gpus")
# Assumed where none is named or found: they are common, and some of the fitted engines ran on the first.
REFERENCE_GPU, REFERENCE_FP8_GPU = "rtx3090", "rtx4090"


def load_gpu(name: str) -> GpuSpec:
    """Returns the GPU that --gpu names: a built-in one, a TOML file, or with "auto" this machine's."""
    known = {path.stem: path for path in sorted(BUILT_IN_GPUS.glob("*.toml"))}
    choices = f"Choose one of {', '.join(known)}, or give a TOML file with its data-sheet figures."
    if name == "auto":
        found = machine.find_gpu()
        if isinstance(found, str):
            raise MachineError(f"--gpu auto finds no GPU: {found}. {choices}")
        spec, is_exact = gpu_spec_for(found)
        if not is_exact:
            raise MachineError(f"--gpu auto finds {found}, for which there are no figures. {choices}")
        return spec
    by_letters = {_letters(stem): path for stem, path in known.items()}
    path = by_letters.get(_letters(name), Path(name))
    if not path.is_file():
        for stem in known:
            if _letters(name).endswith(_letters(stem)) or _letters(name) == stem.removeprefix("rtx"):
                choices = f"Did you mean --gpu {stem}?"  # as for 4090 or "NVIDIA A100"
        raise InputError(f"There is no GPU {name!r}. {choices}")
    return _read_gpu(path)


def gpu_spec_for(gpu: machine.Gpu) -> tuple[GpuSpec, bool]:
    """Returns a GPU's figures and True, or those of a middling GPU of its architecture and False."""
    specs = sorted(map(_read_gpu, sorted(BUILT_IN_GPUS.glob("*.toml"))), key=lambda spec: spec.bandwidth_gbs)
    for spec in specs:
        if gpu.name.lower().endswith(tuple(name.lower() for name in spec.driver_names)):
            return spec, True
    alike = [spec for spec in specs if spec.capability == gpu.capability]
    return alike[len(alike) // 2] if alike else load_gpu(REFERENCE_GPU), False


def built_in_name(gpu: GpuSpec) -> str | None:
    """Returns the name by which --gpu knows this GPU, or None for a user's own."""
    for path in sorted(BUILT_IN_GPUS.glob("*.toml")):
        if _read_gpu(path).title == gpu.title:
            return path.stem
    return None


def _letters(name: str) -> str:
    """Lets "RTX 3090" and "orin_nx" stand for rtx3090 and orin-nx."""
    return re.sub(r"[ _-]", "", name.lower())


def _read_gpu(path: Path) -> GpuSpec:
    values = read_toml(path)
    check_version(values, GpuSpec.model_fields["version"].default, path, "GPU file")
    if isinstance(values.get("compute_capability"), float):
        values["compute_capability"] = str(values["compute_capability"])
    try:
        return GpuSpec.model_validate({"title": path.stem, **values})
    except ValidationError as error:
        raise InputError(f"GPU file {path}: {describe_invalid(error, GpuSpec.model_fields)}") from error
