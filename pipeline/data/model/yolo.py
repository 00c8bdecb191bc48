"""Recognizing a YOLO export from its metadata or, where that was stripped, from its structure."""

import math

import numpy as np

from pipeline.core.engine import Shape
from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.operators import SELECTION_OPS, is_plugin
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.runtime.runner import OnnxRunner

# Strides of the detection heads: P3-P5, the P6 and P2 variants, and two-level tiny models.
STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16))
ANCHORS_PER_CELL = 3  # YOLOv5's; later heads have one
PROBE_SIDE = 256  # for a dynamic input; chosen small, and a multiple of every stride


def has_yolo_metadata(model: Model) -> bool:
    """Returns whether the metadata has `stride` and `names`, which both of Ultralytics' exporters write."""
    return "stride" in model.metadata and "names" in model.metadata


def is_yolo(model: Model) -> bool:
    """Returns whether the model is a YOLO export: raw, end-to-end or with NMS."""
    return has_yolo_metadata(model) or values_per_class_row(model) is not None or _selects_from_pyramid(model)


def values_per_class_row(model: Model) -> int | None:
    """Returns the number of class and keypoint values per anchor of a raw YOLO output, or None for other models.

    An anchors-first output with one anchor per cell is not recognized: that is YOLOX, whose preprocessing differs.
    """
    shape = _probe_shape(model)
    operators = {node.op_type for node in model.nodes}
    # With only each anchor's best class, the row's width has no meaning.
    if shape is None or "Sigmoid" not in operators or "ArgMax" in operators:
        return None
    if not any(spec.shape is None or len(spec.shape) in (2, 3) for spec in model.outputs):
        return None
    tables, prototypes = [], []
    for dims in _output_shapes(model, shape):
        if shape[0] == 1 and dims[:1] != (1,):  # the batch axis was squeezed away
            dims = (1, *dims)
        if len(dims) == 4:
            prototypes.append(dims[1])
        elif len(dims) == 3:
            if 4 in dims[1:]:  # the boxes have an output of their own
                return None
            tables.append(dims[1:])
    masks = prototypes[0] if len(prototypes) == 1 else 0
    cells = cell_counts(*shape[2:])
    for rows, columns in tables:
        if columns in cells and rows > 4 + masks:
            return rows - 4 - masks
        if rows / ANCHORS_PER_CELL in cells and columns > 5 + masks:
            return columns - 5 - masks
    return None


def _selects_from_pyramid(model: Model) -> bool:
    """Returns whether this is an end-to-end or NMS export: SiLU layers, and a selection among per-cell boxes."""
    shape = _probe_shape(model)
    if shape is None or not any(n.op_type in SELECTION_OPS or is_plugin(n) for n in model.nodes):
        return False
    if not _has_silu(model):
        return False
    cells = cell_counts(*shape[2:])
    for spec in model.infer_specs({model.inputs[0].name: shape}).values():
        if spec.shape and len(spec.shape) == 3:
            _, rows, columns = spec.shape
            if (rows == 4 and columns in cells) or (isinstance(rows, int) and rows / ANCHORS_PER_CELL in cells):
                return True
    return False


def _has_silu(model: Model) -> bool:
    for node in model.nodes:
        if node.op_type == "Sigmoid":
            for reader in model.consumers(node.output[0]):
                if node.input[0] in reader.input:
                    return True
    return False


def _probe_shape(model: Model) -> Shape | None:
    if len(model.inputs) != 1:
        return None
    dims = model.inputs[0].shape or ()
    if len(dims) != 4:
        return None
    usual = (1, 3, PROBE_SIDE, PROBE_SIDE)
    shape = tuple(dim if isinstance(dim, int) else default for dim, default in zip(dims, usual, strict=True))
    return shape if shape[1] in (1, 3) else None


def cell_count(width: int, height: int, strides: tuple[int, ...]) -> int:
    """Returns the number of cells in a stride pyramid over an input of this size."""
    return sum(math.ceil(height / stride) * math.ceil(width / stride) for stride in strides)


def cell_counts(width: int, height: int) -> set[int]:
    """Returns the number of cells in each usual stride pyramid over an input of this size."""
    return {cell_count(width, height, strides) for strides in STRIDE_SETS}


def _output_shapes(model: Model, shape: Shape) -> list[Shape]:
    """Returns the output shapes: as declared if they are static, otherwise from one run on a blank image."""
    declared = [spec.static_shape for spec in model.outputs]
    if None not in declared:
        return [dims for dims in declared if dims is not None]
    image: TensorSpec = model.inputs[0]
    try:
        outputs = OnnxRunner(before_plugins(model)).infer({image.name: np.zeros(shape, image.dtype)})
    except InputError:
        return []
    return [np.shape(array) for array in outputs.values()]
