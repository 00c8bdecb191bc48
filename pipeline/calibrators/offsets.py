"""A threshold together with offsets, which move the grid up for the tensors that can have one."""

from collections.abc import Container, Sequence

import numpy as np

from pipeline.calibrators.thresholds import CANDIDATE_RATIOS, squared_error
from pipeline.core.stats import TensorStats
from pipeline.core.target import Scheme

LEAST_GAIN = 0.8  # of the error without offsets
SPARE_RANGE = 1.1  # a tensor that fits this many times over needs no offset
LOWEST_SLACK = 0.25  # of a step, by which the lowest value may lie under the lowest code
Piece = tuple[str, TensorStats]  # the tensor that its values come from, and what was seen of it


def least_error_with_offsets(
    pieces: Sequence[Piece], movable: Container[str], scheme: Scheme, clip_weight: float
) -> tuple[float, dict[str, int]] | None:
    """The threshold and each source's offset in steps; None where offsets gain too little."""
    thresholds = max(stats.amax for _, stats in pieces) * CANDIDATE_RATIOS
    steps = thresholds / scheme.qmax
    by_source = {source: [stats for name, stats in pieces if name == source] for source, _ in pieces}
    offsets = {
        source: (-scheme.qmin - np.ceil(depth / steps - LOWEST_SLACK)).clip(0, -scheme.qmin)
        for source, parts in by_source.items()
        if source in movable
        for depth in [max(-stats.minimum for stats in parts)]
    }

    def error(moved: dict[str, np.ndarray]) -> np.ndarray:
        limits = (thresholds + moved.get(source, 0) * steps for source, _ in pieces)
        pairs = zip(pieces, limits, strict=True)
        return np.sum([squared_error(stats, scheme, limit, steps, clip_weight) for (_, stats), limit in pairs], 0)

    best = int(np.argmin(errors := error(offsets)))
    if errors[best] > LEAST_GAIN * error({}).min():
        return None
    needed = (name for name in offsets if max(s.maximum for s in by_source[name]) * SPARE_RANGE > thresholds[best])
    return float(thresholds[best]), {name: int(offsets[name][best]) for name in needed if offsets[name][best]}
