"""Exporting a release for Triton and DeepStream."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, hash_values, scratch_folder
from pipeline.core.output_folder import MANIFEST, MODEL, SERVED_MODEL
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Batch, Sample
from pipeline.data.model.classes import renamed_classes
from pipeline.release.export_folder import ExportFolder
from pipeline.release.export_guard import was_exported
from pipeline.release.manifest import check_release
from pipeline.serving.build_script import BUILD_SCRIPT
from pipeline.serving.deepstream import NVINFER_SETTINGS, as_nvinfer_prepares, stage_deepstream, stale_files
from pipeline.serving.opening import OPTIONAL, OpenedRelease, open_release, recognized_task, stored_task
from pipeline.serving.server_model import ServerModel
from pipeline.serving.server_views import blank_feed, deepstream_view, triton_view
from pipeline.serving.triton import TritonVersion, model_name
from pipeline.stages.export_gate import ExportGate, ExportOutcome, changed_gate_options
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.head import FinalHead
from pipeline.tasks.task import Task

SERVER_FORMATS = ("triton", "triton-served", "triton-python", "deepstream")
TRITON_RUNTIMES = ("tensorrt", "onnxruntime")


def export_for_server(folder: Path, format: str, out: Path | None, name: str | None, recipe: Recipe) -> ExportOutcome:
    """Writes a folder for the server. `name` is the model's in Triton."""
    server = format.partition("-")[0]
    out = out or folder.resolve().with_name(f"{folder.resolve().name}-{server}")
    if out.resolve().is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out} overlaps the release, whose files later runs replace. Choose another --out.")
    if name is not None and model_name(name) != name:
        raise InputError(f"--name is {name!r}. Use letters, digits, - and _, as in {model_name(name)}.")
    if problems := check_release(folder, optional=OPTIONAL).problems:
        raise InputError(f"{folder} is not a release that passed its gate, so nothing is exported: {problems[0]}")
    release = open_release(folder, {}, check=False)
    if recipe.classes:
        release.deployment.classes = renamed_classes(release.deployment.classes, recipe.classes)
    if server == "deepstream":
        return _for_deepstream(release, out, recipe)
    return _for_triton(release, format, out, name or model_name(release.deployment.name), recipe)


def _for_triton(release: OpenedRelease, format: str, out: Path, name: str, recipe: Recipe) -> ExportOutcome:
    home = ExportFolder(out / name, partial(was_exported, release.folder))
    conf = recipe.conf if format == "triton-served" and "conf" in recipe.given_options else None
    source = hash_values(format, hash_file(release.folder / MANIFEST), release.deployment.classes, conf)
    gated = ExportOutcome(out, "")
    with scratch_folder(home.path) as staged:
        version = TritonVersion(home, staged, source)
        if format == "triton-python":
            note = version.for_python(release)
        else:
            server, model_file, gate = ServerModel.of(release, "Triton", TRITON_RUNTIMES), MODEL, None
            if format == "triton-served":
                server, gate = _served_for_triton(release, server, recipe)
                model_file = SERVED_MODEL
            if gate and not (gated := gate.judge(staged)).passed:
                return gated
            is_for_tensorrt = release.deployment.runtime == "tensorrt"
            note = version.for_tensorrt(server, model_file) if is_for_tensorrt else version.for_onnxruntime(server)
        warning = version.publish()
    sentences = [f"version {version.number} of the Triton model {name}.", gated.note, note, warning]
    return ExportOutcome(out, " ".join(filter(None, sentences)), version.number, gated.report)


def _served_for_triton(
    release: OpenedRelease, own: ServerModel, recipe: Recipe
) -> tuple[ServerModel, ExportGate | None]:
    """Returns the served graph, with NMS where its task needs that, and then also the gate for it."""
    task = stored_task(release)
    view = triton_view(own.model, own.deployment.preprocessing, _at_conf(task, recipe)) if task else None
    if view:
        server, served_task = view.applied_to(own)
        return server, ExportGate(release, view, server, served_task, recipe)
    if isinstance(task, Detect) and not isinstance(task.head, FinalHead):
        raise InputError(f"The NMS of {release.folder} cannot be put into its graph. Use --format triton-python.")
    if unused := changed_gate_options(release, recipe):
        raise InputError(f"The release's gate has judged its served graph, so `{unused[0]}` has no effect. Drop it.")
    return own.served_by(release), None


def _for_deepstream(release: OpenedRelease, out: Path, recipe: Recipe) -> ExportOutcome:
    own = ServerModel.of(release, "DeepStream", ("tensorrt",))
    task = stored_task(release) or _recognized_task(release, own)
    view = deepstream_view(own.model, own.deployment.preprocessing, _at_conf(task, recipe))
    server, served_task = view.applied_to(own)
    home = ExportFolder(out, partial(was_exported, release.folder))
    with scratch_folder(home.path) as staged:
        stage_deepstream(server, served_task, staged)
        stale = stale_files(home, staged)
        gated = ExportGate(release, view, server, served_task, recipe).judge(staged)
        if not gated.passed:
            return gated
        home.publish(staged, NVINFER_SETTINGS, stale=stale)
    note = f"a DeepStream config, labels, parser and model. {gated.note} On the server, run `sh {BUILD_SCRIPT}`."
    return replace(gated, path=out, note=note)


def _at_conf(task: Task, recipe: Recipe) -> Task:
    return replace(task, conf=recipe.conf) if isinstance(task, Detect) and "conf" in recipe.given_options else task


def _recognized_task(release: OpenedRelease, own: ServerModel) -> Task:
    """Returns the task of a folder that does not record it, as the outputs for a generated image show it."""
    feed = blank_feed(own.model, as_nvinfer_prepares(own.deployment.preprocessing))
    samples = (Sample("", Path()),) * len(next(iter(feed.values())))
    return recognized_task(release, OnnxRunner(own.model).infer(feed), Batch(feed, samples))
