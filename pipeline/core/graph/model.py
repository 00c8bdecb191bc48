"""An ONNX model in memory: a small graph, with its weights beside it as arrays that are never copied."""

import ast
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from pipeline.core.graph.nodes import STANDARD_DOMAINS, all_graphs, outputs_of, reads
from pipeline.core.locations import ELSEWHERE
from pipeline.core.samples import Arrays

# Shape inference and ONNX Runtime need the values of shapes, axes and the like inside the graph.
# The size is a chosen bound, far above that of any such tensor.
INLINE_BYTES = 4096
HUGE_WEIGHT_COUNT = 1 << 28  # 1 GiB in FP32; a chosen bound above which memory matters more than speed
# The folders of an absolute path. Other metadata may hold characters, class names such as /m/01g317 and node names,
# so there a path counts only if it starts in a home folder or ends in the kind of file that training reads.
_PATH_START = r"""(?<![^\s"'(=])(?:[A-Za-z]:)?[/\\]"""
_TRAINING_FILE = r"[\w.-]+\.(?:ya?ml|json|txt|csv|py|pth?|ckpt|safetensors|onnx|h5)\b"
FOLDERS_IN_PROSE = re.compile(_PATH_START + r"""(?=\S)[^"'\n]*[/\\]""")
FOLDERS_IN_DATA = re.compile(
    _PATH_START + rf"(?:\\?(?:home|Users)[/\\]+(?:[\w. @-]+[/\\]+)+|\\?(?:[\w. @-]+[/\\]+)+(?={_TRAINING_FILE}))"
)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's type and shape.

    A dimension is a number, a symbol or None (unknown). `shape` is None where even the rank is unknown.
    """

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def of(cls, value: ValueInfoProto) -> "TensorSpec":
        """Returns the spec that an ONNX value info declares."""
        kind, shape = value.type.tensor_type, None
        if kind.HasField("shape"):
            shape = tuple(map(_dimension, kind.shape.dim[:]))
        return cls(value.name, _numpy_type(kind.elem_type), shape)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "f"

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if every dimension is a number, or else None."""
        known = [dim for dim in self.shape or () if isinstance(dim, int)]
        if self.shape is None or len(known) < len(self.shape):
            return None
        return tuple(known)

    @property
    def rank(self) -> int:
        """The number of axes, or 0 where it is unknown."""
        return len(self.shape or ())

    def size(self, axis: int) -> int:
        """Returns the size of an axis, or 0 where it is open, unknown or absent."""
        if self.shape is None or not -self.rank <= axis < self.rank:
            return 0
        size = self.shape[axis]
        return size if isinstance(size, int) else 0

    def sizes(self, unknown: int) -> list[int]:
        """Returns the shape with a number in the place of each open axis."""
        return [dim if isinstance(dim, int) else unknown for dim in self.shape or ()]

    def value_info(self) -> ValueInfoProto:
        """Returns the spec as an ONNX value info."""
        if self.dtype is None:
            return ValueInfoProto(name=self.name)
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)


Specs = Mapping[str, TensorSpec]


@cache
def _numpy_type(elem_type: int) -> np.dtype | None:
    return np.dtype(helper.tensor_dtype_to_np_dtype(elem_type)) if elem_type else None


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    size = dim.dim_value
    if size > 0 or (size == 0 and dim.HasField("dim_value")):
        return size
    return dim.dim_param or None


