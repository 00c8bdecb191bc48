"""The build stage: choose a builder, make the engine, and audit it against the plan."""

from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.build.backend_choice import (
    RTX_FLOAT_ONLY,
    choose_backend,
    compute_capabilities,
    rtx_covers,
    why_unsuitable,
)
from pipeline.build.job import BuildJob, build_or_fall_back, check_rtx_executes
from pipeline.build.profiles import profiles_for, seen_shapes
from pipeline.build.record import BuildRecord, read_build, save_build
from pipeline.build.runners import RUNNERS
from pipeline.core.engine import ENGINE_NAMES, BuildResult, BuildSettings, Profile
from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import hash_file, write_atomic
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import external_data, hash_external_data, load_model, save_model
from pipeline.core.locations import in_every_string, path_remover
from pipeline.core.options import BackendOptions, BuilderOptions, PreprocessOptions, ProfileOptions
from pipeline.core.output_folder import (
    BUILD_LOG,
    BUILD_RECORD,
    FLOAT_MODEL,
    MODEL,
    PLAN,
    REJECTED_SUFFIX,
    with_data_files,
)
from pipeline.core.plan import Plan, load_plan
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.progress import log
from pipeline.core.speed_records import GpuSpec
from pipeline.core.target import load_target
from pipeline.execution import machine
from pipeline.execution.engine_file import why_invalid
from pipeline.execution.shapes import describe
from pipeline.qdq.lint.rules import lint
from pipeline.qdq.prepare.opset import LAST_OF_TENSORRT_8
from pipeline.qdq.read.as_plan import plan_beside, read_plan
from pipeline.release.cache import duplicate
from pipeline.release.workspace import Workspace
from pipeline.speed.estimator import batch_of
from pipeline.speed.gpu import load_gpu
from pipeline.verify.engine.audit import Audit, audit


@dataclass(frozen=True)
class BuildOutcome:
    """The builder's result, the engine's path and its audit."""

    result: BuildResult
    audit: Audit | None  # None where no engine was built
    engine: Path | None
    refusals: tuple[str, ...] = ()  # lint errors, where no engine was built

    @property
    def passed(self) -> bool:
        """Whether the audit passed or, without an engine, lint found no error."""
        return not self.refusals and (self.audit is None or self.audit.passed)

    def summary(self) -> str:
        """Returns the verdict and its details, as `build` prints them."""
        verdict = "PASS" if self.passed else "FAIL"
        if self.audit is None:
            return "\n".join([f"{verdict}: simulated, no engine was built: {self.result.note}", *self.refusals])
        lines = [f"{verdict}: built by {self.result.builder}; accuracy is not checked here, `verify` does that"]
        lines.append(f"audit    {self.audit.summary()}")
        if self.audit.quantized_share is not None:
            lines.append(f"share    {self.audit.quantized_share:.1%} of multiply-adds are quantized in the engine")
        lines += [f"profile  {describe(profile)}" for profile in self.result.profiles]
        if self.result.note:
            lines.append(f"note     {self.result.note}")
        return "\n".join([*lines, f"engine   {self.engine or 'none'}"])


def audit_build(model: Model, plan: Plan | None, result: BuildResult, out: Path) -> BuildOutcome:
    """Audits the engine against the plan, or against the model's own Q/DQ. Without an engine, lint stands in."""
    if result.engine is None:
        errors = tuple(str(finding) for finding in lint(model) if finding.severity == "error")
        return BuildOutcome(result, None, None, errors)
    checked = audit(plan or _plan_as_found(model, result.profiles), model, result.layers)
    return BuildOutcome(result, checked, out / (result.engine + ("" if checked.passed else REJECTED_SUFFIX)))


def _plan_as_found(model: Model, profiles: list[Profile]) -> Plan:
    """Reads a plan from the model's Q/DQ, at the first profile's opt shapes."""
    shapes = {name: bounds.opt for name, bounds in profiles[0].items()} if profiles else {}
    dynamic = {spec.name for spec in model.inputs if spec.static_shape is None}
    specs = model.infer_specs({name: shape for name, shape in shapes.items() if name in dynamic})
    return read_plan(model, specs)


