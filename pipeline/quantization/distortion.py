"""Probes that round or clip a few activations of the float model, and measure what that does to its outputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.calibrators.threshold_rules import scale_for
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.plan import Plan
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays
from pipeline.core.stats import TensorStats
from pipeline.quantization.state import QuantizationState
from pipeline.quantization.trials import Simulator, Trials
from pipeline.verify.measure.judge import Judge

ROUNDING_SHARE = 3  # rounding noise is everywhere, so a third of the samples shows it as well
Band = tuple[str, ...]


@dataclass(frozen=True)
class Distortion:
    """One probe: a band of quantizers that only round, only clip, or do both."""

    band: Band
    kind: Literal["round", "clip", "both"]
    depth: float = 1.0


def distortion_trials(
    state: QuantizationState, stats: Mapping[str, TensorStats], thresholds: Mapping[str, float], samples: int
) -> Trials[Distortion]:
    """Returns trials on these quantizers. A probe's `depth` multiplies their thresholds."""
    plan, model, evaluator = state.plan, state.observed.model, state.evaluator

    def prober() -> _Prober:
        judge, simulator = evaluator.judge_on(evaluator.data.spread(samples)), evaluator.simulator_from(model, samples)
        return _Prober(model, plan, stats, thresholds, judge, simulator)

    key = evaluator.trial_key(["distortion", thresholds, samples], plan, state.fitted)
    return Trials(prober, key, evaluator.memo, evaluator.compute)


class _Prober:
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
        energies = [energy for name in probe.band for energy in self._distort(editor, name, probe)]
        meter = _Meter(self.simulator(editor.finish(energies), energies), energies)
        samples = -(-self.judge.samples // ROUNDING_SHARE) if probe.kind == "round" else None
        return self.judge.score(meter, samples).error, math.fsum(meter.readings) / len(meter.readings)

    def _distort(self, editor: Editor, name: str, probe: Distortion) -> list[str]:
        quantizer, stats, limit = self.plan.quantizers[name], self.stats[name], self.usual[name] * probe.depth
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
            for port in (port for port, used in entry.inputs.items() if used == name and entry.quantized):
                editor.set_input(user, port, results[node.input[port]])
            for port in (port for port, used in entry.outputs.items() if used == name and entry.quantized):
                for reader in self.model.consumers(node.output[port]):
                    for index in (index for index, read in enumerate(reader.input) if read == node.output[port]):
                        editor.set_input(reader.name, index, results[node.output[port]])
        return energies


class _Meter:
    """Takes the distortion's size out of a probe's outputs."""

    label = "probe"

    def __init__(self, runner: Runner, outputs: list[str]) -> None:
        self.runner, self.outputs = runner, outputs
        self.readings: list[float] = []

    def infer(self, feed: Arrays) -> Arrays:
        arrays = self.runner.infer(feed)
        self.readings.append(math.fsum(float(arrays.pop(name)) ** 2 for name in self.outputs))
        return arrays
