"""From a prepared model, a plan and its fitted arrays to the model that ships. Needs no data."""

from pipeline.core.model import Model
from pipeline.core.plan import Plan
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.half import in_half, shield_fp32_layers
from pipeline.qdq.rescale import rescaled
from pipeline.qdq.write import write_qdq


def render_in_fp32(model: Model, plan: Plan, fitted: Fitted) -> Model:
    return write_qdq(rescaled(model, plan, fitted), plan, fitted)


def render(model: Model, plan: Plan, fitted: Fitted) -> Model:
    """With an FP16 remainder this also records in the plan what has to stay FP32 beside its FP32 layers."""
    if plan.float_type == "fp32":
        return render_in_fp32(model, plan, fitted)
    shield_fp32_layers(model, plan)
    return in_half(render_in_fp32(model, plan, fitted), plan)
