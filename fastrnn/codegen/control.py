"""A thread's floating-point mode, and the spin-loop hint: the instructions that differ by architecture.

A kernel's body is translated once for all targets, so it calls these by name, and each wrapper module defines them.
"""

from typing import Any

from llvmlite import ir

from fastrnn.codegen.compat import cgutils, types
from fastrnn.codegen.lowering import I32, I64, VOID, call, primitive
from fastrnn.codegen.target import Target

_GET_MODE, _SET_MODE, _FLUSH, _SPIN = (f"fastrnn_{name}" for name in ("get_mode", "set_mode", "flush", "spin"))
_X86_FLUSH_MODE, _ARM_FLUSH_MODE = 0x9FC0, 1 << 24  # also round to nearest, with no traps


def define_control_functions(module: ir.Module, target: Target) -> None:
    def define_function(name: str, result: ir.Type, *parameters: ir.Type) -> ir.IRBuilder:
        return ir.IRBuilder(ir.Function(module, ir.FunctionType(result, parameters), name).append_basic_block())

    builder = define_function(_GET_MODE, I64)
    if target.is_x86:
        register = cgutils.alloca_once(builder, I32)
        call(builder, "llvm.x86.sse.stmxcsr", VOID, register)
        builder.ret(builder.zext(builder.load(register), I64))
    else:
        builder.ret(call(builder, "llvm.aarch64.get.fpcr", I64) if target.is_arm else I64(0))

    builder = define_function(_SET_MODE, VOID, I64)
    (mode,) = builder.function.args
    if target.is_x86:
        call(builder, "llvm.x86.sse.ldmxcsr", VOID, cgutils.alloca_once_value(builder, builder.trunc(mode, I32)))
    elif target.is_arm:
        call(builder, "llvm.aarch64.set.fpcr", VOID, mode)
    builder.ret_void()

    builder = define_function(_FLUSH, I64)
    previous = emit_get_float_mode(builder)
    emit_set_float_mode(builder, I64(_X86_FLUSH_MODE if target.is_x86 else _ARM_FLUSH_MODE))
    builder.ret(previous)

    builder = define_function(_SPIN, VOID)
    if target.is_x86:
        call(builder, "llvm.x86.sse2.pause", VOID)
    elif target.is_arm:
        call(builder, "llvm.aarch64.isb", VOID, I32(15))  # YIELD does nothing on most cores
    builder.ret_void()


def emit_get_float_mode(builder: ir.IRBuilder) -> ir.Value:
    return call(builder, _GET_MODE, I64)


def emit_set_float_mode(builder: ir.IRBuilder, mode: ir.Value) -> None:
    call(builder, _SET_MODE, VOID, mode)


def emit_flush_subnormals(builder: ir.IRBuilder) -> ir.Value:
    return call(builder, _FLUSH, I64)


@primitive
def flush_subnormals() -> Any:
    """Treat subnormals as zero on this thread, since each would cost a hundred cycles. Return the previous mode."""
    return types.int64, lambda _, builder: emit_flush_subnormals(builder)


@primitive
def set_float_mode(mode: types.Integer) -> Any:
    """Restore a mode that `flush_subnormals` returned."""
    return types.none, lambda _, builder, value: emit_set_float_mode(builder, value)


@primitive
def hint_spin_wait() -> Any:
    """Tell the CPU that this is a spin loop, so that the core's other hardware thread gets its resources."""
    return types.none, lambda _, builder: call(builder, _SPIN, VOID)
