"""deploy.json: all that a consumer of the release must know, as the gate resolved it."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pipeline.core.engine import Backend, BuildResult, Profile, ShapeRange
from pipeline.core.files import write_atomic
from pipeline.core.formats import Record, load_record
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.output_folder import MODEL
from pipeline.core.plan import Plan
from pipeline.data.preprocess import Preprocessing
from pipeline.data.tokenizing import Tokenizing


class Binding(Record):
    """An input or an output. A dynamic dimension is -1, and `shape` is None where even the rank is unknown."""

    name: str
    dtype: str | None
    shape: list[int] | None

    @classmethod
    def of(cls, spec: TensorSpec) -> "Binding":
        """Returns the binding of a model's tensor."""
        shape = None if spec.shape is None else [dim if isinstance(dim, int) else -1 for dim in spec.shape]
        return cls(name=spec.name, dtype=spec.dtype and spec.dtype.name, shape=shape)


class BuiltEngine(Record):
    """The engine's file, and what it was built for."""

    file: str
    backend: Backend
    version: str = ""
    compute_capabilities: list[str] = Field(default_factory=list)
    dla: bool = False


class Deployment(Record):
    """The content of deploy.json. Its files are named by `locations.recorded_path`."""

    format: Literal["trt-pipeline-deploy"] = "trt-pipeline-deploy"
    version: Literal[1] = 1
    name: str
    model: str | None
    engine: BuiltEngine | None = None
    runtime: str = "tensorrt"
    planned_for: str | None = None  # the GPU, the TensorRT and the batch of its goal
    inputs: list[Binding]
    outputs: list[Binding]
    profiles: list[Profile] = Field(default_factory=list)
    preprocessing: Preprocessing | None = None
    classes: list[str] = Field(default_factory=list)
    decoding: dict[str, Any] | None = None  # None for a folder that was written without this file
    tokenizing: Tokenizing | None = None

    def whole_profiles(self) -> list[Profile]:
        """Returns the profiles with the static inputs too, or none if a dynamic input has no range."""
        static = {
            each.name: ShapeRange(min=shape, opt=shape, max=shape)
            for each in self.inputs
            if each.shape is not None and -1 not in (shape := tuple(each.shape))
        }
        merged = [static | profile for profile in self.profiles or [{}]]
        return [profile for profile in merged if len(profile) == len(self.inputs)]


def describe_interface(
    model: Model, name: str, build: BuildResult | None, engine: str | None, plan: Plan | None
) -> Deployment:
    """Returns the part of a deployment that follows from the model, its plan and its build."""
    deployment = Deployment(
        name=name,
        model=MODEL,
        runtime=plan.target.runtime if plan else "tensorrt",
        planned_for=str(plan.goal) if plan and plan.goal.gpu else None,
        inputs=list(map(Binding.of, model.inputs)),
        outputs=[Binding.of(spec if spec.shape is not None else model.specs[spec.name]) for spec in model.outputs],
    )
    if engine and build and build.backend != "simulate":
        built_for = {key: getattr(build, key) for key in ("backend", "version", "compute_capabilities", "dla")}
        deployment.engine, deployment.profiles = BuiltEngine(file=engine, **built_for), build.profiles
    return deployment


def save_deployment(deployment: Deployment, path: Path) -> None:
    """Writes deploy.json."""
    write_atomic(path, json.dumps(deployment.model_dump(mode="json"), indent=1) + "\n")


def load_deployment(path: Path) -> Deployment:
    """Reads and validates a deploy.json."""
    return load_record(path, Deployment, "Restore it, or run `verify` again.")
