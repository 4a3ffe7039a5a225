"""The two routines that turn the matrix product into a bfloat16 one with float32 sums."""

from fastrnn.codegen.bfloat16 import bfloat16_tiles, pair_across, pair_along
from fastrnn.codegen.jit import inline_function, native_function
from fastrnn.codegen.values import Lanes, Matrix, Row
from fastrnn.codegen.vector import get_vector_width
from fastrnn.codegen.view import allocate_on_stack, broadcast, lanes, make_null_view, make_strided_view
from fastrnn.kernels.gemm.copy import Copy, copy_any_layout
from fastrnn.kernels.gemm.product import Strip
from fastrnn.kernels.rows import ceil_div, vectorize_over_row

SIDE = 64  # of the blocks that go through the stack when the layouts differ
BLOCK_BYTES = SIDE * SIDE * 4


@native_function
def bfloat16_strip(job: Strip) -> None:
    bfloat16_tiles(job.panels, job.tiles, job.rows, job.vectors, job.K, job.C, job.Z, job.A, job.B, job.prefetches)


@vectorize_over_row
def _pair_two_rows(j: Lanes, target: Row, first: Row, second: Row) -> None:
    target[j] = pair_across(first[j], second[j] if second.is_present else broadcast(first, 0))


@inline_function
def _pair(rows: int, columns: int, target: Matrix, source: Matrix) -> None:
    """Both are dense, or both transposes are."""
    if source.is_dense and target.is_dense:
        for i in range(ceil_div(rows, 2)):
            second = source[2 * i + 1] if 2 * i + 1 < rows else make_null_view(source[0])
            _pair_two_rows(columns, target[i], source[2 * i], second)
    else:
        L = get_vector_width(source)
        for j in range(columns):
            for vector in range(ceil_div(rows, 2 * L)):
                i, column = 2 * L * vector, source.T[j]
                pairs = pair_along(column[lanes(i, rows - i)], column[lanes(i + L, rows - i - L)])
                target.T[j, lanes(L * vector, ceil_div(rows - i, 2))] = pairs


@native_function
def pair_rows(job: Copy) -> None:
    """Row i of the target, dense either way, gets rows 2i and 2i + 1 of the source. An odd last row pairs with 0."""
    target, source = job.target, job.source
    if (source.is_dense and target.is_dense) or (source.T.is_dense and target.T.is_dense):
        _pair(job.rows, job.columns, target, source)
        return
    block = make_strided_view(allocate_on_stack(source, BLOCK_BYTES), SIDE, 1)
    block = block if target.is_dense else block.T
    for top in range(ceil_div(job.rows, SIDE)):
        for left in range(ceil_div(job.columns, SIDE)):
            i, j = top * SIDE, left * SIDE
            rows, columns = min(SIDE, job.rows - i), min(SIDE, job.columns - j)
            copy_any_layout(rows, columns, block, source[i:, j:], make_null_view(source))
            _pair(rows, columns, target[i // 2 :, j:], block)
