"""A Numba type for one vector register, with arithmetic operators."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import models, register_model

from fastrnn.codegen.compat import types
from fastrnn.codegen.lowering import I64, call, get_type_suffix, implement, primitive, splat
from fastrnn.codegen.target import TILE


def count_lanes(dtype: types.Type) -> int:
    return TILE.vector_bytes * 8 // dtype.bitwidth


def get_vector_type(dtype: types.Float) -> ir.VectorType:
    return ir.VectorType(ir.FloatType() if dtype == types.float32 else ir.DoubleType(), count_lanes(dtype))


class VectorType(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype, self.llvm = dtype, get_vector_type(dtype)
        super().__init__(f"Vector({dtype})")


class MaskType(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype, self.llvm = dtype, ir.VectorType(ir.IntType(1), count_lanes(dtype))
        super().__init__(f"Mask({dtype})")


class RegisterModel(models.PrimitiveModel):
    """For any Numba type that carries its LLVM type."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.llvm)


register_model(VectorType)(RegisterModel)
register_model(MaskType)(RegisterModel)


def as_vector(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, dtype: types.Float) -> ir.Value:
    if isinstance(kind, VectorType):
        return value
    return splat(builder, context.cast(builder, value, kind, dtype), count_lanes(dtype))


def _define_binary(operation: Any, result: type, emit: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> None:
    def rule(*operands: types.Type) -> Any:
        dtypes = {kind.dtype for kind in operands if isinstance(kind, VectorType)}
        if len(dtypes) != 1 or not all(isinstance(kind, VectorType | types.Number) for kind in operands):
            return None
        (dtype,) = dtypes

        def emit_on_vectors(context: Any, builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
            pairs = zip(values, operands, strict=True)
            return emit(builder, *(as_vector(context, builder, value, kind, dtype) for value, kind in pairs))

        return result(dtype), emit_on_vectors

    implement(operation, rule, (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType))


def _define_arithmetic(instruction: str, *operations: Any) -> None:
    for operation in operations:
        # "contract" allows FMA and nothing else, so NaN and infinity behave.
        _define_binary(operation, VectorType, lambda b, x, y: getattr(b, instruction)(x, y, flags=("contract",)))


def _define_comparison(symbol: str, operation: Any) -> None:
    _define_binary(operation, MaskType, lambda b, x, y: b.fcmp_ordered(symbol, x, y))


def make_vector_rule(x: types.Type, emit: Callable[[ir.IRBuilder, ir.Value], ir.Value]) -> Any:
    """The rule of a function from one vector to another."""
    return (x, lambda _, builder, value: emit(builder, value)) if isinstance(x, VectorType) else None


def _make_intrinsic_emitter(name: str) -> Callable[[ir.IRBuilder, ir.Value], ir.Value]:
    return lambda builder, x: call(builder, f"llvm.{name}.{get_type_suffix(x.type)}", x.type, x)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv, operator.itruediv)
_define_comparison("<", operator.lt)
_define_comparison("<=", operator.le)
_define_comparison(">", operator.gt)
_define_comparison(">=", operator.ge)
implement(operator.neg, lambda x: make_vector_rule(x, ir.IRBuilder.fneg), (VectorType,))
implement(abs, lambda x: make_vector_rule(x, _make_intrinsic_emitter("fabs")), (VectorType,))


@primitive
def get_vector_width(like: types.Type) -> Any:
    """The lanes in a vector of a view's or a record's float type."""
    return types.int64, lambda *_: I64(count_lanes(like.dtype))


@primitive
def sqrt(x: VectorType) -> Any:
    """The square root of each lane."""
    return make_vector_rule(x, _make_intrinsic_emitter("sqrt"))


@primitive
def where(mask: MaskType, chosen: types.Type, other: types.Type) -> Any:
    """`chosen` in the lanes where the mask holds and `other` elsewhere. Either may be a scalar."""

    def emit(context: Any, builder: ir.IRBuilder, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        a, b = as_vector(context, builder, a, chosen, mask.dtype), as_vector(context, builder, b, other, mask.dtype)
        return builder.select(condition, a, b)

    return VectorType(mask.dtype), emit


@primitive
def sum_lanes(x: VectorType) -> Any:
    """The sum of the lanes, as a scalar."""

    def emit(_: Any, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        total = call(
            builder, f"llvm.vector.reduce.fadd.{get_type_suffix(x.llvm)}", x.llvm.element, x.llvm.element(-0.0), value
        )
        total.fastmath.add("reassoc")
        return total

    return x.dtype, emit
