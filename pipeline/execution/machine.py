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
    """A GPU's name and compute capability."""

    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


def driver_library() -> ctypes.CDLL:
    """Loads the NVIDIA driver's library. Raises OSError if there is none."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def find_gpu() -> Gpu | str:
    """Returns the first visible GPU, or why there is none."""
    try:
        driver = driver_library()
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
    """Returns the file of an installed top-level module. A plain folder of that name does not count."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None


def is_installed(backend: Backend) -> bool:
    """Returns whether a back end's Python package is installed, without importing it."""
    return module_file(MODULES[backend]) is not None


def install_advice(extra: str) -> str:
    """Returns the remedy for a missing extra, for error messages."""
    return f"Install trt-pipeline with its `{extra}` extra"


def builder_fingerprint(backend: Backend) -> str:
    """Returns a hash that changes when the builder is reinstalled or the GPU that it may build for changes."""
    path = module_file(MODULES[backend])
    return hash_values(path, path and (path.stat().st_mtime_ns, path.read_bytes()), find_gpu())
