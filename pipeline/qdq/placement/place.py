"""Placement: from a model and a target to a plan's structure. It needs no data, and decides each edge once."""

from collections.abc import Iterable

from onnx import NodeProto

from pipeline.core.errors import InputError
from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.operators import (
    LAYER_OPS,
    LAYOUT_OPS,
    MANY_INPUT_OPS,
    SAMPLE_NORMS,
    SOFTMAX_OPS,
    WEIGHTED_OPS,
    interpolates,
)
from pipeline.core.graph.patterns import matching, matching_nodes
from pipeline.core.graph.traversal import Ties
from pipeline.core.options import PlacementOptions
from pipeline.core.plan import NodePlan, Plan, Precision, Quantizer, Reason, Rule
from pipeline.core.recipe import Override
from pipeline.core.speed_records import Goal
from pipeline.core.target import FP8, load_target
from pipeline.qdq.fusion import Dataflow
from pipeline.qdq.placement.eligibility import Eligibility
from pipeline.qdq.prepare.rewrites import Prepared

USER: Reason = ("user", "kept in FP32 on request")


def place(
    prepared: Prepared, specs: Specs, options: PlacementOptions, goal: Goal, precision: Precision = "int8"
) -> Plan:
    """Returns a plan with a precision for every node, and quantizers that have no scales yet."""
    target = load_target(options.target)
    if precision == "fp8":
        if target.runtime != "tensorrt":
            raise InputError(f"--precision fp8 is for the tensorrt target, not {target.name}. Drop one of the two.")
        target = target.model_copy(update={"activations": FP8, "weights": FP8})
    plan = _Placer(Eligibility(prepared.model, specs, target, options), prepared, goal).run()
    if precision == "fp16":  # the fusion groups stay, for --fp32 to move whole
        plan.quantizers = {}
        for entry in plan.nodes.values():
            entry.inputs, entry.outputs = {}, {}
            if entry.quantized or entry.rule in ("last", "small"):
                entry.precision, entry.rule, entry.reason = goal.float_type, "float", "this plan quantizes nothing"
    return plan


