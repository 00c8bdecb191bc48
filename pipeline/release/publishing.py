"""Moving staged files into the output folder.

Plain files cannot be swapped as a set. So everything that needs disk space comes first, a passing release is
backed up in last-good/, and only then are files renamed: verdicts are removed first and written last.
"""

import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.files import flush, hash_file, put_in_place, read_record, write_atomic
from pipeline.core.locations import is_inside
from pipeline.core.output_folder import (
    ENGINES,
    EXPORTED,
    LAST_GOOD,
    LEDGER,
    MANIFEST,
    MODEL,
    REJECTED_SUFFIX,
    REPLACED,
    STEPS,
    WORK,
    ReleaseStep,
    is_plain_name,
    with_data_files,
)
from pipeline.core.runtime.progress import log
from pipeline.release.cache import Hasher, Store, duplicate, empty_folder
from pipeline.release.export_folder import load_export_record


class Publication:
    """One update of an output folder.

    The folder holds one release: older files stay only if the new ones were derived from them.
    """

    def __init__(self, out: Path, staging: Path, inputs: Sequence[Path], hasher: Hasher, exports: bool = False) -> None:
        self.out, self.staging, self._hash, self._exports = out, staging, hasher, exports
        self._inputs = [path.resolve() for path in inputs]
        self._ledger_path = out / WORK / LEDGER
        self._ledger = _entries(read_record(self._ledger_path)) | _exported(out)
        self._listed = _listed(out)
        self.staged = self._digests(staging, (path.name for path in staging.iterdir() if path.name[0] != "."))
        self.existing = self._digests(out, {*STEPS, *self._ledger, *self.staged})
        self.changed = [name for name, digest in self.staged.items() if self.existing.get(name) != digest]
        self.sources = self._find_sources()

    def contents(self) -> dict[str, str]:
        """Returns the hash of every file of the new release."""
        start = max(map(self._step, self.sources), default=-1)
        renamed = {name for name, digest in self.existing.items() if self.staged.get(_other_name(name)) == digest}
        new = [name for name in self.changed if _other_name(name) not in renamed]
        first_change = min(map(self._step, new), default=ReleaseStep.EXPORT)
        first_stale = min(start + 1, first_change)
        kept = {}
        for name, digest in self.existing.items():
            if name not in renamed and (name in self.sources or self._step(name) < first_stale):
                kept[name] = digest
        return kept | self.staged

    def commit(self, cache: Store) -> None:
        """Moves the staged files into the folder, after backing up what they replace."""
        for name in self.staged:
            if (self.out / name).is_dir():
                raise InputError(f"{self.out / name} is a folder, where a file must go. Move it, or change --out.")
        # Identical files leave the folder as it is, unless they include a verdict, which covers the whole folder.
        replaces = MANIFEST in self.staged or (self.changed and not self._exports)
        if replaces:
            after = self._with_exports(self.contents())
        else:
            after = self.existing | self.staged
        outgoing = [name for name in self.existing if name not in after or name in self.changed]
        self._set_aside(outgoing, after)
        if replaces and (outgoing or self.changed):
            self._back_up_release(cache)
        published = {name: digest for name, digest in self.existing.items() if self._is_unmodified(name)}
        self._write_ledger(published, self.staged)
        moves = {self.staging / name: self.out / name for name in self._in_order(self.changed)}
        put_in_place(moves, remove=[self.out / name for name in reversed(self._in_order(outgoing))])
        flush(self.out)
        removed = [name for name in outgoing if name not in after and _other_name(name) not in after]
        if removed:
            log.info("Removed from %s, as they belong to an earlier result: %s", self.out, ", ".join(removed))
        self._write_ledger({name: published[name] for name in published if name not in outgoing}, self.staged)
        if MANIFEST in self.staged and _passed(self.out) and self._can_discard_last_good():
            self._discard_last_good()

    def _with_exports(self, release: dict[str, str]) -> dict[str, str]:
        """Adds the existing exports to a release whose new verdict passes the same model and engine."""
        made = [name for name in (*self.existing, *release) if self._step(name) < ReleaseStep.VERDICT]
        passed = read_record(self.staging / MANIFEST).get("verdict") == "pass"
        if not passed or any(self.existing.get(name) != release.get(name) for name in made):
            return release
        exports = {name: digest for name, digest in self.existing.items() if self._step(name) == ReleaseStep.EXPORT}
        return {**exports, **release}

    def _digests(self, folder: Path, names: Iterable[str]) -> dict[str, str]:
        digests = {}
        for name in sorted(names):
            digest = self._hash(folder / name)
            if digest:
                digests[name] = digest
        return digests

    def _step(self, name: str) -> int:
        if name in STEPS:
            return STEPS[name]
        if name not in self.staged and name in self._ledger:
            return int(self._ledger[name]["step"])
        if self._exports:
            return ReleaseStep.EXPORT
        # Any other file belongs to the earliest step that this command ran.
        return ReleaseStep.MODEL if MODEL in self.staged else ReleaseStep.ENGINE

    def _in_order(self, names: Iterable[str]) -> list[str]:
        order = list(STEPS)
        return sorted(names, key=lambda name: (self._step(name), order.index(name) if name in order else -1))

    def _find_sources(self) -> set[str]:
        """Returns the existing files that this command read, here or as a copy elsewhere."""
        sizes = {(self.out / name).stat().st_size for name in self.existing}
        read = {self._hash(path) for path in self._inputs if path.is_file() and path.stat().st_size in sizes}
        found = [name for name, digest in self.existing.items() if digest in read]
        return self._with_companions(found)

    def _with_companions(self, names: Iterable[str]) -> set[str]:
        files = set()
        for name in names:
            files.update(with_data_files(name))
        return files.intersection(self.existing)

    def _is_unmodified(self, name: str) -> bool:
        """Returns whether a file is unchanged since it was published.

        A copied folder has no ledger, so its manifest counts too.
        """
        if name == MANIFEST and self._listed:
            return True
        known = [*self._ledger.get(name, {}).get("sha256", ()), self._listed.get(name)]
        return self.existing[name] in known

    def _set_aside(self, outgoing: Sequence[str], after: dict[str, str]) -> None:
        """Copies to replaced/ the inputs and the user's own or edited files whose content would be lost."""
        lost = []
        for name in outgoing:
            is_protected = (self.out / name).resolve() in self._inputs or not self._is_unmodified(name)
            if is_protected and self.existing[name] not in after.values():
                lost.append(name)
        if not lost:
            return
        aside = empty_folder(self.out / WORK / "aside")
        for name in self._with_companions(lost):
            duplicate(self.out / name, aside / (f"{name}.replaced" if name in ENGINES else name))
        log.warning("Kept the earlier %s in %s", ", ".join(lost), self._move_to_replaced(aside))

    def _move_to_replaced(self, folder: Path) -> Path:
        serial = 1
        while (self.out / REPLACED / str(serial)).exists():
            serial += 1
        target = self.out / REPLACED / str(serial)
        put_in_place({folder: target})
        return target

    def _back_up_release(self, cache: Store) -> None:
        """Copies a passing release to last-good/. Files edited or deleted since are restored from the cache."""
        if not _passed(self.out):
            return
        found: dict[str, Path | None] = {}
        for name, digest in (self._listed | _dependencies(self.out)).items():
            is_intact = self._hash(self.out / name) == digest
            found[name] = self.out / name if is_intact else cache.find(digest)
        if not all(found.values()) and _passed(self.out / LAST_GOOD):
            return
        secured = empty_folder(self.out / WORK / "secured")
        for name, path in {**found, MANIFEST: self.out / MANIFEST}.items():
            if path:
                (secured / name).parent.mkdir(parents=True, exist_ok=True)
                duplicate(path, secured / name)
                flush(secured / name)  # before the earlier backup goes
        if self._can_discard_last_good():
            self._discard_last_good()
        elif (self.out / LAST_GOOD).exists():
            log.warning("Moved %s to %s", self.out / LAST_GOOD, self._move_to_replaced(self.out / LAST_GOOD))
        put_in_place({secured: self.out / LAST_GOOD})
        flush(self.out)

    def _can_discard_last_good(self) -> bool:
        """Returns whether last-good/ is a passing release with no other files and no input of this command."""
        folder = self.out / LAST_GOOD
        if not _passed(folder) or any(path.is_relative_to(folder.resolve()) for path in self._inputs):
            return False
        present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
        return present <= {MANIFEST, *_listed(folder), *_dependencies(folder)}

    def _discard_last_good(self) -> None:
        """Removes last-good/ by a rename, so that a partial release is never left under that name."""
        discarded = self.out / WORK / "discarded"
        shutil.rmtree(discarded, ignore_errors=True)
        (self.out / LAST_GOOD).replace(discarded)
        shutil.rmtree(discarded, ignore_errors=True)

    def _write_ledger(self, *sets: dict[str, str]) -> None:
        """Records the published files' hashes.

        It is also written before the change, so that the run after a kill knows both the old files and the new.
        """
        entries = {}
        for name in sorted(set().union(*sets)):
            digests = [files[name] for files in sets if name in files]
            entries[name] = {"step": int(self._step(name)), "sha256": digests}
        write_atomic(self._ledger_path, json.dumps(entries))


