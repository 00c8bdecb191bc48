"""The plan that `run` or `quantize` made for the same network, matched with the module's own graph."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pipeline.core.errors import InputError
from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import load_model
from pipeline.core.output_folder import FLOAT_MODEL, PLAN
from pipeline.core.plan import Plan, load_plan
from pipeline.eager.adjustments import Adjustments, Ports
from pipeline.eager.fake_quant import FakeQuantizer, FakeQuantizers
from pipeline.eager.nested import as_array
from pipeline.eager.sites import Operand, Site
from pipeline.eager.traced import Traced
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.grid import Grid, representable
from pipeline.qdq.placement.place import USER
from pipeline.qdq.prepare.rewrites import rewritten
from pipeline.qdq.write.rescale import rescaled_with_divisors

SAME_WEIGHT = 1e-3  # a chosen share of a weight's amax; folding a BatchNorm rounds far less
PLAIN_LAYERS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Linear)


@dataclass(frozen=True)
class GivenPlan:
    """`model` and `fitted` are None unless they lie beside the plan, and the module has the model's weights."""

    plan: Plan
    names: dict[str, str]  # the plan's name for each of the module's layers
    model: Model | None = None
    fitted: Fitted | None = None

    @classmethod
    def load(cls, given: str | Path, traced: Traced) -> "GivenPlan":
        """Reads an output folder, or its plan.json."""
        path = Path(given) / PLAN if Path(given).is_dir() else Path(given)
        plan, model = load_plan(path), None
        if plan.target.name != "tensorrt" or plan.quantized_precision != "int8":
            raise InputError(f"{path} is not an INT8 plan for the target tensorrt, which is what training follows.")
        if path.with_name(FLOAT_MODEL).is_file():
            model = rewritten(load_model(path.with_name(FLOAT_MODEL)), plan.rewrites).model
        layers = _layers(traced.prepared.model)
        matched = _matching_names(layers, _layers(model) if model else [])
        names = {layer.name: matched.get(layer.name, layer.name) for layer in layers}
        for name in names.values():
            if name not in plan.nodes:
                raise InputError(
                    f"{path} has no layer like {name}. Give a plan of this network, with its {FLOAT_MODEL}."
                )
        arrays = path.with_suffix(".npz")
        if matched != names or (plan.arrays_digest and not arrays.is_file()):
            return cls(plan, names)
        return cls(plan, names, model, Fitted.load_for_plan(plan, [arrays]))

    def placement(self, traced: Traced) -> Plan:
        """Returns a plan for the module's graph, with the same layers and skip edges in float."""
        quantized, in_float = [], []
        for own_name, name in self.names.items():
            if self.plan.nodes[name].quantized:
                quantized.append(own_name)
            else:
                in_float.append(own_name)
        plan, skips = traced.placed(quantized), self._skips()
        for name, node in plan.nodes.items():
            if node.rule == "skip" and self.names.get(node.group or "") not in skips:
                in_float.append(name)
        plan.move_to_fp32(dict.fromkeys(in_float, USER))
        return plan

    def ports(self, traced: Traced, placement: Plan) -> dict[tuple[str, int], Operand]:
        """Returns the module's operand for the input of each of the plan's layers, and for its quantized skip edges."""
        ports, skips = {}, self._skips()
        for (name, port), operand in traced.ports.items():
            node = placement.nodes[name]
            if name in self.names and port == 0:
                ports[self.names[name], 0] = operand
            elif node.rule == "skip" and node.quantized and port in node.inputs:
                ports[skips[self.names[node.group or name]]] = operand
        return ports

    def _skips(self) -> dict[str | None, tuple[str, int]]:
        """Returns the Add and its quantized input, by the layer that it is fused behind."""
        skips = {}
        for name, node in self.plan.nodes.items():
            if node.rule == "skip" and node.quantized:
                skips[node.group] = name, min(node.inputs)
        return skips


def _layers(model: Model) -> list[Layer]:
    return list(filter(None, (Layer.of(model, node) for node in model.nodes)))


def _matching_names(layers: list[Layer], others: list[Layer]) -> dict[str, str]:
    """Returns, for each layer that has one, the name of the other layer with the same weights."""
    names, unmatched = {}, list(others)
    for layer in layers:
        for at, other in enumerate(unmatched):
            if _same_weights(layer, other):
                names[layer.name] = unmatched.pop(at).name
                break
    return names


def _same_weights(first: Layer, second: Layer) -> bool:
    ours, theirs = np.moveaxis(first.weight, first.weight_axis, 0), np.moveaxis(second.weight, second.weight_axis, 0)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, 0, SAME_WEIGHT * np.abs(ours).max())


