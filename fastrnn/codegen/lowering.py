"""Small tools for teaching Numba new operations and for emitting LLVM instructions."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import lower_builtin

from fastrnn.codegen.compat import AbstractTemplate, cgutils, infer_global, types

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
VOID = ir.VoidType()
ADDRESS = I8.as_pointer()

# Given the Numba types of the arguments: None, or the result's type and emit(context, builder, *values).
Rule = Callable[..., tuple[types.Type, Callable[..., Any]] | None]


def implement(function: Any, rule: Rule, *patterns: tuple[Any, ...]) -> None:
    """Make `function` compile to what `rule` emits, for arguments whose Numba type classes match a pattern.

    Unlike `numba.extending.overload` this compiles no function per operator, so it is many times quicker.
    """

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[types.Type, ...], keywords: dict[str, Any]) -> Any:
            found = None if keywords else rule(*arguments)
            return found and found[0](*arguments)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        found = rule(*signature.args)
        assert found is not None
        result = found[1](context, builder, *values)
        return context.get_dummy_value() if signature.return_type == types.none else result

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def primitive(rule: Rule) -> Callable[..., Any]:
    """Turn a rule into a function that kernels can call."""

    def function(*arguments: Any) -> Any:
        raise TypeError(f"{rule.__name__} exists only in compiled code")

    function.__name__, function.__doc__ = rule.__name__, rule.__doc__
    implement(function, rule, (types.VarArg(types.Any),))
    return function


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function by name."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def advance(builder: ir.IRBuilder, address: ir.Value, offset_bytes: ir.Value | int) -> ir.Value:
    return builder.gep(address, [I64(offset_bytes) if isinstance(offset_bytes, int) else offset_bytes])


def load(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    """Callers' arrays may sit at any address, so no alignment is promised."""
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def splat(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    undefined = ir.VectorType(scalar.type, count)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, I32(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(I32, count)(None))


def get_type_suffix(vector: ir.VectorType) -> str:
    """How the name of an overloaded LLVM intrinsic spells a vector type, such as v16f32."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """`llvm.fma` would call libm once per lane on a CPU without FMA."""
    return call(builder, f"llvm.fmuladd.{get_type_suffix(a.type)}", a.type, a, b, c)


def read_clock(builder: ir.IRBuilder) -> ir.Value:
    return call(builder, "llvm.readcyclecounter", I64)


def make_opaque(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The same integer, of which the optimiser then knows nothing."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


def prefetch_line(builder: ir.IRBuilder, address: ir.Value, to_write: bool = False) -> None:
    """Ask for a cache line. Any address is allowed."""
    nearest_cache, data = I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", VOID, address, I32(int(to_write)), nearest_cache, data)
