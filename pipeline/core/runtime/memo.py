"""Remembering measurements by what they read, so that a later run repeats only those whose inputs changed."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from pipeline.core.samples import Arrays

T = TypeVar("T")


class CacheEntry(NamedTuple):
    """A result, as JSON values and arrays."""

    value: Any
    arrays: Arrays


class Memo:
    """Remembers nothing; the output folder's `Store` overrides `load` and `store`.

    `kind` names a measurement in summaries. `key` is JSON-like, and must cover all that the measurement reads.
    """

    def load(self, kind: str, key: object) -> CacheEntry | None:
        """Returns the stored result, if there is one."""
        return None

    def store(self, kind: str, key: object, result: CacheEntry) -> None:
        """Stores a result."""

    def value(self, kind: str, key: object, measure: Callable[[], Any]) -> Any:
        """Returns the stored JSON value, or measures and stores it."""
        if (known := self.load(kind, key)) is None:
            known = CacheEntry(measure(), {})
            self.store(kind, key, known)
        return known.value

    def many(
        self, kind: str, keys: Mapping[T, object], measure: Callable[[list[T]], Iterable[tuple[T, CacheEntry]]]
    ) -> dict[T, CacheEntry]:
        """Returns each item's result, in order. `measure` gets those that are missing, and each is stored at once."""
        results = {}
        for item, key in keys.items():
            if known := self.load(kind, key):
                results[item] = known
        if missing := [item for item in keys if item not in results]:
            for item, result in measure(missing):
                self.store(kind, keys[item], result)
                results[item] = result
        return {item: results[item] for item in keys}
