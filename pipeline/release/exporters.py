"""The formats in which other tools read an output folder's results. Most need a threshold for every float tensor."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx import helper

from pipeline.calibrators.observe import float_tensors, observe
from pipeline.calibrators.threshold_file import METADATA_KEY, cache_text, thresholds_json
from pipeline.calibrators.threshold_rules import chosen_threshold, is_user_specified
from pipeline.core.errors import InputError
from pipeline.core.files import write_atomic
from pipeline.core.graph.model import Model, public_model
from pipeline.core.graph.model_file import load_model, save_model
from pipeline.core.locations import private_options
from pipeline.core.options import Compute, DataOptions, Options, ThresholdRule
from pipeline.core.output_folder import ENGINES, FLOAT_MODEL, MANIFEST, MODEL, PLAN, STATS
from pipeline.core.plan import Plan, Quantizer, load_plan
from pipeline.core.recipe_file import make_recipe
from pipeline.core.stats import StatsFile, load_stats_file
from pipeline.core.target import Scheme
from pipeline.data.forms import exists_here
from pipeline.data.sources import open_calibration
from pipeline.execution.engine_file import with_ultralytics_header
from pipeline.qdq.grid import Grid
from pipeline.qdq.read.trained import strip_qdq
from pipeline.release.export_guard import check_engine_is_current
from pipeline.verify.report.schema import Report


@dataclass(frozen=True)
class ExportOptions(Options):
    """The data and the rule for the thresholds that the plan does not have."""

    calib: Path | None
    data: DataOptions
    rule: ThresholdRule
    compute: Compute
    given_options: frozenset[str]


@dataclass(frozen=True)
class ExportOutcome:
    """What `export` wrote. Where the server's model failed its gate, that is only the page of the report."""

    path: Path
    note: str
    version: int | None = None  # of a Triton model
    report: Report | None = field(default=None, repr=False)  # on the server's model, where that has a gate of its own

    @property
    def passed(self) -> bool:
        return self.report is None or self.report.passed

    def summary(self) -> str:
        if self.report is None or self.report.passed:
            return f"Wrote {self.path}: {self.note}"
        return f"Nothing was exported. {self.note}\n{self.report.summary()}"


# Writes the file from the folder, and returns a sentence on what it holds.
Exporter = Callable[[Path, Path, ExportOptions], str]


def every_threshold(folder: Path, options: ExportOptions) -> dict[str, float]:
    """Returns a threshold for each float tensor: the plan's, unless it has none or the user names a rule."""
    source = load_model(folder / FLOAT_MODEL)
    model = strip_qdq(source)[0]
    wanted = float_tensors(model)
    stored = load_stats_file(folder / STATS) if (folder / STATS).is_file() else StatsFile([])
    origin = make_recipe(**stored.origin | private_options(folder / STATS)).view(ExportOptions)
    given = {name: value for name, value in vars(options.data).items() if name in options.given_options}
    calib = options.calib or origin.calib
    reading = replace(origin.data, **given, held_data=options.data.held_data)
    is_other_data = options.calib or reading != origin.data
    stats = {} if is_other_data else stored.merged().tensors  # two data sets are never mixed
    use_plan = (folder / PLAN).is_file() and not is_user_specified(None, options.rule)
    planned = _planned(load_plan(folder / PLAN)) if use_plan else {}
    missing = [name for name in wanted if name not in stats and name not in planned]
    if missing:
        if calib is None or not (options.calib or exists_here(calib)):
            raise InputError(
                f"{len(missing)} tensors in {folder} were never observed, and their data isn't here. Give --calib DATA."
            )
        data = open_calibration(calib, source, _without_lost_paths(reading, given))
        stats |= observe(model, dict.fromkeys(missing), data, options.compute).tensors
    thresholds = {}
    for name in wanted:
        blank = Quantizer(kind="activation", tensors=[name], scheme=Scheme())
        thresholds[name] = planned.get(name) or chosen_threshold(blank, stats[name], None, options.rule)[0]
    return thresholds


def _without_lost_paths(options: DataOptions, given: Collection[str]) -> DataOptions:
    """Drops the recorded files that are not on this machine. Data that needs one then asks for it."""
    paths = {name: path for name, path in vars(options).items() if isinstance(path, Path) and name not in given}
    return options.changed(**{name: None for name, path in paths.items() if not path.exists()})


def _planned(plan: Plan) -> dict[str, float]:
    """Returns the plan's thresholds, except for rescaled or shifted tensors: those differ in the float model."""
    thresholds = {}
    for quantizer in plan.active_quantizers().values():
        if quantizer.kind == "activation" and not quantizer.offsets:
            thresholds.update(dict.fromkeys(quantizer.tensors, Grid.of(quantizer).threshold))
    for rescaling in plan.rescalings:
        for name in rescaling.tensors:
            thresholds.pop(name, None)
    return thresholds


def _float_thresholds(folder: Path, options: ExportOptions) -> tuple[Model, dict[str, float], str]:
    """Returns the float model, its thresholds in execution order, and a summary sentence."""
    if not (folder / FLOAT_MODEL).is_file():
        raise InputError(f"{folder} has no {FLOAT_MODEL}. Give a folder that `run`, `quantize` or `calibrate` wrote.")
    model, known = load_model(folder / FLOAT_MODEL), every_threshold(folder, options)
    names = [*model.input_names, *model.producer]
    thresholds = {name: float(known[name]) for name in names if name in known}
    note = f"thresholds for {len(thresholds)} tensors of {FLOAT_MODEL}."
    missing = [name for name in names if model.specs[name].is_float and name not in known]
    if missing:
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


def _first_file(folder: Path, *names: str) -> Path | None:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    return None


def _ultralytics(folder: Path, path: Path, _: ExportOptions) -> str:
    engine = _first_file(folder, *ENGINES)
    if engine is None:
        raise InputError(f"{folder} holds no engine. Run `build` on the GPU that will use it, then `verify`.")
    has_verdict = (folder / MANIFEST).is_file()
    if not has_verdict:
        check_engine_is_current(engine)
    source = _first_file(folder, MODEL, FLOAT_MODEL)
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
