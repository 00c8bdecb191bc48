"""The `export` command: an output folder's results in the forms that other tools read."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from pipeline.core.destination import check_replaceable, replacing_only_ours
from pipeline.core.errors import InputError
from pipeline.core.output_folder import EXPORTED, LAST_GOOD, MANIFEST, STEPS, WORK
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import FIELDS, given_values
from pipeline.data.forms import PREPROCESSING_OPTIONS, TEXT_OPTIONS
from pipeline.release.export_guard import check_exportable, note_exports, was_exported
from pipeline.release.exporters import EXPORT_FORMATS, ExportOptions
from pipeline.release.manifest import load_manifest
from pipeline.release.workspace import Workspace
from pipeline.stages.export_gate import GATE_OPTIONS, VALIDATION_OPTIONS, ExportOutcome
from pipeline.stages.export_servers import SERVER_FORMATS, export_for_server
from pipeline.stages.given import check_data_options
from pipeline.verify.report.schema import reaches

THRESHOLD_OPTIONS = (
    *("calib", "max_samples", "images", "skip_corrupt", "method", "percentile", "calibrator", "device"),
    *PREPROCESSING_OPTIONS,
    *TEXT_OPTIONS,
)
READ_BY_FORMAT: dict[str, Collection[str]] = {
    **dict.fromkeys(("trt-cache", "thresholds", "thresholds-onnx"), THRESHOLD_OPTIONS),
    "ultralytics": (),
    "triton": ("classes",),
    "triton-served": (*VALIDATION_OPTIONS, *GATE_OPTIONS, "device"),
    "triton-python": ("classes",),
    "deepstream": (*VALIDATION_OPTIONS, *GATE_OPTIONS, "device"),
}
# What a verdict means. A recipe that says otherwise describes another release than the one in the folder.
SETTLED_BY_THE_GATE = (*PREPROCESSING_OPTIONS, *GATE_OPTIONS, "task", "layout", "min_int8", "serve")


def export_command(
    folder: Path, format: str, out: Path | None, recipe: Recipe, flags: Collection[str] = (), name: str | None = None
) -> ExportOutcome:
    """Writes one of the export formats from an output folder. `flags` names the options that are not from --config."""
    if format not in (formats := (*EXPORT_FORMATS, *SERVER_FORMATS)):
        raise InputError(f"There is no export format {format!r}. Choose one of {', '.join(formats)}.")
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give one that `run` or `quantize` wrote.")
    check_export_options(folder, format, recipe, flags)
    check_data_options(recipe)
    if name is not None and not format.startswith("triton"):
        raise InputError(f"--name names a model in Triton, and has no effect on --format {format}. Drop it.")
    if format in SERVER_FORMATS:
        return export_for_server(folder, format, out, name, recipe)
    file_name, export = EXPORT_FORMATS[format]
    path = folder / file_name if out is None else out / file_name if out.is_dir() else out
    inside = path.parent.resolve() == folder.resolve()
    if any(path.resolve() == (folder / own).resolve() for own in (*STEPS, EXPORTED)):
        raise InputError(f"{path} belongs to the release that is being exported. Give --out another name.")
    if any(path.resolve().is_relative_to((folder / own).resolve()) for own in (LAST_GOOD, WORK)):
        raise InputError(f"{path} is in a part of {folder} that later runs replace. Choose another --out.")
    options, is_ours = recipe.view(ExportOptions), partial(was_exported, folder)
    if inside:
        with Workspace(folder) as ws:  # so that the export goes when the release is replaced
            check_exportable(folder)
            note = export(folder, ws.path(path.name), options)
            if path.name != file_name:  # under our own name, a user's file is kept in replaced/
                check_replaceable(path, ws.path(path.name), is_ours)
            ws.publish(exports=True)
    else:
        check_exportable(folder)
        with replacing_only_ours(path, is_ours) as scratch:
            note = export(folder, scratch, options)
            written = [path.with_name(file.name) for file in scratch.parent.iterdir()]
        note_exports(folder, written)
    return ExportOutcome(path, note)


def check_export_options(folder: Path, format: str, recipe: Recipe, flags: Collection[str]) -> None:
    """Refuses `flags` that the format does not read, and a recipe that the release does not meet.

    A recipe is shared with the other commands, so its options for their stages are left to them.
    """
    read = READ_BY_FORMAT[format]
    for name in flags:
        if name in FIELDS and name not in read:
            raise InputError(f"--{name.replace('_', '-')} has no effect on --format {format}. Drop it.")
    manifest = load_manifest(folder / MANIFEST) if (folder / MANIFEST).is_file() else None
    if "require" in recipe.given_options and not (manifest and reaches(manifest.evidence, recipe.require)):
        found = f"its evidence is {manifest.evidence}" if manifest else "it has no verdict"
        raise InputError(f"The recipe requires {recipe.require}, and for {folder} {found}. Run `verify` with it first.")
    if manifest is None:
        return
    for name, value in given_values(recipe, *SETTLED_BY_THE_GATE).items():
        recorded = manifest.recipe.get(name)
        if name not in read and value != recorded:
            verified = "without it" if recorded is None else f"with {recorded}"
            raise InputError(
                f"The recipe has {name} = {value}, but {folder} was verified {verified}, and --format {format} "
                "cannot change that. Run `verify` with this recipe first, or leave out --config."
            )
