"""The measurements of one verification. Each is reused while its inputs stay the same, whatever the limits."""

import platform
from dataclasses import dataclass, replace
from functools import cached_property

import onnxruntime
from pydantic import Field

from pipeline.core.errors import InputError
from pipeline.core.model import Model
from pipeline.core.plan import Record
from pipeline.core.progress import log
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import recipe_values
from pipeline.core.runner import OnnxRunner, before_plugins, is_plugin
from pipeline.core.samples import Source
from pipeline.core.target import Target, load_target
from pipeline.qdq.lint import lint
from pipeline.release.workspace import Workspace
from pipeline.stages.candidate import Candidate
from pipeline.stages.execute import check_engine, open_engine, why_not_executable
from pipeline.tasks.choose import task_for
from pipeline.tasks.task import Task
from pipeline.verify.accuracy_checks import checked
from pipeline.verify.compare import evaluate
from pipeline.verify.data_checks import clipping_check, data_checks
from pipeline.verify.diagnosis import diagnose, from_outputs
from pipeline.verify.engine_checks import EngineChecks
from pipeline.verify.evaluation import Evaluation
from pipeline.verify.findings import Check, Diagnosis, Probe, Speed
from pipeline.verify.speed import measure_speed
from pipeline.verify.tracing import Tracer, probe
from pipeline.verify.wording import counted

RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"


class Accuracy(Record):
    evaluation: Evaluation
    simulation: Evaluation | None = None
    engine_checks: EngineChecks | None = None
    speed: Speed | None = None
    executed: bool = False  # the evaluation is the engine's own


class Inspection(Record):
    probe: Probe = Field(default_factory=Probe)
    checks: list[Check] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)


