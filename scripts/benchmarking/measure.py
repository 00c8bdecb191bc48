"""Wall time and peak memory of one command, from its start to its exit."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]
HERE = Path(__file__).parent
TRT_PIPELINE = (sys.executable, "-m", "pipeline")
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Failed(Exception):
    """A command gave no result. The message quotes its last line and names its log."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_mb: float  # resident, of the command's largest process
    status: int


def run_logged(command: Command, log: Path, accepted: Container[int] = (0,)) -> Measurement:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as stream:
        start = time.perf_counter()
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stream, stderr=subprocess.STDOUT)
        except OSError as error:
            raise Failed(f"cannot start {command[0]}: {error.strerror}") from error
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    process.returncode = status = os.waitstatus_to_exitcode(wait_status)
    if status not in accepted:
        raise Failed(f"exit {status}: {last_line(log)} ({log})")
    return Measurement(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * RSS_UNIT / 1e6, status)


def last_line(log: Path) -> str:
    return log.read_text("utf-8", "replace").strip().rpartition("\n")[2][:300]


def describe_machine() -> str:
    from pipeline.core.runtime.parallel import core_count

    return f"{core_count()} {platform.machine()} cores, {platform.system()}, Python {platform.python_version()}"
