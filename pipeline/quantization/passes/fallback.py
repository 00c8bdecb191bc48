"""Moving fusion groups to float until the accuracy budget is met, and giving back those that weren't needed.

A step is planned from each group's share of the error and its estimated cost in time, so that it should meet the budget
at once. It is then simulated on all samples, and taken only if its gain exceeds its own uncertainty.
"""

import heapq
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.core.options import SearchBudget
from pipeline.core.plan import SearchStep
from pipeline.core.runtime.progress import log
from pipeline.core.wording import counted
from pipeline.quantization.base import Pass
from pipeline.quantization.error_shares import error_shares, is_worth
from pipeline.quantization.passes.budget import record_judgement
from pipeline.quantization.state import QuantizationState
from pipeline.verify.measure.judge import Judgement

# All are set by judgement. The first five bound the time.
MOST_STEPS = 8
MOST_REJECTED = 2
MOST_RETURNS = 2
CANDIDATES = 12  # groups whose time is estimated for each pick
MOST_ROUNDS = 60  # of picks for one step, after the first groups have been picked singly
MARGIN = 0.85  # of the allowed loss: a step aims there, since its gain is only predicted
LEAST_TIME_SHARE = 1e-3  # no move counts as cheaper than this
MET = "the budget is met"


@dataclass(frozen=True)
class FallbackSearch(Pass):
    """Runs where the budget is missed."""

    needs = ("judgement",)
    gives = ("fallback",)
    standard_only = True
    switch = "search"

    budget: SearchBudget

    def run(self, state: QuantizationState) -> None:
        start = state.judgement
        if start is None or start.meets(self.budget):
            return
        message = "%s is %.4f on the calibration data, and %g is wanted: searching"
        log.info(message, start.measure, start.retention, self.budget.retention)
        search = _Search(state, self.budget, start)
        stopped = search.move_until_met()
        search.give_back()
        stopped = MET if search.now.meets(self.budget) else stopped
        log.info("The search stops: %s", stopped)
        state.plan.move_to_float({name: ("search", search.reason(name)) for name in search.moved})
        record_judgement(state, search.now, self.budget, search.steps, stopped)


