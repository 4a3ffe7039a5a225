"""y = x W + b and its gradients, for M rows of D inputs and O outputs. All strides are free.

A wide layer (large O and small D, as for a vocabulary) is bound by the memory traffic of y or dy. It runs in cache
blocks, with rows long enough for the hardware prefetchers, and reads dy once for all three of its products.
"""

from typing import NamedTuple

from fastrnn.codegen.jit import inline_function, native_function, python_entry_point
from fastrnn.codegen.team import Team
from fastrnn.codegen.values import Matrix, Row, View3D
from fastrnn.codegen.view import allocate_on_stack, broadcast_row, make_null_view, make_strided_view
from fastrnn.kernels.gemm.product import Runtime, copy, multiply
from fastrnn.kernels.parallel import parallel_for
from fastrnn.kernels.rows import ceil_div, partition_range

FORWARD_ROWS, FORWARD_COLUMNS = 96, 512
BACKWARD_ROWS, BACKWARD_COLUMNS = 768, 128


class AffineOperands(NamedTuple):
    """Forward overwrites y. Backward takes dy and db for y and b. A wide task gets one column block or more."""

    runtime: Runtime
    task_count: int
    M: int
    D: int
    O: int
    y: Matrix
    x: Matrix
    W: Matrix
    b: Row


class AffineBackwardArguments(NamedTuple):
    """Task k of a wide layer writes its partial sum of dx to `dxs[k]`. `dxs` may be a null view."""

    layer: AffineOperands
    dW: Matrix
    dxs: View3D


@inline_function
def _get_column_range(layer: AffineOperands, task_index: int) -> tuple[int, int]:
    first, stop = partition_range(ceil_div(layer.O, BACKWARD_COLUMNS), layer.task_count, task_index)
    return first * BACKWARD_COLUMNS, min(stop * BACKWARD_COLUMNS, layer.O)


@native_function
def run_wide_forward_task(layer: AffineOperands, task_index: int, team: Team) -> None:
    j, stop = _get_column_range(layer, task_index)
    while j < stop:
        O, W, b = min(FORWARD_COLUMNS, stop - j), layer.W[:, j:], broadcast_row(layer.b[j:])
        for row_block in range(ceil_div(layer.M, FORWARD_ROWS)):
            i = row_block * FORWARD_ROWS
            multiply(
                layer.runtime,
                team,
                1,
                min(FORWARD_ROWS, layer.M - i),
                O,
                layer.D,
                layer.y[i:, j:],
                b,
                layer.x[i:],
                W,
                False,
            )
        j += O


@python_entry_point
def affine_forward(layer: AffineOperands, team: Team, wide_task: int) -> None:
    if wide_task:
        parallel_for(team, wide_task, layer, layer.task_count, 1)
    else:
        multiply(
            layer.runtime,
            team,
            layer.task_count,
            layer.M,
            layer.O,
            layer.D,
            layer.y,
            broadcast_row(layer.b),
            layer.x,
            layer.W,
            False,
        )


@inline_function
def _compute_weight_gradients(
    layer: AffineOperands,
    team: Team,
    threads: int,
    M: int,
    O: int,
    x: Matrix,
    dy: Matrix,
    dW: Matrix,
    db: Row,
    accumulates: bool,
) -> None:
    one, null_view = allocate_on_stack(db, 8), make_null_view(dy)
    one[0] = 1.0
    multiply(layer.runtime, team, threads, layer.D, O, M, dW, dW if accumulates else null_view, x.T, dy, False)
    multiply(
        layer.runtime,
        team,
        threads,
        1,
        O,
        M,
        broadcast_row(db),
        broadcast_row(db) if accumulates else null_view,
        make_strided_view(one, 0, 0),
        dy,
        False,
    )


@native_function
def run_wide_backward_task(arguments: AffineBackwardArguments, task_index: int, team: Team) -> None:
    layer = arguments.layer
    first, stop = _get_column_range(layer, task_index)
    for row_block in range(ceil_div(layer.M, BACKWARD_ROWS)):
        i, j = row_block * BACKWARD_ROWS, first
        M, dx = min(BACKWARD_ROWS, layer.M - i), arguments.dxs[task_index, i:]
        while j < stop:
            O, dy = min(BACKWARD_COLUMNS, stop - j), layer.y[i:, j:]
            _compute_weight_gradients(layer, team, 1, M, O, layer.x[i:], dy, arguments.dW[:, j:], layer.b[j:], i > 0)
            if dx.is_present:
                multiply(
                    layer.runtime,
                    team,
                    1,
                    M,
                    layer.D,
                    O,
                    dx,
                    dx if j > first else make_null_view(dx),
                    dy,
                    layer.W[:, j:].T,
                    False,
                )
            j += O


@python_entry_point
def affine_backward(arguments: AffineBackwardArguments, dx: Matrix, team: Team, wide_task: int) -> None:
    """Overwrite dW, db and, unless it is a null view, dx."""
    layer = arguments.layer
    if wide_task:
        parallel_for(team, wide_task, arguments, layer.task_count, 1)
        for task_index in range(layer.task_count if dx.is_present else 0):
            copy(
                layer.runtime, layer.M, layer.D, dx, arguments.dxs[task_index], dx if task_index else make_null_view(dx)
            )
    else:
        _compute_weight_gradients(
            layer, team, layer.task_count, layer.M, layer.O, layer.x, layer.y, arguments.dW, layer.b, False
        )
        if dx.is_present:
            multiply(
                layer.runtime,
                team,
                layer.task_count,
                layer.M,
                layer.D,
                layer.O,
                dx,
                make_null_view(dx),
                layer.y,
                layer.W.T,
                False,
            )
