"""The record that `accept` leaves beside an engine, and which of a release's engines `load` may use."""

import json
from pathlib import Path
from typing import Literal

from pydantic import Field

from pipeline.core.engine import BuildSettings
from pipeline.core.files import hash_file, read_record, write_atomic
from pipeline.core.formats import Record, load_record
from pipeline.core.output_folder import ACCEPTED, MANIFEST
from pipeline.core.recipe import Evidence
from pipeline.verify.engine.audit import Audit
from pipeline.verify.engine.engine_checks import EngineChecks

RECORD_SUFFIX = ".accept.json"


class Acceptance(Record):
    """What one engine showed on the machine that serves it."""

    format: Literal["trt-pipeline-acceptance"] = "trt-pipeline-acceptance"
    version: Literal[1] = 1
    verdict: Literal["pass", "fail"]
    evidence: Evidence
    model: dict[str, str]  # the SHA-256 of the ONNX file and of deploy.json and any external data, by name
    engine_sha256: str
    builder: str | None = None  # None for an engine that another tool built
    settings: BuildSettings = Field(default_factory=BuildSettings)
    audit: Audit | None = None
    data: str | None = None  # what the engine was compared on
    engine_checks: EngineChecks | None = None
    wrong_engines: list[str] = Field(default_factory=list)  # the SHA-256 of those that must not be served
    failures: list[str] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)


def record_path(engine: Path) -> Path:
    """Returns the file of an engine's record."""
    return engine.with_name(engine.name + RECORD_SUFFIX)


def save_acceptance(record: Acceptance, engine: Path) -> None:
    """Writes the record beside the engine."""
    write_atomic(record_path(engine), json.dumps(record.model_dump(mode="json"), indent=1) + "\n")


def load_acceptance(path: Path) -> Acceptance:
    """Reads and validates a record."""
    return load_record(path, Acceptance, "Run `accept` again.")


def engine_to_serve(folder: Path, model: str | None, own: Path | None) -> Path | None:
    """Returns the engine that `accept` passed for this model, or else the release's `own` unless it was rejected."""
    records = {_engine_path(path): load_acceptance(path) for path in _records(folder)}
    for engine, record in records.items():
        is_of_this_model = model in record.model and _is_current(folder, record.model)
        if record.verdict == "pass" and is_of_this_model and _holds(engine, record.engine_sha256):
            return engine
    wrong = wrong_engines(folder)
    if own and wrong and hash_file(own) in wrong:
        return None
    return own


def wrong_engines(folder: Path) -> set[str]:
    """Returns the hashes of the engines that `accept` has found wrong on this machine."""
    wrong = set()
    for path in _records(folder):
        wrong.update(load_acceptance(path).wrong_engines)
    return wrong


def remove_stale(folder: Path) -> None:
    """Removes the engines that were accepted for an earlier model, or for other profiles or settings."""
    for path in _records(folder):
        model = read_record(path).get("model")
        if isinstance(model, dict) and not _is_current(folder, model):
            _engine_path(path).unlink(missing_ok=True)
            path.unlink()
    if (folder / ACCEPTED).is_dir() and not any((folder / ACCEPTED).iterdir()):
        (folder / ACCEPTED).rmdir()


def _engine_path(record: Path) -> Path:
    return record.with_name(record.name.removesuffix(RECORD_SUFFIX))


def _records(folder: Path) -> list[Path]:
    """Returns the records, newest first."""
    return sorted((folder / ACCEPTED).glob(f"*{RECORD_SUFFIX}"), key=lambda path: -path.stat().st_mtime_ns)


def _is_current(folder: Path, model: dict[str, str]) -> bool:
    """A deployed copy may keep only the engine, so the manifest speaks for a file that is gone."""
    listed = read_record(folder / MANIFEST).get("files", {})
    for name, digest in model.items():
        path = folder / name
        if digest != (hash_file(path) if path.is_file() else listed.get(name)):
            return False
    return True


def _holds(path: Path, digest: str) -> bool:
    return path.is_file() and hash_file(path) == digest
