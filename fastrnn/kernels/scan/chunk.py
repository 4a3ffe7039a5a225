"""One chunk of one block, as its group's first thread runs it: the sequences, the phases and the loop over steps.

A step reads its carry from its own rows of CARRY and writes the next step's. Where the active rows change, or the
next step's lie in another chunk's memory, the carry goes through the block's own, which has the idle rows too.
"""

from typing import NamedTuple

from fastrnn.codegen.jit import inline_function, native_function, outlined_function
from fastrnn.codegen.record import get_address, record
from fastrnn.codegen.team import Team
from fastrnn.codegen.values import Integers, Matrix, View3D
from fastrnn.codegen.view import align_view, broadcast_row, make_null_view, make_strided_view
from fastrnn.kernels.gemm.product import copy
from fastrnn.kernels.parallel import parallel_for
from fastrnn.kernels.scan.block import (
    apply_resets,
    clear_idle_rows,
    count_active_rows,
    count_rows_between,
    gather_chunk,
    get_rows_at_time,
    get_step_bytes,
    get_time,
    scatter_chunk,
)
from fastrnn.kernels.scan.clock import BACKWARD, INPUT_PRODUCT, RECURRENCE, WEIGHT_GRADIENTS, record_phase_time
from fastrnn.kernels.scan.commands import ChunkGradients, Stage
from fastrnn.kernels.scan.frames import (
    IS_EDGE,
    PREFETCH_ADDRESS,
    PREFETCH_BYTES,
    ROWS,
    get_chunk_memory,
    get_frame,
    get_space,
    set_row_table,
    set_space,
)
from fastrnn.kernels.scan.layout import (
    AFTER_PHASE,
    BEFORE_PHASE,
    CARRY,
    INPUT,
    NEXT_CARRY,
    NEXT_TAPE,
    RESULT,
    SEQUENCES,
    STEP,
    STEP_PHASE,
    TAPE,
    VECTORS,
    Block,
    Job,
    SequenceBuffer,
)

# Steps of few rows pass sooner than memory answers. On Zen 5, 16 steps ahead gains a sixth for one row of an RNN.
PREFETCH_STEPS = (16, 4, 2)  # for up to 2 rows, up to 11, and more


class Chunk(NamedTuple):
    """With `overlaps`, a final call has number -1, and only has chunk 0 to finish."""

    block: Block
    number: int
    clock: Integers


@inline_function
def _get_array(job: Job, sequence: SequenceBuffer) -> View3D:
    arrays = job.inputs if sequence.role == INPUT else job.results if sequence.role == RESULT else job.doutputs
    return arrays[sequence.position]


@inline_function
def _is_direct(job: Job, sequence: SequenceBuffer) -> bool:
    """Whether the steps use the caller's array."""
    is_added = sequence.role == RESULT and job.adds_results
    return sequence.may_be_direct != 0 and _get_array(job, sequence).is_dense and not is_added


@inline_function
def _set_chunk_frame(block: Block, chunk: int, first_step: int, stop_step: int) -> Integers:
    job, plan, code, step_count = block.job, block.job.plan, block.code, block.span.steps
    frame, memory = get_frame(block, chunk, 0), get_chunk_memory(block, chunk)
    frame[ROWS], frame[IS_EDGE], frame[PREFETCH_BYTES] = count_rows_between(block, first_step, stop_step), 0, 0
    set_space(frame, VECTORS, broadcast_row(block.packed), 0, 0)
    for space in range(STEP, SEQUENCES + code.sequence_count):
        set_space(frame, space, make_strided_view(memory[plan.offsets[space] :], code.strides[space], 1), 0, 0)
    if not code.keeps_chunk_carry:  # all chunks use the same two steps of rows
        set_space(
            frame,
            CARRY,
            make_strided_view(get_chunk_memory(block, 0)[plan.offsets[CARRY] :], code.strides[CARRY], 1),
            0,
            0,
        )
    if job.tape.is_present:
        tape, first = align_view(job.tape), block.first * step_count + count_rows_between(block, 0, first_step)
        rows = make_strided_view(tape, code.strides[TAPE], 1)[first + block.first * code.saves_ahead :]
        set_space(frame, TAPE, rows, 0, 0)
        set_space(frame, NEXT_TAPE, rows[block.rows :], 0, 0)
        if not code.is_backward:
            set_space(frame, CARRY, rows, 0, 0)
        inputs = tape[plan.N * code.saves_ahead * code.strides[TAPE] :]
        for index in range(code.sequence_count):
            offset, stride = code.sequences[index].tape_offset, code.strides[SEQUENCES + index]
            if offset >= 0:
                rows = make_strided_view(inputs[plan.N * step_count * offset :], stride, 1)[first:]
                set_space(frame, SEQUENCES + index, rows, 0, 0)
    return frame


