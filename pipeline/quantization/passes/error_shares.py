"""Measuring each quantized group's share of the error at the model's outputs.

A probe quantizes a set of groups alone. The few that the layer fits point to are probed singly. The rest start as one
block of neighbours, and the block with the most error is halved until the probes are spent.
"""

import heapq
import statistics
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.core.graph.model import Model
from pipeline.core.options import SearchBudget
from pipeline.core.plan import Plan
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Source
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.write.render import render_in_fp32
from pipeline.quantization.evaluator import Block, Trials, halve_the_worst
from pipeline.quantization.passes.budget import with_margin
from pipeline.quantization.simulator import Simulator
from pipeline.quantization.state import Pass, QuantizationState
from pipeline.verify.measure.judge import Judge

# All are set by judgement, to bound the time: a nano detector gets the fewest probes.
SUSPECTS = 4
FEWEST_PROBES, MOST_PROBES = 18, 64
PROBES_MACS = 2.5e11  # probes x samples x the model's multiply-adds
PROBES_NODES = 20_000  # probes x the model's nodes, since each loads the model anew
MOST_SAMPLES = 16


@dataclass(frozen=True)
class ErrorShares(Pass):
    """Runs where the budget is missed or only just met, to tell the searches where to look."""

    needs = ("judgement",)
    gives = ("error shares",)
    standard_only = True
    switch = "search"

    budget: SearchBudget

    def applies(self, state: QuantizationState) -> bool:
        found = state.judgement
        return super().applies(state) and found is not None and not found.meets(with_margin(self.budget, found))

    def run(self, state: QuantizationState) -> None:
        assert state.judgement is not None
        message = "%s is %.4f on the calibration data, and %g is wanted, with a margin: searching"
        log.info(message, state.judgement.measure, state.judgement.retention, self.budget.retention)
        state.effects.error_shares = _error_shares(state)


@dataclass(frozen=True)
class _GroupProbe:
    model: Model
    plan: Plan
    fitted: Fitted
    judge: Judge
    simulator: Simulator

    def __call__(self, groups: Block) -> float:
        """Returns the output error with only these groups quantized."""
        plan, kept, movable = self.plan.copy_for_trial(), set(groups), set(self.plan.movable_groups)
        for name, node in plan.nodes.items():
            if name not in kept and (name in movable or node.group not in kept):
                node.precision = "fp32"
        return self.judge.score(self.simulator(render_in_fp32(self.model, plan, self.fitted))).error


def _error_shares(state: QuantizationState) -> dict[str, float]:
    """Returns each movable group's share of the error, and records it in the plan for those probed singly."""
    plan, groups, evaluator = state.plan, state.plan.movable_groups, state.evaluator
    samples = _worst_samples(state)

    def probe() -> _GroupProbe:
        simulator = evaluator.simulator_from(state.model, samples)
        return _GroupProbe(state.model, plan, state.fitted, evaluator.judge_on(samples), simulator)

    key = evaluator.trial_key(["error shares", samples.sample_hashes()], plan, state.fitted)
    trials = Trials(probe, key, evaluator.memo, evaluator.compute)
    affordable = min(PROBES_MACS / max(plan.macs * len(samples), 1), PROBES_NODES / len(plan.nodes))
    probes = int(np.clip(affordable, FEWEST_PROBES, MOST_PROBES))
    own_noise = _own_noise(plan)
    suspects = heapq.nlargest(SUSPECTS, groups, key=own_noise.__getitem__)
    blocks: list[Block] = [(name,) for name in suspects]
    if others := tuple(name for name in groups if name not in suspects):
        blocks.append(others)
    measure = partial(trials.run, label="Trying layers")
    errors: dict[Block, float] = dict(zip(blocks, measure(blocks), strict=True))
    halve_the_worst(errors, measure, (probes - len(blocks)) // 2)
    total, shares = max(sum(errors.values()), 1e-30), {}
    for block, error in errors.items():
        block_noise = sum(own_noise[name] for name in block)
        shares.update({name: error / total * own_noise[name] / block_noise for name in block})
        if len(block) == 1 and block[0] in plan.sensitivity:
            plan.sensitivity[block[0]].confirmed = round(error / total, 4)
    return {name: shares[name] for name in groups}


def _worst_samples(state: QuantizationState) -> Source:
    """Returns the samples that lose the most. A few of them hold as much of the error as many others would."""
    assert state.judgement is not None
    data, errors = state.judged_data, state.judgement.sample_errors
    count = min(state.evaluator.probe_samples // 2, MOST_SAMPLES)
    if len(errors) != len(data):  # after a fault
        return data.spread(count)
    return data.subset(heapq.nlargest(count, range(len(data)), key=errors.__getitem__))


def _own_noise(plan: Plan) -> dict[str, float]:
    """Returns each movable group's noise at its own output. A group that was not fitted gets the median."""
    known = {name: max(entry.alone, 1e-30) for name, entry in plan.sensitivity.items()}
    usual = statistics.median(known.values() or [1.0])
    return {name: known.get(name, usual) for name in plan.movable_groups}
