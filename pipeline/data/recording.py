"""Keeping what a model computed from a feed in a temporary file, so that it is computed once."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from pipeline.core.graph.model import hash_arrays
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays
from pipeline.data.arrays.files import Spool, StoredArray

RECORDED_BYTES = 2 << 30  # a chosen disk budget; what doesn't fit is computed again


class Recording:
    """Named arrays by key. Safe to use from several threads. A pickled copy is empty."""

    def __init__(self, most_bytes: float = RECORDED_BYTES) -> None:
        self._most_bytes, self._size, self._lock = most_bytes, 0, threading.Lock()
        self._stored: dict[Hashable, dict[str, StoredArray]] = {}
        self._idle: list[Spool] = []  # a file for each thread that writes at once, so that none waits

    def __reduce__(self) -> tuple[Any, ...]:
        return Recording, (self._most_bytes,)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._stored

    def keep(self, key: Hashable, arrays: Arrays) -> None:
        """Stores the arrays, if all are plain tensors and there is room."""
        if not all(isinstance(array, np.ndarray) and not array.dtype.hasobject for array in arrays.values()):
            return
        size = sum(array.nbytes for array in arrays.values())
        with self._lock:
            if key in self._stored or self._size + size > self._most_bytes:
                return
            self._size += size
            spool = self._idle.pop() if self._idle else Spool("the model's results")
        self._stored[key] = {name: spool.keep(array) for name, array in arrays.items()}
        self._idle.append(spool)

    def read(self, key: Hashable, names: Iterable[str] | None = None) -> Arrays:
        """Returns the named arrays, or all."""
        stored = self._stored[key]
        return {name: stored[name].read() for name in (stored if names is None else names)}


class RecordedRunner:
    """A runner that runs each distinct feed once."""

    def __init__(self, runner: Runner) -> None:
        self.label, self._runner, self._recording = runner.label, runner, Recording()

    def keep(self, feed: Arrays, outputs: Arrays) -> None:
        """Records outputs that were computed elsewhere."""
        self._recording.keep(hash_arrays(feed), outputs)

    def infer(self, feed: Arrays, names: Iterable[str] | None = None) -> Arrays:
        """Returns the named outputs, or all."""
        key = hash_arrays(feed)
        if key in self._recording:
            return self._recording.read(key, names)
        outputs = self._runner.infer(feed)
        self._recording.keep(key, outputs)
        return outputs if names is None else {name: outputs[name] for name in names}


class PrefetchingRunner:
    """A runner that can be given feeds ahead of time, while the machine waits for something else."""

    def __init__(self, runner: Runner) -> None:
        self.label, self._runner, self._recording = runner.label, runner, Recording()
        self._waiting: set[str] = set()

    def prefetch(self, feed: Arrays) -> bool:
        """Runs a feed for a later `infer`, and returns whether there was room for its outputs."""
        key = hash_arrays(feed)
        self._recording.keep(key, self._runner.infer(feed))
        if key in self._recording:
            self._waiting.add(key)
        return key in self._recording

    def infer(self, feed: Arrays) -> Arrays:
        if self._waiting and (key := hash_arrays(feed)) in self._waiting:
            self._waiting.discard(key)
            return self._recording.read(key)
        return self._runner.infer(feed)
