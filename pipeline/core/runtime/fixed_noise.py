"""Giving random operators the same noise whenever they get the same feed, so that two models can be compared.

A `seed` attribute is not enough: ONNX Runtime's generator moves on with each run, in the order in which threads come.
Here each operator reads a table of its own, which its name selects, and applies its own parameters to that.
The feed decides where in the table it starts, so calibration and the gate still see many draws.
"""

import zlib
from itertools import islice
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from pipeline.core.graph.model import Model, hash_arrays
from pipeline.core.graph.nodes import STANDARD_DOMAINS, all_graphs, attribute, optional_input, subgraphs
from pipeline.core.graph.operators import RANDOM_OPS
from pipeline.core.graph.traversal import downstream
from pipeline.core.samples import Arrays

NOISE_START = "fixed_noise_start"  # the input that a model gains
CAST_LIKE_OPSET = 15
TABLE_LENGTH = 65_521  # a prime, so that the noise does not repeat along a tensor's rows


def noise_dependent(model: Model) -> set[str]:
    """Returns the tensors that differ from run to run."""

    def holds_noise(node: NodeProto) -> bool:
        inner = (each for graph in subgraphs(node) for each in graph.node)
        return _is_random(node, model) or any(map(holds_noise, inner))

    return downstream(model.nodes, starts=holds_noise)


def with_fixed_noise(model: Model) -> Model:
    """Returns the model with its random operators replaced, in subgraphs too, or itself if it has none."""
    if not any(_is_random(node, model) for graph in all_graphs(model.proto.graph) for node in graph.node):
        return model
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for graph in reversed(list(all_graphs(proto.graph))):  # inner graphs first, since replacing copies them
        nodes: list[NodeProto] = []
        for node in graph.node:
            nodes += _FixedNoise(node, model).nodes if _is_random(node, model) else [node]
        graph.ClearField("node")
        graph.node.extend(nodes)
    proto.graph.input.append(helper.make_tensor_value_info(NOISE_START, TensorProto.INT64, []))
    return Model(proto, model.weights, model.label)


def noise_start(feed: Arrays) -> np.ndarray:
    """Returns the value of NOISE_START. Only the first input counts, since a part of a model is fed further tensors."""
    first = dict(islice(feed.items(), 1))
    return np.array(int(hash_arrays(first), 16) % TABLE_LENGTH, np.int64)


def with_paired_noise(candidate: Model, reference: Model) -> Model:
    """Returns the candidate with the reference's names on its random operators, where another tool renamed them."""
    own, others = ([node for node in model.nodes if _is_random(node, model)] for model in (candidate, reference))
    is_alike = [node.op_type for node in own] == [node.op_type for node in others]
    if not own or not is_alike or any(node.name in candidate.names for node in others):
        return candidate
    proto = ModelProto()
    proto.CopyFrom(candidate.proto)
    for node, other in zip(own, others, strict=True):
        proto.graph.node[candidate.position[node.name]].name = other.name
    return Model(proto, candidate.weights, candidate.label)


def _is_random(node: NodeProto, model: Model) -> bool:
    if node.domain not in STANDARD_DOMAINS:
        return False
    if node.op_type == "Dropout" and (training := optional_input(node, 2)):
        return bool(model.weights.get(training, True))
    return node.op_type in RANDOM_OPS


class _FixedNoise:
    """The nodes that take one random operator's place."""

    def __init__(self, node: NodeProto, model: Model) -> None:
        self.nodes: list[NodeProto] = []
        self._node, self._model = node, model
        self._random = np.random.default_rng(zlib.crc32(node.name.encode()))
        if node.op_type == "Dropout":
            values = self._dropout()
        elif node.op_type == "Multinomial":
            values = self._multinomial()
        elif node.op_type == "Bernoulli":
            chance = self._add("Cast", node.input[0], to=TensorProto.FLOAT)
            values = self._add("Less", self._drawn(self._random.random(TABLE_LENGTH), self._shape()), chance)
        else:
            values = self._drawn(self._table(), self._shape())
        follows_input = node.input and node.op_type != "Multinomial" and not attribute(node, "dtype")
        if follows_input and model.opset >= CAST_LIKE_OPSET:  # inside a subgraph, the input's type is unknown here
            last = helper.make_node("CastLike", [values, node.input[0]], node.output[:1], node.name)
        else:
            last = helper.make_node("Cast", [values], node.output[:1], node.name, to=self._output_type())
        self.nodes.append(last)

    def _table(self) -> np.ndarray:
        node = self._node
        if node.op_type.startswith("RandomNormal"):
            return self._random.normal(attribute(node, "mean", 0), attribute(node, "scale", 1), TABLE_LENGTH)
        return self._random.uniform(attribute(node, "low", 0), attribute(node, "high", 1), TABLE_LENGTH)

    def _dropout(self) -> str:
        data, ratio, training = self._node.input
        rate = self._add("Cast", ratio, to=TensorProto.FLOAT) if ratio else self._constant(np.float32(0.5))
        rate = self._add("Mul", rate, self._add("Cast", training, to=TensorProto.FLOAT))
        kept = self._add("GreaterOrEqual", self._drawn(self._random.random(TABLE_LENGTH), self._shape()), rate)
        if any(self._node.output[1:]):
            self.nodes.append(helper.make_node("Identity", [kept], self._node.output[1:], f"{kept}_mask"))
        masked = self._add("Mul", *(self._add("Cast", each, to=TensorProto.FLOAT) for each in (data, kept)))
        return self._add("Div", masked, self._add("Sub", self._constant(np.float32(1)), rate))

    def _multinomial(self) -> str:
        """The largest of the logits with Gumbel noise is a draw from their softmax."""
        logits = self._add("Cast", self._node.input[0], to=TensorProto.FLOAT)
        draws = []
        for _ in range(attribute(self._node, "sample_size", 1)):
            noise = self._drawn(self._random.gumbel(size=TABLE_LENGTH), self._shape())
            draws.append(self._add("ArgMax", self._add("Add", logits, noise), axis=1))
        return self._add("Concat", *draws, axis=1)

    def _shape(self) -> str:
        if self._node.input:
            return self._add("Shape", self._node.input[0])
        return self._constant(np.array(attribute(self._node, "shape"), np.int64))

    def _drawn(self, table: np.ndarray, shape: str) -> str:
        """Returns a tensor of this shape that holds the table's values, repeated as needed."""
        one = numpy_helper.from_array(np.ones(1, np.int64))
        flat = self._add("Reshape", self._add("ConstantOfShape", shape, value=one), self._constant(np.array([-1])))
        # Opset 9 has neither Range nor Mod.
        places = self._add("Add", self._add("Reshape", self._add("NonZero", flat), shape), NOISE_START)
        length = self._constant(np.int64(TABLE_LENGTH))
        places = self._add("Sub", places, self._add("Mul", self._add("Div", places, length), length))
        return self._add("Gather", self._constant(table.astype(np.float32)), places)

    def _output_type(self) -> int:
        node = self._node
        if stated := attribute(node, "dtype"):
            return int(stated)
        if node.op_type == "Multinomial":
            return TensorProto.INT32
        spec = self._model.specs.get(node.input[0]) if node.input else None
        return helper.np_dtype_to_tensor_dtype(spec.dtype) if spec and spec.dtype else TensorProto.FLOAT

    def _constant(self, values: Any) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.asarray(values)))

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._node.name}/fixed_noise_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name
