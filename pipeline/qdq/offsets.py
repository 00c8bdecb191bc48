"""Offsets: using both halves of a symmetric range for a tensor that is almost never negative.

    Conv ── Sigmoid ── Mul ── Sub(c) ── Q/DQ ── Conv 1x1      The consumer's bias adds back c x the sum of its weights,
     └──────────────────┘                                     so this is a zero point, which TensorRT lacks.

    ... ── Sub(c) ── Pad(-c) ── Q/DQ ── Conv 3x3              A Conv's own padding would no longer stand for 0.

An offset starts at a model's input, or at the end of a pointwise run, which the Sub joins. Behind a Relu it is sure to
cost a kernel, so the pass puts one there only as an exception.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import numpy as np
from onnx import NodeProto

from pipeline.core.errors import InputError
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.layer import Layer, channel_count
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute, optional_input, outputs_of
from pipeline.core.graph.operators import OFFSET_KEEPING_OPS, extrapolates, interpolates, is_smooth
from pipeline.core.plan import Plan
from pipeline.core.target import Target
from pipeline.qdq.channels import follow, fusion_groups
from pipeline.qdq.grid import Grid

NO_OFFSET = np.zeros((), np.float32)


class OffsetRoutes:
    """Finds where an offset can start, which nodes pass it on, and which ones absorb it."""

    def __init__(self, model: Model, plan: Plan, may_pad: bool = False) -> None:
        """`may_pad` lets any padded Conv absorb an offset, and not only the plan's `padded_readers`."""
        self.model, self.plan, self.may_pad = model, plan, may_pad

    def candidates(self, behind_relu: bool = False) -> dict[str, list[str]]:
        """Returns, for each quantizer, the tensors whose offset only that quantizer's nodes would read."""
        if not is_tensorrt_int8(self.plan.target):
            return {}
        found = defaultdict(list)
        sources = [spec.name for spec in self.model.inputs if spec.is_float]
        sources += self._pointwise_outputs
        if behind_relu:
            sources += outputs_of(self.model.nodes_of("Relu"))
        for source in dict.fromkeys(sources):
            quantizers = {self.plan.nodes[node.name].inputs[port] for node, port in self._absorbing_ports(source)}
            if len(quantizers) == 1:
                found[quantizers.pop()].append(source)
        return dict(found)

    def padded_readers(self, source: str) -> list[str]:
        """Returns the padded Convs that would absorb the source's offset."""
        return [node.name for node, _ in self._absorbing_ports(source) if is_padded(node)]

    def concat_inputs(self, tensor: str) -> list[str]:
        """Returns the tensors that Concats join into this one. Each has a single offset for all its channels."""
        node = self.model.producer.get(tensor)
        if node is None or not self.joins_channels(node):
            return [tensor]
        pieces = []
        for name in node.input:
            pieces += self.concat_inputs(name)
        return pieces

    def source(self, piece: str) -> str:
        """Returns the tensor that `piece` is a copy of, or else `piece` itself."""
        while piece in self.model.producer and self.copies(self.model.producer[piece]):
            piece = self.model.producer[piece].input[0]
        return piece

    def data_grid(self, layer: Layer) -> Grid:
        """Returns the grid of the layer's input, with offsets as zero points: one per im2col row if they differ."""
        quantizer = self.plan.quantizers[self.plan.nodes[layer.name].inputs[1 - layer.weight_port]]
        grid, pieces = Grid.of(quantizer), self.concat_inputs(layer.data)
        steps = np.array([quantizer.offsets.get(self.source(piece), 0) for piece in pieces], np.float32)
        if not steps.any():
            return grid
        widths = [channel_count(self.model, piece) for piece in pieces]
        offset = np.asarray(steps[0]) if len(set(steps)) == 1 else per_im2col_row(layer, np.repeat(steps, widths))
        return replace(grid, scheme=grid.scheme.model_copy(update={"symmetric": False}), zero=-offset)

    def copies(self, node: NodeProto) -> bool:
        """Whether the node only moves or selects values, so that an offset passes through it."""
        has_indices = node.op_type == "MaxPool" and len(node.output) > 1
        is_copy = node.op_type in OFFSET_KEEPING_OPS and node.domain in STANDARD_DOMAINS
        return is_copy and not (interpolates(node) or has_indices or extrapolates(node))

    def joins_channels(self, node: NodeProto) -> bool:
        """Whether the node is a Concat along the channel axis, of inputs with known channel counts."""
        return (
            node.op_type == "Concat"
            and attribute(node, "axis", 0) == 1
            and all(channel_count(self.model, name) for name in node.input)
        )

    def absorbing_port(self, node: NodeProto, joined: bool) -> int | None:
        """Returns the input at which a quantized node can absorb an offset, if any.

        `joined` means a per-channel one.
        """
        entry = self.plan.nodes.get(node.name)
        if entry is None or not entry.quantized:
            return None
        if node.op_type == "Add":
            is_skip = len(entry.inputs) == 1 and entry.group != node.name
            can_restore = is_skip and (node.output[0] in self._pointwise_outputs or self.conv_before(node) is not None)
            return next(iter(entry.inputs)) if can_restore and not joined else None
        layer = Layer.of(self.model, node)
        if layer is None or not layer.is_matrix or layer.bias_port is None or (joined and layer.data_axis != 1):
            return None
        auto_padded = attribute(node, "auto_pad", "NOTSET").startswith("SAME") and layer.kernel_volume > 1
        port = 1 - layer.weight_port
        can_pad = self.may_pad or node.name in self.plan.quantizers[entry.inputs[port]].padded_readers
        if auto_padded or (is_padded(node) and (joined or not can_pad)):
            return None
        return port

    def conv_before(self, skip_add: NodeProto) -> Layer | None:
        """Returns the Conv whose output a residual Add reads directly, if its bias can add a skip's offset back."""
        conv = self.model.node[self.plan.nodes[skip_add.name].group or skip_add.name]
        layer = Layer.of(self.model, conv)
        return layer if layer and layer.bias_port and conv.output[0] in skip_add.input else None

    def _absorbing_ports(self, source: str) -> list[tuple[NodeProto, int]]:
        """Returns each node and port that would absorb the offset; none if any reader could not."""

        def is_joined(tensor: str) -> bool:
            return tensor != source and self.model.producer[tensor].op_type == "Concat"

        def passage(node: NodeProto, tensor: str) -> list[str]:
            copies = self.copies(node) and node.input[0] == tensor and not is_joined(tensor)
            return list(node.output) if copies or self.joins_channels(node) else []

        reach = follow(self.model, [source], passage)
        if reach.leaves_model:
            return []
        ports = []
        for node, tensor in reach.ends:
            port = self.absorbing_port(node, is_joined(tensor))
            if port is not None and node.input[port] == tensor and list(node.input).count(tensor) == 1:
                ports.append((node, port))
            elif not self._is_float_layer(node):
                return []
        return ports

    def _is_float_layer(self, node: NodeProto) -> bool:
        """Such a layer reads the tensor as it was. The tensor is written in two types, with or without an offset."""
        entry = self.plan.nodes.get(node.name)
        return entry is not None and entry.macs > 0 and not entry.quantized

    @cached_property
    def _pointwise_outputs(self) -> dict[str, None]:
        """The last tensor of each fusion group whose activation is a run of pointwise operators already."""
        smooth = filter(is_smooth, fusion_groups(self.model, self.plan).values())
        return dict.fromkeys(self._after_factors(nodes[-1].output[0]) for nodes in smooth)

    def _after_factors(self, tensor: str) -> str:
        """Returns the output of the Mul that a rescaling put behind the tensor, or else the tensor."""
        reader = self.model.only_consumer(tensor)
        return reader.output[0] if reader and reader.name not in self.plan.nodes else tensor


