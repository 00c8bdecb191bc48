"""Outputs whose length depends on values. Any noise may change their length and order, so neither is a fault."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.axis_names import meaningless_names
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import attribute, subgraphs
from pipeline.core.graph.operators import NMS, SELECTION_OPS, WEIGHTED_OPS
from pipeline.core.graph.traversal import downstream, producer_chain

DATA_DEPENDENT_SHAPE_OPS = frozenset({NMS, "NonZero", "Compress", "Unique"})


@dataclass(frozen=True)
class Selection:
    """An output whose length along `axis` depends on values."""

    axis: int
    nms_indices: bool = False  # NonMaxSuppression's rows of image, class and anchor; the anchor is not compared
    ranking: bool = False  # TopK's indices, where near ties change places
    is_signal: bool = False  # layers made it, as they make speech, so its order matters

    def comparable(self, *arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns two order-independent arrays of one shape: sorted floats, or counts of each integer."""
        first, second = (np.moveaxis(array, self.axis, -1) for array in arrays)
        if self.ranking:
            return np.ones(first[..., ::2].shape, bool), _holds_its_rank(first, second)
        if first.dtype.kind == "f":
            length = max(first.shape[-1], second.shape[-1])
            return _ranked(first, length), _ranked(second, length)
        first, second = (first[:2], second[:2]) if self.nms_indices else (first, second)
        values = np.union1d(first, second)
        return _counts(first, values), _counts(second, values)


def find_selections(model: Model) -> dict[str, Selection]:
    """Returns the outputs that have exactly one data-dependent axis, and those that are TopK's indices."""
    selected = downstream(model.nodes, starts=lambda node: contains_op(node, DATA_DEPENDENT_SHAPE_OPS))
    # Exporters also use NonZero for index arithmetic: an axis that an input names is no selection.
    given = {dim for spec in model.inputs for dim in spec.shape or () if dim is not None}
    given -= meaningless_names(model)
    generated = downstream(model.nodes, starts=lambda node: node.op_type in WEIGHTED_OPS and node.output[0] in selected)
    signals = generated - downstream(model.nodes, starts=lambda node: contains_op(node, SELECTION_OPS))
    found = {}
    for name in selected.intersection(model.output_names):
        shape = model.specs[name].shape or ()
        axes = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int) and dim not in given]
        source = model.producer.get(producer_chain(model, name, ("Identity", "Cast"))[-1])
        if len(axes) == 1 and source is not None:
            found[name] = Selection(axes[0], nms_indices=source.op_type == NMS, is_signal=name in signals)
    for name in set(model.output_names) - selected:
        tensor = producer_chain(model, name, ("Identity", "Cast"))[-1]
        source = model.producer.get(tensor)
        if source is not None and source.op_type == "TopK" and tensor == source.output[1]:
            found[name] = Selection(attribute(source, "axis", -1), ranking=True)
    return found


def contains_op(node: NodeProto, kinds: Collection[str]) -> bool:
    """Returns whether the node, or any node in its subgraphs, is one of these operators."""
    return node.op_type in kinds or any(contains_op(inner, kinds) for graph in subgraphs(node) for inner in graph.node)


def equal_except_axis(axis: int | None, first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Returns whether two shapes are equal on every axis except `axis`."""
    return len(first) == len(second) and all(size == second[index] for index, size in enumerate(first) if index != axis)


def _ranked(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(-np.sort(-array), [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])])


def _counts(array: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(np.searchsorted(values, array.ravel()), minlength=len(values))


def _holds_its_rank(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """Returns, for the better half of the reference's indices, whether each is at most twice as far down the list."""
    places = range((reference.shape[-1] + 1) // 2)
    return np.stack([(candidate[..., : 2 * place + 2] == reference[..., place, None]).any(-1) for place in places], -1)
