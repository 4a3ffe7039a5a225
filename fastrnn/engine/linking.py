"""Linking a program to the kernels: each thread's commands and packed weights.

`kernels/scan/layout.py` describes the records. Nothing here depends on N or T.
"""

import functools
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from fastrnn.codegen.record import StoredRecord
from fastrnn.codegen.regions import get_region_kernel
from fastrnn.engine.buffers import AlignedAllocator, TapeStrides
from fastrnn.engine.gradient_totals import GradientTotals, slice_columns
from fastrnn.engine.runtime import get_runtime, get_scan_functions
from fastrnn.engine.stages import UnitDivision
from fastrnn.graph.pipeline import CompiledStep
from fastrnn.graph.program import Command, Product, Program, Region, Role, Space
from fastrnn.kernels.scan import layout

_NO_PRODUCT: tuple[Any, ...] = (0,) * 6


class LinkSettings(NamedTuple):
    """The flags before `tape` are those of `schedule.Schedule`."""

    dtype: np.dtype
    bfloat16: bool
    division: UnitDivision
    packs_chunk_weights: bool
    packs_step_weights: bool
    keeps_totals: bool
    tape: TapeStrides | None
    needs_final: bool = True
    needs_gradient: tuple[bool, ...] = ()  # by weight


class LinkedCode(NamedTuple):
    """Sizes count elements."""

    program: Program
    code: layout.Code
    stored: StoredRecord
    packed_size: int
    totals_size: int
    row_flops: int  # in matrix products
    unreached_gradients: list[int]  # the caller must clear these


class _Linker:
    def __init__(self, step: CompiledStep, program: Program, settings: LinkSettings) -> None:
        self.step, self.program, self.settings, self.division = step, program, settings, settings.division
        self.packed = AlignedAllocator(settings.dtype)
        self.packed.allocate(program.widths[Space.VECTORS])
        self.totals = GradientTotals(step, program, settings.dtype, settings.needs_gradient, settings.keeps_totals)

    def _link_region(self, region: Region, columns: range) -> layout.Command:
        dtype, locations = self.settings.dtype, [location for location, _ in region.list_accesses()]
        offsets = [offset + columns.start * (width == region.width) for _, offset, width in locations]
        function = get_region_kernel(region._replace(width=len(columns)), dtype)[dtype]
        return layout.Command(function, [len(columns), *(offset * dtype.itemsize for offset in offsets)], *_NO_PRODUCT)

    def _link_product(self, product: Product, columns: range, blocks: dict[Any, layout.WeightBlock]) -> layout.Command:
        program, settings, K, N = self.program, self.settings, product.operand.width, len(columns)
        if (key := (product.matrix, columns)) not in blocks:
            source, first_column = self.step.matrix_sources[product.matrix]
            corner = (columns.start, first_column) if program.is_backward else (0, first_column + columns.start)
            is_packed = settings.packs_step_weights if product in program.step else settings.packs_chunk_weights
            size = max(K * self.packed.round_up(N), N * self.packed.round_up(K))
            offset = self.packed.allocate(size) if is_packed else -1
            blocks[key] = layout.WeightBlock(source, *corner, K, N, offset, False, False)
        if program.is_backward:
            is_optional = product.result.space == Space.NEXT_CARRY and not settings.needs_final
        else:
            is_optional = product.operand.space == Space.CARRY and product.addend is not None
        first_product = next((command for command in program.step if isinstance(command, Product)), None)
        prefetches = product is first_product and settings.tape is not None and self.division.thread_count == 1
        result, addend = slice_columns(product.result, columns), slice_columns(product.addend, columns)
        return layout.Command(
            0, [], result, addend, layout.Columns(*product.operand), blocks[key], is_optional, prefetches
        )

    def _list_vector_blocks(self) -> list[layout.WeightBlock]:
        used = [location for command in self.program.commands for location, _ in command.list_accesses()]
        offsets = [offset for space, offset, _ in used if space == Space.VECTORS]
        return [
            layout.WeightBlock(source, 0, first_column, 1, width, start, True, k > 0)
            for (_, start, width), sources in zip(self.program.vectors, self.step.vector_sources, strict=True)
            for k, (source, first_column) in enumerate(sources)
            if [offset for offset in offsets if start <= offset < start + width]
        ]

    def link_partition(self, index: int, stages: list[list[Command]]) -> layout.UnitPartition:
        blocks: dict[Any, layout.WeightBlock] = {}
        commands, starts = [], [0]
        for stage in stages:
            for command in stage:
                for columns in self.division.list_column_ranges(command, index):
                    if isinstance(command, Region):
                        commands.append(self._link_region(command, columns))
                    else:
                        commands.append(self._link_product(command, columns, blocks))
            starts.append(len(commands))
        weights = [block for block in blocks.values() if block.packed >= 0]
        weights += [] if index else self._list_vector_blocks()
        accumulations = self.totals.list_accumulations(self.division, index)
        return layout.UnitPartition(starts, commands, len(weights), weights, len(accumulations), accumulations)

    def list_spaces(self, commands: list[Command], kind: Any = Region | Product) -> set[int]:
        return {location.space for c in commands if isinstance(c, kind) for location, _ in c.list_accesses()}

    def list_late_spaces(self) -> set[int]:
        """Those that are read after the steps."""
        locations = [location for gradient in self.totals.gradients for location in gradient[1:] if location]
        return self.list_spaces(self.program.after) | {location.space for location in locations}

    def link_sequences(self) -> list[layout.SequenceBuffer]:
        program, tape = self.program, self.settings.tape
        early = self.list_spaces(program.before + program.step)
        buffered = self.list_spaces(program.before) | self.list_spaces(program.step, Product) | self.list_late_spaces()
        operands = {gradient.operand.space for gradient in self.totals.gradients if gradient.operand}
        sequences = []
        for space, (role, position, width) in enumerate(program.sequences, Space.SEQUENCES):
            offset = tape.input_offsets.get(position, -1) if tape and role == Role.INPUT else -1
            flags = space not in buffered and offset < 0, space not in early, space in operands or offset >= 0
            sequences.append(layout.SequenceBuffer(role, position, width, *flags, offset))
        return sequences


