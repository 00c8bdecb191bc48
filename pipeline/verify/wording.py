"""Numbers and names as the reports spell them."""

import re
import unicodedata
from collections.abc import Sequence

from pipeline.verify.evaluation import MAX_DB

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


def figure(value: float) -> str:
    """Two decimals for points; more for a user's metric in a small unit."""
    return f"{value + 0:.2f}" if abs(value) >= 1 or round(value, 4) == round(value, 2) else f"{value:.3g}"


def decibels(value: float) -> str:
    return "identical" if value >= MAX_DB else "no signal" if value <= -MAX_DB else f"{value:.1f} dB"
