"""A model as a server will run it, and the files from which the server's engine is built."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.engine import Profile
from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model, public_model
from pipeline.core.graph.model_file import save_model
from pipeline.core.locations import located
from pipeline.core.output_folder import DEPLOY, MODEL, PLAN, SERVED_MODEL
from pipeline.core.plan import Plan, save_plan
from pipeline.core.wording import printable
from pipeline.release.deployment import Deployment, Interface, save_deployment
from pipeline.served.graph import served_plan
from pipeline.serving.opening import OpenedRelease

LABELS = "labels.txt"


@dataclass(frozen=True)
class ServerModel:
    """A graph with its plan, the deployment that describes this graph, and the release's engine of it, if any."""

    model: Model
    plan: Plan | None
    deployment: Deployment
    engine: Path | None = None

    @classmethod
    def of(cls, release: OpenedRelease, server: str, runtimes: tuple[str, ...]) -> "ServerModel":
        """Returns the release's own model."""
        if release.deployment.runtime not in runtimes or release.model is None:
            targets = " or ".join(runtimes)
            raise InputError(f"{server} needs the {MODEL} of a release for the target {targets}. Make one.")
        return cls(release.model, release.plan, release.deployment, _own_engine(release, release.deployment))

    @property
    def is_for_8_6(self) -> bool:
        """Whether it was planned for TensorRT 8.6, which has neither strong typing nor INT64."""
        return self.plan is not None and self.plan.goal.trt_version == "8.6"

    def served_by(self, release: OpenedRelease) -> "ServerModel":
        """Returns the release's served graph in place of its own model."""
        interface = release.deployment.served
        model = release.model_of(interface) if interface else None
        if interface is None or model is None:
            raise InputError(f"{release.folder} has no {SERVED_MODEL}. Run `verify` again, or use --format triton.")
        plan = self.plan and served_plan(self.plan, model)
        return ServerModel(
            model, plan, self.deployment.model_copy(update=dict(interface)), _own_engine(release, interface)
        )

    def extended(self, model: Model, profiles: list[Profile]) -> "ServerModel":
        """Returns this with a graph that has more nodes. They are FP32, which TensorRT 8.6 must be told."""
        interface = Interface.of(model, MODEL)
        changes = {"inputs": interface.inputs, "outputs": interface.outputs, "profiles": profiles, "engine": None}
        deployment = self.deployment.model_copy(update=changes)
        plan = self.plan and served_plan(self.plan, model)
        if plan and (whole := deployment.whole_profiles()):
            plan.input_shapes = {name: [list(shape) for _, shape in bounds] for name, bounds in whole[0].items()}
        return ServerModel(model, plan, deployment)

    def describe(self, folder: Path, model_file: str, engine_target: str | None) -> None:
        """Writes the export's deploy.json."""
        changes = {"model": model_file, "engine_target": engine_target, "engine": None, "served": None}
        save_deployment(self.deployment.model_copy(update=changes), folder / DEPLOY)

    def save(self, folder: Path, model_file: str, engine_target: str | None) -> None:
        """Writes what `accept` builds from."""
        save_model(public_model(self.model), folder / model_file)
        if self.plan:
            save_plan(self.plan, folder / PLAN)
        self.describe(folder, model_file, engine_target)

    @contextmanager
    def saved(self, model_file: str) -> Iterator[Path]:
        """Yields the model's file in a temporary folder, with the bytes that an export gives it."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder), model_file, None)
            yield Path(folder, model_file)


def _own_engine(release: OpenedRelease, interface: Interface) -> Path | None:
    """Returns the engine that deploy.json describes, unless `accept` has rejected it or built another since."""
    engine = release.engine_of(interface)
    return engine if interface.engine and engine == located(release.folder, interface.engine.file) else None


def labels_text(names: Sequence[str], separators: str, reader: str) -> str:
    """Returns the file's text, or raises InputError for a name that its reader would take for several, or for none."""
    for name in names:
        if printable(name) != name or not name.strip() or set(name) & set(separators):
            raise InputError(
                f"{reader} cannot read the class name {name!r} from a labels file. "
                "Give other names with --classes FILE."
            )
    return "".join(f"{name}\n" for name in names)
