"""From a prepared model, a plan and its fitted arrays to the model that ships. Needs no data."""

from pipeline.core.graph.bodies import as_model, bodies_of, with_bodies
from pipeline.core.graph.model import Model
from pipeline.core.plan import Plan
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.prepare.rewrites import rewritten
from pipeline.qdq.write.qdq_writer import write_qdq
from pipeline.qdq.write.rescale import rescaled
from pipeline.qdq.write.to_fp16 import to_fp16


def render_in_fp32(model: Model, plan: Plan, fitted: Fitted) -> Model:
    """Returns the Q/DQ model with all non-quantized layers in FP32."""
    written = write_qdq(rescaled(model, plan, fitted), plan, fitted)
    bodies = {
        body.key: render(rewritten(as_model(model, body), inner.rewrites).model, inner, fitted.of_body(body.key))
        for body in (bodies_of(model) if plan.bodies else ())
        if (inner := plan.bodies.get(body.key)) and inner.int8_share
    }
    return with_bodies(written, bodies, plan.flattened().nodes) if bodies else written


def render(model: Model, plan: Plan, fitted: Fitted) -> Model:
    """Returns the Q/DQ model that the plan describes. The plan is only read."""
    written = render_in_fp32(model, plan, fitted)
    return to_fp16(written, plan) if plan.float_type == "fp16" else written
