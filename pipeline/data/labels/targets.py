"""The masks and target images that go with images: in a folder of their own, or among them."""

import csv
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.files import read_text
from pipeline.core.options import DataOptions
from pipeline.data.labels.files import FileSet, SampleFile
from pipeline.data.listing import IMAGE_SUFFIXES, files_under, last_folder_named, normalized, with_part, with_suffix
from pipeline.data.model.classes import names_in_order, read_class_list

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
VALUE_TABLE = "_classes.csv"  # Roboflow's
# Folders beside the images, or in place of their `images` folder.
TARGET_FOLDERS = ("masks", "mask", "targets", "labels", "annotations", "gt", "segmentationclass")
# What a name may add to its partner's: cat_mask.png, or 0801x2.png for 0801.png.
NAME_ENDING = re.compile(r"([_.-](mask|label|seg|gt|target|clean|noisy|hr|lr)|_?x[2348])$", re.IGNORECASE)
MASK_WORDS = ("mask", "masks", "label", "labels", "seg", "segmentation", "annotation", "annotations", "gt")
TARGET_WORDS = ("gt", "target", "targets", "clean", "hr")  # of a restoration model, whose targets are photographs
LAST_WORD, FIRST_WORD = re.compile(r"(.+)[_. -]([a-z]+)"), re.compile(r"([a-z]+)[_. -](.+)")
CHECKED_PAIRS = 7  # chosen: files that are named alike are of one kind, so a few decide for all
Companions = dict[Path, list[Path]]  # of each image that has any
Place = tuple[Path, str]  # a folder and a stem


def with_targets(
    images: FileSet, root: Path, options: DataOptions, listed: Path | None = None, companions: Companions | None = None
) -> FileSet | None:
    """Returns the images with their targets: from --targets, `listed`, among them or in a usual folder. Or None."""
    given = options.targets or listed
    if companions and not given:
        return _with_companions(images, companions, options)
    if given and not given.is_dir():
        raise InputError(f"{given} is no folder of masks or target images. Correct --targets.")
    for folder in [given / root.name, given] if given else _usual_folders(normalized(root)):
        if not folder.is_dir():
            continue
        files = with_suffix(files_under(folder), IMAGE_SUFFIXES)
        found = _paired(images.entries, files, folder)
        if not any(found):
            if len(files) == len(found) and not given:
                raise InputError(
                    f"{folder} has as many files as {root} has images, but none of their names: it has "
                    f"{files[0].name} for {images.entries[0].path.name}. Give each its image's name."
                )
            continue
        if None in found:
            missing = images.entries[found.index(None)]
            raise InputError(f"{folder} has no file for {missing.path}, though it has for others. Add it.")
        entries = [replace(entry, target=file) for entry, file in zip(images.entries, found, strict=True)]
        return FileSet(entries, read_class_list(options.classes) if options.classes else None)
    if given:
        raise InputError(f"No file in {given} is named as an image of {root} is. Give each its image's name.")
    return None


def _with_companions(images: FileSet, companions: Companions, options: DataOptions) -> FileSet:
    """Returns the images with the masks or targets that lie among them."""
    entries = []
    for entry in images.entries:
        files = companions.get(entry.path, [])
        if not files:
            example = next(iter(companions.values()))[0]
            raise InputError(f"{entry.path} has no mask or target, though others have, such as {example}. Add it.")
        if len(files) > 1:
            raise InputError(f"Both {files[0]} and {files[1]} could go with {entry.path}. Keep one.")
        entries.append(replace(entry, target=files[0]))
    if options.classes:
        return FileSet(entries, read_class_list(options.classes))
    return FileSet(entries, _names_of_values(entries[0].path.with_name(VALUE_TABLE)))


def _names_of_values(path: Path) -> tuple[str, ...] | None:
    """Returns the class names of a table of pixel value and name, if there is one and its values count from 0."""
    if not path.is_file():
        return None
    names = {}
    for row in csv.reader(read_text(path).split("\n"), skipinitialspace=True):
        if len(row) == 2 and row[0].strip().isdecimal():
            names[row[0]] = row[1].strip()
    return names_in_order(names)