def restoring_outputs(written: Model, plan: Plan) -> set[str]:
    """Returns the outputs of the Convs whose bias adds a skip edge's offset back, which float's outputs lack."""
    found = set()
    for name, entry in plan.nodes.items():
        if entry.op != "Add" or not entry.quantized or entry.group not in written.node:
            continue
        has_offset = any(plan.quantizers[each].offsets for each in entry.inputs.values())
        output = written.node[entry.group].output[0]
        if has_offset and name in written.node and output in written.node[name].input:
            found.add(output)
    return found


def is_padded(node: NodeProto) -> bool:
    """Whether a Conv has explicit padding."""
    return any(attribute(node, "pads", ()))


def is_tensorrt_int8(target: Target) -> bool:
    """Whether the target is TensorRT with INT8, where only a layer's inputs are quantized."""
    is_plain = not (target.quantize_outputs or target.why_tensorrt_cannot_build())
    return target.runtime == "tensorrt" and target.activations.dtype == "int8" and is_plain


def per_im2col_row(layer: Layer, by_channel: np.ndarray) -> np.ndarray:
    """Expands per-channel values to [group, im2col row, 1], to be multiplied by the layer's matrix."""
    channels = layer.groups * layer.depth // layer.kernel_volume
    return np.repeat(np.broadcast_to(by_channel, channels), layer.kernel_volume).reshape(layer.groups, -1, 1)


