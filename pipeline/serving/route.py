"""One of a release's two graphs, opened on its engine or in simulation."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.build.record import check_plugins
from pipeline.build.runners import open_runner, why_cannot_execute
from pipeline.core.engine import Shape
from pipeline.core.errors import InputError, MachineError
from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.options import EngineOptions
from pipeline.core.runtime.progress import log
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.core.samples import Arrays
from pipeline.execution.runner import EngineRunner
from pipeline.execution.shapes import infer_in_parts
from pipeline.qdq.prepare.opset import HALF_AND_FP8_OPSET
from pipeline.qdq.write.fp16_rounding import with_fp16_rounding
from pipeline.release.acceptance import engine_to_serve
from pipeline.release.deployment import Interface
from pipeline.serving.opening import OpenedRelease, stored_task

MOST_ROWS = 8  # images run at a time where the batch is dynamic; chosen to bound memory


@dataclass
class FoundEngine:
    """The engine that the model or the served graph has on this machine. Each answer reads files, so it is kept."""

    release: OpenedRelease
    interface: Interface
    options: EngineOptions

    @cached_property
    def accepted(self) -> Path | None:
        """The engine that `accept` has passed here."""
        return engine_to_serve(self.release.folder, self.interface.model, None)

    @cached_property
    def path(self) -> Path | None:
        return self.accepted or self.release.engine_of(self.interface)

    @cached_property
    def obstacle(self) -> str | None:
        """Why no engine can run, or None."""
        if self.path is None:
            return "the release holds no engine"
        return why_cannot_execute(self.path, self.options)

    @property
    def runs(self) -> bool:
        return self.obstacle is None


class Route:
    """The model or the served graph, with its runner and its task."""

    def __init__(self, found: FoundEngine) -> None:
        release, interface = found.release, found.interface
        self.interface, self.folder = interface, release.folder
        self.task = stored_task(release, interface)
        self._resources = ExitStack()
        self.engine: EngineRunner | None = None
        self.runner: Any
        if found.path and found.runs:
            check_plugins(found.path, found.options)
            self.runner = self.engine = self._resources.enter_context(open_runner(found.path, found.options))
            self.profiles = self.engine.profiles
        else:
            self.runner = _simulation(release, interface, str(found.obstacle))
            self.profiles = interface.whole_profiles()
        self.label = self.runner.label
        ranges = [bounds for profile in self.profiles for bounds in profile.values() if bounds.max]
        self.rows = max((bounds.max[0] for bounds in ranges), default=1)
        if not any(each.shape and each.shape[0] == self.rows for each in interface.inputs):
            self.rows = min(self.rows, MOST_ROWS)

    def run(self, feed: Arrays) -> Arrays:
        """Runs a feed that fits a profile."""
        if self.runner is None:
            raise InputError(f"The predictor of {self.folder} is closed. Load it again.")
        return self.runner.infer(feed)

    def run_in_parts(self, feed: Arrays) -> Arrays:
        """Runs a feed of any number of rows."""
        return infer_in_parts(self.run, feed, self.profiles, self.folder) if self.profiles else self.run(feed)

    def run_filled(self, shapes: dict[str, Shape], fill: Callable[[Arrays], None]) -> Arrays:
        """Runs the inputs that `fill` writes: for an engine, straight into pinned memory."""
        if self.engine:
            return self.runner.infer_filled(shapes, fill)
        feed = {each.name: np.empty(shapes[each.name], each.dtype) for each in self.interface.inputs}
        fill(feed)
        return self.run(feed)

    def close(self) -> None:
        """Frees the engine or the session."""
        self.runner = self.engine = None
        self._resources.close()


def _simulation(release: OpenedRelease, interface: Interface, reason: str) -> Runner:
    model = release.model_of(interface)
    if model is None:
        raise MachineError(f"{release.folder} has no ONNX model to simulate, and no engine can run: {reason}.")
    if release.deployment.runtime == "onnxruntime":
        return OnnxRunner(model, "ONNX Runtime, with its integer kernels", integer_kernels=True, fresh_noise=True)
    log.warning("Simulating on ONNX Runtime: %s", reason)
    return _Simulation(_as_computed(release, model) if model.opset < HALF_AND_FP8_OPSET else model)


class _Simulation:
    """A model on ONNX Runtime with an engine's rounding. Like any session, it is set up by its first run."""

    label = "simulation on ONNX Runtime"

    def __init__(self, model: Model) -> None:
        self._model = before_plugins(model)

    def infer(self, feed: Arrays) -> Arrays:
        return self._runner.infer(feed)

    @cached_property
    def _runner(self) -> OnnxRunner:
        return OnnxRunner(with_fp16_rounding(self._model), fresh_noise=True)


def _as_computed(release: OpenedRelease, model: Model) -> Model:
    """A graph for TensorRT 8.6 does not hold its types, so the plan gives them. No other needs these imports."""
    from pipeline.qdq.write.render import as_computed
    from pipeline.served.graph import served_plan

    return as_computed(model, served_plan(release.plan, model)) if release.plan else model
