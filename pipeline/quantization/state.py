"""What a quantization pass is, and the state that the passes work on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pipeline.calibrators.observe import Listener, Observation
from pipeline.core.graph.model import Model
from pipeline.core.options import Budget, Options
from pipeline.core.plan import Plan, Precision, Quantizer
from pipeline.core.recipe import Override
from pipeline.core.samples import Arrays, Source
from pipeline.core.speed_records import Goal, TriedPlan
from pipeline.core.stats import Stats, TensorStats, pooled
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.placement.place import protect_fp32_layers
from pipeline.quantization.evaluator import Evaluator
from pipeline.quantization.float_pass import FloatPass
from pipeline.speed.estimator import Estimator
from pipeline.verify.measure.judge import Judgement

CollectStats = Callable[[Model, list[Observation], Listener | None], list[Stats]]
# What passes leave in the state for later ones.
Product = Literal[
    "placement", "statistics", "quantizers", "equalized", "factors", "output effects", "offsets", "scales", "weights",
    "float types", "judgement", "error shares", "fallback", "precisions",
]  # fmt: skip
Products = tuple[Product, ...]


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
class OutputEffects:
    """What probes showed of each part's effect on the model's outputs."""

    clipping_penalties: dict[str, float] = field(default_factory=dict)  # by quantizer: clipping's harm over rounding's
    rounding_shares: dict[str, float] = field(default_factory=dict)  # by quantizer: roughly, of the output error
    error_shares: dict[str, float] = field(default_factory=dict)  # by fusion group, where the budget is missed


@dataclass
class QuantizationState:
    """A plan in the making. Passes edit it, and add fitted arrays."""

    passes: Sequence["Pass"]
    collect_stats: CollectStats
    plan_body: Callable[[Model, Source, Goal, Sequence[Precision], dict[str, Any]], "QuantizationState"]
    evaluator: Evaluator
    estimator: Estimator
    plan: Plan
    observed: Observed
    precisions: Sequence[Precision]  # the plan's own, and "fp16" if that may ship where it is faster within the budget
    judged_data: Source  # the samples on which the budget is judged
    fitted: Fitted = field(default_factory=Fitted)
    fold_fits: list[Fitted] = field(default_factory=list)  # weights fitted without the batches of each fold
    overrides: dict[str, Override] = field(default_factory=dict)  # by quantizer
    effects: OutputEffects = field(default_factory=OutputEffects)
    spare_offsets: dict[str, Quantizer] = field(default_factory=dict)  # they cost time, so only the search takes them
    judgement: Judgement | None = None  # of the current plan

    @property
    def model(self) -> Model:
        """The float model with its rewrites, from which the plan is rendered."""
        return self.evaluator.model

    def as_shipped(self, plan: Plan) -> Plan:
        """Returns a copy of a plan, with what keeps its FP32 layers in FP32."""
        shipped = plan.copy_for_trial()
        protect_fp32_layers(self.model, shipped)
        return shipped

    def simulation(self, plan: Plan) -> Callable[[int], Judgement]:
        """Returns a function that judges a plan on the first of the judged samples, of a growing number."""
        fits = [self.fitted.with_weights_of(fold) for fold in self.fold_fits]
        return self.evaluator.simulation(self.as_shipped(plan), fits or [self.fitted], self.judged_data)

    def judge(self, plan: Plan) -> Judgement:
        """Simulates a plan on all the judged samples."""
        return self.simulation(plan)(len(self.judged_data))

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


@dataclass(frozen=True)
class Pass(Options, ABC):
    """One step of quantization. Its fields are the options that it reads, and so its share of the cache key."""

    needs: ClassVar[Products] = ()  # every other pass that gives one of these must come earlier
    gives: ClassVar[Products] = ()
    standard_only: ClassVar[bool] = False  # --effort fast skips it
    switch: ClassVar[str | None] = None  # --without this name skips it
    enters_bodies: ClassVar[bool] = True  # it also runs on the bodies of If and Loop
    part_switches: ClassVar[tuple[str, ...]] = ()  # names for --without that the pass acts on itself

    @property
    def enabled(self) -> bool:
        """Whether the options ask for the pass. One that they don't is no part of the cache key."""
        return True

    def applies(self, state: QuantizationState) -> bool:
        """Whether there is anything for the pass to do."""
        return not self.standard_only or any(node.quantized for node in state.plan.nodes.values())

    def observed_tensors(self, state: QuantizationState) -> list[str]:
        """Returns the tensors whose statistics the pass needs, besides those that are quantized."""
        return []

    @abstractmethod
    def run(self, state: QuantizationState) -> None:
        """Edits the state."""
