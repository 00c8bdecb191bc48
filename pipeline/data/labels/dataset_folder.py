"""A data set's folder without a data.yaml: which part holds the samples, and which labels lie in it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from pipeline.core.errors import InputError
from pipeline.core.files import read_text, text_chunks
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.runtime.progress import log
from pipeline.core.wording import counted
from pipeline.data.json_files import is_json_list, read_json
from pipeline.data.labels.class_folders import LEVELS_ABOVE
from pipeline.data.labels.coco import Table, images_of_coco, is_coco
from pipeline.data.labels.data_yaml import with_yolo_labels
from pipeline.data.labels.files import FileSet, unlabelled
from pipeline.data.labels.targets import IMAGE_FOLDERS, TARGET_FOLDERS
from pipeline.data.labels.voc import XML, with_voc_labels, xml_files_beside
from pipeline.data.labels.yolo import label_files
from pipeline.data.listing import IMAGE_SUFFIXES, entries_of, exists, files_under, first_existing, under, with_suffix
from pipeline.data.model.classes import CLASS_LISTS, read_class_list
from pipeline.data.model.kinds import may_be_a_detector

SPLIT_NAMES = {"calib": ("train", "training"), "val": ("val", "valid", "validation")}
ALL_SPLITS = (*SPLIT_NAMES["calib"], *SPLIT_NAMES["val"], "test", "testing")
VOC_IMAGES = "jpegimages"
VOC_DEPTH = 2  # VOCdevkit/VOC2012
ROW_OF_NUMBERS = re.compile(r"^[ \t]*\d[\d.]*([ \t,;]+[-+.\deE]+){4}", re.MULTILINE)  # and no caption


class DatasetFolder(NamedTuple):
    """One split of the folder that the user gave."""

    root: Path
    samples: Path  # the folder that holds them
    files: list[Path]  # all under `root`, except those of other splits
    images: list[Path]


def dataset_folder(root: Path, split: str, for_masks: bool) -> DatasetFolder:
    """Returns the split's files. `for_masks` chooses among Pascal VOC's lists."""
    files = files_under(root)
    described = root / "data.yaml"
    folder = _images_beside_targets(_voc_root(root, files), files)
    if described in files and len({image.parent for image in _images_under(folder, files)}) > 1:
        raise InputError(f"{root} is a whole data set with several splits. Give {described}, or one image folder.")
    subfolders = _subfolders(folder)
    for home in (folder, *map(subfolders.get, IMAGE_FOLDERS)):
        chosen = home and _split_in(home, split, files)
        if chosen:
            log.info("%s has several splits: --%s is %s", root, split, chosen.relative_to(root))
            others, inside = set(ALL_SPLITS) - {chosen.name.lower()}, slice(len(root.parts), len(chosen.parts))
            files = [path for path in files if others.isdisjoint(map(str.lower, path.parts[inside]))]
            folder = _images_beside_targets(chosen, files)
            break
    images = _images_under(folder, files)
    if folder != root and folder.name.lower() == VOC_IMAGES:
        images = _listed_by_voc(folder.parent, images, split, for_masks)
    return DatasetFolder(root, folder, files, images)


def _subfolders(folder: Path) -> dict[str, Path]:
    return {entry.name.lower(): folder / entry.name for entry in entries_of(folder) if entry.is_dir()}


def _named(subfolders: dict[str, Path], names: Sequence[str]) -> list[Path]:
    return [subfolders[name] for name in names if name in subfolders]


def _images_under(folder: Path, files: list[Path]) -> list[Path]:
    return with_suffix(under(folder, files), IMAGE_SUFFIXES)


def _voc_root(root: Path, files: list[Path]) -> Path:
    """Returns the folder of a Pascal VOC data set at or just below the root, or else the root."""
    homes = set()
    for folder in {path.parent for path in files}:
        if folder.name.lower() == VOC_IMAGES and 0 <= len(folder.parent.parts) - len(root.parts) <= VOC_DEPTH:
            homes.add(folder.parent)
    near = sorted(homes)
    if len(near) > 1 and not all(home.name.lower() in ALL_SPLITS for home in near):
        raise InputError(f"{root} holds several Pascal VOC data sets. Give one of them, such as {near[0]}.")
    return near[0] if len(near) == 1 else root


def _images_beside_targets(root: Path, files: list[Path]) -> Path:
    """Returns the images' folder of a data set that keeps its masks or targets beside it, or else the root."""
    inside = _subfolders(root)
    if VOC_IMAGES in inside:
        return inside[VOC_IMAGES]
    images = _named(inside, IMAGE_FOLDERS)
    if images and any(_images_under(folder, files) for folder in _named(inside, TARGET_FOLDERS)):
        return images[0]
    return root


