"""The folder of `predict --save`, in which only what `predict` itself wrote is ever replaced."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.core.destination import WrittenFiles, not_ours
from pipeline.core.files import check_can_be_folder, hash_file, put_in_place, scratch_folder

LEDGER = ".trt-pipeline-predicted.json"  # each file's name and hash
FLAG = "--save"


class SaveFolder:
    """A context in which files are written whole, and recorded at its end."""

    def __init__(self, path: Path) -> None:
        check_can_be_folder(path, FLAG)
        self.path, self._earlier = path, WrittenFiles(path / LEDGER)
        self._written: dict[str, str] = {}

    def __enter__(self) -> "SaveFolder":
        return self

    def __exit__(self, *_: object) -> None:
        if self._written:
            self._earlier.add(self._written)

    def wrote(self, file: Path) -> bool:
        """Returns whether an earlier `predict` left this file as it is."""
        return self._earlier.holds(file.name, file) and file.parent.resolve() == self.path.resolve()

    def check_free(self, names: Iterable[str]) -> None:
        """Raises InputError if one of these files is the user's."""
        for name in names:
            if os.path.lexists(self.path / name) and not self.wrote(self.path / name):
                raise not_ours(self.path / name, FLAG)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a scratch path. What is written there then goes into the folder."""
        with scratch_folder(self.path / name, FLAG) as scratch:
            yield scratch / name
            if (scratch / name).exists():
                self._written[name] = hash_file(scratch / name)
                put_in_place({scratch / name: self.path / name}, durable=False)
