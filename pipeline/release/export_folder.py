"""A folder that `export` writes for a server.

It holds a record of its own files. So a later export knows them from any release, any working folder and any machine.
"""

import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal

from pydantic import Field

from pipeline.core.destination import check_replaceable
from pipeline.core.files import check_can_be_folder, hash_file, put_in_place, write_atomic
from pipeline.core.formats import Record, load_record
from pipeline.core.output_folder import EXPORTED, is_plain_name
from pipeline.core.runtime.progress import log
from pipeline.release.acceptance import remove_stale

WAITING_SUFFIX = ".next"  # of a file that takes effect once the engine is accepted


class ExportRecord(Record):
    """The content of exported.json."""

    format: Literal["trt-pipeline-exported"] = "trt-pipeline-exported"
    version: Literal[1] = 1
    files: dict[str, str] = Field(default_factory=dict)  # name in the folder: SHA-256 as it was written
    source: str = ""  # a digest of the release and the options that were exported last
    model_version: int | None = None  # the version that it has in Triton


def load_export_record(folder: Path) -> ExportRecord:
    """Reads the folder's record, which is empty where there is none."""
    if not (folder / EXPORTED).is_file():
        return ExportRecord()
    record = load_record(folder / EXPORTED, ExportRecord, "Move it away, with the files that were exported there.")
    record.files = {name: digest for name, digest in record.files.items() if is_plain_name(name)}
    return record


def save_export_record(record: ExportRecord, path: Path) -> None:
    """Writes exported.json."""
    write_atomic(path, record.model_dump_json(indent=1) + "\n")


class ExportFolder:
    """One update of a server's folder. `was_exported` knows the files of a folder that has no record."""

    def __init__(self, path: Path, was_exported: Callable[[Path], bool]) -> None:
        check_can_be_folder(path)
        self.path, self.record = path, load_export_record(path)
        if path.is_dir() and not (path / EXPORTED).exists():
            ours = [file for file in path.iterdir() if file.is_file() and was_exported(file)]
            self.record.files = {file.name: hash_file(file) for file in ours}

    def is_ours(self, path: Path) -> bool:
        """Whether an export left the file as it is."""
        return path.is_file() and self.record.files.get(path.name) == hash_file(path)

    def publish(
        self, staged: Path, settings: Collection[str], wait: bool = False, stale: Collection[Path] = ()
    ) -> None:
        """Replaces the earlier export, and the `stale` files that were made from it, with what is staged.

        `settings` name the files that the server reads. The user's edit of one stays for as long as the export has
        nothing new to say in it. With `wait`, a changed one does not take effect until `activate_waiting`.
        A staged folder must be new, and is never removed again.
        """
        digests = {file.name: hash_file(file) for file in sorted(staged.iterdir()) if file.is_file()}
        moves, recorded = {}, {}
        for name, digest in digests.items():
            path = self.path / name
            is_in_use = name in settings and path.is_file()
            if is_in_use and self.record.files.get(name) == digest:
                recorded[name] = digest
                continue
            check_replaceable(path, staged / name, self.is_ours)
            if is_in_use and wait and hash_file(path) != digest:
                path = path.with_name(name + WAITING_SUFFIX)
                check_replaceable(path, staged / name, self.is_ours)
            moves[name], recorded[path.name] = path, digest
        if wait:  # the version that is being served still needs its own
            recorded = {name: self.record.files[name] for name in settings if name in self.record.files} | recorded
        earlier = [self.path / name for name in self.record.files if name not in recorded]
        replaced = [path for name, path in moves.items() if name not in settings and self._differs(path, digests[name])]

        in_order = {}
        for folder in filter(Path.is_dir, sorted(staged.iterdir())):
            in_order[folder] = self._vacated(folder.name)
        for name in sorted(moves, key=lambda name: name in settings):
            in_order[staged / name] = moves[name]
        outgoing = [*stale, *filter(self.is_ours, earlier), *replaced]  # so that a kill leaves no mix of two models
        put_in_place(in_order, outgoing, mounted_too=True)
        self.record.files = recorded
        save_export_record(self.record, self.path / EXPORTED)
        remove_stale(self.path)

    def _differs(self, path: Path, digest: str) -> bool:
        return path.is_file() and hash_file(path) != digest

    def _vacated(self, name: str) -> Path:
        if (self.path / name).is_dir():
            (self.path / name).rmdir()
        return self.path / name


def activate_waiting(folder: Path) -> None:
    """Puts the settings that waited for the export's engine in place of those of the version before."""
    record = load_export_record(folder)
    for waiting in [name for name in record.files if name.endswith(WAITING_SUFFIX) and (folder / name).is_file()]:
        path = folder / waiting.removesuffix(WAITING_SUFFIX)
        if path.is_file() and hash_file(path) != record.files.get(path.name):
            kept = path.with_name(f"{path.name}.{hash_file(path)[:8]}.replaced")
            shutil.copyfile(path, kept)
            log.warning("%s was edited after the export, and is kept as %s", path, kept.name)
        put_in_place({folder / waiting: path}, mounted_too=True)
        record.files[path.name] = record.files.pop(waiting)
        save_export_record(record, folder / EXPORTED)
