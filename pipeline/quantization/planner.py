"""From a float model, its data and a goal to a plan: the rewrites, a placement for each type, and then the passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.calibrators.observe import observe_parts
from pipeline.core.graph.model import Model
from pipeline.core.options import Compute, Options, PlacementOptions, SpeedOptions, TaskHints
from pipeline.core.plan import QUANTIZED, Plan, Precision
from pipeline.core.runtime.memo import Memo
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Source
from pipeline.core.speed_records import MIN_USEFUL_SPEEDUP, Goal, TriedPlans
from pipeline.qdq.placement.place import place
from pipeline.qdq.placement.quantizers import keep_trained
from pipeline.qdq.prepare.opset import opset_for
from pipeline.qdq.prepare.rewrites import Prepared, prepare
from pipeline.qdq.write.one_scale import factor_weight_scales
from pipeline.quantization.evaluator import Evaluator
from pipeline.quantization.passes.control_flow import Bodies, patterns_outside_bodies
from pipeline.quantization.passes.overrides import settings_by_quantizer
from pipeline.quantization.state import CollectStats, Observed, Pass, QuantizationState
from pipeline.speed.estimator import Estimator, slow_groups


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
    collect_stats: CollectStats  # the stage's, which are cached
    memo: Memo

    def plan(self, goal: Goal, precisions: Sequence[Precision]) -> QuantizationState:
        """Returns the fastest plan that meets the budget, in one of these precisions.

        It has one quantized type: before Blackwell, TensorRT refuses a mix of INT8 and FP8.
        """
        options, planner = self.options, self._outside_bodies()
        prepared = prepare(self.source, options.decompose_rnn, opset_for(goal, "fp8" in precisions))
        model = prepared.model
        evaluator = Evaluator(self.source, model, self.data, options.hints, options.compute, self.memo)
        estimator = Estimator(model, evaluator.specs, goal, options.speed)
        kinds = [kind for kind in precisions if kind in QUANTIZED] or precisions
        states = []
        for kind in kinds[:1] if prepared.trained else kinds:
            plan = planner._placed(prepared, evaluator, estimator, kind)
            allowed = [each for each in precisions if each in (kind, "fp16")]
            states.append(
                QuantizationState(
                    planner.passes,
                    self.collect_stats,
                    planner._plan_body,
                    evaluator,
                    estimator,
                    plan,
                    Observed(model),
                    allowed,
                    self.data,
                )
            )
        if len(states) > 1:
            return _fastest(states)
        return _finished(states[0])

    def _plan_body(
        self, body: Model, feeds: Source, goal: Goal, precisions: Sequence[Precision], changes: dict[str, Any]
    ) -> QuantizationState:
        """Plans the body of an If or a Loop as a model of its own, with these changes to the options."""
        passes = [step.changed(**changes) for step in self.passes if step.enters_bodies]
        options = self.options.changed(**changes, task="raw", layout=None, decoder=None, opt_shapes=())
        collect = partial(observe_parts, compute=options.compute)
        return Planner(body, feeds, options, passes, collect, self.memo).plan(goal, precisions)

    def _outside_bodies(self) -> "Planner":
        """Returns the planner without those of the user's patterns that name nodes of a body alone."""
        changes = patterns_outside_bodies(self.source, self.options.placement)
        passes = [step if isinstance(step, Bodies) else step.changed(**changes) for step in self.passes]
        return replace(self, options=self.options.changed(**changes), passes=passes)

    def _placed(self, prepared: Prepared, evaluator: Evaluator, estimator: Estimator, kind: Precision) -> Plan:
        plan = place(prepared, evaluator.specs, self.options.placement, estimator.goal, kind)
        plan.model_digest = self.source.digest
        if plan.goal.gpu and plan.float_type == "fp16":
            plan.rearranged_attention = estimator.attention_to_rearrange(plan)
        if plan.goal.gpu:
            plan.trade_off = TriedPlans(fp16_ms=estimator.fp16_milliseconds(plan))
        if kind in QUANTIZED:
            keep_trained(prepared.model, plan, prepared.trained)
        if estimator.generation.per_channel_conv_writes_fp32 and plan.float_type == "fp16":
            factor_weight_scales(plan)
        # A pattern that matches nothing must fail now, not after calibration.
        settings_by_quantizer(plan, self.options.placement.overrides)
        return plan


def _finished(state: QuantizationState) -> QuantizationState:
    """Runs the passes."""
    plan = state.plan
    state.record_trial(f"all {plan.shipped_precision.upper()}", plan)
    for step in state.passes:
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
