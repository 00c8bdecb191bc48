"""The verify stage: measure, judge, and stage the reports and the manifest."""

import difflib
import platform
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.build.backend_choice import why_unsuitable
from pipeline.build.record import load_build
from pipeline.build.runners import why_cannot_execute
from pipeline.core.engine import BuildResult
from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, read_record, write_atomic
from pipeline.core.graph.model_file import external_data, load_model
from pipeline.core.locations import private_options
from pipeline.core.options import DataOptions, EngineOptions, GateLimits, SpeedOptions
from pipeline.core.output_folder import (
    BUILD_RECORD,
    DEPLOY,
    ENGINES,
    FLOAT_MODEL,
    HTML,
    JUNIT,
    LAST_GOOD,
    MANIFEST,
    MODEL,
    REJECTED_SUFFIX,
    REPORT,
    SERVER_HTML,
    SERVER_REPORT,
    STATS,
    SUMMARY,
)
from pipeline.core.plan import Plan
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import full_data_paths, given_values, named_paths, needs_python, recipe_values
from pipeline.core.runtime.user_code import load_named
from pipeline.core.samples import Source
from pipeline.core.stats import load_stats
from pipeline.data.forms import exists_here
from pipeline.data.model.classes import read_class_list
from pipeline.data.sources import open_source
from pipeline.execution.engine_file import read_engine
from pipeline.release.deployment import BuiltEngine, Deployment, describe_interface, save_deployment
from pipeline.release.manifest import write_manifest
from pipeline.release.privacy import public_report
from pipeline.release.workspace import Workspace
from pipeline.stages.build import check_opset, withhold_engine
from pipeline.stages.goals import goal_to_estimate
from pipeline.stages.pairing import check_folder, check_reference
from pipeline.stages.served import stage_served
from pipeline.stages.server_gate import ServerGate, add_server_verdict, check_servable, trial_for, write_server_report
from pipeline.tasks.detection.detect import Detect
from pipeline.verify.candidate import Candidate, check_interface, open_candidate, require_gpu
from pipeline.verify.findings import Diagnosis
from pipeline.verify.gate.invocation import Invocation
from pipeline.verify.gate.remedies import follow_up, next_step
from pipeline.verify.gate.verdict import apply_gate, blame_engine, has_diverged
from pipeline.verify.gather import gather_findings
from pipeline.verify.measure.evaluation import Evaluation
from pipeline.verify.report.ci import junit_xml, markdown_summary
from pipeline.verify.report.schema import Report, load_report
from pipeline.verify.verification import Accuracy, Inspection, MeasureOptions, Verification

SECONDS_TO_REUSE_A_BUILD = 1  # chosen: a build that is cached or skipped is done by then


def verify_command(float_path: Path, candidate_path: Path, out: Path, recipe: Recipe) -> Report:
    """Gates a candidate against the float model, and writes the reports into the folder `out`."""
    if recipe.val is None:
        raise InputError("`verify` needs data. Give --val; it may be without labels.")
    check_gate(recipe)
    require_gpu(recipe.require)
    model, data = load_model(float_path), recipe.view(DataOptions)
    with Workspace(out, inputs=[float_path, candidate_path]) as ws:
        # The folder's engine would otherwise be left without a verdict, or be dropped.
        in_place = candidate_path.parent.resolve() == out.resolve() and recipe.backend != "simulate"
        candidate = open_candidate(candidate_path, in_place, recipe.view(EngineOptions))
        ws.add_inputs(candidate.model_path, candidate.engine_path)
        if candidate.build and not candidate.engine_path:
            ws.add_inputs(out / BUILD_RECORD)
        check_reference(model, candidate_path, candidate)
        check_folder(out, model, candidate_path, candidate)
        if candidate.model:
            check_interface(model, candidate.model)
        val, calib = open_source(recipe.val, model, data, "val"), None
        if recipe.calib and (
            str(recipe.calib) in recipe.held_data or exists_here(recipe.calib)
        ):  # a shared recipe may name data that this machine doesn't have
            calib = open_source(recipe.calib, model, data, "calib", labels=False)
        check_servable(model, val, recipe)
        job = Verification(model, candidate.with_plan(val), val, calib, recipe.view(MeasureOptions))
        report = _verify(ws, job, recipe, _invocation(recipe, out, float_path, candidate_path), held_back=False)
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
    build: BuildResult | Future[BuildResult] | None = None,
) -> Report:
    """Gates the staged model. Call it last before `ws.publish`: the manifest lists what is staged by then."""
    candidate = Candidate(candidate_path, None, None, plan, own=plan is not None).with_plan(val)
    job = Verification(load_model(float_path), candidate, val, calib, recipe.view(MeasureOptions))
    if isinstance(build, Future):
        if wait([build], SECONDS_TO_REUSE_A_BUILD).not_done:
            ws.times.overlapped.add("build")
            with ws.times.of("verify"):
                job.prefetch(build.done)
        build = build.result()
    engine = ws.path(build.engine) if build and build.engine else None
    job.candidate = replace(candidate, engine_path=engine, build=build, loaded=candidate.model)
    withheld = why_unsuitable(build, goal_to_estimate(recipe, plan), engine) if build and plan else None
    return _verify(ws, job, recipe, _invocation(recipe, ws.out, float_path), held_back, withheld)


