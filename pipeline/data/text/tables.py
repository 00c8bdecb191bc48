"""Text and labels from a CSV, TSV, JSON Lines or plain text file."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import NOT_TEXT, read_text
from pipeline.core.options import DataOptions
from pipeline.core.runtime.progress import log
from pipeline.core.wording import listed
from pipeline.data import import_extra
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
SNIFFED_LINES = 50  # chosen
EXCEL_HINT = re.compile(f"\\Asep=[{DELIMITERS}]$", re.MULTILINE)
FENCE = re.compile(r"(`{3,}|~{3,}) ?\w*")  # of a block in Markdown
TOTAL_WORDS = re.compile(r"(grand )?(totals?|sum) ?:?")
Record = tuple[int, list[str]]  # a row's first line, and its cells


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


def read_table_text(path: Path) -> str:
    """Returns a table's text, within the size limit. Excel's hint, DOS's end mark and a fence are no rows."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over {MAX_JSON_BYTES >> 30} GB. Give a part of it.")
    return _unfenced(EXCEL_HINT.sub("", read_text(path).rstrip("\x1a")))


def _unfenced(content: str) -> str:
    """Blanks the fence of a table that was copied from Markdown, and any title above it. Lines keep their numbers."""
    body, _, last = content.rstrip().rpartition("\n")
    if not FENCE.fullmatch(last):
        return content
    for number, line in _top_lines(body):
        if FENCE.fullmatch(line.strip()):
            return _below(body, number)
    return content


def _top_lines(content: str) -> list[tuple[int, str]]:
    """Returns the lines that may be titles or the header, each with its number."""
    return list(enumerate(content.split("\n", MOST_TITLE_ROWS)[:MOST_TITLE_ROWS], 1))


def _below(content: str, number: int) -> str:
    """Returns the text with its first lines blanked, up to this one."""
    return "\n" * number + "".join(content.split("\n", number)[number:])


def numbered_lines(content: str) -> list[tuple[int, str]]:
    """Returns the lines that are not blank, each with its number."""
    return [(number, line) for number, line in enumerate(content.split("\n"), 1) if line.strip()]


def first_column(header: Sequence[str], names: Sequence[str], taken: Sequence[int] = ()) -> int | None:
    """Returns the column of the first of these names that the header has, in any case and spacing."""
    keys = list(map(_column_key, header))
    for key in map(_column_key, names):
        if key in keys and keys.index(key) not in taken:
            return keys.index(key)
    return None


@lru_cache(maxsize=1024)  # each line of JSON has its own header
def _column_key(name: str) -> str:
    return comparable(name).replace(" ", "")


def read_text_rows(path: Path, options: DataOptions) -> list[TextRow]:
    """Returns a file's samples. Blank rows are skipped. A .txt file is a table only if a column is named."""
    content, suffix = read_table_text(path), path.suffix.lower()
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
    rows = [TextRow(number, (line.strip(),), None) for number, line in numbered_lines(content)]
    has_only_tabbed_rows = len(rows) > 1 and all("\t" in row.texts[0] for row in rows)
    if has_only_tabbed_rows or _last_title_line(content):
        return _table(content, path, options)
    return rows


def _has_a_header(content: str, options: DataOptions) -> bool:
    """Returns whether a .txt file is a table. A sentence may hold commas, so those need two known columns."""
    for _, line in _top_lines(content):
        found = _columns(re.split(f"[{DELIMITERS}]", line.replace('"', "")), options)
        if found and ("\t" in line or found.label is not None or len(found.texts) > 1):
            return True
    return False


def _last_title_line(content: str) -> int:
    """Returns the number of the last line above a table with tabs, or 0. Prose holds no tabs, so titles stand out."""
    lines = numbered_lines(content)
    titles = list(takewhile(lambda numbered: "\t" not in numbered[1], lines))
    rows = lines[len(titles) :]
    if 0 < len(titles) < min(len(rows), MOST_TITLE_ROWS) and all("\t" in line for _, line in rows):
        return titles[-1][0]
    return 0


def _without_known_header(content: str, path: Path) -> list[Record]:
    """Returns a table's rows, from below any title."""
    title_end = _last_title_line(content)
    if title_end:
        log.warning("%s, line %d has no tab, unlike the rows below it, and is left out as a title.", path, title_end)
        content = _below(content, title_end)
    return _records(content, _sniffed_delimiter(content), path)


