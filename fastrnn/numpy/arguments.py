"""Checking the arguments of a scan, and bringing them into one layout."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastrnn.engine import checks
from fastrnn.numpy import trees
from fastrnn.numpy.tracing import Signature


class ScanOptions(NamedTuple):
    """The keywords of `fastrnn.scan`."""

    length: int | None = None
    reverse: bool = False
    batch_first: bool = False
    lengths: Any = None
    resets: Any = None
    mask: Any = None
    last_only: bool = False
    bfloat16: bool = False
    threads: int | None = None


def is_float(value: Any) -> bool:
    return isinstance(value, (float, np.floating)) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")


def _list_attributes(value: Any) -> list[Any]:
    """Arrays among them would get no gradient."""
    if isinstance(value, np.ndarray) or callable(value):
        return []
    return [
        *getattr(value, "__dict__", {}).values(),
        *(getattr(value, name, None) for name in getattr(value, "__slots__", ())),
    ]


def count_steps(shapes: Sequence[Sequence[int]], options: ScanOptions) -> int:
    """T, from the shapes of `xs` and from `length`."""
    time_axis = int(options.batch_first)
    if min(map(len, shapes), default=2) <= time_axis:
        axes = "a batch axis and a time axis" if options.batch_first else "a time axis"
        raise ValueError(f"xs has the shapes {[*map(tuple, shapes)]}; expected {axes} in each")
    counts = [shape[time_axis] for shape in shapes] + (
        [] if options.length is None else [operator.index(options.length)]
    )
    if not counts or counts != counts[:1] * len(counts) or counts[0] < 0:
        raise ValueError(f"xs and length give the step counts {counts}; expected one count, 0 or more")
    return counts[0]


def _convert_param(param: Any) -> np.ndarray:
    """A leaf that holds no floats is not an operand of the pass, so any such array stands for it."""
    if isinstance(param, np.ma.MaskedArray | np.matrix) or any(map(is_float, _list_attributes(param))):
        raise TypeError(f"params holds a {type(param).__name__}; expected plain arrays in tuples, lists or dicts")
    return np.asarray(param if is_float(param) else False)


class ArgumentLayout:
    """All that follows from the structures, types, shapes and dtypes of the arguments, and from the options.

    `leaves` has (type, shape, dtype) for those of params, of the carry and of xs. In `options`, lengths, resets and
    mask are replaced by their numbers of axes. `row_count` is N, or None if there is no batch axis.
    """

    def __init__(self, structures: tuple[Any, ...], leaves: tuple[Any, ...], options: tuple[Any, ...]) -> None:
        self.structures, self.options = structures, (options := ScanOptions(*options))
        if options.threads is not None and operator.index(options.threads) < 1:
            raise ValueError(f"threads is {options.threads}; expected None or at least 1")
        remaining = iter(leaves)
        params, carry, xs = ([next(remaining)[1:] for _ in trees.flatten_like("", None, tree)] for tree in structures)
        for name, group in ("carry", carry), ("xs", xs):
            for _, dtype in group:
                checks.as_real_array(name, np.empty(0, dtype))
        floats = [
            dtype for kind, _, dtype in leaves if issubclass(kind, np.ndarray | np.floating) and dtype.kind == "f"
        ]
        self.dtype = checks.FLOAT_TYPES[max([dtype.itemsize for dtype in floats], default=8) > 4]
        self.carry_dtypes, self.x_dtypes = [dtype for _, dtype in carry], [dtype for _, dtype in xs]
        self.T, axis = count_steps([shape for shape, _ in xs], options), int(options.batch_first)
        inputs = [(shape[:axis] + shape[axis + 1 :], dtype.kind == "b") for shape, dtype in xs]
        shapes = [shape for shape, _ in carry + inputs]
        has_rows = options.batch_first or options.lengths or max(options.resets or 0, options.mask or 0) > 1
        batched = [shape for shape in shapes if len(shape) > 1] or [shape for shape in shapes if shape and has_rows]
        self.row_count = batched[0][0] if batched else None
        self.signature = Signature(
            self.dtype,
            self.row_count,
            tuple(shape if dtype.kind == "f" else None for shape, dtype in params),
            tuple(shape for shape, _ in carry),
            tuple(inputs),
            options.mask is not None,
            bool(options.last_only),
        )


_get_layout = functools.lru_cache(maxsize=256)(ArgumentLayout)


class ScanArguments:
    """Flat lists of leaves, whose axes are as the caller gave them. With `structures`, the arguments are such lists.

    `lengths` is (N,), and `resets` and `mask` are (N, T). Each may be None.
    """

    lengths: np.ndarray | None = None
    resets: np.ndarray | None = None
    mask: np.ndarray | None = None

    def __init__(self, params: Any, carry: Any, xs: Any, options: ScanOptions, structures: Any = None) -> None:
        if structures is None:
            (params, first), (carry, second), (xs, third) = (
                trees.flatten(params),
                trees.flatten(carry),
                trees.flatten(xs),
            )
            structures = first, second, third
        self.params, leaves = params, params + carry + xs
        facts: list[Any] = [(np.ndarray, a.shape, a.dtype) if type(a) is np.ndarray else None for a in leaves]
        if None in facts:
            carry, xs = [checks.as_real_array("carry", a) for a in carry], [checks.as_real_array("xs", a) for a in xs]
            arrays = *map(_convert_param, params), *carry, *xs
            facts = [(type(leaf), array.shape, array.dtype) for leaf, array in zip(leaves, arrays, strict=True)]
        has_flags = options.lengths is not None or options.resets is not None or options.mask is not None
        key: tuple[Any, ...] = options
        if has_flags or options.length is not None:
            ranks = [None if value is None else np.ndim(value) for value in options[3:6]]
            key = (
                None if options.length is None else operator.index(options.length),
                *options[1:3],
                *ranks,
                *options[6:],
            )
        self.layout = layout = _get_layout(structures, tuple(facts), key)
        self.carry, self.xs, self.options, self.structures = carry, xs, options, structures
        self.dtype, self.T, self.row_count = layout.dtype, layout.T, layout.row_count
        if has_flags:
            self.lengths = self._validate_lengths()
            self.resets = self._validate_flags("resets", options.resets)
            self.mask = self._validate_flags("mask", options.mask)

    def _get_batch_shape(self) -> tuple[int, ...]:
        return () if self.row_count is None else (self.row_count,)

    def _validate_lengths(self) -> np.ndarray | None:
        if self.options.lengths is None:
            return None
        lengths = checks.validate_shape("lengths", self.options.lengths, self._get_batch_shape()).reshape(-1)
        return checks.validate_lengths(lengths, len(lengths), self.T)

    def _validate_flags(self, name: str, value: Any) -> np.ndarray | None:
        if value is None:
            return None
        rows, T, batch_first = self._get_batch_shape(), self.T, self.options.batch_first
        flags, N = checks.validate_shape(name, value, (*rows, T) if batch_first else (T, *rows)), math.prod(rows)
        return checks.validate_flags(name, flags.reshape(N, T) if batch_first else flags.reshape(T, N).T, N, T)

    def find_cleared_steps(self) -> np.ndarray | None:
        """(T, N) flags of the steps that start from a zero carry. A reset lies between its step and the one before."""
        if self.resets is None:
            return None
        flags = self.resets.T if self.lengths is None else self.resets.T & (np.arange(self.T)[:, None] < self.lengths)
        return np.concatenate([flags[1:], np.zeros_like(flags[:1])]) if self.options.reverse else flags
