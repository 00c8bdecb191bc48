"""The kernels that a plan would launch: each fused group, in the types that the plan gives it, and the reformats."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import starmap
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from pipeline.core.engine import ELEMENT_BYTES
from pipeline.core.graph.layer import multiply_adds
from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.nodes import attribute
from pipeline.core.graph.operators import (
    CONV_OPS,
    FEATURE_MAP_MOVES,
    LAYER_OPS,
    LAYOUT_OPS,
    SCALE_KEEPING_OPS,
    interpolates,
)
from pipeline.core.plan import QUANTIZED, NodePlan, Plan
from pipeline.qdq.attention import Attention
from pipeline.speed.fusion import GENERATIONS, STEM_CHANNELS, FusedGraph, FusedGroup, Generation, Port, Read
from pipeline.speed.roofline import Kernel, KernelKind

ANY_FLOAT = "float"  # a pointwise kernel reads whichever float type it is given
# Of attention that runs as one kernel. NVIDIA documents these limits, and TensorRT-RTX's layer lists show them.
HEAD_SIZES = {"fp16": range(16, 257), "fp8": range(16, 257), "int8": (16, 32, 64)}


class _Inputs(NamedTuple):
    """What the types of a node's inputs depend on, apart from the plan."""

    node: str
    ports: list[Port]
    is_layer: bool
    # TensorRT moves a Q up through some nodes. They run on quantized values if all these readers want them.
    commutes_with: list[Port]


