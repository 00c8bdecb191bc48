"""What `export` may read and replace: no stale or failed release, and no file but its own."""

from contextlib import suppress
from pathlib import Path

from pipeline.build.record import load_build
from pipeline.core.destination import WrittenFiles
from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import hash_file, read_record
from pipeline.core.output_folder import (
    BUILD_RECORD,
    ENGINES,
    EXPORTED,
    FLOAT_MODEL,
    LEDGER,
    MANIFEST,
    MODEL,
    REJECTED_SUFFIX,
    REPORT,
    STATS,
    WORK,
)
from pipeline.release.export_folder import load_export_record
from pipeline.release.manifest import check_release


def check_exportable(folder: Path) -> None:
    """Raises InputError if the folder's release has failed, or has changed since it was written."""
    failed = any(read_record(folder / name).get("verdict") == "fail" for name in (MANIFEST, REPORT))
    rejected = any((folder / (name + REJECTED_SUFFIX)).exists() for name in ENGINES)
    if failed or rejected:
        raise InputError(f"The release in {folder} failed its gate, so nothing is exported. Make it pass first.")
    if (folder / MANIFEST).is_file():
        problems = check_release(folder).problems
        if problems:
            raise InputError(f"{folder} is not the release that passed the gate: {problems[0]} Run `verify` on it.")
        return
    ledger = read_record(folder / WORK / LEDGER)
    for name in (FLOAT_MODEL, STATS, MODEL):
        entry, path = ledger.get(name), folder / name
        if isinstance(entry, dict) and path.is_file() and hash_file(path) not in entry.get("sha256", ()):
            raise InputError(f"{path} has changed since the rest of {folder} was written. Run `quantize` again.")


def check_engine_is_current(engine: Path) -> None:
    """Raises InputError if build.json shows that the engine's model or plugins have changed since the build."""
    path = engine.with_name(BUILD_RECORD)
    record = load_build(path) if path.is_file() else None
    if record is None or record.engine_sha256 != hash_file(engine):
        return
    model = engine.with_name(MODEL) if engine.with_name(MODEL).is_file() else engine.parent / record.model
    if model.is_file() and not record.is_of(model):
        raise InputError(f"{engine} was not built from {model} as it is now. Run `build` again.")
    changed = record.changed_plugin()
    if changed:
        raise InputError(f"{changed} has changed since {engine} was built. Run `build` again.")


def was_exported(folder: Path, path: Path) -> bool:
    """Whether an earlier `export` of this folder left the file as it is."""
    if WrittenFiles(folder / WORK / EXPORTED).holds(str(path.resolve()), path):
        return True
    is_inside = path.parent.resolve() == folder.resolve()
    return is_inside and load_export_record(folder).files.get(path.name) == hash_file(path)


def note_exports(folder: Path, paths: list[Path]) -> None:
    """Records single files that lie elsewhere, so that the next `export` may replace them."""
    digests = {str(path.resolve()): hash_file(path) for path in paths}
    with suppress(MachineError):  # a read-only release can be exported too
        WrittenFiles(folder / WORK / EXPORTED).add(digests)
