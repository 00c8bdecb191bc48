"""The quantization stage: from a float model and data, or from a plan, to model.int8.onnx and plan.json."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model, public_model
from pipeline.core.graph.model_file import load_model, save_model
from pipeline.core.memory import release_memory
from pipeline.core.options import BackendOptions, DataOptions, EngineOptions, SearchBudget, SpeedOptions
from pipeline.core.output_folder import FLOAT_MODEL, MODEL, PLAN, PLAN_ARRAYS, STATS
from pipeline.core.plan import Plan, load_plan, save_plan
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.progress import log, warn_unless_reported
from pipeline.core.samples import Source
from pipeline.core.target import load_target
from pipeline.data.sources import open_calibration
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.lint.rules import lint
from pipeline.qdq.write.render import render
from pipeline.quantization.passes.overrides import idle_overrides
from pipeline.quantization.passes.tuning import tuning_backend
from pipeline.quantization.planner import Planner, PlannerOptions
from pipeline.quantization.replay import ReplayOptions, replay
from pipeline.quantization.result import Quantized, missed_budgets
from pipeline.quantization.sequence import select_passes
from pipeline.quantization.state import Pass
from pipeline.release.cache import duplicate
from pipeline.release.workspace import Workspace
from pipeline.speed.estimator import estimates_for_plan
from pipeline.stages.calibrate import StatsCollector
from pipeline.stages.goals import goal_for, goal_to_estimate, precisions_for
from pipeline.stages.pairing import check_source
from pipeline.stages.several_gpus import Releases, for_each_gpu, recipes_by_folder


def quantize_command(model_path: Path, out: Path, recipe: Recipe) -> Quantized | Releases[Quantized]:
    """Quantizes a model into the folder `out`."""
    return for_each_gpu(recipes_by_folder(out, recipe), partial(_quantize_for_one, model_path))


def _quantize_for_one(model_path: Path, out: Path, recipe: Recipe, siblings: Sequence[Path]) -> Quantized:
    check_speed_options(recipe)
    source = load_model(model_path)
    check_source(source, out)
    calib = None if recipe.plan else open_calibration(recipe.calib, source, recipe.view(DataOptions))
    with Workspace(out, [model_path, recipe.plan, recipe.thresholds], siblings) as ws:
        result = quantize_into(ws, source, recipe, calib)
        estimates = estimates_for_plan(
            source, result.plan, goal_to_estimate(recipe, result.plan), recipe.view(SpeedOptions)
        )
        result = replace(result, estimates=tuple(estimates), times=ws.times)
        ws.publish(result.passed)
    return result


def check_speed_options(recipe: Recipe) -> None:
    """Checks --tune and --gpu, which would otherwise stop a run after its long work."""
    if recipe.tune and recipe.plan:
        raise InputError("--tune chooses among plans, and --plan replays one as it stands. Drop one of the two.")
    if recipe.tune:
        tuning_backend(recipe.view(BackendOptions), recipe.view(EngineOptions), load_target(recipe.target))
    if not recipe.plan:
        goal_for(recipe)


def quantize_into(ws: Workspace, source: Model, recipe: Recipe, calib: Source | None) -> Quantized:
    """Stages the model and its plan. It replays `recipe.plan` if there is one, and otherwise needs `calib`."""
    with ws.times.of("quantize"):
        return _quantize(ws, source, recipe, calib)


def _quantize(ws: Workspace, source: Model, recipe: Recipe, calib: Source | None) -> Quantized:
    views = (recipe.view(kind) for kind in select_passes(recipe.effort, recipe.without))
    passes = [step for step in views if step.enabled]
    if recipe.plan:
        model, plan, fitted = replay(source, recipe.plan, ws.out, recipe.view(ReplayOptions))
        if recipe.plan.with_name(STATS).is_file() and recipe.plan.with_name(FLOAT_MODEL).is_file():
            duplicate(recipe.plan.with_name(STATS), ws.path(STATS))
        errors = _write(ws, source, model, plan, fitted)
    else:
        assert calib is not None
        errors = _from_data(ws, source, calib, passes, recipe)
        plan = load_plan(ws.path(PLAN))
        for sentence in idle_overrides(plan.flattened(), recipe.overrides):  # here, so that a cached result warns too
            log.warning("%s", sentence)
    if not plan.int8_share and recipe.precision != "fp16":
        message = f"Nothing in {source.label} is quantized; `explain` gives the reason for each node"
        warn_unless_reported(message, "No layer is quantized")
    return Quantized(plan, ws.out, (*errors, *missed_budgets(plan, recipe.view(SearchBudget))))


def _from_data(ws: Workspace, source: Model, calib: Source, passes: list[Pass], recipe: Recipe) -> list[str]:
    collector, options, goal = StatsCollector(ws, source, recipe), recipe.view(PlannerOptions), goal_for(recipe)
    precisions = precisions_for(recipe, goal)

    def produce() -> list[str]:
        state = Planner(source, calib, options, passes, collector.collect, ws.memo).plan(goal, precisions)
        collector.save(state.observed.changed_stats)
        model, plan, fitted = state.model, state.plan, state.fitted
        del state  # its statistics and float outputs would add to the peak while the model is written
        release_memory()
        return _write(ws, source, model, plan, fitted)

    views = [view.digest() for view in (*passes, options, recipe.view(DataOptions))]
    errors = ws.cached("quantize", [source.digest, calib.fingerprint(), views, goal.model_dump(), precisions], produce)
    if "quantize" in ws.reused:
        collector.update_origin()
    return errors


def _write(ws: Workspace, source: Model, model: Model, plan: Plan, fitted: Fitted) -> list[str]:
    """Stages the files, and returns lint's errors."""
    written = render(model, plan, fitted)
    findings = lint(written, target=plan.target)
    for finding in findings:
        if finding.severity != "error":
            log.warning("%s", finding)
    save_model(public_model(written), ws.path(MODEL))
    del written
    plan.arrays_digest = fitted.digest()
    if plan.arrays_digest:
        fitted.save(ws.path(PLAN_ARRAYS))
    if plan.search:
        plan.search.judged = plan.arithmetic_digest()
    save_plan(plan, ws.path(PLAN))
    save_model(public_model(source), ws.path(FLOAT_MODEL))
    return [str(finding) for finding in findings if finding.severity == "error"]
