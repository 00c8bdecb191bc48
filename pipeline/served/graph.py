"""Putting preprocessing before a model, and behind it the first step of its task.

uint8 NHWC ── Cast, channel order, scale, Transpose ── model ── best candidates, ArgMax or pooling
"""

from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from pipeline.core.engine import Profile, Shape, ShapeRange
from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.operators import is_qdq
from pipeline.core.plan import NodePlan, Plan, Precision
from pipeline.core.runtime.shapes import specs_to_the_outputs
from pipeline.core.samples import Arrays
from pipeline.data.preprocess import Preprocessing
from pipeline.qdq.prepare.opset import PER_CHANNEL_OPSET, raise_opset
from pipeline.served.candidates import FP32, PREFIX, batch_dimension, with_candidates
from pipeline.served.late_decoding import COPY_SUFFIX
from pipeline.tasks.ctc import Ctc
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.layouts.columns import ColumnsHead
from pipeline.tasks.detection.layouts.rows import RowsHead
from pipeline.tasks.embed import Embed
from pipeline.tasks.images import input_size
from pipeline.tasks.outputs.squeezed import unsqueezed_in_graph
from pipeline.tasks.restore import Restore
from pipeline.tasks.semantic import Semantic
from pipeline.tasks.task import Task

ADDED_NODES = (f"{PREFIX}/", "parser/")  # how the served graph and DeepStream's export name their nodes
BEST_CLASSES = 4  # chosen: the first gives a step's character, and the others let the served engine be judged


@dataclass(frozen=True)
class ServedGraph:
    """The graph, how an image becomes its input, and how its outputs are read."""

    model: Model
    preprocessing: Preprocessing | None
    task: Task


def served_graph(
    model: Model, preprocessing: Preprocessing | None, task: Task, feed: Arrays, late: bool = True
) -> ServedGraph | None:
    """Returns the served graph of a model, or None where it would be the model itself. `feed` is one of the model's."""
    served, task = with_first_step(model, preprocessing, task, feed, late)
    if preprocessing and np.dtype(preprocessing.dtype).kind == "f":
        served, preprocessing = _with_pixels(served, preprocessing, keeps_order=isinstance(task, Restore))
        if isinstance(task, Restore):
            task = replace(task, input_range=((0.0, 255.0),))
    if served is model:
        return None
    return ServedGraph(Model(served.proto, served.weights, f"the served graph of {model.label}"), preprocessing, task)


def with_first_step(
    model: Model, preprocessing: Preprocessing | None, task: Task, feed: Arrays, late: bool = True
) -> tuple[Model, Task]:
    """Returns the model with only the outputs that its task needs, and the task that reads those."""
    model = raise_opset(model, PER_CHANNEL_OPSET)
    has_one_size = preprocessing is not None and preprocessing.height > 0 and preprocessing.width > 0
    if isinstance(task, Detect):
        is_small = isinstance(task.head, RowsHead | ColumnsHead)
        if has_one_size and task.head.decodes_in_graph and not is_small:
            return with_candidates(model, task, feed, late)
    elif isinstance(task, Semantic):
        if preprocessing and task.scale != "classes":
            model = unsqueezed_in_graph(model, task.squeezed, PREFIX)
            return _with_class_map(model, task, input_size(feed) if has_one_size else None, preprocessing)
    elif isinstance(task, Embed) and task.tokens:
        return _with_pooling(unsqueezed_in_graph(model, task.squeezed, PREFIX), task, feed)
    elif isinstance(task, Ctc):
        return _with_best_classes(unsqueezed_in_graph(model, task.squeezed, PREFIX), replace(task, squeezed=()))
    elif task.scored and set(task.scored) != set(model.output_names):
        return model.extract(task.scored), task
    return model, task


def _with_pixels(model: Model, given: Preprocessing, keeps_order: bool) -> tuple[Model, Preprocessing]:
    """Computes in FP32 and in the host's order of operations, so that the model gets the very same values."""
    nodes, channels = GraphBuilder(model, PREFIX), len(given.mean)
    name = nodes.editor.unique_name("pixels")
    values = nodes.as_float(name)
    order = given.channel_order
    if order == "bgr" and not keeps_order:
        values, order = nodes.add("Gather", values, nodes.integers([2, 1, 0]), axis=3), "rgb"
    if given.divisor != 1:
        values = nodes.add("Div", values, nodes.floats(given.divisor))
    if any(given.mean) or set(given.std) != {1}:
        values = nodes.add("Div", nodes.add("Sub", values, nodes.floats(given.mean)), nodes.floats(given.std))
    if given.layout == "NCHW":
        values = nodes.add("Transpose", values, perm=[0, 3, 1, 2])
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(given.dtype))
    nodes.editor.add("Cast", f"{PREFIX}/Cast", [values], [given.input_name], to=kind)
    declared = next(spec.shape or () for spec in model.inputs if spec.name == given.input_name)
    height, width = declared[2:] if given.layout == "NCHW" else declared[1:3]
    shape = (declared[0], given.height or height, given.width or width, channels)
    nodes.editor.replace_input(given.input_name, TensorSpec(name, np.dtype(np.uint8), shape))
    unscaled = {"divisor": 1.0, "mean": (0.0,) * channels, "std": (1.0,) * channels}
    pixels = replace(given, input_name=name, channel_order=order, layout="NHWC", dtype="uint8", **unscaled)  # type: ignore[arg-type]
    return nodes.editor.finish(), pixels


