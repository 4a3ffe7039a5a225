"""Frames, which tell commands where each space is for a chunk or for one step. `codegen/regions.py` draws one."""

from fastrnn.codegen.jit import inline_function
from fastrnn.codegen.record import get_address
from fastrnn.codegen.regions import FRAME_HEADER_WORDS, FRAME_SPACE_WORDS
from fastrnn.codegen.values import Integers, Matrix, Row
from fastrnn.codegen.view import (
    broadcast_row,
    get_integers_at_address,
    get_row_at_address,
    make_byte_strided_view,
    make_null_view,
    make_strided_view,
)
from fastrnn.kernels.scan.layout import CARRY, NEXT_CARRY, SEQUENCES, TAPE, Block, Columns

ROWS, IS_EDGE, PREFETCH_ADDRESS, PREFETCH_BYTES = range(FRAME_HEADER_WORDS)
FRAME_COUNT = 3  # one for the chunk, and two that its steps alternate between


@inline_function
def count_frame_words(sequence_count: int) -> int:
    return FRAME_HEADER_WORDS + FRAME_SPACE_WORDS * (SEQUENCES + sequence_count)


@inline_function
def get_chunk_memory(block: Block, chunk: int) -> Row:
    plan = block.job.plan
    return block.scratch[plan.chunk_memory + (chunk & plan.overlaps) * plan.chunk_memory_size :]


@inline_function
def get_frame(block: Block, chunk: int, index: int) -> Integers:
    frames = get_integers_at_address(get_address(get_chunk_memory(block, chunk)))
    return frames[index * count_frame_words(block.code.sequence_count) :]


@inline_function
def set_space(frame: Integers, space: int, rows: Matrix, step_bytes: int, prefetch_steps: int) -> None:
    words = frame[FRAME_HEADER_WORDS + FRAME_SPACE_WORDS * space :]
    words[4] = 0
    words[0], words[1], words[2], words[3] = get_address(rows), rows.strides[0], step_bytes * prefetch_steps, step_bytes


@inline_function
def set_row_table(frame: Integers, space: int, table: Integers) -> None:
    frame[FRAME_HEADER_WORDS + FRAME_SPACE_WORDS * space + 4] = get_address(table)


@inline_function
def advance_frame(block: Block, frame: Integers) -> None:
    """Move on to a next step that has the same rows."""
    spaces = make_strided_view(frame[FRAME_HEADER_WORDS:], FRAME_SPACE_WORDS, 1)
    spaces[CARRY, 0] = spaces[NEXT_CARRY, 0]
    for space in range(NEXT_CARRY, SEQUENCES + block.code.sequence_count):
        spaces[space, 0] += spaces[space, 3]
    if not block.code.keeps_chunk_carry:
        spaces[NEXT_CARRY, 3] = -spaces[NEXT_CARRY, 3]
    frame[IS_EDGE], frame[PREFETCH_ADDRESS] = 0, frame[PREFETCH_ADDRESS] + spaces[TAPE, 3]


@inline_function
def get_space(block: Block, frame: Integers, space: int) -> Matrix:
    words = frame[FRAME_HEADER_WORDS + FRAME_SPACE_WORDS * space :]
    return make_byte_strided_view(get_row_at_address(block.scratch, words[0]), words[1], block.scratch.itemsize)


@inline_function
def get_columns(block: Block, frame: Integers, columns: Columns) -> Matrix:
    if columns.space < 0:
        return make_null_view(broadcast_row(block.scratch))
    return get_space(block, frame, columns.space)[:, columns.offset :]
