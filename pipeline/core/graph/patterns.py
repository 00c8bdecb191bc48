"""Users' patterns for nodes and tensors."""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from onnx import NodeProto

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model


def matching_nodes(model: Model, pattern: str, option: str) -> list[str]:
    """Returns the names of the nodes that match: by exact name, by operator type, or by a glob over names."""
    found = [node.name for node in model.nodes if pattern in (node.name, node.op_type)]
    return found or matching(model.node, pattern, option, "node or operator type")


def matching(names: Iterable[str], pattern: str, option: str, subject: str) -> list[str]:
    """Returns the names that equal the pattern or match it as a glob. No match is an error, with a suggestion."""
    listed = list(names)
    if pattern in listed:
        return [pattern]
    found = [name for name in listed if fnmatchcase(name, pattern)]
    if found:
        return found
    advice = "`explain` lists the names; * matches any text."
    part = re.search(re.escape(pattern), "\n".join(listed), re.IGNORECASE)
    close = difflib.get_close_matches(pattern, listed, 1)
    if part:
        advice = f"Did you mean {f'*{part[0]}*'!r}?"
    elif close:
        advice = f"Did you mean {close[0]!r}?"
    raise InputError(f"{option} {pattern!r} matches no {subject}. {advice}")


def names_a_node(pattern: str, nodes: Iterable[NodeProto]) -> bool:
    """Returns whether the pattern matches any of the nodes."""
    return any(pattern in (node.name, node.op_type) or fnmatchcase(node.name, pattern) for node in nodes)
