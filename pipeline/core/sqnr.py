"""The signal-to-quantization-noise ratio (SQNR), from sums that add up over samples."""

import math
from dataclasses import dataclass, replace

import numpy as np

MAX_DB = 200.0  # replaces infinity, which JSON lacks; chosen well above float32's precision of about 144 dB
CHUNK = 1 << 16  # values compared at a time; chosen so that they stay in the CPU's cache


@dataclass(frozen=True)
class ErrorSums:
    """Sums that compare a candidate's values with the reference's. For discrete values, signal and noise are counts."""

    signal: float = 0.0  # the sum of the reference's squares
    noise: float = 0.0  # the sum of the squared differences
    dot_product: float = 0.0  # of the reference and the candidate
    max_abs: float = 0.0  # the largest difference
    amax: float = 0.0  # the reference's largest magnitude
    non_finite: bool = False  # the candidate has NaN or infinity where the reference has none
    discrete: bool = False

    @classmethod
    def of(cls, reference: np.ndarray, candidate: np.ndarray) -> "ErrorSums":
        """Returns the sums for two arrays of one shape. Non-finite reference values, such as masks, are skipped."""
        chunks = np.nditer(
            [reference, candidate],
            ["external_loop", "buffered", "zerosize_ok"],
            op_dtypes=[np.result_type(reference, candidate, np.float32)] * 2,
            casting="unsafe",
            buffersize=CHUNK,
        )
        with np.errstate(all="ignore"):
            return sum((_of_chunk(*chunk) for chunk in chunks), cls())

    @classmethod
    def of_discrete(cls, reference: np.ndarray, candidate: np.ndarray) -> "ErrorSums":
        """Counts the values that differ, for class indices and the like."""
        differing = int(np.count_nonzero(reference != candidate))
        max_abs = cls.of(reference, candidate).max_abs if reference.dtype.kind in "fiub" else 0.0
        return cls(reference.size, differing, reference.size - differing, max_abs, discrete=True)

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(
            self.signal + other.signal,
            self.noise + other.noise,
            self.dot_product + other.dot_product,
            max(self.max_abs, other.max_abs),
            max(self.amax, other.amax),
            self.non_finite or other.non_finite,
            self.discrete or other.discrete,
        )

    @property
    def noise_share(self) -> float:
        """The noise power as a share of the signal power, at most 1."""
        if self.non_finite:
            return 1.0
        return min(self.noise / self.signal, 1.0) if self.signal else float(self.noise > 0)

    @property
    def sqnr(self) -> float:
        """The SQNR in dB."""
        if not self.signal:
            return -MAX_DB if self.noise else MAX_DB
        return to_decibels(self.noise / self.signal)

    @property
    def cosine(self) -> float:
        """The cosine similarity of the two."""
        if not self.noise:
            return 1.0
        candidate_power = self.signal if self.discrete else self.noise + 2 * self.dot_product - self.signal
        norms = math.sqrt(self.signal) * math.sqrt(max(candidate_power, 0))
        return max(-1.0, min(1.0, self.dot_product / norms)) if norms else 0.0


def to_decibels(noise_share: float) -> float:
    """Converts noise power over signal power to an SQNR within +-MAX_DB."""
    if noise_share <= 0:
        return MAX_DB
    return max(-MAX_DB, min(MAX_DB, 10 * math.log10(1 / noise_share)))


def decibels(value: float) -> str:
    """Formats an SQNR, with words for the two ends of its range."""
    if value >= MAX_DB:
        return "identical"
    return "no signal" if value <= -MAX_DB else f"{value:.1f} dB"


def _of_chunk(reference: np.ndarray, candidate: np.ndarray) -> ErrorSums:
    import cv2  # its norms sum in float64 without a copy, at five times NumPy's speed. Not every command loads it

    noise, max_abs = cv2.norm(reference, candidate, cv2.NORM_L2SQR), cv2.norm(reference, candidate, cv2.NORM_INF)
    if math.isnan(noise) or math.isinf(max_abs):
        usable = np.isfinite(candidate - reference)
        non_finite = bool((np.isfinite(reference) & ~usable).any())
        sums = _of_chunk(reference[usable], candidate[usable]) if usable.any() else ErrorSums()
        return replace(sums, non_finite=non_finite)
    signal = cv2.norm(reference, cv2.NORM_L2SQR)
    dot_product = (signal + cv2.norm(candidate, cv2.NORM_L2SQR) - noise) / 2
    return ErrorSums(signal, noise, dot_product, max_abs, cv2.norm(reference, cv2.NORM_INF))
