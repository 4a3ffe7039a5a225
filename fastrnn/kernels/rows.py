"""Index arithmetic, and moving single rows."""

from collections.abc import Callable
from typing import Any

from fastrnn.codegen.jit import inline_function
from fastrnn.codegen.values import Lanes, Row, Vector
from fastrnn.codegen.vector import get_vector_width
from fastrnn.codegen.view import lanes

MIN_VECTOR_ELEMENTS = 4  # fewer elements move sooner one by one than in a masked vector


@inline_function
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline_function
def partition_range(total: int, task_count: int, task_index: int) -> tuple[int, int]:
    """The start and stop of one of `task_count` nearly equal shares of `total`."""
    if task_count == 1:
        return 0, total
    return total * task_index // task_count, total * (task_index + 1) // task_count


def vectorize_over_row(body: Callable[..., None]) -> Callable[..., None]:
    """Turn `body(j, *operands)`, which handles the lanes `j`, into `f(count, *operands)`, which handles a row.

    The first operand is a view or a record. Whole vectors and the masked rest get a copy of the body each.
    """
    compiled = inline_function(body)

    @inline_function
    def whole_row(count: int, *operands: Any) -> None:
        width, start = get_vector_width(operands[0]), 0
        while start + width <= count:
            compiled(lanes(start, width), *operands)
            start += width
        if start < count:
            compiled(lanes(start, count - start), *operands)

    return whole_row


@inline_function
def _load_sum(j: Lanes, source: Row, addend: Row, adds: bool) -> Vector:
    return source[j] + addend[j] if adds else source[j]


@inline_function
def _set_dense(count: int, target: Row, source: Row, addend: Row, adds: bool) -> None:
    """The last vector overlaps the one before, since a masked store is slow on some CPUs."""
    width, start = get_vector_width(target), 0
    if count < width:
        target[lanes(0, count)] = _load_sum(lanes(0, count), source, addend, adds)
        return
    last = _load_sum(lanes(count - width, width), source, addend, adds)  # before a sum in place changes it
    while start < count - width:
        target[lanes(start, width)] = _load_sum(lanes(start, width), source, addend, adds)
        start += width
    target[lanes(count - width, width)] = last


@inline_function
def sum_dense(count: int, target: Row, a: Row, b: Row) -> None:
    _set_dense(count, target, a, b, True)


@vectorize_over_row
def clear_dense(j: Lanes, target: Row) -> None:
    target[j] = 0.0


@inline_function
def set_row(count: int, target: Row, source: Row, addend: Row) -> None:
    """target = source + addend, for any strides. The addend may be the target, or absent."""
    is_dense = target.is_dense and source.is_dense and count >= MIN_VECTOR_ELEMENTS
    if is_dense and not addend.is_present:
        _set_dense(count, target, source, addend, False)
    elif is_dense and addend.is_dense:
        sum_dense(count, target, source, addend)
    elif addend.is_present:
        for j in range(count):
            target[j] = source[j] + addend[j]
    else:
        for j in range(count):
            target[j] = source[j]
