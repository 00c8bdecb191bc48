"""Gathering a verification's measurements and notes into the findings that the gate judges."""

from collections.abc import Callable
from pathlib import Path

from pipeline.build.backend_choice import why_unsuitable
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import is_plugin
from pipeline.core.output_folder import REJECTED_SUFFIX
from pipeline.core.plan import QUANTIZED, Plan
from pipeline.core.recipe import Evidence, trt_generation
from pipeline.core.samples import Source
from pipeline.core.speed_records import Goal, trt_title
from pipeline.core.wording import listed
from pipeline.verify.candidate import Candidate
from pipeline.verify.engine.audit import audit
from pipeline.verify.report.schema import DataFacts, FileFacts, Findings, Quantization
from pipeline.verify.verification import Accuracy, Inspection, Verification


def gather_findings(
    job: Verification,
    accuracy: Accuracy,
    inspection: Inspection,
    goal: Goal,
    float_path: Path,
    file_hash: Callable[[Path], str | None],
    held_back: bool,
    why_not_executed: str | None,
    withheld: str | None = None,
) -> Findings:
    """Returns all that was measured. `held_back` says that the validation data was taken from --calib.

    `withheld` is the reason why the engine, though audited, is not part of the release.
    """
    candidate, build = job.candidate, job.candidate.build
    plan, model, engine = candidate.plan, candidate.model, candidate.engine_path

    def facts(path: Path | None, content: Model | None = None) -> FileFacts:
        assert path is not None
        name = path.name.removesuffix(REJECTED_SUFFIX)
        return FileFacts(name=name, sha256=str(file_hash(path)), content=content.digest if content else None)

    is_built = bool(engine or (build and build.withheld))
    evidence: Evidence = "built" if is_built else "simulated"
    return Findings(
        evidence="executed" if accuracy.executed else evidence,
        float_model=facts(float_path, job.float_model),
        candidate=facts(candidate.model_path or engine, model),
        engine=facts(engine) if engine and not withheld else None,
        engine_caveat=_engine_caveat(candidate, goal, withheld),
        builder=build.builder if build and is_built else None,
        validation=_data_facts(job.val, held_back),
        calibration=_data_facts(job.calib) if job.calib else None,
        quantization=_quantization(plan, candidate.own) if plan else None,
        audit=audit(plan, model, build.layers) if plan and model and build and is_built else None,
        probe=inspection.probe,
        notes=[*_notes(job, accuracy, why_not_executed), *inspection.notes],
        evaluation=accuracy.evaluation,
        simulation=accuracy.simulation,
        engine_checks=accuracy.engine_checks,
        speed=accuracy.speed,
        estimates=inspection.estimates,
        profiles=inspection.profiles,
        validation_content=job.val.content_digest(),
    )


def _data_facts(source: Source, held_back: bool = False) -> DataFacts:
    return DataFacts(
        samples=len(source), fingerprint=source.fingerprint(), labelled=source.labelled, held_back=held_back
    )


def _quantization(plan: Plan, own: bool) -> Quantization:
    precision = "+".join(name.upper() for name in QUANTIZED if name in plan.precisions)
    if not precision and own:
        precision = "FP16" if "fp16" in plan.precisions else "FP32"
    return Quantization(
        precision=precision or "candidate",
        fell_back=own and bool(plan.quantizers) and not plan.int8_share,
        target=plan.target.name,
        share=plan.int8_share,
        fallback_layers=plan.fallback_layers,
        search=plan.search,
        goal=plan.goal,
        trade_off=plan.trade_off,
    )


def _engine_caveat(candidate: Candidate, goal: Goal, withheld: str | None) -> str:
    build, plan = candidate.build, candidate.plan
    if withheld:
        return f"None is shipped. One was built and audited, but {withheld}."
    if build and build.withheld:
        return build.note
    # A classic engine may come from another machine, so this one's GPU says nothing of it.
    if build and build.backend == "tensorrt-rtx" and (reason := why_unsuitable(build, goal, candidate.engine_path)):
        return f"{reason}. Build one on that GPU."
    if not (build and build.built and plan and plan.goal.gpu):
        return ""
    built_by = "rtx" if build.backend == "tensorrt-rtx" else trt_generation(build.version)
    if built_by == plan.goal.trt_version:
        return ""
    planned = trt_title(plan.goal.trt_version)
    return f"Built by {build.builder}, but planned for {planned}. To keep this builder, give --trt-version {built_by}."


def _notes(job: Verification, accuracy: Accuracy, why_not_executed: str | None) -> list[str]:
    notes, build = [], job.candidate.build
    nodes = [node for model in (job.float_model, job.candidate.model) if model for node in model.nodes]
    if plugins := list(dict.fromkeys(node.op_type for node in nodes if is_plugin(node))):
        unseen = [name for name in job.float_model.output_names if name not in job.reference.output_names]
        unchecked = f"the outputs {listed(unseen, 8)}" if unseen else "what follows it"
        notes.append(
            f"Simulation cannot run the plugin {listed(plugins)}: the tensors that enter it were compared, "
            f"and {unchecked} were not checked."
        )
    if build and build.note and not build.withheld:
        notes.append(build.note if build.built else f"No engine was built: {build.note}")
    if why_not_executed:
        notes.append(f"The engine was not run: {why_not_executed}")
    if job.candidate.model is None:
        notes.append("The model that the engine was built from is not beside it, so its layers were not audited.")
    notes += accuracy.evaluation.notes
    if accuracy.engine_checks:
        notes += accuracy.engine_checks.notes
    return [f"{note.rstrip('.')}." for note in notes]
