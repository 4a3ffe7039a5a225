"""The entry points, and the loops over directions, groups, blocks and chunks.

scan -> run_direction -> run_group -> run_chunk -> run_stage, per unit partition -> a product or a region
"""

from typing import NamedTuple

from fastrnn.codegen.atomics import atomic_add
from fastrnn.codegen.jit import inline_function, native_function, python_entry_point
from fastrnn.codegen.record import get_address, record
from fastrnn.codegen.team import Team
from fastrnn.codegen.values import Integers
from fastrnn.codegen.view import (
    align_view,
    allocate_on_stack,
    get_integers_at_address,
    make_null_view,
    make_strided_view,
)
from fastrnn.kernels.parallel import parallel_for
from fastrnn.kernels.rows import ceil_div, partition_range
from fastrnn.kernels.scan.block import load_state, scatter, select_block_rows
from fastrnn.kernels.scan.chunk import Chunk
from fastrnn.kernels.scan.clock import BACKWARD, PACKING, RECURRENCE, WEIGHT_GRADIENTS, record_phase_time
from fastrnn.kernels.scan.layout import NEXT_CARRY, Block, Job, Task


class Directions(NamedTuple):
    first: Job
    second: Job


@inline_function
def _run_block(block: Block, team: Team, clock: Integers) -> None:
    job, plan, code = block.job, block.job.plan, block.code
    state, count = make_strided_view(block.scratch, code.strides[NEXT_CARRY], 1), ceil_div(job.span.steps, plan.chunk)
    for k in range(code.carry_count):
        load_state(block, code.carry[k].width, state[:, code.carry[k].offset :], job.initial[k])
    for index in range(count + plan.overlaps):
        chunk = record(Chunk(block, count - 1 - index if code.is_backward else index, clock))
        parallel_for(team, code.functions.run_chunk, chunk, 1 + plan.overlaps, code.partition_count)
    for k in range(code.carry_count):
        if job.final[k].is_present:
            source = state[:, code.carry[k].offset :]
            scatter(block, block.rows, code.carry[k].width, job.final[k], source, make_null_view(source))


@native_function
def run_group(task: Task, group: int, team: Team) -> None:
    """Run the row partition with the group's index, and then any that are left."""
    job, plan, code, span = task.job, task.job.plan, task.job.plan.code, task.job.span
    workspace, clock = align_view(job.workspace), make_null_view(job.clock) if group else job.clock
    packed, scratch = workspace[group * plan.own_weights :], workspace[plan.scratch + group * plan.scratch_size :]
    if job.packs and plan.own_weights:
        packing = record(Task(job, group, task.next_partition))
        parallel_for(team, code.functions.pack_weights, packing, code.partition_count, 1)
    record_phase_time(clock, PACKING)
    scratch[plan.one], row_partition = 1, group
    while row_partition < plan.row_partitions:
        totals = workspace[plan.totals + row_partition * plan.totals_size :]
        first_block, stop_block = partition_range(plan.blocks, plan.row_partitions, row_partition)
        for index in range(first_block, stop_block):
            row_table = get_integers_at_address(get_address(scratch[plan.row_table :]))
            rows, first = select_block_rows(plan.N, plan.blocks, span, index, row_table)
            block = Block(job, code, span, packed, scratch, totals, index == first_block, rows, first, row_table)
            _run_block(record(block), team, clock)
        row_partition = atomic_add(task.next_partition, 1)


@native_function
def run_direction(directions: Directions, direction: int, team: Team) -> None:
    job = directions.second if direction else directions.first
    plan, code, task = job.plan, job.plan.code, record(Task(job, 0, allocate_on_stack(job.clock, 8)))
    task.next_partition[0] = plan.groups
    record_phase_time(job.clock, PACKING)
    if job.packs and not plan.own_weights:
        parallel_for(team, code.functions.pack_weights, task, plan.packing_tasks, 1)
    parallel_for(team, code.functions.run_group, task, plan.groups, plan.group_size)
    record_phase_time(job.clock, BACKWARD if code.is_backward else RECURRENCE)
    if code.reduction_count:
        parallel_for(team, code.functions.reduce_gradients, task, plan.reduction_tasks, 1)
        record_phase_time(job.clock, WEIGHT_GRADIENTS)


@python_entry_point
def scan(team: Team, job: Job) -> None:
    """Pack the weights, run the span, and write any gradients."""
    parallel_for(team, job.plan.code.functions.run_direction, record(Directions(job, job)), 1, job.plan.thread_count)


@python_entry_point
def scan_pair(team: Team, first: Job, second: Job) -> None:
    """Run two jobs that write to different arrays side by side."""
    thread_count = max(first.plan.thread_count, second.plan.thread_count)
    parallel_for(team, first.plan.code.functions.run_direction, record(Directions(first, second)), 2, thread_count)
