"""deploy.json: all that a consumer of the release must know, as the gate resolved it."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pipeline.core.engine import Backend, BuildResult, BuildSettings, Profile, ShapeRange
from pipeline.core.files import write_atomic
from pipeline.core.formats import Record, load_record
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.output_folder import MODEL
from pipeline.core.plan import Plan
from pipeline.data.audio import AudioInput
from pipeline.data.preprocess import Preprocessing
from pipeline.data.text.tokenizing import Tokenizing


class Binding(Record):
    """An input or an output. A dynamic dimension is -1, and `shape` is None where even the rank is unknown."""

    name: str
    dtype: str | None
    shape: list[int] | None

    @classmethod
    def of(cls, spec: TensorSpec) -> "Binding":
        """Returns the binding of a model's tensor."""
        shape = None if spec.shape is None else spec.sizes(unknown=-1)
        return cls(name=spec.name, dtype=spec.dtype and spec.dtype.name, shape=shape)


class BuiltEngine(Record):
    """The engine's file, and what it was built for."""

    file: str
    backend: Backend
    version: str = ""
    compute_capabilities: list[str] = Field(default_factory=list)
    dla: bool = False

    @classmethod
    def of(cls, file: str, build: BuildResult) -> "BuiltEngine":
        """Returns the description of a build's engine."""
        return cls(file=file, **build.model_dump(include={"backend", "version", "compute_capabilities", "dla"}))


class Interface(Record):
    """An ONNX file and its engine: what goes in, and how to read what comes out."""

    model: str | None
    engine: BuiltEngine | None = None
    inputs: list[Binding]
    outputs: list[Binding]
    profiles: list[Profile] = Field(default_factory=list)
    preprocessing: Preprocessing | None = None
    decoding: dict[str, Any] | None = None  # None for a folder that was written without deploy.json

    @staticmethod
    def of(model: Model, file: str) -> "Interface":
        """Returns the part that follows from the model alone."""
        outputs = []
        for spec in model.outputs:
            outputs.append(Binding.of(model.specs[spec.name] if spec.shape is None else spec))
        return Interface(model=file, inputs=list(map(Binding.of, model.inputs)), outputs=outputs)

    @property
    def tensor_names(self) -> set[str]:
        """The names of the inputs and the outputs."""
        return {each.name for each in (*self.inputs, *self.outputs)}

    def whole_profiles(self) -> list[Profile]:
        """Returns the profiles with the static inputs too, or none if a dynamic input has no range."""
        static = {}
        for binding in self.inputs:
            if binding.shape is not None and -1 not in binding.shape:
                shape = tuple(binding.shape)
                static[binding.name] = ShapeRange(min=shape, opt=shape, max=shape)
        merged = [static | profile for profile in self.profiles or [{}]]
        return [profile for profile in merged if len(profile) == len(self.inputs)]


class Deployment(Interface):
    """The content of deploy.json. Its files are named by `locations.recorded_path`."""

    format: Literal["trt-pipeline-deploy"] = "trt-pipeline-deploy"
    version: Literal[2] = 2
    name: str
    runtime: str = "tensorrt"
    planned_for: str | None = None  # the GPU, the TensorRT and the batch of its goal
    settings: BuildSettings = Field(default_factory=BuildSettings)
    engine_target: str | None = None  # in an export: where the server expects the engine
    served: Interface | None = None
    classes: list[str] = Field(default_factory=list)
    tokenizing: Tokenizing | None = None
    audio: AudioInput | None = None


def describe_interface(
    model: Model, name: str, build: BuildResult | None, engine: str | None, plan: Plan | None
) -> Deployment:
    """Returns the part of a deployment that follows from the model, its plan and its build."""
    deployment = Deployment(
        **dict(Interface.of(model, MODEL)),
        name=name,
        runtime=plan.target.runtime if plan else "tensorrt",
        planned_for=str(plan.goal) if plan and plan.goal.gpu else None,
    )
    if engine and build and build.backend != "simulate":
        deployment.engine, deployment.profiles = BuiltEngine.of(engine, build), build.profiles
    return deployment


def save_deployment(deployment: Deployment, path: Path) -> None:
    """Writes deploy.json."""
    heading = deployment.model_dump(include={"format", "version", "name"})
    write_atomic(path, json.dumps(heading | deployment.model_dump(mode="json"), indent=1) + "\n")


def load_deployment(path: Path) -> Deployment:
    """Reads and validates a deploy.json."""
    return load_record(path, Deployment, "Restore it, or run `verify` again.", _migrate)


def _migrate(values: dict[str, Any]) -> None:
    """Version 1 has no served graph and no settings."""
    values["version"] = 2
