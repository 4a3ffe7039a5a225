"""AVX-512 BF16. A pair of bfloat16 travels in the bits of one float32, so views, copies and tiles serve unchanged."""

from typing import Any

from llvmlite import ir

from fastrnn.codegen.lowering import I32, call, primitive
from fastrnn.codegen.tile import make_tile_primitive
from fastrnn.codegen.vector import VectorType


class _BFloat(ir.Type):
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_BFloat(), 32)


def _dot(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    pairs = builder.bitcast(a, _HALVES), builder.bitcast(b, _HALVES)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


def _round(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    halves = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first)
    return builder.bitcast(halves, ir.VectorType(ir.IntType(16), 32))


bfloat16_tiles = make_tile_primitive(_dot)


@primitive
def pair_along(first: VectorType, second: VectorType) -> Any:
    """Round 32 consecutive values to nearest, and pair each even one with the next."""
    return first, lambda _, builder, a, b: builder.bitcast(_round(builder, a, b), first.llvm)


@primitive
def pair_across(first: VectorType, second: VectorType) -> Any:
    """Round to nearest, and pair each lane of `first` with the same lane of `second`."""
    interleave = ir.VectorType(I32, 32)([k // 2 + 16 * (k % 2) for k in range(32)])

    def emit(_: Any, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        halves = _round(builder, a, b)
        return builder.bitcast(builder.shuffle_vector(halves, halves, interleave), first.llvm)

    return first, emit
