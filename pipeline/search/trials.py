"""Measuring candidate models against the float one, here or on a cluster."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from pipeline.core.model import Model
from pipeline.core.parallel import over_cluster
from pipeline.core.plan import Plan
from pipeline.core.progress import track
from pipeline.core.recipe import Recipe
from pipeline.core.runner import OnnxRunner, before_plugins

T = TypeVar("T")
R = TypeVar("R")


def simulation(model: Model, recipe: Recipe) -> OnnxRunner:
    return OnnxRunner(before_plugins(model), device=recipe.device)


def with_own_nodes(plan: Plan) -> Plan:
    """A copy whose precisions can be changed."""
    return plan.model_copy(update={"nodes": {name: node.model_copy() for name, node in plan.nodes.items()}})


def run_trials(trial: Callable[[T], R], items: Sequence[T], label: str, recipe: Recipe) -> list[R]:
    return list(track(over_cluster(trial, items, recipe.scheduler), label, len(items)))
