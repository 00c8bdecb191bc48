"""The calibration stage: statistics for the tensors asked for, running the data only for those not yet seen."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.calibrators.observe import observe
from pipeline.core.errors import InputError
from pipeline.core.files import hash_values
from pipeline.core.model import Model
from pipeline.core.model_file import load_model, save_model
from pipeline.core.progress import log
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import recipe_values
from pipeline.core.runner import before_plugins
from pipeline.core.samples import Source
from pipeline.core.stats import Stats, StatsFile, load_stats_file, save_stats_file
from pipeline.data.sources import hold_back, open_source
from pipeline.qdq.layer import Layer
from pipeline.qdq.prepare import prepare
from pipeline.release.layout import FLOAT_MODEL, STATS
from pipeline.release.versions import library_versions
from pipeline.release.workspace import Workspace

Part = tuple[Source, list[str]]  # samples, and the tensors to observe on them


@dataclass(frozen=True)
class Calibrated:
    path: Path
    samples: int
    tensors: int
    passed: bool = True

    def summary(self) -> str:
        return (
            f"Observed {self.tensors} tensors on {self.samples} samples: {self.path}\n"
            "`quantize` into the same folder uses these statistics, with any --method."
        )


def calibrate_command(model_path: Path, out: Path, recipe: Recipe) -> Calibrated:
    source = load_model(model_path)
    data = open_calibration(source, recipe)
    model = prepare(source).model
    with Workspace(out, inputs=[model_path]) as ws:
        stats = statistics(ws, source, model, [(part, float_tensors(model)) for part in hold_back(data)], recipe)
        save_stats_file(stats, ws.path(STATS))
        save_model(source, ws.path(FLOAT_MODEL))
        ws.publish()
    return Calibrated(out / STATS, len(data), len(stats.merged().tensors))


def open_calibration(model: Model, recipe: Recipe) -> Source:
    if recipe.calib is None:
        raise InputError("There is no calibration data. Give --calib DATA: real inputs, like those of deployment.")
    source: Source = open_source(recipe.calib, model, recipe, "calib", labels=False)
    return source.spread(recipe.max_samples) if recipe.max_samples else source


def float_tensors(model: Model) -> list[str]:
    """All that ONNX Runtime can compute."""
    runnable = before_plugins(model)
    return [
        name for name in (*(spec.name for spec in runnable.inputs), *runnable.producer) if runnable.specs[name].is_float
    ]


def statistics(ws: Workspace, source: Model, model: Model, parts: list[Part], recipe: Recipe) -> StatsFile:
    """Stages stats.npz. The held-back samples are a part of their own, so that either effort can reuse the file."""
    axes = {layer.data: layer.data_axis for node in model.nodes if (layer := Layer.of(model, node))}
    keyed = {
        hash_values(source.digest, data.fingerprint(), recipe.device, library_versions()): (
            data,
            {name: axes.get(name) for name in tensors},
        )
        for data, tensors in parts
        if len(data)
    }

    def run() -> None:
        earlier = _earlier_parts(ws.out / STATS)
        seen = [_completed(earlier.get(key, Stats(key)), model, *part, recipe) for key, part in keyed.items()]
        save_stats_file(StatsFile(seen), ws.path(STATS))

    ws.cached("calibrate", [[key, wanted] for key, (_, wanted) in keyed.items()], run)
    return replace(load_stats_file(ws.path(STATS)), origin=origin_of(recipe))


def origin_of(recipe: Recipe) -> dict[str, object]:
    """The options that open the calibration data again from any working folder."""
    paths = {name: value.absolute() for name in ("calib", "classes", "images") if (value := getattr(recipe, name))}
    return recipe_values(replace(recipe, **paths), "calib", "data")


def _earlier_parts(path: Path) -> dict[str, Stats]:
    with suppress(InputError):  # a damaged file is simply made again
        return {part.key: part for part in load_stats_file(path).parts}
    return {}


def _completed(known: Stats, model: Model, data: Source, axes: Mapping[str, int | None], recipe: Recipe) -> Stats:
    missing = {name: axis for name, axis in axes.items() if name not in known.tensors}
    if known.samples and not missing:
        log.info("Reusing the statistics of %d samples", known.samples)
        return known
    log.info("Calibrating on %d samples", len(data))
    seen = observe(model, missing, data, recipe)
    return replace(seen, key=known.key, tensors={**known.tensors, **seen.tensors})
