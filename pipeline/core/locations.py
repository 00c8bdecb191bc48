"""How a release refers to files without an absolute path, which would show the folders of the machine that made it.

The full paths stay in the folder's private part, so that later commands on this machine still find the files.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pipeline.core.files import hash_file
from pipeline.core.output_folder import LAST_GOOD, PRIVATE, WORK, is_plain_name

ELSEWHERE = "..."  # stands for the folders that are left out
PATHS = "paths.json"  # in PRIVATE: {"files": {recorded path: full path}, "options": {a file's SHA-256: its options}}


def recorded_path(folder: Path, path: Path) -> str:
    """Returns a file's path from the folder, or only its name if that path would show folders that were not typed."""
    place = full_path(path)
    if place.anchor == folder.resolve().anchor:
        relative = Path(os.path.relpath(place, folder.resolve()))
        shown = set(relative.parent.parts) - {".."}
        typed = set() if path.is_absolute() else set(path.parts)
        if place.is_relative_to(folder.resolve()) or shown <= typed:
            return relative.as_posix()
    return f"{ELSEWHERE}/{hash_file(path)[:8]}/{path.name}"  # the hash keeps namesakes apart


def full_path(path: Path) -> Path:
    """Returns the absolute path. A link counts where it is, as it may be pointed elsewhere."""
    return path.parent.resolve() / path.name


def is_inside(name: str) -> bool:
    """Whether a recorded path leads into the folder, so that the file must travel with the release."""
    is_absolute = PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()
    return not is_absolute and not name.startswith(f"{ELSEWHERE}/") and all(map(is_plain_name, name.split("/")))


def located(folder: Path, name: str) -> Path:
    """Returns the file that a recorded path stands for. It need not exist."""
    if is_inside(name):
        return folder / name
    home = folder.resolve().parent if folder.resolve().name == LAST_GOOD else folder
    known = private_paths(home)["files"].get(name)
    if isinstance(known, str) and not (home / name).exists():
        return Path(known)
    return home / name


def private_options(record: Path) -> dict[str, str]:
    """Returns the full paths of the options that a file of the release records, if this machine wrote that file."""
    if not record.is_file():
        return {}
    found = private_paths(record.parent)["options"].get(hash_file(record))
    return found if isinstance(found, dict) else {}


def private_paths(folder: Path) -> dict[str, dict[str, Any]]:
    """Reads the folder's PATHS. It is empty in a copy of the release, and after damage."""
    try:
        stored = json.loads((folder / WORK / PRIVATE / PATHS).read_bytes())
        return {"files": dict(stored["files"]), "options": dict(stored["options"])}
    except (OSError, ValueError, TypeError, KeyError):
        return {"files": {}, "options": {}}


def path_remover(paths: Iterable[Path]) -> Callable[[str], str]:
    """Returns a function that shortens these paths in a text to `.../name`, and any path beside or below them.

    It goes by known paths, because exporters give nodes names that look like paths too.
    """
    given: set[Path] = set()
    for path in paths:
        given.update((path.absolute(), full_path(path), path.resolve()))
    folders = {Path.cwd(), Path(os.path.expanduser("~")), Path(tempfile.gettempdir()), Path(sys.prefix)}  # noqa: PTH111
    shorter = dict.fromkeys(folders | {path.parent for path in given}, ELSEWHERE)
    for path in given - folders:
        shorter[path] = f"{ELSEWHERE}/{path.name}"
    spellings, patterns = {}, []
    for path in sorted(shorter, key=lambda path: -len(str(path))):
        if not path.name:
            continue
        # A folder at the top, such as /model, is also how a node's name starts.
        ending = "" if len(path.parts) > 2 else r"(?![\w./\\-])"
        for spelling in {str(path), path.as_posix()}:
            spellings[spelling] = shorter[path]
            patterns.append(re.escape(spelling) + ending)
    pattern = re.compile(rf"(?<![\w.])(?:{'|'.join(patterns)})")
    return lambda text: pattern.sub(lambda found: spellings[found[0]], text)


def in_every_string(change: Callable[[str], str], values: Any) -> Any:
    """Returns JSON values with `change` applied to each string among them."""
    if isinstance(values, dict):
        return {key: in_every_string(change, value) for key, value in values.items()}
    if isinstance(values, list):
        return [in_every_string(change, value) for value in values]
    return change(values) if isinstance(values, str) else values
