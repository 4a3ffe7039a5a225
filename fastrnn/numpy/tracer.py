"""The array that a step receives while it is traced, and the NumPy functions that accept it."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastrnn.numpy import primitives
from fastrnn.numpy.primitives import Trace, TracerBase, apply_elementwise

MAX_EXPANDED_POWER = 8


def _find_trace(operands: Sequence[Any]) -> Trace:
    traces = [operand.trace for operand in operands if isinstance(operand, TracerBase)]
    return traces[0]


def _apply(op: str, *operands: Any) -> Any:
    first, *others = map(_find_trace(operands).wrap, operands)
    return apply_elementwise(first, op, *others)


def _multiply_matrices(a: Any, b: Any) -> Any:
    return primitives.multiply_matrices(*map(_find_trace((a, b)).wrap, (a, b)))


def _raise_to_power(a: Any, b: Any) -> Any:
    if type(b) in (int, float) and b and abs(b) <= MAX_EXPANDED_POWER and (b == int(b) or abs(b) == 0.5):
        result = (
            _apply("sqrt", a)
            if abs(b) == 0.5
            else math.prod([a] * (int(abs(b)) - 1), start=primitives.convert_to_float(a))
        )
        return result if b > 0 else 1 / result
    return _apply("power", a, b)


def _add_exponentials(a: Any, b: Any) -> Any:
    for value, other in (a, b), (b, a):
        if type(other) in (int, float) and other == 0:
            return _apply("softplus", value)
    # Where both are the same infinity, their difference would be NaN.
    difference = _apply("where", _apply("equal", a, b), 0, _apply("subtract", a, b))
    return _apply("maximum", a, b) + _apply("softplus", -abs(difference))


def _as_bool(a: Any) -> Any:
    return a if getattr(a, "is_bool", False) else a != 0


def _apply_bitwise(function: Callable[..., Any], *operands: Any) -> Any:
    trace = _find_trace(operands)
    if False in [operand.is_bool for operand in map(trace.wrap, operands)]:
        raise trace.reject("it applies a bitwise operator to numbers")
    return function(*operands)


_UFUNCS: dict[str, Callable[..., Any]] = {
    **{op: partial(_apply, op) for op in ("add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt")},
    **{op: partial(_apply, op) for op in ("exp", "expm1", "log", "log1p", "tanh", "maximum", "minimum")},
    **{op: partial(_apply, op) for op in primitives.COMPARISONS},
    "expit": partial(_apply, "sigmoid"),  # SciPy's
    "fabs": partial(_apply, "absolute"),
    "positive": lambda a: a * 1,
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1 / a,
    "sign": lambda a: _apply("where", a == a, (a > 0) * 1 - (a < 0), a * 0),
    "power": _raise_to_power,
    "logaddexp": _add_exponentials,
    "matmul": _multiply_matrices,
    "greater": lambda a, b: _apply("less", b, a),
    "greater_equal": lambda a, b: _apply("less_equal", b, a),
    "not_equal": lambda a, b: _apply("equal", _apply("equal", a, b), 0),
    "isnan": lambda a: a != a,
    "logical_not": lambda a: a == 0,
    "logical_and": lambda a, b: _apply("minimum", _as_bool(a), _as_bool(b)),
    "logical_or": lambda a, b: _apply("maximum", _as_bool(a), _as_bool(b)),
}
_UFUNCS |= {f"bitwise_{op}": partial(_apply_bitwise, _UFUNCS[f"logical_{op}"]) for op in ("and", "or")}
_UFUNCS["invert"] = partial(_apply_bitwise, _UFUNCS["logical_not"])


def _read_bounds(item: slice) -> tuple[int | None, ...]:
    """As integers for the memo's key, since a bound may be a mutable array or tensor."""
    return tuple([None if bound is None else operator.index(bound) for bound in (item.start, item.stop, item.step)])