class _Placer:
    """Builds the plan: layers first, then skip edges, the target's other operators and the user's choices."""

    def __init__(self, rules: Eligibility, prepared: Prepared, goal: Goal) -> None:
        self.prepared = prepared
        self.rules, self.model, self.target, self.options = rules, rules.model, rules.target, rules.options
        self.plan = Plan(model_digest="", target=self.target, goal=goal, rewrites=list(prepared.rewrites), nodes={})
        self.flow = Dataflow(self.model)
        self.unquantizable: dict[str, Reason] = {}
        for node in self.model.nodes:
            reason = rules.why_unquantizable(node)
            if reason:
                self.unquantizable[node.name] = reason
        self.unquantizable.update(prepared.kept_float)
        self.group_end: dict[str, str] = {}  # a group's last tensor -> the group
        self.weights: dict[tuple[str, int], str] = {}  # layers that read one weight alike share its quantizer
        self.edges: dict[tuple[str, str, int], str] = {}  # (node, "inputs" or "outputs", port) -> tensor

    def run(self) -> Plan:
        """Returns the plan."""
        self.plan.nodes = {node.name: self._unquantized(node) for node in self.model.nodes}
        for node in self.model.nodes_of(*WEIGHTED_OPS):
            if node.name not in self.unquantizable:
                self._quantize_layer(node)
        for node in self.model.nodes_of("Add"):
            if self._is_unassigned(node) and self.target.quantize_skips:
                self._quantize_skip(node)
        for node in self.model.nodes_of(*self.target.other_ops):
            if self._is_unassigned(node):
                self._quantize_inputs(node, "other", f"target {self.target.name} quantizes {node.op_type}")
        pinned, forced = self._user_choices()
        forced |= self.prepared.forced_layers
        excluded = {name: why for name, why in self.rules.excluded_layers.items() if name not in forced}
        self.plan.move_to_float(excluded)
        self.plan.move_to_fp32(pinned)
        if self.target.quantize_outputs:
            self._quantize_outputs()
        self._assign_quantizers()
        return self.plan

    def _unquantized(self, node: NodeProto) -> NodePlan:
        float_reason = "no multiply-adds to gain from"
        if node.op_type in SAMPLE_NORMS:
            float_reason = "normalization: stays float"
        elif node.op_type in SOFTMAX_OPS:
            float_reason = "Softmax: stays float"
        rule, reason = self.unquantizable.get(node.name, ("float", float_reason))
        entry = NodePlan(op=node.op_type, precision="fp32", rule=rule, reason=reason, macs=self.rules.macs[node.name])
        outputs = (self.rules.specs[name] for name in node.output if name)
        if not any(spec.is_float or spec.dtype is None for spec in outputs):
            entry.precision = "unchanged"
        elif rule in ("float", "unsupported", "tail"):
            entry.precision = self.plan.float_type
        return entry

    def _is_unassigned(self, node: NodeProto) -> bool:
        """Whether the node is still float, and no rule has claimed it."""
        return self.plan.nodes[node.name].rule == "float"

    def _quantize_layer(self, node: NodeProto) -> None:
        """Quantizes a layer's inputs only, so that its activation function runs inside its kernel.

        x ── Q/DQ ── Conv ── Sigmoid ── Mul
        w ── Q/DQ ───┘ └────────────────┘
        """
        self._quantize_inputs(node, "weighted", "multiply-adds on quantized inputs", ports=range(2))
        if layer := Layer.of(self.model, node):
            per_channel = (self.options.granularity or self.target.granularity) == "channel"
            name = self.weights.setdefault((node.input[layer.weight_port], layer.weight_axis), f"weight:{node.name}")
            self.plan.nodes[node.name].inputs[layer.weight_port] = name
            self.plan.quantizers[name] = Quantizer(
                kind="weight",
                tensors=[node.input[layer.weight_port]],
                scheme=self.target.weights,
                axis=layer.weight_axis if per_channel else None,
            )

    def _quantize_inputs(
        self, node: NodeProto, rule: Rule, reason: str, ports: Iterable[int] = (), group: str = ""
    ) -> None:
        entry = self.plan.nodes[node.name]
        entry.precision, entry.rule, entry.reason = self.plan.quantized_precision, rule, reason
        entry.group = group or node.name
        for port in ports or range(len(self._data_inputs(node))):
            if self.rules.is_activation(node.input[port]):
                self.edges[node.name, "inputs", port] = node.input[port]
        self.group_end[self._fuse_consumers(node, entry.group)] = entry.group

    def _data_inputs(self, node: NodeProto) -> list[str]:
        return node.input[:] if node.op_type in MANY_INPUT_OPS else node.input[:1]

    def _quantized_tensors(self) -> set[str]:
        return {tensor for (name, _, _), tensor in self.edges.items() if self.plan.nodes[name].quantized}

    def _fuse_consumers(self, node: NodeProto, group: str) -> str:
        """Adds to the group the pointwise nodes that depend on this node alone, and returns their last tensor."""
        fused = self.flow.epilogue(node, self.target.fused_ops, self._is_unassigned)
        for member in fused:
            entry = self.plan.nodes[member.name]
            entry.rule, entry.reason, entry.group = "fused", f"fused behind {group}, with no Q/DQ between", group
        return (fused or [node])[-1].output[0]

    def _quantize_skip(self, add: NodeProto) -> None:
        """Quantizes only the skip input of a residual Add, so that Conv, Add and activation fuse into one kernel.

        x ──┬── Q/DQ ── Conv ── Add
            └── Q/DQ ────────────┘
        """
        if add.input[0] == add.input[1] or not all(map(self.rules.is_activation, add.input)):
            return
        shapes = [self.rules.specs[name].static_shape for name in add.input]
        if None not in shapes and shapes[0] != shapes[1]:
            return
        sides = [port for port in (0, 1) if self._ends_conv_group(add.input[port])]
        if not sides or self._is_residual_stream(add):
            return
        main = self.flow.main_port(add, sides)
        group = self.group_end.pop(add.input[main])
        self._quantize_inputs(
            add, "skip", f"residual Add, fused behind {group}: only the skip is quantized", [1 - main], group
        )

    def _ends_conv_group(self, tensor: str) -> bool:
        group = self.group_end.get(tensor)
        if group is None or self.plan.nodes[group].op != "Conv":
            return False
        ends_in_add = self.plan.nodes[self.model.producer[tensor].name].rule == "skip"
        return not ends_in_add and self.model.only_consumer(tensor) is not None

    def _is_residual_stream(self, add: NodeProto) -> bool:
        return any(reader.op_type == "LayerNormalization" for reader in self.model.consumers(add.output[0]))

    def _user_choices(self) -> tuple[dict[str, Reason], set[str]]:
        """Returns the nodes that the recipe pins to FP32, and those that it forces to INT8. Later choices win."""
        wanted: dict[str, str] = {}
        for pattern in self.options.fp32:
            wanted.update(dict.fromkeys(matching_nodes(self.model, pattern, "--fp32"), "fp32"))
        for override in self.options.overrides:
            if override.precision:
                wanted.update(dict.fromkeys(self._overridden_nodes(override), override.precision))
        forced = {name for name, kind in wanted.items() if kind == "int8"}
        for name in sorted(forced):
            if self.plan.nodes[name].op in WEIGHTED_OPS and name in self.unquantizable:
                raise InputError(
                    f"Node {name!r} cannot be quantized ({self.unquantizable[name][1]}). Remove that override."
                )
            if self.plan.nodes[name].rule == "weighted":
                self.plan.nodes[name].rule, self.plan.nodes[name].reason = "forced", "quantized on request"
        return dict.fromkeys(wanted.keys() - forced, USER), forced

    def _overridden_nodes(self, override: Override) -> list[str]:
        """Returns the nodes that an override's `precision` is about. For a tensor, those that would quantize it."""
        if override.node is not None:
            return matching_nodes(self.model, override.node, "overrides.node")
        tensors = set(matching(self.model.specs, override.tensor or "", "overrides.tensor", "tensor"))
        found = []
        for node in self.model.nodes:
            entry = self.plan.nodes[node.name]
            inputs = [name for port, name in enumerate(node.input) if self._is_quantized_input(node, port)]
            if not tensors.isdisjoint(inputs):
                found.append(node.name)
            elif entry.group and self.target.quantize_outputs and not tensors.isdisjoint(node.output):
                found.append(entry.group)
        return found

    def _is_quantized_input(self, node: NodeProto, port: int) -> bool:
        return (node.name, "inputs", port) in self.edges or port in self.plan.nodes[node.name].inputs

    def _quantize_outputs(self) -> None:
        """Quantizes the output of each quantized group, and the data movement between them, as integer kernels need."""
        ends = {tensor for tensor, group in self.group_end.items() if self.plan.nodes[group].quantized}
        quantized = self._quantized_tensors()
        for node in self.model.nodes:
            entry = self.plan.nodes[node.name]
            inputs = self._data_inputs(node)
            if self._keeps_scale(node) and self._is_unassigned(node) and quantized.issuperset(inputs):
                entry.rule, entry.reason = "tied", "moves quantized values as they are"
                for port, name in enumerate(inputs):
                    self.edges[node.name, "inputs", port] = name
                entry.precision = self.plan.quantized_precision
                ends.update(node.output)
            for port, tensor in enumerate(node.output):
                readers = self.model.consumers(tensor)
                ends_model = tensor in self.model.output_names or any(r.name in self.rules.tail.decode for r in readers)
                if tensor in ends and not ends_model and entry.rule != "user":
                    self.edges[node.name, "outputs", port] = tensor
                    entry.precision = self.plan.quantized_precision
                    quantized.add(tensor)

    def _keeps_scale(self, node: NodeProto) -> bool:
        return node.op_type in self.target.tied_ops and node.name not in self.unquantizable and not interpolates(node)

    def _assign_quantizers(self) -> None:
        """Gives every quantized edge a quantizer, shared across Concat, MaxPool and the like.

        a ──┬── Q/DQ ── Conv               TensorRT moves a Q up through Concat and MaxPool. With two scales
            └── Concat ── Q/DQ ── Conv     on `a` it would have to store it twice, or requantize it.
        """
        ties = Ties()
        active = self._quantized_tensors()
        tied = set(active)
        for node in reversed(self.model.nodes):
            if self._keeps_scale(node) and tied.intersection(node.output):
                inputs = list(filter(self.rules.is_activation, self._data_inputs(node)))
                tied.update(inputs)
                ties.join([*inputs, *node.output])
        for tensors in self.prepared.shared_scales:
            ties.join(tensors)
        names: dict[str, str] = {}
        for (owner, side, port), tensor in sorted(self.edges.items(), key=lambda edge: self.model.position[edge[0][0]]):
            scale_group = ties.root(tensor) if tensor in active else f"alone:{tensor}"
            name = names.setdefault(scale_group, f"activation:{tensor}")
            if name not in self.plan.quantizers:
                self.plan.quantizers[name] = Quantizer(kind="activation", tensors=[], scheme=self.target.activations)
            quantizer = self.plan.quantizers[name]
            if tensor not in quantizer.tensors:
                quantizer.tensors.append(tensor)
            getattr(self.plan.nodes[owner], side)[port] = name


