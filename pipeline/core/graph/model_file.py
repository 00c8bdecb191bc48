"""Reading and writing ONNX files. Loading repairs form (names, order, functions) and never arithmetic."""

import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, helper, inliner, numpy_helper

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import atomic_file, hash_file, write_atomic
from pipeline.core.graph.model import Model, is_inline, raw_bytes
from pipeline.core.graph.nodes import (
    STANDARD_DOMAINS,
    all_graphs,
    all_nodes,
    constant_value,
    outputs_of,
    reads,
    tensors_of,
    topological_order,
    unused_name,
)
from pipeline.core.memory import MAPPED_BYTES, mapped_array, release_mapped_pages
from pipeline.core.samples import Arrays

# Half of protobuf's 2 GB limit, by judgement: writing a single file holds three copies of the weights in memory.
EXTERNAL_DATA_BYTES = 1 << 30
PAGE_BYTES = 1 << 16  # aligns external tensors for mmap; 64 KiB is Windows' allocation granularity
MAX_NODES = 1_000_000  # a chosen bound on time and memory
NEWEST_RUNNABLE_IR = 10  # the newest that ONNX Runtime 1.20, the oldest supported release, loads


def load_model(path: Path) -> Model:
    """Reads an ONNX file, with any external data, as a Model."""
    proto = _parse(path)
    try:
        return from_proto(proto, str(path), path.parent)
    except (ValueError, TypeError, KeyError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is damaged: {one_line(error)}. Export or copy it again.") from error


def from_proto(
    proto: ModelProto, label: str = "the model", folder: Path = Path(), weights: Arrays | None = None
) -> Model:
    """Converts a proto to a Model. The proto is modified, so the caller must not use it afterwards.

    `weights` supplies initializers that the proto does not hold.
    """
    weights = dict(weights or {})
    for tensor in proto.graph.initializer:
        weights[tensor.name] = _read_tensor(tensor, folder, label)
    proto.graph.ClearField("initializer")
    if proto.graph.sparse_initializer:
        raise InputError(f"{label} has sparse initializers, which TensorRT does not read. Export dense weights.")
    if proto.functions:
        proto = _inline_functions(proto)
    for tensor in _nested_tensors(proto.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(_read_tensor(tensor, folder, label), tensor.name))
    weights.update(_lift_constants(proto.graph))
    real_inputs = [value for value in proto.graph.input if value.name not in weights]
    proto.graph.ClearField("input")
    proto.graph.input.extend(real_inputs)
    proto.graph.ClearField("value_info")  # often stale, and inference finds it again
    proto.ir_version = min(max(proto.ir_version, 4), NEWEST_RUNNABLE_IR)
    _name_nodes(proto.graph)
    return sort_and_prune(proto, weights, label)


def sort_and_prune(proto: ModelProto, weights: Arrays, label: str) -> Model:
    """Returns a Model with the nodes in topological order, without the nodes and weights that no output needs."""
    for graph in reversed(list(all_graphs(proto.graph))[1:]):
        ordered = topological_order(graph.node)
        graph.ClearField("node")
        graph.node.extend(ordered)
    needed, kept = {value.name for value in proto.graph.output}, []
    for node in reversed(topological_order(proto.graph.node)):
        if not needed.isdisjoint(node.output[:]):
            needed.update(reads(node))
            kept.append(node)
    missing = needed.difference(weights, outputs_of(kept), (value.name for value in proto.graph.input))
    if missing:
        raise InputError(f"{label} uses tensor {min(missing)!r}, which nothing defines. Export the model again.")
    proto.graph.ClearField("node")
    proto.graph.node.extend(reversed(kept))
    compact = ModelProto.FromString(proto.SerializeToString())  # protobuf frees cleared fields only with their message
    return Model(compact, {name: array for name, array in weights.items() if name in needed}, label)


def save_model(model: Model, path: Path) -> list[Path]:
    """Writes the model, and `<name>.data` beside it if the weights are large. Returns the files written."""
    if model.weight_bytes < EXTERNAL_DATA_BYTES:
        write_atomic(path, model.to_proto().SerializeToString(deterministic=True))
        return [path]
    proto, data_path = model.skeleton(), path.with_name(f"{path.name}.data")
    with atomic_file(data_path) as stream:
        for tensor in proto.graph.initializer:
            array = model.weights[tensor.name]
            if not is_inline(array):
                stream.write(bytes(-stream.tell() % PAGE_BYTES))
                tensor.ClearField("external_data")
                for key, value in (("location", data_path.name), ("offset", stream.tell()), ("length", array.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
                stream.write(raw_bytes(array))
                release_mapped_pages()
    write_atomic(path, proto.SerializeToString(deterministic=True))
    return [path, data_path]


def external_data(path: Path) -> dict[str, Path]:
    """Returns the files that hold an ONNX file's external tensors, by the location that it gives."""
    proto = _parse(path)
    tensors = _nested_tensors(proto.graph)
    for function in proto.functions:
        tensors += _nested_tensors(GraphProto(node=function.node))
    locations: set[str] = set()
    for tensor in tensors:
        if tensor.data_location == TensorProto.EXTERNAL:
            locations.update(entry.value for entry in tensor.external_data if entry.key == "location")
    return {location: _external_path(location, path.parent, str(path)) for location in sorted(locations)}


def hash_external_data(path: Path) -> dict[str, str]:
    """Returns the SHA-256 of each external data file of an ONNX file. A missing one is left out."""
    return {location: hash_file(file) for location, file in external_data(path).items() if file.is_file()}


def _parse(path: Path) -> ModelProto:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Give the path of an ONNX file.") from error
    if raw.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if raw.startswith((b"PK\x03\x04", b"\x80\x02")):
        raise InputError(f"{path} looks like a PyTorch checkpoint or an archive. Export it to ONNX first.")
    try:
        proto = ModelProto.FromString(raw)
    except DecodeError:
        proto = ModelProto()
    if not (proto.graph.output and proto.opset_import):
        if path.suffix.lower() != ".onnx":
            raise InputError(f"{path} is not an ONNX model. Give the model's .onnx file in its place.")
        raise InputError(f"{path} is not a whole ONNX model: it may be truncated. Export or download it again.")
    if len(proto.graph.node) > MAX_NODES:
        raise InputError(f"{path} has over {MAX_NODES:,} nodes. Export loops as Loop or LSTM, not unrolled.")
    return proto


def _read_tensor(tensor: TensorProto, folder: Path, label: str) -> np.ndarray:
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _external_path(entries.get("location", ""), folder, label)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
    offset, size = int(entries.get("offset", 0)), math.prod(tensor.dims) * dtype.itemsize
    if not path.is_file() or path.stat().st_size < offset + size:
        raise InputError(
            f"{path}, which holds the weights of {label}, is missing or truncated. Copy it with the model."
        )
    if size < MAPPED_BYTES:
        return np.fromfile(path, dtype, size // dtype.itemsize, offset=offset).reshape(tuple(tensor.dims))
    return mapped_array(path, dtype, offset, tuple(tensor.dims))


def _external_path(location: str, folder: Path, label: str) -> Path:
    path = folder / location
    # A model cache links the model and its data into one store: that store is the model's folder too.
    allowed_folders = (folder.resolve(), Path(label).resolve().parent)
    if Path(location).is_absolute() or not any(path.resolve().is_relative_to(allowed) for allowed in allowed_folders):
        raise InputError(f"{label} keeps weights in {location!r}, outside its folder. Save them beside the model.")
    return path


def _inline_functions(proto: ModelProto) -> ModelProto:
    inlined = inliner.inline_local_functions(proto, convert_version=True)
    domains = {node.domain for node in all_nodes(inlined.graph)} | set(STANDARD_DOMAINS)
    used = [entry for entry in inlined.opset_import if entry.domain in domains]
    inlined.ClearField("opset_import")
    inlined.opset_import.extend(used)
    return inlined


def _nested_tensors(main: GraphProto) -> list[TensorProto]:
    tensors: list[TensorProto] = []
    for graph in all_graphs(main):
        tensors += tensors_of(graph)
    return tensors


def _lift_constants(graph: GraphProto) -> Arrays:
    """Removes the graph's Constant nodes, and returns their values as weights."""
    lifted, kept = {}, []
    outputs = {value.name for value in graph.output}
    for node in graph.node:
        value = constant_value(node)
        if value is None or node.output[0] in outputs:
            kept.append(node)
        else:
            lifted[node.output[0]] = value
    graph.ClearField("node")
    graph.node.extend(kept)
    return lifted


def _name_nodes(main: GraphProto) -> None:
    nodes = all_nodes(main)
    taken, seen = {node.name for node in nodes}, {""}
    for node in nodes:
        if node.name in seen:
            node.name = unused_name(f"{node.name or node.op_type}_{next(filter(None, node.output), '')}", taken)
            taken.add(node.name)
        seen.add(node.name)
