"""The formats in which other tools read an output folder's results."""

from collections.abc import Callable
from pathlib import Path

from onnx import helper

from pipeline.calibrators.threshold_file import METADATA_KEY, thresholds_json
from pipeline.calibrators.trt_cache import cache_text
from pipeline.core.errors import InputError
from pipeline.core.files import write_atomic
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import load_model, save_model
from pipeline.core.output_folder import ENGINES, FLOAT_MODEL, MANIFEST, MODEL
from pipeline.execution.engine_file import with_ultralytics_header
from pipeline.release.export_guard import check_engine_is_current
from pipeline.release.privacy import public_model
from pipeline.release.tensor_thresholds import ExportOptions, every_threshold

# Writes the file from the folder, and returns a sentence on what it holds.
Exporter = Callable[[Path, Path, ExportOptions], str]


def _float_thresholds(folder: Path, options: ExportOptions) -> tuple[Model, dict[str, float], str]:
    """Returns the float model, its thresholds in execution order, and a summary sentence."""
    if not (folder / FLOAT_MODEL).is_file():
        raise InputError(f"{folder} has no {FLOAT_MODEL}. Give a folder that `run`, `quantize` or `calibrate` wrote.")
    model, known = load_model(folder / FLOAT_MODEL), every_threshold(folder, options)
    names = [*(spec.name for spec in model.inputs), *model.producer]
    thresholds = {name: float(known[name]) for name in names if name in known}
    note = f"thresholds for {len(thresholds)} tensors of {FLOAT_MODEL}."
    if missing := [name for name in names if model.specs[name].is_float and name not in known]:
        note += f" Float tensors that could not be observed: {len(missing)}, first {missing[0]!r}."
    return model, thresholds, note


def _cache(folder: Path, path: Path, options: ExportOptions) -> str:
    _, thresholds, note = _float_thresholds(folder, options)
    write_atomic(path, cache_text(thresholds))
    return note


def _json(folder: Path, path: Path, options: ExportOptions) -> str:
    model, thresholds, note = _float_thresholds(folder, options)
    write_atomic(path, thresholds_json(model, thresholds))
    return note


def _onnx(folder: Path, path: Path, options: ExportOptions) -> str:
    model, thresholds, note = _float_thresholds(folder, options)
    annotated = public_model(model)
    helper.set_model_props(annotated.proto, {**annotated.metadata, METADATA_KEY: thresholds_json(model, thresholds)})
    save_model(annotated, path)
    return note


def _ultralytics(folder: Path, path: Path, _: ExportOptions) -> str:
    engine = next((folder / name for name in ENGINES if (folder / name).is_file()), None)
    if engine is None:
        raise InputError(f"{folder} holds no engine. Run `build` on the GPU that will use it, then `verify`.")
    has_verdict = (folder / MANIFEST).is_file()
    if not has_verdict:
        check_engine_is_current(engine)
    source = next((folder / name for name in (MODEL, FLOAT_MODEL) if (folder / name).is_file()), None)
    if source is None:
        raise InputError(f"{folder} has no ONNX model to take the class names from. Copy it there as {FLOAT_MODEL}.")
    write_atomic(path, with_ultralytics_header(engine, public_model(load_model(source))))
    note = f"{engine.name} behind Ultralytics' header."
    return note if has_verdict else f"{note} It has no verdict yet: run `verify`."


EXPORT_FORMATS: dict[str, tuple[str, Exporter]] = {
    "trt-cache": ("calibration.cache", _cache),
    "thresholds": ("thresholds.json", _json),
    "thresholds-onnx": ("model.thresholds.onnx", _onnx),
    "ultralytics": ("model.ultralytics.engine", _ultralytics),
}
