"""The verify stage: measure, judge, and stage the reports and the manifest."""

from pathlib import Path

from pipeline.core.engine import BuildResult
from pipeline.core.errors import InputError
from pipeline.core.files import write_atomic
from pipeline.core.model import Model
from pipeline.core.model_file import load_model
from pipeline.core.plan import QUANTIZED, Plan
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import recipe_values
from pipeline.core.samples import Source
from pipeline.core.stats import load_stats
from pipeline.core.user_code import load_named
from pipeline.data.sources import open_source
from pipeline.release.layout import HTML, JUNIT, LAST_GOOD, MANIFEST, REJECTED_SUFFIX, REPORT, STATS, SUMMARY
from pipeline.release.manifest import write_manifest
from pipeline.release.workspace import Workspace
from pipeline.stages.candidate import Candidate, check_interface, open_candidate, require_gpu
from pipeline.stages.trial import Accuracy, Inspection, Trial
from pipeline.verify.audit import audit
from pipeline.verify.gate import blame_engine, departs, judge
from pipeline.verify.pages.junit import junit_xml
from pipeline.verify.pages.markdown import markdown_summary
from pipeline.verify.report import DataFacts, FileFacts, Findings, Quantization, Report, load_report
from pipeline.verify.wording import counted, listed


def verify_command(float_path: Path, candidate_path: Path, out: Path, recipe: Recipe) -> Report:
    if recipe.val is None:
        raise InputError("`verify` needs data. Give --val; it may be without labels.")
    check_gate(recipe)
    require_gpu(recipe)
    model = load_model(float_path)
    with Workspace(out, inputs=[float_path, candidate_path]) as ws:
        candidate = open_candidate(candidate_path, out, recipe)
        ws.add_inputs(candidate.model_path, candidate.engine_path)
        if candidate.model:
            check_interface(model, candidate.model)
        val = open_source(recipe.val, model, recipe, "val")
        # A recipe shared with the quantizing job may name calibration data that this machine doesn't have.
        calib = (
            open_source(recipe.calib, model, recipe, "calib", False) if recipe.calib and recipe.calib.exists() else None
        )
        report = _verify(Trial(ws, model, candidate.planned(val), recipe, val, calib), float_path, held_back=False)
        ws.publish(report.passed)
    return report


def verify_into(
    ws: Workspace,
    float_path: Path,
    candidate_path: Path,
    recipe: Recipe,
    val: Source,
    calib: Source | None = None,
    held_back: bool = False,
    plan: Plan | None = None,
    build: BuildResult | None = None,
) -> Report:
    """Call it last before `ws.publish`: the manifest lists what is staged by then."""
    engine = ws.path(build.engine) if build and build.engine else None
    candidate = Candidate(candidate_path, engine, build, plan, own=plan is not None).planned(val)
    return _verify(Trial(ws, load_model(float_path), candidate, recipe, val, calib), float_path, held_back)


def check_gate(recipe: Recipe) -> None:
    """Raises at once for options that would otherwise stop a run after its long work."""
    _load_baseline(recipe)
    load_named(recipe.metric, "--metric")


def _verify(trial: Trial, float_path: Path, held_back: bool) -> Report:
    baseline = _load_baseline(trial.recipe)
    trial.ws.add_inputs(trial.recipe.baseline)
    accuracy, inspection = trial.accuracy(), trial.inspection()
    findings = _findings(trial, accuracy, inspection, float_path, held_back)
    report = judge(findings, trial.recipe, inspection.checks, baseline)
    report.recipe = recipe_values(trial.recipe)
    report.diagnosis = blame_engine(report, trial.recipe)
    if report.diagnosis is None and departs(report):
        report.diagnosis = trial.diagnosis(accuracy.simulation or accuracy.evaluation)
    _stage_release(trial.ws, report, trial.candidate)
    return report


def _load_baseline(recipe: Recipe) -> Report | None:
    if recipe.baseline is None:
        return None
    for folder in (recipe.baseline, recipe.baseline / LAST_GOOD):
        if (folder / REPORT).is_file() and (report := load_report(folder / REPORT)).passed:
            return report
    raise InputError(f"--baseline {recipe.baseline} holds no {REPORT} that passed. Give an earlier release's folder.")


