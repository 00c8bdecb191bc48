"""Optimization profiles: the shapes that a dynamic input may take."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pipeline.core.engine import Profile, Shape, ShapeRange
from pipeline.core.errors import InputError
from pipeline.core.graph.axis_names import meaningless_names
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.options import PreprocessOptions, ProfileOptions
from pipeline.core.plan import Plan
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Source
from pipeline.data.model.yolo import has_yolo_metadata
from pipeline.data.preprocess import preprocessing_for
from pipeline.execution.shapes import in_range, shapes_of

POINTS = ("min", "opt", "max")
# trtexec's spelling. A name may hold colons, and trtexec's users put such names in quotes.
NAMED_SHAPE = re.compile(r"\s*(?P<quote>['\"]?)(?P<name>.+?)(?P=quote):\s*(?P<dims>\d+(?:[xX×]\d+)*)\s*(?:,|$)")
SeenShapes = Mapping[str, Sequence[Sequence[int]]]
USUAL_STRIDE = 32


def profiles_for(model: Model, options: ProfileOptions, seen: SeenShapes) -> list[Profile]:
    """Returns the optimization profiles, or none for a static model.

    `seen` has the min, opt and max shapes of calibration, which apply to inputs that the options leave out.
    """
    given = {point: getattr(options, f"{point}_shapes") for point in POINTS}
    count = max(map(len, given.values()))
    if any(len(texts) not in (0, count) for texts in given.values()):
        counts = ", ".join(f"{len(texts)} --{point}-shapes" for point, texts in given.items())
        raise InputError(f"There are {counts}. Give each of them once for every profile, or not at all.")
    profiles = []
    for index in range(max(count, 1)):
        by_input: dict[str, dict[str, Shape]] = defaultdict(dict)
        for point in POINTS:
            if given[point]:
                for name, shape in _parse(model, point, given[point][index]).items():
                    by_input[name][point] = shape
        profiles.append(_profile(model, options, seen, by_input))
    return profiles if any(profiles) else []


def _profile(model: Model, options: ProfileOptions, seen: SeenShapes, given: dict[str, dict[str, Shape]]) -> Profile:
    """Returns one profile. `given` has the user's shapes, by input and then by point."""
    profile = {}
    for spec in model.inputs:
        if spec.name in given:
            shapes = given[spec.name]
            if shapes.keys() == {"max"}:
                shapes = _defaults_below_max(model, spec, seen, shapes["max"], options.batch) | shapes
            profile[spec.name] = _given_range(spec, shapes)
        elif spec.static_shape is None:
            profile[spec.name] = _default_range(model, spec, seen, options.max_batch, options.batch)
    _propagate_symbols(model, profile, set(given))
    return profile


def unbounded_inputs(model: Model, seen: SeenShapes) -> list[TensorSpec]:
    """Returns the inputs that have a dynamic non-batch axis and no shapes in `seen`."""
    return [spec for spec in model.inputs if spec.name not in seen and _has_dynamic_non_batch_axis(model, spec)]


def _has_dynamic_non_batch_axis(model: Model, spec: TensorSpec) -> bool:
    if spec.shape is None:
        return True
    return any(not isinstance(dim, int) and not _is_batch(model, spec, axis) for axis, dim in enumerate(spec.shape))


def _parse(model: Model, point: str, text: str) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    position, names = 0, [spec.name for spec in model.inputs]
    while position < len(text) or not shapes:
        found = NAMED_SHAPE.match(text, position)
        if found is None:
            raise InputError(
                f"--{point}-shapes is {text!r}. Write it as {names[0]}:1x3x640x640, with commas between inputs."
            )
        if found["name"] not in names:
            raise InputError(f"--{point}-shapes names {found['name']!r}, but the inputs are {names}. Use one of those.")
        shapes[found["name"]] = tuple(map(int, re.findall(r"\d+", found["dims"])))
        position = found.end()
    return shapes


