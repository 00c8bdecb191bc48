"""Text, with its labels if it has any, as a Source."""

import dataclasses
import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.files import hash_values
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Arrays, Batch, Sample
from pipeline.data.items import BatchAxis, Item, ItemSource
from pipeline.data.limits import MAX_CLASSES
from pipeline.data.model.classes import Classes, comparable, model_classes
from pipeline.data.model.kinds import is_classifier
from pipeline.data.text.tables import FEWEST_WORDS, TEXT_COLUMNS, TextRow, are_sentences, read_text_rows
from pipeline.data.text.tokenizing import Tokenizing, tokenizing_for

NO_LABEL = ("", "-1")  # GLUE's test sets write -1
MOST_UNKNOWN = 0.5  # of the mean text. Beyond it, texts look alike to the model, and any two models agree
CHECKED_TEXTS, CHECKED_CHARACTERS = 1000, 2000  # chosen: enough to know that mean within a few percent
TEXT_NAMES = {comparable(name) for names in TEXT_COLUMNS for name in names} | {"title"}


class TextItem(Item):
    """One text or pair of texts."""

    def __init__(self, name: str, texts: tuple[str, ...], tokenizing: Tokenizing, class_index: int | None) -> None:
        self.name, self.texts, self.tokenizing, self.class_index = name, texts, tokenizing, class_index

    @property
    def sample(self) -> Sample:
        return Sample(self.name, class_index=self.class_index, text=" / ".join(self.texts))

    def load(self) -> tuple[Arrays, Sample]:
        return self.tokenizing.feed([self.texts])[0], self.sample

    def hash_content(self) -> str:
        return hash_values(self.texts)

    def label_values(self) -> Any:
        return self.class_index


@dataclass(eq=False, kw_only=True)
class TextSource(ItemSource):
    """Texts, tokenized a batch at a time. They are padded only where the model's fixed shape demands it."""

    items: Sequence[TextItem]
    tokenizing: Tokenizing
    token_range: tuple[int, int] | None = None  # a field, so that a subset keeps it

    def batch(self, index: int) -> Batch:
        start = range(0, len(self), self.rows)[index]
        items = self.items[start : start + self.rows]
        feed, real = self.tokenizing.feed([items[row % len(items)].texts for row in range(self.rows)])
        real[len(items) :] = False
        samples = tuple(item.sample for item in items)
        return Batch(feed, samples, padding=self.rows - len(items), real_tokens=None if real.all() else real)

    def fingerprint(self) -> str:
        return hash_values(super().fingerprint(), dataclasses.asdict(self.tokenizing))


def text_source(path: Path, model: Model, options: DataOptions, labels: bool) -> TextSource:
    """Returns the file's texts. Labels are used for a classifier, and for any model if their column is named."""
    if options.tokenizer is None:
        raise InputError(f"{path} is read as text, which needs --tokenizer tokenizer.json. For images, give a folder.")
    if len(options.text_column) > 2:
        raise InputError("--text-column is given more than twice. A sample is one text, or a pair.")
    tokenizing = tokenizing_for(model, options.tokenizer, options.max_tokens)
    rows = read_text_rows(path, options)
    if not options.text_column:
        _refuse_unread_text(rows, path)
    classes = _classes_of_labels(rows, path, model, options) if labels else None
    items = []
    known: dict[str | None, int] = {}  # matching a name against many classes is slow
    for row in rows:
        if classes and row.label not in known:
            known[row.label] = _class_index(row, classes, path)
        items.append(TextItem(f"{path.name}, line {row.line}", row.texts, tokenizing, known.get(row.label)))
    source = TextSource(items=items, axis=BatchAxis.of(model), tokenizing=tokenizing)
    if classes:
        source.labelled, source.class_names = True, classes.names
    if not tokenizing.fixed_length:
        source.token_range = max(len(tokenizing.tokenizer.encode("").ids), 1), tokenizing.max_tokens
    _refuse_unknown_text(source, path, options.tokenizer)
    return source


