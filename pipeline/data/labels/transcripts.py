"""Pairing images of text and recordings with their labels: from a list, or from a text file beside each."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.files import read_text
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.data.labels.dataset_folder import warn_of_unread_labels
from pipeline.data.labels.files import FileSet, SampleFile
from pipeline.data.labels.lists import ListedFile, read_label_list
from pipeline.data.listing import entries_of, normalized, with_suffix
from pipeline.data.model.charset import is_ctc
from pipeline.data.model.classes import comparable, model_classes
from pipeline.data.model.kinds import is_classifier, is_unstated
from pipeline.data.text.tables import TEXT_SUFFIXES

# What takes the place of a file's suffix: LibriTTS's, Tesseract's, the plain one, and forced aligners'.
OWN_TEXT = (".normalized.txt", ".gt.txt", ".txt", ".lab")
NO_LABELS = re.compile(r"(readme|licen[cs]e|notice|speakers|books|chapters)\b.*", re.IGNORECASE)
LIST_WORDS = frozenset(
    {"metadata", "manifest", "label", "labels", "gt", "list", "transcript", "transcripts", "val", "dev", "test"}
)
FORMS = "Give each line a file's name, a tab and its text, or keep the text in a .txt file of the same name"


def files_of_list(rows: Sequence[ListedFile], path: Path, model: Model, options: DataOptions, labels: bool) -> FileSet:
    """Returns the files that a list names, with their labels if those are wanted and the model can use them."""
    entries = []
    for row in rows:
        if row.path is None:
            raise InputError(
                f"{path}, line {row.line} names {row.name[:80]!r}, which is no image or recording here. "
                "Correct or remove the line, or give the files' folder as --images."
            )
        entries.append(SampleFile(row.path, row.name))
    if not labels:
        return FileSet(entries)
    if all(row.label is None for row in rows):
        return _with_own_files(entries, path, model, options)
    for row in rows:
        if row.label is None:
            raise InputError(f"{path}, line {row.line} has no label, though other lines do. Label all or none.")
    if is_ctc(model, options):
        _refuse_polygons(rows[0], path)
        return FileSet([replace(entry, transcript=row.label) for entry, row in zip(entries, rows, strict=True)])
    if is_classifier(model, options):
        return _with_classes(entries, rows, path, model, options)
    refuse_unused(path, model, options)
    return FileSet(entries)


def with_transcripts(found: FileSet, folder: Path, files: list[Path], options: DataOptions) -> FileSet:
    """Returns a folder's images or recordings with their transcripts, or as they are if none has one."""
    texts, used = _beside_each(found.entries, files)
    inside = []
    for path in with_suffix(files, TEXT_SUFFIXES):
        if path not in used and not NO_LABELS.fullmatch(path.name) and not _is_charset(path, options):
            inside.append(path)
    if not texts:
        texts = _from_lists(found.entries, inside, options) or _from_lists_above(found.entries, folder, options)
    if not texts:
        if inside:
            raise InputError(f"{inside[0]} names none of the files in {folder}. {FORMS}. If it is no list, move it.")
        return found
    return _with_texts(found.entries, texts)


def refuse_unused(where: Path, model: Model, options: DataOptions) -> None:
    """Raises for labels that the model cannot use, unless the user has said how it is judged."""
    if is_unstated(options):
        raise InputError(
            f"{where} has labels, but nothing says how {model.label} reads text. Give its characters as --charset "
            "FILE. With any other --task than ctc, such as raw, the labels are left out."
        )


def _with_own_files(entries: list[SampleFile], path: Path, model: Model, options: DataOptions) -> FileSet:
    """Returns the files of a list that holds only their names, with any transcripts beside them."""

    if not is_ctc(model, options):
        warn_of_unread_labels(path, [entry.path for entry in entries], [])
        return FileSet(entries)
    files = []
    for folder in {entry.path.parent for entry in entries}:
        files += [folder / each.name for each in entries_of(folder)]
    texts, _ = _beside_each(entries, files)
    return _with_texts(entries, texts) if texts else FileSet(entries)


def _with_texts(entries: Sequence[SampleFile], texts: dict[Path, str]) -> FileSet:
    labelled = []
    for entry in entries:
        if entry.path not in texts:
            raise InputError(f"{entry.path} has no transcript, though other files do. Add it, or remove the file.")
        labelled.append(replace(entry, transcript=texts[entry.path]))
    return FileSet(labelled)


def _beside_each(entries: Sequence[SampleFile], files: list[Path]) -> tuple[dict[Path, str], set[Path]]:
    """Returns the transcripts that have a file each, and those files."""
    by_name = {str(path).casefold(): path for path in files}
    texts, used = {}, set()
    for entry in entries:
        stem = entry.path.with_suffix("")
        for name in (*(f"{stem}{suffix}" for suffix in OWN_TEXT), f"{entry.path}.txt"):
            if own := by_name.get(name.casefold()):
                texts[entry.path] = read_text(own).strip()
                used.add(own)
                break
    return texts, used


def _from_lists(entries: Sequence[SampleFile], lists: Sequence[Path], options: DataOptions) -> dict[Path, str]:
    wanted = {normalized(entry.path): entry.path for entry in entries}
    texts: dict[Path, str] = {}
    for path in lists:
        for row in read_label_list(path, options):
            if row.path not in wanted or row.label is None:
                continue
            _refuse_polygons(row, path)
            if texts.setdefault(wanted[row.path], row.label) != row.label:
                raise InputError(f"{path}, line {row.line} gives {row.name} a second, different text. Keep one.")
    return texts


def _from_lists_above(entries: Sequence[SampleFile], folder: Path, options: DataOptions) -> dict[Path, str]:
    """Reads the lists beside the folder, as LJSpeech's and PaddleOCR's are. Only their names mark them as data."""
    folder, lists = normalized(folder), []
    for path in with_suffix(sorted(folder.parent.glob("[!.]*")), TEXT_SUFFIXES):
        words = set(re.findall("[a-z]+", path.stem.lower()))
        if path.is_file() and (words & LIST_WORDS or path.stem.lower() == folder.name.lower()):
            lists.append(path)
    return _from_lists(entries, lists, options)


def _is_charset(path: Path, options: DataOptions) -> bool:
    return options.charset is not None and normalized(options.charset) == normalized(path)


def _refuse_polygons(row: ListedFile, path: Path) -> None:
    if re.match(r'\[\s*\{.*"points"', row.label or ""):
        raise InputError(
            f"{path} holds the polygons of whole pages, which are a detector's labels. Give a recognizer the "
            "cropped lines and their label file."
        )


def _with_classes(
    entries: list[SampleFile], rows: Sequence[ListedFile], path: Path, model: Model, options: DataOptions
) -> FileSet:
    """A label is a class's name if all are, as PaddleOCR's 0 and 180 may be, and otherwise its index."""
    classes = model_classes(model, options)
    known = list(map(comparable, classes.names or ()))
    if not all(comparable(row.label or "") in known for row in rows):
        known = list(map(str, range(classes.count or 0)))
    labelled = []
    for entry, row in zip(entries, rows, strict=True):
        label = comparable(row.label or "")
        if label not in known:
            raise InputError(
                f"{path}, line {row.line} has the label {label[:40]!r}, which is no class of {classes.origin}. Give "
                "indices that count from 0, or --classes with the labels in the model's order."
            )
        labelled.append(replace(entry, class_index=known.index(label)))
    return FileSet(labelled, classes.names)