def _given_range(spec: TensorSpec, shapes: dict[str, Shape]) -> ShapeRange:
    """Returns the range for the user's shapes.

    As in trtexec, a missing min or max equals opt; a missing opt is the largest shape given.
    """
    opt = shapes.get("opt") or shapes.get("max") or shapes["min"]
    bounds = ShapeRange(min=shapes.get("min", opt), opt=opt, max=shapes.get("max", opt))
    declared = (None,) * len(opt) if spec.shape is None or _may_be_shape_tensor(spec) else spec.shape
    for point, shape in reversed(shapes.items()):
        if not _has_declared_sizes(shape, declared):
            raise InputError(
                f"--{point}-shapes gives {spec.name!r} the shape {shape}, but the model has {spec.shape}. "
                "Change only its dynamic axes, or export the model with more of them."
            )
    if not in_range(bounds.min, bounds.opt, bounds.max):
        raise InputError(f"The shapes of {spec.name!r} are {bounds}. Give min <= opt <= max on every axis.")
    return bounds


def _has_declared_sizes(shape: Shape, declared: Sequence[int | str | None]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(size == dim for size, dim in zip(shape, declared, strict=True) if isinstance(dim, int))


def _defaults_below_max(
    model: Model, spec: TensorSpec, seen: SeenShapes, largest: Shape, batch: int | None
) -> dict[str, Shape]:
    """Returns the default min and opt shapes where only max is given, so that smaller sizes stay valid."""
    if spec.static_shape is not None or len(spec.shape or ()) != len(largest):
        return {}
    default = _default_range(model, spec, {spec.name: [largest] * 3, **seen}, 1, batch)
    return {point: tuple(map(min, getattr(default, point), largest)) for point in ("min", "opt")}


def _may_be_shape_tensor(spec: TensorSpec) -> bool:
    """Returns whether an input may be a shape tensor, for which a profile gives the range of its values."""
    return (
        spec.dtype is not None
        and spec.dtype.kind == "i"
        and spec.static_shape is not None
        and len(spec.static_shape) < 2
    )


def _default_range(
    model: Model, spec: TensorSpec, seen: SeenShapes, max_batch: int, batch: int | None = None
) -> ShapeRange:
    if spec in unbounded_inputs(model, seen):
        example = "x".join(str(dim) if isinstance(dim, int) else "N" for dim in spec.shape or (None, None))
        raise InputError(
            f"Input {spec.name!r} has the dynamic shape {spec.shape}, and nothing says how large it gets. "
            f"Give --opt-shapes {spec.name}:{example}, with --min-shapes and --max-shapes for a range."
        )
    smallest = [dim if isinstance(dim, int) else 1 for dim in spec.shape or ()]
    min_shape, opt_shape, max_shape = (list(shape) for shape in seen.get(spec.name, [smallest] * 3))
    for axis in range(len(min_shape)):
        if _is_batch(model, spec, axis):
            opt_shape[axis] = batch or opt_shape[axis]
            min_shape[axis], max_shape[axis] = 1, max(max_shape[axis], opt_shape[axis], max_batch)
    shapes = ShapeRange(min=tuple(min_shape), opt=tuple(opt_shape), max=tuple(max_shape))
    return with_rectangular_sizes(model, spec, shapes)


def _is_batch(model: Model, spec: TensorSpec, axis: int) -> bool:
    """Returns whether an axis is a dynamic first axis, or shares its symbol with one, as a recurrent state's does."""
    if spec.shape is None or isinstance(spec.shape[axis], int):
        return False
    if axis == 0:
        return True
    dim = spec.shape[axis]
    is_symbol = dim is not None and dim not in meaningless_names(model)
    return is_symbol and any(other.shape and other.shape[0] == dim for other in model.inputs)


def _propagate_symbols(model: Model, profile: Profile, given: set[str]) -> None:
    """Copies the given sizes to other inputs' axes of the same symbol, which TensorRT requires to be equal."""
    specs = [spec for spec in model.inputs if spec.name in profile and spec.shape]
    chosen: dict[tuple[str, str], int] = {}
    for spec in specs:
        for axis, dim in enumerate(spec.shape or ()):
            if spec.name in given and isinstance(dim, str) and dim not in meaningless_names(model):
                chosen |= {(dim, point): getattr(profile[spec.name], point)[axis] for point in POINTS}
    for spec in specs:
        if spec.name in given:
            continue
        for point in POINTS:
            sizes = zip(spec.shape or (), getattr(profile[spec.name], point), strict=True)
            setattr(profile[spec.name], point, tuple(chosen.get((str(dim), point), size) for dim, size in sizes))


def widened(model: Model, seen: SeenShapes, data: Source) -> dict[str, list[list[int]]]:
    """Returns the shapes of calibration, with min and max moved out to every size that this data has."""
    found = {name: [list(shape) for shape in shapes] for name, shapes in seen.items()}
    if not any(_has_dynamic_non_batch_axis(model, spec) for spec in model.inputs):
        return found
    images = getattr(data, "preprocessing", None)
    has_one_size = images is not None and 0 not in images.shape

    batches = range(1 if has_one_size else data.batch_count)
    for shapes in in_order(lambda index: shapes_of(data.batch(index).feed), batches):
        for name, shape in shapes.items():
            if name in found and len(shape) == len(found[name][0]):
                least, usual, most = found[name]
                found[name] = [list(map(min, least, shape)), usual, list(map(max, most, shape))]
    return found


def seen_shapes(model: Model, plan: Plan | None, images: PreprocessOptions) -> dict[str, list[list[int]]]:
    """Returns the input shapes of calibration or, failing that, the size to which an image would be resized."""
    seen = dict(plan.input_shapes) if plan else {}
    if len(model.inputs) == 1 and unbounded_inputs(model, seen):
        try:
            # Only the size matters here, and with --size any preset gives the same.
            sized = replace(images, preprocess=images.preprocess or "raw") if images.size else images
            image, _ = preprocessing_for(model, sized).apply(np.zeros((32, 32, 3), np.uint8))
        except InputError:  # not an image model, or one of unknown size: the profile's own message then asks for shapes
            return seen
        batch = (model.inputs[0].shape or (1,))[0]
        seen[model.inputs[0].name] = [[batch if isinstance(batch, int) else 1, *image.shape[-3:]]] * 3
    return seen


def with_rectangular_sizes(model: Model, spec: TensorSpec, shapes: ShapeRange) -> ShapeRange:
    """Widens the dynamic height and width of an Ultralytics export. Any other input keeps its range.

    `predict` pads a photo's short side only to the next stride, as in 480x640, and `val` adds up to one stride more.
    """
    if not has_yolo_metadata(model) or model.metadata.get("task") == "classify":  # a classifier gets a square crop
        return shapes
    if len(model.inputs) != 1 or spec.shape is None or len(spec.shape) != 4:
        return shapes
    axes = [axis for axis in (2, 3) if not isinstance(spec.shape[axis], int)]
    stride = _stride(model)
    runner = OnnxRunner(before_plugins(model))
    # A TopK needs enough cells to choose from, and some exports are dynamic only by declaration.
    for side in range(stride, max((shapes.opt[axis] for axis in axes), default=0), stride):
        smallest = tuple(min(size, side) if axis in axes else size for axis, size in enumerate(shapes.min))
        if _runs(runner, spec, smallest):
            largest = tuple(size + stride if axis in axes else size for axis, size in enumerate(shapes.max))
            return ShapeRange(min=smallest, opt=shapes.opt, max=largest)
    return shapes


def _stride(model: Model) -> int:
    stride = model.metadata_value("stride")
    return max(stride, USUAL_STRIDE) if isinstance(stride, int) else USUAL_STRIDE


def _runs(runner: OnnxRunner, spec: TensorSpec, shape: Shape) -> bool:
    try:
        runner.infer({spec.name: np.zeros(shape, spec.dtype)})
    except InputError:
        return False
    return True
