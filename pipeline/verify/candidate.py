"""What is being verified: an ONNX model, an engine, or an engine with the model that it was built from."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pipeline.build.record import built_from, check_plugins, load_build
from pipeline.build.runners import why_cannot_execute
from pipeline.core.engine import BuildResult
from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import hash_file
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import load_model
from pipeline.core.graph.operators import WEIGHTED_OPS
from pipeline.core.options import EngineOptions
from pipeline.core.output_folder import BUILD_RECORD, REJECTED_SUFFIX
from pipeline.core.plan import Plan
from pipeline.core.recipe import Evidence
from pipeline.core.runtime.progress import log
from pipeline.core.runtime.shapes import specs_for
from pipeline.core.samples import Source
from pipeline.execution import machine
from pipeline.execution.engine_file import is_engine
from pipeline.qdq.read.as_plan import plan_beside, read_plan


@dataclass(frozen=True)
class Candidate:
    """The model or engine under test.

    `own` says that this pipeline wrote the model and `plan`. Any other plan is read from the model's Q/DQ.
    """

    model_path: Path | None
    engine_path: Path | None = None
    build: BuildResult | None = None
    plan: Plan | None = None
    own: bool = False
    loaded: Model | None = None

    @cached_property
    def model(self) -> Model | None:
        """The ONNX model, or None for an engine that has none beside it."""
        return self.loaded or (load_model(self.model_path) if self.model_path else None)

    def with_plan(self, val: Source) -> "Candidate":
        """Returns a copy with a plan: the plan.json beside the model if it matches, else one read from the Q/DQ."""
        if self.plan or self.model is None or self.model_path is None:
            return self
        found = read_plan(self.model, specs_for(self.model, val.batch(0).feed))
        written = plan_beside(self.model_path, self.model)
        own = written is not None and _quantized_layers(written) == _quantized_layers(found)
        return replace(self, plan=written if own else found, own=own, loaded=self.model)


def open_candidate(path: Path, with_engine: bool, options: EngineOptions) -> Candidate:
    """Opens an ONNX file or an engine. `with_engine` adds the engine that was built from an ONNX file beside it."""
    if not is_engine(path):
        engine_path, build = _engine_beside(path, options) if with_engine else (None, None)
        return Candidate(path, engine_path, build, loaded=load_model(path))
    check_plugins(path, options)
    if reason := why_cannot_execute(path, options):
        raise MachineError(f"{reason.rstrip('.')}. Without running it, only the ONNX model can be verified.")
    model_path, build = built_from(path)
    return Candidate(model_path, path, build)


def require_gpu(evidence: Evidence) -> None:
    """Raises MachineError if `executed` evidence is required and there is no GPU."""
    if evidence == "executed" and isinstance(reason := machine.find_gpu(), str):
        raise MachineError(f"--require executed cannot be met: {reason}. Verify on a machine with a GPU.")


def check_interface(reference: Model, candidate: Model) -> None:
    """Raises InputError if the candidate takes an input that the float model does not."""
    wanted = [spec.name for spec in reference.inputs]
    given = [spec.name for spec in candidate.inputs]
    if not set(given) <= set(wanted):
        raise InputError(
            f"{candidate.label} takes the inputs {given}, but {reference.label} takes {wanted}. "
            "Give the float model that the candidate was made from."
        )


def _engine_beside(model_path: Path, options: EngineOptions) -> tuple[Path | None, BuildResult | None]:
    """Returns the engine and build result of this ONNX file, if the hashes in build.json match."""
    path = model_path.with_name(BUILD_RECORD)
    record = load_build(path) if path.is_file() else None
    if record and record.result.withheld and record.is_of(model_path):
        return None, record.result
    if record is None or not record.result.engine:
        return None, None
    if not record.is_of(model_path):
        log.warning("The engine in %s was not built from %s as it is now. Run `build` again", path.parent, model_path)
        return None, None
    for engine in (path.with_name(record.result.engine + suffix) for suffix in ("", REJECTED_SUFFIX)):
        if engine.is_file() and hash_file(engine) == record.engine_sha256:
            check_plugins(engine, options)
            return engine, record.result
    return None, None


def _quantized_layers(plan: Plan) -> set[str]:
    return {name for name, node in plan.nodes.items() if node.op in WEIGHTED_OPS and node.quantized}
