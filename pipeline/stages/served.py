"""The last part of the verify stage: a passing release gets a served graph and its engine.

Either is left out, with a warning, unless it passes its own checks. `predict` then uses the model that the gate judged.
"""

from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import replace

from pydantic import Field

from pipeline.build.job import BuildJob
from pipeline.build.runners import open_runner, why_cannot_execute
from pipeline.core.engine import BuildResult
from pipeline.core.errors import PipelineError
from pipeline.core.formats import Record
from pipeline.core.graph.model_file import save_model
from pipeline.core.options import EngineOptions, GateLimits
from pipeline.core.output_folder import MODEL, SERVED_ENGINES, SERVED_MODEL, with_data_files
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.fixed_noise import noise_dependent
from pipeline.core.runtime.parallel import ThreadPool
from pipeline.core.runtime.progress import log
from pipeline.execution import machine
from pipeline.qdq.prepare.opset import PER_CHANNEL_OPSET
from pipeline.release.deployment import BuiltEngine, Deployment, Interface
from pipeline.release.workspace import Workspace
from pipeline.served.graph import served_graph, served_plan, served_profiles
from pipeline.tasks.stored_task import task_as_json
from pipeline.verify.engine.audit import audit
from pipeline.verify.findings import Check, checked
from pipeline.verify.served_check import COMPARED_SAMPLES, ServedGraphCheck
from pipeline.verify.verification import Verification

NOT_SERVED = f"`predict` uses {MODEL} or its engine, which is slower and as accurate. Please report it."


class Served(Record):
    """What was staged, and its checks."""

    interface: Interface | None = None
    checks: list[Check] = Field(default_factory=list)


def stage_served(ws: Workspace, job: Verification, deployment: Deployment, recipe: Recipe) -> Served:
    """Stages the served graph of a release that passed."""
    if not _can_be_served(job, deployment):
        return Served()
    options, limits = recipe.view(EngineOptions), recipe.view(GateLimits)
    if recipe.metric is not None:  # its limit is in the user's unit, and it reads the model's own outputs
        limits = replace(limits, max_drop=None)
    build = job.candidate.build if deployment.engine else None

    def produce() -> Served:
        try:
            return _served(ws, job, deployment, build, options, limits)
        except PipelineError as error:
            _unstage(ws, [*with_data_files(SERVED_MODEL), *SERVED_ENGINES.values()])
            return Served(checks=[_check("served", False, f"There is no served graph. {error}")])

    engine = job.candidate.engine_path
    if engine and why_cannot_execute(engine, options) is None:
        return produce()  # never reused: the driver and the GPU are inputs too
    builder = deployment.engine and machine.builder_fingerprint(deployment.engine.backend)
    inputs = [job.key, deployment.model_dump_json(exclude={"name"}), builder, job.calib and job.calib.fingerprint()]
    return ws.cached("served", inputs, produce, Served)


def _can_be_served(job: Verification, deployment: Deployment) -> bool:
    """Behind a plugin or a random operator the served graph could not be checked, and the DLA takes no uint8."""
    model = job.candidate.model
    if model is None or deployment.model != MODEL or model.opset < PER_CHANNEL_OPSET:
        return False
    if job.reference is not job.float_model or noise_dependent(job.float_model):
        return False
    takes_files = deployment.preprocessing is not None or deployment.tokenizing is not None
    return takes_files and deployment.runtime in ("tensorrt", "onnxruntime")


def _served(
    ws: Workspace,
    job: Verification,
    deployment: Deployment,
    build: BuildResult | None,
    options: EngineOptions,
    limits: GateLimits,
) -> Served:
    model, plan, preprocessing = job.candidate.model, job.candidate.plan, deployment.preprocessing
    assert model is not None and plan is not None
    data = job.calib if job.calib and preprocessing != getattr(job.val, "preprocessing", None) else job.val
    served = served_graph(model, preprocessing, job.task, data.batch(0).feed)
    if served is None:
        return Served()
    trial = ServedGraphCheck(job, served, served_plan(plan, served.model), data)
    interface = Interface.of(served.model, SERVED_MODEL)
    interface.preprocessing, interface.decoding = served.preprocessing, task_as_json(served.task)
    interface.profiles = served_profiles(deployment.profiles, preprocessing, served)
    compared = min(len(data), COMPARED_SAMPLES)
    checks = [_check("served", True, f"The served graph gives the judged model's results, on {compared} samples.")]
    with ThreadPool(1) as pool:  # the builder is a process of its own, which leaves a core free
        comparing = pool.submit(trial.why_graph_differs)
        if job.options.compute.device != "cpu":  # it would disturb the builder's timing of its kernels
            wait([comparing])
        if build:
            try:
                checks.append(_stage_engine(ws, trial, interface, deployment, build, options, limits))
            except PipelineError as error:
                checks.append(_check("served-engine", False, f"There is no served engine. {error}"))
    if interface.engine is None or comparing.result():
        _unstage(ws, SERVED_ENGINES.values())
    if difference := comparing.result():
        return Served(checks=[_check("served", False, f"The served graph is left out. {difference}")])
    save_model(served.model, ws.path(SERVED_MODEL))
    return Served(interface=interface, checks=checks)


def _stage_engine(
    ws: Workspace,
    trial: ServedGraphCheck,
    interface: Interface,
    deployment: Deployment,
    build: BuildResult,
    options: EngineOptions,
    limits: GateLimits,
) -> Check:
    """Builds as the release's engine was built, and enters the engine in `interface` if it passes."""
    assert build.backend != "simulate"
    log.info("Building the served engine")
    path, settings = ws.path(SERVED_ENGINES[build.backend]), deployment.settings
    builder = replace(options.builder, tf32=settings.tf32, workspace=settings.workspace)
    builder = replace(builder, compute_capability=tuple(build.compute_capabilities))
    built = BuildJob(trial.served.model, trial.plan, build.backend, builder).build(interface.profiles, path).result
    audited = audit(trial.plan, trial.served.model, built.layers)
    if not audited.passed:
        return _check("served-engine", False, f"The served engine is left out. Its audit says {audited.summary()}.")
    message = f"The served engine has {audited.summary()}. It was not run."
    if why_cannot_execute(path, options) is None:
        with open_runner(path, options) as engine:
            evaluation, fault = trial.judge_engine(engine, limits)
        if fault:
            return _check("served-engine", False, f"The served engine is left out. {fault}")
        message = f"The served engine ran, and keeps {evaluation.retention:.2%} by {evaluation.metric.name}."
    interface.engine = BuiltEngine.of(path.name, built)
    return _check("served-engine", True, message)


def _check(name: str, passed: bool, message: str) -> Check:
    return checked(name, passed, message, NOT_SERVED, otherwise="warn")


def _unstage(ws: Workspace, names: Iterable[str]) -> None:
    for name in names:
        ws.path(name).unlink(missing_ok=True)
