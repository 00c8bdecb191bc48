"""Opening a release's folder: checking it, and finding its deployment."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.build.record import load_build
from pipeline.core.errors import InputError, one_line
from pipeline.core.files import read_record
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import load_model
from pipeline.core.locations import located, private_options
from pipeline.core.options import DataOptions, TaskHints
from pipeline.core.output_folder import BUILD_RECORD, DEPLOY, MANIFEST, MODEL, PLAN, REPORT, SERVED_MODEL, STEPS
from pipeline.core.plan import Plan, load_plan
from pipeline.core.recipe import flag_of
from pipeline.core.recipe_file import make_recipe
from pipeline.core.samples import Arrays, Batch
from pipeline.data.audio import audio_input_for, takes_a_waveform
from pipeline.data.forms import PREPROCESSING_OPTIONS
from pipeline.data.model.charset import is_ctc, read_charset
from pipeline.data.model.classes import metadata_names, read_class_list
from pipeline.data.preprocess import changed_options, preprocessing_for
from pipeline.qdq.read.as_plan import plan_beside
from pipeline.release.acceptance import engine_to_serve
from pipeline.release.deployment import Deployment, Interface, describe_interface, load_deployment
from pipeline.release.manifest import check_release
from pipeline.tasks.ctc import Ctc
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.layouts.user_decoder import DecoderHead
from pipeline.tasks.recognition.decide import recognize_task
from pipeline.tasks.stored_task import task_from_json
from pipeline.tasks.task import Task
from pipeline.verify.report.schema import load_report

# What serving does not need, and a deployed copy may leave out. Either the model or the engine will do.
OPTIONAL = tuple(name for name in STEPS if name not in (DEPLOY, MANIFEST, f"{MODEL}.data", f"{SERVED_MODEL}.data"))


@dataclass(frozen=True)
class OpenedRelease:
    """A deployment, with the files that it names. Each is None where the release lacks it."""

    folder: Path
    deployment: Deployment
    hints: TaskHints
    recorded: Mapping[str, Any]  # the recipe of the gate, if there was one

    @cached_property
    def model(self) -> Model | None:
        """The quantized model."""
        path = self._file(self.deployment.model)
        return load_model(path) if path else None

    @cached_property
    def plan(self) -> Plan | None:
        """The plan that the model was written from."""
        path = self._file(self.deployment.model)
        return plan_beside(path, self.model) if path and self.model else None

    @property
    def engine(self) -> Path | None:
        """The model's engine, unless it was rejected."""
        return self._file(self.deployment.engine.file) if self.deployment.engine else None

    def engine_of(self, interface: Interface) -> Path | None:
        """Returns the engine of the model or of the served graph, for this machine."""
        own = self._file(interface.engine.file) if interface.engine else None
        return engine_to_serve(self.folder, interface.model, own)

    def has_model(self, interface: Interface) -> bool:
        """Returns whether the ONNX file of the model or of the served graph is here."""
        return self._file(interface.model) is not None

    def model_of(self, interface: Interface) -> Model | None:
        """Returns the model or the served graph."""
        if interface is self.deployment:
            return self.model
        path = self._file(interface.model)
        return load_model(path) if path else None

    def _file(self, name: str | None) -> Path | None:
        path = located(self.folder, name) if name else None
        return path if path and path.is_file() else None


def open_release(place: Path, given: Mapping[str, Any], check: bool) -> OpenedRelease:
    """Opens a folder, or with `check` off a bare ONNX file. `given` are options that apply where it has none."""
    if not place.exists():
        raise InputError(f"{place} does not exist. Give a folder that `run` or `verify` wrote.")
    if check:
        _refuse_unless_passed(place)
    recorded = read_record(place / MANIFEST).get("recipe", {}) if place.is_dir() else {}
    recorded |= private_options(place / MANIFEST)
    known = {name: recorded.get(name) for name in (*PREPROCESSING_OPTIONS, "task", "layout", "conf")}
    recipe = make_recipe(**known | dict(given))
    if (place / DEPLOY).is_file():
        return OpenedRelease(place, load_deployment(place / DEPLOY), recipe.view(TaskHints), recorded)
    deployment = _rebuilt(place, recipe.view(DataOptions), recipe.classes)
    return OpenedRelease(place if place.is_dir() else place.parent, deployment, recipe.view(TaskHints), recorded)


