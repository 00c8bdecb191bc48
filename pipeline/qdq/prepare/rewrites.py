"""The rewrites of the float model, in order. A plan lists those that it had, and a replay applies only those."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from pipeline.core.errors import InputError
from pipeline.core.graph.axis_names import with_independent_axes
from pipeline.core.graph.model import Model
from pipeline.core.plan import Reason
from pipeline.qdq.prepare.fold import fold_constants, fold_into_layers
from pipeline.qdq.prepare.matmuls import as_matmuls
from pipeline.qdq.prepare.opset import (
    HALF_AND_FP8_OPSET,
    LAST_OF_TENSORRT_8,
    PER_CHANNEL_OPSET,
    lower_opset,
    raise_opset,
)
from pipeline.qdq.prepare.rnn import unroll
from pipeline.qdq.prepare.to_fp32 import to_fp32
from pipeline.qdq.read.trained import Trained, strip_qdq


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


class Wanted(NamedTuple):
    """What decides whether a new plan gets a rewrite."""

    opset: int = PER_CHANNEL_OPSET
    decompose_rnn: bool = False


def _always(_: Wanted) -> bool:
    return True


def _strip_qdq(prepared: Prepared) -> Prepared:
    model, trained = strip_qdq(prepared.model)
    return replace(prepared, model=model, trained=trained, forced_layers=frozenset(trained.weights))


def _fold_into_layers(prepared: Prepared) -> Prepared:
    return replace(prepared, model=fold_into_layers(prepared.model, keep=prepared.trained.weights))


def _unroll(prepared: Prepared) -> Prepared:
    unrolled = unroll(prepared.model)
    return replace(
        prepared,
        model=unrolled.model,
        kept_float=prepared.kept_float | unrolled.kept_float,
        forced_layers=prepared.forced_layers.union(unrolled.gemms),
        shared_scales=[*prepared.shared_scales, *unrolled.shared_scales],
    )


# Stored plans name these, so a rewrite that would give another graph needs another name.
REWRITES: dict[str, tuple[Rewrite, Callable[[Wanted], bool]]] = {
    "strip-qdq": (_strip_qdq, _always),
    "fp32": (of_model(to_fp32), _always),
    "independent-axes": (of_model(with_independent_axes), _always),
    "opset-13": (of_model(partial(raise_opset, opset=13)), lambda wanted: wanted.opset < HALF_AND_FP8_OPSET),
    "opset-19": (of_model(partial(raise_opset, opset=19)), lambda wanted: wanted.opset >= HALF_AND_FP8_OPSET),
    "fold-constants": (of_model(fold_constants), _always),
    "fold-into-layers": (_fold_into_layers, _always),
    "matmuls": (of_model(as_matmuls), _always),
    "unroll-rnn": (_unroll, lambda wanted: wanted.decompose_rnn),
    "opset-17": (of_model(lower_opset), lambda wanted: wanted.opset == LAST_OF_TENSORRT_8),
}


def prepare(source: Model, decompose_rnn: bool = False, opset: int = PER_CHANNEL_OPSET) -> Prepared:
    """Returns the source with the rewrites that a new plan gets."""
    wanted = Wanted(opset, decompose_rnn)
    return rewritten(source, [name for name, (_, is_for) in REWRITES.items() if is_for(wanted)])


def rewritten(source: Model, names: Iterable[str]) -> Prepared:
    """Returns the source with these rewrites, and records those that changed it."""
    prepared = Prepared(source)
    for name in names:
        if name not in REWRITES:
            raise InputError(f"The plan has the unknown rewrite {name!r}. Restore `rewrites`, or upgrade trt-pipeline.")
        before, prepared = prepared.model, REWRITES[name][0](prepared)
        if prepared.model is not before:
            prepared = replace(prepared, rewrites=(*prepared.rewrites, name))
    return prepared
