"""generated.py long NODES FOLDER, or large LAYERS FOLDER: writes model.onnx and calib.npy."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

SAMPLES = 16
# The input's shape, the layer's operator, and its weight's shape.
KINDS = {"long": ((1, 16, 8, 8), "Conv", (16, 16, 1, 1)), "large": ((1, 64, 4096), "MatMul", (4096, 4096))}
NODES_IN_BLOCK = 3


def write(kind: str, count: int, folder: Path) -> None:
    """Residual blocks of a layer, a Relu and an Add, with weights small enough for any depth."""
    shape, operator, weight_shape = KINDS[kind]
    blocks = -(-count // NODES_IN_BLOCK) if kind == "long" else count
    random, nodes, weights = np.random.default_rng(0), [], []
    for index in range(blocks):
        weight = random.standard_normal(weight_shape, np.float32) / np.float32(blocks * weight_shape[0] ** 0.5)
        weights.append(numpy_helper.from_array(weight, f"w{index}"))
        nodes += [
            helper.make_node(operator, [f"x{index}", f"w{index}"], [f"a{index}"], f"layer{index}"),
            helper.make_node("Relu", [f"a{index}"], [f"b{index}"], f"relu{index}"),
            helper.make_node("Add", [f"x{index}", f"b{index}"], [f"x{index + 1}"], f"add{index}"),
        ]
    first, last = (helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, shape) for at in (0, blocks))
    graph = helper.make_graph(nodes, kind, [first], [last])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    for tensor in weights:
        model.graph.initializer.add().CopyFrom(tensor)
    folder.mkdir(exist_ok=True)
    (folder / "model.data").unlink(missing_ok=True)  # ONNX would append to it
    onnx.save(model, folder / "model.onnx", save_as_external_data=kind == "large", location="model.data")
    np.save(folder / "calib.npy", random.standard_normal((SAMPLES, *shape[1:]), np.float32))


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
