"""The accuracy that a candidate is expected to keep, once labels have calibrated the float model's scores.

Noise changes an answer only at a near tie, and labels see just the few ties that did turn. Every near tie shows how
large the noise is, though, and every label shows what a gap between two scores is worth. Together they give the same
loss with far less chance in it, however over- or underconfident the float model is.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline.tasks.task import POINTS, MetricFunction

TOP_CLASSES = 10  # chosen: the other classes hardly ever become top-1
OCTAVES = np.arange(-8, 6.1, 0.25)  # the temperatures that are tried, as powers of 2
STRAY_SHARES = (0.001, 0.03, 0.1, 0.3, 0.6)  # those tried for the share of labels that the scores say nothing about
FEWEST_TIES = 12  # chosen: where fewer gaps are near 0, the noise is read from the smallest ones
TIE_WIDTH = 1.5  # in temperatures; a gap this wide has about a third of a tie's weight
MODEL_ERROR = 0.4  # chosen: how far off the expected loss may be, as a share of itself


class TopClasses(NamedTuple):
    """The classes that the float model scores highest, and what the candidate changes. Each has a row per answer."""

    classes: np.ndarray  # [rows, TOP_CLASSES], the best first
    gaps: np.ndarray  # how far each is behind the best
    gap_changes: np.ndarray  # in the candidate
    given_gap: np.ndarray  # how far the candidate's answer is behind, in the float model


def top_classes(reference: np.ndarray, candidate: np.ndarray) -> TopClasses:
    """Compares two models' scores, each [rows, classes]."""
    rows = np.arange(len(reference))
    classes = np.argsort(-reference, axis=1, kind="stable")[:, :TOP_CLASSES].copy()
    expected = np.take_along_axis(reference, classes, axis=1)
    change = np.take_along_axis(candidate, classes, axis=1) - expected
    given_gap = expected[:, 0] - reference[rows, candidate.argmax(axis=1)]
    return TopClasses(classes, expected[:, :1] - expected, change[:, :1] - change, given_gap)


def joined_top_classes(several: Iterable[TopClasses]) -> TopClasses:
    """Concatenates the rows of several samples."""
    return TopClasses(*map(np.concatenate, zip(*several, strict=True)))


def expected_accuracy(name: str, found: TopClasses, labels: np.ndarray, classes: int) -> MetricFunction:
    """Returns the float model's accuracy, and that less the expected loss. Each resample fits its own temperature."""
    temperatures = 2.0**OCTAVES
    stray, likelihoods = _fit(found, labels, classes, temperatures)
    smooth, direct = np.stack([_losses(found, temperature) for temperature in temperatures], axis=1)
    is_right = found.classes[:, 0] == labels

    def at(weights: np.ndarray) -> np.ndarray:
        best = _likeliest(likelihoods @ weights)
        predicted, observed = smooth[best] @ weights, direct[best] @ weights
        # Harm that is no noise, such as a lost class, shows in changed answers that cost more than chance allows.
        excess = max(observed - predicted - np.sqrt(np.square(direct[best]) @ weights), 0)
        right = is_right @ weights
        return POINTS * np.array([[right], [right - (1 - stray) * (predicted + excess)]]) / weights.sum()

    return MetricFunction((name,), at)


def _likeliest(log_likelihoods: np.ndarray) -> int:
    """Returns the index of the temperature. A Cauchy prior keeps it near 1 until the labels say otherwise."""
    return int(np.argmax(log_likelihoods - np.log1p(np.square(OCTAVES))))


def _probabilities(found: TopClasses, temperature: float) -> np.ndarray:
    odds = np.exp(-found.gaps / temperature)
    return odds / odds.sum(axis=1, keepdims=True)


def _fit(found: TopClasses, labels: np.ndarray, classes: int, temperatures: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the share of stray labels, and with it each label's log-likelihood as [temperatures, samples].

    Without that share, a few wrong labels on confident answers would pass for a high temperature.
    """
    is_label = found.classes == labels[:, None]
    chances = np.stack([(_probabilities(found, each) * is_label).sum(axis=1) for each in temperatures])

    def likelihoods(stray: float) -> np.ndarray:
        return np.log((1 - stray) * chances + stray / classes)

    def best_fit(stray: float) -> float:
        totals = likelihoods(stray).sum(axis=1)
        return float(totals[_likeliest(totals)])

    stray = max(STRAY_SHARES, key=best_fit)
    return stray, likelihoods(stray)


def _losses(found: TopClasses, temperature: float) -> np.ndarray:
    """Returns two estimates of each sample's loss: from the noise on its gap, and from the answer that it got.

    Moving evenly spread gaps by t costs 2T log cosh(t / 2T) for each unit of their density at 0. The weight is a
    kernel that estimates this density.
    """
    probabilities, gaps, changes = _probabilities(found, temperature), found.gaps[:, 1:], found.gap_changes[:, 1:]
    nearest = np.sort(gaps[:, 0])[min(FEWEST_TIES, len(gaps) // 10)]
    width = max(temperature, nearest / TIE_WIDTH, np.median(np.abs(changes[:, 0])))
    odds = np.exp(-gaps / width)
    weights = 6 * np.square(odds / np.square(1 + odds)) / width
    halves = changes / (2 * temperature)
    costs = 2 * temperature * (np.logaddexp(halves, -halves) - np.log(2))
    at_stake = probabilities[:, :1] + probabilities[:, 1:]
    # A tie decides only while no third class is ahead. The root fits simulated noise on 10 classes and on 1,000.
    leading = np.sqrt((1 + odds) / (1 + odds.sum(axis=1, keepdims=True)))
    smooth = (at_stake * leading * weights * costs).sum(axis=1)
    direct = probabilities[:, 0] * -np.expm1(-found.given_gap / temperature)
    return np.stack([np.minimum(smooth, 1), direct])
