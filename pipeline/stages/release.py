"""The `check` command."""

from pathlib import Path

from pipeline.core.recipe import Evidence
from pipeline.release.manifest import Inspection, inspect


def check_command(folder: Path, require: Evidence = "simulated") -> Inspection:
    """Reads only, so it also serves a downloaded or read-only copy."""
    return inspect(Path(folder), require)
