"""From images and texts to the batches that a route takes."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.core.engine import Profile
from pipeline.core.errors import PipelineError
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Arrays, Batch, Geometry, Sample
from pipeline.data.arrays.feeds import to_numpy
from pipeline.data.images import read_image
from pipeline.execution.dlpack import is_on_gpu
from pipeline.execution.shapes import any_covers, rows_that_fit, shapes_of
from pipeline.serving.inputs import Picture, as_rgb
from pipeline.serving.route import Route

# Chosen: the pixels at a tile's inner edges that are computed only as context, and at most an eighth of its side.
TILE_MARGIN = 32


class PreparedInput(NamedTuple):
    """One input, as a feed of one row."""

    feed: Arrays
    sample: Sample
    source: str | None = None
    frame: int | None = None
    runs_alone: bool = False  # it lies on the GPU, or must not wait for later frames

    @staticmethod
    def joined(group: Sequence["PreparedInput"], profiles: list[Profile], subject: object) -> Iterator[Batch]:
        """Joins inputs of one shape into batches that a profile takes."""
        feed = group[0].feed
        if len(group) > 1:
            feed = {name: np.concatenate([each.feed[name] for each in group]) for name in feed}
        samples = tuple(each.sample for each in group)
        shapes = shapes_of(feed)
        runs = rows_that_fit(profiles, shapes, subject) if profiles else None
        if runs is None:
            yield Batch(feed, samples)
            return
        for number, rows in enumerate(runs):
            own = samples[number * len(rows) : (number + 1) * len(rows)]
            yield Batch({name: array[rows] for name, array in feed.items()}, own, padding=len(rows) - len(own))


def prepared_picture(route: Route, picture: Picture) -> PreparedInput:
    """Reads and resizes an image. One that lies on the GPU as the engine takes it stays there."""
    preprocessing = route.interface.preprocessing
    assert preprocessing is not None
    name = picture.source or "image"
    if is_on_gpu(picture.pixels) and _takes_as_it_is(route, (1, *picture.pixels.shape)):
        size = preprocessing.width, preprocessing.height
        sample = Sample(name, None, Geometry(size, size, (1, 1), (0, 0)))
        return PreparedInput({preprocessing.input_name: picture.pixels[None]}, sample, runs_alone=True)
    if is_on_gpu(picture.pixels) and route.engine:
        _warn_of_the_host(preprocessing.width, preprocessing.height)
    feed, geometry = preprocessing.feed(host_pixels(picture))
    return PreparedInput(feed, Sample(name, Path(name), geometry), picture.source, picture.frame, picture.is_live)


def host_pixels(picture: Picture) -> np.ndarray:
    """Returns an image's RGB in the host's memory."""
    if picture.pixels is None:
        return read_image(Path(str(picture.source)), "Replace it, or leave it out")
    return as_rgb(to_numpy(picture.pixels))


def batches(route: Route, prepared: Iterator[PreparedInput]) -> Iterator[list[PreparedInput]]:
    """Groups neighbours of one shape. What was read before an error is still given."""
    group: list[PreparedInput] = []
    try:
        for each in prepared:
            if group and (each.runs_alone or _shapes(each) != _shapes(group[0])):
                yield group
                group = []
            group.append(each)
            if each.runs_alone or len(group) == route.rows:
                yield group
                group = []
    except PipelineError:
        if group:
            yield group
        raise
    if group:
        yield group


def _shapes(prepared: PreparedInput) -> list[tuple[int, ...]]:
    return [array.shape for array in prepared.feed.values()]


def _takes_as_it_is(route: Route, shape: tuple[int, ...]) -> bool:
    preprocessing = route.interface.preprocessing
    assert preprocessing is not None
    if not route.engine or not preprocessing.takes_rgb_bytes or preprocessing.side_inputs:
        return False
    is_cropped = preprocessing.resize == "crop" and preprocessing.crop_fraction != 1
    is_covered = any_covers(route.profiles, {preprocessing.input_name: shape})
    return shape == preprocessing.shape and is_covered and not is_cropped


@cache
def _warn_of_the_host(width: int, height: int) -> None:
    log.warning("Images on the GPU are resized on the host. To keep them there, give %dx%d uint8 RGB", width, height)


def restored_in_tiles(
    image: np.ndarray, size: tuple[int, int], restore: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns the whole picture. `restore` takes a part of at most `size` (width, height), and may enlarge it."""
    whole = None
    for top, rows in _spans(image.shape[0], size[1]):
        for left, columns in _spans(image.shape[1], size[0]):
            tile = image[top : top + size[1], left : left + size[0]]
            restored = restore(tile)
            scale = np.divide(restored.shape[:2], tile.shape[:2])
            if whole is None:
                whole = np.empty((*_scaled(image.shape[:2], scale), 3), np.uint8)
            start, end = _scaled((rows.start, columns.start), scale), _scaled((rows.stop, columns.stop), scale)
            origin = _scaled((top, left), scale)
            kept = restored[start[0] - origin[0] : end[0] - origin[0], start[1] - origin[1] : end[1] - origin[1]]
            whole[start[0] : start[0] + kept.shape[0], start[1] : start[1] + kept.shape[1]] = kept
    assert whole is not None
    return whole


def _spans(length: int, side: int) -> list[tuple[int, range]]:
    """Returns where each tile starts along one axis, and the pixels that it gives to the result."""
    margin = min(TILE_MARGIN, side // 8)
    spans, done = [], 0
    while done < length:
        start = max(min(done - margin, length - side), 0)
        end = length if start + side >= length else start + side - margin
        spans.append((start, range(done, end)))
        done = end
    return spans


def _scaled(point: tuple[int, ...], scale: np.ndarray) -> list[int]:
    return np.rint(np.multiply(point, scale)).astype(int).tolist()