def _split_in(folder: Path, split: str, files: list[Path]) -> Path | None:
    """Returns the split's folder, if all images lie in splits, of which one is for training and one for validation."""
    inside = _subfolders(folder)
    if not _named(inside, SPLIT_NAMES["calib"]) or not _named(inside, SPLIT_NAMES["val"]):
        return None
    for image in _images_under(folder, files):
        if image.parts[len(folder.parts)].lower() not in ALL_SPLITS:
            return None
    chosen = _named(inside, SPLIT_NAMES[split])[0]
    return chosen if _images_under(chosen, files) else None


def _listed_by_voc(root: Path, images: Sequence[Path], split: str, for_masks: bool) -> list[Path]:
    """Returns the images that ImageSets lists for this split, or all if it has no such list."""
    sets = _subfolders(root).get("imagesets")
    home = sets and _subfolders(sets).get("segmentation" if for_masks else "main")
    chosen = home and first_existing(home / f"{name}.txt" for name in SPLIT_NAMES[split])
    if chosen is None:
        return list(images)
    names = set(map(str.strip, read_text(chosen).split("\n"))) - {""}
    listed, missing = [], set(names)
    for image in images:
        if image.stem in names or image.name in names:
            listed.append(image)
            missing -= {image.stem, image.name}
    if missing or not listed:
        raise InputError(f"{chosen} lists {min(missing, default='nothing')!r}, which is no image there. Correct it.")
    log.info("--%s is the %d images that %s lists", split, len(listed), chosen)
    return listed


def with_labels_inside(
    folder: Path, images: Sequence[Path], files: list[Path], model: Model, options: DataOptions
) -> FileSet | None:
    """Returns the images with their YOLO, Pascal VOC or COCO labels, or None if there are none for this model.

    `files` are those in the folder. Labels outside it count where only a class list, and no data.yaml, describes them.
    """
    if not may_be_a_detector(model, options):
        return None
    texts, inside, plain = label_files(images), set(files), unlabelled(folder, images)
    class_list = _class_list(folder, [*filter(None, texts), *images])
    takes_outside = class_list is not None and not exists(class_list.with_name("data.yaml"))
    for path in filter(None, texts):
        if (path in inside or takes_outside) and _holds_objects(path):
            described = {"names": str(class_list)} if class_list else {}
            return with_yolo_labels(plain, texts, described, folder, model, options)
    xml = [*with_suffix(files, XML), *xml_files_beside(images, [VOC_IMAGES])]
    names = read_class_list(class_list) if class_list and xml else None
    if labelled := with_voc_labels(plain, xml, names, folder, model, options):
        return labelled
    coco = _coco_file(images, files)
    if coco is None:
        return None
    path, document = coco
    found = images_of_coco(document, path, model, options, labels=True)
    if {entry.path.resolve() for entry in found.entries} != {image.resolve() for image in images}:
        raise InputError(f"{folder} holds the labels {path}, which are not for just its images. Give that file.")
    return found


def _class_list(folder: Path, files: Sequence[Path]) -> Path | None:
    """Returns the class list in the folder, among the files, or just above them."""
    homes = [folder]
    for parent in sorted({path.parent for path in files}):
        homes += [parent, *parent.parents[:LEVELS_ABOVE]]
    return first_existing(home / name for home, name in product(dict.fromkeys(homes), CLASS_LISTS))


def _coco_file(images: Sequence[Path], files: list[Path]) -> tuple[Path, Table] | None:
    """Returns the path and the content of the only COCO file with annotations, if there is one."""
    stems, found = {image.stem for image in images}, []
    for path in with_suffix(files, [".json"]):
        with suppress(InputError):  # `warn_of_unread_labels` names it
            if path.stem in stems or is_json_list(path):
                continue
            document = read_json(path)
            if is_coco(document) and document.get("annotations"):
                found.append((path, document))
        if len(found) > 1:
            raise InputError(f"Both {found[0][0]} and {path} hold labels. Give one of them in place of their folder.")
    return found[0] if found else None


def warn_of_unread_labels(folder: Path, images: Sequence[Path], files: list[Path]) -> None:
    """Warns if images that are judged without labels seem to have some."""
    stems = {image.stem for image in images}
    unread = with_suffix(files, [".csv", ".tsv", ".json", ".jsonl", ".xml"])
    unread += [path for path in with_suffix(files, [".txt"]) if path.stem in stems]
    unread += sorted(set(with_suffix(files, IMAGE_SUFFIXES)).difference(images))  # masks
    unread = unread or [*filter(None, label_files(images)), *xml_files_beside(images, IMAGE_FOLDERS)]
    if unread:
        log.warning(
            "The images of %s are judged without labels: %s such as %s went unread. Labels are read from a "
            "data.yaml, a COCO JSON, a folder per class, or a data set's own folder.",
            *(folder, counted(len(unread), "file"), unread[0]),
        )


def _holds_objects(path: Path) -> bool:
    return any(ROW_OF_NUMBERS.search(chunk) for chunk in text_chunks(path))
