"""Measuring candidates against the float model on the calibration data, with each result remembered."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.files import hash_values
from pipeline.core.graph.layer import multiply_adds
from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.memory import release_memory
from pipeline.core.options import Compute, TaskHints
from pipeline.core.plan import Plan
from pipeline.core.runtime.memo import CacheEntry, Memo
from pipeline.core.runtime.parallel import over_cluster
from pipeline.core.runtime.progress import track
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.runtime.shapes import specs_for
from pipeline.core.samples import Source
from pipeline.data.array_cache import CachedRunner
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.write.render import as_computed, render
from pipeline.quantization.simulator import FloatActivations, Simulator
from pipeline.tasks.outputs.selections import outputs_before_selection
from pipeline.tasks.recognition.decide import task_for
from pipeline.tasks.task import Task
from pipeline.verify.measure.judge import Judge, Judgement

# Threshold probes run on as many samples as cost this many multiply-adds, within the bounds. All are chosen to bound
# the time: a nano detector gets 12 samples, and only small models get more.
PROBE_MACS, FEWEST_PROBE_SAMPLES, MOST_PROBE_SAMPLES = 4e9, 12, 64
LARGE_MODEL_MACS, LARGE_MODEL_SAMPLES = 1.5e10, 8  # its tensors hold as many values on fewer samples
# From this many multiply-adds a layer, integer GEMMs save more than their further nodes cost. Measured roughly.
INTEGER_MACS = 5e6
TRIAL = "trial"  # what summaries call a simulation that was reused
Block = tuple[str, ...]  # neighbouring quantizers or fusion groups, which are probed together
T = TypeVar("T")
R = TypeVar("R", float, tuple[float, float])


@dataclass
class Evaluator:
    """It knows no goal, so the plans for several types and GPUs share it."""

    source: Model  # as the user gave it
    model: Model  # with its rewrites
    data: Source  # all calibration samples
    hints: TaskHints
    compute: Compute
    memo: Memo
    _budget_judge: tuple[Source, Judge] | None = None

    @cached_property
    def specs(self) -> Specs:
        """Every tensor's shape, for one feed."""
        return specs_for(self.model, self.data.spread(1).batch(0).feed)

    @cached_property
    def macs(self) -> dict[str, int]:
        return {node.name: multiply_adds(node, self.specs) for node in self.model.nodes}

    @property
    def probe_samples(self) -> int:
        """How many samples a quick trial runs."""
        macs = max(sum(self.macs.values()), 1)
        if macs > LARGE_MODEL_MACS:
            return LARGE_MODEL_SAMPLES
        return int(np.clip(PROBE_MACS / macs, FEWEST_PROBE_SAMPLES, MOST_PROBE_SAMPLES))

    @cached_property
    def probe_judge(self) -> Judge:
        """Scores candidates on a few samples."""
        return self.judge_on(self.data.spread(self.probe_samples))

    @cached_property
    def reference(self) -> CachedRunner:
        """The float model's judged outputs, which are computed once."""
        return CachedRunner(self._float_runner)

    @cached_property
    def _float_runner(self) -> OnnxRunner:
        return OnnxRunner(self.simulator.judged_part(self.source), device=self.compute.device)

    @cached_property
    def key(self) -> str:
        """A hash of what every measurement reads: the model before and after its rewrites, the samples, the device."""
        return hash_values(self.source.digest, self.model.digest, self.data.fingerprint(), self.compute.digest())

    @cached_property
    def simulator(self) -> Simulator:
        """Runs candidates as far as the last tensors that change smoothly with noise."""
        outputs = outputs_before_selection(before_plugins(self.source)) if self.hints.decoder is None else None
        is_kept = outputs is not None and all(name in self.model.producer for name in outputs)
        layers = [macs for macs in self.macs.values() if macs]
        on_integers = self.compute.device == "cpu" and sum(layers) >= INTEGER_MACS * len(layers)
        return Simulator(self.compute, outputs if is_kept else None, on_integers)

    @cached_property
    def task(self) -> Task:
        """How the judged outputs are read, decided once from all calibration samples."""
        model, runner = self.simulator.judged_part(self.source), self.reference
        if self.simulator.outputs is None:
            return task_for(model, runner, self.data, self.hints)
        try:
            return task_for(model, runner, self.data, replace(self.hints, layout=None))
        except InputError:  # the user's hints are about the model's own outputs
            return task_for(model, runner, self.data, replace(self.hints, layout=None, task="raw"))

    def judge_on(self, samples: Source) -> Judge:
        """Returns a judge of candidates on these samples."""
        return Judge(self.simulator.judged_part(self.source), self.reference, samples, self.task)

    def simulator_from(self, base: Model, samples: Source) -> Simulator:
        """Returns a simulator for trials that leave the first layers of this float model as they are."""
        self.free_memory()
        batches = samples.batch_count
        activations = FloatActivations(self.simulator.judged_part(base), self.macs, self.specs, batches, self.compute)
        activations.record(samples)
        release_memory()
        return replace(self.simulator, activations=activations)

    def trial_key(self, name: object, plan: Plan, *fits: Fitted) -> list[object]:
        """Returns all that a simulation of this plan reads."""
        return [name, self.key, self.hints.digest(), plan.decisions_digest(), [each.digest() for each in fits]]

    def trial(self, name: object, plan: Plan, fits: Sequence[Fitted], measure: Callable[[], Any]) -> Any:
        """Returns what `measure` finds for this plan, or what it found earlier."""
        return self.memo.value(TRIAL, self.trial_key(name, plan, *fits), measure)

    def simulation(self, plan: Plan, fits: Sequence[Fitted], data: Source) -> Callable[[int], Judgement]:
        """Returns a function that judges a plan on the first samples, of a growing number. The fits take turns."""
        key = self.trial_key(["budget", data.fingerprint()], plan, *fits)

        @cache
        def scorer() -> Callable[[int], Judgement]:
            if self._budget_judge is None or self._budget_judge[0] is not data:
                self._budget_judge = None
                self.free_memory()
                self._budget_judge = data, self.judge_on(data)
            runners = []
            for fitted in fits:
                runners.append(self.simulator(as_computed(render(self.model, plan, fitted), plan)))
            return self._budget_judge[1].scorer(runners)

        def judge(samples: int) -> Judgement:
            samples = min(samples, len(data))
            return Judgement.from_json(self.memo.value(TRIAL, [key, samples], lambda: asdict(scorer()(samples))))

        return judge

    def free_memory(self) -> None:
        """Drops the feeds that the probe judge holds, and the float model's session."""
        vars(self).pop("probe_judge", None)
        self._float_runner.close()
        release_memory()


