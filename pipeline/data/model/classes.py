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
# The names that labelling tools give it.
CLASS_LISTS = (CLASS_LIST, "obj.names", "classes.names", "_darknet.labels", "predefined_classes.txt")


@dataclass(frozen=True)
class Classes:
    """A model's class count and names, where known. `origin` names their source in messages."""

    origin: str
    count: int | None
    names: tuple[str, ...] | None = None
    may_count_an_angle: bool = False  # `count` is the width of an output that may end in an oriented box's angle

    def index_of(self, data_names: Sequence[str], where: Path) -> list[int]:
        """Returns the model's index for each class of the data: by name if the names match, else by position."""
        model_keys = list(map(comparable, self.names or ()))
        data_keys = list(map(comparable, data_names))
        place = {name: index for index, name in enumerate(model_keys)}
        is_subset = len(data_keys) < len(model_keys) and all(model_keys.count(name) == 1 for name in data_keys)
        if is_subset and not _are_indices(data_keys):
            return [place[name] for name in data_keys]
        if self.count not in (None, len(data_names), len(data_names) + self.may_count_an_angle):
            raise InputError(
                f"{where} has {len(data_names)} classes, but {self.origin} has {self.count}. "
                "Use the data set that the model was trained for."
            )
        for at, name in enumerate(data_keys):
            if name not in place or model_keys[at] == name or name.isdigit():
                continue
            if sorted(model_keys) != sorted(data_keys) or len(place) < len(model_keys):
                raise InputError(
                    f"Class {data_names[at]!r} is number {at} in {where} and {place[name]} in {self.origin}, "
                    "and other names differ. Pass --classes with the data's names in the model's order."
                )
            log.warning("%s lists the classes in another order than %s: they are matched by name.", where, self.origin)
            return [place[key] for key in data_keys]
        self.warn_of_other_names(data_names, where)
        return list(range(len(data_keys)))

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
        differing = []
        for data_name, model_name in zip(data_names, self.names, strict=False):
            if comparable(data_name) != comparable(model_name):
                differing.append((data_name, model_name))
        if differing:
            log.warning(
                "%d of the class names in %s differ from those of %s, and are paired by position: %r counts as %r. "
                "If the order is wrong, pass --classes with the data's names in the model's order.",
                *(len(differing), where, self.origin, *differing[0]),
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
    count, has_angle = None, False
    if options.decoder is None:
        count = classifier_width(model)
    if count is None and names:
        count = len(names)
    if count is None and options.decoder is None:
        count = values_per_class_row(model)
        has_angle = count is not None and (options.task == "obb" or _may_end_in_an_angle(model))
        if count is not None and count > keypoint_values:
            count -= keypoint_values
    file = options.classes or listed
    if file is None:
        if names and len(names) != count:
            names = None
        return Classes(model.label, count, names, has_angle)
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


def _may_end_in_an_angle(model: Model) -> bool:
    """Returns whether the graph rotates boxes, or its first output ends in one channel that is no score."""
    if {"Sin", "Cos"} <= {node.op_type for node in model.nodes}:
        return True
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
