"""Which nodes stay out of quantization, and why. Every rule reads structure, never names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from onnx import NodeProto

from pipeline.core.graph.layer import Layer, multiply_adds
from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.nodes import STANDARD_DOMAINS, subgraphs
from pipeline.core.graph.operators import RECURRENT_OPS, WEIGHTED_OPS, is_plugin
from pipeline.core.graph.tail import Tail, find_tail
from pipeline.core.graph.traversal import input_dependent, plugin_dependent, value_reads
from pipeline.core.options import PlacementOptions
from pipeline.core.plan import Reason
from pipeline.core.target import Target

# The shares of all multiply-adds that the small layers, and the final ones, may hold and still stay float.
# Chosen by judgement, as bounds on the compute that these two rules may leave unquantized.
SMALL_LAYERS_SHARE = 0.01
FINAL_LAYERS_SHARE = 0.02
LEAST_POOLED_DEPTH = 8  # on a 1x1 map TensorRT-RTX 1.7 runs a Conv of 4 input channels in float, and one of 6 in INT8
MAX_FP8_KERNEL_VOLUME = 32  # ModelOpt's rule for FP8 Convs


@dataclass(frozen=True)
class Eligibility:
    """The rules that keep a model's nodes out of quantization, under one target."""

    model: Model
    specs: Specs
    target: Target
    options: PlacementOptions

    @cached_property
    def macs(self) -> dict[str, int]:
        """Each node's multiply-adds."""
        return {node.name: multiply_adds(node, self.specs) for node in self.model.nodes}

    @cached_property
    def tail(self) -> Tail:
        return find_tail(self.model, self.specs)

    @cached_property
    def data_tensors(self) -> set[str]:
        """The tensors that depend on the inputs' values, and not on their shapes alone."""
        return input_dependent(self.model, value_reads)

    @cached_property
    def _unobservable(self) -> set[str]:
        return plugin_dependent(self.model)

    def is_activation(self, tensor: str) -> bool:
        """Whether the tensor is non-scalar float32 data, which can take Q/DQ."""
        if tensor not in self.data_tensors:
            return False
        spec = self.specs[tensor]
        return (spec.dtype is None or spec.dtype == "float32") and spec.shape != ()

    def why_unquantizable(self, node: NodeProto) -> Reason | None:
        """Returns why the node cannot be quantized at all, or None if it can."""
        if node.domain not in STANDARD_DOMAINS or is_plugin(node):
            return "unknown", "unknown operator: left as it is"
        if subgraphs(node):
            return "control", "control flow: it stays float"
        if node.op_type in RECURRENT_OPS:
            return "recurrent", "recurrent: error builds up from step to step (see --decompose-rnn)"
        if node.output[0] in self._unobservable:
            return "unknown", "behind a plugin, where calibration cannot see"
        if node.name in self.tail.decode:
            return "tail", "decode tail: boxes and scores cannot share a scale"
        if not any(map(self.is_activation, node.output)):
            return "shape", "shape, index or other arithmetic that is not on float32 data"
        return self._why_unsupported(node) if node.op_type in WEIGHTED_OPS else None

    def _why_unsupported(self, node: NodeProto) -> Reason | None:
        if node.op_type not in self.target.weighted_ops:
            return "unsupported", f"target {self.target.name} has no quantized {node.op_type}"
        layer = Layer.of(self.model, node)
        if layer is None and not (node.op_type == "MatMul" and all(map(self.is_activation, node.input))):
            return "unsupported", "its weight is not a constant matrix or kernel"
        if layer is not None and not self.is_activation(layer.data):
            return "shape", "its input is not float32 data"
        if layer is not None and self.target.weights.dtype == "fp8" and layer.kernel_volume > MAX_FP8_KERNEL_VOLUME:
            return "unsupported", f"FP8 kernels stop at {MAX_FP8_KERNEL_VOLUME} kernel elements"
        return None

    @cached_property
    def excluded_layers(self) -> Mapping[str, Reason]:
        """The weighted nodes that could be quantized but are better left in float, each with the reason."""
        eligible = [node for node in self.model.nodes_of(*WEIGHTED_OPS) if not self.why_unquantizable(node)]
        found = {}
        for node in eligible:
            reason = self._why_attention_stays_float(node)
            if reason:
                found[node.name] = reason
        final = [node for node in eligible if node.name in self.tail.final_layers]
        if self.tail.last_layers or self._share(final) <= FINAL_LAYERS_SHARE:
            for node in final:
                found[node.name] = "last", "a last layer: its noise would reach the output unfiltered"
        small = [node for node in eligible if node.name not in found and self._is_small(node)]
        for node in self._cheapest(small):
            found[node.name] = "small", "too small to run faster when quantized"
        for node in filter(self._has_no_kernel, eligible):
            found[node.name] = "small", "too narrow for an INT8 kernel: the builder would run it in float"
        return found

    def _share(self, nodes: list[NodeProto]) -> float:
        return sum(self.macs[node.name] for node in nodes) / self._total_macs

    @cached_property
    def _total_macs(self) -> int:
        return max(sum(self.macs.values()), 1)

    def _cheapest(self, nodes: list[NodeProto]) -> Iterator[NodeProto]:
        """Yields the nodes with the fewest multiply-adds, up to SMALL_LAYERS_SHARE in all."""
        total_share = 0.0
        for node in sorted(nodes, key=lambda node: self.macs[node.name]):
            total_share += self._share([node])
            if total_share <= SMALL_LAYERS_SHARE:
                yield node

    def _why_attention_stays_float(self, node: NodeProto) -> Reason | None:
        """Returns why a MatMul of two activations stays float; None if it doesn't, or is any other layer."""
        if Layer.of(self.model, node):
            return None
        if not self.options.quantize_attention:
            return "attention", "attention core: a MatMul of two activations (see --quantize-attention)"
        operand, limit = self.specs[node.input[0]], self.target.max_attention_length
        if max(operand.size(-2), operand.size(-1)) > limit:
            return "attention", f"attention over more than {limit} positions has no fused kernel"
        return None

    def _is_small(self, node: NodeProto) -> bool:
        """Whether the layer is too narrow to run faster in INT8, after ModelOpt's rules."""
        layer, minimum, multiple = Layer.of(self.model, node), self.target.min_channels, self.target.channel_multiple
        if layer is None or not minimum:
            return False
        outputs, inputs = layer.weight.shape[layer.weight_axis], layer.depth // layer.kernel_volume
        if node.op_type != "Conv":
            single_row = self.macs[node.name] <= layer.weight.size
            return min(outputs, inputs) < minimum or single_row
        kernel = layer.weight.shape[2:]
        if layer.groups > 1:
            return min(outputs, inputs) < minimum and not (outputs % multiple == 0 and min(kernel) >= 3)
        aligned = (outputs % multiple == 0 or inputs % multiple == 0) and len(set(kernel)) == 1
        return min(outputs, inputs) < minimum and not (aligned and max(outputs, inputs) >= minimum)

    def _has_no_kernel(self, node: NodeProto) -> bool:
        """Whether the node is a Conv over a few channels of a pooled map, as the second of a squeeze-and-excite."""
        layer, shape = Layer.of(self.model, node), self.specs[node.output[0]].shape
        if layer is None or node.op_type != "Conv" or self.target.runtime != "tensorrt" or shape is None:
            return False
        return layer.depth < LEAST_POOLED_DEPTH and set(shape[2:]) == {1}
