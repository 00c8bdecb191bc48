"""Measuring candidate models against the float one, here or on a cluster."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from pipeline.core.model import Model
from pipeline.core.parallel import over_cluster
from pipeline.core.progress import track
from pipeline.core.recipe import Recipe
from pipeline.core.runner import OnnxRunner, before_plugins

T = TypeVar("T")
R = TypeVar("R")


def simulation(model: Model, recipe: Recipe) -> OnnxRunner:
    return OnnxRunner(before_plugins(model), device=recipe.device)


def run_trials(trial: Callable[[T], R], items: Sequence[T], label: str, recipe: Recipe) -> list[R]:
    return list(track(over_cluster(trial, items, recipe.scheduler), label, len(items)))
