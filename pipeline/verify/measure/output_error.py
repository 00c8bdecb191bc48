"""Signal and noise of each output part, as sums that add up over samples."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from pipeline.core.sqnr import ErrorSums
from pipeline.tasks.recognition.clues import EMBEDDING_NAME
from pipeline.tasks.task import MetricFunction, OutputPart, TaskMetrics, against_float
from pipeline.verify.measure.evaluation import OutputError

PartKey = tuple[str, str | None]
MAX_NOISE_RATIO = 1e3  # noise over signal power; an arbitrary cap that keeps the figure finite where the signal is 0


def sum_parts(parts: Iterable[OutputPart]) -> dict[PartKey, ErrorSums]:
    """Returns the error sums of each output part."""
    totals: dict[PartKey, ErrorSums] = {}
    for part in parts:
        key = (part.output, part.name)
        sum_up = ErrorSums.of_discrete if part.discrete else ErrorSums.of
        totals[key] = totals.get(key, ErrorSums()) + sum_up(part.reference, part.candidate)
    return totals


def noise_shares(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Returns noise power over signal power, capped at MAX_NOISE_RATIO."""
    return np.minimum(noise / np.maximum(signal, np.maximum(noise / MAX_NOISE_RATIO, 1e-300)), MAX_NOISE_RATIO)


class ErrorTable:
    """The error sums of every output part and sample."""

    def __init__(self, samples: Sequence[Mapping[PartKey, ErrorSums]]) -> None:
        self.totals: dict[PartKey, ErrorSums] = {}
        for sums in samples:
            for key, each in sums.items():
                self.totals[key] = self.totals.get(key, ErrorSums()) + each
        cells = [sums.get(key, ErrorSums()) for key in self.totals for sums in samples]
        powers = [[cell.signal for cell in cells], [cell.noise for cell in cells]]
        self._powers = np.reshape(powers, (2, len(self.totals), len(samples)))  # signal and noise, part, sample

    @property
    def identical(self) -> bool:
        """Whether no output part has any error."""
        return not self._powers[1].any()

    @property
    def all_zero(self) -> bool:
        """Whether the reference gave nothing but zeros."""
        return not self._powers[0].any()

    def scoring(self) -> TaskMetrics:
        """Returns the `raw` metric: 1 - noise power / signal power of the worst part."""

        def at(weights: np.ndarray) -> np.ndarray:
            worst = noise_shares(*(self._powers * weights).sum(axis=2)).max(initial=0)
            return against_float(np.array([1 - worst]))

        return TaskMetrics(MetricFunction(("signal kept",), at), sample_errors=self.noise_of(self.names))

    def of_output(self, output: str) -> MetricFunction:
        """Returns how much of one output is kept: the signal of its worst part, or for an embedding the cosine."""
        powers = self._powers[:, [name == output for name, _ in self.totals]]
        is_embedding = EMBEDDING_NAME.search(output) is not None

        def at(weights: np.ndarray) -> np.ndarray:
            worst = noise_shares(*(powers * weights).sum(axis=2)).max(initial=0)
            return against_float(np.array([(1 + worst) ** -0.5 if is_embedding else 1 - worst]))

        return MetricFunction((f"{'cosine' if is_embedding else 'signal kept'} of {output}",), at)

    def noise_of(self, outputs: Collection[str]) -> np.ndarray:
        """Returns each sample's part of these outputs' noise, as a share of their signal."""
        chosen = self._powers[:, [name in outputs for name, _ in self.totals]]
        signal, noise = chosen.sum(axis=2)
        return noise_shares(signal, noise) / np.maximum(noise, 1e-300) @ chosen[1]

    @property
    def names(self) -> list[str]:
        """The outputs' names."""
        return list(dict.fromkeys(name for name, _ in self.totals))

    def outputs(self, non_finite: Mapping[str, int]) -> tuple[OutputError, ...]:
        """Returns each part's error over all samples. An output's non-finite values count with its first part."""
        pending = dict(non_finite)
        return tuple(
            OutputError(
                output=output,
                part=part,
                sqnr=sums.sqnr,
                cosine=sums.cosine,
                max_abs=sums.max_abs,
                non_finite=pending.pop(output, 0),
                equal_share=1 - sums.noise / max(sums.signal, 1) if sums.discrete else None,
            )
            for (output, part), sums in self.totals.items()
        )
