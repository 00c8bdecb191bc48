"""The masks and target images that go with a folder of images, paired by name."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.files import read_text
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import IDENTITY_OPS, PROBABILITY_OPS
from pipeline.core.graph.traversal import producer_chain
from pipeline.core.options import DataOptions
from pipeline.data.classes import names_in_order, output_dims, read_class_list
from pipeline.data.companions import Companions
from pipeline.data.image_source import ImageEntry, ImageSet
from pipeline.data.listing import IMAGE_SUFFIXES, files_under, normalized, with_suffix

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
VALUE_TABLE = "_classes.csv"  # Roboflow's
# Folders beside the images, or in place of their `images` folder.
TARGET_FOLDERS = ("masks", "mask", "targets", "labels", "annotations", "gt", "segmentationclass")
# Behind these a map is still one, although it may have lost its batch axis or its only channel.
KEEPS_A_MAP = (*IDENTITY_OPS, *PROBABILITY_OPS, "Squeeze", "Gather", "Transpose", "ArgMax", "Clip")
# What a name may add to its partner's: cat_mask.png, or 0801x2.png for 0801.png.
NAME_ENDING = re.compile(r"([_.-](mask|label|seg|gt|target|clean|noisy|hr|lr)|_?x[2348])$", re.IGNORECASE)


def with_targets(
    images: ImageSet, root: Path, options: DataOptions, listed: Path | None = None, companions: Companions | None = None
) -> ImageSet | None:
    """Returns the images with their targets: from --targets, `listed`, among them or in a usual folder. Or None."""
    given = options.targets or listed
    if companions and not given:
        return _with_companions(images, companions, options)
    if given and not given.is_dir():
        raise InputError(f"{given} is no folder of masks or target images. Correct --targets.")
    for folder in [given / root.name, given] if given else _usual_folders(normalized(root)):
        files = with_suffix(files_under(folder), IMAGE_SUFFIXES) if folder.is_dir() else []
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
        return ImageSet(entries, read_class_list(options.classes) if options.classes else None)
    if given:
        raise InputError(f"No file in {given} is named as an image of {root} is. Give each its image's name.")
    return None


def _with_companions(images: ImageSet, companions: Companions, options: DataOptions) -> ImageSet:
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
        return ImageSet(entries, read_class_list(options.classes))
    return ImageSet(entries, _names_of_values(entries[0].path.with_name(VALUE_TABLE)))


def _names_of_values(path: Path) -> tuple[str, ...] | None:
    """Returns the class names of a table of pixel value and name, if there is one and its values count from 0."""
    rows = csv.reader(read_text(path).split("\n"), skipinitialspace=True) if path.is_file() else ()
    return names_in_order({row[0]: row[1].strip() for row in rows if len(row) == 2 and row[0].strip().isdecimal()})


def gives_a_map(model: Model, options: DataOptions) -> bool:
    """Returns whether masks or target images could be this model's labels."""
    if options.task or options.targets:
        return options.task in (None, "semantic", "restore")
    if options.layout or options.decoder:
        return False
    name = model.output_names[0]
    rank = len(output_dims(model, name))
    if rank == 4 or (rank == 3 and not model.specs[name].is_float):
        return True
    sources = (model.specs[tensor].shape or () for tensor in producer_chain(model, name, KEEPS_A_MAP))
    return any(len(shape) == 4 and 1 not in shape[2:] for shape in sources)


def _usual_folders(root: Path) -> list[Path]:
    places = [at for at, part in enumerate(root.parts) if part.lower() in IMAGE_FOLDERS]
    found = []
    for at in dict.fromkeys([*places[-1:], len(root.parts) - 1]):
        parent, rest = Path(*root.parts[:at]), root.parts[at + 1 :]
        beside = {entry.name.lower(): entry for entry in parent.glob("*") if entry.name != root.parts[at]}
        found += [beside[name].joinpath(*rest) for name in TARGET_FOLDERS if name in beside]
    return found


def _paired(entries: Sequence[ImageEntry], files: list[Path], folder: Path) -> list[Path | None]:
    by_name: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        name = _without_suffix(file.relative_to(folder))
        for spelling in {name, NAME_ENDING.sub("", name)}:
            by_name[spelling].append(file)
    found: list[Path | None] = []
    for entry in entries:
        name = _without_suffix(Path(entry.name))
        named = [file for file in by_name.get(name) or by_name.get(NAME_ENDING.sub("", name), []) if file != entry.path]
        if len(named) > 1:
            raise InputError(f"Both {named[0]} and {named[1]} could go with {entry.path}. Keep one.")
        found.append(named[0] if named else None)
    return found


def _without_suffix(path: Path) -> str:
    return unicodedata.normalize("NFC", path.with_suffix("").as_posix())
