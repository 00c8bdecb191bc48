"""A COCO annotation file: boxes, masks, keypoints and crowd regions."""

import math
from collections import defaultdict
from collections.abc import Iterator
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
    files = _image_files([_file_name(image) for image in images], path, options)
    names = [_sample_name(_file_name(image)) for image in images]
    if not labels:
        return FileSet([SampleFile(file, name) for file, name in zip(files, names, strict=True)])
    class_index, class_names = _categories(document, path, model, options)
    found = _instances_by_image(document, class_index, path)
    objects = [PixelObjects(tuple(found[_key(image["id"])]), _size(image)) for image in images]
    entries = [
        SampleFile(file, name, objects=labelled) for file, name, labelled in zip(files, names, objects, strict=True)
    ]
    ids = sorted(class_index, key=class_index.__getitem__)
    are_numbers = len(ids) == len(class_names) and all(map(str.isdecimal, ids))
    return FileSet(entries, class_names, tuple(map(int, ids)) if are_numbers else None)


def _file_name(image: Table) -> Path:
    only_url = "coco_url" in image and "file_name" not in image
    return parse_path(_from_url(image) if only_url else image["file_name"])


def _sample_name(file: Path) -> str:
    """Reports name samples, and hold no absolute path."""
    return file.name if PureWindowsPath(file).root else file.as_posix()


def _from_url(image: Table) -> str:
    return "/".join(image["coco_url"].split("/")[-2:])


def _size(image: Table) -> tuple[int, int] | None:
    width, height = (int(float(image.get(key) or 0)) for key in ("width", "height"))
    return (width, height) if width > 0 and height > 0 else None


def _key(identifier: Any) -> str:
    """Returns an id in one spelling: tools write the same id as 7, 7.0 and "7"."""
    return str(identifier).removesuffix(".0")


def _image_files(names: list[Path], path: Path, options: DataOptions) -> list[Path]:
    """Returns the images' paths in the folder that has most of them. Missing ones are reported when read."""
    probed = names[:: max(1, len(names) // PROBED_IMAGES)]
    # A recipe has one --images, though calibration and validation data may be two COCO files.
    given = [options.images, *_subfolders(options.images)] if options.images else []
    if options.images and not options.images.is_dir():
        raise InputError(f"--images is {options.images}, which is no folder. Correct it.")
    for folders in (given, list(dict.fromkeys(_likely_folders(normalized(path))))):
        for spell in (Path, lambda name: Path(name.name)):
            hits = [sum(exists(folder / spell(name)) for name in probed) for folder in folders]
            if any(hits):
                best = [folder for folder, count in zip(folders, hits, strict=True) if count == max(hits)]
                folder = _break_tie(best, path, spell(probed[0]))
                return [folder.absolute() / spell(name) for name in names]
    raise InputError(f"Cannot find {names[0]} and the other images of {path}. Give their folder with --images.")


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
        splits = [folder for folder in _subfolders(base) if base == path.parent or folder.name in path.stem]
        yield from (place for folder in splits for place in (folder, folder / "images"))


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
    used = {_key(annotation["category_id"]) for annotation in document["annotations"]}
    if not used:
        raise InputError(f"{path} has no annotations. Export them, or give the image folder to go without labels.")
    keypoint_values = max(len(annotation.get("keypoints") or ()) for annotation in document["annotations"])
    classes = model_classes(model, options, keypoint_values)
    if classes.count is None or len(categories) > classes.count:
        categories = [
            entry
            for entry in categories
            if _key(entry["id"]) in used or not _is_placeholder(entry, categories, classes)
        ]
    names = [str(category.get("name", category["id"])) for category in categories]
    indices = classes.index_of(names, path)
    by_id = {_key(category["id"]): index for category, index in zip(categories, indices, strict=True)}
    if len(by_id) < len(categories):
        raise InputError(f"{path} gives two categories the same id. Export it again.")
    return by_id, classes.in_model_order(names, indices)


def _is_placeholder(category: Table, categories: list[Table], classes: Classes) -> bool:
    """Returns whether a category is background, a gap in the numbering, or Roboflow's parent of all classes."""
    name = str(category.get("name", ""))
    is_parent = category is categories[0] and any(other.get("supercategory") == name for other in categories[1:])
    if is_parent or comparable(name) in ("background", "n/a", ""):
        return True
    ours = {comparable(class_name) for class_name in classes.names or ()}
    listed = {comparable(str(other.get("name", ""))) for other in categories}
    return bool(ours) and ours <= listed and comparable(name) not in ours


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
    bare = [str(_file_name(image)) for image in document["images"] if _key(image["id"]) not in found]
    check_pairing(path, orphans, bare, len(image_ids))
    return found


def _instance(annotation: Table, class_index: dict[str, int]) -> Instance:
    if (category := _key(annotation["category_id"])) not in class_index:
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
    nested = value if isinstance(value[0], list) else [value]
    polygons = [list(_numbers(polygon)) for polygon in nested]
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd number of coordinates")
    return [polygon for polygon in polygons if len(polygon) >= 6] or None


def _run_lengths(mask: Table) -> Table:
    height, width = map(int, _numbers(mask["size"]))
    counts = mask["counts"]
    if not isinstance(counts, str):
        counts = [int(count) for count in _numbers(counts)]
        if min(counts) < 0 or sum(counts) != height * width:
            raise ValueError(f"the runs of its mask don't add up to {height}x{width}")
    return {"size": [height, width], "counts": counts}


def _box_around(segmentation: Any) -> tuple[float, ...]:
    if not isinstance(segmentation, list):
        raise KeyError("bbox")
    xs = [x for polygon in segmentation for x in polygon[0::2]]
    ys = [y for polygon in segmentation for y in polygon[1::2]]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def _numbers(values: Any) -> tuple[float, ...]:
    numbers = tuple(map(float, values))
    if isinstance(values, str) or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{str(values)[:60]} is not a list of finite numbers")
    return numbers


def _describe(error: Exception) -> str:
    return f"the key {error} is missing" if isinstance(error, KeyError) else one_line(error)
