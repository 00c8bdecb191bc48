"""Keeping what a model computed from a feed in a temporary file, so that it is computed once."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128

from pipeline.core.graph.model import hash_arrays
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays
from pipeline.data.arrays.files import Spool, StoredArray

CACHED_BYTES = 2 << 30  # a chosen disk budget; what doesn't fit is computed again


class ArrayCache:
    """Named arrays by key. Safe to use from several threads. A pickled copy is empty."""

    def __init__(self, most_bytes: float = CACHED_BYTES) -> None:
        self._most_bytes, self._size, self._lock = most_bytes, 0, threading.Lock()
        self.is_closed = False  # it takes no more: it is full, or nothing more would be read again
        self._stored: dict[Hashable, dict[str, StoredArray]] = {}
        self._idle: list[Spool] = []  # a file for each thread that writes at once, so that none waits

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayCache, (self._most_bytes,)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._stored

    def keep(self, key: Hashable, arrays: Arrays) -> None:
        """Stores the arrays, if all are plain tensors and there is room."""
        if not all(isinstance(array, np.ndarray) and not array.dtype.hasobject for array in arrays.values()):
            return
        size = sum(array.nbytes for array in arrays.values())
        with self._lock:
            if self._size + size > self._most_bytes:
                self.is_closed = True
            if self.is_closed or key in self._stored:
                return
            self._size += size
            spool = self._idle.pop() if self._idle else Spool("the model's results")
        self._stored[key] = {name: spool.keep(array) for name, array in arrays.items()}
        self._idle.append(spool)

    def read(self, key: Hashable, names: Iterable[str] | None = None) -> Arrays:
        """Returns the named arrays, or all."""
        stored = self._stored[key]
        return {name: stored[name].read() for name in (stored if names is None else names)}


class CachedRunner:
    """A runner that runs each distinct feed once, as far as the cache has room."""

    def __init__(self, runner: Runner) -> None:
        self.label, self.cache, self._runner = runner.label, ArrayCache(), runner

    def keep(self, feed: Arrays, outputs: Arrays) -> None:
        """Records outputs that were computed elsewhere."""
        self.cache.keep(_key(feed), outputs)

    def infer(self, feed: Arrays, names: Iterable[str] | None = None) -> Arrays:
        """Returns the named outputs, or all."""
        key = _key(feed)
        if key in self.cache:
            return self.cache.read(key, names)
        outputs = self._runner.infer(feed)
        self.cache.keep(key, outputs)
        if names is None:
            return outputs
        return {name: outputs[name] for name in names}


def _key(feed: Arrays) -> str:
    # SHA-256 of an image would take a twentieth of a small model's own time, and this key is never stored.
    return hash_arrays(feed, algorithm=xxh3_128)