def judge_for_server(
    ws: Workspace, trial: ServerGate, recipe: Recipe, call: Invocation, held_back: bool = False
) -> Report:
    """Gates what a server will compute, in simulation. Nothing is staged."""
    gate = trial.gate(recipe)
    with trial.verification(gate) as job:
        report, _ = _judge(ws, job, gate, call, held_back, None)
    report.follow_up = None
    return report


def check_gate(recipe: Recipe) -> None:
    """Checks the gate's options, which would otherwise stop a run after its long work."""
    _load_baseline(recipe)
    load_named(recipe.metric, "--metric")
    load_named(recipe.decoder, "--decoder")
    goal_to_estimate(recipe, None)


def _invocation(recipe: Recipe, out: Path, float_path: Path, candidate_path: Path | None = None) -> Invocation:
    options = given_values(recipe) | {"out": str(out)}
    earlier = candidate_path or recipe.plan
    calib = private_options(earlier.with_name(STATS)).get("calib") if earlier else None
    earlier_calib = Path(calib) if calib and Path(calib).exists() else None
    return Invocation(float_path, candidate_path, options, recipe.file, needs_python(recipe), earlier_calib)


def _verify(
    ws: Workspace, job: Verification, recipe: Recipe, call: Invocation, held_back: bool, withheld: str | None = None
) -> Report:
    goal_to_estimate(recipe, job.candidate.plan)  # it refuses an impossible goal before the long work
    if job.candidate.model:
        check_opset(job.candidate.model, recipe)
    if recipe.classes and not job.val.labelled:  # labels bring a check of their own
        _check_class_count(recipe.classes, job)
    with ws.times.of("verify"):
        report, accuracy = _judge(ws, job, recipe, call, held_back, withheld)
    if withheld:
        job.candidate = replace(job.candidate, engine_path=None, build=withhold_engine(ws, withheld))
    deployment = _deployment(ws, job, accuracy, report)
    if call.float_path.name == FLOAT_MODEL:  # a release's copy, which must not give its model another name in Triton
        deployment.name = str(read_record(call.float_path.with_name(DEPLOY)).get("name", deployment.name))
    if recipe.classes and len(names := read_class_list(recipe.classes)) == len(deployment.classes):
        deployment.classes = list(names)  # in place of the metadata's
    files = (
        call.float_path,
        call.candidate_path,
        call.earlier_calib,
        job.candidate.model_path,
        job.candidate.engine_path,
        ws.out,
    )
    paths = [*filter(None, files), *named_paths(recipe)]
    if recipe.serve and report.passed and (trial := trial_for(recipe.serve, job, deployment)):
        with ws.times.of("verify"):
            on_server = judge_for_server(ws, trial, recipe, call, held_back)
        add_server_verdict(report, on_server, trial.view)
        write_server_report(public_report(on_server, paths), ws.path(SERVER_REPORT), ws.path(SERVER_HTML))
    if report.passed:
        with ws.times.of("verify"):
            served = stage_served(ws, job, deployment, recipe)
        deployment.served = served.interface
        report.checks += served.checks
    save_deployment(deployment, ws.path(DEPLOY))
    with ws.times.of("report"):
        shown = public_report(report, paths)
        _stage_release(ws, shown, job.candidate, recipe.plugin)
        _stage_private_part(ws, report, recipe)
    report.folder, report.files, report.last_good, report.page = shown.folder, shown.files, shown.last_good, shown.page
    report.times = ws.times
    return report


