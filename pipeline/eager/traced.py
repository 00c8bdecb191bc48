"""A module's ONNX graph, with the site that each of its layers and Adds came from.

While the module is traced, one operand of every site passes a Q/DQ pair whose scale is the site's number. Reading a
model's trained scales then gives the site of each node, whatever the exporter calls it.
"""

import copy
import tempfile
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.core.errors import InputError, one_line
from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.model_file import load_model
from pipeline.core.graph.operators import WEIGHTED_OPS
from pipeline.core.graph.qdq_reader import QdqReader
from pipeline.core.options import PlacementOptions
from pipeline.core.plan import Plan
from pipeline.core.recipe_file import make_recipe
from pipeline.core.runtime.shapes import specs_for
from pipeline.core.speed_records import Goal
from pipeline.data.model.inputs import fixed_size
from pipeline.eager.nested import Call, on_cpu_in_fp32
from pipeline.eager.sites import Handler, Operand, Site, Tracker, tracker_of
from pipeline.qdq.placement.place import place
from pipeline.qdq.prepare.rewrites import Prepared, prepare
from pipeline.qdq.read.trained import Trained

OPSET = 17  # the newest that TensorRT 8.6 reads


@dataclass(frozen=True)
class Traced:
    """The prepared float graph. `ports` has the site's operand for a node's input."""

    prepared: Prepared
    specs: Specs
    ports: dict[tuple[str, int], Operand]

    def placed(self, quantized: Collection[str] = ()) -> Plan:
        """Returns our placement for TensorRT, in which these layers are quantized whatever their size or position."""
        prepared = replace(self.prepared, forced_layers=frozenset(quantized))
        return place(prepared, self.specs, make_recipe().view(PlacementOptions), Goal())


class _Number(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor, number: int) -> torch.Tensor:
        return values.clone()

    @staticmethod
    def symbolic(graph: Any, values: Any, number: int) -> Any:
        scale = graph.op("Constant", value_t=torch.tensor(float(number)))
        zero = graph.op("Constant", value_t=torch.tensor(0, dtype=torch.int8))
        quantized = graph.op("QuantizeLinear", values, scale, zero)
        return graph.op("DequantizeLinear", quantized, scale, zero).setType(values.type())


@dataclass
class _Numbering(Handler):
    weights: Mapping[Site, torch.Tensor]
    sites: list[Site] = field(default_factory=list)

    def operands(self, site: Site, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self.sites.append(site)
        if site.kind == "add":  # the first operand may be changed in place
            return first, _Number.apply(second, len(self.sites))
        return _Number.apply(first, len(self.sites)), self.weights.get(site, second)


@dataclass
class _SeenWeights(Handler):
    weights: dict[Site, torch.Tensor] = field(default_factory=dict)

    def operands(self, site: Site, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if site.kind == "layer":
            self.weights[site] = second
        return first, second


def frozen_copy(module: torch.nn.Module) -> tuple[torch.nn.Module, Tracker]:
    """Returns a tracked copy for inference, on the CPU and in FP32."""
    copied = copy.deepcopy(module).to("cpu", torch.float32).eval().requires_grad_(False)
    return copied, tracker_of(copied) or Tracker(copied, Handler())


def layer_weights(module: torch.nn.Module, tracker: Tracker, call: Call) -> dict[Site, torch.Tensor]:
    """Runs the module once, and returns the weight of each layer in the order of their calls."""
    seen = _SeenWeights()
    with tracker.handled_by(seen), torch.no_grad():
        call.mapped(on_cpu_in_fp32).on(module)
    return seen.weights


def trace(
    module: torch.nn.Module, tracker: Tracker, call: Call, weights: Mapping[Site, torch.Tensor], **naming: Any
) -> Traced:
    """Exports the module in float, with these weights in place of its own. `naming` goes to torch.onnx.export."""
    call, numbering = call.mapped(on_cpu_in_fp32), _Numbering(weights)
    with tempfile.TemporaryDirectory() as folder, tracker.handled_by(numbering), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer's, for every use of a shape in Python
        path = Path(folder, "module.onnx")
        try:
            torch.onnx.export(
                module, call.args, str(path), kwargs=call.kwargs, opset_version=OPSET, dynamo=False, **naming
            )
        except Exception as error:  # the exporter's share no base class
            raise InputError(f"torch.onnx cannot export the module: {one_line(error, 200)}") from error
        numbered = load_model(path)
        numbered.weights = {name: np.array(array) for name, array in numbered.weights.items()}  # they may be mapped
    numbered.label = "the exported module"
    prepared = prepare(numbered)
    model = prepared.model
    feed = {}
    for spec in model.inputs:
        feed[spec.name] = np.zeros([fixed_size(dim) or 1 for dim in spec.shape or ()], spec.dtype)
    ports = {key: port for key, port in _numbered_ports(numbered, numbering.sites).items() if key[0] in model.node}
    return Traced(replace(prepared, trained=Trained()), specs_for(model, feed), ports)


def _numbered_ports(model: Model, sites: list[Site]) -> dict[tuple[str, int], Operand]:
    qdq, ports = QdqReader.of(model), {}
    for node in model.nodes:
        if node.op_type not in (*WEIGHTED_OPS, "Add"):
            continue
        for port, tensor in enumerate(node.input[:2]):
            origin = qdq.origin(tensor)
            if origin and (origin.direct or node.op_type != "Add"):
                site = sites[round(origin.parameters.scales[0]) - 1]
                if (site.kind == "add") == (node.op_type == "Add"):
                    numbered = int(site.kind == "add")
                    ports[node.name, port], ports[node.name, 1 - port] = (site, numbered), (site, 1 - numbered)
    return ports