@dataclass
class Trial:
    ws: Workspace
    float_model: Model
    candidate: Candidate
    recipe: Recipe
    val: Source
    calib: Source | None

    def accuracy(self) -> Accuracy:
        if self.candidate.engine_path and self.why_not_executed is None:
            return self._execute()  # never reused: the driver and the GPU are inputs too
        if self.recipe.metric is not None:  # nor can a key cover all that a user's code reads
            return self._simulate()
        machine = platform.node() if self._on_integer_kernels else None
        return self.ws.cached("verify", [self._key, machine], self._simulate, Accuracy)

    def inspection(self) -> Inspection:
        calib = self.calib and [self.calib.fingerprint(), self.calib.sample_names(), self.calib.skipped]
        return self.ws.cached("inspect", [self._key, calib, self.val.skipped], self._inspect, Inspection)

    def diagnosis(self, evaluation: Evaluation) -> Diagnosis:
        def find() -> Diagnosis:
            log.info("Looking for the layer at which the candidate parts from the float model")
            try:
                return (
                    diagnose(self._tracer(self.simulated), evaluation) if self.simulated else from_outputs(evaluation)
                )
            except InputError:  # a part of the graph that cannot run alone must not cost the verdict
                return from_outputs(evaluation)

        return self.ws.cached("diagnose", [self._key, evaluation.model_dump_json()], find, Diagnosis)

    @cached_property
    def reference(self) -> Model:
        return before_plugins(self.float_model)

    @cached_property
    def simulated(self) -> Model | None:
        return before_plugins(self.candidate.model) if self.candidate.model else None

    @cached_property
    def plugins(self) -> list[str]:
        models = filter(None, (self.float_model, self.candidate.model))
        return list(dict.fromkeys(node.op_type for model in models for node in model.nodes if is_plugin(node)))

    @cached_property
    def why_not_executed(self) -> str | None:
        if self.candidate.engine_path is None:
            return None
        return why_not_executable(self.candidate.engine_path, self.recipe)

    @cached_property
    def target(self) -> Target:
        plan = self.candidate.plan
        return plan.target if plan and self.candidate.own else load_target(self.recipe.target)

    @property
    def _on_integer_kernels(self) -> bool:
        return self.target.runtime == "onnxruntime"

    @cached_property
    def _key(self) -> list[object]:
        recipe, model = self.recipe, self.candidate.model
        # The worst samples are remembered by their paths.
        places = [path and path.resolve() for path in (recipe.val or recipe.calib, recipe.images)]
        data = [self.val.fingerprint(), self.val.sample_names(), places, recipe_values(recipe, "data")]
        models = [self.float_model.digest, model and model.digest, self.candidate.own, sorted(self._rescaled)]
        return [data, models, self.target.model_dump_json(), recipe.task, recipe.conf, recipe.device]

    @cached_property
    def _rescaled(self) -> set[str]:
        plan = self.candidate.plan
        return {name for rescaling in plan.rescalings for name in rescaling.tensors} if plan else set()

    @cached_property
    def _float_runner(self) -> OnnxRunner:
        return OnnxRunner(self.reference, f"{RUNTIME} ({self.recipe.device.upper()})", self.recipe.device)

    @cached_property
    def _task(self) -> Task:
        return task_for(self.reference, self._float_runner, self.val, self.recipe)

    def _simulator(self, model: Model) -> OnnxRunner:
        if self._on_integer_kernels:
            return OnnxRunner(model, f"{RUNTIME} (CPU), with its integer kernels", integer_kernels=True)
        return OnnxRunner(model, f"{self._float_runner.label}, as a simulation", self.recipe.device)

    def _simulate(self) -> Accuracy:
        if self.simulated is None:
            raise InputError(
                f"{self.candidate.engine_path} can be judged only with the ONNX model that it was built from. "
                "Keep it in the folder that `build` wrote."
            )
        log.info("Verifying on %s", counted(len(self.val), "sample"))
        runner = self._simulator(self.simulated)
        evaluation = evaluate(self._float_runner, {"model": runner}, self.val, self._task, self.recipe)["model"]
        if not self._on_integer_kernels:
            return Accuracy(evaluation=evaluation)
        speed = measure_speed(OnnxRunner(self.reference), runner, self.val.batch(0).feed)
        return Accuracy(evaluation=evaluation, speed=speed)

    def _execute(self) -> Accuracy:
        assert self.candidate.engine_path is not None
        log.info("Verifying the engine on %s", counted(len(self.val), "sample"))
        recipe = replace(self.recipe, scheduler=None)  # the engine lives in this process
        with open_engine(self.candidate.engine_path, recipe) as engine:
            checks = check_engine(engine, self.float_model, self.candidate.model, self.val, self._task, recipe)
            if self.reference is not self.float_model:  # behind a plugin, the engine's outputs have no reference
                return Accuracy(evaluation=self._simulate().evaluation, engine_checks=checks)
            simulation = {"simulation": self._simulator(self.simulated)} if self.simulated else {}
            found = evaluate(self._float_runner, {"engine": engine, **simulation}, self.val, self._task, recipe)
        return Accuracy(
            evaluation=found["engine"], simulation=found.get("simulation"), engine_checks=checks, executed=True
        )

    def _tracer(self, model: Model) -> Tracer:
        return Tracer(self.reference, model, self.val, self._rescaled)

    def _inspect(self) -> Inspection:
        result = Inspection(checks=[*self._lint()])
        result.checks += data_checks(self.reference, self.val, self.calib, self._task, self.recipe)
        try:
            result.probe = probe(self._tracer(self.simulated)) if self.simulated else Probe()
        except InputError as error:
            result.notes.append(f"The layers inside the candidate could not be measured. {error}")
        result.checks += clipping_check(result.probe)
        return result

    def _lint(self) -> list[Check]:
        """Another tool's file may be meant for another runtime, so its findings only warn."""
        if self.candidate.model is None:
            return []
        errors = [found for found in lint(self.candidate.model, target=self.target) if found.severity == "error"]
        message = f"The graph follows the rules of target {self.target.name}."
        if errors:
            message = f"Lint finds {counted(len(errors), 'error')}, the first at {errors[0].node}: {errors[0].message}"
        remedy = "`trt-pipeline lint` lists them all."
        return [checked("lint", not errors, message, remedy, len(errors), 0, "fail" if self.candidate.own else "warn")]
