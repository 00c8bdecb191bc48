"""Results of earlier stages. Files are stored under their hash, and hashed again before each use."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.core.files import hash_values, read_record, write_atomic
from pipeline.release.storage import Hasher, duplicate
from pipeline.release.versions import code_digest, library_versions

ENTRIES_PER_STAGE = 2  # chosen so that going back to the previous options is a cache hit


class StageCache:
    """A content-addressed cache of each stage's files and return value."""

    def __init__(self, folder: Path, hasher: Hasher) -> None:
        self._entries, self._files, self._hash = folder / "entries", folder / "files", hasher

    def restore(self, stage: str, key: object, into: Path) -> dict[str, Any] | None:
        """Copies an entry's files into a folder and returns the entry, or None if it is absent or damaged."""
        path = self._entry(stage, key)
        entry = read_record(path)
        if entry.get("seal") != _seal(path, entry.get("files"), entry.get("value")):
            return None
        if not all(map(self.find, entry["files"].values())):
            return None
        for name, digest in entry["files"].items():
            duplicate(self._files / digest, into / name)
        os.utime(path)
        return entry

    def store(self, stage: str, key: object, files: Mapping[str, Path], value: Any) -> None:
        """Stores a stage's files and JSON value under `key`."""
        self._files.mkdir(parents=True, exist_ok=True)
        digests = {name: str(self._hash(path)) for name, path in files.items()}
        for name, digest in digests.items():
            if not self.find(digest):
                duplicate(files[name], self._files / "incoming")
                (self._files / "incoming").replace(self._files / digest)
        path = self._entry(stage, key)
        write_atomic(path, json.dumps({"files": digests, "value": value, "seal": _seal(path, digests, value)}))

    def find(self, digest: str) -> Path | None:
        """Returns the cached file with this hash, if it is intact."""
        path = self._files / digest
        return path if digest.isalnum() and self._hash(path) == digest else None

    def prune(self) -> None:
        """Keeps each stage's most recently used entries and their files, and deletes the rest."""
        by_stage = defaultdict(list)
        for path in sorted(self._entries.glob("*"), key=lambda path: -path.stat().st_mtime_ns):
            by_stage[path.name.rpartition("-")[0]].append(path)
        used: set[str] = set()
        for stage, paths in by_stage.items():
            for age, path in enumerate(paths):
                files = read_record(path).get("files")
                if stage and age < ENTRIES_PER_STAGE and isinstance(files, dict):
                    used.update(map(str, files.values()))
                else:
                    path.unlink()
        for path in self._files.glob("*"):
            if path.name not in used:
                path.unlink()

    def _entry(self, stage: str, key: object) -> Path:
        return self._entries / f"{stage}-{hash_values(key, library_versions(), code_digest())}.json"


def _seal(path: Path, files: object, value: object) -> str:
    return hash_values(path.name, files, value)