def check_machine(recipe: Recipe) -> None:
    """Checks the builder and its options, which would otherwise stop a run after its long work."""
    target = load_plan(recipe.plan).target if recipe.plan else load_target(recipe.target)
    backend, _ = choose_backend(recipe.view(BackendOptions), target)
    capabilities = compute_capabilities(recipe.compute_capability, recipe.precision == "fp8")
    for gpu in map(load_gpu, recipe.gpu if recipe.compute_capability else ()):
        if not rtx_covers(gpu.capability, capabilities):
            raise InputError(
                f"--compute-capability leaves out {gpu.title}, which has {gpu.compute_capability}. Drop it, or --gpu."
            )
    if missing := [library for library in recipe.plugin if not library.is_file()]:
        raise InputError(f"There is no plugin library {missing[0]}. Check --plugin.")
    if recipe.require == "executed" and (lacking := RUNNERS[recipe.runner].lacking()):
        raise MachineError(f"--require executed cannot be met: {lacking}.")
    if backend == "tensorrt-rtx" and (recipe.require == "executed" or recipe.tune):
        check_rtx_executes(recipe.view(BuilderOptions))


def check_opset(model: Model, recipe: Recipe) -> None:
    """Raises InputError if --trt-version names a TensorRT that cannot read this finished model."""
    if recipe.trt_version == "8.6" and model.opset > LAST_OF_TENSORRT_8:
        raise InputError(
            f"{model.label} has opset {model.opset}, and TensorRT 8.6 reads up to {LAST_OF_TENSORRT_8}. "
            "Quantize the float model with --trt-version 8.6, or drop that option."
        )


def build_command(model_path: Path, out: Path, recipe: Recipe) -> BuildOutcome:
    """Builds and audits an engine from any ONNX file, into the folder `out`."""
    model = load_model(model_path)
    own_plan = plan_beside(model_path, model)
    companions = _companions(model_path) if own_plan else {}
    with Workspace(out, inputs=[model_path, *companions.values()]) as ws:
        if model_path.parent.resolve() != out.resolve():  # so that `verify` needs only the new folder
            for name, path in companions.items():
                _stage_copy(path, ws.path(name))
        source = ws.path(MODEL) if ws.path(MODEL).exists() else model_path
        result = _build_stage(ws, source, model, own_plan, recipe, asked_to_build=True)
        outcome = audit_build(model, own_plan, result, out)
        # Whoever builds on a GPU, or names compute capabilities, wants the engine for those.
        engine = ws.path(result.engine) if result.engine else None
        is_wanted = recipe.compute_capability or not (engine and why_invalid(engine))
        if own_plan and not is_wanted and (reason := why_unsuitable(result, own_plan.goal, engine)):
            outcome = replace(outcome, result=withhold_engine(ws, reason), engine=None)
        ws.publish(outcome.passed)
    return outcome


def build_into(ws: Workspace, onnx_path: Path, plan: Plan | None, recipe: Recipe) -> BuildResult:
    """Stages the engine, build.json and build.log. The caller audits, and publishes or rejects."""
    model = load_model(onnx_path)
    model.label = onnx_path.name if onnx_path == ws.path(onnx_path.name) else model.label
    with ws.times.of("build"):
        return _build_stage(ws, onnx_path, model, plan, recipe, asked_to_build=False)


def withhold_engine(ws: Workspace, reason: str) -> BuildResult:
    """Takes the staged engine out of the release, once it has served for the audit."""
    record = read_build(ws.path(BUILD_RECORD))
    ws.path(str(record.result.engine)).unlink()
    record.engine_sha256 = record.result.engine = None
    record.result.note = f"The engine served for the audit and is not shipped: {reason}."
    save_build(record, ws.path(BUILD_RECORD))
    return record.result


