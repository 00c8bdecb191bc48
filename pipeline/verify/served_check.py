"""Judging the served graph and its engine, on the path that `predict` takes."""

from dataclasses import dataclass
from functools import cached_property

from pipeline.core.graph.model import Model
from pipeline.core.options import GateLimits
from pipeline.core.plan import Plan
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.core.samples import Arrays, Source
from pipeline.core.sqnr import decibels
from pipeline.data.file_source import with_preprocessing
from pipeline.data.preprocess import Preprocessing
from pipeline.execution.runner import EngineRunner
from pipeline.qdq.write.render import as_computed
from pipeline.served.graph import ServedGraph, with_first_step
from pipeline.verify.engine.engine_checks import EngineChecks
from pipeline.verify.engine.engine_error import Comparison
from pipeline.verify.engine.on_gpu import check_shapes
from pipeline.verify.engine.without_float_model import at_any_score
from pipeline.verify.gate.accuracy_checks import accuracy_checks
from pipeline.verify.measure.compare import evaluate
from pipeline.verify.measure.evaluation import Evaluation
from pipeline.verify.verification import Verification

# Chosen: the same nodes get the same values, so a few samples show whether the two graphs are one computation.
COMPARED_SAMPLES = 8
LEAST_SQNR = 40.0  # chosen: room for a last bit of FP16 in a copied node


@dataclass(frozen=True)
class _PreparedOnTheHost:
    """A model that takes the served graph's pixels, once NumPy has scaled them."""

    runner: Runner
    own: Preprocessing
    pixels: Preprocessing

    @property
    def label(self) -> str:
        return self.runner.label

    def infer(self, feed: Arrays) -> Arrays:
        return self.runner.infer(self.own.feed_from(self.pixels, feed))


@dataclass
class ServedGraphCheck:
    """A served graph beside the candidate that it was made from. `data` is prepared for the candidate."""

    job: Verification
    served: ServedGraph
    plan: Plan
    data: Source

    def why_graph_differs(self) -> str | None:
        """Returns how the served graph's results differ from the judged model's, or None if they are the same."""
        assert self.job.simulated is not None
        reference = self._taking_pixels(self.job.simulator(self._with_first_step(self.job.simulated)))
        few = self._data.spread(COMPARED_SAMPLES)
        evaluation = evaluate(reference, {"served": self._simulation}, few, self.served.task)["served"]
        if evaluation.faults:
            return evaluation.faults[0]
        worst = min(evaluation.outputs, key=lambda output: output.sqnr, default=None)
        if worst and worst.sqnr < LEAST_SQNR:
            return f"Its {worst.label} is at {decibels(worst.sqnr)} against the judged model's."
        return None

    def judge_engine(self, engine: EngineRunner, limits: GateLimits) -> tuple[Evaluation, str | None]:
        """Returns the served engine's accuracy on all the data, and the first check that it fails."""
        float_model = self._with_first_step(self.job.reference)
        reference = self._taking_pixels(OnnxRunner(float_model, device=self.job.options.compute.device))
        checks = EngineChecks(runner=engine.label)
        check_shapes(
            checks,
            engine,
            Comparison(reference, self._simulation, at_any_score(self.served.task), limits.min_sqnr),
            self._data,
        )
        evaluation = evaluate(reference, {"served": engine}, self._data, self.served.task)["served"]
        failed = [check.message for check in accuracy_checks(evaluation, limits) if check.status == "fail"]
        return evaluation, next(iter([*checks.engine_faults, *failed]), None)

    @cached_property
    def _own(self) -> Preprocessing | None:
        return getattr(self.data, "preprocessing", None)

    @cached_property
    def _data(self) -> Source:
        pixels = self.served.preprocessing
        return with_preprocessing(self.data, pixels) if pixels else self.data

    @cached_property
    def _simulation(self) -> Runner:
        model = self.served.model
        return self.job.simulator(as_computed(model, self.plan) if self.job.candidate.own else model)

    def _with_first_step(self, model: Model) -> Model:
        """Returns the model with every anchor decoded, and nothing else of the served graph's."""
        return with_first_step(model, self._own, self.job.task, self.data.batch(0).feed, late=False)[0]

    def _taking_pixels(self, runner: Runner) -> Runner:
        pixels = self.served.preprocessing
        return _PreparedOnTheHost(runner, self._own, pixels) if self._own and pixels else runner
