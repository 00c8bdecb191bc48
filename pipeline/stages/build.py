"""The build stage: choose a builder, make the engine, and audit it against the plan."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.build import builder, machine
from pipeline.build.choice import choose_backend, compute_capabilities
from pipeline.build.profiles import describe, open_inputs, profiles_for
from pipeline.build.record import BUILD_LOG, BUILD_RECORD, BuildRecord, save_build
from pipeline.core.engine import BACKEND_TITLES, ENGINE_NAMES, BuildResult, Profile
from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import hash_file, write_atomic
from pipeline.core.model import Model
from pipeline.core.model_file import load_model
from pipeline.core.plan import WEIGHTED_OPS, Plan
from pipeline.core.plan_file import load_plan
from pipeline.core.progress import log
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import recipe_values
from pipeline.core.target import load_target
from pipeline.data.preprocess import preprocessing_for
from pipeline.qdq.lint import lint
from pipeline.qdq.read import read_plan
from pipeline.release.layout import FLOAT_MODEL, MODEL, PLAN, REJECTED_SUFFIX, with_companions
from pipeline.release.storage import duplicate
from pipeline.release.workspace import Workspace
from pipeline.stages.build_job import Job
from pipeline.stages.execute import RUNNERS
from pipeline.verify.audit import Audit, audit

SCALE_TOLERANCE = 1e-3  # a scale may be stored in FP16


@dataclass(frozen=True)
class BuildOutcome:
    result: BuildResult
    audit: Audit | None  # None where no engine was built
    engine: Path | None
    refusals: tuple[str, ...] = ()  # without a builder, what lint says that one would do

    @property
    def passed(self) -> bool:
        return not self.refusals and (self.audit is None or self.audit.passed)

    def summary(self) -> str:
        verdict = "PASS" if self.passed else "FAIL"
        if self.audit is None:
            return "\n".join([f"{verdict}: simulated, no engine was built: {self.result.note}", *self.refusals])
        lines = [f"{verdict}: built by {self.result.builder}; accuracy is not checked here, `verify` does that"]
        lines.append(f"audit    {self.audit.summary()}")
        if self.audit.quantized_share is not None:
            lines.append(f"share    {self.audit.quantized_share:.1%} of multiply-adds are quantized in the engine")
        lines += [f"profile  {describe(profile)}" for profile in self.result.profiles]
        lines += [f"note     {self.result.note}"] if self.result.note else []
        return "\n".join([*lines, f"engine   {self.engine}"])


def check_machine(recipe: Recipe) -> None:
    """Raises at once what would otherwise stop a run after its long work."""
    target = load_plan(recipe.plan).target if recipe.plan else load_target(recipe.target)
    choose_backend(recipe, target)
    compute_capabilities(recipe.compute_capability, recipe.precision == "fp8")
    if missing := [library for library in recipe.plugin if not library.is_file()]:
        raise InputError(f"There is no plugin library {missing[0]}. Check --plugin.")
    if recipe.require == "executed" and (lacking := RUNNERS[recipe.runner].lacking()):
        raise MachineError(f"--require executed cannot be met: {lacking}.")


def build_command(model_path: Path, out: Path, recipe: Recipe) -> BuildOutcome:
    model = load_model(model_path)
    own_plan = plan_beside(model_path, model)
    companions = _companions(model_path) if own_plan else {}
    with Workspace(out, inputs=[model_path, *companions.values()]) as ws:
        if model_path.parent.resolve() != out.resolve():  # so that `verify` needs only the new folder
            for name, path in companions.items():
                duplicate(path, ws.path(name))
        source = ws.path(MODEL) if ws.path(MODEL).exists() else model_path
        result = _build_stage(ws, source, model, own_plan, recipe, asked_to_build=True)
        if result.engine is None:
            outcome = BuildOutcome(result, None, None, _lint_errors(model))
        else:
            checked = audit(own_plan or _plan_as_found(model, result.profiles), model, result.layers)
            outcome = BuildOutcome(result, checked, out / (result.engine + ("" if checked.passed else REJECTED_SUFFIX)))
        ws.publish(outcome.passed)
    return outcome


def build_into(ws: Workspace, onnx_path: Path, plan: Plan | None, recipe: Recipe) -> BuildResult:
    """Stages the engine, build.json and build.log. The caller audits, and publishes or rejects."""
    model = load_model(onnx_path)
    model.label = onnx_path.name if onnx_path == ws.path(onnx_path.name) else model.label
    return _build_stage(ws, onnx_path, model, plan, recipe, asked_to_build=False)


def plan_beside(model_path: Path, model: Model) -> Plan | None:
    """The plan.json in the model's folder, if the model has its layers and no scale that it lacks."""
    path = model_path.with_name(PLAN)
    try:
        plan = load_plan(path) if path.is_file() else None
    except InputError as error:
        log.warning("Going by the model's own Q/DQ, not by the plan beside it: %s", error)
        return None
    if plan is None or _layer_names(plan) != _layer_names(found := read_plan(model)):
        return None
    planned, present = _activation_scales(plan), _activation_scales(found)
    known = all(np.isclose(planned, scale, SCALE_TOLERANCE, 0).any() for scale in present)
    return plan if known and bool(planned) == bool(present) else None


