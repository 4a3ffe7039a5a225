"""Protecting a pass that recomputes from changes to the caller's input between forward and backward."""

import zlib
from collections.abc import Iterable

import numpy as np

from fastrnn.engine import checks, memory
from fastrnn.engine.batch import Batch


class InputSnapshot:
    """A copy of x if that takes at most `byte_limit` bytes, and otherwise a checksum of each of its `spans`."""

    def __init__(self, x: np.ndarray, batch: Batch, spans: Iterable[range], byte_limit: int) -> None:
        self._batch, self._copy = batch, None
        self._checksums: dict[range, int] = {}
        source = checks.remove_broadcast(x)
        if source.nbytes <= byte_limit:
            copy = memory.allocate_output(source.shape, source.dtype)
            copy[...] = source
            self._copy = np.broadcast_to(copy, x.shape)
        else:
            self._checksums = {steps: self._compute_checksum(x, steps) for steps in spans}

    def _compute_checksum(self, x: np.ndarray, steps: range) -> int:
        span = x[:, self._batch.get_position(steps.start) : self._batch.get_position(steps.stop)]
        return zlib.crc32(np.ascontiguousarray(checks.remove_broadcast(span)).data)

    def restore(self, x: np.ndarray) -> np.ndarray:
        """Return the values that x had in the forward pass. Raise RuntimeError if they are lost."""
        for steps, checksum in self._checksums.items():
            if self._compute_checksum(x, steps) != checksum:
                raise RuntimeError(
                    f"xs was modified between forward and backward, in steps {steps.start} to {steps.stop - 1}, and "
                    "a copy did not fit the memory budget; leave xs unchanged, or raise fastrnn.set_memory_budget"
                )
        return x if self._copy is None else self._copy
