"""A model's folder in a Triton repository. Each release that is exported to it becomes its next version.

    NAME/config.pbtxt, labels.txt          what the server reads, for whichever version it serves
    NAME/deploy.json, build_engine.sh ...  the newest export, and how its engine is built
    NAME/1, NAME/2                         the versions

Triton serves the highest version, and fails if that is empty. So a version's folder appears only with its engine.
"""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from pipeline.core.errors import InputError
from pipeline.core.files import write_atomic
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model, public_model
from pipeline.core.graph.model_file import save_model
from pipeline.core.locations import is_inside
from pipeline.core.output_folder import (
    DEPLOY,
    FLOAT_MODEL,
    HTML,
    JUNIT,
    MANIFEST,
    PLAN_ARRAYS,
    SERVER_HTML,
    STATS,
    SUMMARY,
)
from pipeline.execution.engine_file import read_engine
from pipeline.release.deployment import Deployment
from pipeline.release.export_folder import WAITING_SUFFIX, ExportFolder
from pipeline.release.manifest import load_manifest
from pipeline.served.candidates import PREFIX
from pipeline.serving import triton_config
from pipeline.serving.build_script import BUILD_SCRIPT, build_script
from pipeline.serving.opening import OpenedRelease
from pipeline.serving.server_model import LABELS, ServerModel, labels_text

CONFIG = "config.pbtxt"
SETTINGS = (CONFIG, LABELS)
PYTHON_MODEL = "from pipeline.triton_backend import TritonPythonModel  # noqa: F401\n"
NOT_FOR_LOADING = (FLOAT_MODEL, f"{FLOAT_MODEL}.data", STATS, PLAN_ARRAYS, HTML, SERVER_HTML, SUMMARY, JUNIT)


def model_name(wanted: str) -> str:
    """Returns a name that is safe in a folder and in a URL."""
    return re.sub(r"[^\w-]+", "_", wanted, flags=re.ASCII).strip("_") or "model"


class TritonVersion:
    """The version that an export writes. `source` is a digest of what is exported: the same again is no new version."""

    def __init__(self, home: ExportFolder, staged: Path, source: str) -> None:
        self.home, self.staged, self.source, self.name = home, staged, source, home.path.name
        folders = home.path.iterdir() if home.path.is_dir() else ()
        versions = {int(each.name): each for each in folders if re.fullmatch(r"[1-9]\d*", each.name) and each.is_dir()}
        self._filled = {number for number, folder in versions.items() if any(folder.iterdir())}
        highest = max(versions, default=1)
        is_again = (home.record.source, home.record.model_version) == (source, highest)
        self.number = highest + 1 if highest in self._filled and not is_again else highest

    def for_tensorrt(self, server: ServerModel, model_file: str) -> str:
        """Stages the model for the TensorRT backend, and returns what is left to do."""
        if reshaped := _without_scalars(server.model):
            server = server.extended(reshaped, server.deployment.profiles)
        engine = server.deployment.engine if server.engine else None
        has_int64 = not server.is_for_8_6 and not (engine and engine.version.startswith("8."))
        self._stage(
            triton_config.tensorrt_config(self.name, server.deployment, server.model, has_int64), server.deployment
        )
        server.save(self.staged, model_file, f"{self.number}/model.plan")
        write_atomic(self.staged / BUILD_SCRIPT, build_script(server, model_file))

        note = f"On the server, `sh {self.name}/{BUILD_SCRIPT}` builds the engine, checks it and puts it in place."
        if server.engine and engine and engine.backend == "tensorrt":
            write_atomic(self._folder() / "model.plan", read_engine(server.engine).engine)
            note = f"Its engine needs TensorRT {engine.version} and the kind of GPU that built it. {note}"
        elif self.number not in self._filled:
            until = f", so version {max(self._filled)} stays in service" if self._filled else ""
            note = f"It cannot be served yet: it has no engine of classic TensorRT{until}. {note}"
        if plugins := server.deployment.settings.plugins:
            note += f" Start Triton with --backend-config='tensorrt,plugins={';'.join(plugins)}', giving their paths."
        return f"{note} Clients prepare inputs as {self.name}/{DEPLOY} says."

    def for_onnxruntime(self, server: ServerModel) -> str:
        """Stages the model for the ONNX Runtime backend."""
        self._stage(triton_config.onnxruntime_config(self.name, server.deployment, server.model), server.deployment)
        save_model(public_model(server.model), self._folder() / "model.onnx")
        server.describe(self.staged, f"{self.number}/model.onnx", None)
        return f"The ONNX Runtime backend serves it on the CPU. Clients prepare inputs as {self.name}/{DEPLOY} says."

    def for_python(self, release: OpenedRelease) -> str:
        """Stages a copy of the release for the Python backend, which calls `load` on it."""
        deployment = release.deployment
        task = (deployment.decoding or {}).get("task", "raw")
        if task == "raw" or not (deployment.preprocessing or deployment.tokenizing):
            raise InputError(
                f"{release.folder} has no task on images or text, so `predict` cannot serve it. Use --format triton."
            )
        config = triton_config.python_config(self.name, deployment.tokenizing is not None, task == "restore")
        write_atomic(self.staged / CONFIG, text_format.MessageToString(config))
        write_atomic(self._folder() / "model.py", PYTHON_MODEL)
        if deployment.classes:
            write_atomic(self._folder() / LABELS, labels_text(deployment.classes, "", "Triton"))
        for name in _files_to_load(release):
            copy = self._folder() / "release" / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(release.folder / name, copy)
        return (
            f"Clients send `{config.input[0].name}` and get `result`, as JSON. The server's Python needs trt-pipeline. "
            f"There, `trt-pipeline accept {self.name}/{self.number}/release` builds and checks the engine. "
            "Without one that can run, the model is simulated on the CPU."
        )

    def publish(self) -> str:
        """Moves what is staged into the repository. Returns a warning about the config, or nothing."""
        if self.number in self._filled:  # its engine may have been built on the server since
            shutil.rmtree(self.staged / str(self.number), ignore_errors=True)
        is_ready = self.number in self._filled or (self.staged / str(self.number)).is_dir()
        self.home.record.source, self.home.record.model_version = self.source, self.number
        self.home.publish(self.staged, SETTINGS, wait=bool(self._filled) and not is_ready)
        if (self.home.path / (CONFIG + WAITING_SUFFIX)).is_file():
            return f"Its config differs from the one in service, and waits as {CONFIG}{WAITING_SUFFIX} until then."
        if (pinned := _pinned_versions(self.home.path / CONFIG)) and self.number not in pinned:
            return f"Your version_policy in {self.name}/{CONFIG} leaves it out: add {self.number} there."
        return ""

    def _folder(self) -> Path:
        folder = self.staged / str(self.number)
        folder.mkdir(exist_ok=True)
        return folder

    def _stage(self, config: Any, deployment: Deployment) -> None:
        write_atomic(self.staged / CONFIG, text_format.MessageToString(config))
        if deployment.classes:
            write_atomic(self.staged / LABELS, labels_text(deployment.classes, "", "Triton"))


