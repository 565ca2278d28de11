"""An in-memory cache with a size limit."""

from collections.abc import Hashable


class ByteLimitedCache[Key: Hashable, Value]:
    """Stores the first entries that fit in `max_bytes`. Not thread-safe.

    Nothing is evicted: callers scan their samples in order repeatedly, and under that access
    pattern an LRU cache that is smaller than the data has no hits.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._remaining_bytes = max_bytes
        self._entries: dict[Key, tuple[Value, int]] = {}

    def get(self, key: Key) -> Value | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: Key, value: Value, byte_count: int) -> None:
        """Store `value` if it fits. An earlier entry for `key` is removed in either case."""
        if key in self._entries:
            self._remaining_bytes += self._entries.pop(key)[1]
        if byte_count <= self._remaining_bytes:
            self._entries[key] = value, byte_count
            self._remaining_bytes -= byte_count

    def clear(self) -> None:
        self._entries.clear()
        self._remaining_bytes = self._max_bytes
