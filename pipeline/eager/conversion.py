"""From an observed module to a trainable one, with fake quantization where our plan puts Q/DQ."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import InputError
from pipeline.core.graph.tail import find_tail
from pipeline.core.plan import Plan
from pipeline.core.runtime.progress import log
from pipeline.core.stats import TensorStats, pooled
from pipeline.core.target import Scheme
from pipeline.core.wording import listed
from pipeline.eager.fake_quant import QUANTIZERS, FakeQuantizer, FakeQuantizers
from pipeline.eager.given_plan import GivenPlan, PlanStart
from pipeline.eager.layer_thresholds import activation_threshold, weight_steps
from pipeline.eager.nested import Call
from pipeline.eager.observation import Observer, observer_of, remove_hooks
from pipeline.eager.sites import Operand, Site, tracker_of
from pipeline.eager.traced import Traced, frozen_copy, layer_weights, trace
from pipeline.qdq.grid import Grid
from pipeline.quantization.passes.calibration import WIDEST_SHARED_RANGE


def convert(
    observed: torch.nn.Module, example: Any = None, plan: str | Path | None = None, inplace: bool = False
) -> torch.nn.Module:
    """Returns the module, or a copy of it, without the hooks and with trainable fake quantization.

    It is planned from `example`, or else from the first input that was observed. `plan` is a folder that `run` or
    `quantize` wrote for the same network, or its plan.json: the module then starts as that quantized model.
    """
    observer = observer_of(observed)
    call = observer.example if example is None else Call.of(example)
    if call is None:
        raise InputError("The outermost module was never called, so its input is unknown. Give `example`.")
    copied, tracker = frozen_copy(observed)
    remove_hooks(copied)
    weights, quantizers = layer_weights(copied, tracker, call), FakeQuantizers()
    start = None
    try:
        traced = trace(copied, tracker, call, {})
    except InputError as error:
        if plan is not None:
            raise
        groups = _without_a_graph(list(weights), quantizers, error)
    else:
        given = None if plan is None else GivenPlan.load(plan, traced)
        placement = given.placement(traced) if given else traced.placed()
        groups = _as_planned(traced, placement, quantizers)
        if given and given.model:
            start = PlanStart(given, given.ports(traced, placement))
        elif given:
            log.warning("%s gives only the placement: its folder lacks plan.npz, or a model with these weights", plan)
    if not start:
        _add_quantizers(quantizers, groups, weights, observer)
    for sentence in quantizers.unplaced:
        log.warning("%s", sentence)
    converted = observed if inplace else copy.deepcopy(observed)
    remove_hooks(converted)
    if start:
        start.apply(converted, quantizers, weights)
    own = tracker_of(converted)
    assert own is not None
    own.handler, own.freezes_batch_norm = quantizers, True
    device = next((parameter.device for parameter in converted.parameters()), "cpu")
    converted.add_module(QUANTIZERS, quantizers.to(device))
    return converted


def _as_planned(traced: Traced, plan: Plan, quantizers: FakeQuantizers) -> list[list[Operand]]:
    """Returns the activations that share each scale."""
    model, groups, missing = traced.prepared.model, defaultdict(list), []
    for name, node in plan.nodes.items():
        if not node.quantized:
            continue
        for port, quantizer in node.inputs.items():
            if (name, port) not in traced.ports:
                missing.append(name)
            elif plan.quantizers[quantizer].kind == "activation":
                groups[quantizer].append(traced.ports[name, port])
    if missing:
        names = listed(list(dict.fromkeys(missing)))
        quantizers.unplaced.append(f"No quantizer could be placed on {names}: a fused function of torch holds it.")
    final = find_tail(model, traced.specs).final_layers
    quantizers.final_layers = [traced.ports[name, 0][0] for name in sorted(final) if (name, 0) in traced.ports]
    return list(groups.values())


def _without_a_graph(layers: list[Site], quantizers: FakeQuantizers, error: InputError) -> list[list[Operand]]:
    quantizers.final_layers = layers[-1:]
    quantizers.unplaced.append(
        f"{error}. So every convolution and linear layer but the last is quantized, and no skip edge or tied scale "
        "could be placed. `export` will fail too."
    )
    return [[(site, 0)] for site in layers[:-1]]


def _add_quantizers(
    quantizers: FakeQuantizers, groups: list[list[Operand]], weights: Mapping[Site, torch.Tensor], observer: Observer
) -> None:
    unseen = []
    for group in groups:
        seen = {}
        for port in group:
            stats = observer.ports.get(port)
            if stats is None:
                unseen.append(str(port[0]))
            elif stats.has_nan or not stats.non_finite:  # a NaN is reported below, and an infinity stays in float
                seen[port] = stats
        for part in _sharing_a_scale(seen):
            module = part[0][0].module
            limit = activation_threshold(module, pooled(seen[port] for port in part), observer.rules[module])
            quantizers.add(part, FakeQuantizer(Grid.from_range(Scheme(), -limit, limit).scale, is_weight=False))
    if unseen:
        quantizers.unplaced.append(f"These never ran while they were observed, and stay in float: {listed(unseen)}.")
    by_weight: dict[int, list[Operand]] = defaultdict(list)
    for site, weight in weights.items():
        if quantizers.at(site, 0):
            by_weight[id(weight)].append((site, 1))
    for ports in by_weight.values():
        quantizers.add(ports, FakeQuantizer(weight_steps(weights[ports[0][0]], observer), is_weight=True))


def _sharing_a_scale(stats: Mapping[Operand, TensorStats]) -> list[list[Operand]]:
    """Splits off the tensors that are far smaller than the others, as the ONNX path does."""
    widest = max((each.amax for each in stats.values()), default=0)
    parts: dict[float, list[Operand]] = defaultdict(list)
    for port, each in stats.items():
        parts[each.amax if 0 < each.amax * WIDEST_SHARED_RANGE < widest else widest].append(port)
    return list(parts.values())
