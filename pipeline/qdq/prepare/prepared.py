"""The float model as plans see it, and the form of a rewrite that leads there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pipeline.core.graph.model import Model
from pipeline.core.plan import Reason
from pipeline.qdq.read.trained import Trained


@dataclass(frozen=True)
class Prepared:
    """The rewritten float model, with the constraints on placement that its rewrites gave."""

    model: Model
    rewrites: tuple[str, ...] = ()
    trained: Trained = field(default_factory=Trained)
    kept_float: dict[str, Reason] = field(default_factory=dict)
    forced_layers: frozenset[str] = frozenset()  # to quantize, whatever their size or position
    shared_scales: list[Sequence[str]] = field(default_factory=list)


# It keeps the model's function and interface. A node or tensor that keeps its name keeps its values.
Rewrite = Callable[[Prepared], Prepared]


def of_model(change: Callable[[Model], Model]) -> Rewrite:
    """Returns a rewrite that puts no constraint on placement."""
    return lambda prepared: replace(prepared, model=change(prepared.model))