def _columns(header: Sequence[str], options: DataOptions) -> ColumnChoice | None:
    label_names = [options.label_column] if options.label_column else LABEL_COLUMNS
    for names in [options.text_column] if options.text_column else TEXT_COLUMNS:
        texts = []
        for name in names:
            column = first_column(header, [name])
            if column is not None:
                texts.append(column)
        if len(texts) < len(names):
            continue
        label = first_column(header, label_names, taken=texts)  # a pair may be `source` and `target`
        if label is not None or not options.label_column:
            return ColumnChoice(tuple(texts), label, header)
    return None


def _no_columns(path: Path, header: Sequence[str]) -> InputError:
    return InputError(
        f"Cannot tell the columns of {path}, which starts with {listed([repr(cell[:40]) for cell in header], 8)}. Give "
        "--text-column and --label-column: their names, or their numbers from 1 if there is no header."
    )


def _json_lines(content: str, path: Path, options: DataOptions) -> list[TextRow]:
    rows = []
    for number, line in numbered_lines(content):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not JSON: {one_line(error)}. Correct it.") from error
        if not isinstance(record, dict):
            record = {"text": record}
        columns = _columns(list(record), options)
        if columns is None:
            raise _no_columns(Path(f"{path}, line {number}"), list(record))
        values = list(record.values())
        for at in columns.texts:
            if isinstance(values[at], list | dict):
                raise InputError(
                    f"{path}, line {number} has a list or an object for its text. Give each text as a string."
                )
            if NOT_TEXT.search(str(values[at])):
                raise InputError(f"{path}, line {number} escapes half of a character, or a NUL. Correct or remove it.")
        rows.append(_row(number, ["" if value is None else str(value) for value in values], columns, path))
    return rows


def _table(content: str, path: Path, options: DataOptions) -> list[TextRow]:
    numbers = [*options.text_column, *filter(None, [options.label_column])]
    if options.text_column and all(map(_is_column_number, numbers)):
        texts = tuple(int(number) - 1 for number in options.text_column)
        return _by_number(_without_known_header(content, path), texts, path, options)
    for number, line in _top_lines(content):
        header, delimiter = _as_header(line, path)
        columns = _columns(header, options)
        if columns:
            return _under_header(_records(_below(content, number), delimiter, path), columns, path)
    if not options.text_column:
        rows = _unnamed_pairs(content, path, options)
        if rows:
            return rows
    first = _below(content, _last_title_line(content)).strip("\n").partition("\n")[0]
    raise _no_columns(path, re.split(f"[{DELIMITERS}]", first))


def _is_column_number(name: str) -> bool:
    return name.isdecimal() and int(name) > 0


def _as_header(line: str, path: Path) -> tuple[list[str], str]:
    """Returns the most names that a line splits into, and their delimiter. A single name has its suffix's."""
    splits = []
    for delimiter in (",", *DELIMITERS) if path.suffix.lower() == ".csv" else ("\t", ";", "|", ","):
        reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
        splits.append((next(reader, []), delimiter))
    return max(splits, key=lambda split: len(split[0]))


def _sniffed_delimiter(content: str) -> str:
    """Returns the delimiter of a table without a known header. The standard library's sniffer fails on prose."""
    lines = content.lstrip().split("\n", SNIFFED_LINES)[:SNIFFED_LINES]
    possible = [delimiter for delimiter in DELIMITERS if delimiter in lines[0]]
    if not possible or "\t" in possible:  # prose holds no tabs
        return "\t"
    if len(possible) == 1:
        return possible[0]
    sample = "\n".join(lines)[: csv.field_size_limit()]
    dialect = import_extra("clevercsv", "text").Sniffer().sniff(sample, possible)
    return (dialect and dialect.delimiter) or possible[0]


def _unnamed_pairs(content: str, path: Path, options: DataOptions) -> list[TextRow] | None:
    """Returns the rows of a table in which just two columns hold sentences, under any header or none."""
    records = _without_known_header(content, path)
    rows = [cells for _, cells in records]
    if len(rows) < 2 or len(set(map(len, rows))) > 1:  # such as sentences that hold commas
        return None
    texts = tuple(at for at, cells in enumerate(zip(*rows[1:], strict=True)) if are_sentences(cells))
    if len(texts) != 2:
        return None
    start = 0  # below any titles and the header
    while not _is_a_pair(rows[start][texts[0]], rows[start][texts[1]]):
        start += 1
    if not start:
        if options.label_column and not _is_column_number(options.label_column):
            return None
        return _by_number(records, texts, path, options)
    header = rows[start - 1]
    columns = _columns(header, replace(options, text_column=(header[texts[0]], header[texts[1]])))
    return columns and _under_header(records[start:], columns, path)


def _is_a_pair(first: str, second: str) -> bool:
    fewer, more = sorted([_word_count(first), _word_count(second)])
    return fewer > 0 and more > 2


