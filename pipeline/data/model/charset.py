"""The characters of a CTC model: PaddleOCR's dictionary, Hugging Face's vocab.json, or a list in the metadata."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.files import read_text
from pipeline.core.graph.model import Model
from pipeline.core.options import PreprocessOptions
from pipeline.data.json_files import read_json

METADATA_KEY = "character"  # where exports of PaddleOCR's recognizers keep their dictionary
BLANK_NAME = re.compile(r"[<\[](pad|blank|blk|ctc|ctc_blank)[>\]]|blank", re.IGNORECASE)
SPECIAL_TOKEN = re.compile(r"</?\w+>|\[\w+\]")
WORD_START = "▁"  # SentencePiece's space
MOST_ADDED_TOKENS = 2  # Hugging Face keeps <s> and </s> in another file, if the vocabulary lacks them


@dataclass(frozen=True)
class Charset:
    """The entries of a character list, which may leave out the blank. `origin` names it in messages."""

    origin: str
    entries: tuple[str, ...]

    def tokens(self, width: int, blank_last: bool = False) -> tuple[str, ...] | None:
        """Returns what each of `width` classes writes, or None if the list does not fit. The blank writes nothing.

        `blank_last` counts only where the list lacks just the blank.
        """
        missing = width - len(self.entries)
        if any(map(BLANK_NAME.fullmatch, self.entries)):
            if not 0 <= missing <= MOST_ADDED_TOKENS:
                return None
            return (*self._written(), *[""] * missing)
        if missing == 1:
            is_sentencepiece = any(entry.startswith(WORD_START) and entry != WORD_START for entry in self.entries)
            written = self._written() if is_sentencepiece else self.entries
            return (*written, "") if blank_last else ("", *written)
        if missing == 2:  # PaddleOCR's use_space_char
            return ("", *self.entries, " ")
        return None

    def _written(self) -> list[str]:
        """Returns the entries of a tokenizer's vocabulary as text."""
        has_space = any(entry.startswith((" ", WORD_START)) for entry in self.entries)
        written = []
        for entry in self.entries:
            if BLANK_NAME.fullmatch(entry) or SPECIAL_TOKEN.fullmatch(entry):
                written.append("")
            elif entry == "|" and not has_space:  # wav2vec2's space
                written.append(" ")
            else:
                written.append(entry.replace(WORD_START, " "))
        return written


def charset_of(model: Model, path: Path | None) -> Charset | None:
    """Returns the characters of --charset, else those in the metadata, else None."""
    if path is not None:
        return read_charset(path)
    listed = model.metadata.get(METADATA_KEY)
    return Charset(f"the metadata of {model.label}", _entries(listed)) if listed else None


def read_charset(path: Path) -> Charset:
    """Reads a vocab.json, or a text file with one entry a line."""
    if path.suffix.lower() == ".json":
        entries = _vocabulary(read_json(path), path)
    else:
        entries = _entries(read_text(path))
    if not entries:
        raise InputError(f"{path} is empty. List the model's characters in it, one a line.")
    return Charset(str(path), entries)


def lists_its_characters(model: Model) -> bool:
    """Returns whether the metadata has a character list that fits an output."""
    charset = charset_of(model, None)
    if charset is None:
        return False
    for spec in model.outputs:
        shape = spec.shape or model.specs[spec.name].shape or ()
        if len(shape) == 3 and any(isinstance(size, int) and charset.tokens(size) for size in shape[1:]):
            return True
    return False


def is_ctc(model: Model, options: PreprocessOptions) -> bool:
    """Returns whether the model reads text, by the options or by its metadata."""
    if options.task:
        return options.task == "ctc"
    return options.charset is not None or lists_its_characters(model)


def _entries(text: str) -> tuple[str, ...]:
    """A space is an entry too, though an editor may have left only its empty line."""
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    if len(lines) == 1:  # an alphabet on one line
        return tuple(lines[0])
    return tuple(line.rstrip(" ") or " " for line in lines)


def _vocabulary(document: Any, path: Path) -> tuple[str, ...]:
    is_table = isinstance(document, dict) and all(type(index) is int for index in document.values())
    if not is_table or sorted(document.values()) != list(range(len(document))):
        raise InputError(f"{path} does not give each token a class, counting from 0. Give the model's vocab.json.")
    return tuple(sorted(document, key=document.__getitem__))
