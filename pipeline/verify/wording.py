"""Numbers and names as the reports spell them."""

import re
import unicodedata
from collections.abc import Sequence

from pipeline.verify.evaluation import MAX_DB, Score

INVISIBLE = ("Cc", "Cs", "Zl", "Zp")
# Text direction overrides, and the two code points that XML forbids.
DECEPTIVE = frozenset(map(chr, (*range(0x202A, 0x202F), *range(0x2066, 0x206A), 0xFFFE, 0xFFFF)))
# A command of ours as messages quote it.
QUOTED_COMMAND = re.compile(r"\\?`(trt-pipeline[a-z -]*)\\?`")


def printable(text: object) -> str:
    """One line, in which whatever would steer a terminal or break XML is spelled out."""
    return "".join(
        char.encode("unicode_escape").decode() if char in DECEPTIVE or unicodedata.category(char) in INVISIBLE else char
        for char in str(text)
    )


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def figure(value: float, beside: float = 100) -> str:
    """Two decimals for points, and more where the metric that it stands `beside` has a smaller unit."""
    return f"{round(value, 2) + 0.0:.2f}" if abs(beside) >= 2 else f"{value:.4g}"


def both_figures(score: Score) -> tuple[str, str]:
    return figure(score.reference, score.reference), figure(score.candidate, score.reference)


def change(score: Score) -> str:
    return "goes from {} to {}".format(*both_figures(score))


def decibels(value: float) -> str:
    return "identical" if value >= MAX_DB else "no signal" if value <= -MAX_DB else f"{value:.1f} dB"
