"""An FP16 source becomes FP32 inside, behind its own input and output types."""

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import sort_and_prune
from pipeline.core.graph.nodes import all_graphs, all_nodes, rename_tensors, tensors_of, unused_name


def to_fp32(model: Model) -> Model:
    """Returns the model with FP16 computation and weights in FP32. Casts keep its FP16 inputs and outputs."""
    if not any(spec.dtype == np.float16 for spec in model.specs.values()):
        return model
    proto = model.copy_proto()
    for graph in all_graphs(proto.graph):
        _retype(graph, keep_interface=graph is proto.graph)
    taken = set(model.names)
    inner = {}
    for spec in (*model.inputs, *model.outputs):
        if spec.dtype == np.float16 and spec.name not in inner:
            inner[spec.name] = unused_name(f"{spec.name}_fp32", taken)
            taken.add(inner[spec.name])
    rename_tensors(all_nodes(proto.graph), inner)
    for outer, fp32_name in inner.items():
        name = unused_name(f"{fp32_name}_cast", taken)
        if outer in model.input_names:
            cast = helper.make_node("Cast", [outer], [fp32_name], name, to=TensorProto.FLOAT)
        else:
            cast = helper.make_node("Cast", [fp32_name], [outer], name, to=TensorProto.FLOAT16)
        proto.graph.node.append(cast)
    weights = {inner.get(name, name): _as_fp32(array) for name, array in model.weights.items()}
    return sort_and_prune(proto, weights, model.label)


def _as_fp32(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _retype(graph: GraphProto, keep_interface: bool) -> None:
    for node in graph.node:
        for attr in node.attribute:
            if attr.name in ("to", "dtype") and attr.i == TensorProto.FLOAT16:
                attr.i = TensorProto.FLOAT
    for tensor in tensors_of(graph):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(_as_fp32(numpy_helper.to_array(tensor)), tensor.name))
    if keep_interface:
        return
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
