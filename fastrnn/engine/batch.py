"""The rows and steps of a pass: their lengths, resets and mask, and how sequences lie in memory."""

from itertools import accumulate

import numpy as np

from fastrnn.engine import checks, memory
from fastrnn.engine.description import Options


class Batch:
    """N rows of up to T steps. Its sequences are (N, T, width), or (1, total, width) if they are packed."""

    lengths: np.ndarray | None = None
    order: np.ndarray | None = None
    offsets: np.ndarray | None = None
    resets: np.ndarray | None = None
    mask: np.ndarray | None = None

    def __init__(self, x: np.ndarray, options: Options) -> None:
        self.N, self.T, _ = x.shape
        self.time_first = options.time_first
        if options.batch_sizes is not None:
            self._unpack(x, options)
        elif options.lengths is not None:
            self.lengths = checks.validate_lengths(options.lengths, self.N, self.T)
            if self.lengths.strides[0]:  # a broadcast length is in order already
                self.order = (-self.lengths).argsort(kind="stable")
        if options.resets is not None:
            self.resets = checks.validate_flags("resets", options.resets, self.N, self.T)
        if options.mask is not None:
            if self.offsets is not None:
                raise ValueError("mask came with a packed sequence; expected one or the other")
            self.mask = checks.validate_flags("mask", options.mask, self.N, self.T)
        self.steps = range(self.T)

    def _unpack(self, x: np.ndarray, options: Options) -> None:
        sizes = np.asarray(options.batch_sizes, np.int64)
        if options.lengths is not None:
            raise ValueError("lengths came with a packed sequence; expected one or the other")
        counts = sizes.ravel().tolist()  # a few NumPy calls would take longer than a short pass
        is_non_increasing = counts == sorted(counts, reverse=True)
        if sizes.ndim != 1 or not is_non_increasing or min(counts, default=0) < 0 or x.shape[:2] != (1, sum(counts)):
            raise ValueError(f"batch_sizes must be non-increasing and sum to {x.shape[1]}; got {sizes}")
        self.N, self.T = max(counts, default=0), len(counts)
        self.offsets = np.array([*accumulate(counts, initial=0)], np.int64)
        self.lengths = (-sizes).searchsorted(np.arange(0, -self.N, -1))

    def get_position(self, t: int) -> int:
        """Where step t begins on a sequence's second axis."""
        return t if self.offsets is None else int(self.offsets[t])

    def get_shape(self, steps: range, width: int) -> tuple[int, int, int]:
        if self.offsets is None:
            return self.N, len(steps), width
        return 1, self.get_position(steps.stop) - self.get_position(steps.start), width

    def count_sequence_bytes(self, width: int, dtype: np.dtype) -> int:
        return (self.N * self.T if self.offsets is None else self.get_position(self.T)) * width * dtype.itemsize

    def slice_steps(self, sequence: np.ndarray | None, steps: range) -> np.ndarray | None:
        """Some steps of a whole sequence."""
        if sequence is None:
            return None
        return sequence[:, self.get_position(steps.start) : self.get_position(steps.stop)]

    def make_allocator(self, steps: range, width: int, dtype: np.dtype) -> memory.Allocator:
        """Allocates uninitialised sequences for some steps."""
        if self.offsets is not None or not self.time_first:
            return memory.make_output_allocator(self.get_shape(steps, width), dtype)
        time_first = memory.make_output_allocator((len(steps), self.N, width), dtype)
        return lambda: time_first().swapaxes(0, 1)

    def repeat_over_steps(self, rows: np.ndarray, steps: range) -> np.ndarray:
        """The sequence that has `rows` (N, width) at each of some steps."""
        if self.offsets is None:
            return np.broadcast_to(rows[:, None], (self.N, len(steps), rows.shape[1]))
        offsets = self.offsets[steps.start : steps.stop + 1]
        return rows[None, np.arange(offsets[0], offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))]
