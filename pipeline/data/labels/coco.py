"""A COCO annotation file: boxes, masks, keypoints and crowd regions."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

from pipeline.core.errors import InputError, one_line
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.samples import Instance
from pipeline.data.labels.files import FileSet, PixelObjects, SampleFile, check_pairing
from pipeline.data.listing import exists, normalized, parse_path
from pipeline.data.model.classes import Classes, comparable, model_classes

Table = dict[str, Any]
PROBED_IMAGES = 16  # images looked up in each candidate folder; a chosen bound that keeps the search fast
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)


def is_coco(document: Any) -> bool:
    """Returns whether a JSON document has COCO's `images` list."""
    return isinstance(document, dict) and isinstance(document.get("images"), list)


def images_of_coco(document: Table, path: Path, model: Model, options: DataOptions, labels: bool) -> FileSet:
    """Returns the images of a COCO file and their labels. A file without the key `annotations` is unlabelled."""
    try:
        return _read(document, path, model, options, labels and "annotations" in document)
    except MALFORMED as error:
        raise InputError(f"{path} is not in COCO's format: {_describe(error)}. Export it again.") from error


def _read(document: Table, path: Path, model: Model, options: DataOptions, labels: bool) -> FileSet:
    images = sorted(document["images"], key=lambda image: _file_name(image).parts)
    if not images:
        raise InputError(f"{path} lists no images. Export it again.")
    names = list(map(_file_name, images))
    files = _image_files(names, path, options)
    if not labels:
        return FileSet(list(map(SampleFile, files, map(_sample_name, names))))
    class_index, class_names = _categories(document, path, model, options)
    found = _instances_by_image(document, class_index, path)
    entries = []
    for image, file, name in zip(images, files, names, strict=True):
        objects = PixelObjects(tuple(found[_key(image["id"])]), _size(image))
        entries.append(SampleFile(file, _sample_name(name), objects=objects))
    ids = sorted(class_index, key=class_index.__getitem__)
    if len(ids) == len(class_names) and all(map(str.isdecimal, ids)):
        return FileSet(entries, class_names, tuple(map(int, ids)))
    return FileSet(entries, class_names)


def _file_name(image: Table) -> Path:
    if "coco_url" in image and "file_name" not in image:
        return parse_path("/".join(image["coco_url"].split("/")[-2:]))
    return parse_path(image["file_name"])


def _sample_name(file: Path) -> str:
    """Reports name samples, and hold no absolute path."""
    return file.name if PureWindowsPath(file).root else file.as_posix()


def _size(image: Table) -> tuple[int, int] | None:
    width, height = int(float(image.get("width") or 0)), int(float(image.get("height") or 0))
    return (width, height) if width > 0 and height > 0 else None


def _key(identifier: Any) -> str:
    """Returns an id in one spelling: tools write the same id as 7, 7.0 and "7"."""
    return str(identifier).removesuffix(".0")


def _image_files(names: list[Path], path: Path, options: DataOptions) -> list[Path]:
    """Returns the images' paths in the folder that has most of them. Missing ones are reported when read."""
    given = []
    if options.images:
        if not options.images.is_dir():
            raise InputError(f"--images is {options.images}, which is no folder. Correct it.")
        given = [options.images, *_subfolders(options.images)]
    without_folders = [Path(name.name) for name in names]
    # A recipe has one --images, though calibration and validation data may be two COCO files.
    for folders in (given, list(dict.fromkeys(_likely_folders(normalized(path))))):
        for spelling in (names, without_folders):
            if best := _with_most_images(folders, spelling):
                folder = _break_tie(best, path, spelling[0]).absolute()
                return [folder / name for name in spelling]
    raise InputError(f"Cannot find {names[0]} and the other images of {path}. Give their folder with --images.")


