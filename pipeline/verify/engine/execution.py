"""What needs a GPU: running an engine, comparing it with its simulation, and timing it against FP16."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from pipeline.build.backend_choice import compute_capabilities, why_not_runnable
from pipeline.build.engine_file import read_engine
from pipeline.build.engine_runner import EngineRunner
from pipeline.build.job import BuildJob
from pipeline.build.polygraphy_runner import PolygraphyRunner
from pipeline.build.pycuda_runner import PycudaRunner
from pipeline.build.record import BuildRecord, load_build
from pipeline.core.destination import timing_cache_copy
from pipeline.core.engine import BuildResult, Profile
from pipeline.core.errors import InputError, PipelineError
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import is_plugin
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.options import Compute, EngineOptions
from pipeline.core.output_folder import BUILD_RECORD
from pipeline.core.runtime.fixed_noise import noise_dependent
from pipeline.core.runtime.progress import log, track
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Source
from pipeline.core.speed_records import MIN_USEFUL_SPEEDUP
from pipeline.qdq.read.as_plan import read_plan
from pipeline.qdq.write.fp16_rounding import with_fp16_rounding
from pipeline.qdq.write.to_fp16 import all_fp16
from pipeline.tasks.task import Task
from pipeline.verify.engine.engine_checks import EngineChecks
from pipeline.verify.engine.engine_error import Comparison
from pipeline.verify.engine.latency import measure_latency
from pipeline.verify.engine.profile_feeds import feeds_at, profile_points

RUNNERS: dict[str, type[EngineRunner]] = {"polygraphy": PolygraphyRunner, "pycuda": PycudaRunner}
BATCHES_AT_EACH_SHAPE = 5  # chosen: enough for a majority vote on each row


def why_cannot_execute(engine_path: Path, options: EngineOptions) -> str | None:
    """Returns why this machine cannot run the engine, or None if it has a GPU and a runtime for it."""
    file = read_engine(engine_path)
    record = _record_of(engine_path, file.engine)
    if record:
        capabilities = record.result.compute_capabilities
    else:
        capabilities = compute_capabilities(options.builder.compute_capability, False)
    return why_not_runnable(file.backend, capabilities) or RUNNERS[options.runner].lacking()


def open_runner(engine_path: Path, options: EngineOptions) -> EngineRunner:
    """Returns the engine's runner, to be used in a `with` statement."""
    return RUNNERS[options.runner](engine_path, options.builder.plugin, options.builder.dla_core)


def built_from(engine_path: Path) -> tuple[Path | None, BuildResult | None]:
    """Returns the ONNX file that an engine was built from and the build result, if build.json's hashes match."""
    record = _record_of(engine_path, read_engine(engine_path).engine)
    if record is None:
        return None, None
    places = (engine_path.parent / record.model, engine_path.with_name(Path(record.model).name))
    matching = (path for path in places if path.is_file() and record.is_of(path))
    return next(matching, None), record.result


def check_plugins(engine_path: Path, options: EngineOptions) -> None:
    """Raises InputError if a plugin library has changed since the engine was built with it."""
    record = _record_of(engine_path, read_engine(engine_path).engine)
    if record and (changed := record.changed_plugin(options.builder.plugin)):
        raise InputError(f"{changed} is not the plugin library that {engine_path} was built with. Run `build` again.")


