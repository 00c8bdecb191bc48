"""Data sources and preprocessing."""

import importlib
from typing import Any

from pipeline.core.errors import MachineError


def import_extra(library: str, extra: str) -> Any:
    """Returns a library that only one of the package's extras installs."""
    try:
        return importlib.import_module(library)
    except (ImportError, OSError) as error:  # soundfile raises OSError without libsndfile
        raise MachineError(
            f"{extra.capitalize()} needs the {library} library. Install trt-pipeline with its `{extra}` extra."
        ) from error
