"""Opening an engine through the library that --runner names."""

from pathlib import Path

from pipeline.build.polygraphy_runner import PolygraphyRunner
from pipeline.build.pycuda_runner import PycudaRunner
from pipeline.core.options import EngineOptions
from pipeline.execution.engine_file import why_invalid
from pipeline.execution.runner import EngineRunner

RUNNERS: dict[str, type[EngineRunner]] = {"polygraphy": PolygraphyRunner, "pycuda": PycudaRunner}


def why_cannot_execute(engine_path: Path, options: EngineOptions) -> str | None:
    """Returns why this machine cannot run the engine, or None if it has a GPU, a runtime and a runner for it."""
    return why_invalid(engine_path, options.builder.plugin) or RUNNERS[options.runner].lacking()


def open_runner(engine_path: Path, options: EngineOptions) -> EngineRunner:
    """Returns the engine's runner, to be used in a `with` statement."""
    return RUNNERS[options.runner](engine_path, options.builder.plugin, options.builder.dla_core)