def _with_class_map(
    model: Model, task: Semantic, size: tuple[int, int] | None, preprocessing: Preprocessing
) -> tuple[Model, Semantic]:
    nodes = GraphBuilder(model, PREFIX)
    scores = nodes.as_float(task.output)
    if task.channels_last:
        scores = nodes.add("Transpose", scores, perm=[0, 3, 1, 2])
    elif len(model.specs[task.output].shape or ()) == 3:
        scores = nodes.unsqueezed(scores, 1)
    if size:
        sides = nodes.integers(size[::-1])
    else:
        axes = [2, 3] if preprocessing.layout == "NCHW" else [1, 2]
        sides = nodes.add("Gather", nodes.add("Shape", preprocessing.input_name), nodes.integers(axes))
    shape = nodes.add("Concat", nodes.size(scores, 0), nodes.integers([task.width]), sides, axis=0)
    scores = nodes.add("Resize", scores, "", "", shape, mode="linear")
    if task.width == 1:
        classes = nodes.add("Greater", scores, nodes.floats(0.5 if task.scale == "probabilities" else 0))
    else:
        classes = nodes.add("ArgMax", scores, axis=1)
    name = nodes.editor.unique_name("class_map")
    width, height = size or (None, None)
    declared = TensorSpec(name, np.dtype(np.int32), (batch_dimension(model), 1, height, width))
    served = nodes.finish({name: nodes.add("Cast", classes, to=TensorProto.INT32)}, [declared])
    return served, Semantic(output=name, scale="classes", ignore_index=task.ignore_index, class_names=task.class_names)


def _with_pooling(model: Model, task: Embed, feed: Arrays) -> tuple[Model, Embed]:
    """Sums the real tokens. The host normalizes, so their number does not matter."""
    nodes = GraphBuilder(model, PREFIX)
    tokens = nodes.as_float(task.output)
    *rows, width = specs_to_the_outputs(model, feed)[task.output].static_shape or ()
    if task.mask and feed[task.mask].shape == tuple(rows):
        is_real = nodes.add("Sign", nodes.as_float(task.mask))
        tokens = nodes.add("Mul", tokens, nodes.unsqueezed(is_real, 2))
    name = nodes.editor.unique_name("embedding")
    declared = TensorSpec(name, FP32, (batch_dimension(model), width))
    served = nodes.finish({name: nodes.add("ReduceSum", tokens, nodes.integers([1]), keepdims=0)}, [declared])
    return served, Embed(output=name, class_names=task.class_names)


def _with_best_classes(model: Model, task: Ctc) -> tuple[Model, Ctc]:
    """Keeps each step's best classes and their probabilities, of the thousands that a Chinese recognizer gives."""
    nodes, count = GraphBuilder(model, PREFIX), min(BEST_CLASSES, len(task.tokens))
    scores = nodes.as_float(task.output)
    if task.axes != "NTC":
        scores = nodes.add("Transpose", scores, perm=[task.axes.index(axis) for axis in "NTC"])
    if task.scale == "logits":
        scores = nodes.add("Softmax", scores, axis=2)
    values, indices = nodes.top(scores, nodes.integers([count]))
    classes, chances = nodes.editor.unique_name("classes"), nodes.editor.unique_name("scores")
    shape = (batch_dimension(model), None, count)
    declared = [TensorSpec(classes, np.dtype(np.int32), shape), TensorSpec(chances, FP32, shape)]
    served = nodes.finish({classes: nodes.add("Cast", indices, to=TensorProto.INT32), chances: values}, declared)
    return served, replace(task, output=chances, scale="probabilities", axes="NTC", best_classes=classes)


def served_plan(plan: Plan, served: Model) -> Plan:
    """Returns the plan for a graph made of its model: a copy has its original's precision, and a new node FP32."""
    nodes = {}
    for node in served.nodes:
        original = node.name if node.name in plan.nodes else node.name.partition(COPY_SUFFIX)[0]
        if original in plan.nodes:
            nodes[node.name] = plan.nodes[original]
        elif node.name.startswith(ADDED_NODES) and not is_qdq(node):
            precision: Precision = "fp32" if served.specs[node.output[0]].is_float else "unchanged"
            nodes[node.name] = NodePlan(op=node.op_type, precision=precision, rule="float", reason="serves the model")
    return plan.model_copy(update={"nodes": nodes})


def served_profiles(profiles: list[Profile], given: Preprocessing | None, served: ServedGraph) -> list[Profile]:
    """Returns the model's profiles for the served graph: those that take the images' size, at that size."""
    pixels = served.preprocessing
    if given is None or pixels is None or pixels == given:
        return profiles
    dynamic = {spec.name for spec in served.model.inputs if spec.static_shape is None}

    def sides(shape: Shape) -> Shape:
        return shape[2:] if given.layout == "NCHW" else shape[1:3]

    def as_pixels(shape: Shape) -> Shape:
        height, width = sides(shape)
        return shape[0], given.height or height, given.width or width, len(given.mean)

    found = []
    for profile in profiles:
        own = dict(profile)
        if bounds := own.pop(given.input_name, None):
            ranges = zip(sides(bounds.min), (given.height, given.width), sides(bounds.max), strict=True)
            if any(side and not low <= side <= high for low, side, high in ranges):
                continue
            own[pixels.input_name] = ShapeRange(**{point: as_pixels(shape) for point, shape in bounds})
        own = {name: bounds for name, bounds in own.items() if name in dynamic}
        if own and own not in found:
            found.append(own)
    return found
