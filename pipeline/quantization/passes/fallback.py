"""Spending engine time on accuracy until the budget is met, and giving back what wasn't needed.

A move takes a fusion group to float, or gives a quantizer the offsets that cost a kernel. A step is planned from each
move's share of the error and its estimated cost in time, so that it should meet the budget at once. It is then
simulated on all the judged samples.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.core.options import SearchBudget
from pipeline.core.plan import Plan, SearchStep
from pipeline.core.runtime.progress import log
from pipeline.core.wording import counted
from pipeline.quantization.passes.budget import MET, record_judgement, with_margin
from pipeline.quantization.passes.offsets import ERROR_REMOVED, take_offsets
from pipeline.quantization.passes.weights.weight_fitting import fit_weights
from pipeline.quantization.state import Pass, QuantizationState
from pipeline.speed.estimator import NODES_TRIED
from pipeline.verify.measure.judge import Judgement

# All are set by judgement. The first five bound the time.
MOST_STEPS = 8
MOST_REJECTED = 3
MOST_RETURNS = 3
FEWEST_CANDIDATES = 12  # moves whose time is estimated for each pick
MOST_ROUNDS = 60  # of picks for one step, after the first moves have been picked singly
OVERSHOOT = 1.25  # a step aims to remove this many times the excess error, since its gain is only predicted
LEAST_STEP = 0.08  # of the error; changed roundings alone move it by nearly as much
MOST_OVERSHOOT = 0.15  # of the allowed error
LEAST_TIME_SAVED = 0.005  # by undoing moves, for which the whole plan is simulated again
LEAST_TIME_SHARE = 1e-3  # no move counts as cheaper than this
# A float layer costs more at batches above the planned one, so 1% of the multiply-adds also counts as 0.3% of time.
ARITHMETIC_COST = 0.3
WORTH = 4  # where the budget is out of reach, each 1% of time must remove this many percent of the error
Moves = Sequence[str]  # names of fusion groups and of quantizers


@dataclass(frozen=True)
class FallbackSearch(Pass):
    """Runs where the budget is missed, or only just met."""

    needs = ("judgement", "error shares")
    gives = ("fallback",)  # with any offsets that it takes, and the weights fitted to them
    standard_only = True
    switch = "search"

    budget: SearchBudget
    without: tuple[str, ...]

    def run(self, state: QuantizationState) -> None:
        start = state.judgement
        if start is None or not state.effects.error_shares or start.meets(with_margin(self.budget, start)):
            return
        search = _Search(state, self, start)
        stopped = search.move_until_met()
        search.give_back()
        stopped = MET if search.now.meets(self.budget) else stopped
        log.info("The search stops: %s", stopped)
        if offsets := [name for name in search.moved if name in state.spare_offsets]:
            for name in offsets:
                take_offsets(state, name)
            fit_weights(state, self.without)
        state.plan.move_to_float({name: ("search", search.reason(name)) for name in search.moved})
        record_judgement(state, search.now, self.budget, search.steps, stopped)


class _Search:
    def __init__(self, state: QuantizationState, options: FallbackSearch, start: Judgement) -> None:
        self.state, self.plan, self.budget, self.without = state, state.plan, options.budget, options.without
        self.start = self.now = start
        self.aim = with_margin(self.budget, start)
        self.shares = state.effects.error_shares
        self.moved: list[str] = []
        self.steps: list[SearchStep] = []
        self.known_ms: dict[frozenset[str], float] = {}
        self.trials = self.returns = 0
        self.affordable = max(NODES_TRIED // len(self.plan.nodes) // 4, FEWEST_CANDIDATES)
        self.touched = self._groups_touched()

    def reason(self, move: str) -> str:
        return f"search: caused {sum(self.shares[name] for name in self.touched[move]):.0%} of the output error"

    def move_until_met(self) -> str:
        """Takes steps while they help, and returns why it stopped."""
        rejected: list[list[str]] = []
        while not self.now.meets(self.aim):
            if self.trials == MOST_STEPS:
                return f"{MOST_STEPS} steps did not meet the budget"
            allowed = self.now.allowed_error(self.aim)
            # After a step too small to measure, the next aims to remove twice as much.
            wanted = max(min((1 - allowed) * OVERSHOOT, 1 - (1 - MOST_OVERSHOOT) * allowed), LEAST_STEP)
            step = self._plan_step(max(1 - wanted * 2 ** len(rejected), (1 - wanted) / 2 ** len(rejected)))
            if not step:
                return "no further step is worth its cost"
            if step in rejected or len(rejected) == MOST_REJECTED:
                return "no further step gains more than its own uncertainty"
            found, ms = self._try([*self.moved, *step])
            if found.improves_on(self.now) or (found.meets(self.aim) and found.error < self.now.error):
                self.moved += step
                self._record(step, False, found, ms)
                rejected = []
            else:
                rejected.append(step)
        return MET

    def give_back(self) -> None:
        """Undoes the moves that, by their shares, the budget has room for. After a miss it trusts them less."""
        trust = 1 / OVERSHOOT
        rejected: list[list[str]] = []
        while self.now.meets(self.aim) and self.returns < MOST_RETURNS:
            # In shares of the starting error, of which the moves have removed all but `now`.
            room = self.start.allowed_error(self.aim) - self.now.error / max(self.start.error, 1e-30)
            kept = self._needed(self.moved, [], self._error_left(self.moved) + trust * room)
            if self._ms(kept) > (1 - LEAST_TIME_SAVED) * self._ms(self.moved):
                return
            if kept not in rejected:
                found, ms = self._try(kept)
                self.returns += 1
                if found.meets(self.aim):
                    spare, self.moved = [move for move in self.moved if move not in kept], kept
                    self._record(spare, True, found, ms)
                    continue
            elif trust < LEAST_STEP:
                return
            rejected.append(kept)
            trust /= 2

    def _needed(self, moves: Moves, fixed: Moves, most_error: float) -> list[str]:
        """Returns the moves without those that save the most time for the error that comes back. `fixed` stay made."""

        def figures(kept: Moves) -> tuple[float, float]:
            return self._ms([*fixed, *kept]), self._error_left([*fixed, *kept])

        def worth(move: str) -> float:
            ms_without, error_without = figures([other for other in moves if other != move])
            return (ms - ms_without) / max(error_without - error, 1e-9)

        kept, (ms, error) = list(moves), figures(moves)
        candidates = heapq.nlargest(self.affordable, moves, key=lambda move: self._error_left([move]))
        for move in sorted(candidates, key=worth, reverse=True):
            fewer = [other for other in kept if other != move]
            if fewer and self._error_left([*fixed, *fewer]) <= most_error and figures(fewer)[0] <= figures(kept)[0]:
                kept = fewer
        return kept

    def _groups_touched(self) -> dict[str, list[str]]:
        """Returns the groups whose error each move lowers. A skip edge goes to float with its layer."""
        touched = {name: [name] for name in self.shares}
        for name in self.shares:
            entry = self.plan.nodes[name]
            if entry.group != name and entry.group in touched:
                touched[entry.group].append(name)
            for quantizer in self.state.spare_offsets.keys() & entry.inputs.values():
                touched.setdefault(quantizer, []).append(name)
        return touched

    def _shares_left(self, moves: Moves) -> dict[str, float]:
        left = dict(self.shares)
        for move in moves:
            for name in self.touched[move]:
                left[name] *= 0 if move in self.shares else 1 - ERROR_REMOVED
        return left

    def _error_left(self, moves: Moves) -> float:
        return sum(self._shares_left(moves).values())

    def _plan_step(self, error_left: float) -> list[str]:
        """Picks moves by error removed per unit of time lost, until this share of the error is predicted to be left.

        Where that is out of reach, it returns as many as are worth their time.
        """
        total, start_ms = max(self._error_left(self.moved), 1e-30), self._ms(self.moved)
        step: list[str] = []
        worthwhile: list[str] = []
        left, ms = 1.0, start_ms
        while picks := self._best_picks([*self.moved, *step], ms, (left - error_left) * total):
            step += picks
            left, ms = self._error_left([*self.moved, *step]) / total, self._ms([*self.moved, *step])
            if left <= error_left:  # the last pick may have made earlier, cheaper ones needless
                return self._needed(step, self.moved, error_left * total)
            if 1 - left >= WORTH * (ms / start_ms - 1):
                worthwhile = list(step)
        return worthwhile

    def _best_picks(self, moved: list[str], ms: float, needed: float) -> list[str]:
        """Returns the next moves. Error beyond what is `needed` is no gain. --min-int8 is kept to."""
        macs = defaultdict(int, {name: self.plan.nodes[name].macs for name in self.shares})
        spare_macs = (self._with(moved).int8_share - self.budget.min_int8) * self.plan.macs + 1e-6
        spare_macs = min(spare_macs, self._with(moved).int8_share * self.plan.macs - 1 + 1e-6)
        gains = self._gains(moved)
        costs = {moves: sum(macs[move] for move in moves) for moves in gains}
        mean_macs = self.plan.macs / len(self.shares)
        allowed = [moves for moves in gains if costs[moves] <= spare_macs and gains[moves] > 0]
        affordable = self.affordable
        candidates = heapq.nlargest(affordable, allowed, key=lambda moves: gains[moves] / (costs[moves] + mean_macs))
        count = 1 + max(len(moved) // affordable, len(self.shares) // MOST_ROUNDS) if len(moved) >= affordable else 1
        if count < len(candidates):  # otherwise all are taken, whatever they cost
            added = {}
            for moves in candidates:
                time_share = max(self._ms([*moved, *moves]) / ms - 1, LEAST_TIME_SHARE)
                added[moves] = time_share + ARITHMETIC_COST * costs[moves] / max(self.plan.macs, 1)
            candidates.sort(key=lambda moves: -min(gains[moves], needed) / added[moves])
        ranked = candidates + sorted(set(allowed) - set(candidates), key=lambda moves: (-gains[moves], moves))
        picks: list[str] = []
        for moves in ranked[:count]:
            if (spare_macs := spare_macs - costs[moves]) >= 0:
                picks += moves
        return list(dict.fromkeys(picks))

    def _gains(self, moved: Moves) -> dict[tuple[str, ...], float]:
        """Returns the error that each further move removes. The readers of one tensor may also move together."""
        left = self._shares_left(moved)
        gains: dict[tuple[str, ...], float] = {}
        readers = defaultdict(list)
        for move in (move for move in self.touched if move not in moved):
            is_group = move in self.shares
            gains[(move,)] = sum(left[name] for name in self.touched[move]) * (1 if is_group else ERROR_REMOVED)
            if is_group and self.plan.nodes[move].macs:
                readers[self.state.model.node[move].input[0]].append(move)
        for siblings in readers.values():  # they share one reformat
            gains[tuple(siblings)] = sum(gains[(move,)] for move in siblings)
        return gains

    def _with(self, moves: Moves) -> Plan:
        trial = self.plan.with_floats(moves)
        spare = self.state.spare_offsets
        trial.quantizers = trial.quantizers | {name: spare[name] for name in moves if name in spare}
        return trial

    def _ms(self, moves: Moves) -> float:
        key = frozenset(moves)
        if key not in self.known_ms:
            self.known_ms[key] = self.state.milliseconds(self._with(moves))
        return self.known_ms[key]

    def _try(self, moves: Moves) -> tuple[Judgement, float]:
        state, trial = self.state, self._with(moves)
        offsets = [move for move in moves if move not in self.shares]
        label = f"{counted(len(moves) - len(offsets), 'group')} in float"
        if offsets:
            label += f", {counted(len(offsets), 'more offset')}"
            state = replace(state, plan=self._with(offsets).model_copy(update={"sensitivity": {}}))
            fit_weights(state, self.without)
        found = state.judge(trial)
        self.trials += 1
        log.info("With %s: %.4f, %.1f%% quantized", label, found.retention, 100 * trial.int8_share)
        return found, self.state.record_trial(label, trial, found)

    def _record(self, moves: Moves, undone: bool, found: Judgement, ms: float) -> None:
        """Lists each move of a step that was taken, with the figures of the whole step."""
        share = round(self._with(self.moved).int8_share, 6)
        for move in moves:
            action: Literal["to float", "offset"] = "to float" if move in self.shares else "offset"
            step = SearchStep(
                action="given back" if undone else action,
                group=move,
                reason="the budget holds without it" if undone else self.reason(move),
                retention_before=round(self.now.retention, 6),
                retention_after=round(found.retention, 6),
                int8_share=share,
                estimated_ms=ms if self.plan.trade_off else None,
            )
            self.steps.append(step)
        self.now = found
