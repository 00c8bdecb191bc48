"""Stripping the Q/DQ from a QAT model, or from another tool's output, and keeping its scales."""

from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from pipeline.core.errors import InputError
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import (
    CLAMPING_OPS,
    DQ,
    WEIGHTED_OPS,
    Q,
    is_integer_operator,
    is_qdq,
)
from pipeline.core.graph.qdq_reader import Origin, QdqReader
from pipeline.core.plan import Quantizer
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Arrays
from pipeline.core.target import FP8, Scheme
from pipeline.qdq.grid import step_for
from pipeline.qdq.read.bypass import bypass

# In a model's metadata: its Q/DQ are all that it was trained with, so what has none is to stay in float.
WHOLE_PLACEMENT = "trt-pipeline-trained-placement"


@dataclass
class Trained:
    """The scales that a model came with, under the names of its float form. False if there are none."""

    activations: dict[str, Quantizer] = field(default_factory=dict)
    edges: dict[tuple[str, int], Quantizer] = field(default_factory=dict)  # where one tensor has several scales
    weights: dict[str, Quantizer] = field(default_factory=dict)  # by node; the axis is the one that the node sees
    clamped: dict[str, str] = field(default_factory=dict)  # tensors that only a Relu or Clip reads, and its output

    def __bool__(self) -> bool:
        return bool(self.activations or self.weights)

    def activation(self, node: NodeProto, index: int) -> Quantizer | None:
        """Returns the trained quantizer on a node's input, if there is one."""
        return self.edges.get((node.name, index)) or self.activations.get(node.input[index])

    def thresholds(self) -> dict[str, float]:
        """Returns each activation's threshold under symmetric INT8.

        A tensor that only a Relu or Clip reads takes the threshold of that node's output, since rounding it to the same
        grid changes nothing.
        """
        inherited = {name: self.activations[after] for name, after in self.clamped.items() if after in self.activations}
        thresholds, scheme = {}, Scheme()
        for name, quantizer in (inherited | self.activations).items():
            scale = in_scheme(quantizer, scheme).scale
            if isinstance(scale, float):
                thresholds[name] = scale * scheme.qmax
        return thresholds


def in_scheme(quantizer: Quantizer, scheme: Scheme) -> Quantizer:
    """Returns the quantizer in another scheme: with the same scale if it fits, or else one for the same range."""
    own = quantizer.scheme
    scale, zero = np.asarray(quantizer.scale, np.float64), np.asarray(quantizer.zero_point, np.float64)
    lowest, highest = (own.qmin - zero) * scale, (own.qmax - zero) * scale
    as_many_codes = abs(own.qmax - own.qmin - (scheme.qmax - scheme.qmin)) <= 1
    if not as_many_codes or (scheme.symmetric and not _centred(quantizer)):
        scale = step_for(scheme, lowest, highest)
    zero = np.zeros_like(scale) if scheme.symmetric else np.rint(scheme.qmin - lowest / scale)
    zero_point = np.clip(zero, scheme.qmin, scheme.qmax).astype(int).tolist() if zero.any() else 0
    return quantizer.model_copy(update={"scheme": scheme, "scale": scale.tolist(), "zero_point": zero_point})


def strip_qdq(model: Model) -> tuple[Model, Trained]:
    """Returns the float model, with the dequantized weights that the Q/DQ model used, and its scales.

    Q/DQ that is part of the interface (an INT8 input or output) or lies inside a subgraph stays.
    """
    if integer_node := next(filter(is_integer_operator, model.nodes), None):
        raise InputError(
            f"{model.label} is quantized in operator format: node {integer_node.name!r} is a {integer_node.op_type}. "
            "Give the float model, or quantize it again in Q/DQ format."
        )
    if not any(map(is_qdq, model.nodes)):
        return model, Trained()
    qdq, editor = QdqReader.of(model), Editor(model)
    constant = [node for node in model.nodes_of(DQ) if qdq.is_constant(node.output[0])]
    fold_nodes(editor, [node for node in constant if node.output[0] not in model.output_names])
    renamed = bypass(editor, qdq, activation_q_nodes(qdq))
    stripped = editor.finish()
    trained = _trained_activations(qdq, stripped, renamed)
    trained.weights = _trained_weights(qdq)
    for node in stripped.nodes_of(*CLAMPING_OPS):
        if stripped.only_consumer(node.input[0]):
            trained.clamped[node.input[0]] = node.output[0]
    return stripped, trained


