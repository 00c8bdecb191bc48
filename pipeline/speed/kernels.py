"""The kernels that a plan would launch: each fused group, in the types that the plan gives it, and the reformats."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from onnx import NodeProto

from pipeline.core.engine import ELEMENT_BYTES
from pipeline.core.graph.layer import multiply_adds
from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.nodes import attribute
from pipeline.core.graph.operators import (
    FEATURE_MAP_MOVES,
    LAYER_OPS,
    LAYOUT_OPS,
    SCALE_KEEPING_OPS,
    interpolates,
)
from pipeline.core.plan import QUANTIZED, NodePlan, Plan
from pipeline.qdq.attention import Attention
from pipeline.speed.fusion import GENERATIONS, STEM_CHANNELS, FusedGraph, FusedGroup, Generation
from pipeline.speed.roofline import Kernel, KernelKind

ANY_FLOAT = "float"  # a pointwise kernel reads whichever float type it is given
# Of attention that runs as one kernel. NVIDIA documents these limits, and TensorRT-RTX's layer lists show them.
HEAD_SIZES = {"fp16": range(16, 257), "fp8": range(16, 257), "int8": (16, 32, 64)}


class KernelPlanner:
    """Lowers plans for one model to kernels. `batch_scale` multiplies the sizes that `specs` has."""

    def __init__(
        self, model: Model, specs: Specs, generation: Generation, batch_scale: float = 1, tf32: bool = False
    ) -> None:
        self.graph, self.generation = FusedGraph(model, specs, generation), generation
        self.batch_scale, self.tf32 = batch_scale, tf32
        self._sizes: dict[tuple[str, str], float] = {}
        self._layers: dict[tuple[str, str], Kernel] = {}

    def kernels(self, plan: Plan) -> list[Kernel]:
        """Returns the plan's kernels."""
        has_fp8 = any(node.precision == "fp8" for node in plan.nodes.values())
        return _Lowering(self._for_fp8 if has_fp8 else self, plan).run()

    @cached_property
    def _for_fp8(self) -> "KernelPlanner":
        """TensorRT 10 hands a graph with FP8 to the compiler that 11 uses for everything."""
        generation = GENERATIONS["11"] if self.generation.fuses_activations else self.generation
        return KernelPlanner(self.graph.model, self.graph.specs, generation, self.batch_scale, self.tf32)

    def size(self, tensor: str, dtype: str) -> float:
        """Returns the bytes that a tensor takes in this type. An unknown dimension counts as 1."""
        if (tensor, dtype) not in self._sizes:
            spec = self.graph.specs[tensor]
            shape = [dim if isinstance(dim, int) else 1 for dim in spec.shape or ()]
            if self.graph.is_feature_map(tensor):
                shape[1] = self.generation.stored_channels(shape[1], dtype)
            width = ELEMENT_BYTES[dtype] if spec.is_float or spec.dtype is None else spec.dtype.itemsize
            self._sizes[tensor, dtype] = math.prod(shape) * width * self.batch_scale
        return self._sizes[tensor, dtype]

    def layer_kernel(self, layer: NodeProto, dtype: str) -> Kernel:
        """Returns a layer's kernel in this type, as yet without the bytes of its activations."""
        if (layer.name, dtype) not in self._layers:
            specs = self.graph.specs
            constants = (
                name for port, name in enumerate(layer.input[:2]) if port not in self.graph.data_ports[layer.name]
            )
            weight_bytes = sum(math.prod(specs[name].static_shape or ()) for name in constants) * ELEMENT_BYTES[dtype]
            arithmetic = "tf32" if dtype == "fp32" and self.tf32 else dtype
            kernel = Kernel(
                layer.name, "layer", arithmetic, multiply_adds(layer, specs) * self.batch_scale, 0, weight_bytes
            )
            if layer.op_type == "Conv" and (shape := specs[layer.input[1]].static_shape):
                kernel = as_conv(kernel, shape[1], shape[0], attribute(layer, "group", 1), self.generation)
            self._layers[layer.name, dtype] = kernel
        return self._layers[layer.name, dtype]


def as_conv(kernel: Kernel, inputs: int, outputs: int, groups: int, generation: Generation) -> Kernel:
    """Returns the kernel as a Conv runs it, given the Conv's input channels in each group and its output channels."""
    if groups > 1 and inputs < STEM_CHANNELS:  # depthwise: on CUDA cores, whatever the type
        return kernel._replace(arithmetic="fp32")
    padded_inputs = generation.stored_channels(inputs, kernel.arithmetic)
    padded_outputs = generation.stored_channels(outputs, kernel.arithmetic)
    is_stem = padded_inputs == STEM_CHANNELS and kernel.arithmetic in ("int8", "fp16")
    macs = kernel.macs * padded_inputs * padded_outputs / (inputs * outputs)
    return kernel._replace(kind="stem" if is_stem else "layer", macs=macs)


