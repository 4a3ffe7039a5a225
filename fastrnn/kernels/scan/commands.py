"""One thread's share of a stage of commands, and of a chunk's weight gradients."""

from typing import NamedTuple

from fastrnn.codegen.jit import inline_function, native_function
from fastrnn.codegen.record import call_address, get_address
from fastrnn.codegen.target import CACHE_LINE
from fastrnn.codegen.team import Team
from fastrnn.codegen.values import Integers
from fastrnn.codegen.view import broadcast_row, get_row_at_address, make_null_view, make_strided_view, prefetch_to_write
from fastrnn.kernels.gemm.product import MR, PrefetchRange, copy, multiply, multiply_packed
from fastrnn.kernels.gemm.zeros import count_finite_rows, count_zero_rows
from fastrnn.kernels.rows import ceil_div
from fastrnn.kernels.scan.frames import (
    IS_EDGE,
    PREFETCH_ADDRESS,
    PREFETCH_BYTES,
    ROWS,
    advance_frame,
    get_columns,
    get_space,
)
from fastrnn.kernels.scan.layout import AFTER_PHASE, CHUNK, TAPE, Block, Command
from fastrnn.kernels.scan.weights import get_weight_block

SHARED_LOOKAHEAD_ROWS = 16  # about as many as pass while a core on another chiplet answers


class Stage(NamedTuple):
    """If there is a `previous_frame`, the last stage of that step runs first. Only one thread can repeat a stage."""

    block: Block
    number: int
    frame: Integers
    previous_frame: Integers
    step_count: int


class ChunkGradients(NamedTuple):
    block: Block
    frame: Integers
    has_first_step: bool
    is_first: bool  # of the chunks of the row partition


@inline_function
def _run_product(block: Block, team: Team, command: Command, frame: Integers) -> None:
    runtime, weight, rows = block.code.runtime, command.weight, frame[ROWS]
    C, Z = get_columns(block, frame, command.result), get_columns(block, frame, command.addend)
    A, M = get_columns(block, frame, command.operand), rows
    if frame[IS_EDGE] and command.is_edge_optional:
        if block.code.is_backward:
            return
        # One row shows whether the weight is finite. A single tile of rows would save too little.
        M = 1 if rows > MR and count_zero_rows(rows, weight.K, A) == rows else rows
    while True:
        if weight.packed >= 0:
            start = broadcast_row(get_row_at_address(block.scratch, frame[PREFETCH_ADDRESS]))
            prefetch = PrefetchRange(start, frame[PREFETCH_BYTES] * command.prefetches_tape)
            B = broadcast_row(block.packed[weight.packed :])
            multiply_packed(runtime, M, weight.N, weight.K, C, Z, A, B, prefetch)
        else:
            multiply(runtime, team, 1, M, weight.N, weight.K, C, Z, A, get_weight_block(block.job, weight), False)
        if rows == M:
            return
        if count_finite_rows(1, weight.N, C):
            copy(runtime, rows, weight.N, C, Z, make_null_view(Z))
            return
        M = rows


@inline_function
def _prefetch_shared_row(block: Block, frame: Integers) -> None:
    """With `overlaps`, the other thread has last read the rows that this one writes. Fetch one with write intent."""
    space, distance = (CHUNK, -SHARED_LOOKAHEAD_ROWS) if block.code.is_backward else (TAPE, SHARED_LOOKAHEAD_ROWS)
    row = get_space(block, frame, space)[distance]
    for k in range(ceil_div(block.code.strides[space] * row.itemsize, CACHE_LINE)):
        prefetch_to_write(row[k * CACHE_LINE // row.itemsize :])


@native_function
def run_stage(stage: Stage, partition_index: int, team: Team) -> None:
    block, code = stage.block, stage.block.code
    partition, is_previous = code.partitions[partition_index], stage.previous_frame.is_present
    for remaining in range(stage.step_count + is_previous - 1, -1, -1):
        frame = stage.previous_frame if is_previous else stage.frame
        index = code.phase_starts[AFTER_PHASE] - 1 if is_previous else stage.number
        for k in range(partition.stage_starts[index], partition.stage_starts[index + 1]):
            command = partition.commands[k]
            if command.function:
                call_address(command.function, get_address(command.words), get_address(frame))
            else:
                _run_product(block, team, command, frame)
        if remaining and not is_previous:
            advance_frame(block, frame)
            if block.job.plan.group_size > code.partition_count:
                _prefetch_shared_row(block, frame)
        is_previous = False


@native_function
def accumulate_gradients(task: ChunkGradients, partition_index: int, team: Team) -> None:
    """The first chunk of a row partition overwrites its totals."""
    block, job, frame = task.block, task.block.job, task.frame
    partition, rows = block.code.partitions[partition_index], frame[ROWS]
    for index in range(partition.accumulation_count):
        accumulation = partition.accumulations[index]
        gradient, A = accumulation.gradient, make_strided_view(block.scratch[job.plan.one :], 0, 0)
        if accumulation.operand.space >= 0:
            A = get_columns(block, frame, accumulation.operand)
        B, adds = get_columns(block, frame, accumulation.cotangent), not (task.is_first and gradient.is_first)
        if gradient.total >= 0:
            C = make_strided_view(block.totals[gradient.total :], gradient.total_stride, 1)
        else:
            C, adds = job.gradients[gradient.source][:, gradient.first_column :], adds or job.adds_gradients != 0
        skipped = 0
        if task.has_first_step and accumulation.has_carry_operand:  # one row stays, since C may have to be cleared
            skipped = count_finite_rows(count_zero_rows(rows - 1, gradient.K, A), accumulation.cotangent.width, B)
        Z, K = C if adds else make_null_view(C), rows - skipped
        multiply(block.code.runtime, team, 1, gradient.K, gradient.N, K, C, Z, A[skipped:].T, B[skipped:], False)
