"""Tracing the few operations that all of a step's NumPy calls reduce to.

A step that has no guard is traced on every call, since a Python value that it reads may have changed. So each operation
is memoised: the same calls on the same inputs return the same tracers, and only a new expression builds nodes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from fastrnn.graph import ir
from fastrnn.graph.ir import BATCH, Node, Shape
from fastrnn.graph.pipeline import MAX_OPERATION_COUNT

Function = TypeVar("Function", bound=Callable[..., Any])

LITERALS = frozenset((0, 0.5, 1, -1, 2))  # other numbers are data, so that changing one compiles nothing
MAX_SLICE_COUNT = 16  # that one index may select
COMPARISONS = ("less", "less_equal", "equal")


class UnsupportedStepError(TypeError):
    """The step cannot be compiled. The message says why, and at which line."""


class TracerBase:
    """An array of this logical `shape`. A batched one's node has the axes after the batch flattened into one."""

    __slots__ = ("base", "is_bool", "node", "shape", "trace")

    def __init__(self, trace: "Trace", node: Node, shape: Shape, is_bool: bool = False, base: Any = None) -> None:
        self.trace, self.node, self.shape, self.is_bool = trace, node, shape, is_bool
        self.base = self if base is None else base.base  # the array that NumPy would share memory with


def _may_overlap(a: TracerBase, b: TracerBase) -> bool:
    if a.base is b.base and a.node.op == b.node.op == "slice" and a.node.args == b.node.args:
        (axis, start, stop), (other_axis, other_start, other_stop) = a.node.attribute, b.node.attribute
        return axis != other_axis or max(start, other_start) < min(stop, other_stop)
    return a.base is b.base


def check_exact_conversion(array: np.ndarray, dtype: np.dtype) -> None:
    """NumPy would subtract two large integers, such as timestamps, before it rounds them."""
    limit = 2 ** (np.finfo(dtype).nmant + 1) if array.dtype.kind in "iu" and array.size else None
    if limit and not -limit <= int(array.min()) <= int(array.max()) <= limit:
        raise UnsupportedStepError(f"an array holds integers that {dtype} cannot hold exactly")


class Trace:
    """The tracers for one set of input shapes, and the state of the call that is using them.

    `row_count` is N, or None if the step's arrays have no batch axis. A front end's subclass sets `tracer_type`.
    """

    tracer_type: ClassVar[type]

    def __init__(self, dtype: np.dtype, row_count: int | None) -> None:
        self.dtype, self.row_count, self.batch_axes = dtype, row_count, int(row_count is not None)
        self.memo: dict[tuple[Any, ...], Any] = {}
        self._literals = {value: self.make_tracer(ir.make_constant(value), ()) for value in LITERALS}
        self.is_active, self.remaining_operations = False, 0
        self.captured: dict[Node, np.ndarray] = {}
        self.sources: dict[Node, Any] = {}  # what each captured leaf was read from
        self.trainable: list[Node] = []  # the captured leaves that get a gradient
        self.overwritten: list[TracerBase] = []
        self.error: UnsupportedStepError | None = None

    def begin(self) -> None:
        self.captured, self.sources, self.trainable, self.overwritten, self.error = {}, {}, [], [], None
        self.remaining_operations = MAX_OPERATION_COUNT

    def make_tracer(self, node: Node, shape: Shape, is_bool: bool = False, base: Any = None) -> Any:
        return self.tracer_type(self, node, shape, is_bool, base)

    def reject(self, reason: str) -> UnsupportedStepError:
        """The error is also recorded, in case the step catches it."""
        self.error = self.error or UnsupportedStepError(reason)
        return self.error

    def check_context(self) -> None:
        """Raise if an operation cannot be traced at this point of the step."""
        self.remaining_operations -= 1
        if not self.is_active:
            raise self.reject("it uses an array from a call that has returned")
        if self.remaining_operations < 0:
            raise self.reject(f"it has more than {MAX_OPERATION_COUNT} operations")

    def read_value(self, value: Any) -> tuple[np.ndarray, bool]:
        """A value from outside the step as an array, and whether it gets a gradient."""
        return np.asarray(value), False

    def wrap(self, value: Any) -> Any:
        """A tracer for any operand. An array or a number from outside is captured, as it is now."""
        if isinstance(value, TracerBase):
            if value.trace is not self:
                raise self.reject("it uses an array from another step")
            return value
        if type(value) in (int, float) and value in LITERALS and (value or math.copysign(1, value) > 0):
            return self._literals[value]
        array, is_trainable = self.read_value(value)
        if array.dtype.kind not in "fiub" or not array.size or isinstance(value, np.ma.MaskedArray | np.matrix):
            raise self.reject(
                f"it computes with a {type(value).__name__} of dtype {array.dtype} and shape {array.shape}"
            )
        if type(value) is not int:
            check_exact_conversion(array, self.dtype)
        key = len(self.captured), array.shape, array.dtype.kind == "b", is_trainable
        if key not in self.memo:
            leaf = ir.make_leaf("trainable" if is_trainable else "captured", key[0], array.shape or (1,))
            self.memo[key] = self.make_tracer(ir.reshape(leaf, array.shape), *key[1:3]), leaf
        tracer, leaf = self.memo[key]
        self.captured[leaf], self.sources[leaf] = np.array(array, self.dtype, ndmin=1), value
        if is_trainable:
            self.trainable.append(leaf)
        return tracer

    def check_unmodified(self, *values: Any) -> None:
        tracers = [value for value in values if isinstance(value, TracerBase)]
        if [tracer for tracer in tracers for changed in self.overwritten if _may_overlap(tracer, changed)]:
            raise self.reject("it reads an array after changing it in place through another name")