def _usual_folders(root: Path) -> list[Path]:
    found = []
    for at in dict.fromkeys([last_folder_named(root, IMAGE_FOLDERS), len(root.parts) - 1]):
        if at is None:
            continue
        beside = {entry.name.lower(): entry.name for entry in Path(*root.parts[:at]).glob("*")}
        for name in TARGET_FOLDERS:
            if name in beside and beside[name] != root.parts[at]:
                found.append(with_part(root, at, beside[name]))
    return found


def _paired(entries: Sequence[SampleFile], files: list[Path], folder: Path) -> list[Path | None]:
    by_name: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        name = _without_suffix(file.relative_to(folder))
        for spelling in {name, NAME_ENDING.sub("", name)}:
            by_name[spelling].append(file)
    found: list[Path | None] = []
    for entry in entries:
        name = _without_suffix(Path(entry.name))
        named = by_name.get(name) or by_name.get(NAME_ENDING.sub("", name), [])
        named = [file for file in named if file != entry.path]
        if len(named) > 1:
            raise InputError(f"Both {named[0]} and {named[1]} could go with {entry.path}. Keep one.")
        found.append(named[0] if named else None)
    return found


def _without_suffix(path: Path) -> str:
    return unicodedata.normalize("NFC", path.with_suffix("").as_posix())


def find_companions(images: Sequence[Path], takes_targets: bool) -> tuple[list[Path], Companions]:
    """Returns the samples, and the masks or targets of those that have any.

    A name only suggests a pair: the pixels decide. `takes_targets` is for a model whose labels may be photographs.
    """
    found: Companions = defaultdict(list)
    left_out: set[Path] = set()
    for word, pairs in sorted(_named_alike(images).items(), key=lambda item: item[0] not in MASK_WORDS):
        checked = pairs[:: math.ceil(len(pairs) / CHECKED_PAIRS)]
        is_target = takes_targets and word in TARGET_WORDS
        if is_target or 2 * sum(_is_mask(word, *pair) for pair in checked) > len(checked):
            for file, image in pairs:
                is_spare = image in found and word not in MASK_WORDS  # such as a mask's preview in colour
                if not (is_spare or file in left_out or image in left_out):
                    found[image].append(file)
                left_out.add(file)
    return [image for image in images if image not in left_out], dict(found)


def _named_alike(images: Sequence[Path]) -> dict[str, list[tuple[Path, Path]]]:
    """Returns the pairs of a file and the image that it is named after, under what sets the file's name apart."""
    by_stem: dict[Place, list[Path]] = defaultdict(list)
    by_shared_part: dict[Place, list[Path]] = defaultdict(list)  # 7_sat.jpg goes with 7_mask.png
    for image in images:
        by_stem[image.parent, image.stem.lower()].append(image)
        for word, place in _marking_words(image):
            if word not in (*MASK_WORDS, *TARGET_WORDS) and place != (image.parent, image.stem.lower()):
                by_shared_part[place].append(image)
    pairs = defaultdict(list)
    for file in images:
        for word, place in _marking_words(file):
            partners = [image for image in by_stem.get(place, ()) if image != file]
            if not partners and word in (*MASK_WORDS, *TARGET_WORDS):
                partners = by_shared_part.get(place, [])
            if len(partners) == 1:
                pairs[word].append((file, partners[0]))
    return pairs


def _marking_words(file: Path) -> Iterator[tuple[str, Place]]:
    """Yields each word that may mark the file as another's companion, and where that other would be."""
    stem, folder = file.stem.lower(), file.parent.name.lower()
    last, first = LAST_WORD.fullmatch(stem), FIRST_WORD.fullmatch(stem)
    yield file.suffix.lower(), (file.parent, stem)
    if last:
        yield last[2], (file.parent, last[1])
    if first:
        yield first[1], (file.parent, first[2])
    if folder in (*MASK_WORDS, *TARGET_WORDS):
        yield folder, (file.parent.parent, last[1] if last and last[2] in MASK_WORDS else stem)


def _is_mask(word: str, file: Path, image: Path) -> bool:
    from pipeline.data.images import has_few_colours, is_grey  # array data never needs OpenCV

    if word in MASK_WORDS:  # one with soft edges, or in JPEG, is a mask too, although it cannot be read as one
        return has_few_colours(file) or is_grey(file)
    return has_few_colours(file) and not has_few_colours(image)
