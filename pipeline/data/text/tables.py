"""Text and labels from a CSV, TSV, JSON Lines or plain text file."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import NOT_TEXT, read_text
from pipeline.core.options import DataOptions
from pipeline.core.wording import listed
from pipeline.data.limits import MAX_JSON_BYTES, MAX_SAMPLES
from pipeline.data.model.classes import comparable

TEXT_SUFFIXES = frozenset({".csv", ".tsv", ".jsonl", ".ndjson", ".txt"})
TEXT_COLUMNS = (
    *(("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("text_a", "text_b"), ("text", "text_pair"), ("sentence_a", "sentence_b"), ("anchor", "positive")),
    *product(("query", "question"), ("passage", "document", "context", "sentence", "text", "answer")),
    *((name,) for name in ("text", "sentence", "review", "content", "query", "question", "body")),
)
LABEL_COLUMNS = ("label", "labels", "class", "target", "category", "sentiment")
DELIMITERS = "\t,;|"
FEWEST_WORDS = 4  # of a sentence; chosen above those of a person's name or a date
MOST_TITLE_ROWS = 20  # above the header; a chosen bound


class TextRow(NamedTuple):
    """One sample: a text or a pair of them, and its label as it was written."""

    line: int
    texts: tuple[str, ...]
    label: str | None
    others: tuple[tuple[str, str], ...] = ()  # the name and the cell of each column that is not read


class ColumnChoice(NamedTuple):
    """Where a table's texts and labels are."""

    texts: tuple[int, ...]
    label: int | None
    header: Sequence[str] = ()


