"""Turning a model, its plan and a recipe into one request to a builder, for an engine to keep or only to try."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx.parser

from pipeline.build import builder, dla
from pipeline.build.backend_choice import compute_capabilities
from pipeline.build.request import Dla, Request
from pipeline.build.runners import open_runner
from pipeline.calibrators.threshold_file import cache_text
from pipeline.core.engine import BACKEND_TITLES, Backend, BuildResult, Profile
from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import write_atomic
from pipeline.core.graph.model import Model, public_model
from pipeline.core.graph.model_file import from_proto, save_model
from pipeline.core.graph.operators import WEIGHTED_OPS, is_qdq
from pipeline.core.options import BackendOptions, BuilderOptions, EngineOptions
from pipeline.core.plan import Plan
from pipeline.core.runtime.progress import log, warn_of_this_run
from pipeline.execution.engine_file import why_invalid
from pipeline.execution.runner import EngineRunner
from pipeline.execution.shapes import describe
from pipeline.qdq.prepare.to_fp32 import to_fp32
from pipeline.qdq.read.as_plan import read_plan
from pipeline.qdq.read.trained import strip_qdq

MEBIBYTE = 1 << 20
SMALLEST_GRAPH = '<ir_version: 8, opset_import: ["": 17]> trial (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }'
SIGNATURE_BYTES = 4
ENGINE_SUFFIXES = (".engine", ".plan", ".rejected")  # an engine may start as a timing cache does


@dataclass(frozen=True)
class BuildJob:
    """One model for one builder. `file` is given where it names and orders its nodes as `model` does."""

    model: Model
    plan: Plan
    backend: Backend
    options: BuilderOptions
    file: Path | None = None

    def build(self, profiles: list[Profile], engine: Path) -> builder.Built:
        """Builds the engine for these profiles and writes it to `engine`."""
        taken = self.buildable(profiles)
        with tempfile.TemporaryDirectory(prefix=".model-", dir=engine.parent) as folder:
            model, request = self.model, self._request(taken, Path(folder, "model.onnx"))
            if dla.is_for_dla(self.plan):
                model = self._move_to_dla(request)
            if self.file and model is self.model:
                request.model = self.file.absolute()
            else:
                save_model(public_model(model), request.model)  # the builder's log quotes its description
            if self.backend == "tensorrt" and request.fp16 and request.int8:
                # 8.6 has no FP16 Q/DQ. It takes an FP32 graph, the FP16 flag, and constraints on what stays FP32.
                request.weak_model = Path(folder, "weak.onnx").absolute()
                save_model(public_model(to_fp32(model)), request.weak_model)
            with timing_cache_copy(self.options.timing_cache) as cache:
                timing_cache = cache if self.backend == "tensorrt" else None  # RTX times nothing
                built = builder.build(request, model, engine, timing_cache)
        if taken != profiles:
            built.result.note = f"The DLA takes no range of shapes; built for {'; '.join(map(describe, taken))} only."
        return built

    def buildable(self, profiles: list[Profile]) -> list[Profile]:
        """Returns the profiles as the target can take them."""
        return list(map(dla.at_opt_shapes, profiles)) if dla.is_for_dla(self.plan) else profiles

    def _request(self, profiles: list[Profile], file: Path) -> Request:
        options, precisions = self.options, {node.precision for node in self.plan.nodes.values()}
        rtx = self.backend == "tensorrt-rtx"
        return Request(
            backend=self.backend,
            model=file.absolute(),
            profiles=profiles,
            workspace_bytes=None if options.workspace is None else options.workspace * MEBIBYTE,
            plugins=[library.absolute() for library in options.plugin],
            compute_capabilities=compute_capabilities(options.compute_capability, "fp8" in precisions) if rtx else [],
            tf32=options.tf32,
            int8=any(map(is_qdq, self.model.nodes)),
            fp16="fp16" in precisions,
            pinned={name: "fp32" for name, node in self.plan.nodes.items() if node.precision == "fp32"},
        )

    def _move_to_dla(self, request: Request) -> Model:
        """Adds a calibration cache to the request and returns the float graph, since DLA reads no Q/DQ."""
        model, trained = strip_qdq(self.model)
        request.dla = Dla(core=self.options.dla_core, calibration_cache=cache_text(trained.thresholds()))
        request.pinned = {}
        for name, node in dla.as_built_on_dla(self.plan, self.model).nodes.items():
            if node.precision == "fp32" or (node.op in WEIGHTED_OPS and node.precision in ("int8", "fp16")):
                request.pinned[name] = node.precision
        return model


def build_or_fall_back(
    job: BuildJob, profiles: list[Profile], unbatched: list[Profile], engine: Path, choice: BackendOptions
) -> builder.Built:
    """Builds the engine, falling back to batch 1 if the graph takes no more.

    If an automatically chosen builder lacks an operator and no build is required, the result is simulated.
    """
    shapes = "".join(f", {describe(profile)}" for profile in job.buildable(profiles))
    log.info("Building with %s%s", BACKEND_TITLES[job.backend], shapes)
    try:
        return job.build(profiles, engine)
    except builder.MissingOperator as error:
        if choice.backend != "auto" or choice.require != "simulated":
            raise
        return builder.Built(BuildResult(backend="simulate", note=str(error)), "")
    except builder.InconsistentProfile:
        if profiles == unbatched:
            raise
    # The batch range was a default, and the model's batch axis is dynamic only by declaration.
    built = build_or_fall_back(job, unbatched, unbatched, engine, choice)
    note = f"The model cannot take a larger batch; built for {describe(unbatched[0])} only."
    built.result.note = built.result.note or note
    return built


def check_rtx_executes(options: BuilderOptions) -> None:
    """Raises MachineError if TensorRT-RTX refuses an engine of one layer that was built with these options."""
    model = from_proto(onnx.parser.parse_model(SMALLEST_GRAPH), "the trial model")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.engine")
        BuildJob(model, read_plan(model), "tensorrt-rtx", options).build([], path)
        if reason := why_invalid(path):
            raise MachineError(f"No engine could be executed. In a trial, {reason}.")


def for_this_gpu(options: BuilderOptions) -> BuilderOptions:
    """Returns the options with which TensorRT-RTX builds for the present GPU, which its default may leave out."""
    return replace(options, compute_capability=("current",))


@contextmanager
def temporary_engine(job: BuildJob, profiles: list[Profile], options: EngineOptions) -> Iterator[EngineRunner]:
    """Builds an engine for this GPU alone, which is only timed, and opens it."""
    job = replace(job, options=for_this_gpu(job.options))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "timed.engine")
        job.build(profiles, path)
        with open_runner(path, replace(options, builder=replace(options.builder, dla_core=0))) as engine:
            yield engine


@contextmanager
def timing_cache_copy(path: Path | None) -> Iterator[Path | None]:
    """Yields a copy of the timing cache for the builder to update, and then writes it back.

    The format is not public, so a file counts as a timing cache if it starts as the builder's new one does.
    """
    if path is None:
        yield None
        return
    try:
        before = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise InputError(f"Cannot read the timing cache {path}: {error.strerror}. Name a file.") from error
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        copy.write_bytes(before)
        yield copy
        after = copy.read_bytes()
    if after == before:
        return
    is_engine = bool(before) and path.suffix in ENGINE_SUFFIXES
    if after.startswith(before[:SIGNATURE_BYTES]) and not is_engine:
        write_atomic(path, after)
    else:
        problem = f"{path} is no timing cache of this builder, and is left as it is"
        warn_of_this_run(f"{problem}. Give --timing-cache a new name")
