"""build.json: what the builder made, and from which model. With it an engine can be audited again later."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pipeline.core.engine import BuildResult, BuildSettings
from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, write_atomic
from pipeline.core.formats import Record, load_record
from pipeline.core.graph.model_file import hash_external_data
from pipeline.core.locations import located
from pipeline.core.options import EngineOptions
from pipeline.core.output_folder import BUILD_RECORD
from pipeline.execution.engine_file import read_engine


class BuildRecord(Record):
    """The content of build.json."""

    format: Literal["trt-pipeline-build"] = "trt-pipeline-build"
    version: Literal[3] = 3
    model: str  # a recorded path in the file; once loaded, the path to open
    model_sha256: str
    external_data: dict[str, str] = Field(default_factory=dict)  # location in the model: SHA-256
    plugins: dict[str, str] = Field(default_factory=dict)  # the same kind of path: SHA-256
    engine_sha256: str | None = None  # of the bare engine
    settings: BuildSettings = Field(default_factory=BuildSettings)
    result: BuildResult

    def is_of(self, model_path: Path) -> bool:
        """Whether the engine was built from this ONNX file, with its external weights as they are now."""
        return hash_file(model_path) == self.model_sha256 and hash_external_data(model_path) == self.external_data

    def describes(self, engine_path: Path) -> bool:
        """Whether this file holds the engine that was built, with or without Ultralytics' header."""
        return self.engine_sha256 == hashlib.sha256(read_engine(engine_path).engine).hexdigest()

    def changed_plugin(self, given: Sequence[Path] = ()) -> Path | None:
        """Returns a plugin library that differs from the build's. A given one stands in for its namesake."""
        by_name = {path.name: path for path in given}
        digests = set(self.plugins.values())
        for recorded in map(Path, self.plugins):
            path = by_name.get(recorded.name, recorded)
            if path.is_file() and hash_file(path) not in digests:
                return path
        return None


def save_build(record: BuildRecord, path: Path) -> None:
    """Writes a build.json atomically."""
    write_atomic(path, record.model_dump_json(exclude_none=True) + "\n")


def read_build(path: Path) -> BuildRecord:
    """Reads and validates a build.json, as it is stored."""
    return load_record(path, BuildRecord, "Run `build` again.", _migrate)


def load_build(path: Path) -> BuildRecord:
    """Reads a build.json, with the full paths of the files that it names. It is then not to be saved."""
    record, folder = read_build(path), path.absolute().parent
    record.model = str(located(folder, record.model))
    record.plugins = {str(located(folder, name)): digest for name, digest in record.plugins.items()}
    return record


def _migrate(values: dict[str, Any]) -> None:
    """Version 1 has no hashes of external data, so it matches only a model that has none. 2 has no settings."""
    values["version"] = 3


def built_from(engine_path: Path) -> tuple[Path | None, BuildResult | None]:
    """Returns the ONNX file that an engine was built from and the build result, if build.json's hashes match."""
    record = _record_beside(engine_path)
    if record is None or not record.describes(engine_path):
        return None, None
    places = (engine_path.parent / record.model, engine_path.with_name(Path(record.model).name))
    matching = (path for path in places if path.is_file() and record.is_of(path))
    return next(matching, None), record.result


def check_plugins(engine_path: Path, options: EngineOptions) -> None:
    """Raises InputError if a plugin library has changed since the engine was built with it."""
    record = _record_beside(engine_path)
    changed = record and record.changed_plugin(options.builder.plugin)
    if record and changed and record.describes(engine_path):
        raise InputError(f"{changed} is not the plugin library that {engine_path} was built with. Run `build` again.")


def _record_beside(engine_path: Path) -> BuildRecord | None:
    path = engine_path.with_name(BUILD_RECORD)
    return load_build(path) if path.is_file() else None
