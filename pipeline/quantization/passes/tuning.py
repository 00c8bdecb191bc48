"""--tune: timing the best few plans on this machine's GPU, and keeping the fastest that meets the budget."""

import heapq
from contextlib import ExitStack
from dataclasses import dataclass, replace

from pipeline.build.backend_choice import choose_backend
from pipeline.build.job import BuildJob, temporary_engine
from pipeline.build.profiles import profiles_for
from pipeline.build.runners import RUNNERS
from pipeline.core.engine import Backend
from pipeline.core.errors import InputError, MachineError
from pipeline.core.options import BackendOptions, EngineOptions, ProfileOptions, SearchBudget
from pipeline.core.plan import Plan, Reason
from pipeline.core.runtime.progress import track
from pipeline.core.speed_records import TriedPlan
from pipeline.core.target import Target
from pipeline.core.wording import counted
from pipeline.execution import machine
from pipeline.execution.timing import load_opt_feed, measure_latency
from pipeline.qdq.write.render import render
from pipeline.quantization.passes.budget import record_judgement
from pipeline.quantization.state import Pass, QuantizationState
from pipeline.speed.estimator import runs_of

RIVALS = 3  # chosen: each costs one engine build
MEASURED_SLOWER: Reason = ("slower", "measured to be slower when quantized")


@dataclass(frozen=True)
class Tuning(Pass):
    """Times the plan, the next best by the estimate, and the same model with nothing quantized."""

    needs = ("fallback", "precisions")
    gives = ("precisions",)
    enters_bodies = False

    tune: bool
    budget: SearchBudget
    choice: BackendOptions
    shapes: ProfileOptions
    engines: EngineOptions

    @property
    def enabled(self) -> bool:
        return self.tune

    def applies(self, state: QuantizationState) -> bool:
        return True

    def run(self, state: QuantizationState) -> None:
        plan, moves = state.plan, _alternatives(state)
        times = self._time(state, [state.as_shipped(plan.with_floats(groups)) for groups in moves.values()])
        assert plan.trade_off is not None  # --tune is refused for other targets
        for (label, groups), measured in zip(moves.items(), times, strict=True):
            estimated = state.record_trial(label, plan.with_floats(groups))
            plan.trade_off.add(TriedPlan(label=label, estimated_ms=estimated, measured_ms=measured))
        for _, label in sorted(zip(times, moves, strict=True)):
            trial = plan.with_floats(moves[label])
            if 0 < trial.int8_share < self.budget.min_int8 <= plan.int8_share:
                continue
            found = state.judge(trial) if moves[label] and plan.search else state.judgement
            state.record_trial(label, trial, found)
            if found is None or found.meets(self.budget):
                plan.move_to_float(dict.fromkeys(moves[label], MEASURED_SLOWER))
                if found and plan.search:
                    record_judgement(state, found, self.budget, plan.search.steps, plan.search.stopped)
                return

    def _time(self, state: QuantizationState, plans: list[Plan]) -> list[float]:
        """Returns each plan's median milliseconds. The engines take turns."""
        backend = tuning_backend(self.choice, self.engines, state.plan.target)
        profiles = profiles_for(state.model, self.shapes, state.plan.input_shapes)[:1]
        with ExitStack() as stack:
            engines = []
            for plan in track(plans, "Building engines to time", len(plans)):
                job = BuildJob(render(state.model, plan, state.fitted), plan, backend, self.engines.builder)
                engines.append(stack.enter_context(temporary_engine(job, profiles, self.engines)))
                rows = load_opt_feed(engines[-1], state.evaluator.data)
            assert state.plan.trade_off is not None
            state.plan.trade_off.measured_on = f"{engines[0].label}, batch {rows}"
            return [each.median_ms for each in measure_latency(engines, rows)]


def tuning_backend(choice: BackendOptions, engines: EngineOptions, target: Target) -> Backend:
    """Returns the builder whose engines this machine can time. Raises MachineError if there is none."""
    if choice.backend == "simulate":
        raise InputError("--tune times engines, and --backend simulate builds none. Drop one of the two.")
    gpu = machine.find_gpu()
    if lacking := gpu if isinstance(gpu, str) else RUNNERS[engines.runner].lacking():
        raise MachineError(f"--tune cannot time engines: {lacking}. Without it, the plan is made by estimate.")
    backend, _ = choose_backend(replace(choice, require="executed"), target)
    assert backend is not None  # `require` makes it raise instead
    return backend


def _alternatives(state: QuantizationState) -> dict[str, list[str]]:
    """Returns, by label, the further groups in float of each plan to time. More float needs no new fitting."""
    plan = state.plan
    everything = plan.movable_groups
    times = {tuple(run): state.estimator.milliseconds(plan.with_floats(run)) for run in runs_of(plan)}
    # The best run of each length: single layers alone would differ by less than the timing noise.
    by_length = {
        len(run): list(run) for run in sorted(times, key=lambda run: -times[run]) if len(run) < len(everything)
    }
    long_enough = [run for run in by_length.values() if len(run) >= len(everything) / 16]
    rivals = heapq.nsmallest(RIVALS, long_enough, key=lambda run: times[tuple(run)])
    moves: dict[str, list[str]] = {"as planned": []}
    moves.update({f"{counted(len(run), 'more group')} in float": run for run in rivals})
    return moves | ({f"plain {plan.float_type.upper()}": everything} if everything else {})
