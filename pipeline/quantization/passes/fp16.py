"""Finding the nodes that must stay FP32 when the non-quantized layers run in FP16."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.calibrators.amax import observe_amax
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import DECODING_OPS, STEEP_OPS
from pipeline.core.graph.traversal import before_plugins, input_dependent
from pipeline.core.options import SearchBudget
from pipeline.core.plan import Plan
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Source
from pipeline.data.array_cache import CachedRunner
from pipeline.qdq.placement.place import protect_fp32_layers
from pipeline.qdq.write.render import render
from pipeline.qdq.write.to_fp16 import FP16_MAX, FP16_TINY, HEADROOM, why_not_fp16
from pipeline.quantization.state import Pass, QuantizationState

# By judgement: FP16 alone may use this share of the budget, and an error of the second size is never worth FP32.
BUDGET_SHARE, NEGLIGIBLE_LOSS = 1 / 4, 1e-4
# By judgement: the range is first measured on these samples, and a tensor is taken to grow at least so much on all.
FIRST_SAMPLES, LEAST_GROWTH = 8, 2.0


@dataclass(frozen=True)
class Fp16Range(Pass):
    """Keeps in FP32 the nodes whose values FP16 cannot hold, and those that have no FP16 form."""

    needs = ("factors",)
    gives = ("float types",)

    def applies(self, state: QuantizationState) -> bool:
        return state.plan.float_type == "fp16"

    def observed_tensors(self, state: QuantizationState) -> list[str]:
        """Returns those whose range a few samples cannot foretell. That costs less than another pass over the data."""
        if not self.applies(state) or len(state.evaluator.data) <= 2 * FIRST_SAMPLES:
            return []
        return _unpredictable(before_plugins(state.model))

    def run(self, state: QuantizationState) -> None:
        model = before_plugins(state.observed.model)
        amax = _foretold_amax(state, model) or _measured_amax(state, model, state.evaluator.data)
        for node in model.nodes:
            entry = state.plan.nodes.get(node.name)
            if entry is None or entry.precision == "unchanged" or (entry.precision == "fp32" and not entry.inputs):
                continue
            if reason := why_not_fp16(model, node, amax):
                entry.keep_out_of_fp16("overflow", reason)


def _measured_amax(state: QuantizationState, model: Model, samples: Source) -> dict[str, float]:
    evaluator = state.evaluator
    measure = partial(observe_amax, model, samples, evaluator.compute)
    return dict(evaluator.memo.value("FP16 range check", [evaluator.key, model.digest, len(samples)], measure))


def _unpredictable(model: Model) -> list[str]:
    """Returns the float inputs, and the tensors that can grow far more than those that they are computed from."""
    found, varying = [spec.name for spec in model.inputs], input_dependent(model)
    for node in model.nodes:
        divides = node.op_type == "Div" and node.input[1] not in model.weights
        if (node.op_type in STEEP_OPS or divides) and node.output[0] in varying:
            found.append(node.output[0])
    return [name for name in found if model.specs[name].dtype == np.float32]


def _foretold_amax(state: QuantizationState, model: Model) -> dict[str, float] | None:
    """Returns each tensor's amax from a few samples, unless all of them could put other tensors out of FP16's range."""
    data, stats, observed = state.evaluator.data, state.observed.stats, set(_unpredictable(model))
    if len(data) <= 2 * FIRST_SAMPLES or not stats or not observed.issubset(stats):
        return None
    amax, growth = _measured_amax(state, model, data.spread(FIRST_SAMPLES)), LEAST_GROWTH
    for name in stats.keys() & amax.keys():
        growth = max(growth, stats[name].amax / max(amax[name], FP16_TINY))
    least, most = FP16_TINY * HEADROOM**2, FP16_MAX / HEADROOM
    for name, value in amax.items():
        if name in observed:
            amax[name] = max(value, stats[name].amax)
        elif 0 < value < least or most / growth**2 < value <= most:  # a product of two tensors grows with the square
            return None
    return amax


@dataclass(frozen=True)
class Fp32Boxes(Pass):
    """Decodes in FP32 inside the kernel that writes the FP32 output anyway. FP16 has half-pixel steps from 512 up."""

    gives = ("float types",)

    def applies(self, state: QuantizationState) -> bool:
        return state.plan.float_type == "fp16" and state.plan.goal.gpu is not None

    def run(self, state: QuantizationState) -> None:
        graph = state.estimator.graph
        widened: set[str] = set()
        for group in graph.groups:
            if group.kind != "pointwise" or not graph.outputs.issuperset(group.writes):
                continue
            for node in group.nodes:
                entry = state.plan.nodes[node.name]
                if entry.rule == "tail" and (node.op_type in DECODING_OPS or not widened.isdisjoint(node.input)):
                    entry.keep_out_of_fp16(
                        "tail", "decode tail: FP32 costs nothing in the kernel that writes the output"
                    )
                    widened.update(node.output)


@dataclass(frozen=True)
class Fp16Precision(Pass):
    """If FP16 alone costs too much, moves one run of nodes to FP32. Bisection finds its end, then its start."""

    needs = ("weights", "float types")
    gives = ("float types",)
    standard_only = True
    switch = "search"

    budget: SearchBudget

    def applies(self, state: QuantizationState) -> bool:
        return state.plan.float_type == "fp16"

    def run(self, state: QuantizationState) -> None:
        model, plan, evaluator = state.model, state.plan, state.evaluator
        names = [name for name, node in plan.nodes.items() if node.precision == "fp16" or node.quantized]

        most_loss = max(BUDGET_SHARE * (1 - self.budget.retention), NEGLIGIBLE_LOSS)
        least_sqnr = self.budget.min_sqnr - 10 * math.log10(BUDGET_SHARE)

        def is_accurate(in_fp32: Sequence[str]) -> bool:
            trial = plan.copy_for_trial()
            _keep_in_fp32(trial, in_fp32)
            unquantized = trial.with_floats(name for name in names if plan.nodes[name].quantized)
            unquantized.bodies = {}  # their INT8 noise is not FP16's
            shipped = state.as_shipped(unquantized)

            def simulate() -> tuple[float, float, bool]:
                runner = CachedRunner(evaluator.simulator(render(model, shipped, state.fitted)))
                found = evaluator.probe_judge.score(runner)
                return found.retention, found.sqnr, evaluator.probe_judge.loses_a_part(runner, self.budget.min_sqnr)

            retention, sqnr, loses_a_part = evaluator.trial(["fp16", least_sqnr], shipped, [state.fitted], simulate)
            return 1 - retention <= most_loss and sqnr >= least_sqnr and not loses_a_part

        if not names or is_accurate(()):
            return
        end = bisect_left(range(len(names)), True, key=lambda count: is_accurate(names[:count]))
        start = bisect_left(range(1, end), True, key=lambda first: not is_accurate(names[first:end]))
        log.info("FP16 is too coarse from %s to %s, which stay FP32", names[start], names[end - 1])
        # ONNX Runtime skips a Cast before an operator that it has only in FP32, and TensorRT need not.
        outputs = [tensor for name in names[start:end] for tensor in model.node[name].output]
        consumers = [consumer.name for tensor in outputs for consumer in model.consumers(tensor)]
        _keep_in_fp32(plan, [*names[start:end], *consumers])


def _keep_in_fp32(plan: Plan, names: Sequence[str]) -> None:
    for name in names:
        plan.nodes[name].keep_out_of_fp16("imprecise", "in FP16, the nodes around here cost the accuracy budget")


@dataclass(frozen=True)
class Fp32Neighbours(Pass):
    """Extends each FP32 layer by one neighbour. It runs last, once every other precision is decided."""

    needs = ("float types", "fallback", "precisions")

    def run(self, state: QuantizationState) -> None:
        protect_fp32_layers(state.model, state.plan)
