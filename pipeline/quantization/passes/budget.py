"""Holding the plan against the accuracy budget, on all calibration samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.core.options import Budget, SearchBudget
from pipeline.core.plan import Search, SearchStep
from pipeline.core.runtime.progress import log
from pipeline.core.wording import counted
from pipeline.quantization.state import Pass, QuantizationState
from pipeline.verify.measure.judge import Judgement

FEWEST_JUDGED_SAMPLES = 4  # chosen: two for each fold
MOST_MARGIN = 0.15  # of the allowed loss; by judgement, so that few samples don't cost much speed
MET = "the budget is met"


@dataclass(frozen=True)
class BudgetCheck(Pass):
    """Simulates the plan, and records the result in it."""

    needs = ("weights", "float types")
    gives = ("judgement",)
    standard_only = True

    budget: SearchBudget

    def applies(self, state: QuantizationState) -> bool:
        return not state.plan.precisions <= {"fp32", "unchanged"}

    def run(self, state: QuantizationState) -> None:
        if len(state.evaluator.data) < FEWEST_JUDGED_SAMPLES:
            log.warning(
                "With only %s, the accuracy budget is not checked", counted(len(state.evaluator.data), "sample")
            )
            return
        judgement = state.judge(state.plan)
        state.record_trial("before the search", state.plan, judgement)
        record_judgement(state, judgement, self.budget)


def with_margin(budget: SearchBudget, judgement: Judgement) -> SearchBudget:
    """Returns what the search aims at. A plan that only just meets the budget misses it on half of all new data."""
    margin = min(judgement.uncertainty, MOST_MARGIN * (1 - budget.retention), budget.retention)
    return replace(budget, search_retention=budget.retention + margin)


def record_judgement(
    state: QuantizationState, judgement: Judgement, budget: Budget, steps: Sequence[SearchStep] = (), stopped: str = ""
) -> None:
    """Stores the current plan's result in the state and the plan."""
    state.judgement = judgement
    state.plan.search = Search(
        measure=judgement.measure,
        samples=judgement.samples,
        wanted=budget.retention,
        reached=round(judgement.retention, 6),
        uncertainty=round(judgement.uncertainty, 6),
        met=judgement.meets(budget),
        stopped=stopped,
        steps=list(steps),
    )