@outlined_function
def _gather_sequences(block: Block, frame: Integers, first_step: int, stop_step: int, is_late: bool) -> None:
    job, code = block.job, block.code
    for index in range(code.sequence_count):
        sequence, buffer = code.sequences[index], get_space(block, frame, SEQUENCES + index)
        is_on_tape = code.is_backward and sequence.tape_offset >= 0
        if sequence.role != RESULT and sequence.is_late == is_late and not (is_on_tape or _is_direct(job, sequence)):
            gather_chunk(block, first_step, stop_step, sequence.width, buffer, _get_array(job, sequence))
            for i in range(frame[ROWS] if sequence.has_ones else 0):
                buffer[i, sequence.width] = 1


@inline_function
def _run_stage(block: Block, team: Team, index: int, frame: Integers, previous_frame: Integers, count: int) -> None:
    code, stage = block.code, record(Stage(block, index, frame, previous_frame, count))
    parallel_for(team, code.functions.run_stage, stage, code.partition_count, 1)


@outlined_function
def _run_phase(block: Block, team: Team, phase: int, frame: Integers) -> None:
    for index in range(block.code.phase_starts[phase], block.code.phase_starts[phase + 1] if frame[ROWS] else 0):
        _run_stage(block, team, index, frame, make_null_view(frame), 1)


@inline_function
def _set_step_frame(block: Block, frame: Integers, chunk_frame: Integers, step: int, first: int, rows: int) -> None:
    """Everything but the carry, for the step whose rows are those of the chunk from `first`."""
    job, code, span = block.job, block.code, block.span
    direction, prefetch_steps = -1 if code.is_backward else 1, PREFETCH_STEPS[(rows > 2) + (rows > 11)]
    for space in range(NEXT_TAPE, SEQUENCES + code.sequence_count):
        if space >= SEQUENCES and _is_direct(job, code.sequences[space - SEQUENCES]):
            array, t = _get_array(job, code.sequences[space - SEQUENCES]), get_time(span, step)
            step_bytes = direction * get_step_bytes(array, span, t)
            step_rows = get_rows_at_time(array, span, t)
            set_space(
                frame, space, step_rows[0 if span.lengths.is_present else block.first :], step_bytes, prefetch_steps
            )
            if span.lengths.is_present:
                set_row_table(frame, space, block.row_table)
        else:
            buffer = get_space(block, chunk_frame, space)
            set_space(frame, space, buffer[first:], direction * rows * buffer.strides[0], 0)
    # As many rows of the tape as this step's, a step or a page away, whichever is further.
    tape, lookahead = get_space(block, frame, TAPE), max(rows, job.plan.tape_lookahead)
    frame[PREFETCH_ADDRESS] = get_address(tape[-lookahead if code.is_backward else lookahead + rows :])
    frame[ROWS], frame[IS_EDGE], frame[PREFETCH_BYTES] = rows, step == 0, rows * tape.strides[0]


@inline_function
def _clear_direct_results(block: Block, t: int, rows: int) -> None:
    for index in range(block.code.sequence_count):
        sequence = block.code.sequences[index]
        if sequence.role == RESULT and _is_direct(block.job, sequence):
            clear_idle_rows(
                block, rows, sequence.width, get_rows_at_time(_get_array(block.job, sequence), block.span, t)
            )


@inline_function
def _copy_carry(block: Block, rows: int, target: Matrix, source: Matrix) -> None:
    copy(block.code.runtime, rows, block.code.strides[NEXT_CARRY], target, source, make_null_view(source))


