"""Laying out the totals of a backward program's weight gradients, and listing what adds to them and reduces them."""

import numpy as np

from fastrnn.engine.buffers import AlignedAllocator
from fastrnn.engine.stages import UnitDivision
from fastrnn.graph.pipeline import CompiledStep, WeightSource
from fastrnn.graph.program import Gradient, Location, Program, Space
from fastrnn.kernels.scan.layout import Accumulation, Columns, GradientBlock

NO_COLUMNS = Columns(-1, 0, 0)


def slice_columns(location: Location | None, columns: range) -> Columns:
    return NO_COLUMNS if location is None else Columns(location.space, location.offset + columns.start, len(columns))


class GradientTotals:
    """`needs_gradient` has a flag for each of the call's weights. Without `keeps_totals`, only vectors have totals."""

    def __init__(
        self,
        step: CompiledStep,
        program: Program,
        dtype: np.dtype,
        needs_gradient: tuple[bool, ...],
        keeps_totals: bool,
    ) -> None:
        self._step, self._program, self._needs_gradient = step, program, needs_gradient
        self.allocator = AlignedAllocator(dtype)
        self.gradients = [gradient for gradient in program.gradients if self._list_needed_sources(gradient)]
        reached = {source.position for gradient in self.gradients for source in self._list_needed_sources(gradient)}
        self.unreached = [k for k, is_needed in enumerate(needs_gradient) if is_needed and k not in reached]
        self.reductions: list[GradientBlock] = []
        self._blocks: list[tuple[Gradient, GradientBlock]] = []

        matrices = [gradient for gradient in self.gradients if gradient.operand]
        vectors = [gradient for gradient in self.gradients if not gradient.operand]
        for weight in dict.fromkeys(gradient.weight for gradient in matrices):
            uses = [gradient for gradient in matrices if gradient.weight == weight]
            biases = [vector for vector in vectors if vector.cotangent == uses[0].cotangent]
            bias = biases[0] if biases and keeps_totals and len(uses) == 1 and self._has_ones(uses[0]) else None
            vectors = [vector for vector in vectors if vector is not bias]
            self._add_weight(uses, bias, keeps_totals)
        for vector in vectors:
            self._add_weight([vector], None, True)

    def _list_needed_sources(self, gradient: Gradient) -> list[WeightSource]:
        step, index = self._step, gradient.weight
        sources = [step.matrix_sources[index]] if gradient.operand else step.vector_sources[index]
        return [source for source in sources if self._needs_gradient[source.position]]

    def _has_ones(self, gradient: Gradient) -> bool:
        """Whether the operand is a whole input, which a column of ones follows."""
        space, _, width = gradient.operand or NO_COLUMNS
        return space >= Space.SEQUENCES and self._program.sequences[space - Space.SEQUENCES].width == width

    def _add_weight(self, uses: list[Gradient], bias: Gradient | None, has_total: bool) -> None:
        """The gradient of a `bias` is one more row of the weight's."""
        _, operand, cotangent = uses[0]
        K, N, stride = operand.width if operand else 1, cotangent.width, self.allocator.get_stride(cotangent.width)
        total = self.allocator.allocate((K + bool(bias)) * stride) if has_total else -1
        for gradient, rows, offset in ((uses[0], K, total), (bias, 1, total + K * stride)) if has_total else ():
            sources = self._list_needed_sources(gradient) if gradient else []
            self.reductions += [
                GradientBlock(*source, rows, N, offset, stride, k == 0) for k, source in enumerate(sources)
            ]
        source = self._list_needed_sources(uses[0])[0]
        self._blocks += [
            (use, GradientBlock(*source, K + bool(bias), N, total, stride, k == 0)) for k, use in enumerate(uses)
        ]

    def list_accumulations(self, division: UnitDivision, thread_index: int) -> list[Accumulation]:
        accumulations = []
        for gradient, block in self._blocks:
            if not (columns := division.get_columns(block.N, thread_index)):
                continue
            if block.total >= 0:  # whole vectors are quicker, and the totals have room for them
                block = block._replace(
                    total=block.total + columns.start, N=self.allocator.round_up_to_vector(len(columns))
                )
            else:
                block = block._replace(first_column=block.first_column + columns.start, N=len(columns))
            operand = Columns(*gradient.operand or NO_COLUMNS)
            is_carry = operand.space == Space.TAPE and operand.offset < self._program.widths[Space.CARRY]
            accumulations.append(Accumulation(block, operand, slice_columns(gradient.cotangent, columns), is_carry))
        return accumulations
