"""Machine code for an elementwise region of a step: the only code that is generated for a cell.

A region is `function(words, frame)`. Its words are the width and then its offsets in bytes. No store overlaps a load,
so a row ends with one whole vector that overlaps the one before, and needs no mask. A region narrower than a vector
masks its loads and stores instead.

    frame    | row count | the time loop's own words | each space |
    space    | address | row stride | prefetch distance | distance to the next step's rows | row table |

Distances count bytes. A sequence's row table, unless it is 0, is the address of each row's index in that space.
"""

import functools
import math
from collections.abc import Sequence
from functools import partialmethod
from typing import TypeAlias

import numba
import numpy as np
from llvmlite import ir

from fastrnn.codegen import activations, logarithms
from fastrnn.codegen.compat import cgutils
from fastrnn.codegen.jit import GeneratedFunction
from fastrnn.codegen.lowering import (
    ADDRESS,
    I64,
    VOID,
    advance,
    call,
    get_type_suffix,
    load,
    prefetch_line,
    splat,
    store,
)
from fastrnn.codegen.target import TILE
from fastrnn.codegen.vector import get_vector_type
from fastrnn.codegen.view import make_lane_mask, masked_load, masked_store
from fastrnn.graph.operations import OPERATIONS
from fastrnn.graph.program import MEMORY_OPERATIONS, Instruction, Region, Space

FRAME_HEADER_WORDS, FRAME_SPACE_WORDS = 4, 5

Operand: TypeAlias = ir.Value | float
_IDENTITIES = {"sum": -0.0, "max": -math.inf}