def _other_name(name: str) -> str:
    """Returns an engine's name after rejection, and the reverse."""
    return name.removesuffix(REJECTED_SUFFIX) if name.endswith(REJECTED_SUFFIX) else name + REJECTED_SUFFIX


def _entries(record: dict) -> dict[str, dict]:
    """Returns the entries of a ledger that have the right form."""
    entries = {}
    for name, entry in record.items():
        if not (is_plain_name(name) and isinstance(entry, dict)):
            continue
        if isinstance(entry.get("step"), int) and isinstance(entry.get("sha256"), list):
            entries[name] = entry
    return entries


def _exported(folder: Path) -> dict[str, dict]:
    """Returns the ledger's entries for the exports. Their own record outlives the hidden folder and its ledger."""
    try:
        files = load_export_record(folder).files
    except InputError:  # it is another tool's file
        return {}
    if files:
        files[EXPORTED] = hash_file(folder / EXPORTED)
    return {name: {"step": ReleaseStep.EXPORT, "sha256": [digest]} for name, digest in files.items()}


def _listed(folder: Path) -> dict[str, str]:
    """Returns a manifest's files. It is not validated, so that a release of any version is backed up."""
    manifest = read_record(folder / MANIFEST)
    files = manifest.get("files") if manifest.get("format") == "trt-pipeline-manifest" else None
    if not isinstance(files, dict):
        return {}
    return {name: str(files[name]) for name in files if is_plain_name(name)}


def _dependencies(folder: Path) -> dict[str, str]:
    """Returns the other files in the folder that its release needs, such as external weights."""
    found = read_record(folder / MANIFEST).get("dependencies")
    if not isinstance(found, dict):
        return {}
    return {name: str(found[name]) for name in found if is_inside(name)}


def _passed(folder: Path) -> bool:
    """Returns whether a folder is a passing release. Reports about a model or engine that is elsewhere are not one."""
    return (
        not _listed(folder).keys().isdisjoint((MODEL, *ENGINES))
        and read_record(folder / MANIFEST).get("verdict") == "pass"
    )
