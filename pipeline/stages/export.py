"""The `export` command: an output folder's results in the forms that other tools read."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.core.destination import check_replaceable, replacing_only_ours
from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, hash_values, scratch_folder
from pipeline.core.output_folder import EXPORTED, LAST_GOOD, MANIFEST, MODEL, SERVED_MODEL, STEPS, WORK
from pipeline.core.recipe import Recipe, flag_of
from pipeline.core.recipe_file import FIELDS, given_values
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Batch, Sample
from pipeline.data.forms import PREPROCESSING_OPTIONS, TEXT_OPTIONS
from pipeline.data.model.classes import renamed_classes
from pipeline.release.export_folder import ExportFolder
from pipeline.release.export_guard import check_exportable, note_exports, was_exported
from pipeline.release.exporters import EXPORT_FORMATS, ExportOptions, ExportOutcome
from pipeline.release.manifest import check_release, load_manifest
from pipeline.release.workspace import Workspace
from pipeline.serving.build_script import BUILD_SCRIPT
from pipeline.serving.deepstream import NVINFER_SETTINGS, as_nvinfer_prepares, stage_deepstream, stale_files
from pipeline.serving.opening import OPTIONAL, OpenedRelease, open_release, recognized_task, stored_task
from pipeline.serving.server_model import ServerModel
from pipeline.serving.server_views import blank_feed, deepstream_view, triton_view
from pipeline.serving.triton import TritonVersion, model_name
from pipeline.stages.export_gate import GATE_OPTIONS, VALIDATION_OPTIONS, ExportGate, changed_gate_options
from pipeline.stages.given import check_data_options
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.head import FinalHead
from pipeline.tasks.task import Task
from pipeline.verify.report.schema import reaches

SERVER_FORMATS = ("triton", "triton-served", "triton-python", "deepstream")
TRITON_RUNTIMES = ("tensorrt", "onnxruntime")
THRESHOLD_OPTIONS = (
    *("calib", "max_samples", "images", "skip_corrupt", "method", "percentile", "calibrator", "device"),
    *PREPROCESSING_OPTIONS,
    *TEXT_OPTIONS,
)
READ_BY_FORMAT: dict[str, Collection[str]] = {
    **dict.fromkeys(("trt-cache", "thresholds", "thresholds-onnx"), THRESHOLD_OPTIONS),
    "ultralytics": (),
    "triton": ("classes",),
    "triton-served": (*VALIDATION_OPTIONS, *GATE_OPTIONS, "device"),
    "triton-python": ("classes",),
    "deepstream": (*VALIDATION_OPTIONS, *GATE_OPTIONS, "device"),
}
# What a verdict means. A recipe that says otherwise describes another release than the one in the folder.
SETTLED_BY_THE_GATE = (*PREPROCESSING_OPTIONS, *GATE_OPTIONS, "task", "layout", "min_int8", "serve")


def export_command(
    folder: Path, format: str, out: Path | None, recipe: Recipe, flags: Collection[str] = (), name: str | None = None
) -> ExportOutcome:
    """Writes one of the export formats from an output folder. `flags` names the options that are not from --config."""
    formats = (*EXPORT_FORMATS, *SERVER_FORMATS)
    if format not in formats:
        raise InputError(f"There is no export format {format!r}. Choose one of {', '.join(formats)}.")
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give one that `run` or `quantize` wrote.")
    check_export_options(folder, format, recipe, flags)
    check_data_options(recipe)
    if name is not None and not format.startswith("triton"):
        raise InputError(f"--name names a model in Triton, and has no effect on --format {format}. Drop it.")
    if format in SERVER_FORMATS:
        return _for_server(folder, format, out, name, recipe)
    return _as_file(folder, format, out, recipe)


def check_export_options(folder: Path, format: str, recipe: Recipe, flags: Collection[str]) -> None:
    """Refuses `flags` that the format does not read, and a recipe that the release does not meet.

    A recipe is shared with the other commands, so its options for their stages are left to them.
    """
    read = READ_BY_FORMAT[format]
    for name in flags:
        if name in FIELDS and name not in read:
            raise InputError(f"{flag_of(name)} has no effect on --format {format}. Drop it.")
    manifest = load_manifest(folder / MANIFEST) if (folder / MANIFEST).is_file() else None
    if "require" in recipe.given_options and not (manifest and reaches(manifest.evidence, recipe.require)):
        found = f"its evidence is {manifest.evidence}" if manifest else "it has no verdict"
        raise InputError(f"The recipe requires {recipe.require}, and for {folder} {found}. Run `verify` with it first.")
    if manifest is None:
        return
    for name, value in given_values(recipe, *SETTLED_BY_THE_GATE).items():
        recorded = manifest.recipe.get(name)
        if name not in read and value != recorded:
            verified = "without it" if recorded is None else f"with {recorded}"
            raise InputError(
                f"The recipe has {name} = {value}, but {folder} was verified {verified}, and --format {format} "
                "cannot change that. Run `verify` with this recipe first, or leave out --config."
            )


def _as_file(folder: Path, format: str, out: Path | None, recipe: Recipe) -> ExportOutcome:
    file_name, export = EXPORT_FORMATS[format]
    path = out or folder
    if path.is_dir():
        path = path / file_name
    if any(path.resolve() == (folder / own).resolve() for own in (*STEPS, EXPORTED)):
        raise InputError(f"{path} belongs to the release that is being exported. Give --out another name.")
    if any(path.resolve().is_relative_to((folder / own).resolve()) for own in (LAST_GOOD, WORK)):
        raise InputError(f"{path} is in a part of {folder} that later runs replace. Choose another --out.")
    options, is_ours = recipe.view(ExportOptions), partial(was_exported, folder)
    if path.parent.resolve() == folder.resolve():
        with Workspace(folder) as ws:  # so that the export goes when the release is replaced
            check_exportable(folder)
            note = export(folder, ws.path(path.name), options)
            if path.name != file_name:  # under our own name, a user's file is kept in replaced/
                check_replaceable(path, ws.path(path.name), is_ours)
            ws.publish(exports=True)
    else:
        check_exportable(folder)
        with replacing_only_ours(path, is_ours) as scratch:
            note = export(folder, scratch, options)
            written = [path.with_name(file.name) for file in scratch.parent.iterdir()]
        note_exports(folder, written)
    return ExportOutcome(path, note)


def _for_server(folder: Path, format: str, out: Path | None, name: str | None, recipe: Recipe) -> ExportOutcome:
    """Writes a folder for the server. `name` is the model's in Triton."""
    server = format.partition("-")[0]
    out = out or folder.resolve().with_name(f"{folder.resolve().name}-{server}")
    if out.resolve().is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out} overlaps the release, whose files later runs replace. Choose another --out.")
    if name is not None and model_name(name) != name:
        raise InputError(f"--name is {name!r}. Use letters, digits, - and _, as in {model_name(name)}.")
    problems = check_release(folder, optional=OPTIONAL).problems
    if problems:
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
            if gate:
                gated = gate.judge(staged)
            if not gated.passed:
                return gated
            if release.deployment.runtime == "tensorrt":
                note = version.for_tensorrt(server, model_file)
            else:
                note = version.for_onnxruntime(server)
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
    unused = changed_gate_options(release, recipe)
    if unused:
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
    if isinstance(task, Detect) and "conf" in recipe.given_options:
        return replace(task, conf=recipe.conf)
    return task


def _recognized_task(release: OpenedRelease, own: ServerModel) -> Task:
    """Returns the task of a folder that does not record it, as the outputs for a generated image show it."""
    feed = blank_feed(own.model, as_nvinfer_prepares(own.deployment.preprocessing))
    samples = (Sample("", Path()),) * len(next(iter(feed.values())))
    return recognized_task(release, OnnxRunner(own.model).infer(feed), Batch(feed, samples))
