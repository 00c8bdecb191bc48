"""Loading the CUDA runtime library for Polygraphy, from the CUDA toolkit or from NVIDIA's wheels."""

import os
import sys
from contextlib import suppress
from pathlib import Path

WINDOWS = sys.platform == "win32"
SEARCH_VARIABLE = "PATH" if WINDOWS else "LD_LIBRARY_PATH"  # Polygraphy reads it as it searches
LIBRARY = "cudart64_*.dll" if WINDOWS else "libcudart.so*"
MISSING = "the CUDA runtime library is missing (`pip install nvidia-cuda-runtime`, or install the CUDA toolkit)"


def load_cudart() -> bool:
    """Makes Polygraphy load libcudart, and returns whether it could.

    Of the wheels, Polygraphy searches at most CUDA 12's nvidia/cuda_runtime. CUDA 13's install into nvidia/cu13.
    """
    if _load():
        return True
    before = os.environ.get(SEARCH_VARIABLE)
    try:
        for folder in _wheel_folders():
            os.environ[SEARCH_VARIABLE] = str(folder)
            if _load():
                return True
        return False
    finally:
        if before is None:
            os.environ.pop(SEARCH_VARIABLE, None)
        else:
            os.environ[SEARCH_VARIABLE] = before


def _load() -> bool:
    from polygraphy.cuda import wrapper
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    with suppress(OSError, PolygraphyException), G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
        wrapper()
        return True
    return False


def _wheel_folders() -> list[Path]:
    """Returns the folders in which NVIDIA's wheels have put the library."""
    roots = [Path(entry, "nvidia") for entry in sys.path if entry]
    return [library.parent for root in roots if root.is_dir() for library in sorted(root.rglob(LIBRARY))]
