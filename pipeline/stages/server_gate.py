"""The gate on what a server will compute: its graph on its preprocessing, against the float model's on the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from pipeline.core.errors import InputError
from pipeline.core.files import write_atomic
from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.options import TaskHints
from pipeline.core.recipe import HeadLayout, Recipe, Server, TaskName
from pipeline.core.runtime.progress import log
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Source
from pipeline.core.target import load_target
from pipeline.data.file_source import with_preprocessing
from pipeline.release.deployment import Deployment
from pipeline.serving.server_model import ServerModel
from pipeline.serving.server_views import ServerView, view_for
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.head import FinalHead
from pipeline.tasks.recognition.decide import task_for
from pipeline.verify.candidate import Candidate
from pipeline.verify.findings import NextStep, checked
from pipeline.verify.report.schema import Report
from pipeline.verify.verification import MeasureOptions, Verification


@dataclass(frozen=True)
class ServerGate:
    """A release's float model and data, and the server's model that is made from it."""

    view: ServerView
    float_model: Model
    server: ServerModel
    task: Detect  # of the server's model
    val: Source

    @contextmanager
    def verification(self, gate: Recipe) -> Iterator[Verification]:
        """Yields the comparison to make."""
        log.info("Verifying with %s", self.view.difference)
        reference = self.view.graph(self.float_model)
        assert reference.preprocessing is not None
        val = with_preprocessing(self.val, reference.preprocessing)
        with self.server.saved(self.view.model_file) as path:
            candidate = Candidate(path).with_plan(val)
            yield Verification(reference.model, candidate, val, None, gate.view(MeasureOptions))

    def gate(self, recipe: Recipe) -> Recipe:
        """Returns the recipe for the server's outputs."""
        layout: HeadLayout = "rows" if isinstance(self.task.head, FinalHead) else "deepstream"
        reading = replace(recipe, task=cast(TaskName, self.task.name), layout=layout, decoder=None)
        # These judge the engine or the model's own outputs, which is the part of the release's own gate.
        return replace(reading, require="simulated", min_speedup=None, baseline=None, metric=None)


def trial_for(server: Server, job: Verification, deployment: Deployment) -> ServerGate | None:
    """Returns the trial for a candidate that has passed its own gate, if the server computes something else."""
    model = job.candidate.model
    if model is None:
        raise InputError(f"--serve needs the ONNX model that {job.candidate.engine_path} was built from. Give that.")
    view = view_for(server, model, deployment.preprocessing, job.task)
    if view is None:
        return None
    own = ServerModel(model, job.candidate.plan if job.candidate.own else None, deployment)
    return ServerGate(view, job.float_model, *view.applied_to(own), job.val)


def check_servable(model: Model, val: Source, recipe: Recipe) -> None:
    """Raises InputError, before the long work, if the server of --serve cannot serve the model."""
    if recipe.serve is None:
        return
    runtime = load_target(recipe.target).runtime
    if recipe.serve == "deepstream" and runtime != "tensorrt":
        raise InputError(f"DeepStream runs TensorRT, and --target {recipe.target} is for {runtime}. Drop one of them.")
    runnable = before_plugins(model)
    task = task_for(runnable, OnnxRunner(runnable, device=recipe.device), val, recipe.view(TaskHints))
    view_for(recipe.serve, model, getattr(val, "preprocessing", None), task)


def add_server_verdict(report: Report, served: Report, view: ServerView) -> None:
    """Makes the server's verdict a check of the release, and its remedy the next step."""
    remedy = "" if served.passed else served.remedy or served.failures[0].remedy
    report.checks.append(checked("server", served.passed, f"With {view.difference}: {served.reason}", remedy))
    if not served.passed:
        step = served.next_step or NextStep(checks=[], text=remedy)
        report.verdict, report.follow_up = "fail", None
        report.next_step = step.model_copy(update={"checks": ["server"]})


def write_server_report(shown: Report, json_path: Path, html_path: Path) -> None:
    """Writes the report on a server's model, which must be public."""
    from pipeline.verify.report.html import html_report  # a device that only serves has no Jinja

    write_atomic(json_path, shown.to_json())
    write_atomic(html_path, html_report(shown, None, None))