def _check_class_count(path: Path, job: Verification) -> None:
    """A list that is too long or too short would give the served classes each other's names."""
    named = len(read_class_list(path))
    count = job.task.classes if isinstance(job.task, Detect) else None
    if count not in (None, named):
        raise InputError(
            f"{path} names {named} classes, but {job.float_model.label} has {count}. List all, one a line."
        )


def _judge(
    ws: Workspace, job: Verification, recipe: Recipe, call: Invocation, held_back: bool, withheld: str | None
) -> tuple[Report, Accuracy]:
    baseline, limits = _load_baseline(recipe), recipe.view(GateLimits)
    ws.add_inputs(recipe.baseline)
    key = job.key
    engine, engine_options = job.candidate.engine_path, recipe.view(EngineOptions)
    why_not_executed = why_cannot_execute(engine, engine_options) if engine else None
    if engine and why_not_executed is None:
        accuracy = job.execute(engine_options, recipe.metric)  # never reused: the driver and the GPU are inputs too
    elif recipe.metric is not None:
        accuracy = job.simulate(recipe.metric)  # nor can a key cover all that a user's code reads
    else:
        accuracy = ws.cached(
            "verify", [key, job.on_integer_kernels and platform.node()], job.simulate, Accuracy, private=True
        )
        if "verify" in ws.reused:
            accuracy.evaluation = _with_todays_images(accuracy.evaluation, job.val)
    calib = job.calib and [job.calib.fingerprint(), job.calib.sample_names(), job.calib.skipped]
    speed, plan = recipe.view(SpeedOptions), job.candidate.plan
    goal = goal_to_estimate(recipe, plan)
    timed = [speed.digest(), goal.model_dump(), plan and [plan.goal.model_dump(), plan.decisions_digest()]]
    built = job.candidate.build and [job.candidate.build.built, job.candidate.build.profiles]
    inputs = [key, calib, job.val.skipped, timed, built]
    inspection = ws.cached("inspect", inputs, partial(job.inspect, goal, speed), Inspection)

    findings = gather_findings(
        job, accuracy, inspection, goal, call.float_path, ws.hash, held_back, why_not_executed, withheld
    )
    report = apply_gate(findings, limits, inspection.checks, baseline)
    report.recipe = recipe_values(recipe)
    report.diagnosis = blame_engine(report, limits)
    if report.diagnosis is None and has_diverged(report):
        evaluation = accuracy.simulation or accuracy.evaluation
        diagnose = partial(job.diagnose, evaluation)
        report.diagnosis = ws.cached(
            "diagnose",
            [key, evaluation.model_dump_json(exclude={"worst": {"__all__": {"image"}}})],
            diagnose,
            Diagnosis,
        )
    report.next_step = next_step(report, plan if job.candidate.own else None, call)
    report.follow_up = follow_up(report, call)
    return report, accuracy


def _with_todays_images(evaluation: Evaluation, val: Source) -> Evaluation:
    """Points the worst samples of an earlier run to their images, whose folder may have moved since."""
    names, worst = val.sample_names(), []
    for sample in evaluation.worst:
        if sample.image:
            namesakes = val.subset([index for index, name in enumerate(names) if name == sample.name])
            images = [str(each.image) for batch in namesakes for each in batch.samples]
            [image] = difflib.get_close_matches(sample.image, images, 1, cutoff=0)
            sample = sample.model_copy(update={"image": image})
        worst.append(sample)
    return evaluation.model_copy(update={"worst": tuple(worst)})


def _deployment(ws: Workspace, job: Verification, accuracy: Accuracy, report: Report) -> Deployment:
    candidate = job.candidate

    def place(path: Path | None) -> str | None:
        if path is None:
            return None
        name = ws.recorded_path(path)
        return name.removesuffix(REJECTED_SUFFIX)

    model, plan = candidate.model or job.float_model, candidate.plan
    name = Path(report.float_model.name).stem
    deployment = describe_interface(model, name, candidate.build, place(candidate.engine_path), plan)
    if deployment.engine is None and candidate.engine_path:  # from another builder
        backend = read_engine(candidate.engine_path).backend
        deployment.engine = BuiltEngine(file=str(place(candidate.engine_path)), backend=backend)
    deployment.model, deployment.runtime = place(candidate.model_path), job.target.runtime
    deployment.profiles, deployment.classes, deployment.decoding = report.profiles, accuracy.classes, accuracy.decoding
    deployment.preprocessing = getattr(job.val, "preprocessing", None) or getattr(job.calib, "preprocessing", None)
    deployment.tokenizing = getattr(job.val, "tokenizing", None)
    deployment.audio = getattr(job.val, "audio", None) or getattr(job.calib, "audio", None)
    record = ws.find(BUILD_RECORD)
    if candidate.build and candidate.engine_path:
        record = candidate.engine_path.with_name(BUILD_RECORD)
    if record:
        deployment.settings = load_build(record).settings
    return deployment


