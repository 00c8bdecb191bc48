"""Formatting names and counts for messages."""

import unicodedata
from collections.abc import Sequence

PROGRAM = "trt-pipeline"
CONTROL_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
# Text direction overrides, and the two code points that XML forbids.
UNSAFE_CHARACTERS = frozenset(map(chr, (*range(0x202A, 0x202F), *range(0x2066, 0x206A), 0xFFFE, 0xFFFF)))


def printable(text: object) -> str:
    """Returns the text as one line, with characters that would control a terminal or break XML escaped."""
    return "".join(map(_escaped, str(text)))


def printable_lines(text: str) -> str:
    """Returns the text with its line breaks, and every other control character escaped."""
    return "\n".join(map(printable, text.split("\n")))


def _escaped(char: str) -> str:
    unsafe = char in UNSAFE_CHARACTERS or unicodedata.category(char) in CONTROL_CATEGORIES
    return char.encode("unicode_escape").decode() if unsafe else char


def listed(names: Sequence[str], most: int = 3) -> str:
    """Returns the first `most` names, and a count of the rest: "a, b, c and 2 more"."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text


def counted(count: int, noun: str) -> str:
    """Returns the count with its noun in the singular or plural: "1 class", "2 classes"."""
    plural = noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def milliseconds(ms: float) -> str:
    """Returns a number of milliseconds with three digits, such as "0.180", or whole from 100."""
    return f"{ms:#.3g}" if ms < 99.95 else f"{ms:.0f}"


def duration(seconds: float) -> str:
    """Returns a time in the unit that reads best, such as "0.4 s", "35 s" or "12 min"."""
    if seconds < 10:
        return f"{max(seconds, 0):.1f} s"
    return f"{seconds:.0f} s" if seconds < 180 else f"{seconds / 60:.0f} min"
