"""What kind of model it is, as far as the options and the graph tell before it runs."""

from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import MAP_KEEPING_OPS, NMS
from pipeline.core.graph.traversal import producer_chain
from pipeline.core.options import DataOptions
from pipeline.data.model.yolo import is_yolo

DETECTOR_TASKS = ("detect", "segment", "pose", "obb")


def gives_a_map(model: Model, options: DataOptions) -> bool:
    """Returns whether masks or target images could be this model's labels."""
    if options.task or options.targets:
        return options.task in (None, "semantic", "restore")
    if options.layout or options.decoder:
        return False
    name = model.output_names[0]
    rank = len(output_dims(model, name))
    if rank == 4 or (rank == 3 and not model.specs[name].is_float):
        return True
    for tensor in producer_chain(model, name, MAP_KEEPING_OPS):
        shape = model.specs[tensor].shape or ()
        if len(shape) == 4 and 1 not in shape[2:]:
            return True
    return False


def output_dims(model: Model, name: str) -> tuple[int | str | None, ...]:
    """Returns an output's shape with the batch axis, also where the model has squeezed that away."""
    declared = next(spec.shape for spec in model.outputs if spec.name == name)
    dims = inferred = model.specs[name].shape or declared or ()
    if declared and len(declared) == len(inferred):
        dims = tuple(own if isinstance(own, int) else other for own, other in zip(declared, inferred, strict=True))
    if not dims or not isinstance(dims[0], int) or dims[0] == 1:
        return dims
    ranks = (2, 3, 4) if len(dims) == 1 else (4,)  # behind any other input than an image, rows may be tokens
    for spec in model.inputs:
        if spec.shape and len(spec.shape) in ranks:
            is_one_sample = spec.shape[0] == 1 or not isinstance(spec.shape[0], int)
            return (1, *dims) if is_one_sample else dims
    return dims


def classifier_width(model: Model) -> int | None:
    """Returns the number of classes if the model's first output is one row of scores per sample, else None."""
    dims = output_dims(model, model.output_names[0])
    if not dims or len(dims) < 2 or any(dim != 1 for dim in dims[2:]) or not model.outputs[0].is_float:
        return None
    if any(len(output_dims(model, name)) > 2 for name in model.output_names[1:]):
        return None
    if any(node.op_type == NMS for node in model.nodes):
        return None
    width = dims[1]
    return max(width, 2) if isinstance(width, int) else None  # one score decides between two classes


def is_classifier(model: Model, options: DataOptions) -> bool:
    """Returns whether the model is a classifier, by --task or else by its output's shape."""
    return options.task == "classify" or (is_unstated(options) and classifier_width(model) is not None)


def is_unstated(options: DataOptions) -> bool:
    """Returns whether the user has left it to us to recognize the kind of model."""
    return (options.task, options.layout, options.decoder, options.charset) == (None, None, None, None)


def may_be_a_detector(model: Model, options: DataOptions) -> bool:
    if options.task:
        return options.task in DETECTOR_TASKS
    if is_classifier(model, options):
        return False
    return not gives_a_map(model, options) or len(model.outputs) > 1 or is_yolo(model)  # a head may be several maps
