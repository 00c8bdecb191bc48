"""The command line: its entry point, log and exit statuses."""

import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from pipeline.cli.commands import app, as_typed
from pipeline.cli.streams import protect_streams
from pipeline.core.errors import MachineError, PipelineError, Terminated, one_line
from pipeline.core.runtime.progress import log
from pipeline.core.wording import PROGRAM, printable_lines

DEBUG_VARIABLE = "TRT_PIPELINE_DEBUG"
# Allocations between collections, by judgement: at Python's default, a large graph is scanned over and over.
YOUNG_OBJECTS = 100_000


class _ToStderr(logging.Handler):
    """A log handler that looks up stderr for each record, since a progress bar replaces the stream."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + as_typed(record.getMessage()), file=sys.stderr, flush=True)


def main() -> NoReturn:
    """Runs the command line and exits with its status."""
    protect_streams()
    signal.signal(signal.SIGTERM, _terminate)  # so that cleanup runs
    log.propagate = False  # a user's script that sets up logging would print each line again
    gc.set_threshold(YOUNG_OBJECTS)
    sys.exit(execute(sys.argv[1:]))


def _terminate(number: int, _: object) -> NoReturn:
    raise Terminated(number)


def execute(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    handler, level = _ToStderr(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        app(list(arguments), prog_name=PROGRAM)
    except SystemExit as stop:
        return int(stop.code or 0)
    except Terminated as stop:
        return stop.exit_status
    except Exception as error:  # status 1 means a failed gate, so nothing else may end with Python's default
        return _reported(error)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


def _reported(error: Exception) -> int:
    if os.environ.get(DEBUG_VARIABLE):
        print(printable_lines("".join(traceback.format_exception(error))), file=sys.stderr)
    if isinstance(error, MemoryError):
        error = MachineError("Out of memory. Use --effort fast, a smaller input size or a larger machine.")
    elif isinstance(error, OSError):
        error = MachineError(f"{one_line(error)}. Check that path, its permissions and the free space.")
    elif not isinstance(error, PipelineError):
        error = MachineError(
            f"Unexpected {one_line(repr(error))}. Please report it, with the output under {DEBUG_VARIABLE}=1."
        )
    print(as_typed(f"error: {error}"), file=sys.stderr)
    return error.exit_status