@inline_function
def _run_steps(block: Block, team: Team, chunk: int, first_step: int, stop_step: int) -> None:
    code, span, chunk_frame = block.code, block.span, get_frame(block, chunk, 0)
    for index in 1, 2:
        for space in VECTORS, STEP:
            set_space(get_frame(block, chunk, index), space, get_space(block, chunk_frame, space), 0, 0)
    state, carry = make_strided_view(block.scratch, code.strides[NEXT_CARRY], 1), get_space(block, chunk_frame, CARRY)
    first_stage, last_stage = code.phase_starts[STEP_PHASE], code.phase_starts[AFTER_PHASE] - 1
    step, direction = (stop_step - 1, -1) if code.is_backward else (first_step, 1)
    first, rows = count_rows_between(block, first_step, step), count_active_rows(block, get_time(span, step))
    # Regular steps have frames that differ only by strides, so they run in one call.
    is_regular = code.partition_count == 1 and not (span.lengths.is_present or span.resets.is_present)
    start, stop = first_step, stop_step  # of the steps that pass the carry on directly
    if is_regular and (not code.keeps_chunk_carry or (block.job.tape.is_present and not code.is_backward)):
        start, stop = 0, span.steps
    is_loaded, unfinished_frame = start <= step - direction < stop, make_null_view(chunk_frame)
    while first_step <= step < stop_step:
        count = step - max(first_step - 1, start) if code.is_backward else min(stop_step, stop - 1) - step
        count, has_next, t = max(1, count) if is_regular else 1, start <= step + direction < stop, get_time(span, step)
        next_rows = count_active_rows(block, get_time(span, step + direction)) if has_next else 0
        next_first = first - next_rows if code.is_backward else first + rows
        old = carry[first if code.keeps_chunk_carry else (step & 1) * block.rows :]
        new = carry[next_first if code.keeps_chunk_carry else (~step & 1) * block.rows :]
        if not is_loaded:
            _copy_carry(block, rows, old, state)
        is_loaded, is_saved_ahead = has_next and next_rows == rows, code.saves_ahead and not code.is_backward
        if not (is_loaded or is_saved_ahead):
            new = state
        if span.resets.is_present and not code.is_backward:
            apply_resets(block, t, rows, old)
        if rows < block.rows:
            _clear_direct_results(block, t, rows)
        if rows:
            frame = get_frame(block, chunk, 1 + (step & 1))
            _set_step_frame(block, frame, chunk_frame, step, first, rows)
            set_space(frame, CARRY, old, 0, 0)
            distance = get_address(new) - get_address(old)
            set_space(frame, NEXT_CARRY, new, distance if code.keeps_chunk_carry else -distance, 0)
            defers = 1 if code.merges_steps and is_loaded and not span.resets.is_present else 0
            for index in range(first_stage, last_stage + 1 - defers):
                _run_stage(block, team, index, frame, unfinished_frame, count)
                unfinished_frame = make_null_view(frame)
            if defers:
                unfinished_frame = frame
        if span.resets.is_present and code.is_backward:
            apply_resets(block, t, rows, new)
        if is_saved_ahead and not is_loaded:
            _copy_carry(block, rows, state, new)
        step, first, rows = step + count * direction, next_first + (count - 1) * direction * rows, next_rows


@inline_function
def _finish_chunk(block: Block, team: Team, chunk: int, clock: Integers) -> None:
    """The last phase, the results and the weight gradients."""
    job, code, frame, chunk_steps = block.job, block.code, get_frame(block, chunk, 0), block.job.plan.chunk
    first_step, stop_step = chunk * chunk_steps, min(block.span.steps, (chunk + 1) * chunk_steps)
    _gather_sequences(block, frame, first_step, stop_step, True)
    _run_phase(block, team, AFTER_PHASE, frame)
    for index in range(code.sequence_count):
        sequence, buffer = code.sequences[index], get_space(block, frame, SEQUENCES + index)
        if sequence.role == RESULT and job.results[sequence.position].is_present and not _is_direct(job, sequence):
            array, adds = job.results[sequence.position], job.adds_results != 0
            scatter_chunk(block, first_step, stop_step, sequence.width, array, buffer, adds)
    record_phase_time(clock, BACKWARD if code.is_backward else RECURRENCE)
    if code.is_backward:
        task = record(ChunkGradients(block, frame, chunk == 0, block.is_first and stop_step == block.span.steps))
        parallel_for(team, code.functions.accumulate_gradients, task, code.partition_count, 1)
        record_phase_time(clock, WEIGHT_GRADIENTS)


@native_function
def run_chunk(chunk: Chunk, task_index: int, team: Team) -> None:
    """With `overlaps`, task 0 runs this chunk's steps while task 1 finishes the previous call's chunk."""
    block, plan, step_count = chunk.block, chunk.block.job.plan, chunk.block.span.steps
    clock = make_null_view(chunk.clock) if task_index else chunk.clock
    if task_index == 0 and chunk.number >= 0:
        first_step, stop_step = chunk.number * plan.chunk, min(step_count, (chunk.number + 1) * plan.chunk)
        frame = _set_chunk_frame(block, chunk.number, first_step, stop_step)
        _gather_sequences(block, frame, first_step, stop_step, False)
        _run_phase(block, team, BEFORE_PHASE, frame)
        record_phase_time(clock, BACKWARD if block.code.is_backward else INPUT_PRODUCT)
        _run_steps(block, team, chunk.number, first_step, stop_step)
        record_phase_time(clock, BACKWARD if block.code.is_backward else RECURRENCE)
    if task_index == plan.overlaps and (chunk.number + plan.overlaps) * plan.chunk < step_count:
        _finish_chunk(block, team, chunk.number + plan.overlaps, clock)
