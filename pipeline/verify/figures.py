"""Formatting of metrics and commands in reports."""

import re

from pipeline.verify.measure.evaluation import Score

# A trt-pipeline command in backticks, as messages quote it.
QUOTED_COMMAND = re.compile(r"\\?`(trt-pipeline[a-z -]*)\\?`")


def figure(value: float, beside: float = 100) -> str:
    """Formats a metric with two decimals, or four significant digits if the reference value `beside` is under 2."""
    return f"{round(value, 2) + 0.0:.2f}" if abs(beside) >= 2 else f"{value:.4g}"


def format_pair(score: Score) -> tuple[str, str]:
    """Formats the float model's and the candidate's value at the same precision."""
    return figure(score.reference, score.reference), figure(score.candidate, score.reference)


def change(score: Score) -> str:
    """Returns the phrase "goes from <float> to <candidate>"."""
    return "goes from {} to {}".format(*format_pair(score))
