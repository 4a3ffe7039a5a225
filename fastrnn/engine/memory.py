"""The memory budget, the check for available memory, and allocators of arrays."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from fastrnn.codegen.target import CACHE_LINE
from fastrnn.engine import cgroups, pool

DEFAULT_BUDGET = 512_000_000
MIN_POOLED_BYTES = 1 << 17  # below this malloc reuses memory by itself
MIN_POOLED_OUTPUT_SIZE = 1 << 16  # elements
MAX_SIZE_STEP = 1 << 19
MIN_POOL_LIMIT = 64_000_000
MIN_CHECKED_BYTES = 1 << 27  # asking the system costs more than a small pass

SIZE_ADVICE = "use fewer rows or steps"
FORWARD_ADVICE = "use fewer rows or steps, ask for the last step's output only, or lower fastrnn.set_memory_budget"
BACKWARD_ADVICE = "use fewer rows or steps, or do without the gradient of the input"

_budget = DEFAULT_BUDGET

Allocator = Callable[[], np.ndarray]


def get_memory_budget() -> int:
    """The bytes that a forward pass may keep for its backward pass."""
    return _budget


def set_memory_budget(size: int) -> None:
    """Let a forward pass keep up to `size` bytes. A pass that needs more keeps states at intervals and recomputes.

    Idle scratch memory is held to the same size, or 64 MB if that is more.
    """
    global _budget
    if operator.index(size) < 0:
        raise ValueError(f"size is {size}; expected a number of bytes, 0 or more")
    _budget = operator.index(size)
    pool.trim(get_pool_limit())


def get_pool_limit() -> int:
    """The most bytes that the pool refers to."""
    return max(_budget, MIN_POOL_LIMIT)


def _make_pooled_allocator(shape: tuple[int, ...], dtype: np.dtype) -> Allocator:
    """Return a function that allocates arrays from the pool, each starting on a cache line."""
    byte_count = math.prod(shape) * dtype.itemsize
    step = min(1 << byte_count.bit_length() - 4, MAX_SIZE_STEP)  # so that nearby shapes share buffers
    byte_count = -(-byte_count // step) * step + CACHE_LINE
    last_entry = -1, 0  # its identifier, and the byte offset of its first cache line

    def allocate() -> np.ndarray:
        nonlocal last_entry
        last_identifier, offset = last_entry
        buffer, identifier = pool.acquire(byte_count, last_identifier)
        if buffer is None:
            buffer = np.empty(byte_count, np.uint8)  # it owns the memory, so every view keeps it alive
            entry = pool.PoolEntry(byte_count, buffer, byte_count)
            pool.insert(entry, get_pool_limit())
            identifier = entry.identifier
        if identifier != last_identifier:
            offset = -buffer.ctypes.data % CACHE_LINE
            last_entry = identifier, offset
        return np.ndarray(shape, dtype, buffer, offset)

    return allocate


def make_scratch_allocator(count: int, dtype: np.dtype) -> Allocator:
    """Makes uninitialised memory for `count` elements from its first cache line on."""
    if count * dtype.itemsize < MIN_POOLED_BYTES:
        return partial(np.empty, count + CACHE_LINE // dtype.itemsize, dtype)
    return _make_pooled_allocator((count,), dtype)


def make_output_allocator(shape: tuple[int, ...], dtype: np.dtype) -> Allocator:
    """Makes uninitialised arrays for the caller. A large one is aligned, and is pooled once no view is left."""
    if math.prod(shape) < MIN_POOLED_OUTPUT_SIZE:
        return partial(np.empty, shape, dtype)
    return _make_pooled_allocator(shape, dtype)


def allocate_output(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return make_output_allocator(shape, dtype)()


def _get_available_bytes() -> int:
    import psutil

    available = int(min(psutil.virtual_memory().available, cgroups.get_memory_limit()))
    return available + pool.get_idle_bytes()


def check_available_memory(size: int, advice: str) -> None:
    """Refuse now, rather than swap or be killed later."""
    if size >= MIN_CHECKED_BYTES and size > (available := _get_available_bytes()):
        raise MemoryError(f"this pass needs {size / 1e9:,.1f} GB and {available / 1e9:,.1f} GB is available; {advice}")
