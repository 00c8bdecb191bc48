"""The model's classes, and the mapping of a data set's class list onto them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.files import read_text
from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import producer_chain
from pipeline.core.options import DataOptions
from pipeline.core.runtime.progress import log
from pipeline.data.model.kinds import classifier_width, is_classifier
from pipeline.data.model.yolo import values_per_class_row

CLASS_LIST = "classes.txt"
CLASS_LISTS = (
    CLASS_LIST,
    "obj.names",
    "classes.names",
    "_darknet.labels",
    "predefined_classes.txt",
)  # of labelling tools


@dataclass(frozen=True)
class Classes:
    """A model's class count and names, where known. `origin` names their source in messages."""

    origin: str
    count: int | None
    names: tuple[str, ...] | None = None
    may_count_an_angle: bool = False  # `count` is the width of an output that may end in an oriented box's angle

    def index_of(self, data_names: Sequence[str], where: Path) -> list[int]:
        """Returns the model's index for each class of the data: by name if the names match, else by position."""
        ours = [comparable(name) for name in self.names or ()]
        theirs = [comparable(name) for name in data_names]
        if len(theirs) < len(ours) and not _are_indices(theirs) and all(ours.count(name) == 1 for name in theirs):
            return [ours.index(name) for name in theirs]  # the model knows further classes
        if self.count not in (None, len(data_names), len(data_names) + self.may_count_an_angle):
            raise InputError(
                f"{where} has {len(data_names)} classes, but {self.origin} has {self.count}. "
                "Use the data set that the model was trained for."
            )
        place = {name: index for index, name in enumerate(ours)}
        moved = [at for at, name in enumerate(theirs) if name in place and ours[at] != name and not name.isdigit()]
        if not moved:
            self.warn_of_other_names(data_names, where)
            return list(range(len(theirs)))
        if sorted(ours) != sorted(theirs) or len(place) < len(ours):
            raise InputError(
                f"Class {data_names[moved[0]]!r} is number {moved[0]} in {where} and {place[theirs[moved[0]]]} in "
                f"{self.origin}, and other names differ. Pass --classes with the data's names in the model's order."
            )
        log.warning("%s lists the classes in another order than %s: they are matched by name.", where, self.origin)
        return [place[name] for name in theirs]

    def in_model_order(self, data_names: Sequence[str], indices: Sequence[int]) -> tuple[str, ...]:
        """Returns the data's names at the indices that `index_of` gave, and the model's own for any other class."""
        names = dict(enumerate(self.names or ())) | dict(zip(indices, data_names, strict=True))
        return tuple(names[index] for index in range(len(names)))

    def warn_of_other_names(self, data_names: Sequence[str], where: Path) -> None:
        """Warns if pairing the classes by position joins two names that differ."""
        if self.names is None:
            return
        is_unnamed = _are_indices(self.names) or _are_indices(data_names)
        if is_unnamed and sorted(self.names) != sorted(data_names):
            return
        pairs = zip(data_names, self.names, strict=False)
        if differing := [(theirs, ours) for theirs, ours in pairs if comparable(theirs) != comparable(ours)]:
            theirs, ours = differing[0]
            log.warning(
                "%d of the class names in %s differ from those of %s, and are paired by position: %r counts as %r. "
                "If the order is wrong, pass --classes with the data's names in the model's order.",
                *(len(differing), where, self.origin, theirs, ours),
            )


def _are_indices(names: Sequence[str]) -> bool:
    return all(name == str(index) for index, name in enumerate(names))


def comparable(name: str) -> str:
    """Returns a class name with case and separators normalized, for matching."""
    composed = unicodedata.normalize("NFC", name)  # macOS stores the accents of folder names apart
    return re.sub(r"[\s_-]+", " ", composed).strip().casefold()


def model_classes(model: Model, options: DataOptions, keypoint_values: int = 0, listed: Path | None = None) -> Classes:
    """Returns the classes from --classes, else the file `listed`, else metadata, else the output's shape."""
    names = metadata_names(model)
    count = (classifier_width(model) if options.decoder is None else None) or (len(names) if names else None)
    has_angle = False
    if count is None and options.decoder is None and (row := values_per_class_row(model)) is not None:
        has_angle = options.task == "obb" or {"Sin", "Cos"} <= _operators(model) or _ends_without_a_sigmoid(model)
        count = row - keypoint_values if row > keypoint_values else row
    file = options.classes or listed
    if file is None:
        return Classes(model.label, count, names if names and len(names) == count else None, has_angle)
    given = read_class_list(file)
    if count not in (None, len(given), len(given) + has_angle):
        remedy = "List all, one a line."
        if is_classifier(model, options):
            remedy += " If the model is no classifier, pass --task embed or --task raw."
        raise InputError(f"{file} names {len(given)} classes, but {model.label} has {count}. {remedy}")
    if options.classes is None:  # a list that was merely found; one that the user gave is meant to rename
        Classes(model.label, count, names).warn_of_other_names(given, file)
    return Classes(str(file), len(given), given)


def given_class_names(model: Model, options: DataOptions) -> tuple[str, ...] | None:
    """Returns the names of --classes. Their number is checked where it is known without labels."""
    if options.classes is None:
        return None
    if is_classifier(model, options) or metadata_names(model):
        return model_classes(model, options).names
    return read_class_list(options.classes)


def metadata_names(model: Model) -> tuple[str, ...] | None:
    """Returns the class names in the model's metadata, if it has any."""
    return names_in_order(model.metadata_value("names"))


def names_in_order(names: Any) -> tuple[str, ...] | None:
    """Returns the names in a list, or in a map whose keys count from 0. Returns None for anything else."""
    if isinstance(names, dict):
        by_index = {str(key).strip(): name for key, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    if isinstance(names, list | tuple) and names and all(isinstance(name, str | int | float) for name in names):
        return tuple(map(str, names))
    return None


def read_class_list(path: Path) -> tuple[str, ...]:
    """Reads class names from a text file, one a line."""
    names = tuple(line.strip() for line in read_text(path).split("\n") if line.strip())
    if not names:
        raise InputError(f"{path} is empty. List the class names in it, one a line.")
    return names


def _operators(model: Model) -> set[str]:
    return {node.op_type for node in model.nodes}


def _ends_without_a_sigmoid(model: Model) -> bool:
    """Returns whether the first output is a Concat whose last part is one channel that is no score."""
    concat = model.producer.get(producer_chain(model, model.output_names[0], ("Identity", "Transpose"))[-1])
    if concat is None or concat.op_type != "Concat":
        return False
    last = model.producer.get(concat.input[-1])
    return last is not None and last.op_type != "Sigmoid" and 1 in (model.specs[concat.input[-1]].shape or ())[1:]


def renamed_classes(classes: list[str], path: Path) -> list[str]:
    """Returns the names in the file, which take the place of a release's classes."""
    names = list(read_class_list(path))
    if classes and len(names) != len(classes):
        raise InputError(
            f"{path} names {len(names)} classes, but the release has {len(classes)}. List all, one a line."
        )
    return names
