"""Thresholds by the error that they cause at the model's outputs.

Clipping and rounding of equal energy do unequal harm. In early layers an outlier is a detail of texture; in late ones
it is the object. Two probes, one that only clips and one that only rounds, measure that ratio for a block of
neighbouring tensors. It is their clipping penalty: each threshold then minimizes rounding + penalty x clipping over
the tensor's own histogram.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from pipeline.calibrators.threshold_rules import DEFAULT_CLIPPING_PENALTY, mse_threshold, scale_for
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.options import ThresholdRule
from pipeline.core.plan import Plan
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays
from pipeline.core.stats import TensorStats
from pipeline.qdq.placement.quantizers import layers_of, set_threshold
from pipeline.quantization.evaluator import Block, Trials, halve_the_worst
from pipeline.quantization.passes.scales import MEASURED, undecided_quantizers
from pipeline.quantization.simulator import Simulator
from pipeline.quantization.state import Pass, QuantizationState
from pipeline.verify.measure.judge import Judge

ROUNDING_SHARE = 3  # rounding noise is everywhere, so a third of the samples shows it as well
# All are set by judgement. Those about blocks bound the time of the probes.
FEWEST_BLOCKS, MOST_BLOCKS = 4, 64
BLOCK_MACS = 32e9  # blocks x the model's multiply-adds
# Blocks x the model's nodes, since each probe loads the model anew. A model that runs longer can afford more loading.
BLOCK_NODES, BLOCK_NODES_PER_MAC = 2400, 3e-6
BLOCK_WEIGHTS = 1e8  # blocks x the layers' weights, likewise; a text model takes longer to load than to probe
PROBE_RATIO = 0.7  # of the least-squares threshold: deep enough that most samples are clipped
PENALTIES = (1.0, 4096.0)  # a few samples can miss the rare image that clipping harms, so less is not believed
HARMLESS_CLIPPING = 0.02  # a clipping penalty below which the outliers carry no signal
MOST_HALVINGS = 12  # covers outliers 4,096 times the useful range


@dataclass(frozen=True)
class Distortion:
    """One probe: a block of quantizers that only round, only clip, or do both."""

    block: Block
    kind: Literal["round", "clip", "both"]
    ratio: float = 1.0


def _distortion_trials(
    state: QuantizationState, stats: Mapping[str, TensorStats], thresholds: Mapping[str, float], samples: int
) -> Trials[Distortion]:
    """Returns trials on these quantizers. A probe's `ratio` multiplies their thresholds."""
    plan, model, evaluator = state.plan, state.observed.model, state.evaluator

    def prober() -> _DistortionProbe:
        data = evaluator.data.spread(samples)
        judge, simulator = evaluator.judge_on(data), evaluator.simulator_from(model, data)
        return _DistortionProbe(model, plan, stats, thresholds, judge, simulator)

    key = evaluator.trial_key(["distortion", thresholds, samples], plan, state.fitted)
    return Trials(prober, key, evaluator.memo, evaluator.compute)