@dataclass
class Trials(Generic[T]):
    """Runs a trial on items, unless its result is remembered. `reads` covers all that it reads besides the item."""

    make_trial: Callable[[], Callable[[T], Any]]  # only called if there is anything to run
    reads: object
    memo: Memo
    compute: Compute

    def run(self, items: Sequence[T], label: str) -> list[Any]:
        """Returns each item's result, as JSON values."""

        def measure(missing: list[T]) -> Iterator[tuple[T, CacheEntry]]:
            running = over_cluster(self._trial, missing, self.compute.scheduler if len(missing) > 1 else None)
            for item, result in zip(missing, track(running, label, len(missing)), strict=True):
                yield item, CacheEntry(result, {})

        results = self.memo.many(TRIAL, {item: [self.reads, item] for item in items}, measure)
        return [results[item].value for item in items]

    @cached_property
    def _trial(self) -> Callable[[T], Any]:
        return self.make_trial()


def halve_the_worst(blocks: dict[Block, R], measure: Callable[[list[Block]], Sequence[R]], times: int) -> None:
    """Replaces the block with the largest result by its halves and theirs, this many times. Single names stay."""
    for _ in range(times):
        divisible = [block for block in blocks if len(block) > 1]
        if not divisible:
            return
        worst = max(divisible, key=blocks.__getitem__)
        del blocks[worst]
        halves = [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
        blocks.update(zip(halves, measure(halves), strict=True))
