"""A bounded pool of large buffers: the page faults of fresh memory can cost more than the pass that uses it.

Nothing returns a buffer to the pool. The pool keeps a reference to it, and reuses it once the reference count shows
no other holder. A finalizer would be simpler, but Python discards a KeyboardInterrupt that is raised inside one.

The limit therefore covers idle buffers and those in use together. One that is evicted while in use is freed by its last
holder. There is no lock, which a fork or a KeyboardInterrupt could leave held: each dict operation is atomic.
"""

import itertools
from collections.abc import Hashable
from sys import getrefcount
from typing import Any

MAX_ENTRY_COUNT = 128

_clock = itertools.count()


class PoolEntry:
    """The pool's reference to `buffer`, an object that every view of its memory refers to. Equal `key`s are alike."""

    __slots__ = ("buffer", "byte_count", "identifier", "key", "last_use")

    def __init__(self, key: Hashable, buffer: Any, byte_count: int) -> None:
        self.key, self.buffer, self.byte_count = key, buffer, byte_count
        self.identifier = self.last_use = next(_clock)

    def acquire(self) -> Any:
        """Return the buffer if it is idle, and otherwise None.

        The reference is taken before it is counted, so of two threads that race, at most one succeeds.
        """
        buffer = self.buffer
        return buffer if getrefcount(self.buffer) == 3 else None  # the attribute, the local and the argument


_entries: dict[int, PoolEntry] = {}


def acquire(key: Hashable, preferred: int = -1) -> tuple[Any, int]:
    """Return an idle buffer for `key` and its entry's identifier, or (None, -1). Entry `preferred` is tried first."""
    entry = _entries.get(preferred)
    if entry is None or (buffer := entry.acquire()) is None:
        for entry in [*_entries.values()]:
            if entry.key == key and (buffer := entry.acquire()) is not None:
                break
        else:
            return None, -1
    entry.last_use = next(_clock)
    return buffer, entry.identifier


def insert(entry: PoolEntry, byte_limit: int) -> None:
    """Add `entry`, unless it alone exceeds `byte_limit`."""
    if entry.byte_count <= byte_limit:
        _entries[entry.identifier] = entry
        trim(byte_limit)


def remove(entry: PoolEntry) -> None:
    _entries.pop(entry.identifier, None)


def trim(byte_limit: int) -> None:
    """Evict entries until the rest fit `byte_limit`: first idle ones, and of each kind the least recently used."""
    entries = [*_entries.values()]
    excess_bytes, excess_count = sum([e.byte_count for e in entries]) - byte_limit, len(entries) - MAX_ENTRY_COUNT
    if excess_bytes > 0 or excess_count > 0:
        for entry in sorted(entries, key=lambda entry: (entry.acquire() is None, entry.last_use)):
            remove(entry)
            excess_bytes, excess_count = excess_bytes - entry.byte_count, excess_count - 1
            if excess_bytes <= 0 and excess_count <= 0:
                return


def get_idle_bytes() -> int:
    return sum([entry.byte_count for entry in [*_entries.values()] if entry.acquire() is not None])