def memoize(function: Function) -> Function:
    """For a function whose first argument is a tracer, and whose others are tracers or hashable."""

    @functools.wraps(function)
    def call_memoized(*arguments: Any) -> Any:
        trace = arguments[0].trace
        trace.check_context()
        # Each occurrence has its own tracer, as it would have its own memory.
        key = function, trace.remaining_operations, *arguments
        if trace.overwritten:
            trace.check_unmodified(*arguments)
        result = trace.memo.get(key)
        if result is None:
            result = trace.memo[key] = function(*arguments)
            trace.remaining_operations = key[1]  # as after a hit
        return result

    return cast(Function, call_memoized)


def _reject_row_mixing(a: TracerBase, operation: str) -> UnsupportedStepError:
    return a.trace.reject(f"{operation} on shape {a.shape} mixes or moves the rows of the batch")


def as_operand(a: TracerBase, shape: Shape) -> Node:
    """The node of `a` as an operand of a batched result of this shape: as wide as it, or of width 1."""
    axes, node = a.trace.batch_axes, a.node
    features, own_shape = shape[axes:], (1,) * (len(shape) - len(a.shape)) + a.shape
    is_scalar = math.prod(own_shape[axes:]) == 1
    if node.is_batched:
        if axes and (len(a.shape) != len(shape) or shape[0] != a.shape[0]):
            raise _reject_row_mixing(a, f"broadcasting to {shape}")
        if not is_scalar and own_shape[axes:] != features:
            raise a.trace.reject(f"it broadcasts shape {a.shape} to {shape}, and a row can only be a vector")
        return node
    has_rows, width = axes and own_shape[0] > 1, 1 if is_scalar else math.prod(features)
    if not is_scalar and own_shape[axes:] != features:
        node = ir.broadcast_to(ir.reshape(node, own_shape), own_shape[:axes] + features)
    if has_rows:
        return ir.make_node("per_row", (ir.reshape(node, (shape[0], width)),), (BATCH, width))
    return ir.reshape(node, () if is_scalar else (width,))


@memoize
def as_batched(a: TracerBase) -> Any:
    """For a result of the step, or a part of a concatenation."""
    if a.node.is_batched:
        return a
    if a.trace.batch_axes and a.shape[:1] != (a.trace.row_count,):
        raise a.trace.reject(f"an array of shape {a.shape} has no batch axis of size {a.trace.row_count}")
    node = ir.broadcast_to(as_operand(a, a.shape), (BATCH, math.prod(a.shape[a.trace.batch_axes :])))
    return a.trace.make_tracer(node, a.shape, a.is_bool)


@memoize
def apply_elementwise(first: TracerBase, op: str, *others: TracerBase) -> Any:
    operands = first, *others
    shape, nodes = np.broadcast_shapes(*(a.shape for a in operands)), [a.node for a in operands]
    is_bool = op in COMPARISONS or False not in [a.is_bool for a in operands[op == "where" :]]
    if is_bool and op not in (*COMPARISONS, "where", "multiply", "maximum", "minimum"):
        raise first.trace.reject(f"it applies {op} to booleans")
    if True in [node.is_batched for node in nodes]:
        nodes = [as_operand(a, shape) for a in operands]
    return first.trace.make_tracer(ir.apply_elementwise(op, *nodes), shape, is_bool)


@memoize
def convert_to_float(a: TracerBase) -> Any:
    return a.trace.make_tracer(a.node, a.shape)


@memoize
def fill_like(a: TracerBase, value: TracerBase) -> Any:
    if value.shape or (value.node.is_batched and not a.node.is_batched):
        raise a.trace.reject("its fill value is not a scalar constant")
    return a.trace.make_tracer(ir.broadcast_to(value.node, a.node.shape), a.shape)


@memoize
def reshape(a: TracerBase, shape: Shape) -> Any:
    if not a.node.is_batched:
        return a.trace.make_tracer(ir.reshape(a.node, shape), shape, a.is_bool, a)
    if a.trace.batch_axes and shape[:1] != a.shape[:1]:
        raise _reject_row_mixing(a, f"reshaping to {shape}")
    return a.trace.make_tracer(a.node, shape, a.is_bool, a)


@memoize
def transpose(a: TracerBase) -> Any:
    if len(a.shape) < 2:
        return a
    if a.node.is_batched or len(a.shape) > 2:
        raise _reject_row_mixing(a, "transposing")
    return a.trace.make_tracer(ir.transpose(a.node), a.shape[::-1], a.is_bool, a)


