"""The measurements of one verification. None of them depends on the gate's limits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import onnxruntime
from pydantic import Field

from pipeline.build.profiles import profiles_for
from pipeline.build.runners import open_runner
from pipeline.core.engine import Profile
from pipeline.core.errors import InputError
from pipeline.core.formats import Record
from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.memory import release_memory
from pipeline.core.options import Compute, EngineOptions, Options, ProfileOptions, SpeedOptions, TaskHints
from pipeline.core.runtime.fixed_noise import noise_dependent, with_paired_noise
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.progress import log
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.core.runtime.shapes import specs_for
from pipeline.core.samples import Source, shape_ranges
from pipeline.core.speed_records import Goal, TimeEstimate
from pipeline.core.target import Target, load_target
from pipeline.core.wording import counted
from pipeline.data.array_cache import CachedRunner
from pipeline.qdq.lint.rules import lint
from pipeline.qdq.offsets import restoring_outputs
from pipeline.qdq.read.as_plan import read_plan
from pipeline.qdq.write.fp16_rounding import with_fp16_rounding
from pipeline.qdq.write.render import as_computed
from pipeline.speed.estimator import estimates_for, estimates_for_plan
from pipeline.tasks.recognition.decide import task_for
from pipeline.tasks.stored_task import task_as_json
from pipeline.tasks.task import Task
from pipeline.verify.candidate import Candidate
from pipeline.verify.diagnose.diagnosis import diagnose, from_outputs
from pipeline.verify.diagnose.tracing import Tracer, probe
from pipeline.verify.engine.engine_checks import EngineChecks
from pipeline.verify.engine.on_gpu import check_engine, comparison_for, time_against_fp16
from pipeline.verify.findings import Check, Diagnosis, Probe, Speed, checked
from pipeline.verify.gate.coverage_checks import built_shapes_check, plugin_check
from pipeline.verify.gate.data_checks import clipping_check, data_checks
from pipeline.verify.measure.by_row import by_row
from pipeline.verify.measure.compare import evaluate, measure_speed
from pipeline.verify.measure.evaluation import Evaluation
from pipeline.verify.measure.other_shapes import ShapeCheck

RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"


class Accuracy(Record):
    """The candidate's accuracy and speed."""

    evaluation: Evaluation
    simulation: Evaluation | None = None
    engine_checks: EngineChecks | None = None
    speed: Speed | None = None
    executed: bool = False  # the evaluation is the engine's own
    decoding: dict[str, Any] = Field(default_factory=dict)  # the task, as deploy.json stores it
    classes: list[str] = Field(default_factory=list)


class Inspection(Record):
    """The checks of the graph and the data, and the error inside the candidate."""

    probe: Probe = Field(default_factory=Probe)
    checks: list[Check] = Field(default_factory=list)
    estimates: list[TimeEstimate] = Field(default_factory=list)
    profiles: list[Profile] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class MeasureOptions(Options):
    """All the options that simulated measurements read, besides the user's own metric."""

    hints: TaskHints
    compute: Compute
    channel_order: Literal["rgb", "bgr"] | None
    target: str


