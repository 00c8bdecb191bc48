"""Building and checking one graph's engine, with nothing but what deploy.json names."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from pipeline.build import layer_list
from pipeline.build.inspector import engine_information
from pipeline.build.job import BuildJob
from pipeline.core.engine import BACKEND_TITLES, Backend
from pipeline.core.errors import InputError
from pipeline.core.files import hash_file
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import hash_external_data
from pipeline.core.graph.traversal import plugin_dependent
from pipeline.core.locations import located
from pipeline.core.options import Compute, DataOptions, EngineOptions
from pipeline.core.output_folder import DEPLOY, PLAN
from pipeline.core.plan import Plan
from pipeline.core.runtime.fixed_noise import noise_dependent
from pipeline.core.runtime.progress import log, track
from pipeline.core.samples import Arrays, Source
from pipeline.core.wording import counted
from pipeline.execution.runner import EngineRunner
from pipeline.execution.shapes import Point, any_covers, feeds_at, shapes_at, shapes_of
from pipeline.qdq.read.as_plan import read_plan
from pipeline.qdq.write.render import as_computed
from pipeline.release.acceptance import Acceptance
from pipeline.release.deployment import Interface
from pipeline.served.graph import served_plan
from pipeline.serving.modalities import modality_of
from pipeline.serving.opening import OpenedRelease, stored_task
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.outputs.selections import find_selections
from pipeline.tasks.task import Task
from pipeline.verify.engine.audit import audit
from pipeline.verify.engine.engine_checks import EngineChecks
from pipeline.verify.engine.engine_error import Comparison
from pipeline.verify.engine.on_gpu import check_engine, comparison_for, time_against_fp16
from pipeline.verify.engine.without_float_model import ScoreRecorder, at_any_score, score_drift, unquantized


@dataclass
class EngineTrial:
    """The model or the served graph of a release or an export, on this machine."""

    release: OpenedRelease
    interface: Interface
    options: EngineOptions
    compute: Compute
    val: Path | None
    data: DataOptions

    def build(self, backend: Backend, engine: Path) -> Acceptance:
        """Builds with the release's own profiles, and audits the layers."""
        log.info("Building %s with %s", self.interface.model, BACKEND_TITLES[backend])
        job = BuildJob(self._model, self._plan, backend, self.options.builder)
        built = job.build(self.interface.profiles, engine).result
        record = self.record_of(engine)
        record.builder, record.audit = built.builder, audit(self._plan, self._model, built.layers)
        if not record.audit.passed:
            record.failures.append(f"The audit says {record.audit.summary()}.")
        return record

    def inspect(self, runner: EngineRunner) -> Acceptance:
        """Audits another tool's engine, as far as it lists its layers."""
        record = self.record_of(runner.path)
        names = {*runner.input_names, *runner.output_names}
        if names != self.interface.tensor_names:
            wanted = sorted(self.interface.tensor_names)
            record.failures.append(f"It is another model's engine: it has {sorted(names)}, not {wanted}.")
            return record
        layers = layer_list.from_inspector(engine_information(runner.runtime, runner.engine))
        audited = audit(self._plan, self._model, layers)
        if audited.status == "unknown":
            record.notes.append("Its layers were not audited. Build it with --profilingVerbosity=detailed for that.")
            return record
        record.audit = audited
        if not audited.passed:
            record.failures.append(f"The audit says {audited.summary()}.")
            record.wrong_engines.append(record.engine_sha256)
        return record

    def execute(self, runner: EngineRunner, record: Acceptance, timed: bool) -> None:
        """Compares the engine with its simulation, and adds the result to its record."""
        reference, simulated = unquantized(self._model), as_computed(self._model, self._plan)
        task = stored_task(self.release, self.interface) or Task()
        task = at_any_score(replace(task, selections=find_selections(self._model)))
        modality = modality_of(self.release.deployment, self.interface)
        if self.val:
            source = modality.given_data(self.val, self._model, self.data)
            record.data = f"{counted(len(source), 'sample')} of --val"
        else:
            source = modality.generated_data()
            record.data = "generated inputs"
        comparison = comparison_for(reference, simulated, task, self.options, self.compute)
        checks = check_engine(runner, reference, comparison, source, self.options)
        drift = _check_each_sample(checks, runner, comparison, source, is_generated=self.val is None)
        if timed and not checks.engine_faults and not drift:
            time_against_fp16(checks, runner, self._plan, reference, source, self.options)
        record.evidence, record.engine_checks = "executed", checks
        record.failures += checks.engine_faults
        if drift:
            record.failures.append(drift)
        if record.failures:
            record.wrong_engines.append(record.engine_sha256)
        record.failures += self._uncovered(runner)
        record.notes += checks.notes
        if timed and not record.failures and not checks.fast_enough:
            measured = f"{checks.speedup:.2f} times FP16's speed" if checks.speedup else "a speed that is unknown"
            record.failures.append(f"It runs at {measured}, and --min-speedup is {checks.min_speedup:g}.")
        if set(reference.output_names) <= plugin_dependent(reference) | noise_dependent(reference):
            record.evidence = "built"  # as in the gate: the outputs were checked only for NaN
        elif not record.failures:
            _refuse_blind_comparison(checks, record)

    def _uncovered(self, runner: EngineRunner) -> list[str]:
        """Returns the shapes that the release was gated for and the engine cannot take."""
        if self._plan.target.runtime != "tensorrt":  # the DLA has its opt shapes alone
            return []
        found = []
        for profile in self.interface.whole_profiles():
            for point in ("min", "max"):
                shapes = shapes_at(profile, point)
                if not any_covers(runner.profiles, shapes):
                    found.append(f"It does not take {shapes}, which deploy.json's profiles include.")
        return found

    @cached_property
    def _model(self) -> Model:
        model = self.release.model_of(self.interface)
        if model is None:
            raise InputError(
                f"{self.release.folder} lacks {self.interface.model}, which `accept` needs. Copy it there."
            )
        return model

    @cached_property
    def _plan(self) -> Plan:
        plan = self.release.plan
        if plan is None and "TensorRT 8.6" in (self.release.deployment.planned_for or ""):
            raise InputError(
                f"{self.release.folder} lacks its {PLAN}, which holds the precisions for TensorRT 8.6. Copy it there."
            )
        return served_plan(plan, self._model) if plan else read_plan(self._model)

    def record_of(self, engine: Path) -> Acceptance:
        """Returns the record of an engine that has failed nothing yet."""
        name = str(self.interface.model)
        path = located(self.release.folder, name)
        return Acceptance(
            verdict="pass",
            evidence="built",
            model={name: hash_file(path), DEPLOY: hash_file(self.release.folder / DEPLOY), **hash_external_data(path)},
            engine_sha256=hash_file(engine),
            settings=self.release.deployment.settings,
        )


