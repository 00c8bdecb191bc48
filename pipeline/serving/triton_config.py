"""config.pbtxt for Triton's TensorRT, ONNX Runtime and Python backends."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from pipeline.core.engine import Profile, Shape
from pipeline.core.errors import InputError, MachineError
from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.release.deployment import Binding, Deployment
from pipeline.serving.server_model import LABELS
from pipeline.tasks.outputs.selections import find_selections

TYPE_PREFIXES = {"float": "FP", "int": "INT", "uint": "UINT", "bool": "BOOL"}
PYTHON_BATCH = 8  # chosen: `predict` splits any batch to fit the engine, so this only bounds the memory
Dims = dict[str, list[int]]  # by the tensor's name, with -1 where the size varies


def schema() -> Any:
    """Returns the module of Triton's ModelConfig."""
    try:
        from tritonclient.grpc import model_config_pb2
    except (ImportError, RuntimeError) as error:
        raise MachineError(
            "Triton's schema is in tritonclient. Install trt-pipeline with its `triton` extra."
        ) from error
    return model_config_pb2


def tensorrt_config(name: str, deployment: Deployment, model: Model, has_int64: bool) -> Any:
    """Returns the config for an engine of the model. TensorRT 8.6 has no INT64, and binds it as INT32."""
    profiles = _whole_profiles(deployment)
    outputs, follow_the_batch = _output_dims(deployment, model, profiles)
    config = _tensor_config(name, deployment, outputs, follow_the_batch)
    config.platform = "tensorrt_plan"
    if config.max_batch_size and _take_every_batch(profiles):
        config.dynamic_batching.SetInParent()
    if len(profiles) > 1:
        config.instance_group.add(profile=map(str, range(len(profiles))))
    for entry in config.input:
        entry.is_shape_tensor = entry.name in _shape_tensors(deployment)
    for entry in (*config.input, *config.output):
        if entry.data_type == schema().TYPE_INT64 and not has_int64:
            entry.data_type = schema().TYPE_INT32
    return config


def onnxruntime_config(name: str, deployment: Deployment, model: Model) -> Any:
    """Returns the config for the model on ONNX Runtime's CPU kernels, on which it was gated."""
    seen, follow_the_batch = _output_dims(deployment, model, _whole_profiles(deployment))
    # The backend compares these with its session's: an axis that the session leaves open must stay open.
    outputs = OnnxRunner(model, integer_kernels=True).output_dims()
    for output, dims in outputs.items():
        if len(dims) != len(seen[output]):
            raise InputError(f"Triton takes the output {output!r} for a scalar, as it has no shape. Declare its shape.")
    config = _tensor_config(name, deployment, outputs, follow_the_batch)
    config.platform = "onnxruntime_onnx"
    config.instance_group.add(kind="KIND_CPU")
    if config.max_batch_size:
        config.dynamic_batching.SetInParent()
    return config


def python_config(name: str, takes_text: bool, gives_images: bool) -> Any:
    """Returns the config for triton_backend.py."""
    config = schema().ModelConfig(name=name, backend="python", max_batch_size=PYTHON_BATCH)
    config.dynamic_batching.SetInParent()
    config.instance_group.add(kind="KIND_CPU")  # the tensors are bytes on the host, and `load` finds the GPU itself
    if takes_text:
        config.input.add(name="text", data_type="TYPE_STRING", dims=[-1])  # one text, or a pair
    else:
        config.input.add(name="image", data_type="TYPE_STRING", dims=[1])
    config.output.add(name="result", data_type="TYPE_STRING", dims=[1])
    if gives_images:
        config.output.add(name="restored", data_type="TYPE_STRING", dims=[1])
    return config


def _tensor_config(name: str, deployment: Deployment, outputs: Dims, follow_the_batch: bool) -> Any:
    profiles = _whole_profiles(deployment)
    inputs = _input_dims(deployment, profiles)
    ranges = [bounds for profile in profiles for bounds in profile.values()]
    has_batch_axis = all(dims[:1] == [-1] for dims in (*inputs.values(), *outputs.values()))
    is_batched = has_batch_axis and follow_the_batch and min(each.min[0] for each in ranges) == 1
    config = schema().ModelConfig(name=name, max_batch_size=max(each.max[0] for each in ranges) if is_batched else 0)
    for each in deployment.inputs:
        _add_tensor(config.input, each, inputs[each.name], is_batched)
    for each in deployment.outputs:
        entry = _add_tensor(config.output, each, outputs[each.name], is_batched)
        if _has_labels(deployment, entry):
            entry.label_filename = LABELS
    return config


