"""YOLO label files: for each object a box, four corners, a polygon, or a box with keypoints, all in 0..1."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.files import read_text
from pipeline.core.samples import Instance
from pipeline.data.listing import entries_of, exists, last_folder_named, with_part, with_suffix
from pipeline.data.model.classes import CLASS_LISTS

EDGE_TOLERANCE = 0.1  # a chosen tolerance: labelling tools let an object reach a little past the edge
CORNER_TOLERANCE = 1.0  # chosen: a tile of an aerial image keeps the whole of an oriented box that it cuts
VISIBLE = 2.0  # COCO's visibility flag for a labelled, visible keypoint
KeypointShape = tuple[int, int]


@dataclass(frozen=True)
class LabelRow:
    """One object of a label file, in 0..1 coordinates."""

    class_index: int
    box: tuple[float, ...]  # centre x, centre y, width, height
    polygon: np.ndarray | None = None  # points x 2
    keypoints: np.ndarray | None = None  # points x 3

    def instance(self, size: tuple[int, int]) -> Instance:
        """Returns the object in pixels, for an image of this width and height."""
        x, y = self.box[0] * size[0], self.box[1] * size[1]
        width, height = self.box[2] * size[0], self.box[3] * size[1]
        box, area, outline = (x - width / 2, y - height / 2, width, height), width * height, None
        if self.polygon is not None:
            points = self.polygon * size
            xs, ys = points.T
            area = float(abs(xs @ np.roll(ys, 1) - ys @ np.roll(xs, 1))) / 2  # the shoelace formula
            outline = [points.ravel().tolist()]
        keypoints = None
        if self.keypoints is not None:
            keypoints = tuple((self.keypoints * (*size, 1)).ravel().tolist())
        return Instance(self.class_index, box, area, segmentation=outline, keypoints=keypoints)


@dataclass(frozen=True)
class YoloObjects:
    """The objects of one label file. An image without any is background."""

    rows: tuple[LabelRow, ...] = ()

    def instances(self, image: Path, size: tuple[int, int]) -> tuple[Instance, ...]:
        return tuple(row.instance(size) for row in self.rows)

    def values(self) -> Any:
        return [list(vars(row.instance((1, 1))).values()) for row in self.rows]


def label_files(images: Sequence[Path]) -> list[Path | None]:
    """Returns each image's label file, if any: under `labels` in place of the last `images`, or beside the image.

    Where a.jpg has no a.txt, a.jpg.txt will do, and so will a name that differs as Windows and macOS allow.
    """
    stems = _stems_by_folder(images)
    texts, spare = {}, {}
    for parent in stems:
        texts[parent] = _texts_for(parent)
        for stem, path in reversed(texts[parent].items()):  # the first of a name wins
            if stem not in stems[parent]:
                spare[parent, _loosely(stem)] = path
    found = []
    for image in images:
        alike = spare.get((image.parent, _loosely(image.stem))) or spare.get((image.parent, _loosely(image.name)))
        found.append(texts[image.parent].get(image.stem, alike))
    return found


def orphan_label_files(images: Sequence[Path]) -> list[Path]:
    """Returns the label files that are named after no file in the folders of these images."""
    orphans = []
    for parent in sorted(_stems_by_folder(images)):
        names = set()
        for path in _files_in(parent):
            if path.suffix.lower() != ".txt":
                names.update([_loosely(path.stem), _loosely(path.name)])
        for stem, path in _texts_for(parent).items():
            if _loosely(stem) not in names and path.name not in CLASS_LISTS:
                orphans.append(path)
    return orphans


def _stems_by_folder(images: Sequence[Path]) -> dict[Path, set[str]]:
    stems = defaultdict(set)
    for image in images:
        stems[image.parent].add(image.stem)
    return stems


def _texts_for(parent: Path) -> dict[str, Path]:
    """Returns the .txt files that could be the labels of a folder's images, by their stems."""
    folders = [parent]
    at = last_folder_named(parent, ["images"])
    if at is not None:
        folders = [with_part(parent, at, "labels"), with_part(parent, at, "Labels"), parent]
    texts: dict[str, Path] = {}
    for folder in folders:
        for path in with_suffix(_files_in(folder), [".txt"]):
            texts.setdefault(path.stem, path)
    return texts