def _check_each_sample(
    checks: EngineChecks, engine: EngineRunner, comparison: Comparison, source: Source, is_generated: bool
) -> str | None:
    """Runs all the data, since the profiles' shapes show only its first samples. Returns any drift of scores."""
    feeds: Iterable[Arrays] = (batch.feed for batch in track(source, "Comparing", source.batch_count))
    shapes = shapes_of(source.batch(0).feed)
    task, simulation = comparison.task, comparison.simulation
    has_scores = isinstance(task, Detect) and set(task.decoded) <= set(engine.output_names)
    if is_generated and not has_scores:
        return None
    if is_generated:  # they are single rows, which a fixed batch does not take
        shapes = shapes_at(engine.profiles[0], "opt")
        rows = next(iter(shapes.values()))[0]
        feeds = islice(feeds_at(source, shapes), max(len(source) // rows, 1))
    point = Point(0, "data's", shapes)
    if not has_scores or simulation is None:
        checks.shapes.append(comparison.at(point, engine.infer, feeds))
        return None
    expected, given = ScoreRecorder(simulation, task), ScoreRecorder(engine, task)
    checks.shapes.append(replace(comparison, simulation=expected).at(point, given.infer, feeds))
    return score_drift(expected, given)


def _refuse_blind_comparison(checks: EngineChecks, record: Acceptance) -> None:
    """Raises InputError where no engine could have failed: nothing was compared, or rounding alone drowns it."""
    if all(split.blame == "quantization" for split in checks.compared):
        raise InputError(
            f"On {record.data}, a wrong engine could not be told from a right one. "
            f"Give data like that of production as --val. {' '.join(checks.notes[:1])}".rstrip()
        )