class VectorEmitter:
    """The vector operations that `graph.operations` lowers to. An operand may be a Python number."""

    def __init__(self, builder: ir.IRBuilder, vector: ir.VectorType) -> None:
        self.builder, self.vector = builder, vector

    def as_vector(self, value: Operand) -> ir.Value:
        return value if isinstance(value, ir.Value) else self.vector([float(value)] * self.vector.count)

    def _apply_arithmetic(self, instruction: str, a: Operand, b: Operand) -> ir.Value:
        # Never fused into an FMA: two regions that compute one value must get the same bits, or `a == max(a)` fails.
        return getattr(self.builder, instruction)(self.as_vector(a), self.as_vector(b))

    def _apply_intrinsic(self, name: str, a: ir.Value) -> ir.Value:
        return call(self.builder, f"llvm.{name}.{get_type_suffix(self.vector)}", self.vector, a)

    def _apply_activation(self, name: str, a: ir.Value) -> ir.Value:
        return getattr(activations, f"emit_{name}")(self.builder, a)

    add, subtract = partialmethod(_apply_arithmetic, "fadd"), partialmethod(_apply_arithmetic, "fsub")
    multiply, divide = partialmethod(_apply_arithmetic, "fmul"), partialmethod(_apply_arithmetic, "fdiv")
    absolute, sqrt = partialmethod(_apply_intrinsic, "fabs"), partialmethod(_apply_intrinsic, "sqrt")
    exp, tanh = partialmethod(_apply_activation, "exp"), partialmethod(_apply_activation, "tanh")
    sigmoid = partialmethod(_apply_activation, "sigmoid")
    log, log1p, expm1, power = logarithms.emit_log, logarithms.emit_log1p, logarithms.emit_expm1, logarithms.emit_power

    def negate(self, a: ir.Value) -> ir.Value:
        return self.builder.fneg(a)

    def compare(self, symbol: str, a: Operand, b: Operand) -> ir.Value:
        return self.builder.fcmp_ordered(symbol, self.as_vector(a), self.as_vector(b))

    def select(self, mask: ir.Value, a: Operand, b: Operand) -> ir.Value:
        return self.builder.select(mask, self.as_vector(a), self.as_vector(b))

    def choose(self, symbol: str, a: Operand, b: Operand) -> ir.Value:
        """a if it compares so with b, and otherwise b. If either is NaN, so is the result."""
        return self.select(self.compare("==", a, a), self.select(self.compare(symbol, a, b), a, b), a)

    def combine(self, reduction: str, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.add(a, b) if reduction == "sum" else self.choose(">", a, b)

    def reduce_lanes(self, reduction: str, a: ir.Value) -> ir.Value:
        """A scalar."""
        count = distance = self.vector.count
        while distance := distance // 2:
            lanes = ir.VectorType(ir.IntType(32), count)([lane ^ distance for lane in range(count)])
            a = self.combine(reduction, a, self.builder.shuffle_vector(a, a, lanes))
        return self.builder.extract_element(a, I64(0))


class _RegionEmitter:
    def __init__(self, module: ir.Module, code: Sequence[Instruction], vector: ir.VectorType, is_narrow: bool) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, [ADDRESS, ADDRESS]), "routine")
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        self.code, self.v, self.is_narrow = code, VectorEmitter(builder, vector), is_narrow
        words, frame = function.args

        def read_word(table: ir.Value, index: int) -> ir.Value:
            return load(builder, advance(builder, table, 8 * index), I64)

        accesses = [index for index, instruction in enumerate(code) if instruction.op in MEMORY_OPERATIONS]
        offsets = {index: read_word(words, 1 + position) for position, index in enumerate(accesses)}
        spaces = sorted({code[index].attribute for index in accesses})
        starts, strides, self.prefetch_distances, _, row_tables = (
            {space: read_word(frame, FRAME_HEADER_WORDS + FRAME_SPACE_WORDS * space + field) for space in spaces}
            for field in range(FRAME_SPACE_WORDS)
        )
        starts = {space: builder.inttoptr(start, ADDRESS) for space, start in starts.items()}
        self.width = read_word(words, 0)
        with cgutils.for_range(builder, read_word(frame, 0)) as loop:
            rows = {}
            for space in spaces:
                row = self._look_up_row(row_tables[space], loop.index) if space >= Space.SEQUENCES else loop.index
                rows[space] = advance(builder, starts[space], builder.mul(row, strides[space]))
            self._emit_row({index: advance(builder, rows[code[index].attribute], offsets[index]) for index in accesses})
        builder.ret_void()

    def _look_up_row(self, table: ir.Value, index: ir.Value) -> ir.Value:
        builder, row = self.builder, cgutils.alloca_once_value(self.builder, index)
        with builder.if_then(cgutils.is_true(builder, table)):
            builder.store(builder.load(builder.gep(builder.inttoptr(table, I64.as_pointer()), [index])), row)
        return builder.load(row)

    def _emit_row(self, addresses: dict[int, ir.Value]) -> None:
        builder, v, lanes = self.builder, self.v, self.v.vector.count
        values: dict[int, ir.Value] = {}
        totals = {
            index: cgutils.alloca_once(builder, v.vector) for index, op in enumerate(self.code) if op.op in _IDENTITIES
        }
        for index, total in totals.items():
            builder.store(v.as_vector(_IDENTITIES[self.code[index].op]), total)
        for index, instruction in enumerate(self.code):
            if instruction.is_scalar and instruction.op == "load":
                values[index] = splat(builder, load(builder, addresses[index], v.vector.element), lanes)
            elif instruction.is_scalar and instruction.op == "store":
                store(builder, addresses[index], builder.extract_element(values[instruction.args[0]], I64(0)))
            elif instruction.is_scalar:
                values[index] = self._compute(instruction, values)

        if self.is_narrow:
            self._emit_vector(addresses, values, totals, make_lane_mask(builder, self.width, lanes))
        else:
            last_start, itemsize = builder.sub(self.width, I64(lanes)), I64(TILE.vector_bytes // lanes)
            with cgutils.for_range_slice(builder, I64(0), self.width, I64(lanes)) as (start, _):
                column = call(builder, "llvm.smin.i64", I64, start, last_start)
                moved = {index: advance(builder, a, builder.mul(column, itemsize)) for index, a in addresses.items()}
                self._emit_vector(
                    moved, values, totals, builder.not_(make_lane_mask(builder, builder.sub(start, column), lanes))
                )
        for index, total in totals.items():
            store(builder, addresses[index], v.reduce_lanes(self.code[index].op, builder.load(total)))

    def _emit_vector(
        self, addresses: dict[int, ir.Value], values: dict[int, ir.Value], totals: dict[int, ir.Value], is_new: ir.Value
    ) -> None:
        """`is_new` marks the lanes within the width that no earlier vector had."""
        builder, v = self.builder, self.v
        for index, instruction in enumerate(self.code):
            op, args, is_scalar, space = instruction
            if is_scalar:
                continue
            if op in ("load", "store") and space >= Space.SEQUENCES:  # each row may be a separate stream in memory
                prefetch_line(builder, advance(builder, addresses[index], self.prefetch_distances[space]))
            if op == "load" and self.is_narrow:
                values[index] = masked_load(builder, addresses[index], v.vector, is_new)
            elif op == "load":
                values[index] = load(builder, addresses[index], v.vector)
            elif op == "store" and self.is_narrow:
                masked_store(builder, addresses[index], values[args[0]], is_new)
            elif op == "store":
                store(builder, addresses[index], values[args[0]])
            elif op in _IDENTITIES:
                term = v.select(is_new, values[args[0]], _IDENTITIES[op])
                builder.store(v.combine(op, builder.load(totals[index]), term), totals[index])
            else:
                values[index] = self._compute(instruction, values)

    def _compute(self, instruction: Instruction, values: dict[int, ir.Value]) -> ir.Value:
        if instruction.op == "constant":
            return self.v.as_vector(instruction.attribute)
        lower = OPERATIONS[instruction.op].lower
        assert lower is not None
        return lower(self.v, *(values[arg] for arg in instruction.args))


@functools.cache
def _get_kernel(code: tuple[Instruction, ...], is_narrow: bool) -> GeneratedFunction:
    def emit_module(dtype: np.dtype) -> ir.Module:
        _RegionEmitter(module := ir.Module(), code, get_vector_type(numba.from_dtype(dtype)), is_narrow)
        return module

    lowerings = [OPERATIONS[instruction.op].lower for instruction in code if instruction.op in OPERATIONS]
    return GeneratedFunction("region", emit_module, (repr(code), is_narrow, lowerings, int(Space.SEQUENCES)))


def get_region_kernel(region: Region, dtype: np.dtype) -> GeneratedFunction:
    """Regions with the same code share it, whatever their graphs and widths."""
    return _get_kernel(region.code, region.width < TILE.vector_bytes // dtype.itemsize)