def read_text_rows(path: Path, options: DataOptions) -> list[TextRow]:
    """Returns a file's samples. Blank rows are skipped. A .txt file is a table only if a column is named."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over {MAX_JSON_BYTES >> 30} GB. Give a part of it.")
    content, suffix = read_text(path).rstrip("\x1a"), path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        rows = _json_lines(content, path, options)
    elif suffix == ".txt" and not (options.text_column or options.label_column or _has_a_header(content, options)):
        rows = _plain_lines(content, path, options)
    else:
        rows = _table(content, path, options)
    if not 0 < len(rows) <= MAX_SAMPLES:
        raise InputError(f"{path} holds {len(rows):,} texts. Give from 1 to {MAX_SAMPLES:,}.")
    return rows


def _plain_lines(content: str, path: Path, options: DataOptions) -> list[TextRow]:
    rows = [TextRow(at, (line.strip(),), None) for at, line in enumerate(content.split("\n"), 1) if line.strip()]
    if len(rows) > 1 and all("\t" in row.texts[0] for row in rows):
        return _table(content, path, options)
    return rows


def _has_a_header(content: str, options: DataOptions) -> bool:
    """Returns whether a .txt file is a table. A sentence may hold commas, so those need two known columns."""
    first = content.partition("\n")[0].replace('"', "")
    found = _columns(re.split(f"[{DELIMITERS}]", first), options)
    return found is not None and ("\t" in first or found.label is not None or len(found.texts) > 1)


def _columns(header: Sequence[str], options: DataOptions) -> ColumnChoice | None:
    names = [comparable(cell).replace(" ", "") for cell in header]

    def place(name: str) -> int | None:
        wanted = comparable(name).replace(" ", "")
        return names.index(wanted) if wanted in names else None

    for wanted in [options.text_column] if options.text_column else TEXT_COLUMNS:
        texts = [at for at in map(place, wanted) if at is not None]
        labels = [
            at for at in map(place, [options.label_column] if options.label_column else LABEL_COLUMNS) if at is not None
        ]
        labels = [at for at in labels if at not in texts]  # a pair may be `source` and `target`
        if len(texts) == len(wanted) and (labels or not options.label_column):
            return ColumnChoice(tuple(texts), labels[0] if labels else None, header)
    return None


def _no_columns(path: Path, header: Sequence[str]) -> InputError:
    return InputError(
        f"Cannot tell the columns of {path}, which starts with {listed([repr(cell[:40]) for cell in header], 8)}. Give "
        "--text-column and --label-column: their names, or their numbers from 1 if there is no header."
    )


def _json_lines(content: str, path: Path, options: DataOptions) -> list[TextRow]:
    rows = []
    for number, line in enumerate(content.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not JSON: {one_line(error)}. Correct it.") from error
        record = record if isinstance(record, dict) else {"text": record}
        columns = _columns(list(record), options)
        if columns is None:
            raise _no_columns(Path(f"{path}, line {number}"), list(record))
        values = list(record.values())
        if any(isinstance(values[at], list | dict) for at in columns.texts):
            raise InputError(f"{path}, line {number} has a list or an object for its text. Give each text as a string.")
        if NOT_TEXT.search("".join(str(values[at]) for at in columns.texts)):
            raise InputError(f"{path}, line {number} escapes half of a character, or a NUL. Correct or remove it.")
        rows.append(_row(number, ["" if value is None else str(value) for value in values], columns, path))
    return rows


def _table(content: str, path: Path, options: DataOptions) -> list[TextRow]:
    numbers = [*options.text_column, *filter(None, [options.label_column])]
    if options.text_column and all(each.isdecimal() and int(each) for each in numbers):
        places = [int(each) - 1 for each in numbers]
        columns = ColumnChoice(tuple(places[: len(options.text_column)]), places[-1] if options.label_column else None)
        return _by_number(_records(content, _delimiter(content), path), columns, path)
    top = content.split("\n", MOST_TITLE_ROWS)[:MOST_TITLE_ROWS]
    for skipped, line in enumerate(top):
        # The widest split first: a header of one column fits every delimiter.
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in DELIMITERS}
        delimiter = max(splits, key=lambda each: (len(splits[each]), (each == ",") == (path.suffix.lower() == ".csv")))
        if found := _columns(splits[delimiter], options):
            body = "\n" * (skipped + 1) + "".join(content.split("\n", skipped + 1)[skipped + 1 :])
            return _under_header(splits[delimiter], _records(body, delimiter, path), found, path)
    if not options.text_column and (rows := _unnamed_pairs(content, path, options)):
        return rows
    raise _no_columns(path, re.split(f"[{DELIMITERS}]", next(filter(str.strip, top), "")))


def _delimiter(content: str) -> str:
    first = content.lstrip().partition("\n")[0]
    if "\t" in first:
        return "\t"
    return max(DELIMITERS, key=lambda each: len(next(csv.reader([first], delimiter=each), [])))


def _unnamed_pairs(content: str, path: Path, options: DataOptions) -> list[TextRow] | None:
    """Returns the rows of a table in which just two columns hold sentences, under any header or none."""
    records = _records(content, _delimiter(content), path)
    if len(records) < 2 or len({len(cells) for _, cells in records}) > 1:  # such as sentences that hold commas
        return None
    columns = zip(*(cells for _, cells in records[1:]), strict=True)
    texts = tuple(at for at, cells in enumerate(columns) if are_sentences(cells))
    if len(texts) != 2:
        return None
    counts = ([_word_count(cells[at]) for at in texts] for _, cells in records)
    start = next(row for row, words in enumerate(counts) if min(words) and max(words) > 2)  # below titles and header
    if not start:
        label = options.label_column
        if label and not (label.isdecimal() and int(label)):
            return None
        return _by_number(records, ColumnChoice(texts, int(label) - 1 if label else None), path)
    header = records[start - 1][1]
    found = _columns(header, replace(options, text_column=tuple(header[at] for at in texts)))
    return found and _under_header(header, records[start:], found, path)


def are_sentences(cells: Sequence[str], fewest: int = FEWEST_WORDS) -> bool:
    """Returns whether most cells of a column have this many words."""
    return 2 * sum(_word_count(cell) >= fewest for cell in cells) > len(cells)


def _word_count(cell: str) -> int:
    """Returns about how many words a cell starts with."""
    start = cell[:200]
    unspaced = sum(unicodedata.category(each) == "Lo" for each in start)  # Chinese or Thai: about two to a word
    return max(sum(word.strip(".,;:!?").isalpha() for word in start.split()), unspaced // 2)


def _by_number(records: list[tuple[int, list[str]]], columns: ColumnChoice, path: Path) -> list[TextRow]:
    width = min((len(cells) for _, cells in records), default=0)
    last = max(*columns.texts, columns.label or 0)
    for line, cells in records:
        if len(cells) <= last:
            raise InputError(f"{path}, line {line} has no column {last + 1}. Correct it, or the columns' numbers.")
    for line, cells in records:
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(f"{path}, line {line} has more cells than others. Quote text that holds the separator.")
    columns = columns._replace(header=[str(at + 1) for at in range(width)])
    return [_row(line, cells, columns, path) for line, cells in records]


def _under_header(
    header: list[str], records: list[tuple[int, list[str]]], columns: ColumnChoice, path: Path
) -> list[TextRow]:
    names = [comparable(cell) for cell in header]
    for at in (*columns.texts, columns.label):
        if at is not None and names.count(names[at]) > 1:
            raise InputError(f"{path} has two columns named {header[at]!r}. Rename one.")
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line} has more cells than the header. Quote text that holds the separator."
            )
    repeated = [[comparable(cell) for cell in cells] == names for _, cells in records]
    return [_row(line, cells, columns, path) for (line, cells), skip in zip(records, repeated, strict=True) if not skip]


def _records(content: str, delimiter: str, path: Path) -> list[tuple[int, list[str]]]:
    """Returns each row that is not blank, with its first line. A TSV file may quote nothing, and hold stray quotes."""

    def parsed(quoting: Any) -> list[tuple[int, list[str]]]:
        reader = csv.reader(
            io.StringIO(content), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
        )
        rows, line = [], 1
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((line, cells))
            line = reader.line_num + 1
        return rows

    try:
        rows = parsed(csv.QUOTE_MINIMAL)
    except csv.Error as error:
        if delimiter != "\t" or "limit" in str(error):
            raise InputError(f"{path} is not a valid table: {one_line(error)}. Save it again as CSV.") from error
        return parsed(csv.QUOTE_NONE)
    swallows_rows = delimiter == "\t" and any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells)
    return parsed(csv.QUOTE_NONE) if swallows_rows else rows


def _row(line: int, cells: Sequence[str], columns: ColumnChoice, path: Path) -> TextRow:
    def cell(at: int) -> str:
        return cells[at].strip() if at < len(cells) else ""

    if not any(map(cell, columns.texts)):
        raise InputError(f"{path}, line {line} has no text. Remove the row, or check --text-column.")
    read = (*columns.texts, columns.label)
    others = tuple((name, cell(at)) for at, name in enumerate(columns.header) if at not in read)
    label = None if columns.label is None else cell(columns.label)
    return TextRow(line, tuple(map(cell, columns.texts)), label, others)
