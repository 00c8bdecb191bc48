"""Lists that name files and give each a label: PaddleOCR's label file, LibriSpeech's .trans.txt, metadata.csv."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pipeline.core.errors import InputError
from pipeline.core.files import read_text
from pipeline.core.options import DataOptions
from pipeline.data.limits import MAX_JSON_BYTES
from pipeline.data.listing import AUDIO_SUFFIXES, IMAGE_SUFFIXES, exists, normalized, parse_path
from pipeline.data.model.classes import comparable
from pipeline.data.text.tables import DELIMITERS, MOST_TITLE_ROWS, read_text_rows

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
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over {MAX_JSON_BYTES >> 30} GB. Give a part of it.")
    homes = _homes(path, options)
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]

    def names_files(rows: Sequence[Row]) -> bool:
        return any(_find(name, homes) for _, name, _ in rows[:TRIED_ROWS])

    rows = _by_header(path, lines, options) or _without_header(path, lines, names_files)
    if not names_files(rows):
        return []
    return [ListedFile(line, name, _find(name, homes), label) for line, name, label in rows]


def _by_header(path: Path, lines: Sequence[tuple[int, str]], options: DataOptions) -> list[Row]:
    for _, line in lines[:MOST_TITLE_ROWS]:
        if columns := _columns(line, options):
            table = read_text_rows(path, replace(options, text_column=columns, label_column=None))
            return [(row.line, row.texts[0], row.texts[1]) for row in table]
    return []


def _without_header(
    path: Path, lines: Sequence[tuple[int, str]], names_files: Callable[[Sequence[Row]], bool]
) -> list[Row]:
    for separator in SEPARATORS:
        if not any(separator in line for _, line in lines[:TRIED_ROWS]):
            continue
        split = [(number, _cells(line, separator, path)) for number, line in lines]
        split = [(number, cells) for number, cells in split if any(cells)]
        if not names_files([(number, cells[0].strip(), None) for number, cells in split[:TRIED_ROWS]]):
            continue
        has_more_columns = len(split) > 1 and all(len(cells) > 2 for _, cells in split)
        if has_more_columns and separator != "|":
            raise InputError(
                f"{path} has several columns after the files' names. Name two of them file_name and text in a "
                "header, or quote text that holds the separator."
            )
        rows: list[Row] = []
        for number, (name, *rest) in split:
            # LJSpeech has the text twice, and last with its numbers spelt out.
            label = separator.join(rest[-1:] if has_more_columns else rest)
            rows.append((number, name.strip(), label.strip() if rest else None))
        return rows
    return [(number, line.strip(), None) for number, line in lines]


def _columns(line: str, options: DataOptions) -> tuple[str, str] | None:
    """Returns the columns of the names and the labels, if the line is a header or a JSON record with both."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    cells = list(record) if isinstance(record, dict) else re.split(f"[{DELIMITERS}]", line.replace('"', ""))
    present = {comparable(cell).replace(" ", "") for cell in cells}

    def first(names: Sequence[str]) -> str | None:
        return next((name for name in names if comparable(name).replace(" ", "") in present), None)

    file, text = first(FILE_COLUMNS), first([options.label_column] if options.label_column else TEXT_COLUMNS)
    return (file, text) if file and text else None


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
    return [home for home in homes if exists(home)]


def _find(name: str, homes: Sequence[Path]) -> Path | None:
    given = parse_path(name)
    endings = ("",) if given.suffix.lower() in MEDIA_SUFFIXES else OMITTED_SUFFIXES
    for home in homes:
        for ending in endings:
            if exists(candidate := Path(f"{home / given}{ending}")):
                return normalized(candidate)
    return None
