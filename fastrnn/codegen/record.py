"""Records: annotated named tuples that compiled code passes by address, and calls that take one.

A kernel reads a record's fields by name and makes a new one with `record(SomeTuple(...))`. Passing an address keeps
calls cheap however many fields there are, and lets separately compiled routines share the layout.
"""

import array
import functools
from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin, get_type_hints

from llvmlite import ir
from numba.extending import lower_getattr_generic, register_model

from fastrnn.codegen.compat import AttributeTemplate, cgutils, infer_getattr, types
from fastrnn.codegen.lowering import ADDRESS, I64, VOID, primitive, read_clock
from fastrnn.codegen.values import Flags, Integers, Matrix, Row, View3D
from fastrnn.codegen.vector import RegisterModel
from fastrnn.codegen.view import ViewType

# routine(record, task index, team)
ROUTINE = ir.FunctionType(VOID, [ADDRESS, I64, ADDRESS])


class RecordType(types.Type):
    llvm = ADDRESS

    def __init__(self, declaration: type, real: types.Float) -> None:
        self.fields = {name: get_numba_type(hint, real) for name, hint in get_type_hints(declaration).items()}
        if all(field == types.int64 for field in self.fields.values()):
            real = None  # it has the same type in the kernels for every float type
        self.declaration, self.dtype = declaration, real
        super().__init__(f"{declaration.__module__}.{declaration.__qualname__}({real})")

    def layout(self, context: Any) -> ir.LiteralStructType:
        return ir.LiteralStructType([context.get_value_type(field) for field in self.fields.values()])


register_model(RecordType)(RegisterModel)


@functools.cache
def get_numba_type(hint: Any, real: types.Float) -> types.Type:
    """The Numba type for an annotation, in a kernel compiled for the float type `real`."""
    simple = {
        int: types.int64,
        bool: types.int64,
        float: types.float64,
        None: types.none,
        type(None): types.none,
        Row: ViewType(real, 1),
        Matrix: ViewType(real, 2),
        View3D: ViewType(real, 3),
        Integers: ViewType(types.int64, 1),
        Flags: ViewType(types.boolean, 2),
    }
    if hint in simple:
        return simple[hint]
    if get_origin(hint) is tuple:
        return types.UniTuple(get_numba_type(get_args(hint)[0], real), len(get_args(hint)))
    if get_origin(hint) is list:
        return types.CPointer(get_numba_type(get_args(hint)[0], real))
    return RecordType(hint, real)


@infer_getattr
class _RecordFields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, kind: RecordType, name: str) -> types.Type | None:
        return kind.fields.get(name)


@lower_getattr_generic(RecordType)
def _get_field(context: Any, builder: ir.IRBuilder, kind: RecordType, address: ir.Value, name: str) -> ir.Value:
    struct = builder.bitcast(address, kind.layout(context).as_pointer())
    return builder.load(cgutils.gep_inbounds(builder, struct, 0, list(kind.fields).index(name)))


class StoredRecord:
    """A record of integers, laid out once so that calls need not convert it. `address` is valid while this lives.

    Named tuples and lists in it are stored by address, and other tuples inline.
    """

    def __init__(self, fields: Sequence[Any]) -> None:
        self._inner: list[StoredRecord] = []
        self._words = array.array("q", self._flatten(fields))
        self.address = self._words.buffer_info()[0]

    def _flatten(self, fields: Sequence[Any]) -> Iterator[int]:
        for value in fields:
            if hasattr(value, "_fields") or isinstance(value, list):
                self._inner.append(StoredRecord(value))
                yield self._inner[-1].address
            elif isinstance(value, tuple):
                yield from self._flatten(value)
            else:
                yield value


def spill(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
    """The address of a new record on the stack."""
    with builder.goto_entry_block():
        struct = builder.alloca(ir.LiteralStructType([value.type for value in values]))
    for position, value in enumerate(values):
        builder.store(value, cgutils.gep_inbounds(builder, struct, 0, position))
    return builder.bitcast(struct, ADDRESS)


@primitive
def record(fields: types.BaseNamedTuple) -> Any:
    """A record with these fields. It lasts until the calling function returns, or this call runs again."""
    reals = (getattr(kind, "dtype", None) for kind in fields)
    real = next((real for real in reals if isinstance(real, types.Float)), types.float32)
    result = get_numba_type(fields.instance_class, real)

    def emit(context: Any, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        casts = zip(cgutils.unpack_tuple(builder, value, len(fields)), fields, result.fields.values(), strict=True)
        return spill(builder, [context.cast(builder, *cast) for cast in casts])

    return result, emit


def call_routine(builder: ir.IRBuilder, address: ir.Value, fields: ir.Value) -> None:
    builder.call(builder.inttoptr(address, ROUTINE.as_pointer()), [fields, I64(0), ADDRESS(None)])


@primitive
def invoke(routine: types.Integer, job: RecordType) -> Any:
    """Call the routine at an address, with task index 0 and no team."""
    return types.none, lambda _, builder, *values: call_routine(builder, *values)


@primitive
def get_address(value: types.Type) -> Any:
    """The address of a record, a list or a view, as an integer."""

    def emit(_: Any, builder: ir.IRBuilder, operand: ir.Value) -> ir.Value:
        return builder.ptrtoint(builder.extract_value(operand, 0) if isinstance(value, ViewType) else operand, I64)

    return types.int64, emit


@primitive
def call_address(function: types.Integer, *arguments: types.Integer) -> Any:
    """Call a routine or a C function whose parameters are integers or pointers. Narrow a C `int` result to int32."""

    def emit(_: Any, builder: ir.IRBuilder, address: ir.Value, *values: ir.Value) -> ir.Value:
        return builder.call(builder.inttoptr(address, ir.FunctionType(I64, [I64] * len(values)).as_pointer()), values)

    return types.int64, emit


@primitive
def read_tick_counter() -> Any:
    """The CPU's time-stamp counter. Its frequency differs between CPUs, from 24 MHz to several GHz."""
    return types.int64, lambda _, builder: read_clock(builder)