def _refuse_unless_passed(place: Path) -> None:
    remedy = "To use it all the same, give --no-check, or check=False in Python."
    if place.is_file():
        raise InputError(f"{place} is a file, which has no verdict. Give the folder of a release. {remedy}")
    problems = check_release(place, optional=OPTIONAL).problems
    if problems:
        raise InputError(f"{place} is not a release that passed its gate: {problems[0]} {remedy}")


def refuse_changes(release: OpenedRelease, given: DataOptions) -> None:
    """Raises if an option contradicts deploy.json. What is served is what was verified, so it could not apply."""
    preprocessing, task = release.deployment.preprocessing, stored_task(release)
    changed = changed_options(preprocessing, given) if preprocessing else []
    head = task.head if isinstance(task, Detect) else None
    if task and given.task not in (None, task.name) and not (head and given.task == "detect"):
        changed.append("task")
    audio = release.deployment.audio
    if given.sample_rate not in (None, audio and audio.rate):
        changed.append("sample_rate")
    if given.waveform not in (None, audio and audio.scale):
        changed.append("waveform")
    if given.charset and task and not _has_charset(task, given.charset):
        changed.append("charset")
    if given.layout not in (None, release.recorded.get("layout"), head and head.layout):
        changed.append("layout")
    if given.decoder and not isinstance(head, DecoderHead):
        changed.append("decoder")
    if changed:
        raise InputError(
            f"{release.folder} was not verified with this {flag_of(changed[0])}, and is served as its "
            f"{DEPLOY} says. Drop the option, or run `verify` with it."
        )


def _has_charset(task: Task, path: Path) -> bool:
    if not isinstance(task, Ctc):
        return False
    return task.tokens == read_charset(path).tokens(len(task.tokens), blank_last=task.tokens[0] != "")


def _rebuilt(place: Path, options: DataOptions, classes: Path | None) -> Deployment:
    """Returns the deployment of a folder without deploy.json, from its model and records."""
    path = place / MODEL if place.is_dir() else place
    if not path.is_file():
        raise InputError(f"{place} has neither {DEPLOY} nor {MODEL}. Give a folder that `run` wrote, or verify again.")
    model = load_model(path)
    build, engine, plan = None, None, None
    if (place / BUILD_RECORD).is_file():
        record = load_build(place / BUILD_RECORD)
        if record.is_of(path):
            build, engine = record.result, record.result.engine
    if (place / PLAN).is_file():
        plan = load_plan(place / PLAN)
    deployment = describe_interface(model, "model", build, engine, plan)
    deployment.model = path.name
    with suppress(InputError):  # it takes no images, or only --preprocess can say how
        deployment.preprocessing = preprocessing_for(model, options)
    if deployment.preprocessing is None and is_ctc(model, options) and takes_a_waveform(model):
        deployment.audio = audio_input_for(model, options)
    if classes:
        deployment.classes = list(read_class_list(classes))
    else:
        deployment.classes = list(metadata_names(model) or _reported_classes(place / REPORT))
    return deployment


def _reported_classes(report: Path) -> list[str]:
    """Returns the class names in a report. A class that had no examples goes by its index."""
    if not report.is_file():
        return []
    names = {each.index: each.name for each in load_report(report).evaluation.classes}
    return [names.get(index, str(index)) for index in range(max(names, default=-1) + 1)]


def stored_task(release: OpenedRelease, interface: Interface | None = None) -> Task | None:
    """Returns the task that the gate decided, or None for a folder that does not record it."""
    decoding = (interface or release.deployment).decoding
    if decoding is None:
        return None
    try:
        task = task_from_json(decoding, release.deployment.classes, release.hints.decoder)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{release.folder / DEPLOY} is damaged: {one_line(error)}. Run `verify` again.") from error
    if isinstance(task, Detect) and isinstance(task.head, DecoderHead) and task.head.decoder is None:
        # A release is data: loading one never runs code that it names.
        raise InputError(
            f"{release.folder} was judged with --decoder {release.recorded.get('decoder')}. Give it again."
        )
    return task


def recognized_task(release: OpenedRelease, outputs: Arrays, batch: Batch) -> Task:
    """Returns the task as these outputs show it: for an older folder, or for an engine's outputs behind a plugin."""
    if release.model is None:
        raise InputError(f"The outputs of {release.folder} cannot be decoded without {MODEL}. Copy it there.")
    hints = replace(release.hints, layout=None) if release.deployment.decoding else release.hints
    task = recognize_task(release.model, outputs, hints, None, batch)
    return replace(task, class_names=tuple(release.deployment.classes))
