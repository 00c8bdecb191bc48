"""build.json: what the builder made, and from which model. With it an engine can be audited again later."""

import json
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from pipeline.core.engine import BuildResult
from pipeline.core.errors import InputError, one_line
from pipeline.core.files import read_text, write_atomic
from pipeline.core.plan import Record

BUILD_RECORD = "build.json"
BUILD_LOG = "build.log"


class BuildRecord(Record):
    format: Literal["trt-pipeline-build"] = "trt-pipeline-build"
    version: Literal[1] = 1
    model: str  # a path, from the record's folder
    model_sha256: str
    engine_sha256: str | None = None  # of the bare engine
    result: BuildResult


def save_build(record: BuildRecord, path: Path) -> None:
    write_atomic(path, record.model_dump_json(exclude_none=True) + "\n")


def load_build(path: Path) -> BuildRecord:
    try:
        values = json.loads(read_text(path))
        version = values.get("version") if isinstance(values, dict) else None
        if isinstance(version, int) and version > BuildRecord.model_fields["version"].default:
            raise InputError(f"{path} is a version {version} build record. Upgrade trt-pipeline to read it.")
        return BuildRecord.model_validate(values)
    except (json.JSONDecodeError, RecursionError, ValidationError) as error:
        raise InputError(f"{path} is no build record: {one_line(error, 120)}. Run `build` again.") from error