def _classes_of_labels(rows: list[TextRow], path: Path, model: Model, options: DataOptions) -> Classes | None:
    """Returns the classes that the rows' labels name, or None if there are no labels for this model."""
    has_labels = any(row.label not in (None, *NO_LABEL) for row in rows)
    if options.label_column and not has_labels:
        raise InputError(f"The column {options.label_column!r} of {path} holds no labels. Check --label-column.")
    if is_classifier(model, options):
        if has_labels:
            return model_classes(model, options)
        if rows[0].label is None:
            _refuse_unread_labels(rows, model_classes(model, options), path)
    elif options.label_column:
        return _own_classes(rows, path)
    elif has_labels and not options.task:
        log.warning("The labels of %s are left out, as %s is no classifier.", path, model.label)
    return None


def _refuse_unknown_text(source: TextSource, path: Path, tokenizer: Path) -> None:
    """Raises if the tokenizer does not know most of the text, which would calibrate and pass on nothing."""
    names, texts = [], []
    for item in heapq.nsmallest(CHECKED_TEXTS, source.items, key=Item.digest):  # whatever the rows' order
        for text in filter(None, item.texts):
            names.append(item.name)
            texts.append(text[:CHECKED_CHARACTERS])
    shares = source.tokenizing.unknown_shares(texts)
    mean, worst = sum(shares) / len(shares), shares.index(max(shares))
    if mean > MOST_UNKNOWN:
        raise InputError(
            f"{mean:.0%} of the text in {path} is unknown tokens to {tokenizer}, such as {texts[worst][:40]!r} "
            f"({names[worst]}). Give the model's own tokenizer, and text in its language. If the text looks garbled, "
            "export it again from its source as UTF-8."
        )


def _refuse_unread_labels(rows: list[TextRow], classes: Classes, path: Path) -> None:
    """Raises if a column of another name holds the model's classes, and most of them."""
    for name, cells in _unread_columns(rows).items():
        found = {_index_of(cell, classes) for cell in set(cells)}
        if None not in found and (classes.count or MAX_CLASSES) / 2 < len(found) < len(cells):
            raise InputError(
                f"The column {name!r} of {path} looks like labels, and would not be read. "
                f"Give --label-column {name!r}, or remove that column if it is none."
            )


def _own_classes(rows: list[TextRow], path: Path) -> Classes:
    names = tuple(sorted({comparable(row.label or "") for row in rows} - {""}))
    return Classes(str(path), len(names), names)


def _class_index(row: TextRow, classes: Classes, path: Path) -> int:
    label, where = row.label or "", f"{path}, line {row.line}"
    if label in NO_LABEL:
        raise InputError(f"{where} has no label, though other rows do. Label all of them or none.")
    index = _index_of(label, classes)
    if index is None:
        raise InputError(
            f"{where} has the label {label[:40]!r}, which is no class of {classes.origin}. Give indices that count "
            "from 0, or --classes with the labels in the model's order."
        )
    return index


def _index_of(label: str, classes: Classes) -> int | None:
    names = list(map(comparable, classes.names or ()))
    if comparable(label) in names:
        return names.index(comparable(label))
    index = {"false": 0, "true": 1}.get(label.lower())
    if number := re.fullmatch(r"\+?(\d{1,9})([.,]0{1,2})?", label, re.ASCII):
        index = int(number[1])
    if index is None or index >= (classes.count or MAX_CLASSES):
        return None
    return index


def _unread_columns(rows: Sequence[TextRow]) -> dict[str, list[str]]:
    """Returns the cells of each column that is neither a text nor the label."""
    columns = defaultdict(list)
    for row in rows:
        for name, cell in row.others:
            columns[name].append(cell)
    return columns


def _refuse_unread_text(rows: Sequence[TextRow], path: Path) -> None:
    """Raises if a further column holds text. Only the user knows whether the model takes it, and in which order."""
    for name, cells in _unread_columns(rows).items():
        fewest = 1 if comparable(name) in TEXT_NAMES else FEWEST_WORDS
        if are_sentences(cells, fewest):
            raise InputError(
                f"The column {name!r} of {path} holds text too, and would not be read. "
                "Give --text-column: once for a single text, or twice for a pair."
            )
