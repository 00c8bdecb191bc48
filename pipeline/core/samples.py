"""What a data source hands to the stages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.files import hash_values

Arrays = dict[str, np.ndarray]


def shape_ranges(shapes: Mapping[str, list[list[int]]]) -> dict[str, list[list[int]]]:
    """Returns the smallest, median and largest shape of each input whose rank is constant."""
    ranges = {}
    for name, seen in shapes.items():
        if len(set(map(len, seen))) == 1:
            ranges[name] = [np.min(seen, 0).tolist(), sorted(seen)[len(seen) // 2], np.max(seen, 0).tolist()]
    return ranges


@dataclass(frozen=True)
class Geometry:
    """How an image was fitted to the input: input pixel = original pixel * gain + offset, each as (x, y)."""

    original_size: tuple[int, int]
    input_size: tuple[int, int]
    gain: tuple[float, float]
    offset: tuple[float, float]


@dataclass(frozen=True)
class Instance:
    """One labelled object, in the original image's pixels."""

    class_index: int
    box: tuple[float, float, float, float]  # x, y, width, height
    area: float
    crowd: bool = False
    segmentation: Any = None  # COCO polygons or RLE
    keypoints: tuple[float, ...] | None = None  # x, y, visibility for each point


@dataclass(frozen=True)
class Sample:
    """One image, array row or whole feed, with its label if the data has any."""

    name: str
    image: Path | None = None
    geometry: Geometry | None = None
    class_index: int | None = None
    instances: tuple[Instance, ...] | None = None
    target: Path | np.ndarray | None = field(default=None, compare=False)  # a mask, or the image to restore
    text: str | None = None
    transcript: str | None = None  # the text that the image shows, or that is spoken


@dataclass(frozen=True)
class Batch:
    """One complete, checked feed.

    With `stacked`, row i of the feed is samples[i], and `padding` more rows fill a fixed batch.
    Without it the feed came whole from the user and is one sample.
    """

    feed: Arrays
    samples: tuple[Sample, ...]
    stacked: bool = True
    padding: int = 0
    real_tokens: np.ndarray | None = None  # [rows, tokens], where text was padded

    def without_padding(self, array: np.ndarray) -> np.ndarray:
        """Returns a tensor without the rows that only pad a fixed batch, and without padding tokens."""
        real = self.real_tokens
        if real is not None:
            if array.shape[:2] == real.shape:
                return array[real][None]
            if array.ndim == 4 and (array.shape[0], array.shape[2]) == real.shape:  # split into heads
                return array.swapaxes(1, 2)[real][None].swapaxes(1, 2)
            if array.ndim == 3 and array.shape[1::-1] == real.shape:  # tokens first
                return array[real.T][:, None]
            if array.ndim == 2 and len(array) == real.size:
                return array[real.ravel()]
        rows = len(self.samples)
        return array[:rows] if self.padding and array.shape[:1] == (rows + self.padding,) else array

    def with_padding_zeroed(self, outputs: Arrays) -> Arrays:
        """Returns the outputs with zeros at the padding tokens, whose values mean nothing."""
        real, zeroed = self.real_tokens, dict(outputs)
        if real is not None:
            for name, array in outputs.items():
                if array.shape[:-1] == real.shape:
                    zeroed[name] = array * real[..., None]
        return zeroed


class Source(ABC):
    """Samples in a fixed order, read on demand. Safe to use from several threads, and picklable."""

    labelled: bool = False
    class_names: tuple[str, ...] | None = None
    class_ids: tuple[int, ...] | None = None  # a COCO file's category id of each class
    skipped: tuple[str, ...] = ()  # corrupt files left out on request
    token_range: tuple[int, int] | None = None  # the shortest and longest text that the tokenizer can give

    @abstractmethod
    def __len__(self) -> int:
        """Returns the number of samples."""

    @property
    @abstractmethod
    def batch_count(self) -> int: ...

    @abstractmethod
    def batch(self, index: int) -> Batch:
        """Reads and returns one batch."""

    @abstractmethod
    def subset(self, indices: Sequence[int]) -> "Source":
        """Returns a source of the given samples, in the given order."""

    @abstractmethod
    def sample_names(self) -> list[str]:
        """Returns each sample's name, in order."""

    @abstractmethod
    def sample_hashes(self) -> list[str]:
        """Returns a hash of each sample's content, independent of its name and label."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns a hash of content, labels and preprocessing, independent of the paths."""

    def content_digest(self) -> str:
        """Returns a hash of the samples and any labels, whatever their names, order, batches and preprocessing."""
        return hash_values(sorted(self.sample_hashes()))

    def smallest_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes that a shorter sample would be padded to, for the inputs that have such."""
        return {}

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, range(self.batch_count))

    def spread(self, count: int) -> "Source":
        """Returns at most `count` samples, chosen by content hash so that file order and names don't matter."""
        hashes = self.sample_hashes()
        return self.subset(sorted(range(len(self)), key=hashes.__getitem__)[:count])
