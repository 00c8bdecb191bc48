"""Signal and noise of each output part, as sums that add up over samples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.tasks.task import Measure, Part, Scoring, against_float
from pipeline.verify.evaluation import MAX_DB, OutputError

PartKey = tuple[str, str | None]
CHUNK = 1 << 16  # values widened to float64 at a time
MOST_NOISE = 1e3  # over the signal: keeps the noise figure finite


class Sums(NamedTuple):
    """For discrete values, the signal is their number and the noise the number that differ."""

    signal: float = 0.0
    noise: float = 0.0
    product: float = 0.0
    max_abs: float = 0.0
    discrete: bool = False

    def plus(self, other: "Sums") -> "Sums":
        added = (self.signal + other.signal, self.noise + other.noise, self.product + other.product)
        return Sums(*added, max(self.max_abs, other.max_abs), self.discrete or other.discrete)


def sum_parts(parts: Iterable[Part]) -> dict[PartKey, Sums]:
    totals: dict[PartKey, Sums] = {}
    for part in parts:
        key = (part.output, part.name)
        totals[key] = totals.get(key, Sums()).plus(_discrete_sums(part) if part.discrete else _sums(part))
    return totals


def _discrete_sums(part: Part) -> Sums:
    size, differing = part.reference.size, int(np.count_nonzero(part.reference != part.candidate))
    numeric = part.reference.dtype.kind in "fiub"
    return Sums(size, differing, size - differing, _sums(part).max_abs if numeric else 0.0, discrete=True)


def _sums(part: Part) -> Sums:
    total = Sums()
    for first, second in np.nditer(
        [part.reference, part.candidate],
        ["external_loop", "buffered", "zerosize_ok"],
        op_dtypes=[np.float64] * 2,
        casting="unsafe",
        buffersize=CHUNK,
    ):
        error = second - first
        signal, noise, product = (
            float(np.einsum("i,i", *pair)) for pair in ((first, first), (error, error), (first, second))
        )
        total = total.plus(Sums(signal, noise, product, float(np.abs(error).max())))
    return total


def noise_shares(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return np.minimum(noise / np.maximum(signal, np.maximum(noise / MOST_NOISE, 1e-300)), MOST_NOISE)


class ErrorTable:
    """The sums of every sample."""

    def __init__(self, samples: Sequence[Mapping[PartKey, Sums]]) -> None:
        self.totals: dict[PartKey, Sums] = {}
        for sums in samples:
            self.totals.update((key, self.totals.get(key, Sums()).plus(each)) for key, each in sums.items())
        powers = [[sums.get(key, Sums())[:2] for sums in samples] for key in self.totals]
        self._powers = np.reshape(powers, (len(self.totals), len(samples), 2)).transpose(2, 0, 1)

    @property
    def identical(self) -> bool:
        return not self._powers[1].any()

    @property
    def silent(self) -> bool:
        """The reference gave nothing but zeros."""
        return not self._powers[0].any()

    def scoring(self) -> Scoring:
        def at(weights: np.ndarray) -> np.ndarray:
            worst = noise_shares(*(self._powers * weights).sum(axis=2)).max(initial=0)
            return against_float(np.array([1 - worst]))

        return Scoring(Measure(("signal kept",), at), error=float(noise_shares(*self._powers.sum(axis=2)).sum()))

    def outputs(self, non_finite: Mapping[str, int]) -> tuple[OutputError, ...]:
        """An output's non-finite values are counted with its first part."""
        pending = dict(non_finite)
        return tuple(
            OutputError(
                output=output,
                part=part,
                sqnr=_decibels(sums),
                cosine=_cosine(sums),
                max_abs=sums.max_abs,
                non_finite=pending.pop(output, 0),
                equal_share=1 - sums.noise / max(sums.signal, 1) if sums.discrete else None,
            )
            for (output, part), sums in self.totals.items()
        )


def _decibels(sums: Sums) -> float:
    if not (sums.signal and sums.noise):
        return -MAX_DB if sums.noise else MAX_DB
    return max(-MAX_DB, min(MAX_DB, 10 * math.log10(sums.signal / sums.noise)))


def _cosine(sums: Sums) -> float:
    if not sums.noise:
        return 1.0
    power = sums.signal if sums.discrete else sums.noise + 2 * sums.product - sums.signal
    lengths = math.sqrt(sums.signal) * math.sqrt(max(power, 0))
    return max(-1.0, min(1.0, sums.product / lengths)) if lengths else 0.0