def _build_stage(
    ws: Workspace, path: Path, model: Model, plan: Plan | None, recipe: Recipe, asked_to_build: bool
) -> BuildResult:
    backend, reason = choose_backend(recipe, plan.target if plan else load_target(recipe.target), asked_to_build)
    if backend is None:
        result = BuildResult(backend="simulate", note=reason)
    else:
        job = Job(model, plan or read_plan(model), backend, recipe, path if plan else None)
        seen = _seen_shapes(model, plan, recipe)
        choices = [profiles_for(model, recipe, seen, max_batch) for max_batch in (recipe.max_batch, 1)]
        inputs = [model.digest, job.plan.model_dump_json(), machine.builder_fingerprint(backend), choices]
        key = [*inputs, backend, recipe_values(recipe, "build"), recipe.require, [*map(ws.hash, recipe.plugin)]]
        result = ws.cached("build", key, lambda: _build_or_fall_back(ws, job, *choices), BuildResult)
    if result.note:
        remark = log.info if recipe.backend == "simulate" else log.warning
        remark("%s%s", "" if result.built else "No engine is built: ", result.note)
    _stage_record(ws, path, result)
    return result


def _build_or_fall_back(ws: Workspace, job: Job, profiles: list[Profile], unbatched: list[Profile]) -> BuildResult:
    log.info("Building with %s%s", BACKEND_TITLES[job.backend], "".join(f", {describe(held)}" for held in profiles))
    try:
        built = job.build(profiles, ws.path(ENGINE_NAMES[job.backend]))
    except builder.MissingOperator as error:
        if job.recipe.backend != "auto" or job.recipe.require != "simulated":
            raise
        return BuildResult(backend="simulate", note=str(error))
    except builder.ContradictedProfile:
        if profiles == unbatched:
            raise
        # The range was our choice, not the user's: the batch axis is declared dynamic, and is not.
        result = _build_or_fall_back(ws, job, unbatched, unbatched)
        result.note = result.note or f"The model cannot take a larger batch; built for {describe(unbatched[0])} only."
        return result
    write_atomic(ws.path(BUILD_LOG), built.log)
    return built.result


def _stage_record(ws: Workspace, path: Path, result: BuildResult) -> None:
    staged = path == ws.path(path.name)
    same_drive = path.absolute().anchor == ws.out.absolute().anchor
    where = path.name if staged else os.path.relpath(path.resolve(), ws.out.resolve()) if same_drive else path
    engine = hash_file(ws.path(result.engine)) if result.engine else None
    record = BuildRecord(
        model=Path(where).as_posix(), model_sha256=hash_file(path), engine_sha256=engine, result=result
    )
    save_build(record, ws.path(BUILD_RECORD))


def _seen_shapes(model: Model, plan: Plan | None, recipe: Recipe) -> dict[str, list[list[int]]]:
    """Those of calibration; failing that, the size to which an image would be brought."""
    seen = dict(plan.input_shapes) if plan else {}
    if len(model.inputs) == 1 and open_inputs(model, seen):
        try:
            # Only the size matters here, and with --size any preset gives the same.
            sized = replace(recipe, preprocess=recipe.preprocess or "raw") if recipe.size else recipe
            image, _ = preprocessing_for(model, sized).apply(np.zeros((32, 32, 3), np.uint8))
        except InputError:  # not an image model, or one of unknown size: the profile's own message then asks for shapes
            return seen
        batch = (model.inputs[0].shape or (1,))[0]
        seen[model.inputs[0].name] = [[batch if isinstance(batch, int) else 1, *image.shape[-3:]]] * 3
    return seen


def _plan_as_found(model: Model, profiles: list[Profile]) -> Plan:
    shapes = {name: held.opt for name, held in profiles[0].items()} if profiles else {}
    dynamic = {spec.name for spec in model.inputs if spec.static_shape is None}
    specs = model.infer_specs({name: shape for name, shape in shapes.items() if name in dynamic})
    return read_plan(model, specs)


def _companions(model_path: Path) -> dict[str, Path]:
    """The files of a `quantize` folder that go with its model, by their names in an output folder."""
    if model_path.name != MODEL:
        return {}
    names = (held for name in (MODEL, PLAN, FLOAT_MODEL) for held in with_companions(name))
    return {name: model_path.with_name(name) for name in names if model_path.with_name(name).is_file()}


def _lint_errors(model: Model) -> tuple[str, ...]:
    return tuple(str(finding) for finding in lint(model) if finding.severity == "error")


def _layer_names(plan: Plan) -> set[str]:
    return {name for name, node in plan.nodes.items() if node.op in WEIGHTED_OPS}


def _activation_scales(plan: Plan) -> list[float]:
    held = (quantizer for quantizer in plan.active_quantizers().values() if quantizer.kind == "activation")
    return [quantizer.scale for quantizer in held if isinstance(quantizer.scale, float)]
