"""One command's access to an output folder: a lock, a staging area, reuse of earlier stages, and publishing.

    with Workspace(out, inputs=[model_path]) as ws:
        value = ws.cached("quantize", key, lambda: write_something(ws.path("model.int8.onnx")))
        ws.publish()

Nothing in the folder changes before `publish`.
"""

import errno
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from pipeline.core.errors import InputError
from pipeline.core.files import cannot_write, check_can_be_folder, hash_file
from pipeline.core.locations import full_path, is_inside, path_remover, recorded_path
from pipeline.core.output_folder import ENGINES, EXPORTED, LEDGER, MANIFEST, PRIVATE, REJECTED_SUFFIX, WORK
from pipeline.core.runtime.memo import CacheEntry
from pipeline.core.runtime.progress import StageTimes, log, recorded_warnings, warn_unless_reported
from pipeline.release.acceptance import remove_stale
from pipeline.release.cache import Hasher, Store, duplicate, empty_folder, identity
from pipeline.release.export_folder import load_export_record, save_export_record
from pipeline.release.privacy import PrivatePart
from pipeline.release.publishing import Publication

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
        self.out = Path(out)
        self.hash = Hasher()
        self.times = StageTimes()
        self.reused = self.times.reused_stages
        self._inputs = [Path(path) for path in inputs if path]
        self._work = self.out.absolute() / WORK
        self._staging = self._work / "staging"
        self.memo = self._store("cache", siblings)
        self._private_store = self._store(PRIVATE_CACHE, siblings)
        self.private = PrivatePart()
        self._lock = FileLock(self._work / "lock")

    def __enter__(self) -> "Workspace":
        folders = (self._work.parent, *self._work.parent.parents)
        self._new_folders = [folder for folder in folders if not folder.exists()]
        check_can_be_folder(self.out)
        try:
            self._acquire()
            self._first_use = self._is_empty()
            self._clear_scratch()
            empty_folder(self._staging)
            (self._work / ".gitignore").write_text("*\n")
        except OSError as error:
            self._lock.release()
            raise cannot_write(self.out, error) from error
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._clear_scratch()
            if self._is_empty() or (isinstance(error, InputError) and self._first_use):
                self._remove_work_folder()
        finally:
            self._lock.release()
        if isinstance(error, OSError) and error.errno in DISK_ERRORS:
            raise cannot_write(self.out, error) from error

    def path(self, name: str) -> Path:
        """Returns the staging path of a file that `publish` will put in the folder."""
        return self._staging / name

    def find(self, name: str) -> Path | None:
        """Returns the path of a file of the new release: staged, or already in the folder and staying there."""
        if self.path(name).is_file():
            return self.path(name)
        if (self.out / name).is_file() and name in self.contents():
            return self.out / name
        return None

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

    def cached(self, stage: str, key: object, produce: Callable[[], T], kind: Any = Any, private: bool = False) -> T:
        """Runs `produce`, or restores its return value, warnings and staged files from a run with the same `key`.

        The value must be JSON, or of the dataclass or pydantic type given as `kind`. Calls may nest.
        A value that holds samples is `private`.
        """
        store = self._private_store if private else self.memo
        earlier = store.restore(stage, key, self._staging)
        if earlier:
            log.info("%s: inputs unchanged, reusing the earlier result", stage)
            self.reused.append(stage)
            for message in earlier.value["warnings"]:
                warn_unless_reported(message)
            return TypeAdapter(kind).validate_python(earlier.value["result"])
        before = self._staged()
        with recorded_warnings() as warnings:
            value = produce()
        written = [self.path(name) for name, mark in self._staged().items() if before.get(name) != mark]
        if warnings:  # CI uploads the cache, and the files may have moved when it is read
            warnings = list(map(path_remover([self.out, *self._inputs]), warnings))
        stored = {"result": TypeAdapter(kind).dump_python(value, mode="json"), "warnings": warnings}
        store.store(stage, key, CacheEntry(stored, {}), written)
        return value

    def reject_engines(self) -> None:
        """Stages each engine under its `.rejected` name, whether it is new or an input in the folder."""
        for name in ENGINES:
            if self.path(name).is_file():
                self.path(name).replace(self.path(name + REJECTED_SUFFIX))
                continue
            existing = self.find(name)
            if existing:
                duplicate(existing, self.path(name + REJECTED_SUFFIX))

    def accept_engines(self) -> None:
        """Restores the name of a rejected engine that has now passed."""
        for name in ENGINES:
            rejected = self.find(name + REJECTED_SUFFIX)
            if rejected and not self.find(name):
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
            publication.commit(self.memo)
            self.private.publish(self.out, MANIFEST in publication.staged)
            remove_stale(self.out)
            self._private_store.prune()
            self.memo.prune()
        except OSError as error:
            raise cannot_write(self.out, error) from error
        self._first_use = False
        return [self.out / name for name in publication.staged]

    def _store(self, place: str, siblings: Sequence[Path]) -> Store:
        folders = [folder.absolute() / WORK / place for folder in (self.out, *siblings)]
        return Store(folders, self.hash, self.times.reused_measurements)

    def _is_empty(self) -> bool:
        return not (self._work / "cache").exists() and not (self._work / LEDGER).exists()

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
