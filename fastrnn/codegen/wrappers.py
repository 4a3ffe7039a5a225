"""The exported functions around a compiled body: how Python, other kernels and worker threads call it.

Python calls an entry as a builtin function. That takes tens of nanoseconds with any number of arrays, where a Numba
dispatcher takes a microsecond, and one compilation serves all array layouts.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from fastrnn.codegen.compat import cgutils, types
from fastrnn.codegen.control import (
    define_control_functions,
    emit_flush_subnormals,
    emit_get_float_mode,
    emit_set_float_mode,
)
from fastrnn.codegen.lowering import ADDRESS, I8, I32, I64, VOID, advance, call, load
from fastrnn.codegen.record import ROUTINE, RecordType, spill
from fastrnn.codegen.target import Target
from fastrnn.codegen.team import MAX_THREADS, Team
from fastrnn.codegen.view import ViewType

# Byte offsets in an ndarray and its dtype. NumPy 2 fixes them: every compiled extension has them built in.
_HEADER = object.__basicsize__
_ARRAY_DATA, _ARRAY_NDIM, _ARRAY_STRIDES, _ARRAY_DTYPE = _HEADER, _HEADER + 8, _HEADER + 24, _HEADER + 40
_OBJECT_TYPE = _HEADER - 8
_DTYPE_KIND, _DTYPE_ITEMSIZE = _HEADER + 8, _HEADER + 24

_OBJECTS = {"None": None, "ndarray": np.ndarray, "int": int, "TypeError": TypeError}
_PYTHON_API = (
    *("PyErr_Occurred", "PyErr_SetString", "PyEval_RestoreThread", "PyEval_SaveThread", "Py_IncRef"),
    *("PyFloat_AsDouble", "PyFloat_FromDouble", "PyLong_AsLongLong", "PyLong_FromLongLong"),
    *("PyTuple_Size", "PyType_IsSubtype"),
)

# Emits the call of the compiled body, given a builder and the arguments.
Body = Callable[[ir.IRBuilder, list[ir.Value]], ir.Value]


def register_symbols() -> None:
    """Tell the loader this process's addresses for everything that wrappers refer to."""
    for name, value in _OBJECTS.items():
        llvm.add_symbol(f"fastrnn_{name}", id(value))
    for name in _PYTHON_API:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)


def _get_python_object(builder: ir.IRBuilder, name: str) -> ir.Value:
    symbol = f"fastrnn_{name}"
    return builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, I8, symbol)