@dataclass
class Verification:
    """A candidate, its float model and the data to compare them on."""

    float_model: Model
    candidate: Candidate
    val: Source
    calib: Source | None
    options: MeasureOptions
    _prefetched: tuple[Runner, Runner] | None = field(default=None, init=False)  # the float model and the simulation

    def __post_init__(self) -> None:
        self.val = by_row(self.val, self.reference, self._float_runner)
        if self.calib:  # or its samples would not be found among the validation data
            self.calib = by_row(self.calib, self.reference, self._float_runner)

    def prefetch(self, should_stop: Callable[[], bool]) -> None:
        """Runs the float model and the simulation on the first samples, for as long as the engine is being built."""
        compute = self.options.compute
        # On the GPU it would disturb the builder's timing of its kernels.
        if self.simulated is None or compute.scheduler or compute.device != "cpu" or self.on_integer_kernels:
            return
        runners = CachedRunner(self._float_runner), CachedRunner(self._simulation)
        self._prefetched = runners

        def run(index: int) -> None:
            feed = self.val.batch(index).feed
            for runner in runners:
                runner.infer(feed)

        with suppress(InputError):  # the evaluation meets it again, after any error of the build
            for _ in in_order(run, range(self.val.batch_count)):
                if should_stop() or any(runner.cache.is_closed for runner in runners):
                    break
        for runner in runners:
            runner.cache.is_closed = True

    def simulate(self, metric: Any = None) -> Accuracy:
        """Evaluates the candidate's ONNX model on ONNX Runtime."""
        if self.simulated is None:
            raise InputError(
                f"{self.candidate.engine_path} can be judged only with the ONNX model that it was built from. "
                "Keep it in the folder that `build` wrote."
            )
        log.info("Verifying on %s", counted(len(self.val), "sample"))
        reference, runner = self._prefetched or (self._float_runner, self._simulation)
        self._prefetched, scheduler = None, self.options.compute.scheduler
        evaluation = evaluate(reference, {"model": runner}, self.val, self.task, scheduler, metric)["model"]
        if not self.on_integer_kernels:
            return self._accuracy(evaluation=evaluation)
        speed = measure_speed(OnnxRunner(self.reference), runner, self.val.batch(0).feed)
        return self._accuracy(evaluation=evaluation, speed=speed)

    def execute(self, options: EngineOptions, metric: Any = None) -> Accuracy:
        """Evaluates the candidate's engine on this machine's GPU, beside its simulation."""
        assert self.candidate.engine_path is not None
        log.info("Verifying the engine on %s", counted(len(self.val), "sample"))
        with open_runner(self.candidate.engine_path, options) as engine:
            comparison = comparison_for(
                self.float_model, self.candidate.model, self.task, options, self.options.compute
            )
            checks = check_engine(engine, self.float_model, comparison, self.val, options)
            time_against_fp16(checks, engine, self.candidate.plan, self.float_model, self.val, options)
            # Behind a plugin or a random operator, the engine's outputs have no reference.
            is_random = not noise_dependent(self.float_model).isdisjoint(self.float_model.output_names)
            if self.reference is not self.float_model or is_random:
                return self._accuracy(evaluation=self.simulate(metric).evaluation, engine_checks=checks)
            runners: dict[str, Runner] = {"engine": engine}
            reference: Runner = self._float_runner
            if self.simulated:
                reference, runners["simulation"] = self._prefetched or (reference, self._simulation)
            # No scheduler: the engine lives in this process.
            found = evaluate(reference, runners, self.val, self.task, metric=metric)
        return self._accuracy(
            evaluation=found["engine"], simulation=found.get("simulation"), engine_checks=checks, executed=True
        )

    def inspect(self, goal: Goal, speed: SpeedOptions) -> Inspection:
        """Lints the candidate, checks the data and other shapes, measures each layer, and estimates the speed."""
        options = self.options
        result = Inspection(checks=self._lint(), profiles=self._profiles(speed.shapes))
        shape_checks: list[Check] = []
        if self.candidate.model and self.simulated:
            trial = ShapeCheck(self._float_runner, self._simulation, self.val, self.task)
            shape_checks, result.notes = trial.check(result.profiles)
            shape_checks = [*plugin_check(self.float_model, self.candidate.model), *shape_checks]
            del trial, self._simulation
        release_memory()
        result.checks += data_checks(
            self.reference, self.val, self.calib, self.task, options.channel_order, options.compute
        )
        try:
            result.probe = probe(self._tracer(self.simulated)) if self.simulated else Probe()
        except InputError as error:
            result.notes.append(f"The layers inside the candidate could not be measured. {error}")
        result.checks += clipping_check(result.probe)
        result.estimates = self._estimates(goal, speed)
        if self.candidate.build and self.candidate.build.built:
            result.checks += built_shapes_check(self.candidate.build)
        result.checks += shape_checks
        return result

    def diagnose(self, evaluation: Evaluation) -> Diagnosis:
        """Finds where a candidate that failed first diverges from the float model."""
        log.info("Looking for the layer at which the candidate first diverges from the float model")
        try:
            return diagnose(self._tracer(self.simulated), evaluation) if self.simulated else from_outputs(evaluation)
        except InputError:  # a subgraph that cannot run alone must not prevent the verdict
            return from_outputs(evaluation)

    @property
    def key(self) -> list[object]:
        """All that the simulated measurements depend on. For TensorRT 8.6, only the plan says what runs in FP16."""
        candidate = self.candidate
        data = [self.val.fingerprint(), self.val.sample_names()]
        models = [self.float_model.digest, candidate.model and candidate.model.digest]
        plan = candidate.own and candidate.plan and candidate.plan.decisions_digest()
        options = [self.target.model_dump_json(), self.options.digest()]
        return [data, models, plan, sorted(self.equalized_tensors), options]

    @cached_property
    def reference(self) -> Model:
        """The part of the float model that ONNX Runtime can run."""
        return before_plugins(self.float_model)

    @cached_property
    def simulated(self) -> Model | None:
        """The part of the candidate's model that ONNX Runtime can run."""
        model, plan = self.candidate.model, self.candidate.plan
        if model is None:
            return None
        runnable = before_plugins(as_computed(model, plan) if plan and self.candidate.own else model)
        return with_paired_noise(runnable, self.reference)

    @cached_property
    def target(self) -> Target:
        """The plan's target if this pipeline wrote the candidate, and otherwise the user's."""
        plan = self.candidate.plan
        return plan.target if plan and self.candidate.own else load_target(self.options.target)

    @property
    def on_integer_kernels(self) -> bool:
        """Whether ONNX Runtime is the target, and so runs the model as it will be deployed."""
        return self.target.runtime == "onnxruntime"

    @cached_property
    def equalized_tensors(self) -> set[str]:
        """The tensors whose values differ from the float model's by design."""
        plan, model = self.candidate.plan, self.candidate.model
        if plan is None or model is None:
            return set()
        rescaled = {name for rescaling in plan.rescalings for name in rescaling.tensors}
        return rescaled | restoring_outputs(model, plan)

    @cached_property
    def _float_runner(self) -> OnnxRunner:
        device = self.options.compute.device
        return OnnxRunner(self.reference, f"{RUNTIME} ({device.upper()})", device)

    @cached_property
    def _simulation(self) -> OnnxRunner:
        assert self.simulated is not None
        return self.simulator(self.simulated)

    @cached_property
    def task(self) -> Task:
        """How the outputs are read."""
        return task_for(self.reference, self._float_runner, self.val, self.options.hints)

    def simulator(self, model: Model) -> OnnxRunner:
        """Returns the runner that stands in for the target."""
        if self.on_integer_kernels:
            return OnnxRunner(model, f"{RUNTIME} (CPU), with its integer kernels", integer_kernels=True)
        label = f"{self._float_runner.label}, as a simulation"
        return OnnxRunner(with_fp16_rounding(model), label, self.options.compute.device)

    def _accuracy(self, **measured: Any) -> Accuracy:
        return Accuracy(**measured, decoding=task_as_json(self.task), classes=list(self.task.class_names))

    def _tracer(self, model: Model) -> Tracer:
        return Tracer(self.reference, model, self.val, self.equalized_tensors)

    def _profiles(self, options: ProfileOptions) -> list[Profile]:
        """Returns the engine's profiles, or those that a build would give it."""
        build, plan = self.candidate.build, self.candidate.plan
        if build and build.built:
            return build.profiles
        if plan and plan.input_shapes:
            return profiles_for(self.float_model, options, plan.input_shapes)
        if all(spec.static_shape is not None for spec in self.float_model.inputs):
            return []
        seen: dict[str, list[list[int]]] = {}
        for batch in self.val:
            for name, array in batch.feed.items():
                seen.setdefault(name, []).append(list(array.shape))
        ranges = shape_ranges(seen)
        return profiles_for(self.float_model, options, ranges) if ranges.keys() == seen.keys() else []

    def _estimates(self, goal: Goal, options: SpeedOptions) -> list[TimeEstimate]:
        model, plan = self.candidate.model, self.candidate.plan
        if model is None or plan is None or self.target.runtime != "tensorrt":
            return []
        if self.candidate.own and (estimates := estimates_for_plan(self.float_model, plan, goal, options)):
            return estimates
        specs = specs_for(model, self.val.batch(0).feed)
        return estimates_for(model, specs, read_plan(model, specs), goal, options)

    def _lint(self) -> list[Check]:
        """Lints the candidate. Another tool's file may be meant for another runtime, so it only gets a warning."""
        if self.candidate.model is None:
            return []
        errors = [found for found in lint(self.candidate.model, target=self.target) if found.severity == "error"]
        message = f"The graph follows the rules of target {self.target.name}."
        if errors:
            message = f"Lint finds {counted(len(errors), 'error')}, the first at {errors[0].node}: {errors[0].message}"
        remedy = "`trt-pipeline lint` lists them all."
        return [checked("lint", not errors, message, remedy, len(errors), 0, "fail" if self.candidate.own else "warn")]
