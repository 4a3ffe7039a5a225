"""Planning one direction of one layer at one size: its schedule, its span and the layout of its workspace."""

import functools
from dataclasses import dataclass
from itertools import islice
from types import NoneType
from typing import NamedTuple

import numpy as np

from fastrnn.codegen.record import StoredRecord
from fastrnn.engine import memory
from fastrnn.engine.buffers import AlignedAllocator, count_lanes, get_tape_strides
from fastrnn.engine.linking import LinkedCode, LinkSettings, link_program
from fastrnn.engine.schedule import Workload, choose_schedule
from fastrnn.engine.stages import UnitDivision
from fastrnn.engine.topology import get_topology
from fastrnn.graph.operations import OPERATIONS
from fastrnn.graph.pipeline import CompiledStep, TapeFormat
from fastrnn.graph.program import Command, Product, Program, Region, Space
from fastrnn.kernels.rows import ceil_div
from fastrnn.kernels.scan.frames import FRAME_COUNT, count_frame_words
from fastrnn.kernels.scan.layout import Plan

PAGE_BYTES = 4096
SPAN_TAPE_BYTES = 8_000_000  # so that a recomputed span is still in L3 for its backward pass
SPAN_ROWS = 4096  # enough that writing the weight gradients once per span costs under 1%
SPAN_STEPS = 48  # likewise for moving the state in and out
LARGE_SPAN_BYTES = 24_000_000  # of all layers' tapes: what SPAN_STEPS is worth
MAX_SPAN_BYTES = memory.DEFAULT_BUDGET // 2  # of all layers' tapes: no budget can make a span keep less
SPAN_FMAS = 400_000_000  # vector FMAs forward: Ctrl-C waits at most a few tenths of a second
# In the time of vector FMAs, for one vector of a step's regions in both directions, halved.
REGION_FMAS, EXPENSIVE_OPERATION_FMAS = 16, 12


def _count_region_fmas(region: Region, lanes: int) -> float:
    vector_code = [instruction.op for instruction in region.code if not instruction.is_scalar]
    expensive_count = sum([OPERATIONS[op].is_expensive for op in vector_code if op in OPERATIONS])
    return ceil_div(region.width, lanes) * (EXPENSIVE_OPERATION_FMAS * expensive_count + len(vector_code) / 2)


