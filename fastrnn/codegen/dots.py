"""The tile whose vectors run along K: dot products of a few rows of A with four columns of B."""

from itertools import product
from typing import Any

from llvmlite import ir

from fastrnn.codegen.compat import cgutils, types
from fastrnn.codegen.lowering import I32, I64, advance, load, multiply_add, primitive, store
from fastrnn.codegen.target import TILE
from fastrnn.codegen.tile import Operand, emit_switch_cases
from fastrnn.codegen.vector import get_vector_type
from fastrnn.codegen.view import ViewType, emit_is_present, make_lane_mask, masked_load

DOT_ROWS, DOT_COLUMNS = TILE.registers // 8, 4


def _sum_lanes_of_each(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """A short vector with the sum of each one's lanes. Shuffles stay within groups of lanes, where they are cheap."""

    def add(a: ir.Value, b: ir.Value, first: list[int], distance: int) -> ir.Value:
        picks = (ir.VectorType(I32, len(first))([lane + shift for lane in first]) for shift in (0, distance))
        return builder.fadd(*(builder.shuffle_vector(a, b, pick) for pick in picks))

    count = len(vectors)
    while len(vectors) > 1:
        width = vectors[0].type.count
        group = min(count, width)
        even = [side + k + lane for k in range(0, width, group) for side in (0, width) for lane in range(0, group, 2)]
        if len(vectors) == 2 and width < count:  # already one sum to a lane
            return builder.shuffle_vector(*vectors, ir.VectorType(I32, count)(list(range(count))))
        vectors = [add(a, b, even, 1) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    (total,) = vectors
    while (half := total.type.count // 2) >= count:
        total = add(total, total, list(range(half)), half)
    return total


def _emit_dots(
    builder: ir.IRBuilder, vector: ir.VectorType, rows: int, columns: ir.Value, K: ir.Value, operands: list[Operand]
) -> None:
    C, Z, A, B = operands
    tile_indices = list(product(range(rows), range(DOT_COLUMNS)))
    sums = {tile_index: cgutils.alloca_once_value(builder, vector(None)) for tile_index in tile_indices}
    exists = [builder.icmp_signed("<", I64(j), columns) for j in range(DOT_COLUMNS)]
    starts = [A.row(I64(i)) for i in range(rows)]
    starts += [B.element(I64(0), builder.select(exists[j], I64(j), I64(0))) for j in range(DOT_COLUMNS)]

    def add_products(index: ir.Value, mask: ir.Value) -> None:
        offset = builder.mul(index, I64(TILE.vector_bytes))
        values = [masked_load(builder, advance(builder, start, offset), vector, mask) for start in starts]
        for i, j in tile_indices:
            builder.store(multiply_add(builder, values[i], values[rows + j], builder.load(sums[i, j])), sums[i, j])

    whole, rest = builder.udiv(K, I64(vector.count)), builder.urem(K, I64(vector.count))
    with cgutils.for_range(builder, whole) as loop:
        add_products(loop.index, make_lane_mask(builder, I64(vector.count), vector.count))
    with builder.if_then(cgutils.is_true(builder, rest)):
        add_products(whole, make_lane_mask(builder, rest, vector.count))

    totals = [_sum_lanes_of_each(builder, [builder.load(sums[i, j]) for j in range(DOT_COLUMNS)]) for i in range(rows)]
    adds, itemsize = emit_is_present(builder, Z.address), I64(TILE.vector_bytes // vector.count)

    def store_result(i: int, j: int, value: ir.Value) -> None:
        with builder.if_else(adds) as (adding, plain):
            with adding:
                addend = load(builder, Z.element(I64(i), I64(j)), value.type)
                store(builder, C.element(I64(i), I64(j)), builder.fadd(value, addend))
            with plain:
                store(builder, C.element(I64(i), I64(j)), value)

    c_dense, z_dense = (builder.icmp_signed("==", operand.column_bytes, itemsize) for operand in (C, Z))
    dense = builder.and_(c_dense, builder.or_(z_dense, builder.not_(adds)))
    with builder.if_else(builder.and_(dense, exists[-1])) as (as_vector, by_element):
        with as_vector:
            for i in range(rows):
                store_result(i, 0, totals[i])
        with by_element:
            for i, j in tile_indices:
                with builder.if_then(exists[j]):
                    store_result(i, j, builder.extract_element(totals[i], I32(j)))


@primitive
def dots(rows: types.Integer, columns: types.Integer, K: types.Integer, *matrices: ViewType) -> Any:
    """dots(rows, columns, K, C, Z, A, B): C = Z + A B, for at most `DOT_ROWS` rows and any number of columns.

    A and B.T are dense. Z may be C, or absent.
    """
    vector = get_vector_type(matrices[0].dtype)

    def emit(_: Any, builder: ir.IRBuilder, rows: ir.Value, columns: ir.Value, K: ir.Value, *views: ir.Value) -> None:
        for height in emit_switch_cases(builder, rows, DOT_ROWS):
            with cgutils.for_range_slice(builder, I64(0), columns, I64(DOT_COLUMNS)) as (j, _count):
                C, Z, _A, B = operands = [Operand(builder, view) for view in views]
                for operand in C, Z, B:
                    operand.address = operand.element(I64(0), j)
                _emit_dots(builder, vector, height, builder.sub(columns, j), K, operands)

    return types.none, emit