class PlanStart:
    """Gives a module the plan's scales, factors, offsets, rounded weights and corrected biases, to train from there.

    The plan's model has BatchNorm and per-channel factors folded into its weights. The module keeps its own form, and
    its quantizers take the factors: a tensor divided by f and rounded in steps of s is one rounded in steps of f x s.
    """

    def __init__(self, given: GivenPlan, ports: Ports) -> None:
        assert given.model is not None and given.fitted is not None
        # Training leaves in float what a fused function of torch holds.
        hidden = [name for name in given.names.values() if (name, 0) not in ports]
        self.plan, self.fitted, self.ports = given.plan.with_floats(hidden), given.fitted, ports
        self.adjustments = Adjustments.read(given.model, self.plan, self.fitted, ports)
        self.model, self.divisors = rescaled_with_divisors(given.model, self.plan, self.fitted)

    def apply(self, module: torch.nn.Module, quantizers: FakeQuantizers, weights: Mapping[Site, torch.Tensor]) -> None:
        """`weights` has what each layer multiplies by."""
        quantizers.adjustments = self.adjustments
        gains: dict[str, torch.nn.Parameter] = {}
        calls = Counter(site.module for site in weights)
        for (name, port), operand in self.ports.items():
            entry, site = self.plan.nodes[name], operand[0]
            if not entry.quantized:
                continue
            layer = Layer.of(self.model, self.model.node[name])
            tensor = self.model.node[name].input[port]
            rank = layer.weight.ndim if layer else len(self.model.specs[tensor].shape or ())
            factors = _by_channel(self.divisors.get(tensor), rank)
            offsets = _by_channel(self.adjustments.offsets.get(operand), rank)
            step = Grid.of(self.plan.quantizers[entry.inputs[port]]).scale
            quantizer = FakeQuantizer(step, is_weight=False, factors=factors, offsets=offsets)
            quantizer.log_gain = gains.setdefault(entry.inputs[port], quantizer.log_gain)  # tied scales stay tied
            quantizers.add([operand], quantizer)
            if layer:
                owner = module.get_submodule(site.module) if calls[site.module] == 1 else None
                quantizers.add([(site, 1)], self._weight(layer, as_array(weights[site]), owner))

    def _weight(self, layer: Layer, weight: np.ndarray, owner: torch.nn.Module | None) -> FakeQuantizer:
        """Returns a layer's weight quantizer, and gives the fit to the module that holds its parameters."""
        by_output = (-1, *[1] * (weight.ndim - 1))
        by_input = np.ones(layer.groups * weight.shape[1]) * self.divisors.get(layer.data, 1)
        by_input = np.repeat(by_input.reshape(layer.groups, -1), len(weight) // layer.groups, axis=0)
        by_input = by_input.reshape(weight.shape[:2] + by_output[2:])
        # What a BatchNorm and the next layer's factors multiply each output channel by.
        ours, theirs = (weight * by_input).reshape(len(weight), -1), layer.matrix().reshape(len(weight), -1)
        gain = (ours * theirs).sum(1) / np.maximum((ours * ours).sum(1), 1e-300)
        gain[gain == 0] = 1
        quantizer = self.plan.quantizers[self.plan.nodes[layer.name].inputs[layer.weight_port]]
        if isinstance(owner, PLAIN_LAYERS) and isinstance(owner.weight, torch.nn.Parameter):
            rounded = self.fitted.weight(layer.name, quantizer.scheme.dtype)
            if rounded is not None:
                rounded = layer.matrix(rounded).reshape(weight.shape) / by_input / gain.reshape(by_output)
                owner.weight.data = torch.from_numpy(rounded).to(owner.weight)
            shift = self.fitted.bias_shift(layer.name)
            if shift is not None:
                bias = shift / gain + (0 if owner.bias is None else as_array(owner.bias))
                owner.bias = torch.nn.Parameter(torch.from_numpy(bias).to(owner.weight), owner.weight.requires_grad)
        steps = np.minimum(np.ravel(quantizer.scale or 0) / np.abs(gain), 1e20)
        factors = 1 / by_input if layer.data in self.divisors else None
        return FakeQuantizer(representable(steps, "fp32").reshape(by_output), is_weight=True, factors=factors)


def _by_channel(values: np.ndarray | None, rank: int) -> np.ndarray | None:
    """Shapes values for the input of a layer whose weight has this rank, or for a feature map of it."""
    return None if values is None else values.reshape(-1, *[1] * (rank - 2))