class _DistortionProbe:
    def __init__(
        self,
        model: Model,
        plan: Plan,
        stats: Mapping[str, TensorStats],
        usual: Mapping[str, float],
        judge: Judge,
        simulator: Simulator,
    ) -> None:
        self.model, self.plan, self.stats, self.judge, self.simulator = model, plan, dict(stats), judge, simulator
        self.usual, self.users = usual, plan.quantizer_users()

    def __call__(self, probe: Distortion) -> tuple[float, float]:
        """Returns the output error, and the distortion's mean energy in units of the usual rounding noise."""
        editor = Editor(self.model)
        energies = [energy for name in probe.block for energy in self._distort(editor, name, probe)]
        meter = _EnergyReader(self.simulator(editor.finish(energies), energies), energies)
        samples = -(-self.judge.samples // ROUNDING_SHARE) if probe.kind == "round" else None
        return self.judge.score(meter, samples).error, math.fsum(meter.readings) / len(meter.readings)

    def _distort(self, editor: Editor, name: str, probe: Distortion) -> list[str]:
        quantizer, stats, limit = self.plan.quantizers[name], self.stats[name], self.usual[name] * probe.ratio
        step = float(scale_for(stats, quantizer.scheme, np.array(limit)))
        low, high, unit = (editor.constant(f"{name}_probe", np.float32(value)) for value in (-limit, limit, step))
        usual_step = scale_for(stats, quantizer.scheme, np.array(self.usual[name]))
        weight = editor.constant(f"{name}_probe", np.float32(1 / usual_step / np.sqrt(stats.counts.sum())))
        results, energies = {}, []
        for tensor in quantizer.tensors:
            result = tensor if probe.kind == "round" else editor.add("Clip", f"{tensor}_probe", [tensor, low, high])
            if probe.kind != "clip":
                steps = editor.add("Round", f"{tensor}_probe", [editor.add("Div", f"{tensor}_probe", [result, unit])])
                result = editor.add("Mul", f"{tensor}_probe", [steps, unit])
            change = editor.add(
                "ReduceL2", f"{tensor}_probe", [editor.add("Sub", f"{tensor}_probe", [result, tensor])], keepdims=0
            )
            energies.append(editor.add("Mul", f"{tensor}_probe", [change, weight]))
            results[tensor] = result
        for user in self.users[name]:
            entry, node = self.plan.nodes[user], self.model.node[user]
            if not entry.quantized:
                continue
            for port, used in entry.inputs.items():
                if used == name:
                    editor.set_input(user, port, results[node.input[port]])
            for port, used in entry.outputs.items():
                if used == name:
                    self._redirect(editor, node.output[port], results[node.output[port]])
        return energies

    def _redirect(self, editor: Editor, tensor: str, replacement: str) -> None:
        for reader in self.model.consumers(tensor):
            for port, read in enumerate(reader.input):
                if read == tensor:
                    editor.set_input(reader.name, port, replacement)


class _EnergyReader:
    """Takes the distortion's size out of a probe's outputs."""

    label = "probe"

    def __init__(self, runner: Runner, outputs: list[str]) -> None:
        self.runner, self.outputs = runner, outputs
        self.readings: list[float] = []

    def infer(self, feed: Arrays) -> Arrays:
        arrays = self.runner.infer(feed)
        self.readings.append(math.fsum(float(arrays.pop(name)) ** 2 for name in self.outputs))
        return arrays


@dataclass(frozen=True)
class ClippingPenalties(Pass):
    """Measures each quantizer's clipping penalty. Where clipping is harmless, it sets the best threshold directly."""

    needs = ("statistics", "quantizers", "factors")
    gives = ("output effects",)
    standard_only = True
    switch = "thresholds"

    rule: ThresholdRule

    def run(self, state: QuantizationState) -> None:
        stats = undecided_quantizers(state, self.rule)
        if state.plan.quantized_precision != "int8" or not stats:
            return
        plan, model, evaluator = state.plan, state.observed.model, state.evaluator
        usual = {name: mse_threshold(seen, plan.quantizers[name].scheme) for name, seen in stats.items()}

        trials = _distortion_trials(state, stats, usual, evaluator.probe_samples)
        weights = sum(layer.weight.size for layer in layers_of(model, plan))
        loadable = max(BLOCK_NODES, BLOCK_NODES_PER_MAC * plan.macs) / len(model.nodes)
        affordable = min(BLOCK_MACS / max(plan.macs, 1), loadable, BLOCK_WEIGHTS / max(weights, 1))
        rounding = _blocks(trials, list(stats), int(np.clip(affordable, FEWEST_BLOCKS, MOST_BLOCKS)))
        probes = [Distortion(block, "clip", PROBE_RATIO) for block in rounding]
        clipping = trials.run(probes, "Choosing thresholds")
        all_rounding = max(sum(harm for harm, _ in rounding.values()), 1e-30)
        for block, clipped in zip(rounding, clipping, strict=True):
            state.effects.rounding_shares.update(dict.fromkeys(block, rounding[block][0] / all_rounding / len(block)))
            penalty = _clipping_penalty(rounding[block], clipped)
            if penalty < HARMLESS_CLIPPING and len(block) == 1:
                (name,) = block
                threshold = usual[name] * _best_ratio(trials, block)
                set_threshold(plan, plan.quantizers[name], threshold, stats[name], MEASURED)
            else:
                state.effects.clipping_penalties.update(dict.fromkeys(block, float(np.clip(penalty, *PENALTIES))))


def _clipping_penalty(rounding: tuple[float, float], clipping: tuple[float, float]) -> float:
    """Returns the output error per unit of clipping energy, over that per unit of rounding energy."""
    noise_harm, noise_energy = rounding
    clip_harm, clip_energy = clipping
    if noise_harm > 0 and noise_energy > 0 and clip_energy > 0:
        return (clip_harm / clip_energy) / (noise_harm / noise_energy)
    return DEFAULT_CLIPPING_PENALTY


def _blocks(trials: Trials[Distortion], names: Sequence[str], wanted: int) -> dict[Block, tuple[float, float]]:
    """Returns even blocks, the most harmful of which are halved, each with the result of its rounding probe."""

    def measure(blocks: list[Block]) -> list[tuple[float, float]]:
        results = trials.run([Distortion(block, "round") for block in blocks], "Measuring noise")
        return [(harm, energy) for harm, energy in results]

    count = len(names) if len(names) <= wanted else max(FEWEST_BLOCKS, wanted * 3 // 4)
    ends = [len(names) * index // count for index in range(count + 1)]
    even = [tuple(names[start:end]) for start, end in pairwise(ends)]
    blocks = dict(zip(even, measure(even), strict=True))
    halve_the_worst(blocks, measure, wanted - count)
    return blocks


def _best_ratio(trials: Trials[Distortion], block: Block) -> float:
    """Halves the threshold while that helps. Where clipping is harmless, the clipping penalty doesn't say how far."""
    harms: list[float] = []
    while not harms or (len(harms) <= MOST_HALVINGS and harms[-1] <= 2 * min(harms)):
        ((harm, _),) = trials.run([Distortion(block, "both", 0.5 ** len(harms))], "Choosing thresholds")
        harms.append(harm)
    return 0.5 ** max(int(np.argmin(harms)) - 1, 0)
