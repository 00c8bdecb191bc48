"""Engine files, bare or behind the metadata header that Ultralytics' `YOLO("model.engine")` expects.

The header is a length of four little-endian bytes, then that many bytes of JSON.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.engine import BACKEND_TITLES, Backend
from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.runtime.progress import log
from pipeline.execution import machine
from pipeline.execution.runtime import load_runtime

LENGTH_BYTES = 4
MAGIC_END = b"trt"  # an engine starts with one letter and these
RTX_MAGIC = b"vtrt"
VERSION_OFFSET = 24  # of the major version; RTX counts from 1, and classic TensorRT from 8 here
ULTRALYTICS_INPUT = "images"
# Ultralytics writes every ONNX metadata entry as Python text; these keys are plain strings.
TEXT_KEYS = ("description", "author", "date", "version", "license", "docs", "task", "head")
# By the names of TensorRT-RTX's EngineInvalidityDiagnostics.
DIAGNOSES = {
    "VERSION_MISMATCH": "another version built it, so build it again",
    "UNSUPPORTED_CC": "it is not built for this GPU, so try --compute-capability current, or --backend tensorrt",
    "OLD_CUDA_DRIVER": "the NVIDIA driver is too old",
    "OLD_CUDA_RUNTIME": "the CUDA runtime is too old",
    "INSUFFICIENT_GPU_MEMORY": "the GPU has too little memory",
    "MALFORMED_ENGINE": "the file is damaged, so build or copy it again",
    "CUDA_ERROR": "the NVIDIA driver or the CUDA runtime is badly installed",
}


@dataclass(frozen=True)
class EngineFile:
    """A serialized engine and the metadata of its Ultralytics header."""

    path: Path
    engine: bytes
    metadata: dict[str, Any]  # empty for a bare engine

    @property
    def backend(self) -> Backend:
        """The runtime that built the engine, from its magic bytes and version."""
        rtx = self.engine.startswith(RTX_MAGIC) and self.engine[VERSION_OFFSET : VERSION_OFFSET + 1] < bytes([8])
        return "tensorrt-rtx" if rtx else "tensorrt"


def is_engine(path: Path) -> bool:
    """Returns whether a file is an engine, by content or else by suffix, so a damaged one is reported as such."""
    try:
        with path.open("rb") as stream:
            start = stream.read(LENGTH_BYTES + 1)
            if start[LENGTH_BYTES:] == b"{":
                stream.seek(LENGTH_BYTES + int.from_bytes(start[:LENGTH_BYTES], "little"))
                start = stream.read(LENGTH_BYTES)
    except OSError:
        start = b""
    return start[1:LENGTH_BYTES] == MAGIC_END or path.suffix.lower() in (".engine", ".plan", ".trt")


def read_engine(path: Path) -> EngineFile:
    """Reads an engine file, with or without Ultralytics' header."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the engine {path}: {error.strerror}. Check the path.") from error
    metadata, start = _header(content)
    if content[start + 1 : start + LENGTH_BYTES] != MAGIC_END:
        raise InputError(f"{path} is not a TensorRT engine, or is truncated. Build or copy it again.")
    return EngineFile(path, content[start:], metadata)


def with_ultralytics_header(engine_path: Path, model: Model) -> bytes:
    """Returns the engine's bytes behind a header with the metadata of the model that it was built from."""
    file = read_engine(engine_path)
    if file.backend == "tensorrt-rtx":
        raise InputError(
            f"{engine_path} is a TensorRT-RTX engine, and Ultralytics loads only classic ones. "
            "Build it on the GPU with --backend tensorrt."
        )
    if [spec.name for spec in model.inputs] != [ULTRALYTICS_INPUT] or not {"names", "stride"} <= model.metadata.keys():
        raise InputError(
            f"{model.label} is no Ultralytics export: that has one input named {ULTRALYTICS_INPUT!r}, and `names` and "
            "`stride` in its metadata. Use the engine as it is, or export the model with Ultralytics."
        )
    metadata = {key: text if key in TEXT_KEYS else model.metadata_value(key) for key, text in model.metadata.items()}
    shape = model.inputs[0].static_shape
    if shape is None and any(isinstance(side, int) for side in (model.inputs[0].shape or ())[2:]):
        log.warning(
            "Ultralytics takes a dynamic batch for a dynamic image size too, and %s has a fixed one. "
            "Pass rect=False to its `predict` and `val`.",
            model.label,
        )
    fixed = {"batch": shape[0], "imgsz": list(shape[2:])} if shape else {}
    header = json.dumps({**fixed, **metadata}, default=str).encode()
    return len(header).to_bytes(LENGTH_BYTES, "little") + header + file.engine


def _header(content: bytes) -> tuple[dict[str, Any], int]:
    """Returns the header's metadata and the offset of the engine."""
    end = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
    if content[LENGTH_BYTES : LENGTH_BYTES + 1] != b"{" or end > len(content):
        return {}, 0
    try:
        return json.loads(content[LENGTH_BYTES:end]), end
    except (ValueError, RecursionError):
        return {}, 0


def why_not_runnable(backend: Backend) -> str | None:
    """Returns why this machine can execute no engine of that back end, or None if it has a GPU and the runtime."""
    gpu = machine.find_gpu()
    if isinstance(gpu, str):
        return gpu
    if not machine.is_installed(backend):
        return f"{BACKEND_TITLES[backend]} is not installed"
    return None


def why_invalid(engine_path: Path, plugins: Sequence[Path] = ()) -> str | None:
    """Returns why this machine cannot run the engine, or None. Classic TensorRT tells only once a runner loads it."""
    file = read_engine(engine_path)
    if reason := why_not_runnable(file.backend):
        return reason
    if file.backend != "tensorrt-rtx":
        return None
    runtime = load_runtime(file.backend)
    trt = runtime.trt
    loader = trt.Runtime(runtime.logger)
    runtime.errors.clear()
    validity, diagnostics = loader.get_engine_validity(file.engine)
    if validity != trt.EngineValidity.INVALID:
        return None
    # On a GPU that it does not list, it calls engines invalid that it then loads and runs.
    runtime.load_plugins(plugins)
    if loader.deserialize_cuda_engine(file.engine) is not None:
        return None
    reasons = []
    for name, flag in trt.EngineInvalidityDiagnostics.__members__.items():
        if diagnostics & int(flag):
            reasons.append(DIAGNOSES.get(name, name))
    detail = "; ".join(reasons) or runtime.take_errors()
    return f"TensorRT-RTX {runtime.version} cannot run the engine on {machine.find_gpu()}: {detail}"
