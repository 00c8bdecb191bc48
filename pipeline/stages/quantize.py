"""The quantization stage: from a float model and data, or a plan, to model.int8.onnx and plan.json."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.model import Model
from pipeline.core.model_file import load_model, save_model
from pipeline.core.plan import Plan
from pipeline.core.plan_file import load_plan, save_plan
from pipeline.core.progress import log
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import recipe_values
from pipeline.core.samples import Source
from pipeline.core.target import load_target
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.lint import lint
from pipeline.qdq.render import render
from pipeline.release.layout import FLOAT_MODEL, MODEL, PLAN
from pipeline.release.workspace import Workspace
from pipeline.stages.calibrate import open_calibration
from pipeline.stages.planning import make_plan
from pipeline.stages.replay import ARRAYS, replayed
from pipeline.verify.wording import printable

NAMES_SHOWN = 8


@dataclass(frozen=True)
class Quantized:
    plan: Plan
    folder: Path
    problems: tuple[str, ...] = ()

    @property
    def model(self) -> Path:
        return self.folder / MODEL

    @property
    def passed(self) -> bool:
        return not self.problems

    def summary(self) -> str:
        plan, fallback = self.plan, self.plan.fallback_layers
        lines = ["Quantized. `verify` or `run` gives the verdict." if self.passed else "FAIL", *self.problems]
        lines.append(f"share     {plan.int8_share:.1%} of multiply-adds are quantized, for {plan.target.name}")
        more = f" and {len(fallback) - NAMES_SHOWN} more" if len(fallback) > NAMES_SHOWN else ""
        lines.append(f"fallback  {', '.join(fallback[:NAMES_SHOWN]) or 'none'}{more}")
        if search := plan.search:
            lines.append(
                f"budget    {search.measure} {search.reached:.4f} on {search.samples} held-back samples, simulated"
            )
        return "\n".join(map(printable, [*lines, f"files     {self.model}, {self.folder / PLAN}"]))


def quantize_command(model_path: Path, out: Path, recipe: Recipe) -> Quantized:
    source = load_model(model_path)
    calib = None if recipe.plan else open_calibration(source, recipe)
    with Workspace(out, inputs=[model_path, recipe.plan, recipe.thresholds]) as ws:
        result = quantize_into(ws, source, recipe, calib)
        ws.publish(result.passed)
    return result


def quantize_into(ws: Workspace, source: Model, recipe: Recipe, calib: Source | None) -> Quantized:
    """Replays `recipe.plan` if there is one; otherwise `calib` is needed."""

    made: list[Plan] = []

    def produce() -> list[str]:
        if recipe.plan:
            model, plan, fitted = replayed(ws, source, recipe.plan, recipe)
        else:
            assert calib is not None
            model, plan, fitted = make_plan(ws, source, calib, recipe)
        made.append(plan)
        return _write(ws, source, model, plan, fitted)

    errors = ws.cached("quantize", _inputs(ws, source, recipe, calib), produce)
    plan = made[0] if made else load_plan(ws.path(PLAN))
    return Quantized(plan, ws.out, (*errors, *_missed_budgets(plan, recipe)))


def _inputs(ws: Workspace, source: Model, recipe: Recipe, calib: Source | None) -> list[object]:
    # The user's own code, or a file that it reads, can change without notice.
    unknowable = recipe.plan or recipe.calibrator or any(override.calibrator for override in recipe.overrides)
    return [
        source.digest,
        calib and [calib.fingerprint(), str(recipe.calib and recipe.calib.absolute())],
        recipe_values(recipe, "calibrate", "quantize", "budget"),
        [recipe.min_sqnr, recipe.conf, recipe.device, load_target(recipe.target).model_dump()],
        recipe.thresholds and recipe.thresholds.is_file() and ws.hash(recipe.thresholds),
        uuid.uuid4().hex if unknowable else None,
    ]


def _write(ws: Workspace, source: Model, model: Model, plan: Plan, fitted: Fitted) -> list[str]:
    """Returns lint's errors."""
    written = render(model, plan, fitted)
    findings = lint(written, target=plan.target)
    for finding in findings:
        if finding.severity != "error":
            log.warning("%s", finding)
    save_model(written, ws.path(MODEL))
    del written
    plan.arrays_digest = fitted.digest()
    if plan.arrays_digest:
        fitted.save(ws.path(ARRAYS))
    if plan.search:
        plan.search.judged = plan.arithmetic_digest()
    save_plan(plan, ws.path(PLAN))
    save_model(source, ws.path(FLOAT_MODEL))
    return [str(finding) for finding in findings if finding.severity == "error"]


def _missed_budgets(plan: Plan, recipe: Recipe) -> list[str]:
    missed = []
    if (search := plan.search) and not (search.met or recipe.min_retention <= search.reached < search.wanted):
        short = f"{search.measure} reached {search.reached:.4f}, and {search.wanted:g} is wanted"
        if search.reached >= search.wanted:
            short = f"an output is noisier than --min-sqnr {recipe.min_sqnr:g} dB allows"
        missed.append(
            f"The budget cannot be met: with {plan.int8_share:.1%} quantized, {short}. "
            "Lower --min-int8 or --min-retention, or calibrate on more data."
        )
    if plan.int8_share < recipe.min_int8 - 1e-9:
        missed.append(f"{plan.int8_share:.1%} is quantized, below --min-int8 {recipe.min_int8:g}. `explain` says why.")
    return missed
