"""Writing to a file that the user names, without replacing one that is not ours."""

import filecmp
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.files import check_can_be_folder, hash_file, put_in_place, read_record, scratch_folder, write_atomic


class WrittenFiles:
    """A JSON file with the SHA-256 of each file that a command wrote, by which it later knows the file as its own."""

    def __init__(self, record: Path) -> None:
        self._record, self._digests = record, read_record(record)

    def holds(self, name: str, file: Path) -> bool:
        """Returns whether the file is as it was recorded under this name."""
        return name in self._digests and file.is_file() and hash_file(file) == self._digests[name]

    def add(self, digests: dict[str, str]) -> None:
        """Records more files, beside those that another run has recorded meanwhile."""
        self._digests = read_record(self._record) | digests
        write_atomic(self._record, json.dumps(self._digests))


def not_ours(path: Path, flag: str = "--out") -> InputError:
    """Returns the error for a user's file that is in the way."""
    return InputError(f"{path} exists, and is not as this command left it. Move it away, or give {flag} another name.")


@contextmanager
def replacing_only_ours(path: Path, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields a scratch path to write to. That file, and any written beside it, then go to the folder of `path`."""
    check_can_be_folder(path.parent)
    if path.exists() and not path.is_file():
        raise not_ours(path)
    with scratch_folder(path) as scratch:
        yield scratch / path.name
        moves = {}
        for new in sorted(scratch.iterdir(), reverse=True):  # a model's data file before the model
            moves[new] = path.with_name(new.name)
            check_replaceable(moves[new], new, is_ours)
        put_in_place(moves, mounted_too=True)


def check_replaceable(path: Path, new: Path, is_ours: Callable[[Path], bool]) -> None:
    """Raises InputError if putting `new` at `path` would lose something. An empty file, as of mktemp, holds nothing."""
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise not_ours(path)
    if path.stat().st_size and not filecmp.cmp(path, new, shallow=False) and not is_ours(path):
        raise not_ours(path)
