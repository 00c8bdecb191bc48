"""The estimates that summaries and reports show, with the flags that would do better."""

from pipeline.core.graph.bodies import bodies_of
from pipeline.core.graph.cost import Specs
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import is_integer_operator
from pipeline.core.options import SpeedOptions
from pipeline.core.plan import Plan
from pipeline.core.recipe import TrtVersion
from pipeline.core.speed_records import MIN_USEFUL_SPEEDUP, Goal, TimeEstimate
from pipeline.qdq.prepare.rewrites import rewritten
from pipeline.speed.estimator import Estimator, batch_axis, specs_at
from pipeline.speed.generations import has_fp8
from pipeline.speed.gpu import built_in_name
from pipeline.speed.pruning import slow_groups

EXAMPLE_VERSIONS: tuple[TrtVersion, ...] = ("10", "11")
ADVICE_EFFORT = 0.1  # of the planner's trials; chosen so that advice costs a fraction of a second


def estimates_for_plan(float_model: Model, plan: Plan, goal: Goal, options: SpeedOptions) -> list[TimeEstimate]:
    """Returns the estimates for a plan of ours."""
    if plan.target.runtime != "tensorrt":
        return []
    model = rewritten(float_model, plan.rewrites).model
    shapes = {name: seen[1] for name, seen in plan.input_shapes.items()}
    if model.node.keys() != plan.nodes.keys() or any(spec.name not in shapes for spec in model.inputs):
        return []
    return estimates_for(model, specs_at(model, shapes), plan, goal, options)


def estimates_for(model: Model, specs: Specs, plan: Plan, goal: Goal, options: SpeedOptions) -> list[TimeEstimate]:
    """Returns the estimates for a model whose nodes the plan names. It may be any tool's Q/DQ model."""
    if any(map(is_integer_operator, model.nodes)) or bodies_of(model):  # the latency model has no control flow
        return []
    versions = EXAMPLE_VERSIONS if goal.trt_version == "10" and not goal.for_time else (goal.trt_version,)
    goals = (goal.model_copy(update={"trt_version": version}) for version in versions)
    return [_advised(Estimator(model, specs, each, options), model, plan) for each in goals]


def _advised(estimator: Estimator, model: Model, plan: Plan) -> TimeEstimate:
    estimate = estimator.estimate(plan)
    sentences = [_advice(estimator, estimate, plan, built_in_name(estimator.gpu) or "auto")]
    fixed = next((spec.shape[batch_axis(model, spec)] for spec in model.inputs if spec.shape), None)
    if isinstance(fixed, int) and fixed != estimate.batch:
        sentences.append(f"The model's batch is fixed at {fixed}: export it for {estimate.batch} to get this speed.")
    estimate.advice = " ".join(filter(None, sentences))
    return estimate


def _advice(estimator: Estimator, estimate: TimeEstimate, plan: Plan, gpu: str) -> str:
    word, goal, made_for = plan.quantized_precision.upper(), estimator.goal, plan.goal
    if "fp8" in plan.precisions and not has_fp8(goal):
        return "There is no FP8 there, so this model will not build: quantize it for that GPU and runtime."
    if made_for.for_time and (made_for.gpu, made_for.trt_version) == (goal.gpu, goal.trt_version):
        if not plan.int8_share:
            return f"{word} does not pay here within the budget, so no layer is quantized."
        return "" if estimate.speedup >= MIN_USEFUL_SPEEDUP else f"{word} does not pay here."
    flags = f"--gpu {gpu} --trt-version {goal.trt_version}"
    lean = _lean(plan)
    lean = lean.with_floats(slow_groups(lean, estimator, effort=ADVICE_EFFORT))
    reachable = estimate.fp16_ms / estimator.milliseconds(lean)
    if max(reachable, estimate.speedup) < MIN_USEFUL_SPEEDUP:
        return f"{word} does not pay there; {flags} plans for that."
    if reachable > MIN_USEFUL_SPEEDUP * estimate.speedup:
        return f"With {flags}: up to {reachable:.2f} times, if the accuracy budget allows."
    return ""


def _lean(plan: Plan) -> Plan:
    """Returns the plan as --gpu would start it: no FP32 that the user did not ask for, no offsets and no factors."""
    lean = plan.copy_for_trial()
    lean.goal, lean.fallback_type = Goal(float_type="fp16"), "fp16"
    lean.rescalings = []
    lean.quantizers = {name: quantizer.without_offsets() for name, quantizer in plan.quantizers.items()}
    for node in lean.nodes.values():
        if node.precision == "fp32" and node.rule not in ("user", "overflow", "imprecise"):
            node.precision = "fp16"
    return lean