@functools.lru_cache(maxsize=1024)
def _describe_step(step: CompiledStep, dtype: np.dtype) -> Workload:
    """A cell of gates that has about the same work."""
    lanes = count_lanes(dtype)
    program = step.make_forward(TapeFormat(lanes, False), False)

    def select(commands: list[Command], kind: type) -> list[Command]:
        return [command for command in commands if isinstance(command, kind)]

    regions = [command for command in program.commands if isinstance(command, Region)]
    serial_regions = [region for region in regions if region.has_reduction]
    divided = [command for command in select(program.step, Region) if command not in serial_regions]
    H = max([1] + [command.width for command in divided or program.commands])
    products = select(program.step, Product) or select(program.commands, Product)
    gate_count = max(1, sum([product.width for product in products]) // H)
    D, P = (
        ceil_div(sum([c.operand.width * c.width for c in commands if isinstance(c, Product)]), gate_count * H)
        for commands in (program.before + program.after, program.step)
    )
    serial_fmas, all_fmas = (sum([_count_region_fmas(r, lanes) for r in group]) for group in (serial_regions, regions))
    vector_fmas = REGION_FMAS + int(all_fmas - serial_fmas) // ceil_div(H, lanes)
    stage_count = max(1, len(select(program.step, Product)) + 2 * len(serial_regions))
    return Workload(1, 1, D, H, P, gate_count, stage_count, dtype.itemsize, lanes, vector_fmas, int(serial_fmas))


def make_workload(step: CompiledStep, dtype: np.dtype, N: int, T: int, is_frozen: bool = False) -> Workload:
    return _describe_step(step, dtype)._replace(N=N, T=T, is_frozen=is_frozen)


def choose_span(workload: Workload, chunk: int, tape_row_size: int, slots: int) -> int:
    """The most steps for one kernel call, if `slots` such tapes are kept at once."""
    N, T, row_bytes = workload.N, workload.T, max(1, tape_row_size) * workload.itemsize
    for_state = min(N * SPAN_STEPS, LARGE_SPAN_BYTES // slots // row_bytes)
    rows = min(max(SPAN_ROWS, SPAN_TAPE_BYTES // row_bytes, for_state), MAX_SPAN_BYTES // slots // row_bytes)
    # With few rows the time goes into loading the weights.
    steps = min(rows // N, SPAN_FMAS // (max(N, 8) * workload.count_row_fmas(workload.H)))
    if steps * 3 // 2 >= T:
        return T
    return steps // chunk * chunk or max(1, steps)


class PlanKey(NamedTuple):
    """N >= 1 rows and T >= 1 steps, for one of a stack's `slots`: its layers times its directions."""

    step: CompiledStep
    dtype: np.dtype
    N: int
    T: int
    slots: int
    thread_limit: int
    bfloat16: bool
    has_no_lengths_or_resets: bool
    is_frozen: bool  # so the weights are always worth packing
    keeps_inputs: bool
    has_probes: bool


@dataclass(frozen=True, slots=True)
class ProgramPlan:
    """The kernels' plan for one program. `address` is valid while this lives."""

    address: int
    allocate_workspace: memory.Allocator
    unreached_gradients: list[int]
    linked: LinkedCode
    stored: StoredRecord


class LayerPlan:
    """Its programs are linked and compiled on first use."""

    def __init__(self, key: PlanKey) -> None:
        step, dtype, N, T = key[:4]
        self.key, self.workload = key, make_workload(step, dtype, N, T, key.is_frozen)
        self.schedule = choose_schedule(self.workload, get_topology(), key.thread_limit)
        self.tape = get_tape_strides(step, dtype, key.has_no_lengths_or_resets, key.keeps_inputs)
        probe_width = key.has_probes * sum([node.width for node in step.loop.outputs + step.loop.carry])
        self.span = choose_span(self.workload, self.schedule.chunk, self.tape.row_stride + probe_width, key.slots)
        row_size = max([self.tape.row_size] + [leaf.width for leaf in step.loop.inputs])
        # One kernel call, and too small for `memory.check_available_memory`.
        self.is_short = self.span >= T and N * T * row_size * dtype.itemsize < memory.MIN_CHECKED_BYTES
        # Not `cached_property`: in Python 3.11 it holds a class-wide lock, which a forked child could inherit locked.
        self.forward: dict[bool, ProgramPlan] = {}
        self.backward: dict[tuple[type, ...], ProgramPlan] = {}

    def plan_forward(self, has_tape: bool) -> ProgramPlan:
        tape_format = self.tape.format if has_tape else self.tape.format._replace(may_save_ahead=False)
        program = self.key.step.make_forward(tape_format, has_tape)
        return self.forward.setdefault(has_tape, self._plan_program(program, has_tape))

    def plan_backward(self, types: tuple[type, ...], doutput_count: int, gradient_count: int) -> ProgramPlan:
        """`types` show which of the doutputs, the dxs, the gradients and the initial cotangents are not None."""
        step, flags = self.key.step, (kind is not NoneType for kind in types)
        counts = doutput_count, len(step.loop.inputs), gradient_count
        has_doutput, needs_dx, needs_gradient = (tuple(islice(flags, count)) for count in counts)
        program = step.make_backward(self.tape.format, has_doutput, needs_dx, self.key.has_probes)
        return self.backward.setdefault(types, self._plan_program(program, True, any(flags), needs_gradient))

    def _plan_program(
        self, program: Program, has_tape: bool, needs_final: bool = True, needs_gradient: tuple[bool, ...] = ()
    ) -> ProgramPlan:
        (step, dtype, N, T), schedule = self.key[:4], self.schedule
        scratch, chunk_memory, count = AlignedAllocator(dtype), AlignedAllocator(dtype), schedule.unit_partitions
        division = UnitDivision(count, scratch.line, self.workload.H * self.workload.divides_gates(count))
        flags = schedule.packs_chunk_weights, schedule.packs_step_weights, schedule.keeps_totals
        tape = self.tape if has_tape else None
        linked = link_program(
            step, program, LinkSettings(dtype, self.key.bfloat16, division, *flags, tape, needs_final, needs_gradient)
        )
        code, block_rows = linked.code, ceil_div(N, schedule.blocks)
        scratch.allocate(block_rows * code.strides[Space.NEXT_CARRY])
        one, row_table = scratch.allocate(1), scratch.allocate(block_rows * 8 // dtype.itemsize)

        step_counts = [0] * Space.CHUNK + [schedule.chunk]
        step_counts += [schedule.chunk * (sequence.tape_offset < 0) for sequence in code.sequences]
        step_counts[Space.STEP] = 1
        if program.is_backward or not has_tape:
            step_counts[Space.CARRY] = schedule.chunk if code.keeps_chunk_carry else 2
        chunk_memory.allocate(FRAME_COUNT * count_frame_words(code.sequence_count) * 8 // dtype.itemsize)
        offsets = [
            chunk_memory.allocate(steps * block_rows * stride)
            for steps, stride in zip(step_counts, code.strides, strict=True)
        ]
        overlaps = schedule.overlaps and program.is_backward
        first_chunk_memory = scratch.allocate((1 + overlaps) * chunk_memory.size)

        first_scratch = linked.packed_size * (schedule.groups if schedule.own_weights else 1)
        first_total = first_scratch + schedule.groups * scratch.size
        plan = Plan(
            linked.stored.address,  # type: ignore[arg-type]
            N,
            T,
            thread_count=schedule.thread_count,
            groups=schedule.groups,
            group_size=schedule.group_size,
            row_partitions=schedule.row_partitions,
            packing_tasks=schedule.packing_tasks,
            reduction_tasks=schedule.reduction_tasks,
            overlaps=overlaps,
            blocks=schedule.blocks,
            chunk=schedule.chunk,
            own_weights=linked.packed_size * schedule.own_weights,
            scratch=first_scratch,
            scratch_size=scratch.size,
            one=one,
            row_table=row_table,
            chunk_memory=first_chunk_memory,
            chunk_memory_size=chunk_memory.size,
            offsets=offsets,
            totals=first_total,
            totals_size=linked.totals_size,
            tape_lookahead=ceil_div(PAGE_BYTES, max(1, self.tape.row_stride) * dtype.itemsize),
        )
        # A product's loads may reach one vector past the columns that it uses.
        workspace_size, stored = (
            first_total + schedule.row_partitions * linked.totals_size + scratch.lanes,
            StoredRecord(plan),
        )
        allocate_workspace = memory.make_scratch_allocator(workspace_size, dtype)
        return ProgramPlan(stored.address, allocate_workspace, linked.unreached_gradients, linked, stored)


get_layer_plan = functools.lru_cache(maxsize=1024)(LayerPlan)