def _files_in(folder: Path) -> list[Path]:
    if not exists(folder) or not folder.is_dir():
        return []
    return [folder / entry.name for entry in entries_of(folder)]


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_labels(path: Path, class_indices: Sequence[int], keypoint_shape: KeypointShape | None) -> YoloObjects:
    """Reads a label file; a repeated row counts once. `class_indices` maps the data's classes to the model's."""
    rows: dict[tuple[float, ...], LabelRow] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if values := _numbers(line.partition("#")[0]):
                rows[values] = _row(values, class_indices, keypoint_shape)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}. Correct the line: {line.strip()[:80]!r}") from error
    return YoloObjects(tuple(rows.values()))


def _numbers(line: str) -> tuple[float, ...]:
    line = line.replace(";", " ").replace("\ufeff", "").replace("\x1a", "")  # left where files were joined
    decimal_commas = "." not in line and ", " not in line and len(line.split()) >= 5
    words = line.replace(",", "." if decimal_commas else " ").split()
    try:
        values = tuple(map(float, words))
    except ValueError:
        raise ValueError("expected numbers only, the class first") from None
    if not all(map(math.isfinite, values)):
        raise ValueError("a value is not finite")
    return values


def _row(values: tuple[float, ...], class_indices: Sequence[int], keypoint_shape: KeypointShape | None) -> LabelRow:
    label, coordinates = values[0], values[1:]
    if not label.is_integer() or not 0 <= label < len(class_indices):
        raise ValueError(f"class {label:g} is not one of the {len(class_indices)} classes, which count from 0")
    index, extra = class_indices[int(label)], len(coordinates) - 4
    if extra == 0:
        return LabelRow(index, _box(coordinates))
    if keypoint_shape is not None and extra == math.prod(keypoint_shape):
        return LabelRow(index, _box(coordinates[:4]), keypoints=_keypoints(coordinates[4:], keypoint_shape[1]))
    if extra >= 2 and extra % 2 == 0:
        tolerance = CORNER_TOLERANCE if len(coordinates) == 8 else EDGE_TOLERANCE
        polygon = np.reshape(_within_image(coordinates, tolerance), (-1, 2))
        low, high = polygon.min(axis=0), polygon.max(axis=0)
        return LabelRow(index, tuple(np.concatenate([(low + high) / 2, high - low]).tolist()), polygon)
    with_keypoints = f"{5 + math.prod(keypoint_shape)} with keypoints" if keypoint_shape else "keypoints need kpt_shape"
    raise ValueError(f"found {len(values)} values; a box has 5, a polygon 7, 9 and so on, and {with_keypoints}")


def _box(box: tuple[float, ...]) -> tuple[float, ...]:
    if min(box[2:]) < 0:
        raise ValueError("the width or height is negative")
    return _within_image(box)


def _keypoints(values: tuple[float, ...], per_point: int) -> np.ndarray:
    points = np.reshape(values, (-1, per_point))
    if per_point == 2:  # without a visibility, a negative or zero position marks an unlabelled point
        labelled = (points >= 0).all(axis=1) & points.any(axis=1)
        points = np.column_stack([points, VISIBLE * labelled])
    _within_image(tuple(points[points[:, 2] > 0, :2].ravel()))
    return points


def _within_image(coordinates: tuple[float, ...], tolerance: float = EDGE_TOLERANCE) -> tuple[float, ...]:
    for value in coordinates:
        if not -tolerance <= value <= 1 + tolerance:
            raise ValueError(f"{value:g} is outside 0..1; divide pixels by the image's width and height")
    return coordinates
