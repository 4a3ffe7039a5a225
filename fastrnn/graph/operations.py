"""Every operation, defined once: its NumPy evaluation, its derivative and, if it is elementwise, its lowering.

At ties and kinks the derivatives are PyTorch's. Booleans are the floats 0 and 1.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastrnn.graph import ir
from fastrnn.graph.ir import Node


class Operation(NamedTuple):
    """`differentiate(g, y, *args)` returns a cotangent or None for each argument, from that of the result y.

    `lower(v, *args)` computes a vector from vectors, with the methods of `codegen.regions.VectorEmitter`.
    An elementwise operation is evaluated from its arguments' arrays, and any other from its node and then those.
    """

    evaluate: Callable[..., Any]
    differentiate: Callable[..., Sequence[Node | None]]
    lower: Callable[..., Any] | None = None
    is_expensive: bool = False  # it takes as long as ten multiplications or more


where, less, equal, sigmoid = (partial(ir.apply_elementwise, op) for op in ("where", "less", "equal", "sigmoid"))


def _differentiate_nothing(g: Node, y: Node, *args: Node) -> list[None]:
    return [None] * len(args)


def _split_at_ties(g: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """The cotangents of max(a, b)."""
    share = where(equal(a, b), g * 0.5, g)
    return where(less(a, b), 0, share), where(less(b, a), 0, share)


def _differentiate_power(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    da = where(equal(b, 0), 0, g * b * ir.apply_elementwise("power", a, b - 1))
    return da, where(equal(a, 0) * (1 - less(b, 0)), 0, g * y * ir.apply_elementwise("log", a))


def _differentiate_max(g: Node, y: Node, a: Node) -> tuple[Node]:
    return (equal(a, y) * (g / ir.reduce_axis("sum", equal(a, y), y.attribute)),)


def _differentiate_matmul(g: Node, y: Node, a: Node, matrix: Node, *addend: Node) -> list[Node | None]:
    """For batched rows the time loop computes the matrix's cotangent, once for many steps."""
    dmatrix = None if a.is_batched else ir.multiply_matrices(ir.transpose(a), g)
    return [ir.multiply_matrices(g, ir.transpose(matrix)), dmatrix, *[g] * len(addend)]


def _evaluate_slice(node: Node, a: np.ndarray) -> np.ndarray:
    axis, start, stop = node.attribute
    return a[(slice(None),) * axis + (slice(start, stop),)]


def _evaluate_sigmoid(a: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-a))


def _make_comparison(function: np.ufunc, symbol: str) -> Operation:
    return Operation(function, _differentiate_nothing, lambda v, a, b: v.select(v.compare(symbol, a, b), 1, 0))


OPERATIONS = {
    "add": Operation(np.add, lambda g, y, a, b: (g, g), lambda v, a, b: v.add(a, b)),
    "subtract": Operation(np.subtract, lambda g, y, a, b: (g, -g), lambda v, a, b: v.subtract(a, b)),
    "multiply": Operation(np.multiply, lambda g, y, a, b: (g * b, g * a), lambda v, a, b: v.multiply(a, b)),
    "divide": Operation(np.divide, lambda g, y, a, b: (g / b, -(g / b) * y), lambda v, a, b: v.divide(a, b)),
    "negative": Operation(np.negative, lambda g, y, a: (-g,), lambda v, a: v.negate(a)),
    "absolute": Operation(np.abs, lambda g, y, a: (g * (less(0, a) - less(a, 0)),), lambda v, a: v.absolute(a)),
    "relu": Operation(
        lambda a: np.maximum(a, 0),
        lambda g, y, a: (where(equal(y, 0), 0, g),),
        lambda v, a: v.select(v.compare("<", a, 0), 0, a),
    ),
    "maximum": Operation(np.maximum, lambda g, y, a, b: _split_at_ties(g, a, b), lambda v, a, b: v.choose(">", a, b)),
    "minimum": Operation(
        np.minimum, lambda g, y, a, b: _split_at_ties(g, a, b)[::-1], lambda v, a, b: v.choose("<", a, b)
    ),
    "less": _make_comparison(np.less, "<"),
    "less_equal": _make_comparison(np.less_equal, "<="),
    "equal": _make_comparison(np.equal, "=="),
    "where": Operation(
        np.where,
        lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
        lambda v, condition, a, b: v.select(v.compare("==", condition, 0), b, a),
    ),
    "sqrt": Operation(np.sqrt, lambda g, y, a: (g * 0.5 / y,), lambda v, a: v.sqrt(a)),
    # The square root that ends a norm or a standard deviation, whose gradient at zero is zero.
    "norm_sqrt": Operation(np.sqrt, lambda g, y, a: (where(equal(y, 0), 0, g * 0.5 / y),), lambda v, a: v.sqrt(a)),
    "exp": Operation(np.exp, lambda g, y, a: (g * y,), lambda v, a: v.exp(a), True),
    "expm1": Operation(np.expm1, lambda g, y, a: (g * (y + 1),), lambda v, a: v.expm1(a), True),
    "log": Operation(np.log, lambda g, y, a: (g / a,), lambda v, a: v.log(a), True),
    "log1p": Operation(np.log1p, lambda g, y, a: (g / (a + 1),), lambda v, a: v.log1p(a), True),
    "power": Operation(np.power, _differentiate_power, lambda v, a, b: v.power(a, b), True),
    "tanh": Operation(np.tanh, lambda g, y, a: (g * (1 - y * y),), lambda v, a: v.tanh(a), True),
    "sigmoid": Operation(_evaluate_sigmoid, lambda g, y, a: (g * y * (1 - y),), lambda v, a: v.sigmoid(a), True),
    "softplus": Operation(
        partial(np.logaddexp, 0),
        lambda g, y, a: (g * sigmoid(a),),
        lambda v, a: v.add(v.choose(">", a, 0), v.log1p(v.exp(v.negate(v.absolute(a))))),
        True,
    ),
    # To the shape of its node.
    "broadcast": Operation(np.asarray, lambda g, y, a: (g,), lambda v, a: a),
    "sum": Operation(lambda y, a: a.sum(y.attribute, keepdims=True), lambda g, y, a: (g,)),
    "max": Operation(lambda y, a: a.max(y.attribute, keepdims=True), _differentiate_max),
    "matmul": Operation(lambda y, a, matrix, *addend: sum(addend, a @ matrix), _differentiate_matmul),
    "transpose": Operation(lambda y, a: a.T, lambda g, y, a: (ir.transpose(g),)),
    "reshape": Operation(lambda y, a: a.reshape(y.shape), lambda g, y, a: (ir.reshape(g, a.shape),)),
    # `autodiff` joins the cotangents of a value's slices.
    "slice": Operation(_evaluate_slice, _differentiate_nothing),
    "concatenate": Operation(
        lambda y, *parts: np.concatenate(parts, y.attribute),
        lambda g, y, *parts: [ir.take_slice(g, y.attribute, start, stop) for _, start, stop in ir.list_parts(y)],
    ),
    # An (N, width) value that is the same at every step, as a batched one. `simplify` makes it part of the carry.
    "per_row": Operation(lambda y, a: a, _differentiate_nothing),
}


def is_elementwise(node: Node) -> bool:
    return bool(node.args) and OPERATIONS[node.op].lower is not None


def is_expensive(node: Node) -> bool:
    return bool(node.args) and OPERATIONS[node.op].is_expensive
