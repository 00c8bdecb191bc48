"""A stored plan, perhaps edited by hand, made ready to render again."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from pipeline.core.errors import InputError
from pipeline.core.graph.bodies import as_model, bodies_of, hoisted
from pipeline.core.graph.model import Model
from pipeline.core.graph.patterns import matching_nodes
from pipeline.core.options import Options
from pipeline.core.output_folder import PLAN_ARRAYS
from pipeline.core.plan import NodePlan, Plan, QuantizingRule, load_plan
from pipeline.core.recipe import FloatType, Override, PrecisionChoice
from pipeline.core.runtime.progress import log
from pipeline.core.target import load_target
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.placement.place import USER, protect_fp32_layers
from pipeline.qdq.prepare.rewrites import rewritten


@dataclass(frozen=True)
class ReplayOptions(Options):
    """What applies on top of a stored plan, or must agree with it."""

    fp32: tuple[str, ...]
    target: str
    precision: PrecisionChoice | None
    float_type: FloatType | None
    overrides: tuple[Override, ...]
    given_options: frozenset[str]


def replay(source: Model, path: Path, out: Path, options: ReplayOptions) -> tuple[Model, Plan, Fitted]:
    """Returns the prepared model, the plan and its arrays, which may lie beside the plan or in the folder `out`."""
    plan = load_plan(path)
    if plan.model_digest != source.digest and plan.model_digest != source.exact_digest():
        raise InputError(
            f"{path} was made for another model than {source.label}. Give that model, or quantize with --calib."
        )
    _check_options(plan, path, options)
    fitted = Fitted.load_for_plan(plan, [path.with_name(PLAN_ARRAYS), path.with_suffix(".npz"), out / PLAN_ARRAYS])
    if fitted.rescaled_tensors() != {name for rescaling in plan.rescalings for name in rescaling.tensors[:1]}:
        raise InputError(f"{path}: its weights were fitted to other `rescalings`. Restore them and `arrays_digest`.")
    model = rewritten(source, plan.rewrites).model
    searched = hoisted(model) if plan.bodies else model
    _settle(
        model, plan, path, {name for pattern in options.fp32 for name in matching_nodes(searched, pattern, "--fp32")}
    )
    if plan.search and plan.search.judged != plan.arithmetic_digest():
        plan.search = None
        if plan.trade_off:
            plan.trade_off.plans = []
    protect_fp32_layers(model, plan)
    return model, plan, fitted


def _settle(model: Model, plan: Plan, path: Path, pinned: set[str]) -> None:
    """Checks the plan of one graph, completes its edits and pins nodes. Then does the same for its bodies."""
    _check_nodes(model, plan, path)
    _settle_edits(plan)
    plan.move_to_fp32({name: USER for name, node in plan.nodes.items() if name in pinned and node.precision != "fp32"})
    for body in bodies_of(model):
        if inner := plan.bodies.get(body.key):
            prepared = rewritten(as_model(model, body), inner.rewrites).model
            _settle(prepared, inner, path, set(inner.flattened().nodes) if body.node.name in pinned else pinned)
            protect_fp32_layers(prepared, inner)


def _check_options(plan: Plan, path: Path, options: ReplayOptions) -> None:
    """Refuses options that contradict the plan. The recipe that made the plan may come with it."""
    for name, flag, given, planned in (
        ("float_type", "--float", options.float_type, plan.float_type),
        ("precision", "--precision", options.precision, plan.shipped_precision),
        ("target", "--target", load_target(options.target).name, plan.target.name),
    ):
        if name in options.given_options and given not in (planned, "auto"):
            raise InputError(f"{path} is for {flag} {planned}, not {given}. Drop {flag}, or quantize without --plan.")
    if options.overrides:
        log.warning("The overrides have no effect with --plan, which is replayed as it stands. Edit %s instead.", path)


def _check_nodes(model: Model, plan: Plan, path: Path) -> None:
    if odd := plan.nodes.keys() ^ model.node.keys():
        raise InputError(
            f"{path} and the model disagree on node {min(odd)!r}. Edit entries, but don't add or remove any."
        )
    for name, node in plan.nodes.items():
        for ports, tensors in ((node.inputs, model.node[name].input), (node.outputs, model.node[name].output)):
            if absent := [port for port in ports if not 0 <= port < len(tensors)]:
                raise InputError(f"{path}: node {name!r} has no port {absent[0]}. Remove that entry.")
        if node.quantized and (not (node.inputs or node.outputs) or node.precision != plan.quantized_precision):
            raise InputError(f"{path}: node {name!r} has no {node.precision} quantizers. Set its precision back.")
        if node.precision == "fp16" and plan.float_type != "fp16":
            raise InputError(f"{path}: node {name!r} is fp16 in an FP32 plan. Quantize with --float fp16 first.")


def _settle_edits(plan: Plan) -> None:
    """Gives each hand-edited precision a reason to match, and applies it to the node's fusion group."""
    edited = {
        name: node
        for name, node in plan.nodes.items()
        if node.inputs and node.quantized != (node.rule in get_args(QuantizingRule))
    }
    for name, node in plan.nodes.items():
        leader = None if name in edited else edited.get(node.group or "")
        if leader and not leader.quantized and node.precision != "unchanged":
            node.precision, node.rule, node.reason = leader.precision, "user", f"goes with {node.group}"
        elif leader and leader.quantized and node.rule in ("user", "search", "last", "small", "slower"):
            _rejoin(node, plan)
        elif edited and node.rule == "island":  # protect_fp32_layers finds those that are still needed
            node.precision, node.rule, node.reason = "fp16", "fused" if node.group else "float", "a non-quantized layer"
    for node in edited.values():
        node.rule, node.reason = "forced" if node.quantized else "user", f"set to {node.precision} by hand"


def _rejoin(node: NodePlan, plan: Plan) -> None:
    node.precision = plan.quantized_precision if node.inputs or node.outputs else plan.float_type
    node.rule, node.reason = "skip" if node.inputs else "fused", f"goes with {node.group}"