def are_sentences(cells: Sequence[str], fewest: int = FEWEST_WORDS) -> bool:
    """Returns whether most cells of a column have this many words."""
    return 2 * sum(_word_count(cell) >= fewest for cell in cells) > len(cells)


def _word_count(cell: str) -> int:
    """Returns about how many words a cell starts with."""
    start = cell[:200]
    unspaced = sum(unicodedata.category(each) == "Lo" for each in start)  # Chinese or Thai: about two to a word
    return max(sum(word.strip(".,;:!?").isalpha() for word in start.split()), unspaced // 2)


def _by_number(records: list[Record], texts: tuple[int, ...], path: Path, options: DataOptions) -> list[TextRow]:
    label = int(options.label_column) - 1 if options.label_column else None
    last = max(*texts, label or 0)
    for line, cells in records:
        if len(cells) <= last:
            raise InputError(f"{path}, line {line} has no column {last + 1}. Correct it, or the columns' numbers.")
    width = min((len(cells) for _, cells in records), default=0)
    header = list(map(str, range(1, width + 1)))
    return _rows(records, ColumnChoice(texts, label, header), path, "others")


def _under_header(records: list[Record], columns: ColumnChoice, path: Path) -> list[TextRow]:
    names = list(map(comparable, columns.header))
    for at in (*columns.texts, columns.label):
        if at is not None and names.count(names[at]) > 1:
            raise InputError(f"{path} has two columns named {columns.header[at]!r}. Rename one.")
    without_repeated_headers = [(line, cells) for line, cells in records if list(map(comparable, cells)) != names]
    return _rows(without_repeated_headers, columns, path, "the header")


def _rows(records: list[Record], columns: ColumnChoice, path: Path, widest: str) -> list[TextRow]:
    for line, cells in records:
        if not _is_blank(cells[len(columns.header) :]):
            raise InputError(f"{path}, line {line} has more cells than {widest}. Quote text that holds the separator.")
    if _ends_in_totals(records, columns):
        log.warning("%s, line %d holds the table's totals, and is left out.", path, records[-1][0])
        records = records[:-1]
    return [_row(line, cells, columns, path) for line, cells in records]


def _ends_in_totals(records: list[Record], columns: ColumnChoice) -> bool:
    """Returns whether the last row is a word such as "Total" and numbers, in a way that no sample could be."""
    if len(records) < 2:
        return False
    last = records[-1][1]
    first, *others = [at for at, cell in enumerate(last) if cell.strip()]
    if not TOTAL_WORDS.fullmatch(comparable(last[first])) or any(_number(last[at]) is None for at in others):
        return False
    if first not in columns.texts:
        return True
    # The word may be a sample's text. Then its other cells are like those above.
    for at in range(len(columns.header)):
        above = [_cell(cells, at) for _, cells in records[:-1]]
        if at == columns.label and not _cell(last, at) and all(above):
            return True
        total, numbers = _number(_cell(last, at)), list(map(_number, above))
        if total is not None and total not in numbers and math.isclose(total, sum(filter(None, numbers))):
            return True
    return False


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _cell(cells: Sequence[str], at: int) -> str:
    return cells[at].strip() if at < len(cells) else ""


def _is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def _records(content: str, delimiter: str, path: Path) -> list[Record]:
    """Returns each row that is not blank, with its first line. A TSV file may quote nothing, and hold stray quotes."""

    def parsed(quoting: Any) -> list[Record]:
        reader = csv.reader(
            io.StringIO(content), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
        )
        rows, line = [], 1
        for cells in reader:
            if not _is_blank(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
        return rows

    try:
        rows = parsed(csv.QUOTE_MINIMAL)
    except csv.Error as error:
        if delimiter != "\t" or "limit" in str(error):
            raise InputError(f"{path} is not a valid table: {one_line(error)}. Save it again as CSV.") from error
        return parsed(csv.QUOTE_NONE)
    if delimiter == "\t":
        for _, cells in rows:
            if any("\t" in cell and "\n" in cell for cell in cells):  # a stray quote has swallowed rows
                return parsed(csv.QUOTE_NONE)
    return rows


def _row(line: int, cells: Sequence[str], columns: ColumnChoice, path: Path) -> TextRow:
    texts = tuple(_cell(cells, at) for at in columns.texts)
    if not any(texts):
        raise InputError(f"{path}, line {line} has no text. Remove the row, or check --text-column.")
    label, others = None, []
    if columns.label is not None:
        label = _cell(cells, columns.label)
    for at, name in enumerate(columns.header):
        if at not in (*columns.texts, columns.label):
            others.append((name, _cell(cells, at)))
    return TextRow(line, texts, label, tuple(others))