@functools.lru_cache(maxsize=1024)
def link_program(step: CompiledStep, program: Program, settings: LinkSettings) -> LinkedCode:
    linker, division, tape = _Linker(step, program, settings), settings.division, settings.tape
    phases, totals = [*map(division.split_stages, program.phases)], linker.totals
    stages = [stage for phase in phases for stage in phase]
    partitions = [linker.link_partition(index, stages) for index in range(division.thread_count)]

    allocator, carry_width = linker.packed, program.widths[Space.CARRY]
    strides = [allocator.get_stride(program.widths[space]) for space in Space if space < Space.SEQUENCES]
    strides[Space.NEXT_CARRY], strides[Space.TAPE] = carry_width, tape.row_stride if tape else 0
    for role, _, width in program.sequences:
        strides.append(allocator.get_stride(width) if role == Role.RESULT else allocator.get_input_stride(width))
    phase_starts: Any = tuple(accumulate(map(len, phases), initial=0))
    code = layout.Code(
        get_runtime(settings.dtype, settings.bfloat16),
        get_scan_functions(settings.dtype, program.is_backward),
        program.is_backward,
        partition_count=division.thread_count,
        partitions=partitions,
        phase_starts=phase_starts,
        merges_steps=division.can_merge_steps(phases[1]),
        carry_count=len(program.carry),
        carry=[layout.Columns(*location) for location in program.carry],
        reset_width=max([offset + width for _, offset, width in program.carry[: step.state_count]], default=0),
        keeps_chunk_carry=Space.CARRY in linker.list_late_spaces() or (tape is not None and not program.is_backward),
        saves_ahead=tape is not None and tape.saves_ahead,
        sequence_count=len(program.sequences),
        sequences=linker.link_sequences(),
        strides=strides,
        reduction_count=len(totals.reductions),
        reductions=totals.reductions,
    )
    products = [(command.operand, command.result) for command in program.commands if isinstance(command, Product)]
    products += [(operand, cotangent) for _, operand, cotangent in totals.gradients if operand]
    row_flops = 2 * sum([operand.width * result.width for operand, result in products])
    return LinkedCode(
        program, code, StoredRecord(code), linker.packed.size, totals.allocator.size, row_flops, totals.unreached
    )