def _load_object_type(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return load(builder, advance(builder, value, _OBJECT_TYPE), ADDRESS)


def _begin_function(module: ir.Module, signature: ir.FunctionType, name: str) -> ir.IRBuilder:
    return ir.IRBuilder(ir.Function(module, signature, name).append_basic_block())


def _fail_unless(builder: ir.IRBuilder, condition: ir.Value, message: str) -> None:
    with builder.if_then(builder.not_(condition), likely=False):
        text = cgutils.make_bytearray(f"kernel argument {message}\0".encode())
        constant = cgutils.global_constant(builder.module, builder.module.get_unique_name("message"), text)
        call(
            builder,
            "PyErr_SetString",
            VOID,
            _get_python_object(builder, "TypeError"),
            builder.bitcast(constant, ADDRESS),
        )
        builder.ret(ADDRESS(None))


def _unpack_view(builder: ir.IRBuilder, array: ir.Value, view: ViewType, name: str) -> ir.Value:
    """The last guard before a kernel. Shapes are the caller's to check. A matrix may be given as its only row."""
    result = cgutils.alloca_once_value(builder, view.llvm(None))
    message = f"{name} must be None or a {view.ndim}-dimensional {view.dtype} array"
    with builder.if_then(builder.icmp_unsigned("!=", array, _get_python_object(builder, "None"))):
        kind, plain = _load_object_type(builder, array), _get_python_object(builder, "ndarray")
        with builder.if_then(builder.icmp_unsigned("!=", kind, plain)):
            _fail_unless(
                builder, cgutils.is_true(builder, call(builder, "PyType_IsSubtype", I32, kind, plain)), message
            )
        dtype = load(builder, advance(builder, array, _ARRAY_DTYPE), ADDRESS)
        ndim = load(builder, advance(builder, array, _ARRAY_NDIM), I32)
        is_row = builder.icmp_signed("==", ndim, I32(1)) if view.ndim == 2 else cgutils.false_bit
        matches = builder.or_(is_row, builder.icmp_signed("==", ndim, I32(view.ndim)))
        for owner, offset, expected in (
            (dtype, _DTYPE_KIND, I8(ord(np.dtype(view.dtype.name).kind))),
            (dtype, _DTYPE_ITEMSIZE, I64(view.itemsize)),
        ):
            found = load(builder, advance(builder, owner, offset), expected.type)
            matches = builder.and_(matches, builder.icmp_signed("==", found, expected))
        _fail_unless(builder, matches, message)
        address, strides = (load(builder, advance(builder, array, at), ADDRESS) for at in (_ARRAY_DATA, _ARRAY_STRIDES))
        offsets = [builder.select(is_row, I64(0), I64(8 * axis)) for axis in range(view.ndim)]
        steps = [load(builder, advance(builder, strides, offset), I64) for offset in offsets]
        steps[0] = builder.select(is_row, I64(0), steps[0])
        builder.store(cgutils.pack_struct(builder, [address, *steps]), result)
    return builder.load(result)


def _unpack_record(builder: ir.IRBuilder, item: ir.Value, kind: RecordType) -> ir.Value:
    """A record comes from a tuple that starts with its fields, or from the address of a `record.StoredRecord`."""
    result = cgutils.alloca_once(builder, ADDRESS)
    with builder.if_else(
        builder.icmp_unsigned("==", _load_object_type(builder, item), _get_python_object(builder, "int"))
    ) as branches:
        with branches[0]:
            builder.store(builder.inttoptr(call(builder, "PyLong_AsLongLong", I64, item), ADDRESS), result)
        with branches[1]:
            builder.store(spill(builder, _unpack_items(builder, item, kind.fields)), result)
    return builder.load(result)


def _unpack_team(builder: ir.IRBuilder, item: ir.Value) -> ir.Value:
    """A root team comes from the address of its pool."""
    pool = call(builder, "PyLong_AsLongLong", I64, item)
    size = builder.select(cgutils.is_true(builder, pool), I64(MAX_THREADS), I64(1))
    return spill(builder, [builder.inttoptr(pool, ADDRESS), I64(0), size, emit_get_float_mode(builder)])


def _unpack_list(builder: ir.IRBuilder, items: ir.Value, view: ViewType, name: str) -> ir.Value:
    """A list of views comes from a tuple of any length, and lies on the stack."""
    count = call(builder, "PyTuple_Size", I64, items)
    _fail_unless(builder, builder.icmp_signed(">=", count, I64(0)), f"{name} must be a tuple")
    views, first_item = builder.alloca(view.llvm, count), advance(builder, items, tuple.__basicsize__)
    with cgutils.for_range(builder, count) as loop:
        item = load(builder, advance(builder, first_item, builder.mul(loop.index, I64(tuple.__itemsize__))), ADDRESS)
        builder.store(_unpack_view(builder, item, view, name), builder.gep(views, [loop.index]))
    return views


def _unpack_items(builder: ir.IRBuilder, items: ir.Value, fields: dict[str, types.Type]) -> list[ir.Value]:
    """Convert a Python tuple."""
    values, count = [], call(builder, "PyTuple_Size", I64, items)
    _fail_unless(builder, builder.icmp_signed(">=", count, I64(len(fields))), "is missing")
    for position, (name, kind) in enumerate(fields.items()):
        item = load(builder, advance(builder, items, tuple.__basicsize__ + position * tuple.__itemsize__), ADDRESS)
        if isinstance(kind, ViewType):
            values.append(_unpack_view(builder, item, kind, name))
        elif isinstance(kind, RecordType):
            values.append(
                _unpack_team(builder, item) if kind.declaration is Team else _unpack_record(builder, item, kind)
            )
        elif isinstance(kind, types.CPointer) and isinstance(kind.dtype, ViewType):
            values.append(_unpack_list(builder, item, kind.dtype, name))
        elif isinstance(kind, types.CPointer):  # lists of records exist only in stored ones
            _fail_unless(builder, cgutils.false_bit, f"{name} must be part of a stored record")
            values.append(ADDRESS(None))
        elif isinstance(kind, types.UniTuple):
            elements = {f"{name}[{k}]": element for k, element in enumerate(kind)}
            values.append(cgutils.pack_array(builder, _unpack_items(builder, item, elements)))
        elif kind == types.float64:
            values.append(call(builder, "PyFloat_AsDouble", ir.DoubleType(), item))
        else:
            values.append(call(builder, "PyLong_AsLongLong", I64, item))
    return values


def emit_entry(
    module: ir.Module, target: Target, body: Body, fields: dict[str, types.Type], result: types.Type
) -> None:
    """Export `entry`, a METH_VARARGS function that releases the GIL and flushes subnormals around the body."""
    define_control_functions(module, target)
    builder = _begin_function(module, ir.FunctionType(ADDRESS, [ADDRESS, ADDRESS]), "entry")
    arguments = _unpack_items(builder, builder.function.args[1], fields)
    with builder.if_then(cgutils.is_not_null(builder, call(builder, "PyErr_Occurred", ADDRESS)), likely=False):
        builder.ret(ADDRESS(None))
    thread = call(builder, "PyEval_SaveThread", ADDRESS)
    caller_mode = emit_flush_subnormals(builder)
    value = body(builder, arguments)
    emit_set_float_mode(builder, caller_mode)
    call(builder, "PyEval_RestoreThread", VOID, thread)
    if result == types.none:
        call(builder, "Py_IncRef", VOID, _get_python_object(builder, "None"))
        builder.ret(_get_python_object(builder, "None"))
    else:
        builder.ret(
            call(builder, "PyFloat_FromDouble" if result == types.float64 else "PyLong_FromLongLong", ADDRESS, value)
        )


def emit_routine(module: ir.Module, target: Target, body: Body, fields: dict[str, types.Type], _: types.Type) -> None:
    """Export `routine`, for `record.invoke` and `parallel_for`."""
    define_control_functions(module, target)
    builder = _begin_function(module, ROUTINE, "routine")
    routine = builder.function
    routine.args[0].add_attribute("noalias")  # lets LLVM keep the record's fields in registers across stores
    body(builder, list(routine.args[: len(fields)]))
    builder.ret_void()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def make_builtin_function(name: str, address: int) -> Callable[..., Any]:
    """A Python function for a loaded `entry`."""
    positional_arguments = 1  # METH_VARARGS
    definition = _MethodDefinition(name.encode(), address, positional_arguments, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # CPython expects a definition to live for ever
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), None, None)
