"""Keeping peak memory low: large weights stay in files, and are resident only while they are read."""

import ctypes
import mmap
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np

from pipeline.core.errors import MachineError

MAPPED_BYTES = 1 << 22  # a chosen bound: mapping every small tensor would run out of file handles
_mappings: "weakref.WeakSet[Any]" = weakref.WeakSet()
_lock = threading.Lock()


def mapped_array(file: Path | IO[bytes], dtype: np.dtype, offset: int, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a read-only array over a part of a file."""
    array = np.memmap(file, dtype, "r", offset, shape)
    with _lock:
        _mappings.add(array.base)
    return array.view(np.ndarray)


def moved_to_disk(array: np.ndarray) -> np.ndarray:
    """Returns a large array as a view of a temporary file, which goes when the view does."""
    if array.nbytes < MAPPED_BYTES or not array.flags.writeable:
        return array
    try:
        with tempfile.TemporaryFile() as file:
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.flush()
            mapped = mapped_array(file, array.dtype, 0, array.shape)
    except OSError as error:
        raise MachineError(f"Cannot store weights: {error.strerror}. Point TMPDIR at free space.") from error
    release_mapped_pages()
    return mapped


def release_mapped_pages() -> None:
    """Lets go of the mapped arrays' pages. They are read again from their files when needed."""
    if sys.platform == "linux":
        with _lock:
            for mapping in _mappings:
                mapping.madvise(mmap.MADV_DONTNEED)


def release_memory() -> None:
    """Returns freed memory to the system. glibc would keep it in per-thread arenas, unusable by the next step."""
    release_mapped_pages()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