def _findings(trial: Trial, accuracy: Accuracy, inspection: Inspection, float_path: Path, held_back: bool) -> Findings:
    candidate, build = trial.candidate, trial.candidate.build
    plan, model, engine = candidate.plan, candidate.model, candidate.engine_path

    def facts(path: Path | None, content: Model | None = None) -> FileFacts:
        assert path is not None
        name = path.name.removesuffix(REJECTED_SUFFIX)
        return FileFacts(name=name, sha256=str(trial.ws.hash(path)), content=content.digest if content else None)

    return Findings(
        evidence="executed" if accuracy.executed else "built" if engine else "simulated",
        float_model=facts(float_path, trial.float_model),
        candidate=facts(candidate.model_path or engine, model),
        engine=facts(engine) if engine else None,
        builder=build.builder if build and engine else None,
        validation=_data_facts(trial.val, held_back),
        calibration=_data_facts(trial.calib) if trial.calib else None,
        quantization=_quantization(plan) if plan else None,
        audit=audit(plan, model, build.layers) if plan and model and build and engine else None,
        probe=inspection.probe,
        notes=[*_notes(trial, accuracy, held_back), *inspection.notes],
        evaluation=accuracy.evaluation,
        simulation=accuracy.simulation,
        engine_checks=accuracy.engine_checks,
        speed=accuracy.speed,
    )


def _data_facts(source: Source, held_back: bool = False) -> DataFacts:
    return DataFacts(
        samples=len(source), fingerprint=source.fingerprint(), labelled=source.labelled, held_back=held_back
    )


def _quantization(plan: Plan) -> Quantization:
    used = {node.precision for node in plan.nodes.values()}
    return Quantization(
        precision="+".join(name.upper() for name in QUANTIZED if name in used) or "candidate",
        target=plan.target.name,
        share=plan.int8_share,
        fallback_layers=plan.fallback_layers,
        search=plan.search,
    )


def _notes(trial: Trial, accuracy: Accuracy, held_back: bool) -> list[str]:
    notes, build = [], trial.candidate.build
    if held_back:
        notes.append(
            f"There is no --val, so {counted(len(trial.val), 'sample')} of --calib were held back to judge by."
        )
    if trial.plugins:
        unseen = [name for name in trial.float_model.output_names if name not in trial.reference.output_names]
        notes.append(
            f"Simulation cannot run the plugin {listed(trial.plugins)}: the tensors that enter it were compared, "
            f"and {'the outputs ' + listed(unseen, 8) if unseen else 'what follows it'} were not checked."
        )
    if build and build.note:
        notes.append(build.note if build.built else f"No engine was built: {build.note}")
    if trial.why_not_executed:
        notes.append(f"The engine was not run: {trial.why_not_executed}")
    if trial.candidate.model is None:
        notes.append("The model that the engine was built from is not beside it, so its layers were not audited.")
    notes += [*accuracy.evaluation.notes, *(accuracy.engine_checks.notes if accuracy.engine_checks else ())]
    return [f"{note.rstrip('.')}." for note in notes]


def _stage_release(ws: Workspace, report: Report, candidate: Candidate) -> None:
    write_atomic(ws.path(REPORT), report.to_json())
    write_atomic(ws.path(JUNIT), junit_xml(report))
    write_atomic(ws.path(SUMMARY), markdown_summary(report))
    _stage_page(ws, report, candidate)
    if report.passed:
        ws.accept_engines()
    else:
        ws.reject_engines()
    files = {name: digest for name, digest in ws.contents().items() if name != MANIFEST}
    write_manifest(ws.path(MANIFEST), report, files)
    report.folder, report.files, report.last_good = ws.out, sorted([*files, MANIFEST]), ws.out / LAST_GOOD


def _stage_page(ws: Workspace, report: Report, candidate: Candidate) -> None:
    stats = candidate.model_path.with_name(STATS) if candidate.own and candidate.model_path else None
    stats = stats if stats is None or stats.is_file() else ws.find(STATS)

    def draw() -> None:
        from pipeline.verify.pages.html import html_report  # matplotlib is slow to import

        write_atomic(ws.path(HTML), html_report(report, candidate.plan, load_stats(stats) if stats else None))

    plan = candidate.plan and candidate.plan.model_dump_json()
    ws.cached("report", [ws.hash(ws.path(REPORT)), plan, stats and ws.hash(stats)], draw)
