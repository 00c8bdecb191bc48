"""The parts of an output that a Concat joined. Measured whole, the largest values would hide the others' error."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import attribute
from pipeline.core.graph.operators import GATE_OPS, QDQ_OPS, RETYPING_OPS, VALUE_KEEPING_OPS
from pipeline.core.graph.traversal import producer_chain

MAX_DEPTH = 16  # of nested Concats and Transposes; a chosen bound on the recursion


@dataclass(frozen=True)
class Section:
    """One Concat input within an output.

    `steps` lead from the output to it, each as (axis, the inputs' sizes along it, which input). One size may be None.
    """

    name: str | None = None
    steps: tuple[tuple[int, tuple[int | None, ...], int], ...] = ()
    discrete: bool = False  # whole numbers, such as class indices, cast to float
    probabilities: bool = False  # from a Sigmoid or a Softmax


def find_sections(model: Model) -> dict[str, tuple[Section, ...]]:
    """Returns the sections of each output of the model."""
    return {name: tuple(_sections(model, name, MAX_DEPTH)) for name in model.output_names}


def cut(sections: Sequence[Section], shape: tuple[int, ...]) -> Iterator[tuple[Section, Any]]:
    """Returns each section with its index into an array of this shape, or the whole array if they don't fit it."""
    indices = [_index(section, shape) for section in sections]
    if not sections or None in indices:
        return iter([(Section(), ...)])
    return zip(sections, indices, strict=True)


def _sections(model: Model, tensor: str, depth: int) -> list[Section]:
    node = model.producer.get(producer_chain(model, tensor, RETYPING_OPS)[-1])
    if node is not None and depth:
        order = attribute(node, "perm")
        if node.op_type == "Transpose" and order:
            return [_transposed(section, order) for section in _sections(model, node.input[0], depth - 1)]
        if node.op_type == "Concat":
            found = _concat_sections(model, list(node.input), attribute(node, "axis"), depth - 1)
            if found:
                return found
    source = model.producer.get(producer_chain(model, tensor, (*VALUE_KEEPING_OPS, *QDQ_OPS))[-1])
    probabilities = source is not None and source.op_type in (*GATE_OPS, "Softmax")
    return [Section(discrete=_holds_integers(model, tensor), probabilities=probabilities)]


def _concat_sections(model: Model, inputs: list[str], axis: int, depth: int) -> list[Section]:
    """Returns the sections of a Concat, or none if over one input has an unknown size."""
    sizes: list[int | None] = []
    for name in inputs:
        shape = model.specs[name].shape
        dim = shape[axis] if shape else None
        sizes.append(dim if isinstance(dim, int) else None)
    if sizes.count(None) > 1 or len(inputs) < 2:
        return []
    found = []
    for place, name in enumerate(inputs):
        # Only the first of a repeated input is split further, or a chain of doublings would give 2**depth parts.
        for inner in _sections(model, name, depth if inputs.index(name) == place else 0):
            found.append(replace(inner, name=inner.name or name, steps=((axis, tuple(sizes), place), *inner.steps)))
    return found


def _transposed(section: Section, order: list[int]) -> Section:
    steps = tuple((order.index(axis % len(order)), sizes, place) for axis, sizes, place in section.steps)
    return replace(section, steps=steps)


def _holds_integers(model: Model, tensor: str) -> bool:
    for name in producer_chain(model, tensor, VALUE_KEEPING_OPS):
        dtype = model.specs[name].dtype
        if dtype is not None and dtype.kind in "iub":
            return True
    return False


def _index(section: Section, shape: tuple[int, ...]) -> Any:
    """Returns the section's index into an array of this shape, or None if the sizes don't add up."""
    spans = [range(size) for size in shape]
    for axis, sizes, place in section.steps:
        rest = len(spans[axis]) - sum(filter(None, sizes))
        if rest < 0 or (rest and None not in sizes):
            return None
        known = [rest if size is None else size for size in sizes]
        spans[axis] = spans[axis][sum(known[:place]) : sum(known[: place + 1])]
    return (*(slice(span.start, span.stop) for span in spans), ...)
