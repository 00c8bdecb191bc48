"""Choosing offsets, which let an almost positive activation use all 256 codes. qdq/offsets.py writes them."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.calibrators.threshold_rules import CANDIDATE_RATIOS, DEFAULT_CLIPPING_PENALTY, squared_error
from pipeline.core.options import ThresholdRule
from pipeline.core.plan import Quantizer
from pipeline.core.stats import TensorStats, pooled
from pipeline.core.target import Scheme
from pipeline.qdq.grid import Grid
from pipeline.qdq.offsets import OffsetRoutes
from pipeline.qdq.placement.quantizers import set_threshold
from pipeline.quantization.passes.scales import MEASURED, undecided_quantizers
from pipeline.quantization.state import Pass, QuantizationState
from pipeline.speed.estimator import NODES_TRIED

# These are set by judgement.
LEAST_GAIN = 0.8  # of the error without offsets
ERROR_REMOVED = 0.7  # halving the step removes three quarters of the rounding noise, and few offsets do all of that
ERROR_PER_TIME = 20  # the budget may be met without an offset, so each 1% of time must remove 20% of the error
DOMINANT_SHARE = 0.25  # of all rounding error, from which a tensor behind a Relu is worth a further kernel
SPARE_RANGE = 1.1  # a tensor that fits this many times over needs no offset
LOWEST_SLACK = 0.25  # of a step, by which the lowest value may lie under the lowest code
PIXEL_LEVELS = 255
Piece = tuple[str, TensorStats]  # the tensor that its values come from, and what was seen of it


@dataclass(frozen=True)
class Offsets(Pass):
    """Chooses a threshold and offsets together, for each quantizer where that lowers the error enough."""

    needs = ("output effects",)
    gives = ("offsets",)
    standard_only = True
    switch = "offsets"

    rule: ThresholdRule

    def observed_tensors(self, state: QuantizationState) -> list[str]:
        """Returns the inputs of Concats too, since each has an offset of its own."""
        routes = OffsetRoutes(state.model, state.plan, may_pad=True)
        pieces: list[str] = []
        for name in routes.candidates():
            for tensor in state.plan.quantizers[name].tensors:
                pieces += routes.concat_inputs(tensor)
        return [piece for piece in pieces if piece in state.model.producer]

    def run(self, state: QuantizationState) -> None:
        routes = OffsetRoutes(state.observed.model, state.plan, may_pad=True)
        movable = routes.candidates()
        for name, sources in routes.candidates(behind_relu=True).items():
            if state.effects.rounding_shares.get(name, 0) >= DOMINANT_SHARE:
                movable[name] = sources
        for name, stats in undecided_quantizers(state, self.rule).items():
            if name in movable and (choice := _choose(state, routes, name, stats, movable[name])):
                state.spare_offsets[name] = choice
        for name in list(_free_of_charge(state)):
            take_offsets(state, name)


def take_offsets(state: QuantizationState, name: str) -> None:
    """Puts a spare quantizer, with its offsets, into the plan."""
    quantizer = state.plan.quantizers[name] = state.spare_offsets.pop(name)
    if quantizer.offsets:
        routes = OffsetRoutes(state.observed.model, state.plan)
        state.observed.changed_stats.update(_shifted_stats(quantizer, routes, state.observed.stats))


def _choose(
    state: QuantizationState, routes: OffsetRoutes, name: str, stats: TensorStats, sources: list[str]
) -> Quantizer | None:
    """Returns a copy of the quantizer with offsets and a scale, or None where they don't help."""
    quantizer, seen = state.plan.quantizers[name].model_copy(), state.observed.stats
    tensors = [piece for tensor in quantizer.tensors for piece in routes.concat_inputs(tensor)]
    if not all(tensor in seen for tensor in tensors):
        return None
    pieces = [(routes.source(tensor), seen[tensor]) for tensor in tensors]
    clipping_penalty = state.effects.clipping_penalties.get(name, DEFAULT_CLIPPING_PENALTY)
    found = mse_threshold_with_offsets(pieces, sources, quantizer.scheme, clipping_penalty)
    if tensors == sources and tensors[0] not in state.model.producer and _holds_pixels(stats):
        found = stats.maximum / PIXEL_LEVELS * quantizer.scheme.qmax, {tensors[0]: -quantizer.scheme.qmin}
    if not found:
        return None
    threshold, quantizer.offsets = found
    quantizer.padded_readers = [conv for each in quantizer.offsets for conv in routes.padded_readers(each)]
    set_threshold(
        state.plan,
        quantizer,
        threshold,
        stats,
        MEASURED if name in state.effects.clipping_penalties else "weighted mse",
    )
    return quantizer


