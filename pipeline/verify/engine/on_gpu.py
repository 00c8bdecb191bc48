"""What needs a GPU: running an engine, comparing it with its simulation, and timing it against FP16."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice

from pipeline.build.job import BuildJob, temporary_engine
from pipeline.core.errors import InputError, PipelineError
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import WEIGHTED_OPS, is_plugin
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.options import Compute, EngineOptions
from pipeline.core.plan import Plan
from pipeline.core.runtime.fixed_noise import noise_dependent
from pipeline.core.runtime.progress import log, track
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Source
from pipeline.core.speed_records import MIN_USEFUL_SPEEDUP
from pipeline.execution.runner import EngineRunner
from pipeline.execution.shapes import feeds_at, profile_points
from pipeline.execution.timing import load_opt_feed, measure_latency
from pipeline.qdq.read.as_plan import read_plan
from pipeline.qdq.write.fp16_rounding import with_fp16_rounding
from pipeline.qdq.write.to_fp16 import all_fp16
from pipeline.tasks.task import Task
from pipeline.verify.engine.engine_checks import EngineChecks
from pipeline.verify.engine.engine_error import Comparison

BATCHES_AT_EACH_SHAPE = 5  # chosen: enough for a majority vote on each row


def comparison_for(
    float_model: Model, simulated: Model | None, task: Task, options: EngineOptions, compute: Compute
) -> Comparison:
    """Returns what holds an engine against its float model and its simulation."""
    reference = OnnxRunner(before_plugins(float_model), device=compute.device)
    simulation = OnnxRunner(with_fp16_rounding(before_plugins(simulated)), device=compute.device) if simulated else None
    random_outputs = sorted(noise_dependent(float_model).intersection(float_model.output_names))
    return Comparison(reference, simulation, task, options.min_sqnr, random_outputs)


def check_engine(
    engine: EngineRunner, float_model: Model, comparison: Comparison, source: Source, options: EngineOptions
) -> EngineChecks:
    """Compares the engine with its simulation at every profile's min, opt and max shapes."""
    checks = EngineChecks(runner=engine.label, min_speedup=options.min_speedup)
    _check_interface(engine, float_model, source)
    random_outputs, computed = comparison.random_outputs, before_plugins(float_model).output_names
    check_shapes(checks, engine, comparison, source)
    if unchecked := [name for name in engine.output_names if name not in computed]:
        plugins = ", ".join(sorted({node.op_type for node in float_model.nodes if is_plugin(node)}))
        checks.notes.append(
            f"ONNX Runtime cannot run {plugins}, so {', '.join(unchecked)} could be checked only for NaN."
        )
    if random_outputs:
        checks.notes.append(
            f"The engine draws its own random numbers, so {', '.join(random_outputs)} could be checked only for NaN."
        )
    if comparison.simulation is None:
        checks.notes.append(
            "The Q/DQ model is not beside the engine, so the engine's own error cannot be isolated. "
            "Its rows were checked against each other."
        )
    return checks


def check_shapes(checks: EngineChecks, engine: EngineRunner, comparison: Comparison, source: Source) -> None:
    """Adds the engine's error at every profile's min, opt and max shapes to the checks."""
    points = list(profile_points(engine.profiles))
    for point in track(points, "Checking the engine's shapes", len(points)):
        feeds = islice(feeds_at(source, point.shapes), BATCHES_AT_EACH_SHAPE)
        try:
            checks.shapes.append(comparison.at(point, partial(engine.infer, profile=point.profile), feeds))
        except InputError as error:  # samples that were cut or repeated to fit may mean nothing to the model
            checks.notes.append(f"The {point.name} shape of profile {point.profile} was not checked. {error}")


def _check_interface(engine: EngineRunner, model: Model, source: Source) -> None:
    feed = source.batch(0).feed
    given = {name: len(bounds.min) for name, bounds in engine.profiles[0].items()}
    wanted = {spec.name: feed[spec.name].ndim for spec in model.inputs}
    if given != wanted or set(engine.output_names) != set(model.output_names):
        raise InputError(
            f"{engine.path} maps {engine.input_names} to {engine.output_names}, but {model.label} maps {list(wanted)} "
            f"to {model.output_names}, or their ranks differ. Give the model that the engine was made from."
        )


def time_against_fp16(
    checks: EngineChecks, engine: EngineRunner, plan: Plan | None, model: Model, source: Source, options: EngineOptions
) -> None:
    """Adds the latency of the engine, which follows `plan`, and of an FP16 engine of `model` to the checks."""
    rows = load_opt_feed(engine, source)
    if plan and _is_plain_fp16(plan):  # a second engine would differ from it only by the noise of timing
        (checks.latency,) = measure_latency([engine], rows)
        checks.fp16_latency = checks.latency
    else:
        _time_both(checks, engine, rows, model, source, options)
    if not engine.replays_graph:
        checks.notes.append(
            "The engine cannot be captured as a CUDA graph, so its time includes launching each kernel."
        )


def _is_plain_fp16(plan: Plan) -> bool:
    return {node.precision for node in plan.nodes.values() if node.op in WEIGHTED_OPS} == {"fp16"}


def _time_both(
    checks: EngineChecks, engine: EngineRunner, rows: int, model: Model, source: Source, options: EngineOptions
) -> None:
    try:
        with _fp16_engine(engine, model, options) as fp16:
            load_opt_feed(fp16, source)
            checks.latency, checks.fp16_latency = measure_latency([engine, fp16], rows)
    except PipelineError as error:  # not a fault of the engine under test
        checks.notes.append(f"There is no FP16 engine to compare the speed with: {error}")
        (checks.latency,) = measure_latency([engine], rows)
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