def subtract_offsets(model: Model, plan: Plan) -> tuple[Model, dict[str, np.ndarray]]:
    """Returns the model with its offsets, and the offset of each quantized layer's input, for its bias to undo."""
    amounts = {}
    float_type = np.float16 if plan.float_type == "fp16" else np.float32
    for name, quantizer in plan.active_quantizers().items():
        for source, steps in quantizer.offsets.items():
            if source not in model.specs or not isinstance(quantizer.scale, float):
                raise InputError(f"Quantizer {name!r} cannot have an offset on {source!r}. Remove it from the plan.")
            amounts[source] = np.asarray(float_type(steps * quantizer.scale), np.float32)
    if not amounts:
        return model, {}
    subtraction = _Subtraction(OffsetRoutes(model, plan), amounts)
    for spec in model.inputs:
        subtraction.start(spec.name)
    for node in model.nodes:
        subtraction.visit(node)
    return subtraction.editor.finish(), subtraction.input_offsets


class _Subtraction:
    """Inserts the Subs, and propagates each offset to the nodes that absorb it."""

    def __init__(self, routes: OffsetRoutes, amounts: dict[str, np.ndarray]) -> None:
        self.routes, self.model, self.amounts, self.editor = routes, routes.model, amounts, Editor(routes.model)
        self.shifted: dict[str, tuple[str, np.ndarray]] = {}  # tensor -> the shifted tensor, and its offset
        self.input_offsets: dict[str, np.ndarray] = {}  # layer -> the offset of its input
        self.feeds_quantized: set[str] = set()  # tensors on the way to a node that is still quantized
        for node in reversed(self.model.nodes):
            port = routes.absorbing_port(node, False)
            if port is not None:
                self.feeds_quantized.add(node.input[port])
            elif self._propagates(node):
                self.feeds_quantized.update(node.input)

    def visit(self, node: NodeProto) -> None:
        """Rewires one node to the shifted tensors, and starts any offset on its outputs. Call it in graph order."""
        if self._propagates(node) and any(name in self.shifted for name in node.input):
            self._propagate(node)
        elif node.op_type == "Shape" and node.input[0] in self.shifted:
            self._read_shifted(node, 0)
        elif (port := self._absorbing_port(node)) is not None:
            amount = self._read_shifted(node, port)
            if node.op_type == "Add" and (layer := self.routes.conv_before(node)):
                bias = self.model.weights.get(optional_input(layer.node, 2), np.zeros(len(layer.weight), np.float32))
                self.editor.set_constant(layer.name, 2, bias + amount)
            elif node.op_type == "Add":
                self._shift_output(node, 0, amount)
            else:
                self.input_offsets[node.name] = amount
                self._move_padding(node, amount)
        for tensor in node.output:
            if not self.start(tensor) and node.op_type == "Add":  # the skip's offset ends here
                self.shifted.pop(tensor, None)

    def start(self, tensor: str) -> bool:
        """Subtracts the tensor's offset, and returns whether it has one that a quantized node reads."""
        if tensor not in self.amounts or tensor not in self.feeds_quantized:
            return False
        shifted, amount = self.shifted.get(tensor, (tensor, NO_OFFSET))
        remaining = self.amounts[tensor] - amount
        if remaining.any():
            shifted = self.editor.add("Sub", f"{tensor}_offset", [shifted, self._constant(tensor, remaining)])
        self.shifted[tensor] = (shifted, self.amounts[tensor])
        return True

    def _move_padding(self, conv: NodeProto, amount: np.ndarray) -> None:
        """Replaces a Conv's padding by a Pad with the value that now stands for 0."""
        if not is_padded(conv):
            return
        before, after = np.reshape(attribute(conv, "pads"), (2, -1)).tolist()
        pads = self.editor.constant(f"{conv.name}_pads", np.array([0, 0, *before, 0, 0, *after], np.int64))
        inputs = [self.editor.input(conv.name, 0), pads, self.editor.constant(f"{conv.name}_fill", -amount)]
        self.editor.set_input(conv.name, 0, self.editor.add("Pad", f"{conv.name}_Pad", inputs))
        self.editor.nodes[conv.name].attrs["pads"] = [0] * (2 * len(before))

    def _propagates(self, node: NodeProto) -> bool:
        moves = self.routes.copies(node) or self.routes.joins_channels(node)
        per_channel = node.op_type != "Concat" and bool(node.input) and self._is_per_channel(node.input[0])
        return moves and not per_channel and not self.feeds_quantized.isdisjoint(node.output)

    def _is_per_channel(self, tensor: str) -> bool:
        return tensor in self.shifted and self.shifted[tensor][1].ndim > 0

    def _absorbing_port(self, node: NodeProto) -> int | None:
        port = self.routes.absorbing_port(node, any(map(self._is_per_channel, node.input)))
        return port if port is not None and node.input[port] in self.shifted else None

    def _propagate(self, node: NodeProto) -> None:
        if node.op_type == "Concat":
            amounts = [self._read_shifted(node, port) for port in range(len(node.input))]
            widths = (channel_count(self.model, name) for name in node.input)
            amount = np.concatenate(list(map(np.broadcast_to, amounts, widths)))
        else:
            amount = self._read_shifted(node, 0)
        for port in range(len(node.output)):
            self._shift_output(node, port, amount)

    def _read_shifted(self, node: NodeProto, port: int) -> np.ndarray:
        """Connects an input to its shifted tensor, if it has one, and returns the offset."""
        name, amount = self.shifted.get(node.input[port], (node.input[port], NO_OFFSET))
        self.editor.set_input(node.name, port, name)
        return amount

    def _shift_output(self, node: NodeProto, port: int, amount: np.ndarray) -> None:
        """Renames a shifted output, and adds an Add that restores it. The Add is pruned if nothing reads it."""
        tensor, shifted = node.output[port], self.editor.unique_name(f"{node.output[port]}_lowered")
        self.editor.set_output(node.name, port, shifted)
        self.editor.add("Add", f"{tensor}_restore", [shifted, self._constant(tensor, amount)], [tensor])
        self.shifted[tensor] = (shifted, amount)

    def _constant(self, tensor: str, amount: np.ndarray) -> str:
        rank = self.model.specs[tensor].rank
        if amount.ndim:
            amount = amount.reshape(1, -1, *[1] * (rank - 2))
        return self.editor.constant(f"{tensor}_by", amount)
