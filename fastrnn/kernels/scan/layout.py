"""Where the time loop finds everything. `engine/linking.py` and `engine/plan.py` fill these records in.

The batch is cut into blocks of rows, and consecutive blocks form a row partition. A group of threads takes one block at
a time through all the steps of a span, so groups never wait for each other. Within a group, each thread has one unit
partition: its own list of commands, which cover some of the columns. The threads join after each stage of commands.
Steps go in chunks. What does not depend on the carry, and all weight gradients, are computed once per chunk.

    workspace   | vectors and packed matrices, once or for each group | scratch for each group | totals |
    scratch     | the block's carry | a 1 | the row table | chunk memory, twice with `overlaps` |
    chunk       | three frames | STEP | CARRY | CHUNK | each sequence |
    totals      the weight gradients of each row partition
    tape        | TAPE | each kept input |, each block by block and step by step, with a row for each active row

With `saves_ahead`, each block has one more step of TAPE rows, for the carry that its last step leaves.
Offsets and strides count elements.
"""

from typing import NamedTuple

from fastrnn.codegen.values import Flags, Integers, Matrix, Row, View3D
from fastrnn.graph.program import Role, Space
from fastrnn.kernels.gemm.product import Runtime

VECTORS, STEP, CARRY, NEXT_CARRY, NEXT_TAPE, TAPE, CHUNK, SEQUENCES = map(int, Space)
INPUT, DOUTPUT, RESULT = map(int, Role)
BEFORE_PHASE, STEP_PHASE, AFTER_PHASE = range(3)


class Columns(NamedTuple):
    """A `graph.program.Location`. Its space is -1 where there is none."""

    space: int
    offset: int
    width: int


class WeightBlock(NamedTuple):
    """K by N elements of one of the call's weights, or of its transpose. A vector is one row."""

    source: int
    first_row: int
    first_column: int
    K: int
    N: int
    packed: int  # in the packed weights, or -1 to read the caller's matrix
    is_vector: bool
    is_addend: bool  # it adds to the vector before it


class Command(NamedTuple):
    """A region if it has a function, and otherwise result = addend + operand @ weight."""

    function: int
    words: list[int]
    result: Columns
    addend: Columns
    operand: Columns
    weight: WeightBlock
    is_edge_optional: bool  # in step 0: forward its operand may be zero, and backward nothing reads its result
    prefetches_tape: bool


class GradientBlock(NamedTuple):
    """K by N elements of one of the call's gradients, and of the totals."""

    source: int
    first_column: int
    K: int
    N: int
    total: int  # -1 to accumulate in the caller's array
    total_stride: int
    is_first: bool  # no earlier block in its list has the same total


class Accumulation(NamedTuple):
    """gradient += operand.T @ cotangent. Without an operand, a column of ones takes its role."""

    gradient: GradientBlock
    operand: Columns
    cotangent: Columns
    has_carry_operand: bool


class UnitPartition(NamedTuple):
    """The work of one thread of a group."""

    stage_starts: list[int]  # in `commands`
    commands: list[Command]
    weight_count: int
    weights: list[WeightBlock]  # to pack
    accumulation_count: int
    accumulations: list[Accumulation]


class SequenceBuffer(NamedTuple):
    """A `graph.program.SequenceBuffer`. A chunk of an input is gathered to its buffer, and of a result scattered."""

    role: int
    position: int
    width: int
    may_be_direct: bool  # only the steps' regions use it, so they can use the caller's array
    is_late: bool  # nothing reads it before the chunk's steps are done
    has_ones: bool  # in the column after it, whose product with a cotangent is the gradient of a bias
    tape_offset: int  # for each row of the span, or -1 if the tape does not keep it


class Functions(NamedTuple):
    """Their addresses."""

    run_direction: int
    run_group: int
    run_chunk: int
    run_stage: int
    pack_weights: int
    accumulate_gradients: int
    reduce_gradients: int


class Code(NamedTuple):
    """A program, linked for one number of unit partitions. It does not depend on N or T."""

    runtime: Runtime
    functions: Functions
    is_backward: bool
    partition_count: int
    partitions: list[UnitPartition]
    phase_starts: tuple[int, int, int, int]  # in stages
    merges_steps: bool  # the last stage of a step and the first of the next need no join between them
    carry_count: int
    carry: list[Columns]
    reset_width: int
    keeps_chunk_carry: bool  # CARRY is read after the steps, so each has its own rows rather than two that alternate
    saves_ahead: int  # 1 or 0
    sequence_count: int
    sequences: list[SequenceBuffer]
    strides: list[int]  # by space
    reduction_count: int
    reductions: list[GradientBlock]


class Plan(NamedTuple):
    """The code at one size. The counts are those of `engine.schedule.Schedule`."""

    code: Code
    N: int
    T: int
    thread_count: int
    groups: int
    group_size: int
    row_partitions: int
    packing_tasks: int
    reduction_tasks: int
    overlaps: int  # 1 or 0
    blocks: int
    chunk: int
    own_weights: int  # the size of each group's packed weights, or 0 if the groups share one copy
    scratch: int
    scratch_size: int
    one: int  # in the scratch
    row_table: int
    chunk_memory: int
    chunk_memory_size: int
    offsets: list[int]  # in the chunk memory, by space
    totals: int
    totals_size: int
    tape_lookahead: int  # the rows in a page


class Span(NamedTuple):
    """The steps from `start` that one call runs. Its sequences are indexed [row, t - start]; these arrays are whole.

    With `offsets`, sequences are packed instead: [0, offsets[t] - offsets[start] + row].
    """

    start: int
    steps: int
    reverse: bool
    lengths: Integers
    order: Integers  # rows from longest to shortest, unless they are in that order already
    offsets: Integers
    resets: Flags


class Job(NamedTuple):
    """Run a span of at least one step from `initial`, zero where absent, to `final`, which may be the same arrays.

    In the backward pass those are cotangents, and the tape is only read. `results` and `final` are dense, and may be
    absent. Everything else has any strides. A list may be longer than the code needs.
    """

    plan: Plan
    span: Span
    workspace: Row
    packs: bool  # False if the workspace holds the packed weights already
    tape: Row
    weights: list[Matrix]
    inputs: list[View3D]
    initial: list[Matrix]
    results: list[View3D]
    final: list[Matrix]
    doutputs: list[View3D]
    gradients: list[Matrix]
    adds_results: bool
    adds_gradients: bool
    clock: Integers  # see `clock.py`; may be absent


class Block(NamedTuple):
    """Some rows and their group's memory. Row i is number `first + i` of the batch, or with lengths `row_table[i]`."""

    job: Job
    code: Code
    span: Span
    packed: Row
    scratch: Row
    totals: Row
    is_first: bool  # of its row partition
    rows: int
    first: int  # also the rows of the earlier blocks
    row_table: Integers


class Task(NamedTuple):
    """The argument of the functions that work on a whole job."""

    job: Job
    group: int
    next_partition: Integers  # the first row partition that no group has taken
