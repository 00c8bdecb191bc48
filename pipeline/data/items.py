"""The Source implementation: a list of items, each read on demand, and their grouping into batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np

from pipeline.core.files import hash_values
from pipeline.core.graph.model import Model
from pipeline.core.runtime.parallel import in_order
from pipeline.core.samples import Arrays, Batch, Sample, Source
from pipeline.data.model.inputs import fixed_size
from pipeline.data.preprocess import Preprocessing


class Item(ABC):
    """One sample. Subsets of a source share their items, so each is hashed once."""

    name: str
    known_digest: str | None = None

    @abstractmethod
    def load(self) -> tuple[Arrays, Sample]:
        """Returns the validated feed and the sample's metadata. The feed is whole, or one row with its batch axis."""

    @abstractmethod
    def hash_content(self) -> str:
        """Returns a hash of the sample's content, without its name or label."""

    @abstractmethod
    def label_values(self) -> Any:
        """Returns the label as JSON values."""

    def digest(self) -> str:
        """Returns the content hash, computing it on first use."""
        self.known_digest = self.known_digest or self.hash_content()
        return self.known_digest

    @cached_property
    def label_digest(self) -> str:
        """The hash of the label, which may have to read a mask."""
        return hash_values(self.label_values())


@dataclass(frozen=True)
class BatchAxis:
    """The leading axis that all of a model's inputs share. `size` is None where it is dynamic."""

    size: int | None

    @classmethod
    def of(cls, model: Model) -> "BatchAxis | None":
        """Returns the model's batch axis, or None if its inputs share none."""
        sizes = set()
        for spec in model.inputs:
            if not spec.shape:
                return None
            sizes.add(fixed_size(spec.shape[0]))
        return cls(sizes.pop()) if len(sizes) == 1 else None


@dataclass(eq=False)
class ItemSource(Source):
    """A Source over a list of items. With `stacked`, each item is one row of a batch; otherwise a whole feed."""

    items: Sequence[Item]
    axis: BatchAxis | None
    stacked: bool = True
    labelled: bool = False
    class_names: tuple[str, ...] | None = None
    skipped: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    class_ids: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return len(self.items)

    @property
    def rows(self) -> int:
        """The number of samples in a full batch."""
        return (self.axis.size or 1) if self.stacked and self.axis else 1

    @property
    def batch_count(self) -> int:
        return -(-len(self) // self.rows)

    def batch(self, index: int) -> Batch:
        start = range(0, len(self), self.rows)[index]
        feeds, samples = zip(*(item.load() for item in self.items[start : start + self.rows]), strict=True)
        if self.rows == 1:
            return Batch(feeds[0], samples, self.stacked)
        # A fixed batch is padded by repeating real rows: zeros would bias the calibration statistics.
        filled = list(islice(cycle(feeds), self.rows))
        feed = {}
        for name in feeds[0]:
            feed[name] = np.concatenate([row[name] for row in filled])
        return Batch(feed, samples, padding=self.rows - len(feeds))

    def smallest_shapes(self) -> dict[str, tuple[int, ...]]:
        preprocessing = self.preprocessing
        if preprocessing is None or preprocessing.resize != "line":
            return {}
        narrowest, _ = preprocessing.apply(np.zeros((1, 1, 3), np.uint8))
        return {preprocessing.input_name: (self.rows, *narrowest.shape[1:])}

    def subset(self, indices: Sequence[int]) -> "ItemSource":
        return replace(self, items=[self.items[index] for index in indices])

    def sample_names(self) -> list[str]:
        return [item.name for item in self.items]

    def sample_hashes(self) -> list[str]:
        for _ in in_order(Item.digest, (item for item in self.items if item.known_digest is None)):
            pass
        return [item.digest() for item in self.items]

    def fingerprint(self) -> str:
        labels = [item.label_digest for item in self.items] if self.labelled else None
        preprocessing = self.preprocessing and self.preprocessing.to_json()
        return hash_values(self.sample_hashes(), labels, self.class_names, preprocessing, self.stacked, self.rows)

    def content_digest(self) -> str:
        labels = [item.label_digest if self.labelled else "" for item in self.items]
        return hash_values(sorted(zip(self.sample_hashes(), labels, strict=True)))