class Model:
    """An ONNX graph and its weights. Treated as immutable: every pass returns a new one.

    Nodes are in topological order and uniquely named. `proto` holds no main-graph initializers; `weights` holds them
    all.
    """

    def __init__(self, proto: ModelProto, weights: Arrays, label: str = "the model") -> None:
        self.proto, self.weights, self.label = proto, weights, label

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.proto, self.weights, self.label)

    @cached_property
    def nodes(self) -> list[NodeProto]:
        return list(self.proto.graph.node)

    @cached_property
    def node(self) -> dict[str, NodeProto]:
        """The nodes by name."""
        return {node.name: node for node in self.nodes}

    def nodes_of(self, *ops: str) -> list[NodeProto]:
        """Returns the nodes of these operators."""
        return [node for node in self.nodes if node.op_type in ops]

    @cached_property
    def producer(self) -> dict[str, NodeProto]:
        """The node that writes each tensor."""
        found = {}
        for node in self.nodes:
            for name in filter(None, node.output[:]):
                found[name] = node
        return found

    @cached_property
    def _consumers(self) -> dict[str, list[NodeProto]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(reads(node)):
                found[name].append(node)
        return dict(found)

    def consumers(self, tensor: str) -> list[NodeProto]:
        """Returns the nodes that read the tensor, directly or from a subgraph."""
        return self._consumers.get(tensor, [])

    def only_consumer(self, tensor: str) -> NodeProto | None:
        """Returns the tensor's single consumer; None if it has none or several, or is a graph output."""
        readers = self.consumers(tensor)
        return readers[0] if len(readers) == 1 and tensor not in self.output_names else None

    @cached_property
    def inputs(self) -> list[TensorSpec]:
        return [TensorSpec.of(value) for value in self.proto.graph.input]

    @cached_property
    def outputs(self) -> list[TensorSpec]:
        return [TensorSpec.of(value) for value in self.proto.graph.output]

    @cached_property
    def input_names(self) -> list[str]:
        return [value.name for value in self.proto.graph.input]

    @cached_property
    def output_names(self) -> list[str]:
        return [value.name for value in self.proto.graph.output]

    @property
    def opset(self) -> int:
        for entry in self.proto.opset_import:
            if entry.domain in STANDARD_DOMAINS:
                return entry.version
        return 0

    @cached_property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.proto.metadata_props}

    def metadata_value(self, key: str) -> Any:
        """Returns a metadata entry parsed as a Python literal, its text if it does not parse, or None if absent."""
        text = self.metadata.get(key)
        try:
            return None if text is None else ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return text

    @cached_property
    def names(self) -> frozenset[str]:
        """Every node and tensor name in use, subgraphs included."""
        found = set(self.weights)
        for graph in all_graphs(self.proto.graph):
            for named in (*graph.input, *graph.initializer, *graph.node):
                found.add(named.name)
            found.update(outputs_of(graph.node))
        return frozenset(found)

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())

    @cached_property
    def is_huge(self) -> bool:
        """Whether the weights are too large to hold copies of them in memory."""
        return sum(array.size for array in self.weights.values()) > HUGE_WEIGHT_COUNT

    @cached_property
    def digest(self) -> str:
        """A hash of the graph and the weights, however the file stored them. Its `public_model` has the same."""
        return hash_arrays(self.weights, public_model(self).proto.SerializeToString(deterministic=True))

    def exact_digest(self) -> str:
        """Returns a hash that also covers the exporter's notes, as the digest in older records does."""
        return hash_arrays(self.weights, self.proto.SerializeToString(deterministic=True))

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """Type and shape of every tensor, as far as inference finds them."""
        return self.infer_specs({})

    def infer_specs(self, input_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, TensorSpec]:
        """Returns every tensor's type and shape, inferred with the given input shapes in place of the declared ones."""
        proto = self.skeleton()
        for value in proto.graph.input:
            if value.name in input_shapes:
                spec = TensorSpec(value.name, TensorSpec.of(value).dtype, input_shapes[value.name])
                value.CopyFrom(spec.value_info())
        try:
            graph = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            graph = proto.graph
        specs = declared_specs(graph, self.weights)
        for name in self.producer:
            if name not in specs:
                specs[name] = TensorSpec(name, None, None)
        return specs

    def copy_proto(self) -> ModelProto:
        """Returns a copy of the proto to edit. Like the proto, it lacks the weights."""
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return proto

    def skeleton(self) -> ModelProto:
        """Returns a proto in which small weights are inline and large ones are references to external data."""
        proto = self.copy_proto()
        for name, array in self.weights.items():
            if is_inline(array):
                proto.graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = proto.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="memory")
        return proto

    def to_proto(self) -> ModelProto:
        """Returns a proto with all weights inline, for models under 2 GB."""
        proto = self.copy_proto()
        for name, array in self.weights.items():
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
        return proto

    def upstream(self, tensors: Iterable[str], stop_at: Iterable[str] = ()) -> list[NodeProto]:
        """Returns the nodes needed to compute the tensors, in topological order."""
        seen, pending, needed = set(stop_at), list(tensors), set()
        while pending:
            name = pending.pop()
            if name not in seen and name in self.producer:
                seen.add(name)
                node = self.producer[name]
                if node.name not in needed:
                    needed.add(node.name)
                    pending += reads(node)
        return [self.node[name] for name in sorted(needed, key=self.position.__getitem__)]

    @cached_property
    def position(self) -> dict[str, int]:
        """Each node's index in topological order."""
        return {node.name: index for index, node in enumerate(self.nodes)}

    def extract(self, outputs: Iterable[str], inputs: Iterable[TensorSpec] | None = None) -> "Model":
        """Returns the subgraph that computes the given tensors, from the model's inputs or from inner tensors."""
        wanted = list(dict.fromkeys(outputs))
        given = list(self.proto.graph.input) if inputs is None else [spec.value_info() for spec in inputs]
        nodes = self.upstream(wanted, (value.name for value in given))
        declared = {value.name: value for value in (*self.proto.graph.output, *given)}
        results = [declared.get(name, ValueInfoProto(name=name)) for name in wanted]
        proto = ModelProto(
            ir_version=self.proto.ir_version,
            opset_import=self.proto.opset_import,
            metadata_props=self.proto.metadata_props,
            graph=helper.make_graph(nodes, "part", given, results),
        )
        used = []
        for node in nodes:
            used += reads(node)
        return Model(proto, {name: self.weights[name] for name in used + wanted if name in self.weights}, self.label)


