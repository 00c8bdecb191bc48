"""Lists that name files and give each a label: PaddleOCR's label file, LibriSpeech's .trans.txt, metadata.csv."""

import csv
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from pipeline.core.errors import InputError
from pipeline.core.options import DataOptions
from pipeline.data.listing import AUDIO_SUFFIXES, IMAGE_SUFFIXES, exists, first_existing, normalized, parse_path
from pipeline.data.text.tables import (
    DELIMITERS,
    MOST_TITLE_ROWS,
    first_column,
    numbered_lines,
    read_table_text,
    read_text_rows,
)

FILE_COLUMNS = ("file_name", "filename", "audio_filepath", "wav_filename", "path", "file", "audio", "image", "id")
TEXT_COLUMNS = ("normalized_text", "transcription", "transcript", "text", "sentence", "label")
# Without a header, the first of these that sets a file's name apart. A space is last, since names may hold one.
SEPARATORS = ("\t", "|", ",", ";", " ")
SUBFOLDERS = ("wavs", "wav", "clips", "audio", "images")  # such as LJSpeech's and Common Voice's
MEDIA_SUFFIXES = AUDIO_SUFFIXES | IMAGE_SUFFIXES
OMITTED_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".png", ".jpg", ".WAV", ".FLAC")
TRIED_ROWS = 25  # chosen: a file is a list if one of its first rows names a file that exists
MOST_CHARACTERS = csv.field_size_limit()
Row = tuple[int, str, str | None]  # a line's number, a name and a label


class ListedFile(NamedTuple):
    """One row. `path` is None where no such file exists, and `label` where the row has only the name."""

    line: int
    name: str
    path: Path | None
    label: str | None


def read_label_list(path: Path, options: DataOptions) -> list[ListedFile]:
    """Returns the rows of a list of images or recordings, or nothing if the file is no such list."""
    homes = _homes(path, options)
    lines = numbered_lines(read_table_text(path))
    rows = _by_header(path, lines, options) or _without_header(path, lines, homes)
    if not _names_files(rows, homes):
        return []
    return [ListedFile(line, name, _find(name, homes), label) for line, name, label in rows]


def _names_files(rows: Sequence[Row], homes: Sequence[Path]) -> bool:
    return any(_find(name, homes) for _, name, _ in rows[:TRIED_ROWS])


def _by_header(path: Path, lines: Sequence[tuple[int, str]], options: DataOptions) -> list[Row]:
    for _, line in lines[:MOST_TITLE_ROWS]:
        if columns := _columns(line, options):
            table = read_text_rows(path, replace(options, text_column=columns, label_column=None))
            return [(row.line, row.texts[0], row.texts[1]) for row in table]
    return []


def _without_header(path: Path, lines: Sequence[tuple[int, str]], homes: Sequence[Path]) -> list[Row]:
    top = lines[:TRIED_ROWS]
    for separator in SEPARATORS:
        if not any(separator in line for _, line in top):
            continue
        rows: list[Row] = []
        fewest_cells = 3
        for number, line in lines:
            cells = _cells(line, separator, path)
            if any(cells):
                rows.append((number, cells[0].strip(), _label(cells, separator)))
                fewest_cells = min(fewest_cells, len(cells))
        if not _names_files(rows, homes):
            continue
        if len(rows) > 1 and fewest_cells > 2 and separator != "|":
            raise InputError(
                f"{path} has several columns after the files' names. Name two of them file_name and text in a "
                "header, or quote text that holds the separator."
            )
        return rows
    return [(number, line.strip(), None) for number, line in lines]


def _label(cells: list[str], separator: str) -> str | None:
    if len(cells) == 1:
        return None
    if separator == "|":  # LJSpeech has the text twice, and last with its numbers spelt out
        return cells[-1].strip()
    return separator.join(cells[1:]).strip()


def _columns(line: str, options: DataOptions) -> tuple[str, str] | None:
    """Returns the columns of the names and the labels, if the line is a header or a JSON record with both."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    cells = list(record) if isinstance(record, dict) else re.split(f"[{DELIMITERS}]", line.replace('"', ""))
    file = first_column(cells, FILE_COLUMNS)
    text = first_column(cells, [options.label_column] if options.label_column else TEXT_COLUMNS)
    if file is None or text is None:
        return None
    return cells[file], cells[text]


def _cells(line: str, separator: str, path: Path) -> list[str]:
    if separator == " ":
        return line.split(maxsplit=1)
    may_be_quoted = path.suffix.lower() == ".csv" or line.startswith('"')
    if separator == "|" or (separator == "\t" and not may_be_quoted):  # a quote is part of the text
        cells = line.split(separator)
    else:
        # The space after a comma belongs to a text that is not quoted.
        cells = next(csv.reader([line[:MOST_CHARACTERS]], delimiter=separator, skipinitialspace='"' in line))
    while len(cells) > 2 and not cells[-1].strip():  # a spreadsheet's empty columns
        cells.pop()
    return cells


def _homes(path: Path, options: DataOptions) -> list[Path]:
    """Returns the folders from which a list's names may count."""
    folder = normalized(path).parent
    if options.images:
        return [normalized(options.images)]
    homes = [folder, folder / path.stem, *(folder / name for name in SUBFOLDERS), folder.parent]
    return list(filter(exists, homes))


def _find(name: str, homes: Sequence[Path]) -> Path | None:
    given = parse_path(name)
    endings = ("",) if given.suffix.lower() in MEDIA_SUFFIXES else OMITTED_SUFFIXES
    found = first_existing(Path(f"{home / given}{ending}") for home, ending in product(homes, endings))
    return found and normalized(found)