def check_engine(
    engine: EngineRunner,
    float_model: Model,
    simulated: Model | None,
    source: Source,
    task: Task,
    options: EngineOptions,
    compute: Compute,
) -> EngineChecks:
    """Compares the engine with its simulation at every profile's min, opt and max shapes, and times it."""
    checks = EngineChecks(runner=engine.label, min_speedup=options.min_speedup)
    _check_interface(engine, float_model, source)
    reference = OnnxRunner(before_plugins(float_model), device=compute.device)
    simulation = OnnxRunner(with_fp16_rounding(before_plugins(simulated)), device=compute.device) if simulated else None
    random_outputs = sorted(noise_dependent(float_model).intersection(float_model.output_names))
    comparison = Comparison(reference, simulation, task, options.min_sqnr, random_outputs)
    points = list(profile_points(engine.profiles))
    for point in track(points, "Checking the engine's shapes", len(points)):
        feeds = islice(feeds_at(source, point.shapes), BATCHES_AT_EACH_SHAPE)
        try:
            checks.shapes.append(comparison.at(point, partial(engine.infer, profile=point.profile), feeds))
        except InputError as error:  # samples that were cut or repeated to fit may mean nothing to the model
            checks.notes.append(f"The {point.name} shape of profile {point.profile} was not checked. {error}")
    if unchecked := [name for name in engine.output_names if name not in reference.model.output_names]:
        plugins = ", ".join(sorted({node.op_type for node in float_model.nodes if is_plugin(node)}))
        checks.notes.append(
            f"ONNX Runtime cannot run {plugins}, so {', '.join(unchecked)} could be checked only for NaN."
        )
    if random_outputs:
        checks.notes.append(
            f"The engine draws its own random numbers, so {', '.join(random_outputs)} could be checked only for NaN."
        )
    if simulated is None:
        checks.notes.append(
            "The Q/DQ model is not beside the engine, so the engine's own error cannot be isolated. "
            "Its rows were checked against each other."
        )
    _time_against_fp16(checks, engine, float_model, source, options)
    return checks


def _check_interface(engine: EngineRunner, model: Model, source: Source) -> None:
    feed = source.batch(0).feed
    given = {name: len(bounds.min) for name, bounds in engine.profiles[0].items()}
    wanted = {spec.name: feed[spec.name].ndim for spec in model.inputs}
    if given != wanted or set(engine.output_names) != set(model.output_names):
        raise InputError(
            f"{engine.path} maps {engine.input_names} to {engine.output_names}, but {model.label} maps {list(wanted)} "
            f"to {model.output_names}, or their ranks differ. Give the model that the engine was made from."
        )


def _time_against_fp16(
    checks: EngineChecks, engine: EngineRunner, model: Model, source: Source, options: EngineOptions
) -> None:
    rows = load_opt_feed(engine, source)
    try:
        with _fp16_engine(engine, model, options) as fp16:
            load_opt_feed(fp16, source)
            checks.latency, checks.fp16_latency = measure_latency([engine.replay, fp16.replay], rows)
    except PipelineError as error:  # not a fault of the engine under test
        checks.notes.append(f"There is no FP16 engine to compare the speed with: {error}")
        (checks.latency,) = measure_latency([engine.replay], rows)
    if checks.speedup is not None and checks.speedup < MIN_USEFUL_SPEEDUP:
        checks.notes.append(
            f"FP16 is the better choice on this GPU: this engine runs at {checks.speedup:.2f} times its speed. "
            "Try --gpu and --tune, which plan for speed."
        )


@contextmanager
def _fp16_engine(engine: EngineRunner, float_model: Model, options: EngineOptions) -> Iterator[EngineRunner]:
    log.info("Building an FP16 engine to compare the speed with")
    half = all_fp16(float_model)
    dynamic = {spec.name for spec in half.inputs if spec.static_shape is None}
    profile = {name: bounds for name, bounds in engine.profiles[0].items() if name in dynamic}
    with temporary_engine(
        BuildJob(half, read_plan(half), engine.backend, options.builder), [profile] if profile else [], options
    ) as fp16:
        yield fp16


@contextmanager
def temporary_engine(job: BuildJob, profiles: list[Profile], options: EngineOptions) -> Iterator[EngineRunner]:
    """Builds an engine that is only timed, and opens it on the GPU."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "timed.engine")
        with timing_cache_copy(job.options.timing_cache) as cache:
            replace(job, options=replace(job.options, timing_cache=cache)).build(profiles, path)
        with open_runner(path, replace(options, builder=replace(options.builder, dla_core=0))) as engine:
            yield engine


def load_opt_feed(engine: EngineRunner, source: Source) -> int:
    """Runs one feed of the first profile's opt shapes, so that `replay` can be timed. Returns its rows."""
    feed = next(feeds_at(source, {name: bounds.opt for name, bounds in engine.profiles[0].items()}))
    engine.infer(feed, 0)
    return next((len(array) for array in feed.values() if array.ndim), 1)


def _record_of(engine_path: Path, engine: bytes) -> BuildRecord | None:
    """Returns the build.json beside the engine, if it describes these bytes."""
    path = engine_path.with_name(BUILD_RECORD)
    record = load_build(path) if path.is_file() else None
    return record if record and record.engine_sha256 == hashlib.sha256(engine).hexdigest() else None