def _free_of_charge(state: QuantizationState) -> Iterator[str]:
    """Yields the quantizers whose offsets are estimated to cost next to no time. A large graph's are tried in runs."""
    plan, shifted = state.plan, state.spare_offsets
    names = list(shifted)
    plain_ms = state.estimator.milliseconds(plan)
    size = 1 + len(names) * len(plan.nodes) // NODES_TRIED
    for start in range(0, len(names), size):
        run = names[start : start + size]
        trial = plan.model_copy(update={"quantizers": plan.quantizers | {name: shifted[name] for name in run}})
        added = state.estimator.milliseconds(trial) / plain_ms - 1
        if ERROR_REMOVED * sum(state.effects.rounding_shares.get(name, 0) for name in run) >= ERROR_PER_TIME * added:
            yield from run


def _holds_pixels(stats: TensorStats) -> bool:
    """Whether an input's values may be 8-bit pixels from 0 upward, which an offset lets INT8 hold exactly."""
    return stats.minimum == 0 and len(stats.bins) <= PIXEL_LEVELS + 1 and stats.maximum in (1, PIXEL_LEVELS)


def _shifted_stats(
    quantizer: Quantizer, routes: OffsetRoutes, stats: Mapping[str, TensorStats]
) -> dict[str, TensorStats]:
    """Returns the statistics of the quantizer's tensors once their offsets are subtracted."""
    step = float(Grid.of(quantizer).scale)

    def shifted(piece: str) -> TensorStats:
        return stats[piece].shifted(quantizer.offsets.get(routes.source(piece), 0) * step)

    return {tensor: pooled(map(shifted, routes.concat_inputs(tensor))) for tensor in quantizer.tensors}


def mse_threshold_with_offsets(
    pieces: Sequence[Piece], movable: Container[str], scheme: Scheme, clipping_penalty: float
) -> tuple[float, dict[str, int]] | None:
    """Returns the threshold and each source's offset in steps, or None where offsets gain too little."""
    thresholds = max(stats.amax for _, stats in pieces) * CANDIDATE_RATIOS
    steps = thresholds / scheme.qmax
    by_source = {source: [stats for name, stats in pieces if name == source] for source, _ in pieces}
    offsets = {}
    for source, parts in by_source.items():
        if source in movable:
            negative_steps = np.ceil(max(-stats.minimum for stats in parts) / steps - LOWEST_SLACK)
            offsets[source] = (-scheme.qmin - negative_steps).clip(0, -scheme.qmin)

    def error(moved: dict[str, np.ndarray]) -> np.ndarray:
        limits = (thresholds + moved.get(source, 0) * steps for source, _ in pieces)
        pairs = zip(pieces, limits, strict=True)
        return np.sum([squared_error(stats, scheme, limit, steps, clipping_penalty) for (_, stats), limit in pairs], 0)

    errors = error(offsets)
    best = int(np.argmin(errors))
    if errors[best] > LEAST_GAIN * error({}).min():
        return None
    needed = (name for name in offsets if max(s.maximum for s in by_source[name]) * SPARE_RANGE > thresholds[best])
    return float(thresholds[best]), {name: int(offsets[name][best]) for name in needed if offsets[name][best]}