def with_fp32_output(kernel: Kernel) -> Kernel:
    """Returns an INT8 Conv's kernel as TensorRT 8.6 and 10 run it when it must write FP32."""
    if kernel.kind == "stem":  # its tactic is then an `int8x4` one, which uses no tensor cores
        kernel = kernel._replace(kind="layer", arithmetic="dp4a")
    return kernel._replace(changes_layout=True)


class _Lowering:
    def __init__(self, planner: KernelPlanner, plan: Plan) -> None:
        self.planner, self.graph, self.generation, self.plan = planner, planner.graph, planner.generation, plan
        self.size = planner.size
        self.wanted: dict[tuple[str, int], str] = {}  # the type in which each port reads
        self.stored: dict[str, str] = {}  # the float type in which each tensor is written
        self.found: list[Kernel] = []
        self.fused: set[str] = set()  # the first nodes of the groups that run in another's kernel
        self.attention: dict[str, Attention] = {}  # those that are one kernel, by their second MatMul
        active = plan.active_quantizers()
        self.shifted = {source for quantizer in active.values() for source in quantizer.offsets}
        for rescaling in plan.rescalings:
            if rescaling.technique == "ranges" and any(plan.nodes[name].quantized for name in rescaling.nodes):
                self.shifted.update(rescaling.tensors)
        self.padded = {node for quantizer in active.values() for node in quantizer.padded_readers}

    def run(self) -> list[Kernel]:
        for node in reversed(self.graph.nodes):
            self._find_wanted_types(node)
        for spec in self.graph.model.inputs:
            self.stored[spec.name] = "fp16" if spec.dtype == np.float16 else "fp32"
            self._reformat(spec.name, self.stored[spec.name], self._types_for_others(spec.name, None))
        for attention in self.graph.attention:
            self._fuse_attention(attention)
        for group in self.graph.groups:
            if group.nodes[0].name in self.fused:
                continue
            if group.kind == "layer":
                self._layer(group)
            elif group.kind == "concat":
                self._concat(group)
            elif group.kind == "view" or self._joins_heads(group):
                self._view(group)
            else:
                self._pointwise(group)
        return self.found

    def _float_type(self, node: NodeProto) -> str:
        entry = self.plan.nodes[node.name]
        if entry.precision in ("fp16", "fp32"):
            return entry.precision
        return "fp32" if entry.wide else self.plan.float_type

    def _find_wanted_types(self, node: NodeProto) -> None:
        entry = self.plan.nodes[node.name]
        plain = self._float_type(node) if node.op_type in LAYER_OPS else ANY_FLOAT
        # TensorRT moves a Q up through these, so they run on quantized values if all their readers want them.
        if (node.op_type in SCALE_KEEPING_OPS or node.op_type == "Pad") and not interpolates(node):
            types = {
                self.wanted[reader.name, port] for name in node.output for reader, port in self.graph.readers[name]
            }
            if len(types) == 1 and types <= set(QUANTIZED) and self.graph.outputs.isdisjoint(node.output):
                plain = types.pop()
        for port in self.graph.data_ports[node.name]:
            self.wanted[node.name, port] = self._quantized_type(entry, port) or plain

    def _quantized_type(self, entry: NodePlan, port: int) -> str | None:
        """Returns the type of the port's Q/DQ. In a plan that was read from a file, any node may have one."""
        is_found = entry.rule == "as found" and entry.op not in LAYER_OPS
        if port not in entry.inputs or not (entry.quantized or is_found):
            return None
        return "fp8" if self.plan.quantizers[entry.inputs[port]].scheme.dtype == "fp8" else "int8"

    def _types_for_others(self, tensor: str, group: FusedGroup | None) -> set[str]:
        """Returns the types in which other groups and the caller want the tensor."""
        readers = (each for each in self.graph.readers[tensor] if self.graph.group_of[each[0].name] is not group)
        types = {self.wanted[reader.name, port] for reader, port in readers}
        return types | {"fp32"} if tensor in self.graph.outputs else types

    def _type_read(self, node: NodeProto, port: int) -> str:
        wanted = self.wanted[node.name, port]
        return self.stored.get(self.graph.tensor(node, port), self.plan.float_type) if wanted == ANY_FLOAT else wanted

    def _bytes_read(self, reads: Iterable[tuple[NodeProto, int]]) -> float:
        distinct = {(self.graph.tensor(node, port), self._type_read(node, port)) for node, port in reads}
        return sum(self.size(*each) for each in sorted(distinct))

    def _reformat(self, tensor: str, written: str, types: set[str]) -> None:
        """Adds a kernel for each type that is wanted and was not written. It also runs an offset's Sub."""
        for dtype in sorted(types - {written, ANY_FLOAT}):
            moved = self.size(tensor, written) + self.size(tensor, dtype)
            self.found.append(Kernel(tensor, "reformat", dtype, 0, moved))

    def _layer(self, group: FusedGroup) -> None:
        node = group.nodes[0]
        entry, float_type = self.plan.nodes[node.name], self._float_type(node)
        dtype = entry.precision if entry.quantized else float_type
        kernel = self.planner.layer_kernel(node, dtype)
        is_conv = "Conv" in node.op_type
        if node.name in self.padded:
            self._pad(node, dtype)
        ends_in_float = is_conv and not self.generation.fuses_activations
        if is_conv and entry.quantized and self.generation.per_channel_conv_writes_fp32:
            weight = self.plan.quantizers.get(entry.inputs.get(1, ""))
            float_type = "fp32" if weight and weight.axis is not None and not weight.factored else float_type
        if is_conv and dtype == "fp16" and (activation := self._fused_activation(group)):
            self.fused.add(activation.nodes[0].name)
            self.stored[activation.writes[0]] = dtype
            moved = self._bytes_read(group.reads) + self.size(activation.writes[0], dtype)
            self.found.append(kernel._replace(bytes=moved))
            return
        # The FP16 kernels for an image's few channels run no activation but Relu.
        if kernel.kind == "stem" and dtype == "fp16" and any(each.op_type != "Relu" for each in group.nodes[1:]):
            between = self.size(node.output[0], float_type)
            self.found.append(kernel._replace(bytes=self._bytes_read(group.reads[:1]) + between))
            self._write(group, "pointwise", between + self._bytes_read(group.reads[1:]))
            return
        moved = self._bytes_read(group.reads)
        if attention := self.attention.get(node.name):
            kernel, moved = self._attention_kernel(attention, dtype)
        for tensor in group.writes:
            types = self._types_for_others(tensor, group)
            # No real layer list shows an offset's Sub inside a Conv's kernel, so it counts as a kernel of its own.
            quantizes = types == {dtype} and not ends_in_float and not (is_conv and tensor in self.shifted)
            self.stored[tensor] = float_type
            written = dtype if quantizes else float_type
            if attention and len(types) == 1 and types <= set(QUANTIZED):  # it runs the Q behind it, even in FP16
                (written,) = types
            moved += self.size(tensor, written)
            self._reformat(tensor, written, types)
            if is_conv and self.generation.fuses_activations and (dtype, written) == ("int8", "fp32"):
                kernel = with_fp32_output(kernel)
        self.found.append(kernel._replace(bytes=moved))

    def _fuse_attention(self, attention: Attention) -> None:
        """Leaves all of an attention's work to its second MatMul, if one kernel runs it."""
        result_types = self._types_for_others(attention.mixing.output[0], None)
        if not is_fused(attention, self.graph.specs, self.plan, result_types):
            return
        self.attention[attention.mixing.name] = attention
        self.fused.update(node.name for node in (attention.scores, *attention.between))
        # Real layer lists have up to three more kernels for keys that are scaled last, and at times none.
        if attention.key_scaling and not attention.is_rearranged(self.plan):
            _, scaling = attention.key_scaling
            moved = 2 * self.size(scaling.output[0], self.plan.float_type)
            self.found.append(Kernel(scaling.name, "pointwise", self.plan.float_type, 0, moved))

    def _joins_heads(self, group: FusedGroup) -> bool:
        """Whether the group only lays out a fused attention's result, which is free except from FP16 to INT8."""
        if len(group.reads) != 1 or any(node.op_type not in LAYOUT_OPS for node in group.nodes):
            return False
        writer = self.graph.writer.get(self.graph.tensor(*group.reads[0]))
        attention = self.attention.get(writer.nodes[0].name) if writer else None
        if attention is None or attention.transpose:
            return False
        free = ({self.plan.nodes[attention.mixing.name].precision}, {"fp8"})
        return all(self._types_for_others(tensor, group) in free for tensor in group.writes)

    def _attention_kernel(self, attention: Attention, dtype: str) -> tuple[Kernel, float]:
        """Returns the fused kernel and the bytes that it reads. With one head size, both MatMuls cost the same."""
        kernel = self.planner.layer_kernel(attention.mixing, dtype)
        queries, values = attention.mixing.output[0], self.graph.tensor(attention.mixing, attention.values_port)
        return kernel._replace(macs=2 * kernel.macs), self.size(queries, dtype) + 2 * self.size(values, dtype)

    def _fused_activation(self, conv: FusedGroup) -> FusedGroup | None:
        """Returns the pointwise group that an FP16 Conv's kernel runs, in a generation that fuses no Q."""
        run = self.graph.activation_of(conv.nodes[0]) if self.generation.fuses_fp16_activations else []
        group = self.graph.group_of[run[0].name] if run else None
        if group is None or len(group.nodes) != len(run) or len(group.writes) != 1:
            return None
        return group if self._types_for_others(group.writes[0], group) <= {"fp16", ANY_FLOAT} else None

    def _pad(self, layer: NodeProto, dtype: str) -> None:
        """Counts the Pad before Q that lets a padded Conv read an offset."""
        tensor = self.graph.tensor(layer, 0)
        if self.generation.fuses_activations:
            self.found.append(Kernel(tensor, "reformat", dtype, 0, 2 * self.size(tensor, self.plan.float_type)))
        elif (
            len(self.graph.readers[tensor]) > 1 and self.found
        ):  # a further output of the pointwise kernel, with no launch of its own
            self.found[-1] = self.found[-1]._replace(bytes=self.found[-1].bytes + self.size(tensor, dtype))

    def _pointwise(self, group: FusedGroup) -> None:
        moves = [
            node
            for node in group.nodes
            if node.op_type in FEATURE_MAP_MOVES and self.wanted.get((node.name, 0)) == "int8"
        ]
        changes_layout = self.generation.int8_moves_are_reformats and any(
            self.graph.is_feature_map(node.output[0]) for node in moves
        )
        in_place = [] if moves else [each for each in group.reads if self._is_written_in_place(*each)]
        saved = 2 * self._bytes_read(in_place)
        self._write(group, "reformat" if changes_layout else "pointwise", self._bytes_read(group.reads) - saved)
        if changes_layout:  # and back into the layout that the next Conv reads
            moved = sum(2 * self.size(tensor, "int8") for tensor in group.writes)
            self.found.append(Kernel(group.nodes[0].name, "pointwise", "int8", 0, moved))

    def _write(self, group: FusedGroup, kind: KernelKind, moved: float) -> None:
        """Adds a kernel that writes the group's tensors in every type that is wanted."""
        float_type = self._float_type(group.nodes[-1])
        for tensor in group.writes:
            types = self._types_for_others(tensor, group)
            self.stored[tensor] = next(iter(sorted(types & {"fp16", "fp32"})), float_type)
            written = {self.stored[tensor] if dtype == ANY_FLOAT else dtype for dtype in types}
            moved += sum(self.size(tensor, dtype) for dtype in sorted(written))
        self.found.append(Kernel(group.nodes[0].name, kind, float_type, 0, moved))

    def _is_written_in_place(self, node: NodeProto, port: int) -> bool:
        """Returns whether the tensor's writer can put it straight into a Concat's buffer."""
        tensor = self.graph.tensor(node, port)
        writer = self.graph.writer.get(tensor)
        if node.op_type != "Concat" or not self.graph.is_feature_map(tensor) or writer is None:
            return False
        if not self.generation.fuses_activations:
            return writer.kind == "pointwise"
        return writer.kind in ("layer", "pointwise") and len(self.graph.readers[tensor]) == 1

    def _concat(self, group: FusedGroup) -> None:
        for node, port in group.reads:
            if not self._is_written_in_place(node, port):
                dtype = self._type_read(node, port)
                moved = 2 * self.size(self.graph.tensor(node, port), dtype)
                self.found.append(Kernel(node.name, "pointwise", dtype, 0, moved))
        self._view(group)

    def _view(self, group: FusedGroup) -> None:
        """Adds no kernel, unless a reader wants another type than the group is given."""
        given = self._type_read(*group.reads[0]) if group.reads else self.plan.float_type
        for tensor in group.writes:
            self.stored[tensor] = self.plan.float_type if given in QUANTIZED else given
            self._reformat(tensor, given, self._types_for_others(tensor, group))


def is_fused(attention: Attention, specs: Specs, plan: Plan, result_types: set[str]) -> bool:
    """Whether the plan's attention is one kernel. `result_types` are those in which its result is read."""
    precision = plan.nodes[attention.scores.name].precision
    is_rearranged = attention.is_rearranged(plan)
    if precision != plan.nodes[attention.mixing.name].precision or (attention.transpose and not is_rearranged):
        return False
    queries, scores, result = (
        specs[name].shape or ()
        for name in (attention.scores.input[0], attention.scores.output[0], attention.mixing.output[0])
    )
    if min(len(queries), len(scores), len(result)) < 3:
        return False
    head_size = result[-2 if attention.transpose else -1]
    is_padded = is_rearranged and attention.padding > 0
    if head_size not in HEAD_SIZES.get(precision, ()) or (queries[-1] != head_size and not is_padded):
        return False
    if precision != "int8":
        return True
    length = max(size if isinstance(size, int) else 1 for size in scores[-2:])
    return length <= plan.target.max_attention_length and result_types == {"int8"}