class _Search:
    def __init__(self, state: QuantizationState, budget: SearchBudget, start: Judgement) -> None:
        self.state, self.plan, self.budget = state, state.plan, budget
        self.start = self.now = start
        # New data loses somewhat more. A portable plan leaves room for that; one for a GPU spends it on speed.
        with_margin = replace(budget, search_retention=1 - MARGIN * (1 - budget.retention))
        self.aim = budget if self.plan.goal.for_time else with_margin
        self.shares = error_shares(state)
        self.moved: list[str] = []
        self.steps: list[SearchStep] = []
        self.trials = 0

    def reason(self, group: str) -> str:
        return f"search: caused {self.shares[group]:.0%} of the output error"

    def move_until_met(self) -> str:
        """Takes steps while they help, and returns why it stopped."""
        rejected: list[list[str]] = []
        while not self.now.meets(self.aim):
            if self.trials == MOST_STEPS:
                return f"{MOST_STEPS} steps did not meet the budget"
            # After a step too small to measure, the next aims to leave half as much.
            step = self._plan_step(self._affordable_error(self.now) / 2 ** len(rejected))
            if not step:
                return "no further step is worth its cost"
            if step in rejected or len(rejected) == MOST_REJECTED:
                return "no further step gains more than its own uncertainty"
            found, ms = self._try([*self.moved, *step])
            if found.improves_on(self.now):
                self.moved += step
                self._record("to float", {name: self.reason(name) for name in step}, found, ms)
                rejected = []
            else:
                rejected.append(step)
        return MET

    def give_back(self) -> None:
        """Returns to the quantized type the groups that, by their shares, the budget has room for."""
        tried: set[str] = set()
        for _ in range(MOST_RETURNS):
            if not self.now.meets(self.aim):
                return
            # In shares of the starting error, of which the moved groups have removed all but `now`.
            room = self._affordable_error(self.start) - self.now.error / max(self.start.error, 1e-30)
            spare = []
            for name in sorted(set(self.moved) - tried, key=lambda name: (self.shares[name], name)):
                if (room := room - self.shares[name]) >= 0:
                    spare.append(name)
            kept = [name for name in self.moved if name not in spare]
            is_slower = self.plan.goal.for_time and self._milliseconds(kept) >= self._milliseconds(self.moved)
            if not spare or not kept or is_slower:
                return
            found, ms = self._try(kept)
            if found.meets(self.aim):
                self.moved = kept
                self._record("given back", dict.fromkeys(spare, "the budget holds without it"), found, ms)
            tried.update(spare[-1:])

    def _affordable_error(self, judgement: Judgement) -> float:
        """Returns the error that the budget allows, as a multiple of the judgement's."""
        wanted = self.aim if judgement.meets(self.budget) else self.budget
        by_retention = (1 - wanted.retention) / max(1 - judgement.retention, 1e-12)
        by_sqnr = 10 ** min((judgement.sqnr - self.budget.min_sqnr) / 10, 12)
        return MARGIN * float(min(by_retention, by_sqnr))

    def _left(self, moved: Collection[str]) -> dict[str, float]:
        """Returns the shares of the groups that are still quantized. A skip edge goes with its layer."""
        gone = set(moved)
        return {
            name: share for name, share in self.shares.items() if gone.isdisjoint((name, self.plan.nodes[name].group))
        }

    def _plan_step(self, error_left: float) -> list[str]:
        """Picks groups by error removed per unit of time lost, until this share of the error is predicted to be left.

        Where that is out of reach, it returns as many as are worth their time.
        """
        total, start_ms = max(sum(self._left(self.moved).values()), 1e-30), self._milliseconds(self.moved)
        step: list[str] = []
        worthwhile: list[str] = []
        ms = start_ms
        while picks := self._best_picks([*self.moved, *step], ms):
            step += picks
            ms = self._milliseconds([*self.moved, *step])
            left = sum(self._left([*self.moved, *step]).values()) / total
            if left <= error_left:
                return step
            if is_worth(1 - left, ms / start_ms - 1):
                worthwhile = list(step)
        return worthwhile

    def _best_picks(self, moved: list[str], ms: float) -> list[str]:
        """Returns the next group to move, or in a large graph the next few. --min-int8 is kept to."""
        nodes, left = self.plan.nodes, self._left(moved)
        quantized = self.plan.with_floats(moved).int8_share * self.plan.macs
        spare_macs = quantized - max(self.budget.min_int8 * self.plan.macs, 1) + 1e-6
        allowed = [name for name in left if nodes[name].macs <= spare_macs and left[name] > 0]
        mean_macs = self.plan.macs / len(self.shares)
        candidates = heapq.nlargest(CANDIDATES, allowed, key=lambda name: left[name] / (nodes[name].macs + mean_macs))
        count = 1 if len(moved) < CANDIDATES else 1 + max(len(moved) // CANDIDATES, len(self.shares) // MOST_ROUNDS)
        if count < len(candidates):  # otherwise all are taken, whatever they cost
            cost = {name: max(self._milliseconds([*moved, name]) - ms, LEAST_TIME_SHARE * ms) for name in candidates}
            candidates.sort(key=lambda name: -left[name] / cost[name])
        ranked = candidates + sorted(set(allowed) - set(candidates), key=lambda name: (-left[name], name))
        picks = []
        for name in ranked[:count]:
            if (spare_macs := spare_macs - nodes[name].macs) >= 0:
                picks.append(name)
        return picks

    def _milliseconds(self, moved: Iterable[str]) -> float:
        return self.state.milliseconds(self.plan.with_floats(moved))

    def _try(self, moved: list[str]) -> tuple[Judgement, float]:
        trial = self.plan.with_floats(moved)
        found = self.state.judge(trial)
        self.trials += 1
        log.info(
            "With %s in float: %.4f, %.1f%% quantized",
            counted(len(moved), "group"),
            found.retention,
            100 * trial.int8_share,
        )
        return found, self.state.record_trial(f"{counted(len(moved), 'group')} in float", trial, found)

    def _record(
        self, action: Literal["to float", "given back"], reasons: Mapping[str, str], found: Judgement, ms: float
    ) -> None:
        """Lists each group of a step that was taken, with the figures of the whole step."""
        share = round(self.plan.with_floats(self.moved).int8_share, 6)
        before, after = round(self.now.retention, 6), round(found.retention, 6)
        self.steps += [
            SearchStep(
                action=action,
                group=name,
                reason=reason,
                retention_before=before,
                retention_after=after,
                int8_share=share,
                estimated_ms=ms if self.plan.trade_off else None,
            )
            for name, reason in reasons.items()
        ]
        self.now = found