def _with_most_images(folders: list[Path], names: list[Path]) -> list[Path]:
    probed = names[:: max(1, len(names) // PROBED_IMAGES)]
    by_count = defaultdict(list)
    for folder in folders:
        if count := sum(exists(folder / name) for name in probed):
            by_count[count].append(folder)
    return by_count[max(by_count, default=0)]


def _break_tie(folders: list[Path], path: Path, image: Path) -> Path:
    """Chooses among tied folders by the annotation file's name, since splits often number their images alike."""
    named = [folder for folder in folders if folder.name and folder.name.lower() in path.stem.lower()]
    siblings = {folder.resolve() for folder in folders if folder.parent == folders[0].parent}
    if named or len(siblings) == 1 or image.is_absolute() or folders[0] == normalized(path).parent:
        return max(named, key=lambda folder: len(folder.name), default=folders[0])
    raise InputError(f"Both {folders[0]} and {folders[1]} hold the images of {path}. Choose with --images.")


def _likely_folders(path: Path) -> Iterator[Path]:
    for base in path.parents[:2]:
        yield from (base, base / "images", base / "data")
        yield from _subfolders(base / "images")
        for folder in _subfolders(base):
            if base == path.parent or folder.name in path.stem:
                yield from (folder, folder / "images")


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.suffix[1:].isalpha() and entry.is_dir())
    except OSError:
        return []


def _categories(
    document: Table, path: Path, model: Model, options: DataOptions
) -> tuple[dict[str, int], tuple[str, ...]]:
    """Returns the model's class index for each category id, and the names in the model's order."""
    categories = sorted(document["categories"], key=lambda category: float(category["id"]))
    used, keypoint_values = set(), 0
    for annotation in document["annotations"]:
        used.add(_key(annotation["category_id"]))
        keypoint_values = max(keypoint_values, len(annotation.get("keypoints") or ()))
    if not used:
        raise InputError(f"{path} has no annotations. Export them, or give the image folder to go without labels.")
    classes = model_classes(model, options, keypoint_values)
    if classes.count is None or len(categories) > classes.count:
        categories = _without_placeholders(categories, used, classes)
    names = [str(category.get("name", category["id"])) for category in categories]
    indices = classes.index_of(names, path)
    by_id = {_key(category["id"]): index for category, index in zip(categories, indices, strict=True)}
    if len(by_id) < len(categories):
        raise InputError(f"{path} gives two categories the same id. Export it again.")
    return by_id, classes.in_model_order(names, indices)


def _without_placeholders(categories: list[Table], used: set[str], classes: Classes) -> list[Table]:
    """Drops the unused categories that are background, a gap in the numbering, or Roboflow's parent of all classes."""
    names = [str(category.get("name", "")) for category in categories]
    parents = [category.get("supercategory") for category in categories[1:]]
    model_names = set(map(comparable, classes.names or ()))
    has_all = bool(model_names) and model_names <= set(map(comparable, names))
    kept = []
    for at, (category, name) in enumerate(zip(categories, names, strict=True)):
        is_parent = at == 0 and name in parents
        is_background = comparable(name) in ("background", "n/a", "")
        is_surplus = has_all and comparable(name) not in model_names
        if _key(category["id"]) in used or not (is_parent or is_background or is_surplus):
            kept.append(category)
    return kept


def _instances_by_image(document: Table, class_index: dict[str, int], path: Path) -> dict[str, list[Instance]]:
    image_ids = {_key(image["id"]) for image in document["images"]}
    if len(image_ids) < len(document["images"]):
        raise InputError(f"{path} gives two images the same id, so their labels are mixed. Export it again.")
    found = defaultdict(list)
    for position, annotation in enumerate(document["annotations"]):
        try:
            found[_key(annotation["image_id"])].append(_instance(annotation, class_index))
        except MALFORMED as error:
            which = f"annotation {annotation.get('id', position)}"
            raise InputError(f"{path}, {which}: {_describe(error)}. Correct or remove it.") from error
    if image_ids.isdisjoint(found):
        raise InputError(f"No annotation of {path} has the id of one of its images. Export it again.")
    orphans = [f"id {key}" for key in found if key not in image_ids]
    backgrounds = [str(_file_name(image)) for image in document["images"] if _key(image["id"]) not in found]
    check_pairing(path, orphans, backgrounds, len(image_ids))
    return found


def _instance(annotation: Table, class_index: dict[str, int]) -> Instance:
    category = _key(annotation["category_id"])
    if category not in class_index:
        raise ValueError(f"category {category} is not among `categories`")
    segmentation = _segmentation(annotation.get("segmentation"))
    box = _numbers(annotation["bbox"]) if annotation.get("bbox") else _box_around(segmentation)
    if len(box) != 4 or min(box[2:]) < 0:
        raise ValueError(f"bbox {list(box)} is not [x, y, width, height]")
    keypoints = _numbers(annotation.get("keypoints") or ())
    if len(keypoints) % 3:
        raise ValueError("keypoints are not triples of x, y and visibility")
    (area,) = _numbers([annotation.get("area") or box[2] * box[3]])
    crowd = str(annotation.get("iscrowd")).lower() in ("1", "1.0", "true")
    x, y, width, height = box
    return Instance(class_index[category], (x, y, width, height), area, crowd, segmentation, keypoints or None)


def _segmentation(value: Any) -> Any:
    """Returns a run-length encoded mask, or the polygons with at least three points, or None."""
    if not value:
        return None
    if isinstance(value, dict):
        return _run_lengths(value)
    if not isinstance(value[0], list):
        value = [value]
    polygons = []
    for polygon in map(_numbers, value):
        if len(polygon) % 2:
            raise ValueError("a polygon has an odd number of coordinates")
        if len(polygon) >= 6:
            polygons.append(list(polygon))
    return polygons or None


def _run_lengths(mask: Table) -> Table:
    height, width = map(int, _numbers(mask["size"]))
    counts = mask["counts"]
    if not isinstance(counts, str):
        counts = list(map(int, _numbers(counts)))
        if min(counts) < 0 or sum(counts) != height * width:
            raise ValueError(f"the runs of its mask don't add up to {height}x{width}")
    return {"size": [height, width], "counts": counts}


def _box_around(segmentation: Any) -> tuple[float, ...]:
    if not isinstance(segmentation, list):
        raise KeyError("bbox")
    coordinates = list(chain.from_iterable(segmentation))
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def _numbers(values: Any) -> tuple[float, ...]:
    numbers = tuple(map(float, values))
    if isinstance(values, str) or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{str(values)[:60]} is not a list of finite numbers")
    return numbers


def _describe(error: Exception) -> str:
    return f"the key {error} is missing" if isinstance(error, KeyError) else one_line(error)