def _define_operators(name: str) -> tuple[Callable[..., Any], ...]:
    """The plain, reflected and in-place methods."""
    function = _UFUNCS[name]

    def apply_plain(self: Any, other: Any) -> Any:
        return apply_elementwise(self, name, self.trace.wrap(other))

    def apply_in_place(self: Any, other: Any) -> Any:
        return self.replace_in_place(function(self, other))

    is_primitive = isinstance(function, partial) and function.func is _apply
    plain = apply_plain if is_primitive else lambda self, other: function(self, other)
    return plain, lambda self, other: function(other, self), apply_in_place


class Tracer(TracerBase):
    """It has an array's shape, dtype, operators and common methods, but no values."""

    __slots__ = ()
    __hash__ = object.__hash__

    __add__, __radd__, __iadd__ = _define_operators("add")
    __sub__, __rsub__, __isub__ = _define_operators("subtract")
    __mul__, __rmul__, __imul__ = _define_operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _define_operators("divide")
    __pow__, __rpow__, __ipow__ = _define_operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _define_operators("matmul")
    __and__, __rand__, __iand__ = _define_operators("bitwise_and")
    __or__, __ror__, __ior__ = _define_operators("bitwise_or")
    __lt__, __gt__ = _define_operators("less")[:2]
    __le__, __ge__ = _define_operators("less_equal")[:2]
    __eq__, __ne__ = _define_operators("equal")[0], _define_operators("not_equal")[0]

    def replace_in_place(self, result: Any) -> Any:
        """Return `result`, which has overwritten this array. Nothing may read the old values afterwards."""
        if self.shape and (self.base.node.op in ("param", "input") or self.is_bool):
            raise self.trace.reject("it changes a parameter, an input or a boolean array in place")
        if self.shape and result.shape != self.shape:
            raise ValueError(f"the result of an in-place operation has shape {result.shape}; expected {self.shape}")
        self.trace.overwritten.append(self)
        return result

    def __neg__(self) -> Any:
        return apply_elementwise(self, "negative")

    def __pos__(self) -> Any:
        return self * 1

    def __abs__(self) -> Any:
        return apply_elementwise(self, "absolute")

    def __invert__(self) -> Any:
        return _UFUNCS["invert"](self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        function = _UFUNCS.get(ufunc.__name__)
        if function is None or method != "__call__" or keywords:
            suffix = f".{method}" if method != "__call__" else f" with {', '.join(keywords)}=" if function else ""
            raise self.trace.reject(f"{ufunc.__name__}{suffix} is not supported")
        return function(*operands)

    def __array_function__(self, function: Callable[..., Any], _: Any, arguments: Any, keywords: Any) -> Any:
        if function not in ARRAY_FUNCTIONS:
            raise self.trace.reject(f"{function.__module__}.{function.__name__} is not supported")
        return ARRAY_FUNCTIONS[function](*arguments, **keywords)

    def _reject_values(self, *_: Any, **__: Any) -> NoReturn:
        raise self.trace.reject("it needs the values of an array, for a branch, a conversion, an index or a message")

    __array__ = __bool__ = __float__ = __int__ = __index__ = __str__ = __format__ = item = tolist = _reject_values

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise self.trace.reject("it assigns to elements of an array; use numpy.where or numpy.concatenate")

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if False in [
            item is None or item is ... or type(item) in (int, slice) or isinstance(item, np.integer) for item in items
        ]:
            raise self.trace.reject("it indexes with an array, a list or a boolean")
        return primitives.select(self, tuple([_read_bounds(i) if type(i) is slice else i for i in items]))

    def __len__(self) -> int:
        return len(self._get_example())

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def _get_example(self) -> np.ndarray:
        """An array of this shape that takes no memory, for NumPy's own shape arithmetic."""
        return np.empty(self.shape, [])

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(bool) if self.is_bool else self.trace.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    T = property(primitives.transpose)

    def transpose(self) -> Any:
        return self.T

    def dot(self, other: Any) -> Any:
        return _multiply_matrices(self, other)

    def copy(self) -> Any:
        return self | self if self.is_bool else self * 1

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return _as_bool(self)
        if dtype.kind != "f" or not (self.is_bool or dtype.itemsize >= self.trace.dtype.itemsize):
            raise self.trace.reject(f"it converts {self.dtype} to {dtype}")
        return primitives.convert_to_float(self) if copy or self.is_bool else self

    def reshape(self, *shape: Any) -> Any:
        return primitives.reshape(self, self._get_example().reshape(*shape).shape)

    def squeeze(self, axis: Any = None) -> Any:
        return primitives.reshape(self, self._get_example().squeeze(axis).shape)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        result = self if min is None else _apply("where", self < min, min, self)
        return result if max is None else _apply("where", result > max, max, result)

    def _normalize_axes(self, axis: Any) -> tuple[int, ...]:
        return tuple(range(self.ndim)) if axis is None else normalize_axis_tuple(axis, self.ndim)

    def _count_elements(self, axis: Any) -> int:
        return math.prod([self.shape[index] for index in self._normalize_axes(axis)])

    def _reduce(self, op: str, axis: Any, keepdims: bool) -> Any:
        axes = self._normalize_axes(axis)
        result = primitives.reduce(self, op, axes)
        return result if keepdims else result.squeeze(axes)

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduce("sum", axis, keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return -(-self).max(axis, keepdims=keepdims)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return self.sum(axis, keepdims=keepdims) * (1 / self._count_elements(axis))

    def var(self, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        deviation = self - self.mean(axis, keepdims=True)
        total = (deviation * deviation).sum(axis, keepdims=keepdims)
        return total * (1 / (self._count_elements(axis) - ddof))

    def std(self, axis: Any = None, **keywords: Any) -> Any:
        return _apply("norm_sqrt", self.var(axis, **keywords))


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    first, *others = map(_find_trace(arrays).wrap, arrays)
    return primitives.concatenate(first, normalize_axis_index(axis, first.ndim), *others)


def _split(a: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = normalize_axis_index(axis, a.ndim)
    if np.ndim(indices_or_sections):
        bounds = [0, *map(operator.index, indices_or_sections), a.shape[axis]]
    elif a.shape[axis] % indices_or_sections:
        raise ValueError("array split does not result in an equal division")
    else:
        bounds = list(range(0, a.shape[axis] + 1, a.shape[axis] // indices_or_sections))
    leading = ((None, None, None),) * axis
    return [primitives.select(a, (*leading, (start, stop, None))) for start, stop in itertools.pairwise(bounds)]


def _fill_like(a: Any, fill_value: Any) -> Any:
    if a.is_bool:
        raise a.trace.reject("it fills a boolean array")
    return primitives.fill_like(a, a.trace.wrap(fill_value))


def _compute_norm(x: Any, *, axis: Any = None, keepdims: bool = False) -> Any:
    return _apply("norm_sqrt", (x * x).sum(axis, keepdims=keepdims))


_METHODS = ("sum", "max", "min", "mean", "var", "std", "squeeze", "reshape", "transpose", "copy")
ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(Tracer, name) for name in _METHODS},
    np.amax: Tracer.max,
    np.amin: Tracer.min,
    np.clip: lambda a, a_min=None, a_max=None, **bounds: Tracer.clip(a, **({"min": a_min, "max": a_max} | bounds)),
    np.where: lambda condition, x, y: _apply("where", condition, x, y),
    np.dot: _multiply_matrices,
    np.concatenate: _concatenate,
    np.hstack: lambda arrays: _concatenate(arrays, int(np.ndim(arrays[0]) > 1)),
    np.stack: lambda arrays, axis=0: _concatenate([np.expand_dims(a, axis) for a in arrays], axis),
    np.split: _split,
    np.hsplit: lambda a, sections: _split(a, sections, int(a.ndim > 1)),
    np.expand_dims: lambda a, axis: a.reshape(np.expand_dims(a._get_example(), axis).shape),
    np.zeros_like: partial(_fill_like, fill_value=0),
    np.ones_like: partial(_fill_like, fill_value=1),
    np.full_like: _fill_like,
    np.linalg.norm: _compute_norm,
    np.shape: operator.attrgetter("shape"),
    np.ndim: operator.attrgetter("ndim"),
}
