"""The folder of `predict --save`, in which only what `predict` itself wrote is ever replaced."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import hash_file, read_record, write_atomic

LEDGER = ".trt-pipeline-predicted.json"  # each file's name and hash


class SaveFolder:
    """A context in which files are written whole, and recorded at its end."""

    def __init__(self, path: Path) -> None:
        if blocking := [each for each in (path, *path.parents) if each.exists() and not each.is_dir()]:
            raise InputError(f"{blocking[0]} is a file, so {path} cannot be a folder. Choose another --save.")
        self.path, self._known = path, read_record(path / LEDGER)
        self._written: dict[str, str] = {}

    def __enter__(self) -> "SaveFolder":
        return self

    def __exit__(self, *_: object) -> None:
        if self._written:
            write_atomic(self.path / LEDGER, json.dumps(read_record(self.path / LEDGER) | self._written))

    def wrote(self, file: Path) -> bool:
        """Returns whether an earlier `predict` left this file as it is."""
        is_here = file.name in self._known and file.parent.resolve() == self.path.resolve()
        return is_here and file.is_file() and hash_file(file) == self._known[file.name]

    def check_free(self, names: Iterable[str]) -> None:
        """Raises InputError if one of these files is the user's."""
        for name in names:
            if os.path.lexists(self.path / name) and not self.wrote(self.path / name):
                raise InputError(
                    f"{self.path / name} exists, and is not as `predict` left it. Move it, or choose another --save."
                )

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a scratch path with the same suffix. What is written there then gets the name."""
        scratch = self.path / f".{uuid.uuid4().hex}{Path(name).suffix}"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                yield scratch
                if scratch.exists():
                    self._written[name] = hash_file(scratch)
                    scratch.replace(self.path / name)
            finally:
                scratch.unlink(missing_ok=True)
        except OSError as error:
            raise MachineError(
                f"Cannot write {self.path / name}: {error.strerror}. Free some space, or choose another --save."
            ) from error
