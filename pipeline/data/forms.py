"""The form that a path's data has, without opening its samples, and the options that only some forms read."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal, get_args

from pipeline.core.errors import InputError
from pipeline.core.options import DataOptions
from pipeline.core.recipe import flag_of
from pipeline.data.json_files import is_json_list
from pipeline.data.labels.lists import read_label_list
from pipeline.data.listing import ARRAY_SUFFIXES, AUDIO_SUFFIXES, IMAGE_SUFFIXES, exists, files_under
from pipeline.data.text.tables import TEXT_SUFFIXES

Form = Literal["images", "COCO", "arrays", "text", "audio", "list"]
SCRIPT = re.compile(r"(.+\.py)(?::(\w+))?", re.IGNORECASE)
PREPROCESSING_OPTIONS = ("preprocess", "size", "resize", "mean", "std", "channel_order")
DETECTOR_PRESETS = ("yolo", "yolox")  # with arrays too, these say what kind of model it is
TEXT_OPTIONS = ("tokenizer", "text_column", "max_tokens")
# Options, the forms that read them, and what to do if the data has none of those forms.
READERS: tuple[tuple[Collection[str], set[Form], str], ...] = (
    (
        PREPROCESSING_OPTIONS,
        {"images", "COCO"},
        "prepares image files, and arrays and text go in as they are. Give the images, or prepare the arrays "
        "yourself and drop it; --task says what kind of model it is",
    ),
    (("images",), {"COCO", "list"}, "is the image folder of a COCO JSON or a label file. Give that file, or drop it"),
    (("sample_rate", "waveform"), {"audio"}, "prepares recordings. Give WAV or FLAC files, or drop it"),
    (("targets",), {"images"}, "goes with a folder of images or a data.yaml. Give one, or drop it"),
    (TEXT_OPTIONS, {"text"}, "is for a table of text. Give a .csv, .tsv, .jsonl or .txt file, or drop it"),
    (("label_column",), {"text", "audio", "list"}, "is for a table. Give a .csv, .tsv or .jsonl file, or drop it"),
)


def refuse_unread_options(paths: Iterable[Path], options: DataOptions) -> None:
    """Raises if an option applies to none of the data sets, such as --preprocess where all are arrays."""
    paths = list(dict.fromkeys(paths))
    for names, readers, explanation in READERS:
        for name in names:
            if not getattr(options, name) or (name == "preprocess" and options.preprocess in DETECTOR_PRESETS):
                continue
            if paths and not any(readers & _possible_forms(path, options) for path in paths):
                data = " or ".join(map(str, paths))
                raise InputError(f"{flag_of(name)} does not apply to {data}: it {explanation}.")
            break


def exists_here(path: Path) -> bool:
    """Returns whether the data's file or folder exists. A loader's path may end in the name of its function."""
    script = SCRIPT.fullmatch(str(path))
    return exists(Path(script[1]) if script else path)


def _possible_forms(path: Path, options: DataOptions) -> set[Form]:
    suffix = path.suffix.lower()
    if held := options.held_data.get(str(path)):
        return _possible_forms(held.files[0], options) if held.files else {"arrays"}
    if SCRIPT.fullmatch(str(path)):
        return {"arrays"}
    if exists(path) and path.is_dir():
        return _forms_in(path)
    if suffix in ARRAY_SUFFIXES:
        return {"arrays"}
    if suffix in TEXT_SUFFIXES:
        is_list = not options.tokenizer and path.is_file() and read_label_list(path, options)
        return {"list", "images", "audio"} if is_list else {"text"}
    if suffix in AUDIO_SUFFIXES:
        return {"audio"}
    if suffix in (".yaml", ".yml", *IMAGE_SUFFIXES):
        return {"images"}
    if suffix == ".json" and exists(path):
        return {"arrays" if is_json_list(path) else "COCO"}
    return set(get_args(Form))  # a shared recipe may name data that this machine doesn't have


def _forms_in(folder: Path) -> set[Form]:
    suffixes = {file.suffix.lower() for file in files_under(folder)}
    forms: set[Form] = set()
    if suffixes & IMAGE_SUFFIXES:
        forms.add("images")
        if ".json" in suffixes:
            forms.add("COCO")
    if suffixes & AUDIO_SUFFIXES:
        forms.add("audio")
    return forms or {"arrays"}
