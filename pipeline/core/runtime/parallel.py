"""Spreading work over this machine's cores, or over a Dask cluster."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pipeline.core.errors import MachineError, PipelineError, one_line
from pipeline.core.samples import Source

T = TypeVar("T")
R = TypeVar("R")
# All five are chosen by judgement.
MAX_THREADS = 4  # bounds memory: each thread holds one batch's activations. Further cores work inside the operators
SLOW_ITEM_SECONDS = 0.01  # a camera of under 100 frames a second
BATCHES_PER_SHARD = 16  # enough work to outweigh a Dask task's overhead
CONNECT_SECONDS = 10  # a running scheduler answers at once
WORKER_SECONDS = 120  # workers may still be starting


class ThreadPool(ThreadPoolExecutor):
    """Runs each task in the context of whoever submitted it, so that its warnings count for that command."""

    def submit(self, work: Callable[..., R], /, *arguments: Any, **options: Any) -> Future[R]:
        return super().submit(copy_context().run, partial(work, *arguments, **options))


def core_count() -> int:
    """Returns the number of cores that this process may use, taking a container's quota into account."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, round(int(quota) / int(period))))
    except (OSError, ValueError):
        return cores


def thread_count() -> int:
    """Returns the number of threads that `in_order` uses."""
    return min(core_count(), MAX_THREADS)


def in_order(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yields `work(item)` in the items' order, computed on threads. Only a few results are held at a time."""
    threads = thread_count()
    with ThreadPool(threads) as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def overlapped(work: Callable[[T], R], items: Iterable[T], is_urgent: Callable[[T], bool]) -> Iterator[R]:
    """As `in_order`, for items that may come from a camera: no result waits while a slow item is awaited.

    An urgent item is worked on by the calling thread, before the next is asked for. If the items end in an error,
    the results before it are still given.
    """
    threads, source = max(thread_count(), 2), iter(items)
    running: deque[Future[R]] = deque()
    with ThreadPool(threads) as pool:
        while True:
            start = time.perf_counter()
            try:
                item = next(source)
            except StopIteration:
                break
            except PipelineError:
                yield from (future.result() for future in running)
                raise
            ahead = 0 if time.perf_counter() - start > SLOW_ITEM_SECONDS else threads
            if is_urgent(item):
                while running:
                    yield running.popleft().result()
                yield work(item)
                continue
            running.append(pool.submit(work, item))
            while len(running) > ahead or (running and running[0].done()):
                yield running.popleft().result()
        yield from (future.result() for future in running)


def single_threaded_blas() -> AbstractContextManager[Any]:
    """Returns a context that limits BLAS to one thread.

    It is for NumPy inside `in_order`, whose threads already fill the cores. Results then don't depend on the core
    count.
    """
    import scipy.linalg  # noqa: F401  (it has a BLAS of its own, which is limited only if it is loaded)
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")


def over_shards(work: Callable[[Source], R], source: Source, scheduler: str | None) -> Iterator[R]:
    """Returns the results in sample order: one for the whole source in this process, or one per shard on a cluster."""
    if scheduler is None:
        return iter([work(source)])
    size = BATCHES_PER_SHARD * len(source.batch(0).samples)
    shards = [source.subset(range(start, min(start + size, len(source)))) for start in range(0, len(source), size)]
    return over_cluster(work, shards, scheduler)


def over_cluster(work: Callable[[T], R], items: Sequence[T], scheduler: str | None) -> Iterator[R]:
    """Yields `work(item)` in the items' order, on Dask if there is a scheduler.

    `work` must then be picklable. A lost worker's items run again.
    """
    if scheduler is None:
        yield from map(work, items)
        return
    with _connect(scheduler) as client:
        from dask import delayed
        from distributed import KilledWorker

        # A task, unlike scattered data, is made again when the worker that held it dies.
        shared = client.compute(delayed(_unwrap)(_Opaque(work)))
        futures = deque(client.submit(_apply, shared, _Opaque(item), pure=False) for item in items)
        try:
            while futures:
                yield futures.popleft().result()
        except KilledWorker as error:
            raise MachineError(f"Dask workers keep dying: {one_line(error)}. Give them more memory.") from error


class _Opaque:
    """Keeps Dask from looking inside a value for tasks of its own."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _unwrap(wrapped: _Opaque) -> Any:
    return wrapped.value


def _apply(work: Callable[[T], R], item: _Opaque) -> R:
    return work(item.value)


def _connect(scheduler: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise MachineError("--scheduler needs Dask. Install trt-pipeline with its `dask` extra.") from error
    try:
        client = Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
        client.wait_for_workers(1, timeout=WORKER_SECONDS)
    except (OSError, ValueError) as error:
        raise MachineError(f"No working Dask cluster at {scheduler}: {one_line(error)}. Check --scheduler.") from error
    return client
