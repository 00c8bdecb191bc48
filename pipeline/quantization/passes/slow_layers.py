"""Leaving in float whatever is estimated to gain no time from quantization."""

from dataclasses import dataclass

from pipeline.core.options import SearchBudget
from pipeline.core.plan import Plan, Reason
from pipeline.core.speed_records import MIN_USEFUL_SPEEDUP
from pipeline.quantization.passes.budget import record_judgement
from pipeline.quantization.state import Pass, QuantizationState
from pipeline.speed.estimator import slow_groups

SLOWER: Reason = ("slower", "estimated to be slower when quantized, with the reformats around it")
NO_GAIN: Reason = ("slower", "within the budget, quantizing is estimated not to pay on this GPU and runtime")


@dataclass(frozen=True)
class SlowLayers(Pass):
    """Moves the slow layers to float, before any work is spent on them."""

    needs = ("placement",)
    gives = ("placement",)

    min_int8: float
    tune: bool

    def applies(self, state: QuantizationState) -> bool:
        return state.plan.goal.gpu is not None and bool(state.plan.movable_groups)

    def run(self, state: QuantizationState) -> None:
        plan = state.plan
        for least_share in dict.fromkeys((self.min_int8, 0)):
            slow = slow_groups(plan, state.estimator, least_share)
            if pays(state, plan.with_floats(slow)):
                plan.move_to_float(dict.fromkeys(slow, SLOWER))
                state.record_trial("without the slow layers", plan)
                return
        if "fp16" in state.precisions and not self.tune:  # a timing will decide
            plan.move_to_float(dict.fromkeys(plan.movable_groups, NO_GAIN))


@dataclass(frozen=True)
class FloatIfFaster(Pass):
    """Gives up quantizing where the plan misses the budget, or no longer pays now that it meets it."""

    needs = ("judgement", "fallback")
    gives = ("precisions",)
    switch = "search"

    budget: SearchBudget
    tune: bool

    def applies(self, state: QuantizationState) -> bool:
        return "fp16" in state.precisions and bool(state.plan.movable_groups) and not self.tune

    def run(self, state: QuantizationState) -> None:
        plan, search = state.plan, state.plan.search
        if pays(state, plan) and (search is None or search.met):
            return
        plan.move_to_float(dict.fromkeys(plan.movable_groups, NO_GAIN))
        if search:
            stopped = "no quantized plan that was tried both meets the budget and is estimated to be faster than float"
            record_judgement(state, state.judge(plan), self.budget, search.steps, stopped)


def pays(state: QuantizationState, plan: Plan) -> bool:
    """Whether the plan is estimated to be usefully faster than with all its movable layers in float."""
    plans = (plan, plan.with_floats(plan.movable_groups))
    ms, float_ms = (state.milliseconds(each) for each in plans)
    return float_ms >= MIN_USEFUL_SPEEDUP * ms
