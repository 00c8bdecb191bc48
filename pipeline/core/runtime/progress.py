"""Warnings, progress and each stage's time.

Progress is a bar on a terminal, and plain lines in a log. Library callers get the `pipeline` logger.
"""

import functools
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from pipeline.core.wording import counted, duration, printable

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., Any])
log = logging.getLogger("pipeline")
# All by judgement.
SECONDS_BETWEEN_LINES = 15  # shows progress without flooding a CI log
SECONDS_BEFORE_ESTIMATE = 3
ITEMS_BEFORE_ESTIMATE = 12  # workers finish items in bursts
STEADY_PACE = 1.3  # the most that two successive paces may differ by, as a ratio
_one_bar = threading.Lock()


@dataclass(eq=False)
class _Warnings:
    """What one command has warned of, and the warnings that wait for its summary."""

    given: dict[str, logging.LogRecord] = field(default_factory=dict)
    waiting: dict[str, str] = field(default_factory=dict)  # each with the words by which a summary would tell it


# Both reach the threads of a `ThreadPool`.
_command: ContextVar[_Warnings | None] = ContextVar("command", default=None)
_recordings: ContextVar[tuple[list[str], ...]] = ContextVar("recordings", default=())


def _admit(record: logging.LogRecord) -> bool:
    """Spells out control characters, and drops a warning that the command has already given."""
    record.msg, record.args = printable(record.getMessage()), ()
    if record.levelno < logging.WARNING:
        return True
    if not getattr(record, "of_this_run_only", False):
        _record(record.msg)
    warnings = _command.get()
    if warnings is None:
        return True
    return warnings.given.setdefault(record.msg, record) is record  # in one step, as threads may race


log.addFilter(_admit)


def warning_once(command: Command) -> Command:
    """Makes a command give each warning once, however many stages and GPUs meet its cause."""

    @functools.wraps(command)
    def call(*arguments: Any, **options: Any) -> Any:
        warnings, summary = _Warnings(), ""
        token = _command.set(warnings)
        try:
            result = command(*arguments, **options)
            if warnings.waiting:
                summary = result.summary()
            return result
        finally:
            for message, words in warnings.waiting.items():
                if printable(words) not in summary:
                    log.warning("%s", message)
            _command.reset(token)

    return cast(Command, call)


def warn_unless_reported(message: str, words: str = "") -> None:
    """Warns when the command ends, unless its summary then holds these words, or the message itself."""
    warnings = _command.get()
    if warnings:
        _record(message)
        warnings.waiting[message] = words or message
    else:
        log.warning("%s", message)


def warn_of_this_run(message: str) -> None:
    """Warns of something that no result depends on, so that a reused result does not repeat the warning."""
    log.warning("%s", message, extra={"of_this_run_only": True})


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yields a list that receives the block's warnings, so that a reused result can give them again."""
    messages: list[str] = []
    token = _recordings.set((*_recordings.get(), messages))
    try:
        yield messages
    finally:
        _recordings.reset(token)


def _record(message: str) -> None:
    for messages in _recordings.get():
        messages.append(message)


def track(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yields the items and reports how far along they are."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if on_terminal and log.isEnabledFor(logging.INFO) and _one_bar.acquire(blocking=False):
        try:
            yield from _with_bar(items, label, total)
        finally:
            _one_bar.release()
        return
    last_line, finished = time.monotonic(), []
    for item in items:
        yield item
        finished.append(time.monotonic())
        if finished[-1] - last_line > SECONDS_BETWEEN_LINES:
            last_line = finished[-1]
            log.info("%s: %s", label, how_far(finished, total))


def _with_bar(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}"))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task, finished = bar.add_task(label, total=total, state=""), []
        for item in items:
            yield item
            finished.append(time.monotonic())
            bar.update(task, advance=1, state=how_far(finished, total))


def how_far(finished: Sequence[float], total: int) -> str:
    """Returns the count of items done at these times, and the time left once the pace is steady.

    The first third of the items pays for starting up, so the pace is that of the other two, if they agree.
    """
    done, third = len(finished), len(finished) // 3
    count = f"{done} of {total}"
    if done < ITEMS_BEFORE_ESTIMATE:
        return count
    start, middle, end = finished[-1 - 2 * third], finished[-1 - third], finished[-1]
    quicker, slower = sorted((middle - start, end - middle))
    if end - start < SECONDS_BEFORE_ESTIMATE or slower > STEADY_PACE * quicker:
        return count
    return f"{count}, about {duration((end - start) / (2 * third) * (total - done))} left"


@dataclass
class StageTimes:
    """The wall time of each stage, and the earlier results that were used again.

    They are shown in summaries and never stored, so that files are reproducible.
    """

    seconds: dict[str, float] = field(default_factory=dict, compare=False)
    overlapped: set[str] = field(default_factory=set, compare=False)  # stages that ran beside another
    reused_stages: list[str] = field(default_factory=list, compare=False)
    reused_measurements: Counter[str] = field(default_factory=Counter, compare=False)

    @contextmanager
    def of(self, stage: str, within: str | None = None) -> Iterator[None]:
        """Adds the block's time to a stage, and takes it from the stage that it runs `within`."""
        start = time.monotonic()
        try:
            yield
        finally:
            spent = time.monotonic() - start
            self.seconds[stage] = self.seconds.get(stage, 0) + spent
            if within:
                self.seconds[within] = self.seconds.get(within, 0) - spent

    def facts(self) -> list[tuple[str, str]]:
        """Returns the (label, text) lines of a summary."""
        stages = []
        for stage, seconds in self.seconds.items():
            remark = " (meanwhile)" if stage in self.overlapped else ""
            stages.append(f"{stage} {duration(seconds)}{remark}")
        reused = [counted(count, kind) for kind, count in self.reused_measurements.items()]
        reused += dict.fromkeys(self.reused_stages)
        return [(label, ", ".join(parts)) for label, parts in (("Took", stages), ("Reused", reused)) if parts]
