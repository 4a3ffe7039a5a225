"""Copying a matrix from any layout to any other."""

from typing import NamedTuple

from fastrnn.codegen.jit import inline_function, native_function
from fastrnn.codegen.tile import transpose
from fastrnn.codegen.values import Matrix
from fastrnn.codegen.vector import get_vector_width
from fastrnn.kernels.rows import MIN_VECTOR_ELEMENTS, ceil_div, set_row


class Copy(NamedTuple):
    """target = source + addend. The addend may be the target, or absent; nothing else may overlap."""

    rows: int
    columns: int
    target: Matrix
    source: Matrix
    addend: Matrix


@inline_function
def copy_any_layout(rows: int, columns: int, target: Matrix, source: Matrix, addend: Matrix) -> None:
    if (not target.is_dense and target.T.is_dense) or (columns < MIN_VECTOR_ELEMENTS and rows > columns):
        rows, columns, target, source, addend = columns, rows, target.T, source.T, addend.T
    if (
        rows >= MIN_VECTOR_ELEMENTS
        and target.is_dense
        and not source.is_dense
        and source.T.is_dense
        and (addend.is_dense or not addend.is_present)
    ):
        side = get_vector_width(target)
        for strip in range(ceil_div(columns, side)):
            # Without an addend, the last strip may overlap the one before, and then needs no masks.
            j = strip * side if addend.is_present else max(0, min(strip * side, columns - side))
            for block in range(ceil_div(rows, side)):
                i = block * side
                transpose(min(side, rows - i), min(side, columns - j), target[i:, j:], addend[i:, j:], source[i:, j:])
    else:
        for i in range(rows):
            set_row(columns, target[i], source[i], addend[i])


@native_function
def copy_matrix(job: Copy) -> None:
    copy_any_layout(job.rows, job.columns, job.target, job.source, job.addend)