def _pinned_versions(path: Path) -> list[int]:
    try:
        config = text_format.Parse(path.read_bytes(), triton_config.schema().ModelConfig(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError):  # the user's edit, which Triton will report
        return []
    return list(config.version_policy.specific.versions)


def _files_to_load(release: OpenedRelease) -> list[str]:
    """Returns the names of the files that `load` and `accept` read. The pages and the float model stay behind."""
    deployment, manifest = release.deployment, load_manifest(release.folder / MANIFEST)
    named = [deployment.model, deployment.engine and deployment.engine.file]
    if outside := [name for name in named if name and not is_inside(name)]:
        raise InputError(
            f"{release.folder} is a verdict on {outside[0]}, which lies elsewhere. Move it there, and verify again."
        )
    made = [name for name in manifest.files if name not in NOT_FOR_LOADING]
    needed = [name for name in manifest.dependencies if is_inside(name)]
    return [name for name in (MANIFEST, *made, *needed) if (release.folder / name).is_file()]


def _without_scalars(model: Model) -> Model | None:
    """Returns the model with shape [1] for each scalar input and output, or None if it has none.

    Triton's config has no rank 0 without a batch, and its TensorRT backend compares ranks.
    """
    scalars = [spec.name for spec in (*model.inputs, *model.outputs) if model.specs[spec.name].shape == ()]
    if not scalars:
        return None
    editor = Editor(model)
    for name in scalars:
        scalar = editor.unique_name(f"{name}_scalar")
        for node in model.consumers(name):
            for port in [port for port, read in enumerate(node.input) if read == name]:
                editor.set_input(node.name, port, scalar)
        axis = editor.constant("scalar_axis", [0])
        if writer := model.producer.get(name):
            editor.set_output(writer.name, list(writer.output).index(name), scalar)
            editor.add("Unsqueeze", f"{PREFIX}/Unsqueeze", [scalar, axis], [name])
        else:
            editor.add("Squeeze", f"{PREFIX}/Squeeze", [name, axis], [scalar])
    edited = editor.finish()
    for value in (*edited.proto.graph.input, *edited.proto.graph.output, *edited.proto.graph.value_info):
        if value.name in scalars:
            value.CopyFrom(replace(model.specs[value.name], shape=(1,)).value_info())
    return Model(edited.proto, edited.weights, model.label)
