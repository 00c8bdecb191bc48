"""Holding the plan against the accuracy budget, on calibration samples that its weights were not fitted on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pvariance

from pipeline.core.options import Budget, SearchBudget
from pipeline.core.plan import Search, SearchStep
from pipeline.core.runtime.progress import log
from pipeline.core.wording import counted
from pipeline.quantization.passes.weights.weight_fitting import fit_folds
from pipeline.quantization.state import Pass, QuantizationState
from pipeline.verify.measure.judge import Judgement

FEWEST_JUDGED_SAMPLES = 4  # chosen: two for each fold
MOST_MARGIN = 0.15  # of the allowed loss; by judgement, so that few samples don't cost much speed
# By judgement: a plan has room if its loss, with so many standard errors, is within this share of the allowed one.
STANDARD_ERRORS, ROOM_SHARE, ROOM_DB = 3, 0.7, 3.0
FIRST_SAMPLES = 16  # they show early that a plan has no room
ENOUGH_SAMPLES = 64  # a fault that harms one sample in twenty then goes unseen once in 25 times
# By judgement: the search wants so many samples, and seen ones make up the number while this share is unseen.
WANTED_SAMPLES, LEAST_UNSEEN = 128, 2 / 3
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
        judgement = self._judged(state)
        state.record_trial("before the search", state.plan, judgement)
        record_judgement(state, judgement, self.budget)

    def _judged(self, state: QuantizationState) -> Judgement:
        """Judges on as few samples as will do, and leaves them in the state for later plans."""
        assert state.observed.float_pass is not None
        sampler = state.observed.float_pass.sampler
        unseen, ordered = sampler.unseen_count, sampler.unseen_first
        state.judged_data = ordered.subset(range(min(max(unseen, WANTED_SAMPLES), len(ordered))))
        simulation = state.simulation(state.plan)
        if self._has_room(simulation(FIRST_SAMPLES), unseen) and self._has_room(simulation(ENOUGH_SAMPLES), unseen):
            return _as_on_unseen(simulation(ENOUGH_SAMPLES), unseen)
        if unseen >= LEAST_UNSEEN * len(state.judged_data):
            found = simulation(len(state.judged_data))
            if not _favours_seen(found, unseen):
                return found
        del simulation
        state.judged_data = state.evaluator.data.spread(len(ordered))  # the sampler's order, which the folds follow
        fit_folds(state)
        return state.judge(state.plan)

    def _has_room(self, found: Judgement, unseen: int) -> bool:
        """Whether the plan is so far inside the budget that more samples would change nothing."""
        if found.sqnr < self.budget.min_sqnr + ROOM_DB or not found.sample_errors:
            return False
        loss = 1 - _as_on_unseen(found, unseen).retention + STANDARD_ERRORS * found.uncertainty
        return loss <= ROOM_SHARE * (1 - self.budget.retention)


def _as_on_unseen(found: Judgement, unseen: int) -> Judgement:
    """Raises the loss to that of the first, `unseen` samples, since fitted weights do better on their own."""
    optimism = fmean(found.sample_errors[:unseen]) / max(fmean(found.sample_errors), 1e-30)
    return replace(found, retention=1 - (1 - found.retention) * max(optimism, 1))


def _favours_seen(found: Judgement, unseen: int) -> bool:
    """Whether the samples after the first, `unseen` ones lose less than chance explains."""
    new, seen = found.sample_errors[:unseen], found.sample_errors[unseen:]
    if not seen:
        return False
    standard_error = math.sqrt(pvariance(new) / len(new) + pvariance(seen) / len(seen))
    return fmean(new) - fmean(seen) > STANDARD_ERRORS * standard_error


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
