"""Thresholds in files: TensorRT's calibration cache, and versioned JSON keyed by tensor."""

import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from pipeline.core.errors import InputError
from pipeline.core.files import read_text
from pipeline.core.formats import Record, load_record
from pipeline.core.graph.model import Model

METADATA_KEY = "trt-pipeline.thresholds"
LEVELS = 127  # scale = threshold / 127
HEADER = re.compile(r"TRT-\d+-\w+|\d+")  # TensorRT 4 and earlier wrote a bare number
ENTRY = re.compile(r"(.+):\s*([0-9a-fA-F]{1,8})\s*")
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


class TensorThreshold(Record):
    """One tensor's threshold. `node`, `op` and `output` name the producer and its port; a graph input has none."""

    threshold: float = Field(ge=0)  # the largest magnitude that is kept
    scale: float = Field(gt=0)  # the step of symmetric INT8
    node: str | None = None
    op: str | None = None
    output: int | None = None


class ThresholdFile(Record):
    """The content of a thresholds JSON file."""

    format: Literal["trt-pipeline-thresholds"] = "trt-pipeline-thresholds"
    version: Literal[1] = 1
    tensors: dict[str, TensorThreshold]


def thresholds_json(model: Model, thresholds: Mapping[str, float]) -> str:
    """Returns the text of a thresholds file, with each tensor's scale and producer."""
    tensors = {}
    for name, threshold in thresholds.items():
        entry = tensors[name] = TensorThreshold(threshold=threshold, scale=scale_of(threshold))
        if node := model.producer.get(name):
            entry.node, entry.op, entry.output = node.name, node.op_type, list(node.output).index(name)
    return ThresholdFile(tensors=tensors).model_dump_json(indent=1, exclude_none=True) + "\n"


def read_thresholds(path: Path) -> dict[str, float]:
    """Returns the thresholds in a thresholds file or a calibration cache. An all-zero tensor has no entry."""
    text = read_text(path)
    if not text.lstrip().startswith("{"):
        return parse_cache(text, str(path))
    tensors = load_record(path, ThresholdFile, "Export it again.").tensors
    return {name: entry.threshold for name, entry in tensors.items() if entry.threshold}


def cache_text(thresholds: Mapping[str, float], version: str = "8601", algorithm: str = "EntropyCalibration2") -> str:
    """Returns the text of a calibration cache with these thresholds."""
    lines = [f"TRT-{version}-{algorithm}"]
    for name, threshold in thresholds.items():
        if "\n" in name or "\r" in name:
            raise InputError(f"Tensor {name!r} has a line break in its name, which a cache cannot hold. Rename it.")
        lines.append(f"{name}: {struct.pack('>f', scale_of(threshold)).hex()}")
    return "\n".join(lines) + "\n"


def scale_of(threshold: float) -> float:
    """Returns a threshold's INT8 scale. A threshold of 0 counts as 1, since TensorRT needs a positive scale."""
    return max((threshold or 1) / LEVELS, SMALLEST_SCALE)


def parse_cache(text: str, label: str) -> dict[str, float]:
    """Returns the thresholds in a calibration cache.

    Scales of zero or infinity, which TensorRT writes for dead tensors and masks, are left out.
    """
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or not HEADER.fullmatch(lines[0][1].strip()):
        raise InputError(
            f"{label} is not a TensorRT calibration cache: its first line should be like TRT-8601-EntropyCalibration2. "
            "Give the file that a calibrator or `export --format trt-cache` wrote."
        )
    thresholds: dict[str, float] = {}
    for number, line in lines[1:]:
        entry = ENTRY.fullmatch(line)
        scale = struct.unpack(">f", int(entry[2], 16).to_bytes(4, "big"))[0] if entry else math.nan
        # A line that was cut short reads as a scale too small for any GPU.
        if entry is None or not (scale == 0 or scale >= SMALLEST_SCALE):
            raise InputError(f"{label}, line {number}: {line[-80:]!r} is not a tensor and its scale. Write it again.")
        threshold = scale * LEVELS
        if 0 < scale < math.inf and thresholds.setdefault(entry[1], threshold) != threshold:
            raise InputError(f"{label}, line {number}: tensor {entry[1]!r} has a second scale. Keep one of them.")
    if not thresholds:
        raise InputError(f"{label} holds no scales. Calibrate again.")
    return thresholds