def protect_fp32_layers(model: Model, plan: Plan) -> None:
    """Moves the neighbours of FP32 layers to FP32, in a plan whose other non-quantized layers are FP16.

    TensorRT turns Cast > lone Conv > Cast back into FP16, weights and all, and cannot build Cast > LSTM.

    One FP32 node that does arithmetic, after the former and before the latter, prevents both.
    """
    if plan.float_type != "fp16":
        return

    def readers(node: NodeProto) -> list[NodeProto]:
        return model.consumers(node.output[0])

    def feeders(node: NodeProto) -> list[NodeProto]:
        return [model.producer[name] for name in node.input[:1] if name in model.producer]

    for layer in model.nodes:
        if layer.op_type not in LAYER_OPS or plan.nodes[layer.name].precision != "fp32":
            continue
        neighbours = readers if layer.op_type in WEIGHTED_OPS else feeders
        pending = list(neighbours(layer))
        while pending:
            node = pending.pop()
            entry = plan.nodes[node.name]
            if entry.precision == "fp16":
                entry.precision, entry.rule = "fp32", "island"
                entry.reason = f"lets TensorRT run {layer.name} in FP32"
            entry.wide = entry.wide or entry.quantized
            if node.op_type in LAYOUT_OPS:
                pending += neighbours(node)
