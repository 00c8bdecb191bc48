"""From a float model, its data and a goal to a plan: the rewrites, a placement for each type, and then the passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.calibrators.observe import Listener, Observation
from pipeline.core.graph.model import Model
from pipeline.core.options import Compute, Options, PlacementOptions, SpeedOptions, TaskHints
from pipeline.core.plan import Plan, QuantizedType
from pipeline.core.runtime.memo import Memo
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Source
from pipeline.core.speed_records import MIN_USEFUL_SPEEDUP, Goal, TradeOff
from pipeline.core.stats import Stats
from pipeline.qdq.placement.place import place
from pipeline.qdq.placement.quantizers import keep_trained
from pipeline.qdq.prepare.opset import HALF_AND_FP8_OPSET, PER_CHANNEL_OPSET
from pipeline.qdq.prepare.prepared import Prepared
from pipeline.qdq.prepare.rewrites import prepare
from pipeline.quantization.base import Pass
from pipeline.quantization.evaluator import Evaluator
from pipeline.quantization.passes.control_flow import outside_bodies
from pipeline.quantization.passes.overrides import settings_by_quantizer
from pipeline.quantization.state import Observed, QuantizationState
from pipeline.speed.estimator import Estimator
from pipeline.speed.pruning import slow_groups


@dataclass(frozen=True)
class PlannerOptions(Options):
    """What the planner reads itself. Each pass has its own."""

    placement: PlacementOptions
    decompose_rnn: bool
    speed: SpeedOptions
    hints: TaskHints
    compute: Compute


@dataclass(frozen=True)
class Planner:
    """Makes plans for one model."""

    source: Model
    data: Source
    options: PlannerOptions
    passes: Sequence[Pass]
    collect_stats: Callable[[Model, list[Observation], Listener | None], list[Stats]]  # the stage's, which are cached
    memo: Memo

    def plan(self, goal: Goal, precisions: Sequence[QuantizedType]) -> QuantizationState:
        """Returns the fastest plan. It has one type: before Blackwell, TensorRT refuses a mix of INT8 and FP8."""
        planner = outside_bodies(self)
        needs_19 = goal.float_type == "fp16" or goal.for_time or "fp8" in precisions
        prepared = prepare(
            self.source, self.options.decompose_rnn, HALF_AND_FP8_OPSET if needs_19 else PER_CHANNEL_OPSET
        )
        evaluator = Evaluator(
            self.source, prepared.model, self.data, self.options.hints, self.options.compute, self.memo
        )
        estimator = Estimator(prepared.model, evaluator.specs, goal, self.options.speed)
        kinds = precisions[:1] if prepared.trained else precisions
        plans = [planner._placed(prepared, evaluator, estimator, kind) for kind in kinds]
        states = [
            QuantizationState(planner, evaluator, estimator, prepared.model, plan, Observed(prepared.model))
            for plan in plans
        ]
        return _fastest(states) if len(states) > 1 else _finished(states[0])

    def _placed(self, prepared: Prepared, evaluator: Evaluator, estimator: Estimator, kind: QuantizedType) -> Plan:
        plan = place(prepared, evaluator.specs, self.options.placement, estimator.goal, kind)
        plan.model_digest = self.source.digest
        if plan.goal.gpu:
            plan.trade_off = TradeOff(fp16_ms=estimator.fp16_milliseconds(plan))
        keep_trained(prepared.model, plan, prepared.trained)
        # A pattern that matches nothing must fail now, not after calibration.
        settings_by_quantizer(plan, self.options.placement.overrides)
        return plan


def _finished(state: QuantizationState) -> QuantizationState:
    """Runs the passes."""
    plan = state.plan
    state.record_trial(f"all {plan.quantized_precision.upper()}", plan)
    for step in state.planner.passes:
        if step.applies(state):
            step.run(state)
    label = "as delivered" if plan.int8_share else f"plain {plan.float_type.upper()}"
    state.record_trial(label, plan, state.judgement, chosen=True)
    return state


def _fastest(states: list[QuantizationState]) -> QuantizationState:
    """Finishes the type that looks faster. If the budget then costs it its lead, finishes the other too."""
    estimator = states[0].estimator
    least_ms = [estimator.milliseconds(each.plan.with_floats(slow_groups(each.plan, estimator))) for each in states]
    first, second = states if least_ms[0] <= least_ms[1] else reversed(states)
    tried = _finished(first).plan.trade_off
    if not tried or tried.measured_on or max(least_ms) * MIN_USEFUL_SPEEDUP > estimator.milliseconds(first.plan):
        return first
    log.info("%s may be faster within the budget: trying it too", second.plan.quantized_precision.upper())
    best, other = sorted((first, _finished(second)), key=lambda state: estimator.milliseconds(state.plan))
    assert best.plan.trade_off and other.plan.trade_off
    for each in other.plan.trade_off.plans:
        label = f"{other.plan.quantized_precision.upper()}: {each.label}"
        best.plan.trade_off.add(each.model_copy(update={"label": label, "chosen": False}))
    return best
