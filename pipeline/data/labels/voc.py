"""Pascal VOC's XML files, as labelImg, CVAT and Roboflow write them: one for each image, with boxes in pixels."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import read_text
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.samples import Instance
from pipeline.core.wording import listed
from pipeline.data.labels.files import FileSet, PixelObjects, check_pairing
from pipeline.data.listing import files_under, last_folder_named, with_part, with_suffix
from pipeline.data.model.classes import comparable, model_classes

XML = frozenset({".xml"})
VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
PASCALS_OWN = re.compile(r"VOC ?20\d\d", re.IGNORECASE)  # in <database>. They count pixels from 1, and tools from 0
Document = tuple[Path, ElementTree.Element]


def xml_files_beside(images: Sequence[Path], folders: Sequence[str]) -> list[Path]:
    """Returns the XML files among the images, and in `Annotations` beside a folder of one of these names."""
    homes = set()
    for parent in {image.parent for image in images}:
        homes.add(parent)
        at = last_folder_named(parent, folders)
        if at is not None:
            homes.update([with_part(parent, at, "Annotations"), with_part(parent, at, "annotations")])
    files = []
    for home in filter(Path.is_dir, sorted(homes)):
        files += with_suffix(files_under(home), XML)
    return files


def with_voc_labels(
    plain: FileSet, files: Sequence[Path], names: Sequence[str] | None, where: Path, model: Model, options: DataOptions
) -> FileSet | None:
    """Returns the images with the labels in these XML files, or None if they hold none. `names` are the classes."""
    by_stem = defaultdict(list)
    for file in {file.resolve(): file for file in files}.values():
        by_stem[comparable(file.stem)].append(file)
    documents = [_document(entry.path, by_stem) for entry in plain.entries]
    if not any(documents):
        return None
    used, paired = set(), set()
    for file, root in filter(None, documents):
        paired.add(file)
        for element in root.findall("object"):
            used.add(_name(element, file))
    if not used:
        raise InputError(f"The XML files of {where} hold no object. Export them again, or remove them.")
    classes = model_classes(model, options)
    names = names or classes.names or _names_without_a_list(used, where)
    indices = classes.index_of(names, where)
    index_of = dict(zip(map(comparable, names), indices, strict=True))
    entries, backgrounds = [], []
    for entry, document in zip(plain.entries, documents, strict=True):
        if document:
            entries.append(replace(entry, objects=_objects(document, index_of)))
        else:
            entries.append(replace(entry, objects=PixelObjects((), None)))
            backgrounds.append(entry.name)
    orphans = [file.name for file in chain.from_iterable(by_stem.values()) if file not in paired]
    check_pairing(where, orphans, backgrounds, len(entries))
    return FileSet(entries, classes.in_model_order(names, indices))


def _document(image: Path, by_stem: dict[str, list[Path]]) -> Document | None:
    files = by_stem.get(comparable(image.stem)) or by_stem.get(comparable(image.name), [])
    files = [file for file in files if file.stem == image.stem] or files
    files = [file for file in files if file.parent.name == image.parent.name] or files
    if len(files) > 1:
        raise InputError(f"Both {files[0]} and {files[1]} could hold the labels of {image}. Keep one.")
    if not files:
        return None
    try:
        root = ElementTree.fromstring(read_text(files[0]).strip())
    except ElementTree.ParseError as error:
        raise InputError(f"{files[0]} is not valid XML: {one_line(error)}. Correct it.") from error
    return (files[0], root) if root.tag == "annotation" else None


def _name(element: ElementTree.Element, file: Path) -> str:
    name = element.findtext("name", "").strip()
    if not name:
        raise InputError(f"{file} has an object without a <name>. Correct it.")
    return name


def _names_without_a_list(used: set[str], where: Path) -> tuple[str, ...]:
    """Returns the classes where their order is beyond doubt: there is one, or they are Pascal's own."""
    if len(used) == 1:
        return tuple(used)
    if 2 * len(used) > len(VOC_CLASSES) and used <= set(VOC_CLASSES):
        return VOC_CLASSES
    raise InputError(
        f"The XML files of {where} name the classes {listed(sorted(used))}, and nothing gives their order in the "
        "model. Give --classes FILE with one name a line."
    )


def _objects(document: Document, index_of: dict[str, int]) -> PixelObjects:
    file, root = document
    first_pixel = 1 if PASCALS_OWN.search(root.findtext("source/database", "")) else 0
    found = []
    for element in root.findall("object"):
        name = _name(element, file)
        if comparable(name) not in index_of:
            raise InputError(f"{file} has an object of class {name!r}, which is not listed. Correct it, or --classes.")
        left, top, right, bottom = (_number(element, f"bndbox/{tag}", file) for tag in ("xmin", "ymin", "xmax", "ymax"))
        if right < left or bottom < top:
            raise InputError(f"{file} has a box of {name!r} that ends before it starts. Correct it.")
        left, top = left - first_pixel, top - first_pixel
        box = (left, top, right - left, bottom - top)
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        found.append(Instance(index_of[comparable(name)], box, box[2] * box[3], crowd=is_difficult))
    width, height = _side(root, "size/width", file), _side(root, "size/height", file)
    return PixelObjects(tuple(dict.fromkeys(found)), (width, height) if width > 0 and height > 0 else None)


def _side(root: ElementTree.Element, path: str, file: Path) -> int:
    """Returns the image's recorded width or height, or 0 if it is left out."""
    return int(_number(root, path, file)) if root.findtext(path, "").strip() else 0


def _number(element: ElementTree.Element, path: str, file: Path) -> float:
    text = element.findtext(path, "")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{file} has {text[:40]!r} for <{path}>, which is no number. Correct it.")
    return value
