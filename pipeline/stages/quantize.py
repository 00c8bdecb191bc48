"""The quantization stage: from a float model and data, or a plan, to model.int8.onnx and plan.json."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import InputError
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
from pipeline.qdq.prepare import opset_for, prepare
from pipeline.qdq.render import render
from pipeline.release.layout import FLOAT_MODEL, MODEL, PLAN, STATS
from pipeline.release.storage import duplicate
from pipeline.release.workspace import Workspace
from pipeline.stages.calibrate import open_calibration
from pipeline.stages.planning import make_plan
from pipeline.verify.wording import printable

ARRAYS = "plan.npz"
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
            lines += [f"warning   {search.doubt}"] if search.doubt else []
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
            model, plan, fitted = _replayed(ws, source, recipe.plan)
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


def _replayed(ws: Workspace, source: Model, path: Path) -> tuple[Model, Plan, Fitted]:
    plan = load_plan(path)
    if plan.model_digest != source.digest:
        raise InputError(
            f"{path} was made for another model than {source.label}. Give that model, or quantize with --calib."
        )
    fitted = Fitted.belonging_to(plan, [path.with_name(ARRAYS), path.with_suffix(".npz"), ws.out / ARRAYS])
    model = prepare(source, plan.decompose_rnn, opset_for(plan.float_type, plan.target.activations.dtype)).model
    if odd := plan.nodes.keys() ^ model.node.keys():
        raise InputError(
            f"{path} and the model disagree on node {min(odd)!r}. Edit entries, but don't add or remove any."
        )
    _check_ports(model, plan, path)
    _settle_edits(plan, path)
    if path.with_name(STATS).is_file() and path.with_name(FLOAT_MODEL).is_file():
        duplicate(path.with_name(STATS), ws.path(STATS))
    return model, plan, fitted


def _check_ports(model: Model, plan: Plan, path: Path) -> None:
    for name, entry in plan.nodes.items():
        for ports, tensors in ((entry.inputs, model.node[name].input), (entry.outputs, model.node[name].output)):
            if odd := [port for port in ports if not 0 <= port < len(tensors)]:
                raise InputError(f"{path}: node {name!r} has no port {odd[0]}. Remove that entry.")


def _settle_edits(plan: Plan, path: Path) -> None:
    """A precision changed by hand gets a reason to match, and the search no longer speaks for the model."""
    for name, node in plan.nodes.items():
        if node.quantized and (not (node.inputs or node.outputs) or node.precision != plan.quantized_precision):
            raise InputError(f"{path}: node {name!r} has no {node.precision} quantizers. Set its precision back.")
        if node.precision == "fp16" and plan.float_type != "fp16":
            raise InputError(f"{path}: node {name!r} is fp16 in an FP32 plan. Quantize with --float fp16 first.")
        was_quantized = node.rule in ("weighted", "forced", "skip", "other", "tied")
        if node.inputs and node.quantized != was_quantized:
            node.rule, node.reason = "forced" if node.quantized else "user", f"set to {node.precision} by hand"
            plan.search = None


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
    save_plan(plan, ws.path(PLAN))
    save_model(source, ws.path(FLOAT_MODEL))
    return [str(finding) for finding in findings if finding.severity == "error"]


def _missed_budgets(plan: Plan, recipe: Recipe) -> list[str]:
    missed = []
    if (search := plan.search) and not search.met:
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
