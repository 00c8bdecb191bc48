"""Finding the quantized layers that would run faster in float, once the reformats around them are counted."""

from collections.abc import Iterator

from pipeline.core.plan import Plan
from pipeline.speed.estimator import Estimator

# Trials x the model's nodes, chosen to bound the time. A nano detector is tried layer by layer, a large graph in runs.
NODES_TRIED = 100_000
FEWEST_RUNS = 4


def slow_groups(plan: Plan, estimator: Estimator, least_share: float = 0) -> list[str]:
    """Returns the fusion groups whose move to float lowers the estimate, leaving `least_share` quantized."""
    moved: dict[str, None] = {}
    best = estimator.milliseconds(plan)
    for run in runs_of(plan):
        if moved.keys() >= set(run):
            continue
        trial = plan.with_floats([*moved, *run])
        if trial.int8_share >= least_share and (ms := estimator.milliseconds(trial)) < best:
            best = ms
            moved.update(dict.fromkeys(run))
    return list(moved)


def runs_of(plan: Plan) -> Iterator[list[str]]:
    """Yields runs of neighbouring quantized groups, shortest first. A run pays for two borders, however long it is."""
    groups = plan.movable_groups
    most_runs = max(NODES_TRIED / len(plan.nodes) / 2, FEWEST_RUNS)
    size = 1
    while size < 2 * len(groups):
        starts = range(0, len(groups), size)
        for start in starts if len(starts) <= most_runs else starts[:1]:  # the first layers gain least from INT8
            yield groups[start : start + size]
        size *= 2