def _add_tensor(entries: Any, binding: Binding, dims: list[int], is_batched: bool) -> Any:
    kind = re.fullmatch(r"([a-z]+)(\d*)", binding.dtype or "")
    if kind is None or kind[1] not in TYPE_PREFIXES:
        raise InputError(f"Triton has no type for {binding.name!r}, which is {binding.dtype}. Cast it in the model.")
    dims = dims[1:] if is_batched else dims
    entry = entries.add(name=binding.name, data_type=f"TYPE_{TYPE_PREFIXES[kind[1]]}{kind[2]}", dims=dims or [1])
    if is_batched and not dims:  # one number for each row. Without a batch, Triton refuses an empty reshape
        entry.reshape.SetInParent()
    return entry


def _has_labels(deployment: Deployment, output: Any) -> bool:
    """Triton names a class by its index in the whole output, which suits a classifier alone."""
    decoding = deployment.decoding
    if decoding and not (decoding["task"] == "classify" and decoding["output"] == output.name):
        return False
    return math.prod(output.dims) == len(deployment.classes)


def _whole_profiles(deployment: Deployment) -> list[Profile]:
    profiles = deployment.whole_profiles()
    if not profiles:
        raise InputError("The release records no shapes for its dynamic inputs. Run `verify` on it again.")
    return profiles


def _shape_tensors(deployment: Deployment) -> set[str]:
    """Returns the inputs whose profile is a range of values: their shape is fixed, and the profile says another."""
    fixed = {each.name: tuple(each.shape) for each in deployment.inputs if each.shape is not None}
    found = set()
    for profile in deployment.profiles:
        for name, bounds in profile.items():
            if name in fixed and -1 not in fixed[name] and {bounds.min, bounds.max} != {fixed[name]}:
                found.add(name)
    return found


def _input_dims(deployment: Deployment, profiles: list[Profile]) -> Dims:
    shape_tensors, found = _shape_tensors(deployment), {}
    for each in deployment.inputs:
        ends = [end for profile in profiles for end in (profile[each.name].min, profile[each.name].max)]
        found[each.name] = list(each.shape or ()) if each.name in shape_tensors else _common(ends)
    return found


def _take_every_batch(profiles: list[Profile]) -> bool:
    """Whether requests that a profile takes can be joined in any number. Triton runs a batch whole, or fails it."""
    largest = max(bounds.max[0] for profile in profiles for bounds in profile.values())
    for profile, rows in product(profiles, range(1, largest + 1)):
        if not any(_holds(other, profile, rows) for other in profiles):
            return False
    return True


def _holds(outer: Profile, inner: Profile, rows: int) -> bool:
    """Whether `outer` takes all the shapes of `inner`, with this many rows."""
    for name, bounds in inner.items():
        least, most = (rows, *bounds.min[1:]), (rows, *bounds.max[1:])
        if np.less(least, outer[name].min).any() or np.greater(most, outer[name].max).any():
            return False
    return True


def _output_dims(deployment: Deployment, model: Model, profiles: list[Profile]) -> tuple[Dims, bool]:
    """Returns each output's shape over the profiles, and whether all have a row for each row of the batch.

    Exporters leave most of these shapes symbolic, so the model runs on blank inputs.
    """
    runner, selections = OnnxRunner(before_plugins(model)), find_selections(model)
    seen: dict[str, list[Shape]] = defaultdict(list)
    follows = True
    for profile, is_largest in product(profiles, (False, True)):
        feed = _blank_feed(deployment, profile, is_largest)
        rows = next(iter(feed.values())).shape[:1]
        for name, array in runner.infer(feed).items():
            seen[name].append(np.shape(array))
            if name in model.output_names and np.shape(array)[:1] != rows:
                follows = False
    found = {}
    for each in deployment.outputs:
        if each.shape is None and each.name not in seen:
            raise InputError(
                f"The shape of output {each.name!r}, behind a plugin, is unknown. Declare it in the model."
            )
        found[each.name] = _common(seen[each.name]) if each.name in seen else list(each.shape or ())
        selection = selections.get(each.name)
        if selection and not selection.ranking:
            found[each.name][selection.axis] = -1
            follows &= selection.axis != 0
    return found, follows


def _blank_feed(deployment: Deployment, profile: Profile, is_largest: bool) -> dict[str, np.ndarray]:
    shape_tensors, feed = _shape_tensors(deployment), {}
    for each in deployment.inputs:
        bounds = profile[each.name]
        shape = bounds.max if is_largest else bounds.min
        if each.name in shape_tensors:
            feed[each.name] = np.array(shape, each.dtype).reshape(each.shape or ())
            continue
        if shape:  # one more row shows the batch axis as well as many would
            shape = (min(shape[0], bounds.min[0] + 1), *shape[1:])
        feed[each.name] = np.ones(shape, each.dtype)
    return feed


def _common(shapes: Sequence[Shape]) -> list[int]:
    return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True)]
