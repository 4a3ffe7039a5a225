"""Buffers that detect a kernel's uninitialised reads and out-of-bounds writes."""

import contextlib
import math
from functools import partial
from unittest import mock

import numpy as np

from fastrnn.codegen.target import CACHE_LINE
from fastrnn.engine import memory
from fastrnn.layers import affine

MARGIN = 96  # elements on each side
GUARD = -7.25e30


class Guards:
    """Allocates NaN-filled arrays between guard values."""

    def __init__(self):
        self.margins = []

    def allocate_array(self, shape, dtype):
        size = math.prod(shape)
        buffer = np.full(size + 2 * MARGIN, GUARD, dtype)
        buffer[MARGIN : MARGIN + size] = np.nan
        self.margins += [buffer[:MARGIN], buffer[MARGIN + size :]]
        return buffer[MARGIN : MARGIN + size].reshape(shape)

    def allocate_scratch(self, count, dtype):
        """Exactly `count` elements from a cache line, where the real pool would round up."""
        buffer = self.allocate_array((count + CACHE_LINE,), dtype)
        offset = -buffer.ctypes.data % CACHE_LINE // dtype.itemsize
        for margin in buffer[:offset], buffer[offset + count :]:
            margin[:] = GUARD
            self.margins.append(margin)
        return buffer[offset : offset + count]

    def check(self):
        assert all((margin == margin.dtype.type(GUARD)).all() for margin in self.margins), "a guard was overwritten"


@contextlib.contextmanager
def guarded_memory():
    """Give the engine guarded buffers, and check them afterwards."""
    guards = Guards()
    affine._make_plan.cache_clear()  # its plans hold allocators
    with mock.patch.multiple(
        memory,
        make_scratch_allocator=partial(partial, guards.allocate_scratch),
        make_output_allocator=partial(partial, guards.allocate_array),
    ):
        yield guards
    affine._make_plan.cache_clear()
    guards.check()
