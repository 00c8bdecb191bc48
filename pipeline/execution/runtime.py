"""Importing one of the two TensorRT runtimes, with Polygraphy bound to it and its messages captured."""

import re
import sys
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, get_args

from pipeline.core.engine import Backend
from pipeline.core.errors import InputError, MachineError, one_line
from pipeline.core.recipe import TrtVersion, trt_generation
from pipeline.execution import machine
from pipeline.execution.machine import EXTRAS, MODULES, install_advice

ERROR_SEVERITIES = ("INTERNAL_ERROR", "ERROR")
KEPT_ERRORS = 8  # a chosen bound, so that an error message stays readable
SOURCE_LOCATION = re.compile(r" ?In \w+ at /\S+:\d+ ?|^\[\w+\.cpp::[^\]]*\] ")
_loaded: dict[Backend, "Runtime"] = {}


class Runtime:
    """A TensorRT module (`trt`) and its logger.

    TensorRT keeps one logger for the whole process, so `load_runtime` keeps one of these for each back end.
    """

    def __init__(self, backend: Backend, trt: Any) -> None:
        self.backend, self.trt = backend, trt
        self.version = str(trt.__version__)
        self.errors: deque[str] = deque(maxlen=KEPT_ERRORS)
        self.listener: Callable[[str, str], None] | None = None
        record = self._record

        class Logger(trt.ILogger):
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                record(severity.name, message)

        self.logger = Logger()

    @property
    def release(self) -> tuple[int, ...]:
        """Major, minor and patch. RTX counts from 1, so never compare across back ends."""
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:3])

    def take_errors(self) -> str:
        """Returns the errors that TensorRT has logged since the last call, and clears them."""
        text = "; ".join(dict.fromkeys(map(readable, self.errors)))
        self.errors.clear()
        return text or "TensorRT gave no message"

    def load_plugins(self, libraries: Iterable[Path]) -> None:
        """Loads these plugin libraries and registers TensorRT's standard plugins."""
        from polygraphy.backend.trt import load_plugins

        for library in libraries:
            try:
                load_plugins([str(library.absolute())])
            except OSError as error:
                error_type = MachineError if library.is_file() else InputError
                raise error_type(
                    f"Cannot load the plugin library {library}: {one_line(error)}. "
                    f"Give one that was compiled for TensorRT {self.version}."
                ) from error
        self.trt.init_libnvinfer_plugins(self.logger, "")

    def _record(self, severity: str, message: str) -> None:
        if severity in ERROR_SEVERITIES:
            self.errors.append(message)
        if self.listener:
            self.listener(severity, message)


def load_runtime(backend: Backend) -> Runtime:
    """Imports a back end's TensorRT, binds Polygraphy to it, and returns its Runtime."""
    try:
        if backend == "tensorrt":
            import tensorrt as trt
        else:
            import tensorrt_rtx as trt
    except (ImportError, OSError) as error:
        raise MachineError(
            f"Cannot import {MODULES[backend]}: {one_line(error)}. {install_advice(EXTRAS[backend])}."
        ) from error
    if backend not in _loaded or _loaded[backend].trt is not trt:
        _loaded[backend] = Runtime(backend, trt)
    runtime = _loaded[backend]
    if backend == "tensorrt" and runtime.release < (8, 6):
        raise MachineError(f"TensorRT {runtime.version} is too old. Install 8.6 or later.")
    _bind_polygraphy(runtime)
    return runtime


def installed_version() -> TrtVersion | None:
    """Returns the generation of the installed classic TensorRT, or None if there is none that we know."""
    if not machine.is_installed("tensorrt"):
        return None
    try:
        import tensorrt
    except (ImportError, OSError):  # the build says why
        return None
    found = trt_generation(str(tensorrt.__version__))
    return next((version for version in get_args(TrtVersion) if version == found), None)


def readable(message: str) -> str:
    """Returns a TensorRT message on one line, without its source locations."""
    return one_line(SOURCE_LOCATION.sub(" ", message), 600)


def _bind_polygraphy(runtime: Runtime) -> None:
    """Makes Polygraphy use this runtime and its logger."""
    from polygraphy import config
    from polygraphy.backend.trt import util
    from polygraphy.logger import G_LOGGER
    from polygraphy.mod.trt_importer import lazy_import_trt

    if util.TRT_LOGGER is runtime.logger:
        return
    config.USE_TENSORRT_RTX = runtime.backend == "tensorrt-rtx"
    # Each of its modules reads that setting once, as it is imported, and keeps the runtime as `trt`.
    for name, module in list(sys.modules.items()):
        if name.startswith("polygraphy.") and {"trt", "lazy_import_trt"} <= vars(module).keys():
            vars(module)["trt"] = lazy_import_trt()
    G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1  # its failures are raised as well as printed
    util.TRT_LOGGER = runtime.logger
