"""Tensors that are on the GPU already, which any library offers through DLPack.

NumPy refuses a capsule of device memory, and cuda.core imports only beside a cuda-bindings of its own release, which
torch pins. So the few fields that are needed are read here.
"""

import ctypes
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.core.engine import Shape
from pipeline.core.errors import InputError, one_line

GPU_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged
TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
BOOL_CODE = 6
VERSIONED_CAPSULE = b"dltensor_versioned"
VERSIONED_HEADER_BYTES = 32  # a version, an owner, a deleter and flags come before the DLTensor

# With prototypes of their own, since other libraries set different ones on the shared `ctypes.pythonapi`.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    """The structure of that name in dlpack.h, with its device and its type spelled out."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class DeviceTensor:
    """Another library's tensor, or some of its rows."""

    shape: Shape
    pieces: list[tuple[int, int]]  # the address and size of each stretch of memory, in order
    capsule: object  # keeps the memory alive, and hands it back when it is dropped

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> "DeviceTensor":
        """Returns these rows of a whole tensor, without copying them."""
        ((address, size),) = self.pieces
        row_size = size // len(self)
        pieces = [(address + row * row_size, row_size) for row in rows.tolist()]
        return replace(self, shape=(len(rows), *self.shape[1:]), pieces=pieces)


def is_on_gpu(value: object) -> bool:
    """Returns whether a value is a tensor in a CUDA device's memory."""
    device = getattr(value, "__dlpack_device__", None)
    return device is not None and device()[0] in GPU_DEVICE_TYPES


def borrow(value: Any, dtype: np.dtype, stream: int, subject: str) -> DeviceTensor:
    """Returns a tensor for reading on `stream`, which its library makes wait for the work that writes it."""
    device = value.__dlpack_device__()[1]
    if device != 0:
        raise InputError(
            f"{subject} is on GPU {device}, and engines run on GPU 0. "
            "Move it there, or choose the GPU with CUDA_VISIBLE_DEVICES."
        )
    try:
        capsule = _export(value, stream)
    except (BufferError, RuntimeError) as error:  # older libraries raise the second
        raise InputError(
            f"{subject} cannot be shared through DLPack: {one_line(error)}. Give a plain tensor."
        ) from error
    name = _capsule_name(capsule)
    start = VERSIONED_HEADER_BYTES if name == VERSIONED_CAPSULE else 0
    tensor = DLTensor.from_address(_capsule_pointer(capsule, name) + start)
    shape = tuple(tensor.shape[: tensor.ndim])
    if _type_name(tensor) != dtype.name:
        raise InputError(f"{subject} is {_type_name(tensor)}, and the engine takes {dtype}. Convert it on the GPU.")
    if tensor.strides and not _is_contiguous(shape, tensor.strides[: tensor.ndim]):
        raise InputError(
            f"{subject} has shape {shape} and strides {tuple(tensor.strides[: tensor.ndim])}, and the engine takes "
            "row-major memory without gaps. Make it contiguous, as with torch's .contiguous()."
        )
    address = (tensor.data or 0) + tensor.byte_offset
    return DeviceTensor(shape, [(address, math.prod(shape) * dtype.itemsize)], capsule)


def _export(value: Any, stream: int) -> object:
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a library from before DLPack 1.0
        return value.__dlpack__(stream=stream)


def _type_name(tensor: DLTensor) -> str:
    if tensor.code == BOOL_CODE:
        return "bool"
    if tensor.code not in TYPE_CODES or tensor.lanes != 1:
        return f"of DLPack type {tensor.code}"
    return f"{TYPE_CODES[tensor.code]}{tensor.bits}"


def _is_contiguous(shape: Shape, strides: list[int]) -> bool:
    """The stride of an axis of length 1 means nothing, nor do those of an empty tensor."""
    expected = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True
