"""Pascal VOC's XML files, as labelImg, CVAT and Roboflow write them: one for each image, with boxes in pixels."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import read_text
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.samples import Instance
from pipeline.core.wording import listed
from pipeline.data.labels.files import FileSet, PixelObjects, check_pairing
from pipeline.data.listing import files_under, with_suffix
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
        places = [at for at, part in enumerate(parent.parts) if part.lower() in folders]
        homes.add(parent)
        for at in places[-1:]:
            for name in ("Annotations", "annotations"):
                homes.add(Path(*parent.parts[:at], name, *parent.parts[at + 1 :]))
    return [path for home in sorted(homes) if home.is_dir() for path in with_suffix(files_under(home), XML)]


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
    used = {_name(each, document[0]) for document in documents if document for each in document[1].findall("object")}
    if not used:
        raise InputError(f"The XML files of {where} hold no object. Export them again, or remove them.")
    classes = model_classes(model, options)
    names = names or classes.names or _names_without_a_list(used, where)
    indices = classes.index_of(names, where)
    index_of = dict(zip(map(comparable, names), indices, strict=True))
    entries = [
        replace(entry, objects=_objects(document, index_of) if document else PixelObjects((), None))
        for entry, document in zip(plain.entries, documents, strict=True)
    ]
    paired = {document[0] for document in documents if document}
    orphans = [file.name for same in by_stem.values() for file in same if file not in paired]
    bare = [entry.name for entry, document in zip(entries, documents, strict=True) if document is None]
    check_pairing(where, orphans, bare, len(entries))
    return FileSet(entries, classes.in_model_order(names, indices))


def _document(image: Path, by_stem: dict[str, list[Path]]) -> Document | None:
    files = by_stem.get(comparable(image.stem)) or by_stem.get(comparable(image.name), [])
    for narrower in (lambda file: file.stem == image.stem, lambda file: file.parent.name == image.parent.name):
        files = list(filter(narrower, files)) or files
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
    tags = ("size/width", "size/height")
    width, height = (int(_number(root, tag, file)) if root.findtext(tag, "").strip() else 0 for tag in tags)
    return PixelObjects(tuple(dict.fromkeys(found)), (width, height) if width > 0 and height > 0 else None)


def _number(element: ElementTree.Element, path: str, file: Path) -> float:
    text = element.findtext(path, "")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{file} has {text[:40]!r} for <{path}>, which is no number. Correct it.")
    return value
