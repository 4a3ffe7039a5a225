"""A block of the batch: which rows are active at a step, and moving them between the caller's arrays and scratch.

A block holds its rows from longest to shortest, so the active ones always come first.
"""

from fastrnn.codegen.jit import inline_function, outlined_function
from fastrnn.codegen.values import Integers, Matrix, View3D
from fastrnn.codegen.vector import get_vector_width
from fastrnn.codegen.view import make_byte_strided_view, make_null_view
from fastrnn.kernels.gemm.product import copy
from fastrnn.kernels.rows import MIN_VECTOR_ELEMENTS, ceil_div, clear_dense, set_row
from fastrnn.kernels.scan.layout import Block, Span


@inline_function
def select_block_rows(N: int, block_count: int, span: Span, index: int, row_table: Integers) -> tuple[int, int]:
    """The block's `rows` and `first`. Rows with lengths are interleaved, so each block gets long and short ones."""
    size, larger = N // block_count, N % block_count
    rows = size + (index < larger)
    for i in range(rows if span.lengths.is_present else 0):
        row_table[i] = span.order[index + i * block_count] if span.order.is_present else index + i * block_count
    return rows, size * index + min(index, larger)


@inline_function
def get_batch_row(block: Block, i: int) -> int:
    return block.row_table[i] if block.span.lengths.is_present else block.first + i


@inline_function
def get_time(span: Span, step: int) -> int:
    """The time, from the span's start, of the step that runs after `step` others."""
    return span.steps - 1 - step if span.reverse else step


@inline_function
def count_active_rows(block: Block, t: int) -> int:
    rows, span = block.rows, block.span
    if span.lengths.is_present:
        while rows and span.lengths[get_batch_row(block, rows - 1)] <= span.start + t:
            rows -= 1
    return rows


@inline_function
def get_rows_at_time(sequence: View3D, span: Span, t: int) -> Matrix:
    if span.offsets.is_present:
        return sequence[0, span.offsets[span.start + t] - span.offsets[span.start] :]
    return sequence[:, t]


@inline_function
def get_step_bytes(sequence: View3D, span: Span, t: int) -> int:
    """How far the next step to run lies from step t. For a packed sequence in reverse it is an estimate."""
    steps = span.offsets[span.start + t + 1] - span.offsets[span.start + t] if span.offsets.is_present else 1
    return sequence.strides[1] * (-steps if span.reverse else steps)


@outlined_function
def _gather(block: Block, rows: int, width: int, target: Matrix, source: Matrix) -> None:
    """target = the block's first rows of source."""
    for i in range(rows):
        set_row(width, target[i], source[get_batch_row(block, i)], make_null_view(target[i]))


@outlined_function
def scatter(block: Block, rows: int, width: int, target: Matrix, source: Matrix, addend: Matrix) -> None:
    """The block's first rows of target = source, plus the same rows of the addend."""
    for i in range(rows):
        n = get_batch_row(block, i)
        set_row(width, target[n], source[i], addend[n])


@outlined_function
def load_state(block: Block, width: int, state: Matrix, initial: Matrix) -> None:
    """The rows of `state` are padded to whole vectors."""
    if initial.is_present:
        _gather(block, block.rows, width, state, initial)
    else:
        for i in range(block.rows):
            clear_dense(ceil_div(width, get_vector_width(state)) * get_vector_width(state), state[i])


@outlined_function
def _write_step(block: Block, t: int, rows: int, width: int, sequence: View3D, source: Matrix, add: bool) -> None:
    """Write or add the active rows to a dense sequence."""
    target = get_rows_at_time(sequence, block.span, t)
    scatter(block, rows, width, target, source, target if add else make_null_view(target))
    clear_idle_rows(block, rows, width, target)


