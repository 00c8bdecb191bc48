"""Progress and warnings: bars on a terminal, plain lines in a log. Library callers get the `pipeline` logger."""

import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from pipeline.core.wording import duration, printable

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

    given: set[str] = field(default_factory=set)
    waiting: dict[str, str] = field(default_factory=dict)  # each with the words by which a summary would tell it


_commands: list[_Warnings] = []  # those in progress; a context variable would not reach their threads
_recordings: ContextVar[tuple[list[str], ...]] = ContextVar("recordings", default=())


def _admit(record: logging.LogRecord) -> bool:
    """Spells out control characters, and drops a warning that the command has already given."""
    record.msg, record.args = printable(record.getMessage()), ()
    if record.levelno < logging.WARNING:
        return True
    _record(record.msg)
    if not _commands:
        return True
    given = _commands[-1].given
    is_new = record.msg not in given
    given.add(record.msg)
    return is_new


log.addFilter(_admit)


def warning_once(command: Command) -> Command:
    """Makes a command give each warning once, however many stages and GPUs meet its cause."""

    @functools.wraps(command)
    def call(*arguments: Any, **options: Any) -> Any:
        warnings, summary = _Warnings(), ""
        _commands.append(warnings)
        try:
            result = command(*arguments, **options)
            if warnings.waiting:
                summary = result.summary()
            return result
        finally:
            for message, words in warnings.waiting.items():
                if printable(words) not in summary:
                    log.warning("%s", message)
            _commands.remove(warnings)

    return cast(Command, call)


def warn_unless_reported(message: str, words: str = "") -> None:
    """Warns when the command ends, unless its summary then holds these words, or the message itself."""
    if _commands:
        _record(message)
        _commands[-1].waiting[message] = words or message
    else:
        log.warning("%s", message)


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yields a list that receives this thread's warnings, so that a reused result can give them again."""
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