@memoize
def select(a: TracerBase, index: tuple[Any, ...]) -> Any:
    """`a[index]` for integers, None, Ellipsis, and slices as (start, stop, step)."""
    index = tuple(slice(*item) if isinstance(item, tuple) else item for item in index)
    shape, node = np.broadcast_to(0, a.shape)[index].shape, a.node
    if not math.prod(shape[node.is_batched and a.trace.batch_axes :]):
        raise a.trace.reject("it takes an empty slice")
    items = [item for item in index if item is not None]
    position = items.index(...) if ... in items else len(items)
    items[position : position + 1] = [slice(None)] * (len(a.shape) - len(items) + (... in items))
    ranges = [range(size)[item] for size, item in zip(a.shape, items, strict=True)]
    selections = [np.atleast_1d(selection) for selection in ranges]
    if node.is_batched:
        axes = a.trace.batch_axes
        if axes and (ranges[0] != range(a.shape[0]) or shape[0] != a.shape[0]):
            raise _reject_row_mixing(a, "indexing")
        columns = np.arange(node.width).reshape(a.shape[axes:])[np.ix_(*selections[axes:])]
        selections = [np.zeros(0, int), np.ravel(columns)]
    for axis, selection in enumerate(selections):
        runs = np.split(selection, np.flatnonzero(np.diff(selection) != 1) + 1)
        if len(runs) > MAX_SLICE_COUNT:
            raise a.trace.reject(f"an index selects more than {MAX_SLICE_COUNT} separate slices")
        if selection.size:
            node = ir.concatenate([ir.take_slice(node, axis, int(run[0]), int(run[-1]) + 1) for run in runs], axis)
    return a.trace.make_tracer(node if node.is_batched else ir.reshape(node, shape), shape, a.is_bool, a)


@memoize
def concatenate(first: TracerBase, axis: int, *others: TracerBase) -> Any:
    parts, axes = [first, *others], first.trace.batch_axes
    if len({ir.resize_axis(part.shape, axis, 0) for part in parts}) > 1 or len({len(part.shape) for part in parts}) > 1:
        raise ValueError(f"the shapes {[part.shape for part in parts]} cannot be concatenated along axis {axis}")
    shape = ir.resize_axis(first.shape, axis, sum(part.shape[axis] for part in parts))
    if True in [part.node.is_batched for part in parts]:
        if axis < axes:
            raise _reject_row_mixing(first, "concatenating")
        if math.prod(shape[axes:axis]) > 1:
            raise first.trace.reject(
                f"it concatenates along axis {axis} of shape {shape}, and a row can only be a vector"
            )
        parts, axis = [*map(as_batched, parts)], 1
    node = ir.concatenate([part.node for part in parts], axis)
    return first.trace.make_tracer(node, shape, False not in [part.is_bool for part in parts])


@memoize
def reduce(a: TracerBase, op: str, axes: tuple[int, ...]) -> Any:
    """The axes stay, with size 1."""
    shape, node = tuple(1 if axis in axes else size for axis, size in enumerate(a.shape)), a.node
    if node.is_batched and a.trace.batch_axes and 0 in axes:
        raise _reject_row_mixing(a, f"a {op} over axis 0")
    if node.is_batched and shape != a.shape and math.prod(shape[a.trace.batch_axes :]) > 1:
        raise a.trace.reject(f"it takes a {op} over part of a row of shape {a.shape}, and a row can only be a vector")
    for axis in ((1,) if shape != a.shape else ()) if node.is_batched else axes:
        node = ir.reduce_axis(op, node, axis)
    return a.trace.make_tracer(node, shape, a.is_bool and op == "max")


@memoize
def multiply_matrices(a: TracerBase, b: TracerBase) -> Any:
    trace = a.trace
    if not (0 < len(a.shape) < 3 and 0 < len(b.shape) < 3) or (a.is_bool and b.is_bool):
        raise trace.reject(f"it multiplies shapes {a.shape} and {b.shape}; expected a float matrix or vector")
    if a.shape[-1] != b.shape[0]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} cannot be multiplied")
    shape = a.shape[:-1] + b.shape[1:]
    if b.node.is_batched and not trace.batch_axes and len(b.shape) == 1:
        if a.node.is_batched and len(a.shape) == 1:
            return reshape(reduce(apply_elementwise(a, "multiply", b), "sum", (0,)), ())
        a, b = b, transpose(a)
    if b.node.is_batched or (a.node.is_batched and len(a.shape) <= trace.batch_axes):
        raise _reject_row_mixing(b if b.node.is_batched else a, "a matrix product")
    if a.node.is_batched and a.node.width != a.shape[-1]:
        raise trace.reject(f"it multiplies a state of shape {a.shape}, and a row can only be a vector")
    rows = a.node if a.node.is_batched else ir.reshape(a.node, (math.prod(a.shape[:-1]), a.shape[-1]))
    node = ir.multiply_matrices(rows, ir.reshape(b.node, (b.shape[0], math.prod(b.shape[1:]))))
    return trace.make_tracer(node if node.is_batched else ir.reshape(node, shape), shape)
