"""Arrays in .npy and .npz files, read a slice at a time. Nothing is unpickled."""

import math
import shutil
import struct
import tempfile
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from pipeline.core.errors import InputError, MachineError, one_line
from pipeline.core.graph.model import raw_bytes
from pipeline.data.limits import MAX_SPOOL_BYTES

UNNAMED = "arr_0"  # np.savez's name for the first positional array
ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
CHUNK_BYTES = 1 << 20  # a chosen buffer size; it only bounds memory while unpacking
READ_ERRORS = (OSError, ValueError, EOFError, RuntimeError, SyntaxError, TypeError, KeyError, OverflowError)
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError)
Index = int | slice | None


class Spool:
    """A temporary file for arrays that have no random access at their source. It is deleted with its last array."""

    def __init__(self, origin: object) -> None:
        self.origin, self.size = origin, 0
        self.path: Path | None = None

    def keep(self, array: np.ndarray) -> "StoredArray":
        """Appends an array and returns a reference to it. Of an object array only the shape and type are kept."""
        offset = self.size
        if not array.dtype.hasobject:
            self.append(raw_bytes(array))
        return StoredArray(self.file(), offset, array.shape, array.dtype, spool=self)

    def append(self, content: bytes | memoryview) -> None:
        """Appends raw bytes to the file."""
        self.reserve(len(content))
        try:
            with self.file().open("ab") as stream:
                self.size += stream.write(content)
        except OSError as error:
            raise MachineError(f"Cannot unpack {self.origin}: {error.strerror}. Point TMPDIR at free space.") from error

    def reserve(self, size: int) -> None:
        """Raises if `size` more bytes would exceed the spool limit."""
        if self.size + size > MAX_SPOOL_BYTES:
            raise InputError(f"{self.origin} unpacks to over {MAX_SPOOL_BYTES >> 30} GB. Give fewer samples.")

    def file(self) -> Path:
        """Returns the file's path, creating its temporary folder on first use."""
        if self.path is None:
            folder = tempfile.mkdtemp(prefix="trt-pipeline-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self.path = Path(folder, "arrays")
        return self.path


@dataclass(frozen=True)
class StoredArray:
    """A reference to an array at `offset` of a file or, with `member`, of that compressed member of it."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = False
    member: str | None = None
    spool: Spool | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, index: Index = None) -> np.ndarray:
        """Returns a copy of the array, or of a slice.

        The file is mapped only during the call, so memory does not grow.
        """
        with _reading(self.path):
            if self.nbytes == 0:
                whole = np.empty(self.shape, self.dtype)
            elif self.member is None and index is None and not self.fortran:
                return np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset).reshape(self.shape)
            elif self.member is None:
                whole = np.memmap(self.path, self.dtype, "r", self.offset, (math.prod(self.shape),))
            else:
                with self._open_member() as stream:
                    whole = np.frombuffer(stream.read(self.nbytes), self.dtype)
            whole = whole.reshape(self.shape, order="F" if self.fortran else "C")
            return np.array(whole if index is None else whole[index], order="C")

    def seekable(self, spool: Spool) -> "StoredArray":
        """Returns the array with random access: a compressed member is unpacked into `spool`."""
        if self.member is None:
            return self
        offset = spool.size
        spool.reserve(self.nbytes)
        with _reading(self.path), self._open_member() as stream:
            while chunk := stream.read(CHUNK_BYTES):
                spool.append(chunk)
        return replace(self, path=spool.file(), offset=offset, member=None, spool=spool)

    @contextmanager
    def _open_member(self) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(self.path) as archive, archive.open(str(self.member)) as stream:
            stream.read(self.offset)
            yield stream


def arrays_in(path: Path) -> dict[str, StoredArray]:
    """Returns references to a file's arrays, reading only their headers.

    The format is detected from the content, since np.save keeps any name it is given.
    """
    with _reading(path), path.open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            return {UNNAMED: _header(file, path, path.stat().st_size)}
        with zipfile.ZipFile(file) as archive:
            arrays = {}
            for info in archive.infolist():
                if info.filename.endswith(".npy"):
                    arrays[info.filename.removesuffix(".npy")] = _member(archive, info, file, path)
            return arrays


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, file: IO[bytes], path: Path) -> StoredArray:
    with archive.open(info) as stream:
        stored = _header(stream, path, info.file_size)
    if info.compress_type != zipfile.ZIP_STORED:
        return replace(stored, member=info.filename)
    file.seek(info.header_offset)
    start = info.header_offset + ZIP_HEADER.size + sum(ZIP_HEADER.unpack(file.read(ZIP_HEADER.size)))
    return replace(stored, offset=start + stored.offset)


def _header(stream: IO[bytes], path: Path, size: int) -> StoredArray:
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    stored = StoredArray(path, stream.tell(), shape, dtype, fortran)
    if min(shape, default=0) < 0 or (not dtype.hasobject and stored.offset + stored.nbytes > size):
        raise ValueError("it is truncated")
    return stored


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*READ_ERRORS, *ARCHIVE_ERRORS) as error:
        cause = getattr(error, "strerror", None) or one_line(error, 120)
        raise InputError(f"Cannot read {path} as NumPy arrays: {cause}. Save it again with np.savez.") from error
