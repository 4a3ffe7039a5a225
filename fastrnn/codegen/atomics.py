"""Atomic operations on the first element of an `Integers` view. All are sequentially consistent."""

from typing import Any

from llvmlite import ir

from fastrnn.codegen.compat import types
from fastrnn.codegen.lowering import I64, primitive
from fastrnn.codegen.view import ViewType, unpack_members


def _get_pointer(builder: ir.IRBuilder, view: ir.Value) -> ir.Value:
    return builder.bitcast(unpack_members(builder, view)[0], I64.as_pointer())


def _make_update_rule(operation: str) -> Any:
    return types.int64, lambda _, builder, view, value: builder.atomic_rmw(
        operation, _get_pointer(builder, view), value, "seq_cst"
    )


@primitive
def atomic_load(word: ViewType) -> Any:
    """Return the value."""
    return types.int64, lambda _, builder, view: builder.load_atomic(_get_pointer(builder, view), "seq_cst", 8)


@primitive
def atomic_exchange(word: ViewType, value: types.Integer) -> Any:
    """Store `value`, and return the previous one."""
    return _make_update_rule("xchg")


@primitive
def atomic_add(word: ViewType, value: types.Integer) -> Any:
    """Add `value`, and return the previous one."""
    return _make_update_rule("add")


@primitive
def compare_exchange(word: ViewType, expected: types.Integer, value: types.Integer) -> Any:
    """Store `value` if the word holds `expected`, and return whether it did."""

    def emit(_: Any, builder: ir.IRBuilder, view: ir.Value, expected: ir.Value, value: ir.Value) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(_get_pointer(builder, view), expected, value, "seq_cst"), 1)

    return types.boolean, emit
