"""A model repository for Triton Inference Server, whose config follows from the release's profiles."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from google.protobuf import text_format

from pipeline.build.engine_file import read_engine
from pipeline.core.engine import Profile, Shape
from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import write_atomic
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import save_model
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.output_folder import DEPLOY, MODEL
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.release.deployment import Binding, Deployment, save_deployment
from pipeline.release.privacy import public_model
from pipeline.serving.labels_file import LABELS, labels_text
from pipeline.serving.opening import OpenedRelease
from pipeline.serving.trtexec import BUILD_SCRIPT, build_script
from pipeline.tasks.selections import find_selections

CONFIG = "config.pbtxt"
TYPE_PREFIXES = {"float": "FP", "int": "INT", "uint": "UINT", "bool": "BOOL"}


def write_triton(release: OpenedRelease, folder: Path) -> str:
    """Writes the repository, and returns what is left to do."""
    deployment, model = release.deployment, release.model
    if deployment.runtime not in ("tensorrt", "onnxruntime") or model is None:
        raise InputError(f"Triton needs the {MODEL} of a release for the target tensorrt or onnxruntime. Make one.")
    name = re.sub(r"[^\w-]+", "_", deployment.name, flags=re.ASCII).strip("_") or "model"
    home, config = folder / name, _config(name, deployment, model)
    (home / "1").mkdir(parents=True)
    _add_labels(config, deployment, home)
    engine = deployment.engine if release.engine else None
    if deployment.runtime == "onnxruntime":
        config.platform = "onnxruntime_onnx"
        save_model(public_model(model), home / "1" / "model.onnx")
        note = "Triton's ONNX Runtime backend serves it."
    else:
        config.platform = "tensorrt_plan"
        if len(deployment.profiles) > 1:
            config.instance_group.add(profile=map(str, range(len(deployment.profiles))))
        save_model(public_model(model), home / MODEL)
        write_atomic(home / BUILD_SCRIPT, build_script(model, release.plan, MODEL, "1/model.plan", deployment.profiles))
        rebuild = f"On the server, `sh {name}/{BUILD_SCRIPT}` builds it from {MODEL}."
        if release.engine and engine and engine.backend == "tensorrt":
            write_atomic(home / "1" / "model.plan", read_engine(release.engine).engine)
            note = f"The engine needs TensorRT {engine.version} and the kind of GPU that built it. {rebuild}"
        else:
            held = "its engine is TensorRT-RTX's" if engine else "the release holds no engine"
            note = f"It cannot be served yet: Triton's plan backend is classic TensorRT, and {held}. {rebuild}"
    write_atomic(home / CONFIG, text_format.MessageToString(config))
    return f"a Triton repository with the model {name}. {note} Clients prepare inputs as {name}/{DEPLOY} says."


def _config(name: str, deployment: Deployment, model: Model) -> Any:
    try:
        from tritonclient.grpc import model_config_pb2 as schema
    except (ImportError, RuntimeError) as error:
        raise MachineError(
            "Triton's schema is in tritonclient. Install trt-pipeline with its `triton` extra."
        ) from error
    profiles = deployment.whole_profiles()
    if not profiles:
        raise InputError("The release records no shapes for its dynamic inputs. Run `verify` on it again.")
    inputs = {
        each.name: _common([end for profile in profiles for end in (profile[each.name].min, profile[each.name].max)])
        for each in deployment.inputs
    }
    outputs, follow_the_batch = _output_shapes(deployment, model, profiles)
    ranges = [bounds for profile in profiles for bounds in profile.values()]
    is_batched = (
        follow_the_batch
        and all(dims[:1] == [-1] for dims in inputs.values())
        and min(each.min[0] for each in ranges) == 1
    )
    config = schema.ModelConfig(name=name, max_batch_size=max(each.max[0] for each in ranges) if is_batched else 0)
    if is_batched:
        config.dynamic_batching.SetInParent()
    for entries, bindings, shapes in (
        (config.input, deployment.inputs, inputs),
        (config.output, deployment.outputs, outputs),
    ):
        for each in bindings:
            dims = shapes[each.name][is_batched:]
            entry = entries.add(name=each.name, data_type=_data_type(each, deployment), dims=dims or [1])
            if not dims:  # Triton's way to write a scalar
                entry.reshape.SetInParent()
    return config


def _output_shapes(deployment: Deployment, model: Model, profiles: list[Profile]) -> tuple[dict[str, list[int]], bool]:
    """Returns each output's shape over the profiles, and whether all have a row for each row of the batch.

    Exporters leave most of these shapes symbolic, so the model runs on blank inputs.
    """
    runner, selections = OnnxRunner(before_plugins(model)), find_selections(model)
    seen: dict[str, list[Shape]] = defaultdict(list)
    follows = True
    for profile, point in product(profiles, ("min", "max")):
        shapes = {name: getattr(bounds, point) for name, bounds in profile.items()}
        if point == "max":  # one more row shows the batch axis as well as many would
            shapes = {
                name: (
                    *(min(low + 1, high) for low, high in zip(profile[name].min[:1], shape, strict=False)),
                    *shape[1:],
                )
                for name, shape in shapes.items()
            }
        feed = {each.name: np.ones(shapes[each.name], each.dtype) for each in deployment.inputs}
        for name, array in runner.infer(feed).items():
            seen[name].append(np.shape(array))
            follows &= name not in model.output_names or np.shape(array)[:1] == next(iter(shapes.values()))[:1]
    found = {}
    for each in deployment.outputs:
        if each.shape is None and each.name not in seen:
            raise InputError(
                f"The shape of output {each.name!r}, behind a plugin, is unknown. Declare it in the model."
            )
        found[each.name] = _common(seen[each.name]) if each.name in seen else list(each.shape or ())
        if (selection := selections.get(each.name)) and not selection.ranking:
            found[each.name][selection.axis] = -1
            follows &= selection.axis != 0
    return found, follows and all(dims[:1] == [-1] for dims in found.values())


def _common(shapes: Sequence[Shape]) -> list[int]:
    return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True)]


def _data_type(binding: Binding, deployment: Deployment) -> str:
    kind = re.fullmatch(r"([a-z]+)(\d*)", binding.dtype or "")
    if kind is None or kind[1] not in TYPE_PREFIXES:
        raise InputError(f"Triton has no type for {binding.name!r}, which is {binding.dtype}. Cast it in the model.")
    narrows = binding.dtype == "int64" and deployment.engine is not None and deployment.engine.version.startswith("8.")
    return "TYPE_INT32" if narrows else f"TYPE_{TYPE_PREFIXES[kind[1]]}{kind[2]}"


def _add_labels(config: Any, deployment: Deployment, home: Path) -> None:
    shipped = deployment.model_copy(deep=True)  # the release may name files outside its folder
    shipped.model = shipped.model and PureWindowsPath(shipped.model).name
    if shipped.engine:
        shipped.engine.file = PureWindowsPath(shipped.engine.file).name
    save_deployment(shipped, home / DEPLOY)
    if not deployment.classes:
        return
    write_atomic(home / LABELS, labels_text(deployment.classes, "", "Triton"))
    decoding = deployment.decoding or {}
    for (
        output
    ) in config.output:  # Triton names a class by its index in the whole output, which suits a classifier alone
        is_classifier = decoding.get("task") == "classify" and decoding["output"] == output.name
        if (is_classifier or not decoding) and math.prod(output.dims) == len(deployment.classes):
            output.label_filename = LABELS
