"""What there is to go by in recognizing a task: the graph, one float run, the data and the options."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import reads
from pipeline.core.graph.operators import (
    PREDICTION_KEEPING_OPS,
    SELECTION_OPS,
    VALUE_KEEPING_OPS,
    WEIGHTED_OPS,
)
from pipeline.core.graph.traversal import producer_chain
from pipeline.core.options import TaskHints
from pipeline.core.samples import Arrays, Sample, Source
from pipeline.data.model.classes import metadata_names

EMBEDDING_NAME = re.compile("embed|last_hidden_state|pooler_output", re.IGNORECASE)


@dataclass
class Clues:
    """The evidence of one batch."""

    model: Model
    outputs: Arrays
    feed: Arrays  # empty where only the outputs are known
    hints: TaskHints
    source: Source | None
    sample: Sample
    doubts: list[str] = field(default_factory=list)  # why a layout that fitted the shapes was given up

    @property
    def images(self) -> bool:
        """Whether the data is image files."""
        return self.sample.image is not None or (self.source is None and self.hints.preprocess is not None)

    @property
    def declared(self) -> str | None:
        """The task that the user or the metadata names."""
        return self.hints.task or self.model.metadata.get("task")

    @cached_property
    def model_names(self) -> tuple[str, ...]:
        """The class names in the metadata."""
        return metadata_names(self.model) or ()


def find_origins(model: Model) -> dict[str, str]:
    """Returns the tensor that each output shows. Outputs with the same one are forms of one prediction."""
    picked_from: dict[str, str] = {}  # all that NMS or TopK selects belongs together, until a layer reads it
    for node in model.nodes:
        origin = next(filter(None, map(picked_from.get, reads(node))), None)
        if origin is None and node.op_type in SELECTION_OPS:
            origin = producer_chain(model, node.input[0], PREDICTION_KEEPING_OPS)[-1]
        if origin and node.op_type not in WEIGHTED_OPS:
            picked_from.update(dict.fromkeys(node.output, origin))
    origins = {}
    for name in model.output_names:
        tensor = producer_chain(model, name, PREDICTION_KEEPING_OPS)[-1]
        origins[name] = picked_from.get(tensor, tensor)
    return origins


def last_operator(model: Model, output: str) -> str | None:
    """Returns the operator that last computes the output's values."""
    node = model.producer.get(producer_chain(model, output, VALUE_KEEPING_OPS)[-1])
    return node.op_type if node else None
