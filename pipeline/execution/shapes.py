"""Fitting feeds to an engine's profiles: splitting or padding a batch, and samples at the min, opt and max shapes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from pipeline.core.engine import Profile, Shape, ShapeRange
from pipeline.core.errors import InputError
from pipeline.core.samples import Arrays, Source


def describe(profile: Profile) -> str:
    """Returns a profile as text, such as `images 1..8x3x640x640`."""

    def dims(shapes: ShapeRange) -> str:
        return "x".join(
            f"{low}..{high}" if low < high else str(low) for low, high in zip(shapes.min, shapes.max, strict=True)
        )

    return ", ".join(f"{name} {dims(shapes)}" for name, shapes in profile.items())


def covers(profile: Profile, shapes: Mapping[str, Shape]) -> bool:
    """Returns whether every input's shape is within the profile's range."""
    return all(
        len(shapes[name]) == len(bounds.min) and in_range(bounds.min, shapes[name], bounds.max)
        for name, bounds in profile.items()
    )


def in_range(least: Shape, middle: Shape, largest: Shape) -> bool:
    return all(low <= dim <= high for low, dim, high in zip(least, middle, largest, strict=True))


def rows_that_fit(profiles: Sequence[Profile], shapes: Mapping[str, Shape], subject: object) -> list[np.ndarray] | None:
    """Returns the row indices of each run, or None if the feed fits as it is. A short last run repeats earlier rows."""
    if any(covers(profile, dict(shapes)) for profile in profiles):
        return None
    leading = {shape[:1] for shape in shapes.values()}
    count = sum(leading.pop()) if len(leading) == 1 else 0
    ranges = [bounds for profile in profiles for bounds in profile.values()]
    ends = {end for bounds in ranges for end in (*bounds.min[:1], *bounds.max[:1])}
    for size in sorted(ends if count else (), key=lambda size: abs(size - count)):
        if any(covers(profile, {name: (size, *shape[1:]) for name, shape in shapes.items()}) for profile in profiles):
            return [np.arange(start, start + size) % count for start in range(0, count, size)]
    raise does_not_fit(profiles, shapes, subject)


def infer_in_parts(
    infer: Callable[[Arrays], Arrays], feed: Arrays, profiles: Sequence[Profile], subject: object
) -> Arrays:
    """Runs a feed in as many runs as the profiles demand, and joins the outputs."""
    shapes = {name: array.shape for name, array in feed.items()}
    runs = rows_that_fit(profiles, shapes, subject)
    if runs is None:
        return infer(feed)
    parts = [infer({name: array[rows] for name, array in feed.items()}) for rows in runs]
    if any(array.shape[:1] != runs[0].shape for part in parts for array in part.values()):
        raise does_not_fit(profiles, shapes, subject)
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
        names: dict[tuple[Shape, ...], list[str]] = {}
        for name in ("min", "opt", "max"):
            names.setdefault(tuple(getattr(bounds, name) for bounds in profile.values()), []).append(name)
        for shapes, same in names.items():
            yield Point(index, "fixed" if len(names) == 1 else "=".join(same), dict(zip(profile, shapes, strict=True)))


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
    return next((axis for axis, (size, wanted) in enumerate(zip(have, want, strict=True)) if size < wanted), None)


def _pieces(have: Shape, want: Shape) -> int:
    """Returns how many arrays of shape `have` fill the first axis that is shorter than in `want`."""
    axis = _short_axis(have, want)
    return 1 if axis is None else -(-want[axis] // max(have[axis], 1))


def _joined(arrays: list[np.ndarray], shape: Shape) -> np.ndarray:
    if (axis := _short_axis(arrays[0].shape, shape)) is None:
        return _fitted(arrays[0], shape)
    pieces = [_fitted(array, (*shape[:axis], array.shape[axis], *shape[axis + 1 :])) for array in arrays]
    return _fitted(np.concatenate(pieces, axis), shape)


def _fitted(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Crops or repeats each axis to the given shape."""
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array