def _load_baseline(recipe: Recipe) -> Report | None:
    if recipe.baseline is None:
        return None
    for folder in (recipe.baseline, recipe.baseline / LAST_GOOD):
        if (folder / REPORT).is_file() and (report := load_report(folder / REPORT)).passed:
            return report
    raise InputError(f"--baseline {recipe.baseline} holds no {REPORT} that passed. Give an earlier release's folder.")


def _stage_release(ws: Workspace, report: Report, candidate: Candidate, plugins: tuple[Path, ...]) -> None:
    write_atomic(ws.path(REPORT), report.to_json())
    write_atomic(ws.path(JUNIT), junit_xml(report))
    write_atomic(ws.path(SUMMARY), markdown_summary(report))
    _stage_page(ws, report, candidate)
    if report.passed:
        ws.accept_engines()
    else:
        ws.reject_engines()
    files = {name: digest for name, digest in ws.contents().items() if name != MANIFEST}
    needed = [*_model_files(ws, candidate, files), *_plugin_files(ws, plugins)]
    recorded = {ws.recorded_path(path): path for path in needed}
    dependencies = {name: hash_file(recorded[name]) for name in sorted(recorded) if name not in files}
    write_manifest(ws.path(MANIFEST), report, files, dependencies)
    report.folder, report.files, report.last_good = ws.out, sorted([*files, MANIFEST]), ws.out / LAST_GOOD


def _stage_private_part(ws: Workspace, report: Report, recipe: Recipe) -> None:
    ws.private.options[MANIFEST] = full_data_paths(recipe, "val")
    if report.evaluation.worst:
        from pipeline.verify.report.html import samples_page

        ws.private.samples_page = samples_page(report)


def _model_files(ws: Workspace, candidate: Candidate, files: dict[str, str]) -> list[Path]:
    """Returns the external weights of the release's models, and the candidate unless the release holds it."""
    kept = [name for name in (FLOAT_MODEL, MODEL) if name in files and not ws.path(name).is_file()]
    models = [ws.out / name for name in kept]  # a staged model has its weights under our own names
    found = []
    engine, model = candidate.engine_path, candidate.model_path
    holds_engine = engine is not None and any(name.startswith(ENGINES) for name in files)
    if engine and not holds_engine:
        found.append(engine)
    if model and MODEL not in files and (not holds_engine or model.resolve().is_relative_to(ws.out.resolve())):
        found.append(model)
        models.append(model)
    return found + [file for path in models for file in external_data(path).values() if file.is_file()]


def _plugin_files(ws: Workspace, given: tuple[Path, ...]) -> list[Path]:
    """Returns the libraries of --plugin and of the build that are here. A given one stands in for its namesake."""
    record = ws.find(BUILD_RECORD)
    recorded = map(Path, load_build(record).plugins if record else ())
    names = {library.name for library in given}
    libraries = [*given, *(library for library in recorded if library.name not in names)]
    return [library for library in libraries if library.is_file()]


def _stage_page(ws: Workspace, report: Report, candidate: Candidate) -> None:
    stats = candidate.model_path.with_name(STATS) if candidate.own and candidate.model_path else None
    stats = stats if stats is None or stats.is_file() else ws.find(STATS)

    def draw() -> None:
        from pipeline.verify.report.html import html_report  # a device that only serves has no Jinja

        write_atomic(ws.path(HTML), html_report(report, candidate.plan, load_stats(stats) if stats else None))

    plan = candidate.plan and candidate.plan.model_dump_json()
    ws.cached("report", [ws.hash(ws.path(REPORT)), plan, stats and ws.hash(stats)], draw)
    report.page = ws.path(HTML).read_text(encoding="utf-8")
