"""Measuring each quantized group's share of the error at the model's outputs.

A probe quantizes a set of groups alone. The few that are expected to do the most harm are probed singly. The rest start
as one block of neighbours, and the block with the most error is halved until the search knows enough.
"""

import heapq
import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import input_dependent, value_reads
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

# All are set by judgement, to bound the time.
SUSPECTS = 4
FEWEST_PROBES, MOST_PROBES = 15, 64  # that may be spent
PROBES_MACS = 7e11  # probes x samples x the model's multiply-adds
PROBES_NODES = 20_000  # probes x the model's nodes, since each loads the model anew
MOST_SAMPLES = 16
# Of the median layer's noise, for a group with no weights, such as a skip edge. Measured on two detectors.
UNFITTED_NOISE = 0.25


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
        allowed = state.judgement.allowed_error(with_margin(self.budget, state.judgement))
        # Squared, since the loss falls more slowly than the noise, and the search should have a choice.
        state.effects.error_shares = _error_shares(state, unexplained=allowed**2)


@dataclass(frozen=True)
class _GroupProbe:
    model: Model
    plan: Plan
    fitted: Fitted
    judge: Judge
    weights: list[float]  # of the judge's samples
    simulator: Simulator

    def __call__(self, groups: Block) -> float:
        """Returns the output error with only these groups quantized."""
        plan, kept, movable = self.plan.copy_for_trial(), set(groups), set(self.plan.movable_groups)
        plan.bodies = {}
        for name, node in plan.nodes.items():
            if name not in kept and (name in movable or node.group not in kept):
                node.precision = "fp32"
        found = self.judge.score(self.simulator(render_in_fp32(self.model, plan, self.fitted)))
        if len(found.sample_errors) != len(self.weights):  # after a fault
            return found.error * max(self.weights)
        return max(float(np.dot(found.sample_errors, self.weights)), 0.0)


def _error_shares(state: QuantizationState, unexplained: float) -> dict[str, float]:
    """Returns each movable group's share of the error, and records it in the plan for those probed singly.

    Probing stops once the others hold no more than the `unexplained` share.
    """
    plan, groups, evaluator = state.plan, state.plan.movable_groups, state.evaluator
    samples, weights = _probed_samples(state)

    def probe() -> _GroupProbe:
        judge, simulator = evaluator.judge_on(samples), evaluator.simulator_from(state.model, samples)
        return _GroupProbe(state.model, plan, state.fitted, judge, weights, simulator)

    key = evaluator.trial_key(["error shares", samples.sample_hashes(), weights], plan, state.fitted)
    trials = Trials(probe, key, evaluator.memo, evaluator.compute)
    affordable = min(PROBES_MACS / max(plan.macs * len(samples), 1), PROBES_NODES / len(plan.nodes))
    probes = int(np.clip(affordable, FEWEST_PROBES, MOST_PROBES))
    expected = expected_errors(evaluator.simulator.judged_part(state.model), plan)
    suspects = heapq.nlargest(SUSPECTS, groups, key=expected.__getitem__)
    blocks: list[Block] = [(name,) for name in suspects]
    if others := tuple(name for name in groups if name not in suspects):
        blocks.append(others)
    measure = partial(trials.run, label="Trying layers")
    errors: dict[Block, float] = dict(zip(blocks, measure(blocks), strict=True))
    for _ in range((probes - len(blocks)) // 2):
        in_blocks = sum(error for block, error in errors.items() if len(block) > 1)
        if in_blocks <= unexplained * sum(errors.values()):
            break
        halve_the_worst(errors, measure, 1)
    total, shares = max(sum(errors.values()), 1e-30), {}
    for block, error in errors.items():
        of_block = sum(expected[name] for name in block)
        for name in block:
            shares[name] = error / total * expected[name] / of_block
        if len(block) == 1 and block[0] in plan.sensitivity:
            plan.sensitivity[block[0]].confirmed = round(error / total, 4)
    return {name: shares[name] for name in groups}


def _probed_samples(state: QuantizationState) -> tuple[Source, list[float]]:
    """Returns samples that are drawn in proportion to their loss, and the weights that make them stand for all.

    Most samples lose next to nothing, and the very worst often lose it in other layers than the rest.
    """
    assert state.judgement is not None
    data, errors = state.judged_data, np.abs(state.judgement.sample_errors)  # a mask may also gain by noise
    count = min(state.evaluator.probe_samples, MOST_SAMPLES)
    if len(errors) != len(data) or not errors.any():  # after a fault
        samples = data.spread(count)
        return samples, [1.0] * len(samples)
    order = np.argsort(errors, kind="stable")
    quantiles = (np.arange(count) + 0.5) / count
    drawn = order[np.searchsorted(np.cumsum(errors[order]), quantiles * errors.sum())]
    indices, times = np.unique(drawn, return_counts=True)
    return data.subset(indices.tolist()), (times / errors[indices]).tolist()


def expected_errors(model: Model, plan: Plan) -> dict[str, float]:
    """Returns a guess at each movable group's error: its own noise, times the part of the signal that it carries."""
    fitted = {name: entry.alone for name, entry in plan.sensitivity.items()}
    unfitted = UNFITTED_NOISE * statistics.median(fitted.values() or [1.0])
    carried = _signal_carried(model)
    return {name: max(fitted.get(name, unfitted) * carried[name], 1e-30) for name in plan.movable_groups}


def _signal_carried(model: Model) -> dict[str, float]:
    """Returns the share of the outputs that passes through each node, if a node draws evenly on its activations.

    That is 1 where the whole model narrows to one tensor, and a quarter in one of a Concat's four branches.
    """
    activations = input_dependent(model, value_reads)
    of_tensor = defaultdict(float, dict.fromkeys(model.output_names, 1 / len(model.output_names)))
    of_node: dict[str, float] = defaultdict(float)
    for node in reversed(model.nodes):
        of_node[node.name] = sum(of_tensor[name] for name in node.output)
        inputs = [name for name in value_reads(node) if name in activations]
        for name in inputs:
            of_tensor[name] += of_node[node.name] / len(inputs)
    return of_node
