"""Simulating candidate models, on this machine or on a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.options import Compute
from pipeline.core.runtime.memo import Measurement, Memo
from pipeline.core.runtime.parallel import over_cluster
from pipeline.core.runtime.progress import track
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.qdq.write.fp16_rounding import with_fp16_rounding
from pipeline.qdq.write.integer_arithmetic import with_integer_arithmetic
from pipeline.quantization.checkpoints import Checkpoints

T = TypeVar("T")
TRIAL = "trial"  # what summaries call a simulation that was reused


@dataclass(frozen=True)
class Simulator:
    """Runs a model as far as it is judged: up to any plugin, and up to `outputs` where those are given."""

    compute: Compute
    outputs: list[str] | None = None
    on_integers: bool = False
    checkpoints: Checkpoints | None = None

    def judged_part(self, model: Model, further_outputs: Sequence[str] = ()) -> Model:
        """Returns the part of the model that is run."""
        return before_plugins(model) if self.outputs is None else model.extract([*self.outputs, *further_outputs])

    def __call__(self, candidate: Model, further_outputs: Sequence[str] = ()) -> Runner:
        """Returns a runner of the judged part."""
        part = self.judged_part(candidate, further_outputs)
        if self.checkpoints is None:
            return self.runner(part)
        return self.checkpoints.resumed(self.runner(self.checkpoints.downstream_part(part)))

    def runner(self, model: Model) -> OnnxRunner:
        """Returns a runner that rounds as an engine would."""
        rounding = with_fp16_rounding(model, before_quantizers=False)
        simulated = with_integer_arithmetic(rounding) if self.on_integers else rounding
        return OnnxRunner(simulated, device=self.compute.device)


@dataclass
class Trials(Generic[T]):
    """Runs a trial on items, unless its result is remembered. `reads` covers all that it reads besides the item."""

    make_trial: Callable[[], Callable[[T], Any]]  # only called if there is anything to run
    reads: object
    memo: Memo
    compute: Compute

    def run(self, items: Sequence[T], label: str) -> list[Any]:
        """Returns each item's result, as JSON values."""
        known = {item: self.memo.load(TRIAL, [self.reads, item]) for item in items}
        results = {item: found.value for item, found in known.items() if found is not None}
        if missing := [item for item in known if item not in results]:
            running = over_cluster(self._trial, missing, self.compute.scheduler if len(missing) > 1 else None)
            for item, result in zip(missing, track(running, label, len(missing)), strict=True):
                self.memo.store(TRIAL, [self.reads, item], Measurement(result, {}))
                results[item] = result
        return [results[item] for item in items]

    @cached_property
    def _trial(self) -> Callable[[T], Any]:
        return self.make_trial()
