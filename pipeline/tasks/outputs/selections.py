"""Outputs whose rows are selected by their values. Any noise may change their number and order, which is no fault."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.axis_names import meaningless_names
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import attribute, reads, subgraphs
from pipeline.core.graph.operators import (
    DATA_DEPENDENT_SHAPE_OPS,
    IDENTITY_OPS,
    NMS,
    PRODUCT_OPS,
    SELECTION_OPS,
    SUMMARIZING_OPS,
    WEIGHTED_OPS,
)
from pipeline.core.graph.traversal import downstream, producer_chain, upstream, value_reads


class Ranking(NamedTuple):
    """A TopK, as the outputs behind it need it."""

    node: str
    length: int | None  # K, if it is fixed
    rank: int  # of its tensors


@dataclass(frozen=True)
class Selection:
    """An output whose length along `axis` depends on values, or whose order does, behind a TopK along that axis."""

    axis: int
    nms_indices: bool = False  # NonMaxSuppression's rows of image, class and anchor; the anchor is not compared
    ranking: Ranking | None = None
    is_signal: bool = False  # layers made it, as they make speech, so its order matters

    @property
    def varies_in_length(self) -> bool:
        """Whether the number of rows depends on values. A TopK's does not."""
        return self.ranking is None

    @property
    def lists_the_batch(self) -> bool:
        """Whether the rows of all samples are in one list, without a batch axis."""
        return self.varies_in_length and self.axis == 0

    def comparable(self, reference: np.ndarray, candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns two order-independent arrays of one shape: sorted floats, or counts of each integer."""
        first, second = np.moveaxis(reference, self.axis, -1), np.moveaxis(candidate, self.axis, -1)
        if first.dtype.kind == "f":
            length = max(first.shape[-1], second.shape[-1])
            return _ranked(first, length), _ranked(second, length)
        if self.nms_indices:
            first, second = first[:2], second[:2]
        values = np.union1d(first, second)
        return _counts(first, values), _counts(second, values)


def find_selections(model: Model) -> dict[str, Selection]:
    """Returns the outputs that have exactly one data-dependent axis, and those that have a TopK's rows."""
    selected = downstream(model.nodes, starts=lambda node: contains_op(node, DATA_DEPENDENT_SHAPE_OPS))
    # Exporters also use NonZero for index arithmetic: an axis that an input names is no selection.
    given: set[int | str | None] = set()
    for spec in model.inputs:
        given.update(spec.shape or ())
    given -= {None, *meaningless_names(model)}
    generated = downstream(model.nodes, starts=lambda node: node.op_type in WEIGHTED_OPS and node.output[0] in selected)
    signals = generated - downstream(model.nodes, starts=lambda node: contains_op(node, SELECTION_OPS))
    found = {}
    for name in selected.intersection(model.output_names):
        shape = model.specs[name].shape or ()
        axes = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int) and dim not in given]
        source = model.producer.get(producer_chain(model, name, IDENTITY_OPS)[-1])
        if len(axes) == 1 and source is not None:
            found[name] = Selection(axes[0], nms_indices=source.op_type == NMS, is_signal=name in signals)
    ranked = _behind_top_k(model)
    for name in ranked.keys() & set(model.output_names) - found.keys():
        ranking, sizes = ranked[name].ranking, model.specs[name].static_shape
        if ranking and (sizes is None or ranking.length is None or ranking.length in sizes):
            found[name] = ranked[name]
    return found


def _behind_top_k(model: Model) -> dict[str, Selection]:
    """Returns the tensors that still have the rows of a TopK, each with the last such node."""
    found: dict[str, Selection] = {}
    order: list[Selection] = []
    for node in model.nodes:
        if node.op_type == "TopK":
            order.append(_of_top_k(model, node))
            found.update(dict.fromkeys(node.output, order[-1]))
            continue
        sources = [found[name] for name in value_reads(node) if name in found]
        if sources:
            last = max(sources, key=order.index)
            if _keeps_rows(model, node, last):
                found.update(dict.fromkeys(filter(None, node.output), last))
    return found


def _of_top_k(model: Model, node: NodeProto) -> Selection:
    shape = model.specs[node.output[0]].shape or (None, None)
    axis = attribute(node, "axis", -1) % len(shape)
    length = shape[axis]
    if len(node.input) > 1 and node.input[1] in model.weights:
        length = int(model.weights[node.input[1]].item())
    return Selection(axis, ranking=Ranking(node.name, length if isinstance(length, int) else None, len(shape)))


def _keeps_rows(model: Model, node: NodeProto, selection: Selection) -> bool:
    """Returns whether the rows outlive the node. A mixture of experts sums them up, and its result has an order."""
    if node.op_type.startswith("Scatter"):
        return False
    if not (node.op_type.startswith(("Reduce", "Global", "Arg")) or node.op_type in PRODUCT_OPS):
        return True
    length = selection.ranking.length if selection.ranking else None
    return length is not None and length in (model.specs[node.output[0]].shape or ())


def contains_op(node: NodeProto, kinds: Collection[str]) -> bool:
    """Returns whether the node, or any node in its subgraphs, is one of these operators."""
    if node.op_type in kinds:
        return True
    for graph in subgraphs(node):
        if any(contains_op(inner, kinds) for inner in graph.node):
            return True
    return False


def equal_except_axis(axis: int | None, first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Returns whether two shapes are equal on every axis except `axis`."""
    return len(first) == len(second) and all(size == second[index] for index, size in enumerate(first) if index != axis)


def _ranked(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(-np.sort(-array), [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])])


def _counts(array: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(np.searchsorted(values, array.ravel()), minlength=len(values))


def outputs_before_selection(model: Model) -> list[str] | None:
    """Returns the model's outputs, with the dense tensors in place of those selected. None if it selects nothing."""
    layer_inputs: list[str] = []
    for node in model.nodes:
        if node.op_type in WEIGHTED_OPS:
            layer_inputs += reads(node)
    feeding_layers = upstream(model.nodes, layer_inputs, value_reads)
    selected = downstream(
        model.nodes, starts=lambda node: node.op_type in SELECTION_OPS and feeding_layers.isdisjoint(node.output)
    )
    if selected.isdisjoint(model.output_names):
        return None
    computed = downstream(model.nodes, starts=lambda node: node.op_type in WEIGHTED_OPS, edges=value_reads)
    dense = []
    for node in model.nodes:
        if selected.isdisjoint(node.output):
            continue
        for name in value_reads(node):
            if name in computed and name not in selected:
                root = producer_chain(model, name, SUMMARIZING_OPS)[-1]
                if root not in dense and root in model.producer and model.specs[root].is_float:
                    dense.append(root)
    # Corner boxes that are computed from a dense head add nothing to the head itself.
    heads = [name for name in dense if not _follows_from(model, name, set(dense) - {name}, computed)]
    if not heads:
        return None
    others = [name for name in model.output_names if name not in selected]
    return list(dict.fromkeys([*heads, *others]))


def _follows_from(model: Model, tensor: str, others: set[str], computed: set[str]) -> bool:
    """Whether no layer's output reaches the tensor except through the others."""

    def edges(node: NodeProto) -> list[str]:
        return [name for name in value_reads(node) if name in computed and name not in others]

    sources = (model.producer[name] for name in upstream(model.nodes, [tensor], edges))
    return not any(node.op_type in WEIGHTED_OPS for node in sources)
