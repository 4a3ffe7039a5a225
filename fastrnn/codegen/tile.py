"""The register tile under every matrix product, and the block transpose under every change of layout."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from llvmlite import ir

from fastrnn.codegen.compat import cgutils, types
from fastrnn.codegen.lowering import (
    I32,
    I64,
    advance,
    call,
    get_type_suffix,
    load,
    make_opaque,
    multiply_add,
    prefetch_line,
    primitive,
    splat,
    store,
)
from fastrnn.codegen.target import TILE
from fastrnn.codegen.vector import get_vector_type
from fastrnn.codegen.view import ViewType, emit_is_present, make_lane_mask, masked_load, masked_store, unpack_members

INDEPENDENT_SUMS = 8  # two FMA pipes with a latency of four cycles
MIN_PREFETCH_ROUNDS = 96  # rounds that give a tile of C time to arrive from memory
GROUP_BYTES = 16  # shuffles within this much of a vector are cheap
PEAK_ACCUMULATORS = TILE.registers - 4

Accumulate = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]


class Operand:
    """A matrix view while a tile is being emitted."""

    def __init__(self, builder: ir.IRBuilder, view: ir.Value) -> None:
        self.builder = builder
        self.address, self.row_bytes, self.column_bytes = unpack_members(builder, view)

    def row(self, index: ir.Value) -> ir.Value:
        return advance(self.builder, self.address, self.builder.mul(index, self.row_bytes))

    def vector(self, row: ir.Value, index: int) -> ir.Value:
        return advance(self.builder, self.row(row), index * TILE.vector_bytes)

    def element(self, row: ir.Value, column: ir.Value) -> ir.Value:
        return advance(self.builder, self.row(row), self.builder.mul(column, self.column_bytes))


def _splat_elements(builder: ir.IRBuilder, address: ir.Value, vector: ir.VectorType, group: int) -> list[ir.Value]:
    """A vector full of each of some adjacent elements, from one load."""
    picks, positions = ir.VectorType(I32, vector.count), range(vector.count)
    short = load(builder, address, ir.VectorType(vector.element, group))
    broadcast_row = builder.shuffle_vector(short, short, picks([lane % group for lane in positions]))
    # Or LLVM would merge the shuffles, and load each element after all.
    broadcast_row = call(builder, f"llvm.arithmetic.fence.{get_type_suffix(vector)}", vector, broadcast_row)
    starts = [lane - lane % group for lane in positions]
    return [
        builder.shuffle_vector(broadcast_row, broadcast_row, picks([start + k for start in starts]))
        for k in range(group)
    ]


def _emit_tile(
    builder: ir.IRBuilder,
    accumulate: Accumulate,
    vector: ir.VectorType,
    rows: int,
    vectors: int,
    K: ir.Value,
    operands: list[Operand],
) -> None:
    C, Z, A, B, prefetches = operands
    tile_indices = list(product(range(rows), range(vectors)))
    # A small tile keeps several partial sums per element, or it would wait on the latency of each FMA.
    splits = min(4, -(-INDEPENDENT_SUMS // len(tile_indices)))
    group = GROUP_BYTES * vector.count // TILE.vector_bytes if rows == 1 and vectors <= TILE.vectors else 1
    sums = [
        {tile_index: cgutils.alloca_once_value(builder, vector(None)) for tile_index in tile_indices}
        for _ in range(max(splits, group))
    ]

    # Left to itself, LLVM derives each row's address from the last one's, with an addition per row and round.
    offsets = [I64(0), *(make_opaque(builder, builder.mul(I64(i), A.row_bytes)) for i in range(1, rows))]
    panel_bytes = builder.mul(K, B.row_bytes)
    b_offsets = [
        builder.add(builder.mul(panel_bytes, I64(j // TILE.vectors)), I64(j % TILE.vectors * TILE.vector_bytes))
        for j in range(vectors)
    ]
    a_at, b_at = (cgutils.alloca_once_value(builder, operand.address) for operand in (A, B))

    def add_outer_product(into: dict[tuple[int, int], ir.Value], known: ir.Value | None = None) -> None:
        column, row = make_opaque(builder, builder.load(a_at)), builder.load(b_at)
        b = [load(builder, advance(builder, row, b_offsets[j]), vector) for j in range(vectors)]
        for i in range(rows):
            a = known or splat(
                builder, load(builder, advance(builder, column, offsets[i]), vector.element), vector.count
            )
            for j in range(vectors):
                builder.store(accumulate(builder, a, b[j], builder.load(into[i, j])), into[i, j])
        builder.store(advance(builder, column, A.column_bytes), a_at)
        builder.store(advance(builder, row, B.row_bytes), b_at)

    def add_products(splits: int, in_groups: bool) -> None:
        rounds = builder.udiv(K, I64(splits))
        with cgutils.for_range(builder, rounds) as loop:
            prefetch_line(builder, prefetches.row(builder.mul(loop.index, I64(splits))))
            for first in range(0, splits, group if in_groups else 1):
                elements = _splat_elements(builder, builder.load(a_at), vector, group) if in_groups else [None]
                for into, element in zip(sums[first:], elements, strict=False):
                    add_outer_product(into, element)
        if splits > 1:
            with cgutils.for_range(builder, K, start=builder.mul(rounds, I64(splits))):
                add_outer_product(sums[0])

    if len(tile_indices) > INDEPENDENT_SUMS:
        with builder.if_then(builder.icmp_signed(">=", K, I64(MIN_PREFETCH_ROUNDS))):
            for i, j in tile_indices:
                prefetch_line(builder, C.vector(I64(i), j))

    if group == 1:
        add_products(splits, False)
    else:  # one row is held up by its loads, so take those of A in groups where they are adjacent
        with builder.if_else(builder.icmp_signed("==", A.column_bytes, I64(GROUP_BYTES // group))) as (
            dense,
            by_element,
        ):
            with dense:
                add_products(len(sums), True)
            with by_element:
                add_products(splits, False)

    totals = {tile_index: builder.load(sums[0][tile_index]) for tile_index in tile_indices}
    for partial, tile_index in product(sums[1:], tile_indices):
        totals[tile_index] = builder.fadd(totals[tile_index], builder.load(partial[tile_index]))
    with builder.if_else(emit_is_present(builder, Z.address)) as (adding, plain):
        with adding:
            for (i, j), total in totals.items():
                store(builder, C.vector(I64(i), j), builder.fadd(total, load(builder, Z.vector(I64(i), j), vector)))
        with plain:
            for (i, j), total in totals.items():
                store(builder, C.vector(I64(i), j), total)


def emit_switch_cases(builder: ir.IRBuilder, selector: ir.Value, count: int) -> Iterator[int]:
    """Yield 1 to `count`, with the builder inside the branch that runs when `selector` has that value."""
    end = builder.append_basic_block()
    switch = builder.switch(selector, end)
    for case in range(1, count + 1):
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(I64(case), builder.block)
        yield case
        builder.branch(end)
    builder.position_at_end(end)


def make_tile_primitive(accumulate: Accumulate) -> Callable[..., None]:
    """The tiles of a product whose inner step is `accumulate(builder, a, b, sum)`."""

    @primitive
    def tiles(
        panels: types.Type, count: types.Type, rows: types.Type, vectors: types.Type, K: types.Type, *matrices: ViewType
    ) -> Any:
        """tiles(panels, count, rows, vectors, K, C, Z, A, B, prefetches): C = Z + A B, in `count` tiles per panel.

        Each has at most `TILE.rows` rows of at most `TILE.vectors` whole vectors. C, Z and B (K rows) are dense; A (K
        columns) has any strides. Z may be C, or absent. The sum starts from zero and meets Z last, so accumulating into
        C rounds once per call. Each panel of B follows the K rows of the one before, and has the next columns of C.
        Round k of tile n prefetches `prefetches[k, n]`.
        """
        vector = get_vector_type(matrices[0].dtype)

        def emit(_: Any, builder: ir.IRBuilder, *values: ir.Value) -> None:
            panels, count, rows, vectors, K, *views = values

            def emit_panels(height: int, width: int, first: ir.Value, span: int) -> ir.Value:
                """Tiles that are `span` panels wide, from panel `first` on. Return the first panel that is left."""
                stop = builder.sub(panels, builder.urem(builder.sub(panels, first), I64(span)))
                with (
                    cgutils.for_range_slice(builder, first, stop, I64(span)) as (panel, _),
                    cgutils.for_range(builder, count) as tile,
                ):
                    C, Z, A, B, prefetches = operands = [Operand(builder, view) for view in views]
                    for operand in C, Z, A:
                        operand.address = operand.row(builder.mul(tile.index, I64(height)))
                    for operand in C, Z:
                        operand.address = operand.element(I64(0), builder.mul(panel, I64(width * vector.count)))
                    B.address = B.row(builder.mul(panel, K))
                    prefetches.address = prefetches.element(I64(0), builder.add(builder.mul(panel, count), tile.index))
                    _emit_tile(builder, accumulate, vector, height, width * span, K, operands)
                return stop

            for width in emit_switch_cases(builder, vectors, TILE.vectors):
                for height in emit_switch_cases(builder, rows, TILE.rows):
                    # A tile of few rows takes several panels, so that each element of A serves more sums.
                    first, span = I64(0), INDEPENDENT_SUMS // (height * width) if width == TILE.vectors else 1
                    while span > 1:
                        first, span = emit_panels(height, width, first, span), span // 2
                    emit_panels(height, width, first, 1)

        return types.none, emit

    return tiles


float_tiles = make_tile_primitive(multiply_add)


@primitive
def run_register_fmas(rounds: types.Integer, values: ViewType) -> Any:
    """Do nothing but `rounds` FMAs on each of `PEAK_ACCUMULATORS` vectors, which are the rows of `values`."""
    vector = get_vector_type(values.dtype)

    def emit(_: Any, builder: ir.IRBuilder, rounds: ir.Value, view: ir.Value) -> None:
        rows = [Operand(builder, view).row(I64(i)) for i in range(PEAK_ACCUMULATORS)]
        sums = [cgutils.alloca_once_value(builder, load(builder, row, vector)) for row in rows]
        half = vector([0.5] * vector.count)
        with cgutils.for_range(builder, rounds):
            for total in sums:
                builder.store(multiply_add(builder, builder.load(total), half, half), total)
        for row, total in zip(rows, sums, strict=True):
            store(builder, row, builder.load(total))

    return types.none, emit


@primitive
def transpose(rows: types.Integer, columns: types.Integer, *matrices: ViewType) -> Any:
    """transpose(rows, columns, C, Z, A): C = Z + A, on at least one and at most `lanes` rows and columns.

    C, Z and A.T are dense. Z may be C, or absent.
    """
    vector = get_vector_type(matrices[0].dtype)
    width = vector.count

    def emit(_: Any, builder: ir.IRBuilder, rows: ir.Value, columns: ir.Value, *views: ir.Value) -> None:
        C, Z, A = (Operand(builder, view) for view in views)
        row_mask, column_mask = make_lane_mask(builder, rows, width), make_lane_mask(builder, columns, width)
        block = []
        for j in range(width):
            column = builder.select(builder.icmp_signed("<", I64(j), columns), I64(j), I64(0))
            block.append(masked_load(builder, A.element(I64(0), column), vector, row_mask))

        # Swap the off-diagonal halves, then the off-diagonal quarters of each half, and so on.
        for size in (width >> level for level in range(1, width.bit_length())):
            low = ir.VectorType(I32, width)([width + j - size if j & size else j for j in range(width)])
            high = ir.VectorType(I32, width)([width + j if j & size else j + size for j in range(width)])
            for i in (i for i in range(width) if not i & size):
                pair = block[i], block[i + size]
                block[i], block[i + size] = builder.shuffle_vector(*pair, low), builder.shuffle_vector(*pair, high)

        with builder.if_else(builder.icmp_signed("==", columns, I64(width))) as branches:
            for mask, branch in zip((column_mask.type([1] * width), column_mask), branches, strict=True):
                with branch:  # a masked store is slow on some CPUs, even if the mask is full
                    for i, row in enumerate(block):
                        with builder.if_then(builder.icmp_signed("<", I64(i), rows)):
                            total = cgutils.alloca_once_value(builder, row)
                            with builder.if_then(emit_is_present(builder, Z.address)):
                                builder.store(
                                    builder.fadd(row, masked_load(builder, Z.row(I64(i)), vector, mask)), total
                                )
                            masked_store(builder, C.row(I64(i)), builder.load(total), mask)

    return types.none, emit
