"""The estimate that summaries and reports show."""

from pipeline.core.graph.bodies import bodies_of
from pipeline.core.graph.cost import Specs
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import is_integer_operator
from pipeline.core.options import SpeedOptions
from pipeline.core.plan import Plan
from pipeline.core.speed_records import Goal, TimeEstimate
from pipeline.qdq.prepare.rewrites import rewritten
from pipeline.speed.estimator import Estimator, batch_axis, specs_at
from pipeline.speed.generations import has_fp8


def estimates_for_plan(float_model: Model, plan: Plan, goal: Goal, options: SpeedOptions) -> list[TimeEstimate]:
    """Returns the estimate for a plan of ours, where there can be one."""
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
    estimate = Estimator(model, specs, goal, options).estimate(plan)
    fixed = next((spec.shape[batch_axis(model, spec)] for spec in model.inputs if spec.shape), None)
    if "fp8" in plan.precisions and not has_fp8(goal):
        estimate.advice = "There is no FP8 there, so this model will not build: quantize it for that GPU and runtime."
    elif isinstance(fixed, int) and fixed != estimate.batch:
        estimate.advice = f"The model's batch is fixed at {fixed}: export it for {estimate.batch} to get this speed."
    return [estimate]
