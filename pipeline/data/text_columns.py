"""The columns of a table that were not chosen, and whether the model should have seen one of them."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data.classes import comparable
from pipeline.data.text_tables import TEXT_COLUMNS, TextRow

TEXT_NAMES = {comparable(name) for names in TEXT_COLUMNS for name in names} | {"answer", "context", "document", "title"}
FEWEST_WORDS = 4  # of a sentence; chosen above those of a person's name or a date


def unread_columns(rows: Sequence[TextRow]) -> dict[str, list[str]]:
    """Returns the cells of each column that is neither a text nor the label."""
    columns = defaultdict(list)
    for row in rows:
        for name, cell in row.others:
            columns[name].append(cell)
    return columns


def refuse_unread_text(rows: Sequence[TextRow], path: Path) -> None:
    """Raises if a further column holds text. Only the user knows whether the model takes it, and in which order."""
    for name, cells in unread_columns(rows).items():
        fewest = 1 if comparable(name) in TEXT_NAMES else FEWEST_WORDS
        if 2 * sum(_words(cell) >= fewest for cell in cells) > len(cells):
            raise InputError(
                f"The column {name!r} of {path} holds text too, and would not be read. "
                "Give --text-column: once for a single text, or twice for a pair."
            )


def _words(cell: str) -> int:
    start = cell[:200]
    unspaced = sum(unicodedata.category(each) == "Lo" for each in start)  # Chinese or Thai: about two to a word
    return max(sum(word.strip(".,;:!?").isalpha() for word in start.split()), unspaced // 2)
