"""A data.yaml as Ultralytics, YOLOv5 and Roboflow write it. Nothing in it is run, `download` included."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import BACKSLASH_REMEDY, read_text
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.runtime.progress import log
from pipeline.core.wording import printable
from pipeline.data.labels.class_folders import files_by_class
from pipeline.data.labels.files import FileSet, SampleFile, check_pairing, common_folder, unlabelled
from pipeline.data.labels.targets import IMAGE_FOLDERS, find_companions, with_targets
from pipeline.data.labels.voc import with_voc_labels, xml_files_beside
from pipeline.data.labels.yolo import KeypointShape, YoloObjects, label_files, orphan_label_files, read_labels
from pipeline.data.limits import MAX_CLASSES, MAX_YAML_BYTES, MAX_YAML_DEPTH
from pipeline.data.listing import (
    IMAGE_SUFFIXES,
    exists,
    files_under,
    first_existing,
    is_ignored,
    normalized,
    parse_path,
    with_suffix,
)
from pipeline.data.model.classes import model_classes, names_in_order, read_class_list
from pipeline.data.model.kinds import gives_a_map, is_classifier

SPLIT_KEYS = {"calib": ("train",), "val": ("val", "valid", "validation")}
PATH_KEYS = ("path", "masks_dir", *SPLIT_KEYS["calib"], *SPLIT_KEYS["val"])
EMPTY_VALUES: tuple[object, ...] = ("", "~", "null", "Null", "NULL", "None", [])


def images_of_yaml(path: Path, model: Model, options: DataOptions, split: str, labels: bool) -> FileSet:
    """Returns the images of one split. Validation data must have labels; for calibration they are optional."""
    document = read_yaml(path)
    images, companions = find_companions(_split_images(document, path, split), gives_a_map(model, options))
    root = common_folder(images)
    plain = unlabelled(root, images)
    if not labels:
        return plain
    if is_classifier(model, options) and not options.targets:
        found = files_by_class(root, images, model, options, required=split == "val")
        unread = [] if found.labelled else list(filter(None, label_files(images)))
        if unread:
            log.warning("%s is a classifier, so labels such as %s went unread.", model.label, unread[0])
        return found
    if gives_a_map(model, options):
        folder = None
        if isinstance(document.get("masks_dir"), str):
            folder = _locate(document["masks_dir"], _roots(document, path), f"`masks_dir` of {path}")
        if paired := with_targets(plain, root, options, folder, companions):
            return replace(paired, class_names=paired.class_names or _class_names(document, path))
    files = label_files(images)
    if any(files):
        return with_yolo_labels(plain, files, document, path, model, options)
    xml, names = xml_files_beside(images, IMAGE_FOLDERS), _class_names(document, path)
    if labelled := with_voc_labels(plain, xml, names, path, model, options):
        return labelled
    if split == "val":
        raise InputError(
            f"{path}: none of the {len(images)} images under {root} has a label file, such as labels/"
            f"{images[0].stem}.txt for images/{images[0].name}. Add them, or give the image folder to go without."
        )
    return plain


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a data.yaml, dropping empty keys. Scalars stay text, so a class named `no` or `010` keeps its name."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over {MAX_YAML_BYTES >> 20} MB. Move long lists of images to a .txt file.")
    text = read_text(path).expandtabs(2).replace("\xa0", " ")  # pasted from a web page
    try:
        _check_depth(text, path)
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        remedy = BACKSLASH_REMEDY if "\\" in text else "Correct it."
        raise InputError(f"{path} is not valid YAML: {one_line(error)}. {remedy}") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a data set description. It needs the keys `train`, `val` and `names`.")
    for key in PATH_KEYS:
        _refuse_escapes(document.get(key), f"`{key}` of {path}")
    return {key: value for key, value in document.items() if value not in EMPTY_VALUES}


def _split_images(document: dict[str, Any], path: Path, split: str) -> list[Path]:
    """Returns the sorted image paths of one split."""
    key = next((key for key in SPLIT_KEYS[split] if key in document), SPLIT_KEYS[split][0])
    places = document.get(key)
    if isinstance(places, str):
        places = [places]
    if not isinstance(places, list) or not all(isinstance(place, str) and place for place in places):
        raise InputError(f"{path} needs `{key}`: a folder of images, a .txt list of them, or a list of those.")
    roots = _roots(document, path)
    images = []
    for place in places:
        images += _images_at(_locate(place, roots, f"`{key}` of {path}"), roots)
    if not images:
        raise InputError(f"`{key}` of {path} leads to no images. Check {', '.join(places)[:200]}.")
    return sorted(set(images), key=lambda image: image.parts)


def _refuse_escapes(value: Any, subject: str) -> None:
    r"""Raises for a path such as "images\train", in which YAML reads a tab."""
    for place in value if isinstance(value, list) else [value]:
        if isinstance(place, str) and printable(place.strip()) != place.strip():
            raise InputError(f'{subject} is "{place}", which holds a control character. {BACKSLASH_REMEDY}')


def _check_depth(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_YAML_DEPTH:
            raise InputError(f"{path} nests deeper than {MAX_YAML_DEPTH} levels. A data set description needs two.")


def _roots(document: dict[str, Any], path: Path) -> list[Path]:
    """Returns the folders that relative paths may start from, the likeliest first."""
    home, given = normalized(path).parent, document.get("path")
    if given is None:
        return [home, home.parent]
    if not isinstance(given, str):
        raise InputError(f"`path` of {path} must be one folder. Correct it.")
    # YOLOv5 counts from its repository, which holds the file in data/, and Ultralytics from a datasets folder.
    bases = (home, home.parent, home / "datasets", home.parent / "datasets", Path.cwd(), Path.cwd() / "datasets")
    candidates = [normalized(base / parse_path(given)) for base in bases]
    roots = [root for root in candidates if exists(root)]
    if not roots:
        log.warning("`path` of %s is %s, which does not exist: looking beside the file.", path, given)
    return list(dict.fromkeys(roots)) or [home]


def _locate(place: str, roots: Sequence[Path], subject: str) -> Path:
    written = parse_path(place)
    # Roboflow writes ../train/images for the folder train/images beside the file.
    candidates = [normalized(root / spelling) for root, spelling in product(roots, _spellings(written, ".."))]
    if found := first_existing(candidates):
        return found
    raise InputError(
        f"{subject} is {place!r}, but {candidates[0]} does not exist. Nothing is downloaded: put it there."
    )


def _spellings(path: Path, optional: str) -> list[Path]:
    """Returns the path, and also the path without its first part if that is `optional`."""
    if path.parts[:1] == (optional,):
        return [path, Path(*path.parts[1:])]
    return [path]


def _images_at(place: Path, roots: Sequence[Path]) -> list[Path]:
    if place.is_dir():
        return with_suffix(files_under(place), IMAGE_SUFFIXES)
    if place.suffix.lower() in IMAGE_SUFFIXES:
        return [place]
    images, bases = [], (place.parent, *roots, Path.cwd())
    for line in read_text(place).split("\n"):
        line = line.strip().strip('"')
        written = parse_path(line)
        if not line or line.startswith("#") or is_ignored(written.name):
            continue
        # Darknet's lists, which CVAT writes too, call the data set's own folder `data`.
        candidates = (normalized(base / spelling) for spelling, base in product(_spellings(written, "data"), bases))
        images.append(first_existing(candidates) or normalized(place.parent / written))  # named when it is read
    return images


def with_yolo_labels(
    plain: FileSet, files: list[Path | None], document: dict[str, Any], path: Path, model: Model, options: DataOptions
) -> FileSet:
    """Returns the images with their label files. `document` describes the data set at `path`, a file or a folder."""
    keypoints = _keypoint_shape(document, path, model)
    classes = model_classes(model, options, math.prod(keypoints or (0,)))
    names = _class_names(document, path) or classes.names or tuple(map(str, range(classes.count or 0)))
    if not names:
        raise InputError(f"{path} does not name its classes. Give `names` in a data.yaml, or --classes FILE.")
    indices = classes.index_of(names, path)
    entries, backgrounds = [], []
    for entry, file in zip(plain.entries, files, strict=True):
        if file:
            entries.append(SampleFile(entry.path, entry.name, objects=read_labels(file, indices, keypoints)))
        else:
            entries.append(SampleFile(entry.path, entry.name, objects=YoloObjects()))
            backgrounds.append(entry.name)
    if backgrounds:
        orphans = orphan_label_files([entry.path for entry in entries])
        check_pairing(path, [file.name for file in orphans], backgrounds, len(entries))
        log.info(
            "%d of %d images of %s have no label file and count as background.", len(backgrounds), len(files), path
        )
    return FileSet(entries, classes.in_model_order(names, indices))


def _class_names(document: dict[str, Any], path: Path) -> tuple[str, ...] | None:
    given, count = document.get("names"), _whole_number(document.get("nc", "0"))
    if count is None or count > MAX_CLASSES:
        raise InputError(f"`nc` of {path} is not a number of classes. Correct or remove it.")
    if given is None:
        return tuple(map(str, range(count))) or None
    home = path if path.is_dir() else path.parent
    if isinstance(given, str) and exists(home / parse_path(given)):
        names: tuple[str, ...] | None = read_class_list(home / parse_path(given))
    else:
        names = names_in_order(given)
    if names is None:
        raise InputError(f"`names` of {path} must be a list, or a map whose keys count from 0 with no gap. Correct it.")
    if count not in (0, len(names)):
        raise InputError(f"{path} has `nc: {count}` and {len(names)} names. Make them agree.")
    return names


def _keypoint_shape(document: dict[str, Any], path: Path, model: Model) -> KeypointShape | None:
    of_model = _as_keypoint_shape(model.metadata_value("kpt_shape"))
    if "kpt_shape" not in document:
        return of_model
    shape = _as_keypoint_shape(document["kpt_shape"])
    if shape is None:
        raise InputError(f"`kpt_shape` of {path} must be [points, 2] or [points, 3]. Correct it.")
    if of_model and of_model[0] != shape[0]:
        raise InputError(f"{path} has {shape[0]} keypoints, but {model.label} has {of_model[0]}. Use its data set.")
    return shape


def _as_keypoint_shape(value: Any) -> KeypointShape | None:
    if not isinstance(value, list | tuple) or len(value) != 2:
        return None
    points, width = map(_whole_number, value)
    return (points, width) if points and width and width in (2, 3) else None


def _whole_number(value: Any) -> int | None:
    if not isinstance(value, str | int):
        return None
    number = re.fullmatch(r"(\d{1,9})(\.0)?", str(value), re.ASCII)
    return int(number[1]) if number else None
