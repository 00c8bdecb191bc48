"""One command's access to an output folder: a lock, a staging area, reuse of earlier stages, and publishing.

    with Workspace(out, inputs=[model_path]) as ws:
        value = ws.cached("quantize", key, lambda: write_something(ws.path("model.int8.onnx")))
        ws.publish()

Nothing in the folder changes before `publish`.
"""

import errno
import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import hash_file
from pipeline.core.locations import full_path, is_inside, recorded_path
from pipeline.core.output_folder import ENGINES, EXPORTED, LEDGER, MANIFEST, PRIVATE, REJECTED_SUFFIX, WORK
from pipeline.core.runtime.progress import log
from pipeline.core.runtime.timing import StageTimes
from pipeline.release.acceptance import remove_stale
from pipeline.release.cache import StageCache
from pipeline.release.export_folder import load_export_record, save_export_record
from pipeline.release.measurements import MeasurementCache
from pipeline.release.privacy import PrivatePart
from pipeline.release.publishing import Publication
from pipeline.release.storage import Hasher, duplicate, empty_folder, identity

T = TypeVar("T")
PRIVATE_CACHE = f"{PRIVATE}/cache"  # CI uploads the other one
SCRATCH_FOLDERS = ("staging", "aside", "secured", "discarded")
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


class Workspace:
    """A locked output folder with a staging area.

    `inputs` are the files that the command reads (None is skipped). Those that are in `out` are never lost.
    `siblings` are other output folders, whose caches it may read.
    """

    def __init__(self, out: Path, inputs: Iterable[Path | None] = (), siblings: Sequence[Path] = ()) -> None:
        self.out, self.siblings = Path(out), siblings
        self.hash = Hasher()
        self.times = StageTimes()
        self.reused = self.times.reused_stages
        self._inputs = [Path(path) for path in inputs if path]
        self._work = self.out.absolute() / WORK
        self._staging = self._work / "staging"
        self._cache = StageCache(self._work / "cache", self.hash)
        caches = [self._work / "cache", *(folder / WORK / "cache" for folder in siblings)]
        self._private_cache = StageCache(self._work / PRIVATE_CACHE, self.hash)
        self.private = PrivatePart()
        self.memo = MeasurementCache([cache / "measurements" for cache in caches], self.times.reused_measurements)
        self._lock = FileLock(self._work / "lock")

    def __enter__(self) -> "Workspace":
        folders = (self._work.parent, *self._work.parent.parents)
        self._new_folders = [folder for folder in folders if not folder.exists()]
        if blocking := [folder for folder in folders if folder.exists() and not folder.is_dir()]:
            raise InputError(f"{blocking[0]} is a file, so {self.out} cannot be a folder. Choose another --out.")
        try:
            self._acquire()
            self._first_use = not any((self._work / name).exists() for name in ("cache", LEDGER))
            self._clear_scratch()
            empty_folder(self._staging)
            (self._work / ".gitignore").write_text("*\n")
        except OSError as error:
            self._lock.release()
            raise self._cannot_write(error) from error
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._clear_scratch()
            is_empty = not any((self._work / name).exists() for name in ("cache", LEDGER))
            if is_empty or (isinstance(error, InputError) and self._first_use):
                self._remove_work_folder()
        finally:
            self._lock.release()
        if isinstance(error, OSError) and error.errno in DISK_ERRORS:
            raise self._cannot_write(error) from error

    def path(self, name: str) -> Path:
        """Returns the staging path of a file that `publish` will put in the folder."""
        return self._staging / name

    def find(self, name: str) -> Path | None:
        """Returns the path of a file of the new release: staged, or already in the folder and staying there."""
        if self.path(name).is_file():
            return self.path(name)
        return self.out / name if (self.out / name).is_file() and name in self.contents() else None

    def recorded_path(self, path: Path) -> str:
        """Returns the name under which the release refers to a file, and keeps its full path in the private part."""
        if path == self.path(path.name):
            return path.name
        name = recorded_path(self.out, path)
        if not is_inside(name):
            self.private.files[name] = str(full_path(path))
        return name

    def add_inputs(self, *paths: Path | None) -> None:
        """Registers more files that the command reads. Staged files and None are skipped."""
        self._inputs += [path for path in paths if path and path.absolute().parent != self._staging]

    def cached(self, stage: str, key: object, produce: Callable[[], T], kind: Any = None, private: bool = False) -> T:
        """Runs `produce`, or restores its return value and staged files from an earlier run with the same `key`.

        `key` is JSON-like and must cover every input; library versions and this package's code are added to it.
        The value must be JSON, or of the dataclass or pydantic type given as `kind`. Calls may nest.
        A value that holds samples is `private`.
        """
        cache, place = (self._private_cache, PRIVATE_CACHE) if private else (self._cache, "cache")
        entry = cache.restore(stage, key, self._staging)
        for folder in self.siblings:
            sibling = StageCache(folder / WORK / place, self.hash)
            if not entry and (entry := sibling.restore(stage, key, self._staging)):
                cache.store(stage, key, {name: self.path(name) for name in entry["files"]}, entry["value"])
        if entry:
            log.info("%s: inputs unchanged, reusing the earlier result", stage)
            self.reused.append(stage)
            return _adapter(kind).validate_python(entry["value"]) if kind else entry["value"]
        before = self._staged()
        value = produce()
        written = {name: self.path(name) for name, mark in self._staged().items() if before.get(name) != mark}
        plain = _adapter(kind).dump_python(value, mode="json") if kind else value
        cache.store(stage, key, written, json.loads(json.dumps(plain)))
        return value

    def reject_engines(self) -> None:
        """Stages each engine under its `.rejected` name, whether it is new or an input in the folder."""
        for name in ENGINES:
            if self.path(name).is_file():
                self.path(name).replace(self.path(name + REJECTED_SUFFIX))
            elif existing := self.find(name):
                duplicate(existing, self.path(name + REJECTED_SUFFIX))

    def accept_engines(self) -> None:
        """Restores the name of a rejected engine that has now passed."""
        for name in ENGINES:
            if (rejected := self.find(name + REJECTED_SUFFIX)) and not self.find(name):
                duplicate(rejected, self.path(name))

    def contents(self) -> dict[str, str]:
        """Returns the hash of each file that the release will hold if it is published now."""
        return Publication(self.out, self._staging, self._inputs, self.hash).contents()

    def publish(self, passed: bool = True, exports: bool = False) -> list[Path]:
        """Replaces the folder's release with the staged files, and returns their new paths.

        With `exports` they are added to the release instead, and go when it is replaced.
        """
        try:
            if not passed:
                self.reject_engines()
            if exports:
                self._record_exports()
            publication = Publication(self.out, self._staging, self._inputs, self.hash, exports)
            publication.commit(self._cache)
            self.private.publish(self.out, MANIFEST in publication.staged)
            remove_stale(self.out)
            self._cache.prune()
            self._private_cache.prune()
            self.memo.prune()
        except OSError as error:
            raise self._cannot_write(error) from error
        self._first_use = False
        return [self.out / name for name in publication.staged]

    def _record_exports(self) -> None:
        record = load_export_record(self.out)
        record.files |= {name: hash_file(self.path(name)) for name in self._staged()}
        save_export_record(record, self.path(EXPORTED))

    def _staged(self) -> dict[str, tuple[int, ...]]:
        return {path.name: identity(path) for path in self._staging.iterdir() if path.is_file()}

    def _acquire(self) -> None:
        timeout = 0
        while True:
            try:
                self._work.mkdir(parents=True, exist_ok=True)
                self._lock.acquire(timeout=timeout)
            except Timeout:
                log.warning("Another run is using %s; waiting for it", self.out)
                timeout = -1
                continue
            except (FileNotFoundError, FileExistsError):  # the run that held the lock is removing the work folder
                self._work.mkdir(parents=True, exist_ok=True)
                continue
            if Path(self._lock.lock_file).exists():
                return
            self._lock.release()

    def _clear_scratch(self) -> None:
        for name in SCRATCH_FOLDERS:
            shutil.rmtree(self._work / name, ignore_errors=True)

    def _remove_work_folder(self) -> None:
        """Removes the cache, then the lock, then the new folders if empty: a waiting run may start at that moment."""
        for name in ("cache", PRIVATE):
            shutil.rmtree(self._work / name, ignore_errors=True)
        with suppress(OSError):
            for name in (".gitignore", "lock"):
                (self._work / name).unlink(missing_ok=True)
            for folder in (self._work, *self._new_folders):
                folder.rmdir()

    def _cannot_write(self, error: OSError) -> MachineError:
        return MachineError(f"Cannot write in {self.out}: {error.strerror}. Free some space or choose another --out.")


def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
