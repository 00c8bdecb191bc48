"""The state that the quantization passes work on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pipeline.core.graph.model import Model
from pipeline.core.options import Budget
from pipeline.core.plan import Plan, Precision, Quantizer
from pipeline.core.recipe import Override
from pipeline.core.samples import Arrays
from pipeline.core.speed_records import TriedPlan
from pipeline.core.stats import TensorStats, pooled
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.placement.place import protect_fp32_layers
from pipeline.quantization.evaluator import Evaluator
from pipeline.quantization.float_pass import FloatPass
from pipeline.speed.estimator import Estimator
from pipeline.verify.measure.judge import Judgement

if TYPE_CHECKING:
    from pipeline.quantization.planner import Planner


@dataclass
class Observed:
    """What calibration saw of the float model with the plan's equalization factors folded in."""

    model: Model
    divisors: Arrays = field(default_factory=dict)  # by tensor: its channels without the factors, over those with them
    stats: dict[str, TensorStats] = field(default_factory=dict)
    half_stats: dict[str, TensorStats] = field(default_factory=dict)  # of half the samples; only the ranges are used
    changed_stats: dict[str, TensorStats] = field(default_factory=dict)  # where a quantizer sees other values
    float_pass: FloatPass | None = None  # at standard effort

    def pooled(self, quantizer: Quantizer) -> TensorStats | None:
        """Returns the merged statistics of the tensors that share the quantizer."""
        seen = [self.stats[name] for name in quantizer.tensors if name in self.stats]
        return pooled(seen) if seen else None


@dataclass
class Harm:
    """What probes showed of each part's effect on the model's outputs."""

    clip_weights: dict[str, float] = field(default_factory=dict)  # by quantizer: clipping's harm over rounding's
    rounding_shares: dict[str, float] = field(default_factory=dict)  # by quantizer: roughly, of the output error
    error_shares: dict[str, float] = field(default_factory=dict)  # by fusion group, where the budget is missed


@dataclass
class QuantizationState:
    """A plan in the making. Passes edit it, and add fitted arrays."""

    planner: "Planner"
    evaluator: Evaluator
    estimator: Estimator
    plan: Plan
    observed: Observed
    precisions: Sequence[Precision]  # the plan's own, and "fp16" if that may ship where it is faster within the budget
    fitted: Fitted = field(default_factory=Fitted)
    fold_fits: list[Fitted] = field(default_factory=list)  # weights fitted without the batches of each fold
    overrides: dict[str, Override] = field(default_factory=dict)  # by quantizer
    harm: Harm = field(default_factory=Harm)
    spare_offsets: dict[str, Quantizer] = field(default_factory=dict)  # they cost time, so only the search takes them
    judgement: Judgement | None = None  # of the current plan, on all samples

    @property
    def model(self) -> Model:
        """The float model with its rewrites, from which the plan is rendered."""
        return self.evaluator.model

    def as_shipped(self, plan: Plan) -> Plan:
        """Returns a copy of a plan, with what keeps its FP32 layers in FP32."""
        shipped = plan.copy_for_trial()
        protect_fp32_layers(self.model, shipped)
        return shipped

    def judge(self, plan: Plan) -> Judgement:
        """Simulates a plan on all samples, each with weights that were not fitted on it."""
        fits = [self.fitted.with_weights_of(fold) for fold in self.fold_fits]
        return self.evaluator.judge(self.as_shipped(plan), fits or [self.fitted])

    def misses(self, budget: Budget) -> bool:
        """Whether the plan was judged, and is outside the budget."""
        return self.judgement is not None and not self.judgement.meets(budget)

    def milliseconds(self, plan: Plan) -> float:
        """Returns a plan's estimated time, as it would ship."""
        return self.estimator.milliseconds(self.as_shipped(plan))

    def record_trial(self, label: str, plan: Plan, judgement: Judgement | None = None, chosen: bool = False) -> float:
        """Adds a plan to those that the report plots, and returns its estimated milliseconds."""
        ms = round(self.milliseconds(plan), 6)
        if self.plan.trade_off:
            retention = round(judgement.retention, 6) if judgement else None
            self.plan.trade_off.add(TriedPlan(label=label, estimated_ms=ms, retention=retention, chosen=chosen))
        return ms
