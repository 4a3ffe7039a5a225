"""Offsets and row strides of the time loop's buffers. They count elements."""

import functools

import numpy as np

from fastrnn.codegen.target import CACHE_LINE, TILE
from fastrnn.graph.pipeline import CompiledStep, TapeFormat
from fastrnn.kernels.rows import ceil_div


def count_lanes(dtype: np.dtype) -> int:
    return TILE.vector_bytes // dtype.itemsize


class AlignedAllocator:
    """Allocates offsets that are aligned to cache lines."""

    def __init__(self, dtype: np.dtype) -> None:
        self.line, self.lanes, self.size = CACHE_LINE // dtype.itemsize, count_lanes(dtype), 0

    def round_up(self, count: int) -> int:
        return ceil_div(count, self.line) * self.line

    def round_up_to_vector(self, count: int) -> int:
        return ceil_div(count, self.lanes) * self.lanes

    def get_stride(self, width: int) -> int:
        """An odd number of lines, so that a column maps to all cache sets. Short rows need no padding."""
        return self.round_up_to_vector(width) if width < 2 * self.line else (ceil_div(width, self.line) | 1) * self.line

    def get_input_stride(self, width: int) -> int:
        """It has room for a column of ones."""
        return width + 1 if width < self.lanes else self.get_stride(width + 1)

    def allocate(self, count: int) -> int:
        offset, self.size = self.size, self.size + self.round_up(count)
        return offset


class TapeStrides:
    """The tape of `kernels/scan/layout.py`. `input_offsets` has the kept inputs, by position."""

    def __init__(self, step: CompiledStep, tape_format: TapeFormat, dtype: np.dtype, keeps_inputs: bool) -> None:
        allocator, tape = AlignedAllocator(dtype), step.lay_out_tape(tape_format)
        self.format, self.saves_ahead, self._margin = tape_format, tape.saves_ahead, allocator.lanes
        self.row_stride = self.row_size = allocator.get_stride(tape.width)
        self.input_offsets: dict[int, int] = {}
        for leaf in tape.inputs if keeps_inputs else ():
            self.input_offsets[leaf.attribute] = self.row_size
            self.row_size += allocator.get_input_stride(leaf.width)

    def get_size(self, N: int, step_count: int) -> int:
        """A product's loads may reach one vector past the columns that it uses."""
        return N * (step_count * self.row_size + self.saves_ahead * self.row_stride) + self._margin


@functools.lru_cache(maxsize=1024)
def get_tape_strides(step: CompiledStep, dtype: np.dtype, may_save_ahead: bool, keeps_inputs: bool) -> TapeStrides:
    return TapeStrides(step, TapeFormat(count_lanes(dtype), may_save_ahead), dtype, keeps_inputs)