def declared_specs(graph: GraphProto, constants: Mapping[str, np.ndarray]) -> dict[str, TensorSpec]:
    """Returns the specs that a graph declares, and those of its constants."""
    specs = {}
    for value in (*graph.value_info, *graph.output, *graph.input):
        specs[value.name] = TensorSpec.of(value)
    for name, array in constants.items():
        specs[name] = TensorSpec(name, array.dtype, array.shape)
    return specs


def public_model(model: Model) -> Model:
    """Returns the model without the paths that exporters leave: nodes' stack traces, and where it was trained."""
    proto = model.copy_proto()
    for graph in all_graphs(proto.graph):
        _shorten_paths(graph)
        graph.ClearField("metadata_props")
        for described in (*graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            described.ClearField("doc_string")
            described.ClearField("metadata_props")
    _shorten_paths(proto)
    for entry in proto.metadata_props:
        folders = FOLDERS_IN_PROSE if entry.key == "description" else FOLDERS_IN_DATA
        if isinstance(entry.value, str) and folders.search(entry.value):
            entry.value = folders.sub(f"{ELSEWHERE}/", entry.value)
    return Model(proto, model.weights, model.label)


def _shorten_paths(described: ModelProto | GraphProto) -> None:
    if described.doc_string and isinstance(described.doc_string, str):  # protobuf gives bytes for what is not UTF-8
        described.doc_string = FOLDERS_IN_PROSE.sub(f"{ELSEWHERE}/", described.doc_string)


def is_inline(array: np.ndarray) -> bool:
    """Whether an array is stored inside the proto: it is small, or NumPy and ONNX lay its type out differently."""
    return array.nbytes < INLINE_BYTES or array.dtype.kind not in "fiub" or array.dtype.isbuiltin != 1


def raw_bytes(array: np.ndarray) -> memoryview:
    """Returns the array's bytes in C order, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def hash_arrays(arrays: Arrays, prefix: bytes = b"", algorithm: Callable[[bytes], Any] = hashlib.sha256) -> str:
    """Returns a hash of the arrays' names, types, shapes and values, in any order."""
    digest = algorithm(prefix)
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(str(array.tolist()).encode() if array.dtype.hasobject else raw_bytes(array))
    return str(digest.hexdigest())
