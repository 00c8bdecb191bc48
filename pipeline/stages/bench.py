"""`bench`: a frame's time by stage, and throughput by batch, beside an FP16 engine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.build.job import BuildJob, temporary_engine
from pipeline.core.errors import InputError, PipelineError
from pipeline.core.graph.model_file import load_model
from pipeline.core.options import EngineOptions
from pipeline.core.output_folder import FLOAT_MODEL
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Arrays
from pipeline.core.speed_records import Latency
from pipeline.execution.runner import EngineRunner
from pipeline.execution.shapes import any_covers, batch_limits, shapes_at, shapes_of
from pipeline.execution.timing import measure_latency
from pipeline.qdq.read.as_plan import read_plan
from pipeline.qdq.write.to_fp16 import all_fp16
from pipeline.served.graph import served_graph
from pipeline.serving.frame_times import FrameTimes, time_frames
from pipeline.serving.modalities import modality_of
from pipeline.serving.predictor import Predictor
from pipeline.stages.load import load_command
from pipeline.verify.engine.without_float_model import unquantized

STAGES = {"prepare": "Prepare", "runtime": "Engine and copies", "decode": "Decode", "frame": "Frame"}
HOST_STAGES = {"prepare": "Prepare", "decode": "Decode", "host": "Both"}


@dataclass(frozen=True)
class BatchTime:
    """The engines alone at one batch size, by CUDA events."""

    batch: int
    latency: Latency
    fp16_latency: Latency | None


@dataclass
class BenchOutcome:
    """What `bench` measured. Where `evidence` is "simulated", only the host's stages mean anything."""

    runner: str
    evidence: str
    inputs: str
    times: FrameTimes | None = None  # None for a model that takes only arrays
    fp16_times: FrameTimes | None = None
    batches: list[BatchTime] = field(default_factory=list)
    bytes_in: int = 0
    bytes_out: int = 0
    notes: list[str] = field(default_factory=list)
    passed: bool = True

    def summary(self) -> str:
        """Returns the tables that the command prints."""
        lines = [self.runner]
        if self.evidence != "executed":
            lines = ["No engine can run here, so only the host's stages are timed."]
        if self.times:
            lines += ["", f"{self.times.frames} calls of predict on {self.inputs}, in ms:", *self._stage_rows()]
        if self.batches:
            lines += ["", "The engine alone, by CUDA events:"]
            lines.append(
                f"{'Batch':<6}{'median ms':>11}{'p99 ms':>9}{'samples/s':>11}{'FP16 samples/s':>16}{'speed-up':>10}"
            )
            lines += map(_batch_row, self.batches)
        lines += ["", f"One input copies {self.bytes_in / 1e6:.3g} MB in and {self.bytes_out / 1e6:.3g} MB out."]
        return "\n".join([*lines, *self.notes])

    def _stage_rows(self) -> list[str]:
        stages = STAGES if self.evidence == "executed" else HOST_STAGES
        rows = [f"{'':<18}{'median':>9}{'p99':>9}"]
        if self.fp16_times:
            rows[0] += f"{'FP16 median':>14}{'p99':>9}"
        for stage, title in stages.items():
            own = getattr(self.times, stage)
            row = f"{title:<18}{own.median:>9.3f}{own.p99:>9.3f}"
            if self.fp16_times:
                fp16 = getattr(self.fp16_times, stage)
                row += f"{fp16.median:>14.3f}{fp16.p99:>9.3f}"
            rows.append(row)
        return rows


def _batch_row(timed: BatchTime) -> str:
    own, fp16 = timed.latency, timed.fp16_latency
    row = f"{timed.batch:<6}{own.median_ms:>11.3f}{own.p99_ms:>9.3f}{own.throughput:>11,.0f}"
    return row + (f"{fp16.throughput:>16,.0f}{fp16.median_ms / own.median_ms:>10.2f}" if fp16 else "")


def bench_command(folder: Path, given: Any, recipe: Recipe, check: bool, served: bool) -> BenchOutcome:
    """Times a release on these inputs, or on generated ones."""
    with ExitStack() as stack:
        predictor = stack.enter_context(load_command(folder, recipe, check, served))
        route = predictor.route
        inputs, described = predictor.modality.inputs_to_time(given)
        outcome = BenchOutcome(predictor.runner, predictor.evidence, described)
        if not inputs and not route.engine:
            raise InputError(f"{folder} takes arrays, so without a GPU there is no stage to time. Run it on a GPU.")
        if inputs and given is None:
            outcome.notes.append("Decoding takes longer where there is more to find. Give your own INPUT to see that.")
        feed = predictor.modality.generated_feed(0)
        outcome.bytes_in = sum(array.nbytes for array in feed.values())
        outcome.bytes_out = sum(array.nbytes for array in route.run_in_parts(feed).values())
        fp16 = None
        if route.engine:
            try:
                fp16 = stack.enter_context(_fp16_engine(predictor, route.engine, recipe.view(EngineOptions), outcome))
            except PipelineError as error:
                outcome.notes.append(f"There is no FP16 engine to compare with: {error}")
            outcome.batches = list(_by_batch([route.engine, *filter(None, [fp16])], feed))
        if inputs:
            outcome.times = time_frames(predictor, inputs)
        if inputs and fp16:
            outcome.fp16_times = time_frames(predictor, inputs, fp16)
    return outcome


@contextmanager
def _fp16_engine(
    predictor: Predictor, engine: EngineRunner, options: EngineOptions, outcome: BenchOutcome
) -> Iterator[EngineRunner]:
    """Builds the float model in FP16, with the same inputs and outputs as the engine."""
    release, deployment, interface = predictor.release, predictor.deployment, predictor.route.interface
    if (release.folder / FLOAT_MODEL).is_file():
        source = load_model(release.folder / FLOAT_MODEL)
    elif release.model:
        source = unquantized(release.model)
        outcome.notes.append(f"There is no {FLOAT_MODEL}, so the FP16 engine is of the release's model without Q/DQ.")
    else:
        raise InputError(f"{release.folder} holds no ONNX model. Copy {FLOAT_MODEL} there.")
    model = all_fp16(source)
    if interface is not deployment and predictor.task:
        feed = modality_of(deployment, deployment).generated_feed(0)
        shapes = shapes_at(deployment.whole_profiles()[0], "min")
        feed = {name: array.repeat(shapes[name][0], axis=0) for name, array in feed.items()}
        served = served_graph(model, deployment.preprocessing, predictor.task, feed)
        model = served.model if served else model
    log.info("Building an FP16 engine to compare the speed with")
    with temporary_engine(
        BuildJob(model, read_plan(model), engine.backend, options.builder), interface.profiles, options
    ) as fp16:
        yield fp16


def _by_batch(engines: list[EngineRunner], feed: Arrays) -> Iterator[BatchTime]:
    """Times the powers of two that the profiles take, and their ends."""
    profiles = engines[0].profiles
    ends = batch_limits(profiles)
    for rows in sorted(ends | {1 << power for power in range(max(ends, default=1).bit_length())}):
        batch = {name: array[:1].repeat(rows, axis=0) if array.ndim else array for name, array in feed.items()}
        if not any_covers(profiles, shapes_of(batch)):
            continue
        for engine in engines:
            engine.infer(batch)
        own, *fp16 = measure_latency(engines, rows)
        yield BatchTime(rows, own, fp16[0] if fp16 else None)
