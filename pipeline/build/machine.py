"""What this machine has: a GPU, and TensorRT runtimes. Nothing here imports TensorRT."""

import ctypes
import importlib.util
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pipeline.core.engine import Backend
from pipeline.core.files import hash_values

MODULES: dict[Backend, str] = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
EXTRAS: dict[Backend, str] = {"tensorrt": "tensorrt", "tensorrt-rtx": "rtx"}
CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


@cache
def find_gpu() -> Gpu | str:
    """The first visible GPU, or why there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver"
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return f"the NVIDIA driver finds no usable GPU (CUDA error {status})"
    major, minor = ctypes.c_int(), ctypes.c_int()
    status = driver.cuDeviceGetName(name, len(name), device)
    for value, attribute in zip((major, minor), CAPABILITY_ATTRIBUTES, strict=True):
        status = status or driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    if status:
        return f"the NVIDIA driver cannot describe its GPU (CUDA error {status})"
    return Gpu(name.value.decode(errors="replace"), (major.value, minor.value))


def module_file(module: str) -> Path | None:
    """Where a top-level module is installed. A mere folder of that name, in the working directory say, is not it."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None


def is_installed(backend: Backend) -> bool:
    return module_file(MODULES[backend]) is not None


def install_advice(extra: str) -> str:
    return f"Install trt-pipeline with its `{extra}` extra"


def builder_fingerprint(backend: Backend) -> str:
    """Changes when the builder is reinstalled, or when the GPU that it builds for does."""
    path = module_file(MODULES[backend])
    gpu = find_gpu() if backend == "tensorrt" else None
    return hash_values(path, path and (path.stat().st_mtime_ns, path.read_bytes()), gpu)