class KernelPlanner:
    """Lowers plans for one model to kernels. `batch_scale` multiplies the sizes that `specs` has."""

    def __init__(
        self, model: Model, specs: Specs, generation: Generation, batch_scale: float = 1, tf32: bool = False
    ) -> None:
        self.graph, self.generation = FusedGraph(model, specs, generation), generation
        self.batch_scale, self.tf32 = batch_scale, tf32
        self.last_to_first = [self._inputs_of(node) for node in reversed(self.graph.nodes)]
        # None of these depends on a plan.
        self.size = cache(self._size)
        self.layer_kernel = cache(self._layer_kernel)
        self.written_in_place = cache(self._written_in_place)

    def kernels(self, plan: Plan) -> list[Kernel]:
        """Returns the plan's kernels."""
        has_fp8 = any(node.precision == "fp8" for node in plan.nodes.values())
        return _Lowering(self._for_fp8 if has_fp8 else self, plan).run()

    @cached_property
    def _for_fp8(self) -> "KernelPlanner":
        """TensorRT 10 hands a graph with FP8 to the compiler that 11 uses for everything."""
        if not self.generation.fuses_activations:
            return self
        return KernelPlanner(self.graph.model, self.graph.specs, GENERATIONS["11"], self.batch_scale, self.tf32)

    def _inputs_of(self, node: NodeProto) -> _Inputs:
        readers = []
        commutes = (node.op_type in SCALE_KEEPING_OPS or node.op_type == "Pad") and not interpolates(node)
        if commutes and self.graph.outputs.isdisjoint(node.output):
            for tensor in node.output:
                readers += [(reader.name, port) for reader, port in self.graph.readers[tensor]]
        ports = [(node.name, port) for port in self.graph.data_ports[node.name]]
        return _Inputs(node.name, ports, node.op_type in LAYER_OPS, readers)

    def _size(self, tensor: str, dtype: str) -> float:
        """Returns the bytes that a tensor takes in this type. An unknown dimension counts as 1."""
        spec = self.graph.specs[tensor]
        shape = spec.sizes(unknown=1)
        if self.graph.is_feature_map(tensor):
            shape[1] = self.generation.stored_channels(shape[1], dtype)
        width = ELEMENT_BYTES[dtype] if spec.is_float or spec.dtype is None else spec.dtype.itemsize
        return math.prod(shape) * width * self.batch_scale

    def _layer_kernel(self, name: str, dtype: str) -> Kernel:
        """Returns a layer's kernel in this type, as yet without the bytes of its activations."""
        layer, specs = self.graph.model.node[name], self.graph.specs
        weight_bytes = 0
        for port, operand in enumerate(layer.input[:2]):
            if port not in self.graph.data_ports[name]:
                weight_bytes += math.prod(specs[operand].static_shape or ()) * ELEMENT_BYTES[dtype]
        arithmetic = "tf32" if dtype == "fp32" and self.tf32 else dtype
        kernel = Kernel(name, "layer", arithmetic, multiply_adds(layer, specs) * self.batch_scale, 0, weight_bytes)
        if layer.op_type == "Conv" and (shape := specs[layer.input[1]].static_shape):
            return as_conv(kernel, shape[1], shape[0], attribute(layer, "group", 1), self.generation)
        return kernel

    def _written_in_place(self, group: FusedGroup) -> list[Read]:
        """Returns the tensors that their writers can put straight into the buffer of a Concat in the group."""
        found = []
        for read in group.reads:
            writer = self.graph.writer.get(read.tensor)
            if read.op != "Concat" or writer is None or not self.graph.is_feature_map(read.tensor):
                continue
            if self.generation.fuses_activations:
                is_in_place = writer.kind in ("layer", "pointwise") and len(self.graph.readers[read.tensor]) == 1
            else:
                is_in_place = writer.kind == "pointwise"
            if is_in_place:
                found.append(read)
        return found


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
    """Finds the type that each port wants, last node first, and then each group's kernels in running order."""

    def __init__(self, planner: KernelPlanner, plan: Plan) -> None:
        self.planner, self.graph, self.generation, self.plan = planner, planner.graph, planner.generation, plan
        self.size, self.float_type = planner.size, plan.float_type
        self.wanted: dict[Port, str] = {}  # the type in which each port reads
        self.stored: dict[str, str] = {}  # the float type in which each tensor is written
        self.found: list[Kernel] = []
        self.fused: set[str] = set()  # the groups that run in another's kernel
        self.attention: dict[str, Attention] = {}  # those that are one kernel, by their second MatMul
        self.shifted: set[str] = set()  # the tensors with an offset's Sub or a factor's Mul behind them
        self.padded: set[str] = set()  # the Convs with a Pad before their Q
        for quantizer in plan.active_quantizers().values():
            if quantizer.offsets or quantizer.padded_readers:
                self.shifted.update(quantizer.offsets)
                self.padded.update(quantizer.padded_readers)
        for rescaling in plan.rescalings:
            if rescaling.technique == "ranges" and any(plan.nodes[name].quantized for name in rescaling.nodes):
                self.shifted.update(rescaling.tensors)

    def run(self) -> list[Kernel]:
        self._find_wanted_types()
        for spec in self.graph.model.inputs:
            self.stored[spec.name] = "fp16" if spec.dtype == np.float16 else "fp32"
            self._reformat(spec.name, self.stored[spec.name], self._types_for_others(spec.name))
        for attention in self.graph.attention:
            self._fuse_attention(attention)
        for group in self.graph.groups:
            if group.name in self.fused:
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

    def _float_type(self, entry: NodePlan) -> str:
        if entry.precision in ("fp16", "fp32"):
            return entry.precision
        return "fp32" if entry.wide else self.float_type

    def _find_wanted_types(self) -> None:
        wanted, entries = self.wanted, self.plan.nodes
        for name, ports, is_layer, commutes_with in self.planner.last_to_first:
            entry, plain = entries[name], ANY_FLOAT
            if is_layer:
                plain = self._float_type(entry)
            elif commutes_with:
                types = {wanted[port] for port in commutes_with}
                if len(types) == 1 and types.issubset(QUANTIZED):
                    plain = types.pop()
            # In a plan that was read from a file, any node may have Q/DQ.
            has_qdq = entry.inputs and (entry.quantized or (entry.rule == "as found" and not is_layer))
            for port in ports:
                if has_qdq and port[1] in entry.inputs:
                    scheme = self.plan.quantizers[entry.inputs[port[1]]].scheme
                    wanted[port] = "fp8" if scheme.dtype == "fp8" else "int8"
                else:
                    wanted[port] = plain

    def _types_for_others(self, tensor: str) -> set[str]:
        """Returns the types in which other groups and the caller want the tensor."""
        types = set()
        for port in self.graph.outside_readers[tensor]:
            types.add(self.wanted[port])
        if tensor in self.graph.outputs:
            types.add("fp32")
        return types

    def _type_read(self, read: Read) -> str:
        if self.wanted[read.port] == ANY_FLOAT:
            return self.stored.get(read.tensor, self.float_type)
        return self.wanted[read.port]

    def _bytes_read(self, reads: Sequence[Read]) -> float:
        if len(reads) == 1:
            return self.size(reads[0].tensor, self._type_read(reads[0]))
        distinct = {(read.tensor, self._type_read(read)) for read in reads}
        return sum(starmap(self.size, sorted(distinct)))

    def _reformat(self, tensor: str, written: str, types: set[str]) -> None:
        """Adds a kernel for each type that is wanted and was not written. It also runs an offset's Sub."""
        for dtype in sorted(types):
            if dtype not in (written, ANY_FLOAT):
                moved = self.size(tensor, written) + self.size(tensor, dtype)
                self.found.append(Kernel(tensor, "reformat", dtype, 0, moved))

    def _layer(self, group: FusedGroup) -> None:
        entry, is_conv = self.plan.nodes[group.name], group.ops[0] in CONV_OPS
        dtype = float_type = self._float_type(entry)
        if entry.quantized:
            dtype = entry.precision
            if is_conv and self._writes_fp32(entry):
                float_type = "fp32"
        kernel = self.planner.layer_kernel(group.name, dtype)
        if group.name in self.padded:
            self._pad(group.nodes[0], dtype)
        if is_conv and dtype == "fp16" and self._fp16_conv(group, kernel):
            return
        moved, attention = self._bytes_read(group.reads), self.attention.get(group.name)
        if attention:
            kernel, moved = self._attention_kernel(attention, dtype)
        for tensor in group.writes:
            types, written = self._types_for_others(tensor), float_type
            # No real layer list shows an offset's Sub inside a Conv's kernel, so it counts as a kernel of its own.
            can_quantize = not is_conv or (self.generation.fuses_activations and tensor not in self.shifted)
            if can_quantize and types == {dtype}:
                written = dtype
            if attention and len(types) == 1 and types.issubset(QUANTIZED):  # it runs the Q behind it, even in FP16
                (written,) = types
            self.stored[tensor] = float_type
            moved += self.size(tensor, written)
            self._reformat(tensor, written, types)
            if is_conv and self.generation.fuses_activations and dtype == "int8" and written == "fp32":
                kernel = with_fp32_output(kernel)
        self.found.append(kernel.moving(moved))

    def _writes_fp32(self, conv: NodePlan) -> bool:
        if not self.generation.per_channel_conv_writes_fp32:
            return False
        weight = self.plan.quantizers.get(conv.inputs.get(1, ""))
        return weight is not None and weight.axis is not None and not weight.factored

    def _fp16_conv(self, group: FusedGroup, kernel: Kernel) -> bool:
        """Adds an FP16 Conv's kernels and returns True, if it runs more or less than its group."""
        activation = self._fused_activation(group)
        if activation:
            self.fused.add(activation.name)
            self.stored[activation.writes[0]] = "fp16"
            self.found.append(kernel.moving(self._bytes_read(group.reads) + self.size(activation.writes[0], "fp16")))
            return True
        # The FP16 kernels for an image's few channels run no activation but Relu.
        if kernel.kind == "stem" and set(group.ops[1:]) - {"Relu"}:
            between = self.size(group.nodes[0].output[0], "fp16")
            self.found.append(kernel.moving(self._bytes_read(group.reads[:1]) + between))
            self._write(group, "pointwise", between + self._bytes_read(group.reads[1:]))
            return True
        return False

    def _fused_activation(self, conv: FusedGroup) -> FusedGroup | None:
        """Returns the pointwise group that an FP16 Conv's kernel runs, in a generation that fuses no Q."""
        if not self.generation.fuses_fp16_activations:
            return None
        run = self.graph.activation_of(conv.nodes[0])
        if not run:
            return None
        group = self.graph.group_of[run[0].name]
        if len(group.nodes) != len(run) or len(group.writes) != 1:
            return None
        return group if self._types_for_others(group.writes[0]) <= {"fp16", ANY_FLOAT} else None

    def _pad(self, layer: NodeProto, dtype: str) -> None:
        """Counts the Pad before Q that lets a padded Conv read an offset."""
        tensor = self.graph.tensor(layer, 0)
        if self.generation.fuses_activations:
            self.found.append(Kernel(tensor, "reformat", dtype, 0, 2 * self.size(tensor, self.float_type)))
        elif len(self.graph.readers[tensor]) > 1 and self.found:
            pointwise = self.found.pop()  # it gets a further output, with no launch of its own
            self.found.append(pointwise.moving(pointwise.bytes + self.size(tensor, dtype)))

    def _fuse_attention(self, attention: Attention) -> None:
        """Leaves all of an attention's work to its second MatMul, if one kernel runs it."""
        if not self._is_one_kernel(attention):
            return
        self.attention[attention.mixing.name] = attention
        for node in (attention.scores, *attention.between):
            self.fused.add(node.name)
        # Real layer lists have up to three more kernels for keys that are scaled last, and at times none.
        if attention.key_scaling and not attention.is_rearranged(self.plan):
            _, scaling = attention.key_scaling
            moved = 2 * self.size(scaling.output[0], self.float_type)
            self.found.append(Kernel(scaling.name, "pointwise", self.float_type, 0, moved))

    def _is_one_kernel(self, attention: Attention) -> bool:
        precision = self.plan.nodes[attention.scores.name].precision
        is_rearranged = attention.is_rearranged(self.plan)
        if precision != self.plan.nodes[attention.mixing.name].precision or (attention.transpose and not is_rearranged):
            return False
        queries = self.graph.specs[attention.scores.input[0]]
        scores, result = self.graph.specs[attention.scores.output[0]], self.graph.specs[attention.mixing.output[0]]
        if min(queries.rank, scores.rank, result.rank) < 3:
            return False
        head_size = result.size(-2 if attention.transpose else -1)
        is_padded = is_rearranged and attention.padding > 0
        if head_size not in HEAD_SIZES.get(precision, ()) or (queries.size(-1) != head_size and not is_padded):
            return False
        if precision != "int8":
            return True
        if max(scores.size(-2), scores.size(-1)) > self.plan.target.max_attention_length:
            return False
        result_types = {self.wanted[reader.name, port] for reader, port in self.graph.readers[result.name]}
        return result_types == {"int8"} and result.name not in self.graph.outputs

    def _attention_kernel(self, attention: Attention, dtype: str) -> tuple[Kernel, float]:
        """Returns the fused kernel and the bytes that it reads. With one head size, both MatMuls cost the same."""
        kernel = self.planner.layer_kernel(attention.mixing.name, dtype)
        queries, values = attention.mixing.output[0], self.graph.tensor(attention.mixing, attention.values_port)
        return kernel._replace(macs=2 * kernel.macs), self.size(queries, dtype) + 2 * self.size(values, dtype)

    def _joins_heads(self, group: FusedGroup) -> bool:
        """Whether the group only lays out a fused attention's result, which is free except from FP16 to INT8."""
        if not self.attention or len(group.reads) != 1 or not set(group.ops).issubset(LAYOUT_OPS):
            return False
        writer = self.graph.writer.get(group.reads[0].tensor)
        if writer is None or writer.name not in self.attention or self.attention[writer.name].transpose:
            return False
        free = ({self.plan.nodes[writer.name].precision}, {"fp8"})
        return all(self._types_for_others(tensor) in free for tensor in group.writes)

    def _pointwise(self, group: FusedGroup) -> None:
        int8_moves = []
        for op, node in zip(group.ops, group.nodes, strict=True):
            if op in FEATURE_MAP_MOVES and self.wanted.get((node.name, 0)) == "int8":
                int8_moves.append(node.output[0])
        moved = self._bytes_read(group.reads)
        if not int8_moves:
            self._write(group, "pointwise", moved - 2 * self._bytes_read(self.planner.written_in_place(group)))
        elif self.generation.int8_moves_are_reformats and any(map(self.graph.is_feature_map, int8_moves)):
            self._write(group, "reformat", moved)
            back = sum(2 * self.size(tensor, "int8") for tensor in group.writes)  # to the layout of the next Conv
            self.found.append(Kernel(group.name, "pointwise", "int8", 0, back))
        else:
            self._write(group, "pointwise", moved)

    def _write(self, group: FusedGroup, kind: KernelKind, moved: float) -> None:
        """Adds a kernel that writes the group's tensors in every type that is wanted."""
        float_type = self._float_type(self.plan.nodes[group.nodes[-1].name])
        for tensor in group.writes:
            types = self._types_for_others(tensor)
            self.stored[tensor] = min(types & {"fp16", "fp32"}, default=float_type)
            if ANY_FLOAT in types:
                types.remove(ANY_FLOAT)
                types.add(self.stored[tensor])
            moved += sum(self.size(tensor, dtype) for dtype in sorted(types))
        self.found.append(Kernel(group.name, kind, float_type, 0, moved))

    def _concat(self, group: FusedGroup) -> None:
        in_place = self.planner.written_in_place(group)
        for read in group.reads:
            if read not in in_place:
                dtype = self._type_read(read)
                self.found.append(Kernel(group.name, "pointwise", dtype, 0, 2 * self.size(read.tensor, dtype)))
        self._view(group)

    def _view(self, group: FusedGroup) -> None:
        """Adds no kernel, unless a reader wants another type than the group is given."""
        given = self._type_read(group.reads[0]) if group.reads else self.float_type
        for tensor in group.writes:
            self.stored[tensor] = self.float_type if given in QUANTIZED else given
            self._reformat(tensor, given, self._types_for_others(tensor))
