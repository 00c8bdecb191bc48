"""Named arrays with a versioned JSON header, as an .npz whose bytes depend on its content alone."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import atomic_file
from pipeline.core.formats import check_version
from pipeline.core.samples import Arrays

HEADER = "header.json"
DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def save_arrays(path: Path, kind: str, version: int, header: Mapping[str, Any], arrays: Arrays) -> None:
    """Writes the header and the arrays to a file, whole or not at all."""
    with atomic_file(path) as stream:
        write_arrays(stream, kind, version, header, arrays)


def write_arrays(stream: BinaryIO, kind: str, version: int, header: Mapping[str, Any], arrays: Arrays) -> None:
    """Writes the header and the arrays. Members are numbered, because tensor names are not safe file names."""
    with zipfile.ZipFile(stream, "w") as archive:
        described = {"format": kind, "version": version, **header, "arrays": list(arrays)}
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(described))
        for index, array in enumerate(arrays.values()):
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)


def load_arrays(path: Path, kind: str, version: int) -> tuple[dict[str, Any], Arrays]:
    """Returns the header and the arrays of a file of this kind, whose version may be at most `version`."""
    arrays = {}
    with _opened(path, kind, version) as (archive, header):
        for index, name in enumerate(header["arrays"]):
            with archive.open(f"{index}.npy") as member:
                arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
    return header, arrays


def load_header(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Returns the header alone."""
    with _opened(path, kind, version) as (_, header):
        return header


@contextmanager
def _opened(path: Path, kind: str, version: int) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(HEADER))
            if header["format"] != kind:
                raise ValueError(f"it holds {header['format']}")
            check_version(header, version, path, f"{kind} file")
            yield archive, header
    except DAMAGE as error:
        raise InputError(f"Cannot read {path} as {kind}: {one_line(error)}. Restore it, or make it again.") from error
