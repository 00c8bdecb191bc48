"""Labels from a folder per class."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.runtime.progress import log
from pipeline.data.labels.files import FileSet, SampleFile, unlabelled
from pipeline.data.listing import first_existing, normalized
from pipeline.data.model.classes import CLASS_LIST, Classes, comparable, model_classes

LEVELS_ABOVE = 2  # parent folders searched for CLASS_LIST: enough to reach the root from root/images/val
REMEDY = (
    "Pass --classes with the folder names of all classes in the model's order. "
    "If the folders are not classes, put the images in one folder or pass --task."
)


def files_by_class(root: Path, paths: Sequence[Path], model: Model, options: DataOptions, required: bool) -> FileSet:
    """Returns the files labelled by their top-level folder.

    Folders that do not match the model's classes are an error if `required`; otherwise the files are unlabelled.
    """
    plain = unlabelled(root, paths)
    folders = sorted(set(map(_folder_of, plain.entries)) - {""})
    if not folders:
        return plain
    try:
        places = [root, *normalized(root).parents[:LEVELS_ABOVE]]
        classes = model_classes(model, options, listed=first_existing(place / CLASS_LIST for place in places))
        index = _indices(folders, classes, root)
    except InputError:
        if required and (len(folders) > 1 or options.classes):
            raise
        return plain
    entries = []
    for entry in plain.entries:
        if not _folder_of(entry):
            if required:
                raise InputError(f"{entry.path} is outside the class folders, so it has no class. Move it into one.")
            return plain
        entries.append(SampleFile(entry.path, entry.name, index[_folder_of(entry)]))
    if classes.names is None and len(folders) == classes.count:
        return FileSet(entries, tuple(sorted(folders, key=index.__getitem__)))
    return FileSet(entries, classes.names)


def _folder_of(file: SampleFile) -> str:
    """Returns the top-level folder that holds the file, or "" if none does."""
    folder, separator, _ = file.name.partition("/")
    return folder if separator else ""


def _indices(folders: list[str], classes: Classes, root: Path) -> dict[str, int]:
    named = _by_name(folders, classes)
    if len(named) == len(folders):
        return named
    if named:
        unknown = next(folder for folder in folders if folder not in named)
        raise InputError(f"The folder {root / unknown} is not a class of {classes.origin}. Rename or remove it.")
    numbered = _by_number(folders, classes)
    if numbered:
        if len(folders) == classes.count and list(numbered.values()) != sorted(numbered.values()):
            raise InputError(f"The folders of {root} could count 1, 2, 10 or, sorted as text, 1, 10, 2. {REMEDY}")
        return numbered
    if len(folders) != classes.count:
        raise InputError(
            f"{root} has {len(folders)} folders, but {classes.origin} has {classes.count} classes. {REMEDY}"
        )
    log.info("The class folders of %s are numbered in sorted order; --classes sets another.", root)
    classes.warn_of_other_names(folders, root)
    return {folder: index for index, folder in enumerate(folders)}


def _by_name(folders: list[str], classes: Classes) -> dict[str, int]:
    """Matches folders to class names. `n01440764 tench` matches the folder `n01440764`, if no other line does."""
    whole: dict[str, list[int]] = {}
    first_word: dict[str, list[int]] = {}
    for index, name in enumerate(classes.names or ()):
        whole.setdefault(comparable(name), []).append(index)
        first_word.setdefault(comparable(name).partition(" ")[0].rstrip(",:"), []).append(index)
    found = {}
    for folder in folders:
        indices = whole.get(comparable(folder)) or first_word.get(comparable(folder), [])
        if len(indices) == 1:
            found[folder] = indices[0]
    return found


def _by_number(folders: list[str], classes: Classes) -> dict[str, int]:
    numbers = {}
    for folder in folders:
        if not (folder.isascii() and folder.isdigit()) or (classes.count is not None and int(folder) >= classes.count):
            return {}
        numbers[folder] = int(folder)
    return numbers
