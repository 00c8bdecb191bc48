"""The one store of earlier results: stages with their files, calibration statistics, layer fits and trials.

An entry is an archive named after its kind and key, and its files are kept under their hashes. Both are checked before
each use, so one that is damaged or half written is made again.
"""

import os
import platform
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from pipeline.core.array_file import load_arrays, load_header, write_arrays
from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, hash_values
from pipeline.core.output_folder import is_plain_name
from pipeline.core.runtime.memo import CacheEntry, Memo

FORMAT, VERSION = "trt-pipeline-cache-entry", 1
PACKAGE = Path(__file__).parents[1]
# Those that can change a result.
LIBRARIES = (
    *("trt-pipeline", "numpy", "scipy", "ml-dtypes", "onnx", "onnx-graphsurgeon", "onnxruntime", "onnxruntime-gpu"),
    *("opencv-python-headless", "opencv-python", "pillow", "faster-coco-eval", "polygraphy", "pycuda"),
    *("tokenizers", "clevercsv", "soundfile", "soxr", "rapidfuzz", "jinja2"),
    *(f"{name}{cuda}" for name in ("tensorrt", "tensorrt-rtx") for cuda in ("", "-cu12", "-cu13")),
)
# Both sizes are chosen by judgement. Files from this size are hard-linked. Smaller ones are copied, so that an edit
# in place cannot change the copy in the cache or in the last good release.
LARGE_BYTES = 64 << 20
CACHED_HASH_BYTES = 1 << 20  # a smaller file can be written twice within one tick of the file system's clock


@cache
def library_versions() -> dict[str, str]:
    """Returns the versions of Python and of the installed libraries, without importing them."""
    versions = {"python": platform.python_version(), "platform": f"{platform.system()} {platform.machine()}"}
    for name in LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


@cache
def code_digest() -> str:
    """Returns a hash of this package's source files, since installs from git share a version number."""
    files = (path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".toml", ".jinja", ".css"))
    return hash_values({path.relative_to(PACKAGE).as_posix(): hash_file(path) for path in files})


class Hasher:
    """A file hasher that caches the hashes of large files for the length of one command."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def __call__(self, path: Path) -> str | None:
        """Returns the file's SHA-256, or None if there is no such file."""
        if not path.is_file():
            return None
        if path.stat().st_size < CACHED_HASH_BYTES:
            return hash_file(path)
        key = identity(path)
        if key not in self._known:
            self._known[key] = hash_file(path)
        return self._known[key]


def identity(path: Path) -> tuple[int, ...]:
    """Returns a file's device, inode, size and modification time, which change when it is rewritten."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def duplicate(source: Path, target: Path) -> None:
    """Copies a file, or hard-links a large one. `target` must be in a private folder: the write is not atomic."""
    target.unlink(missing_ok=True)
    if source.stat().st_size >= LARGE_BYTES:
        with suppress(OSError):  # not every file system has hard links
            os.link(source.resolve(), target)
            return
    shutil.copyfile(source, target)


def empty_folder(path: Path) -> Path:
    """Creates an empty folder, deleting any that is there, and returns its path."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path


class Store(Memo):
    """Results under keys. It writes to the first folder, and also reads the others.

    A key is JSON-like, and must cover all that the result depends on by content, never by path. The versions of the
    libraries and this package's code are added to it.
    """

    def __init__(self, folders: Sequence[Path], hasher: Hasher, reused: Counter[str]) -> None:
        self._folder, self._folders, self._hash, self._reused = folders[0], folders, hasher, reused
        self._used: set[str] = set()  # the names of the entries that this command has read or written

    def load(self, kind: str, key: object) -> CacheEntry | None:
        name = _entry_name(kind, key)
        is_from_earlier_run = name not in self._used
        result = self._fetch(name, None)
        if result and is_from_earlier_run:
            self._reused[kind] += 1
        return result

    def restore(self, kind: str, key: object, into: Path | None = None) -> CacheEntry | None:
        """Returns a stage's stored result, if there is one, and copies its files into a folder."""
        return self._fetch(_entry_name(kind, key), into)

    def store(self, kind: str, key: object, result: CacheEntry, files: Iterable[Path] = ()) -> None:
        self._write(_entry_name(kind, key), result, {path.name: path for path in files})

    def find(self, digest: str) -> Path | None:
        """Returns the stored file with this hash, if it is intact."""
        return self._intact(self._folder, digest)

    def prune(self) -> None:
        """Keeps what this command used, and as many of the latest others of each kind, so that going back is quick."""
        used = Counter(map(_kind_of, self._used))
        room, kept = used.copy(), set()
        for path in sorted(self._folder.glob("entries/*"), key=lambda path: -path.lstat().st_mtime_ns):
            kind = _kind_of(path.name)
            if kind in used and path.name not in self._used:
                room[kind] -= 1
                if room[kind] < 0:
                    continue
            with suppress(InputError):
                for digest in load_header(path, FORMAT, VERSION)["files"].values():
                    kept.add(self._folder / "files" / digest)
                kept.add(path)
        for path in list(self._folder.glob("*/*")):
            if path not in kept and not path.is_dir():
                path.unlink()

    def _fetch(self, name: str, into: Path | None) -> CacheEntry | None:
        for folder in self._folders:
            path = folder / "entries" / name
            try:
                header, arrays = load_arrays(path, FORMAT, VERSION)
            except InputError:
                continue
            files = self._files_of(header, folder)
            if header["name"] != name or files is None:
                continue
            result = CacheEntry(header["value"], arrays)
            if folder == self._folder:
                self._used.add(name)
                os.utime(path)
            else:
                self._write(name, result, files)
            if into:
                for file_name, file in files.items():
                    duplicate(file, into / file_name)
            return result
        return None

    def _files_of(self, header: dict[str, Any], folder: Path) -> dict[str, Path] | None:
        """Returns where each of an entry's files is kept, or None unless all are intact."""
        files = {}
        for name, digest in header["files"].items():
            file = self._intact(folder, digest)
            if file is None or not is_plain_name(name):
                return None
            files[name] = file
        return files

    def _intact(self, folder: Path, digest: str) -> Path | None:
        path = folder / "files" / digest
        if digest.isalnum() and self._hash(path) == digest:
            return path
        return None

    def _write(self, name: str, result: CacheEntry, files: Mapping[str, Path]) -> None:
        for part in ("entries", "files"):
            (self._folder / part).mkdir(parents=True, exist_ok=True)
        digests = {}
        for file_name, file in files.items():
            digest = digests[file_name] = str(self._hash(file))
            if not self.find(digest):
                duplicate(file, self._folder / "files" / digest)
        path = self._folder / "entries" / name
        path.unlink(missing_ok=True)
        with path.open("xb") as stream:
            header = {"name": name, "value": result.value, "files": digests}
            write_arrays(stream, FORMAT, VERSION, header, result.arrays)
        self._used.add(name)


def _entry_name(kind: str, key: object) -> str:
    return f"{kind}-{hash_values(key, library_versions(), code_digest())}"


def _kind_of(entry_name: str) -> str:
    return entry_name.rpartition("-")[0]