def _build_stage(
    ws: Workspace, path: Path, model: Model, plan: Plan | None, recipe: Recipe, asked_to_build: bool
) -> BuildResult:
    choice = recipe.view(BackendOptions)
    backend, reason = choose_backend(choice, plan.target if plan else load_target(recipe.target), asked_to_build)
    if backend is None:
        result = BuildResult(backend="simulate", note=reason)
    elif plan is None and load_target(recipe.target).runtime == "tensorrt-dla":
        raise InputError(f"A DLA engine needs the plan.json of {path}. Run `quantize --target {recipe.target}` first.")
    else:
        options, shapes = recipe.view(BuilderOptions), recipe.view(ProfileOptions)
        if plan:
            options, shapes = _for_goal(options, shapes, model, plan, load_gpu(recipe.gpu[0]) if recipe.gpu else None)
        job = BuildJob(model, plan or read_plan(model), backend, options, path if plan else None)
        seen = seen_shapes(model, plan, recipe.view(PreprocessOptions))
        profiles = profiles_for(model, shapes, seen)
        unbatched = profiles_for(model, replace(shapes, max_batch=1, batch=None), seen)

        def produce() -> BuildResult:
            shorten = path_remover([path, ws.out, *recipe.plugin])
            built = build_or_fall_back(job, profiles, unbatched, ws.path(ENGINE_NAMES[backend]), choice)
            if built.result.built:
                write_atomic(ws.path(BUILD_LOG), shorten(built.log))
            return BuildResult.model_validate(in_every_string(shorten, built.result.model_dump(mode="json")))

        inputs = [model.digest, job.plan.decisions_digest(), backend, machine.builder_fingerprint(backend)]
        key = [*inputs, profiles, unbatched, job.options.digest(), choice.digest()]
        result = ws.cached("build", key, produce, BuildResult)
    if result.note:
        remark = log.info if recipe.backend == "simulate" else log.warning
        remark("%s%s", "" if result.built else "No engine is built: ", result.note)
    _stage_record(ws, path, result, recipe)
    return result


def _for_goal(
    options: BuilderOptions, shapes: ProfileOptions, model: Model, plan: Plan, named: GpuSpec | None
) -> tuple[BuilderOptions, ProfileOptions]:
    """Returns the options with the plan's GPU and batch, where the builder's defaults would miss those."""
    goal, gpu = plan.goal, named or plan.goal.gpu
    if gpu and gpu.capability == RTX_FLOAT_ONLY and not plan.int8_share and not options.compute_capability:
        options = replace(options, compute_capability=(gpu.compute_capability,))
    usual = batch_of(model, {name: seen[1] for name, seen in plan.input_shapes.items()})
    if shapes.batch is None and goal.batch != usual:
        shapes = replace(shapes, batch=goal.batch)
    return options, shapes


def _stage_record(ws: Workspace, path: Path, result: BuildResult, recipe: Recipe) -> None:
    plugins = recipe.plugin
    engine = hash_file(ws.path(result.engine)) if result.engine else None
    record = BuildRecord(
        model=ws.recorded_path(path),
        model_sha256=hash_file(path),
        external_data=hash_external_data(path),
        plugins={ws.recorded_path(library): hash_file(library) for library in plugins if library.is_file()},
        engine_sha256=engine,
        settings=BuildSettings(tf32=recipe.tf32, workspace=recipe.workspace, plugins=[each.name for each in plugins]),
        result=result,
    )
    save_build(record, ws.path(BUILD_RECORD))


def _stage_copy(path: Path, target: Path) -> None:
    """Stages a file. A model whose weights lie under other names is saved anew, so that the release is whole."""
    if path.suffix == ".onnx" and set(external_data(path)) - set(with_data_files(path.name)):
        save_model(load_model(path), target)
    elif not target.exists():
        duplicate(path, target)


def _companions(model_path: Path) -> dict[str, Path]:
    """Returns the files of a `quantize` folder that go with its model, by their names in an output folder."""
    if model_path.name != MODEL:
        return {}
    names = (held for name in (MODEL, PLAN, FLOAT_MODEL) for held in with_data_files(name))
    return {name: model_path.with_name(name) for name in names if model_path.with_name(name).is_file()}
