"""Finding the nodes that need more digits than FP16 has, which their range does not show."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

from pipeline.core.model import Model
from pipeline.core.plan import Plan
from pipeline.core.progress import log
from pipeline.core.recipe import Recipe
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.half import widen_node
from pipeline.qdq.render import render, render_in_fp32
from pipeline.search.trials import simulation, with_own_nodes
from pipeline.verify.judge import Judge

CHANCE = 1.5  # two roundings of one model differ by less than this factor in error


def widen_imprecise(model: Model, plan: Plan, fitted: Fitted, judge: Judge, recipe: Recipe) -> None:
    """If FP16 costs the budget, one stretch of nodes goes to FP32. Bisection finds its end, then its start."""
    names = [name for name, node in plan.nodes.items() if node.precision == "fp16" or node.quantized]

    @cache
    def error_in_fp32() -> float:
        return judge.score(simulation(render_in_fp32(model, plan, fitted), recipe)).error

    def suffices(wide: Sequence[str]) -> bool:
        trial = with_own_nodes(plan)
        _widen(trial, wide)
        found = judge.score(simulation(render(model, trial, fitted), recipe))
        return found.meets(recipe) or found.error <= CHANCE * error_in_fp32()

    if suffices(()):
        return
    end = bisect_left(range(len(names)), True, key=lambda count: suffices(names[:count]))
    start = bisect_left(range(1, end), True, key=lambda first: not suffices(names[first:end]))
    log.info("FP16 is too coarse from %s to %s, which stay FP32", names[start], names[end - 1])
    # ONNX Runtime skips a Cast before an operator that it has only in FP32, and TensorRT need not.
    readers = (
        reader for name in names[start:end] for tensor in model.node[name].output for reader in model.consumers(tensor)
    )
    _widen(plan, [*names[start:end], *(reader.name for reader in readers)])


def _widen(plan: Plan, names: Sequence[str]) -> None:
    for name in names:
        widen_node(plan.nodes[name], "imprecise", "in FP16, the nodes around here cost the accuracy budget")
