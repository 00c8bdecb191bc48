"""Fitting feeds to an engine's profiles: splitting or padding a batch, and samples at the min, opt and max shapes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.engine import Profile, Shape
from pipeline.core.errors import InputError
from pipeline.core.samples import Arrays, Source


def describe(profile: Profile) -> str:
    """Returns a profile as text, such as `images 1..8x3x640x640`."""
    inputs = []
    for name, bounds in profile.items():
        dims = [f"{low}..{high}" if low < high else str(low) for low, high in zip(bounds.min, bounds.max, strict=True)]
        inputs.append(f"{name} {'x'.join(dims)}")
    return ", ".join(inputs)


def covers(profile: Profile, shapes: Mapping[str, Shape]) -> bool:
    """Returns whether every input's shape is within the profile's range."""
    for name, bounds in profile.items():
        if len(shapes[name]) != len(bounds.min) or not in_range(bounds.min, shapes[name], bounds.max):
            return False
    return True


def any_covers(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> bool:
    """Returns whether one of the profiles takes these shapes."""
    return any(covers(profile, shapes) for profile in profiles)


def shapes_of(feed: Mapping[str, Any]) -> dict[str, Shape]:
    """Returns the shape of each array or tensor."""
    return {name: tuple(array.shape) for name, array in feed.items()}


def shapes_at(profile: Profile, point: str) -> dict[str, Shape]:
    """Returns each input's "min", "opt" or "max" shape."""
    return {name: getattr(bounds, point) for name, bounds in profile.items()}


def batch_limits(profiles: Sequence[Profile]) -> set[int]:
    """Returns the least and the largest size of every input's first axis."""
    limits: set[int] = set()
    for profile in profiles:
        for bounds in profile.values():
            limits.update(bounds.min[:1], bounds.max[:1])
    return limits


def in_range(least: Shape, middle: Shape, largest: Shape) -> bool:
    """Returns whether least <= middle <= largest on every axis."""
    return all(low <= dim <= high for low, dim, high in zip(least, middle, largest, strict=True))


def rows_that_fit(profiles: Sequence[Profile], shapes: Mapping[str, Shape], subject: object) -> list[np.ndarray] | None:
    """Returns the row indices of each run, or None if the feed fits as it is. A short last run repeats earlier rows."""
    if any_covers(profiles, shapes):
        return None
    first_axes = {shape[:1] for shape in shapes.values()}
    if len(first_axes) != 1 or first_axes & {(), (0,)}:  # there is no batch to split
        raise does_not_fit(profiles, shapes, subject)
    (count,) = first_axes.pop()
    for size in sorted(batch_limits(profiles), key=lambda size: abs(size - count)):
        resized = {name: (size, *shape[1:]) for name, shape in shapes.items()}
        if any_covers(profiles, resized):
            return [np.arange(start, start + size) % count for start in range(0, count, size)]
    raise does_not_fit(profiles, shapes, subject)


def infer_in_parts(
    infer: Callable[[Arrays], Arrays], feed: Arrays, profiles: Sequence[Profile], subject: object
) -> Arrays:
    """Runs a feed in as many runs as the profiles demand, and joins the outputs."""
    shapes = shapes_of(feed)
    runs = rows_that_fit(profiles, shapes, subject)
    if runs is None:
        return infer(feed)
    parts = []
    for rows in runs:
        outputs = infer({name: array[rows] for name, array in feed.items()})
        if any(array.shape[:1] != rows.shape for array in outputs.values()):  # they could not be joined
            raise does_not_fit(profiles, shapes, subject)
        parts.append(outputs)
    count = len(next(iter(feed.values())))
    return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}


def does_not_fit(profiles: Sequence[Profile], shapes: Mapping[str, Shape], subject: object) -> InputError:
    """Returns the error for shapes that no profile takes."""
    return InputError(
        f"{subject} takes {'; or '.join(map(describe, profiles))}, but got {dict(shapes)}. "
        "Build it with --min-shapes and --max-shapes that cover the data."
    )


class Point(NamedTuple):
    """The min, opt or max input shapes of one profile."""

    profile: int
    name: str
    shapes: dict[str, Shape]


def profile_points(profiles: Sequence[Profile]) -> Iterator[Point]:
    """Yields the min, opt and max shapes of each profile, with equal ones merged."""
    for index, profile in enumerate(profiles):
        alike: dict[tuple[Shape, ...], list[str]] = {}
        for point in ("min", "opt", "max"):
            alike.setdefault(tuple(shapes_at(profile, point).values()), []).append(point)
        for points in alike.values():
            name = "fixed" if len(points) == 3 else "=".join(points)
            yield Point(index, name, shapes_at(profile, points[0]))


def feeds_at(source: Source, shapes: Mapping[str, Shape]) -> Iterator[Arrays]:
    """Yields feeds of these shapes endlessly.

    The first axis that is too short is filled with further samples; other axes are cropped or repeated.
    """
    feeds = (source.batch(index % source.batch_count).feed for index in count())
    while True:
        drawn = [next(feeds)]
        needed = max(_pieces(drawn[0][name].shape, shape) for name, shape in shapes.items())
        drawn += [next(feeds) for _ in range(needed - 1)]
        yield {name: _joined([feed[name] for feed in drawn], shape) for name, shape in shapes.items()}
        if needed % source.batch_count == 0:
            next(feeds)  # or each sample would always fall in the same row


def _short_axis(have: Shape, want: Shape) -> int | None:
    for axis, (size, wanted) in enumerate(zip(have, want, strict=True)):
        if size < wanted:
            return axis
    return None


def _pieces(have: Shape, want: Shape) -> int:
    """Returns how many arrays of shape `have` fill the first axis that is shorter than in `want`."""
    axis = _short_axis(have, want)
    if axis is None:
        return 1
    return math.ceil(want[axis] / max(have[axis], 1))


def _joined(arrays: list[np.ndarray], shape: Shape) -> np.ndarray:
    axis = _short_axis(arrays[0].shape, shape)
    if axis is None:
        return _fitted(arrays[0], shape)
    pieces = [_fitted(array, (*shape[:axis], array.shape[axis], *shape[axis + 1 :])) for array in arrays]
    return _fitted(np.concatenate(pieces, axis), shape)


def _fitted(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Crops or repeats each axis to the given shape."""
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array
