"""The measurements of the quantization passes, kept in the output folder's cache with a file for each."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.core.array_file import load_arrays, write_arrays
from pipeline.core.errors import InputError
from pipeline.core.files import hash_values
from pipeline.core.runtime.memo import Measurement, Memo
from pipeline.release.versions import code_digest, library_versions

FORMAT, VERSION = "trt-pipeline-measurement", 1


class MeasurementCache(Memo):
    """A Memo on disk. A file that is damaged or half written fails its checksum, and is measured again."""

    def __init__(self, folders: Sequence[Path], reused: Counter[str]) -> None:
        """It writes to the first folder, and reads from all."""
        self._folder, self._folders, self._reused = folders[0], folders, reused
        self._used: set[Path] = set()

    def load(self, kind: str, key: object) -> Measurement | None:
        own = self._path(kind, key)
        for path in (folder / own.name for folder in self._folders):
            with suppress(InputError):
                header, arrays = load_arrays(path, FORMAT, VERSION)
                if header.get("name") != path.name:
                    continue
                if own not in self._used:
                    self._reused[kind] += 1
                result = Measurement(header["value"], arrays)
                if path == own:
                    self._used.add(path)
                    os.utime(path)
                else:
                    self.store(kind, key, result)
                return result
        return None

    def store(self, kind: str, key: object, result: Measurement) -> None:
        path = self._path(kind, key)
        self._folder.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with path.open("xb") as stream:
            write_arrays(stream, FORMAT, VERSION, {"name": path.name, "value": result.value}, result.arrays)
        self._used.add(path)

    def prune(self) -> None:
        """Keeps what this run used, and as many of the latest others, so that going back is quick too."""
        if self._used:
            others = sorted(set(self._folder.iterdir()) - self._used, key=lambda path: -path.lstat().st_mtime_ns)
            for path in others[len(self._used) :]:
                path.unlink()

    def _path(self, kind: str, key: object) -> Path:
        return self._folder / hash_values(kind, key, library_versions(), code_digest())