@outlined_function
def clear_idle_rows(block: Block, rows: int, width: int, target: Matrix) -> None:
    """Zeros for the rows past their length, in one step of a sequence that has room for them."""
    if not block.span.offsets.is_present:
        for i in range(rows, block.rows):
            clear_dense(width, target[get_batch_row(block, i)])


@inline_function
def count_rows_between(block: Block, first_step: int, stop_step: int) -> int:
    """The active rows of some steps."""
    span, steps, count = block.span, stop_step - first_step, 0
    if not span.lengths.is_present:
        return block.rows * steps
    earliest = span.start + (span.steps - stop_step if span.reverse else first_step)
    for i in range(block.rows):
        count += max(0, min(steps, span.lengths[get_batch_row(block, i)] - earliest))
    return count


@inline_function
def _view_by_step(block: Block, first_step: int, chunk: Matrix, sequence: View3D) -> tuple[View3D, View3D]:
    """A chunk of rows that have no lengths, in its buffer and in a sequence, indexed [step, row]."""
    span = block.span
    start = sequence[block.first :, get_time(span, first_step)]
    return (
        make_byte_strided_view(chunk, block.rows * chunk.strides[0], chunk.strides[0], chunk.strides[1]),
        make_byte_strided_view(start, get_step_bytes(sequence, span, 0), start.strides[0], start.strides[1]),
    )


@inline_function
def _swap_outer_axes(view: View3D) -> View3D:
    return make_byte_strided_view(view, view.strides[1], view.strides[0], view.strides[2])


@outlined_function
def _copy_steps(block: Block, steps: int, width: int, target: View3D, source: View3D, add: bool) -> None:
    """A row or a step at a time, whichever takes fewer copies. Inputs too few for a vector go one at a time."""
    count, rows, columns = steps, block.rows, width
    if steps > block.rows:
        count, rows, target, source = rows, count, _swap_outer_axes(target), _swap_outer_axes(source)
    if columns < MIN_VECTOR_ELEMENTS:
        count, rows, columns = columns, count, rows
        target, source = _swap_outer_axes(target).T, _swap_outer_axes(source).T
    for k in range(count):
        copy(block.code.runtime, rows, columns, target[k], source[k], target[k] if add else make_null_view(target[k]))


@outlined_function
def gather_chunk(block: Block, first_step: int, stop_step: int, width: int, target: Matrix, x: View3D) -> None:
    """Copy the active rows of some steps, one step after another."""
    if not block.span.lengths.is_present:
        buffer, sequence = _view_by_step(block, first_step, target, x)
        _copy_steps(block, stop_step - first_step, width, buffer, sequence, False)
        return
    count = 0
    for step in range(first_step, stop_step):
        t = get_time(block.span, step)
        rows = count_active_rows(block, t)
        _gather(block, rows, width, target[count:], get_rows_at_time(x, block.span, t))
        count += rows


@outlined_function
def scatter_chunk(
    block: Block, first_step: int, stop_step: int, width: int, sequence: View3D, source: Matrix, add: bool
) -> None:
    """The reverse of `gather_chunk`, which writes or adds to a dense sequence."""
    if not block.span.lengths.is_present:
        buffer, steps = _view_by_step(block, first_step, source, sequence)
        _copy_steps(block, stop_step - first_step, width, steps, buffer, add)
        return
    for step in range(first_step, stop_step):
        t = get_time(block.span, step)
        rows = count_active_rows(block, t)
        _write_step(block, t, rows, width, sequence, source, add)
        source = source[rows:]


@inline_function
def apply_resets(block: Block, t: int, rows: int, carry: Matrix) -> None:
    """Clear the rows whose state does not reach step t. A reset lies between its step and the one before."""
    span = block.span
    boundary = span.start + t + span.reverse
    for i in range(rows if boundary < block.job.plan.T else 0):
        n = get_batch_row(block, i)
        if span.resets[n, boundary] and (not span.lengths.is_present or boundary < span.lengths[n]):
            clear_dense(block.code.reset_width, carry[i])
