"""What a server computes for a detector, where that is not what the release's own gate judged."""

from dataclasses import dataclass

import numpy as np

from pipeline.core.engine import Profile, ShapeRange
from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import plugin_dependent
from pipeline.core.output_folder import SERVED_MODEL
from pipeline.core.recipe import Server
from pipeline.core.samples import Arrays
from pipeline.data.preprocess import Preprocessing
from pipeline.qdq.prepare.opset import PER_CHANNEL_OPSET, raise_opset
from pipeline.served.candidates import batch_dimension, with_candidates, with_nms
from pipeline.served.graph import ServedGraph, served_graph, served_profiles
from pipeline.serving.deepstream import ONNX_FILE, as_nvinfer_prepares, with_parser_output
from pipeline.serving.server_model import ServerModel
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.head import FinalHead
from pipeline.tasks.stored_task import task_as_json
from pipeline.tasks.task import Task


@dataclass(frozen=True)
class ServerView:
    """How a server's graph is made from a model of the release, and how images are prepared for that model."""

    server: Server
    preprocessing: Preprocessing
    task: Detect

    @property
    def difference(self) -> str:
        """What the release's own gate has not judged, in words."""
        return "NMS in the served graph" if self.server == "triton" else "DeepStream's output and black padding"

    @property
    def model_file(self) -> str:
        """The graph's name in the export."""
        return SERVED_MODEL if self.server == "triton" else ONNX_FILE

    def graph(self, model: Model) -> ServedGraph:
        """Returns the server's graph for the float model or the quantized one."""
        model, image, task = raise_opset(model, PER_CHANNEL_OPSET), self.preprocessing, self.task
        if self.server == "triton":
            served = served_graph(model, image, task, blank_feed(model, image))
            assert served is not None and isinstance(served.task, Detect)
            model, task = with_nms(served.model, served.task)
            return ServedGraph(model, served.preprocessing, task)
        if task.name == "segment" and not isinstance(task.head, FinalHead):  # nvinfer has no NMS for masks
            model, task = with_nms(*with_candidates(model, task, blank_feed(model, image)))
        else:
            model, task = with_parser_output(model, task, (image.width, image.height))
        return ServedGraph(model, image, task)

    def applied_to(self, own: ServerModel) -> tuple[ServerModel, Detect]:
        """Returns the server's model for a release's own, and the task that reads its outputs."""
        graph = self.graph(own.model)
        assert isinstance(graph.task, Detect)
        if self.server == "triton":
            profiles = served_profiles(own.deployment.profiles, self.preprocessing, graph)
        else:
            profiles = self._one_profile(own)
        server = own.extended(graph.model, profiles)
        server.deployment.preprocessing, server.deployment.decoding = graph.preprocessing, task_as_json(graph.task)
        return server, graph.task

    def _one_profile(self, own: ServerModel) -> list[Profile]:
        """Returns what nvinfer needs: one size of image, in every batch up to the release's largest."""
        (spec,) = own.model.inputs
        if spec.static_shape:
            return []
        least, shape = _least_batch(own.model), self.preprocessing.shape[1:]
        most = max((bounds.max[0] for each in own.deployment.profiles for bounds in each.values()), default=least)
        return [{spec.name: ShapeRange(min=(least, *shape), opt=(most, *shape), max=(most, *shape))}]


def deepstream_view(model: Model, preprocessing: Preprocessing | None, task: Task) -> ServerView:
    """Returns what nvinfer computes, or raises InputError if it cannot serve the model."""
    prepared = as_nvinfer_prepares(preprocessing)
    if plugin_dependent(model):
        raise InputError(f"{model.label} has a plugin, which hides what DeepStream would compute. Export without it.")
    if not isinstance(task, Detect) or task.name not in ("detect", "segment"):
        raise InputError(
            f"The export for DeepStream gives boxes and instance masks, and this model's task is {task.name}. "
            "Serve it with Triton or `load`."
        )
    if not task.head.decodes_in_graph:
        raise InputError(f"The layout {task.head.layout} cannot be given to DeepStream's parser. Export without NMS.")
    return ServerView("deepstream", prepared, task)


def triton_view(model: Model, preprocessing: Preprocessing | None, task: Task) -> ServerView | None:
    """Returns the served graph with NMS, or None for a model that needs no NMS or cannot have it in its graph."""
    if not isinstance(task, Detect) or isinstance(task.head, FinalHead):
        return None
    if preprocessing is None or 0 in (preprocessing.height, preprocessing.width):
        return None
    if task.head.oriented or not task.head.decodes_in_graph or plugin_dependent(model):
        return None
    return ServerView("triton", preprocessing, task)


def view_for(server: Server, model: Model, preprocessing: Preprocessing | None, task: Task) -> ServerView | None:
    """Returns what the server computes, or None where the release's own gate judges just that."""
    return (triton_view if server == "triton" else deepstream_view)(model, preprocessing, task)


def blank_feed(model: Model, preprocessing: Preprocessing) -> Arrays:
    """Returns the model's smallest batch of a generated image."""
    size = preprocessing.height, preprocessing.width, 3
    feed, _ = preprocessing.feed(np.random.default_rng(0).integers(256, size=size, dtype=np.uint8))
    return {name: array.repeat(_least_batch(model), axis=0) for name, array in feed.items()}


def _least_batch(model: Model) -> int:
    rows = batch_dimension(model)
    return rows if isinstance(rows, int) else 1
