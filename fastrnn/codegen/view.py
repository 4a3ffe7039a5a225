"""A Numba type for strided memory: an address and strides in bytes, indexed as `values.View` describes."""

import operator
from typing import Any

from llvmlite import ir
from numba.extending import lower_getattr_generic, register_model

from fastrnn.codegen.compat import AttributeTemplate, cgutils, infer_getattr, types
from fastrnn.codegen.lowering import (
    ADDRESS,
    I32,
    I64,
    VOID,
    advance,
    call,
    get_type_suffix,
    implement,
    load,
    prefetch_line,
    primitive,
    splat,
    store,
)
from fastrnn.codegen.target import CACHE_LINE
from fastrnn.codegen.vector import MaskType, RegisterModel, VectorType, as_vector, count_lanes, get_vector_type


class ViewType(types.Type):
    def __init__(self, dtype: types.Type, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        self.itemsize = 1 if dtype == types.boolean else dtype.bitwidth // 8
        self.llvm = ir.LiteralStructType([ADDRESS, *[I64] * ndim])
        super().__init__(f"View({dtype}, {ndim})")


class LanesType(types.Type):
    llvm = ir.LiteralStructType([I64, I64])


LANES = LanesType("Lanes")
register_model(ViewType)(RegisterModel)
register_model(LanesType)(RegisterModel)


def unpack_members(builder: ir.IRBuilder, struct: ir.Value) -> list[ir.Value]:
    """A view's address and strides, or the start and count of lanes."""
    return cgutils.unpack_tuple(builder, struct, len(struct.type))


def emit_is_present(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.icmp_unsigned("!=", address, ADDRESS(None))


def make_lane_mask(builder: ir.IRBuilder, count: ir.Value, width: int) -> ir.Value:
    positions = ir.VectorType(I32, width)(list(range(width)))
    return builder.icmp_signed("<", positions, splat(builder, builder.trunc(count, I32), width))


def masked_load(builder: ir.IRBuilder, address: ir.Value, vector: ir.VectorType, mask: ir.Value) -> ir.Value:
    """LLVM makes this a plain load when the mask is known to be full."""
    return call(builder, f"llvm.masked.load.{get_type_suffix(vector)}.p0", vector, address, I32(1), mask, vector(None))


def masked_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, mask: ir.Value) -> None:
    call(builder, f"llvm.masked.store.{get_type_suffix(value.type)}.p0", VOID, value, address, I32(1), mask)


class _Indexing:
    """What `view[index]` selects: a smaller view, a vector or an element."""

    def __init__(self, view: ViewType, index: types.Type) -> None:
        self.view, self.is_tuple = view, isinstance(index, types.BaseTuple)
        self.kinds = list(index) if self.is_tuple else [index]
        kept_axes = view.ndim - len(self.kinds) + sum(isinstance(kind, types.SliceType) for kind in self.kinds)
        if self.kinds[-1] == LANES:
            assert kept_axes == 0, "lanes go with one integer for each other axis"
            self.result = VectorType(view.dtype)
        else:
            self.result = ViewType(view.dtype, kept_axes) if kept_axes else view.dtype

    def locate(self, context: Any, builder: ir.IRBuilder, view: ir.Value, index: ir.Value) -> tuple[Any, Any]:
        """The address, with the mask of a vector or the strides of a view."""
        address, *strides = unpack_members(builder, view)
        values = cgutils.unpack_tuple(builder, index, len(self.kinds)) if self.is_tuple else [index]
        kept = []
        for kind, value, stride in zip(self.kinds, values, strides, strict=False):
            if kind == LANES:
                start, count = unpack_members(builder, value)
                mask = make_lane_mask(builder, count, count_lanes(self.view.dtype))
                return advance(builder, address, builder.mul(start, I64(self.view.itemsize))), mask
            if isinstance(kind, types.SliceType):
                position = context.make_helper(builder, kind, value).start
                kept.append(stride)
            else:
                position = context.cast(builder, value, kind, types.int64)
            address = advance(builder, address, builder.mul(position, stride))
        return address, kept + strides[len(values) :]


def _getitem(view: types.Type, index: types.Type) -> Any:
    if not isinstance(view, ViewType):
        return None
    indexing = _Indexing(view, index)
    result = indexing.result

    def emit(context: Any, builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        address, rest = indexing.locate(context, builder, *operands)
        if isinstance(result, VectorType):
            return masked_load(builder, address, result.llvm, rest)
        if isinstance(result, ViewType):
            return cgutils.pack_struct(builder, [address, *rest])
        model = context.data_model_manager[result]
        return model.from_data(builder, load(builder, address, model.get_data_type()))

    return result, emit


def _setitem(view: types.Type, index: types.Type, item: types.Type) -> Any:
    if not isinstance(view, ViewType):
        return None
    indexing = _Indexing(view, index)

    def emit(context: Any, builder: ir.IRBuilder, target: ir.Value, position: ir.Value, value: ir.Value) -> None:
        address, mask = indexing.locate(context, builder, target, position)
        if isinstance(indexing.result, VectorType):
            masked_store(builder, address, as_vector(context, builder, value, item, view.dtype), mask)
        else:
            store(builder, address, context.cast(builder, value, item, indexing.result))

    return types.none, emit


implement(operator.getitem, _getitem, (ViewType, types.Any))
implement(operator.setitem, _setitem, (ViewType, types.Any, types.Any))


def _list_attributes(view: ViewType) -> dict[str, tuple[types.Type, Any]]:
    """Each attribute's type, and how to compute it from (builder, address, strides)."""
    return {
        "is_present": (types.boolean, lambda b, address, _: emit_is_present(b, address)),
        "is_dense": (types.boolean, lambda b, _, strides: b.icmp_signed("==", strides[-1], I64(view.itemsize))),
        "strides": (types.UniTuple(types.int64, view.ndim), lambda b, _, strides: cgutils.pack_array(b, strides)),
        "itemsize": (types.int64, lambda *_: I64(view.itemsize)),
        "T": (view, lambda b, address, strides: cgutils.pack_struct(b, [address, *reversed(strides)])),
    }


@infer_getattr
class _ViewAttributes(AttributeTemplate):
    key = ViewType

    def generic_resolve(self, view: ViewType, name: str) -> types.Type | None:
        return _list_attributes(view).get(name, (None,))[0]


@lower_getattr_generic(ViewType)
def _get_attribute(context: Any, builder: ir.IRBuilder, view: ViewType, value: ir.Value, name: str) -> ir.Value:
    address, *strides = unpack_members(builder, value)
    return _list_attributes(view)[name][1](builder, address, strides)


@primitive
def lanes(start: types.Integer, count: types.Integer) -> Any:
    """The index of `count` elements from `start`, or of one vector if that is less. `count` must fit 32 bits."""
    return LANES, lambda _, builder, *values: cgutils.pack_struct(builder, values)


@primitive
def get_lane_mask(view: ViewType, index: LanesType) -> Any:
    """The mask of the lanes that `index` selects in a view of this type."""
    width = count_lanes(view.dtype)
    return MaskType(view.dtype), lambda _, builder, __, value: make_lane_mask(
        builder, unpack_members(builder, value)[1], width
    )


@primitive
def broadcast(like: ViewType, scalar: types.Number) -> Any:
    """A vector of the view's element type with `scalar` in every lane."""
    return VectorType(like.dtype), lambda context, builder, _, x: as_vector(context, builder, x, scalar, like.dtype)


@primitive
def make_strided_view(view: ViewType, *strides: types.Integer) -> Any:
    """A view of the same address with other axes. These strides count elements."""

    def emit(_: Any, builder: ir.IRBuilder, value: ir.Value, *counts: ir.Value) -> ir.Value:
        sizes = [builder.mul(count, I64(view.itemsize)) for count in counts]
        return cgutils.pack_struct(builder, [unpack_members(builder, value)[0], *sizes])

    return ViewType(view.dtype, len(strides)), emit


@primitive
def make_byte_strided_view(view: ViewType, *strides: types.Integer) -> Any:
    """As `make_strided_view`, with strides that count bytes."""

    def emit(_: Any, builder: ir.IRBuilder, value: ir.Value, *sizes: ir.Value) -> ir.Value:
        return cgutils.pack_struct(builder, [unpack_members(builder, value)[0], *sizes])

    return ViewType(view.dtype, len(strides)), emit


@primitive
def get_row_at_address(like: types.Type, address: types.Integer) -> Any:
    """The dense row at an address, of a view's or a record's float type."""
    row = ViewType(like.dtype, 1)

    def emit(_: Any, builder: ir.IRBuilder, __: ir.Value, value: ir.Value) -> ir.Value:
        return cgutils.pack_struct(builder, [builder.inttoptr(value, ADDRESS), I64(row.itemsize)])

    return row, emit


@primitive
def get_integers_at_address(address: types.Integer) -> Any:
    """The dense row of int64 at an address."""

    def emit(_: Any, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return cgutils.pack_struct(builder, [builder.inttoptr(value, ADDRESS), I64(8)])

    return ViewType(types.int64, 1), emit


@primitive
def broadcast_row(row: ViewType) -> Any:
    """The matrix that has `row` for every row."""

    def emit(_: Any, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        address, stride = unpack_members(builder, value)
        return cgutils.pack_struct(builder, [address, I64(0), stride])

    return ViewType(row.dtype, 2), emit


@primitive
def make_null_view(like: ViewType) -> Any:
    """The view that stands for None. Its strides are zero, so it stays absent when it is indexed."""
    return like, lambda *_: like.llvm(None)


@primitive
def align_view(view: ViewType) -> Any:
    """The same view, moved up to the next cache line."""

    def emit(_: Any, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        address = unpack_members(builder, value)[0]
        gap = builder.and_(builder.neg(builder.ptrtoint(address, I64)), I64(CACHE_LINE - 1))
        return builder.insert_value(value, advance(builder, address, gap), 0)

    return view, emit


@primitive
def allocate_on_stack(like: ViewType, size_bytes: types.Type) -> Any:
    """An uninitialised row that lasts until the calling function returns.

    The size must be a constant, and small: a pass must run on a thread with a stack of 64 kB.
    """
    if not isinstance(size_bytes, types.IntegerLiteral):
        return None

    def emit(_: Any, builder: ir.IRBuilder, *__: ir.Value) -> ir.Value:
        element = get_vector_type(like.dtype).element if isinstance(like.dtype, types.Float) else I64
        with builder.goto_entry_block():
            space = builder.alloca(element, size_bytes.literal_value // like.itemsize)
            space.align = CACHE_LINE
        return cgutils.pack_struct(builder, [builder.bitcast(space, ADDRESS), I64(like.itemsize)])

    return ViewType(like.dtype, 1), emit


@primitive
def prefetch(view: ViewType) -> Any:
    """Start fetching the cache line at the view's address, which need not be valid."""
    return types.none, lambda _, builder, value: prefetch_line(builder, unpack_members(builder, value)[0])


@primitive
def prefetch_to_write(view: ViewType) -> Any:
    """As `prefetch`, and other cores give their copies up."""
    return types.none, lambda _, builder, value: prefetch_line(
        builder, unpack_members(builder, value)[0], to_write=True
    )