def activation_q_nodes(qdq: QdqReader) -> list[NodeProto]:
    """Returns the Q nodes whose input is not a constant."""
    return [node for node in qdq.nodes if node.op_type == Q and not qdq.is_constant(node.input[0])]


def constant_values(model: Model, tensors: list[str]) -> Arrays:
    """Returns the values of tensors that depend on no input, as ONNX Runtime computes them."""
    known = model.weights
    to_compute = [name for name in tensors if name not in known]
    if to_compute:
        known = known | OnnxRunner(model.extract(to_compute, [])).infer({})
    return {name: known[name] for name in tensors}


def fold_nodes(editor: Editor, nodes: list[NodeProto]) -> None:
    """Replaces nodes that read only constants by their values."""
    editor.weights.update(constant_values(editor.model, [node.output[0] for node in nodes]))
    for node in nodes:
        editor.remove(node.name)


def quantizer_at(origin: Origin, tensor: str) -> Quantizer | None:
    """Returns a DQ's parameters as a quantizer of the tensor.

    Returns None for what a plan cannot hold: other types, block scales, and scales that aren't positive constants.
    """
    found = origin.parameters
    usable = found.scales.size and np.all(np.isfinite(found.scales) & (found.scales > 0))
    axis_unknown = found.per_channel and origin.axis is None
    if not usable or found.blocked or found.zeros.size != found.scales.size or axis_unknown:
        return None
    asymmetric = bool(found.zeros.any())
    scheme = {
        "int8": Scheme(symmetric=not asymmetric),
        "uint8": Scheme(dtype="uint8", qmin=0, qmax=255, symmetric=False),
        "float8_e4m3fn": FP8,
    }.get(found.codes)
    if scheme is None:
        return None
    scales, zeros = found.scales.tolist(), found.zeros.astype(int).tolist()
    return Quantizer(
        kind="weight" if origin.qdq.is_constant(origin.node.input[0]) else "activation",
        tensors=[tensor],
        scheme=scheme,
        axis=origin.axis,
        method="trained",
        scale=scales if found.per_channel else scales[0],
        zero_point=zeros if found.per_channel and asymmetric else zeros[0],
    )


def _trained_activations(qdq: QdqReader, stripped: Model, renamed: dict[str, str]) -> Trained:
    trained = Trained()

    def add(name: str, edge: tuple[str, int] | None) -> None:
        origin, tensor = qdq.origin(name), renamed.get(name, name)
        quantizer = quantizer_at(origin, tensor) if origin else None
        if quantizer is None or quantizer.kind == "weight" or quantizer.axis is not None:
            return
        if trained.activations.setdefault(tensor, quantizer) != quantizer and edge:
            trained.edges[edge] = quantizer

    for node in qdq.nodes:
        for index, name in enumerate(node.input):
            is_layer_operand = node.op_type in WEIGHTED_OPS and index < 2
            if not is_qdq(node) and (is_layer_operand or qdq.is_dequantized(name)):
                add(name, (node.name, index))
    for name in filter(qdq.is_dequantized, stripped.output_names):
        add(name, None)
    return trained


def _trained_weights(qdq: QdqReader) -> dict[str, Quantizer]:
    """Returns each layer's weight quantizer, if per tensor or per output channel. Kernels support no other axis."""
    found = {}
    for node in qdq.nodes:
        if node.op_type not in WEIGHTED_OPS:
            continue
        for index, name in enumerate(node.input[:2]):
            origin = qdq.origin(name)
            if origin is None or not qdq.is_constant(name):
                continue
            quantizer = quantizer_at(origin, name)
            if quantizer and quantizer.axis in (None, qdq.channel_axis(node, index)):
                found[node.name] = quantizer
    return found


def _centred(quantizer: Quantizer) -> bool:
    """Whether the zero point is the middle code, as with UINT8 and a zero point of 128."""
    middle = (quantizer.scheme.qmin + quantizer.scheme.qmax + 1) // 2
    return bool(np.all(np.asarray(quantizer.zero_point) == middle))
