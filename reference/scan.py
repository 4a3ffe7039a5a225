"""Any step function over time, as a plain loop."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reference.cells import Array


def scan(
    step: Callable[[Any, tuple[Any, ...], tuple[Any, ...]], tuple[Any, Any]],
    params: Any,
    carry: tuple[Any, ...],
    xs: tuple[Any, ...],
    length: int,
    *,
    reverse: bool = False,
    lengths: Array | None = None,
    resets: Array | None = None,
    mask: Array | None = None,
    last_only: bool = False,
    library: Any = np,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Run `carry, y = step(params, carry, x)` on tuples of arrays: carries (N, width), and xs (T, N, width).

    lengths (N,): past its length a row's carry passes through and y is 0.
    resets (T, N) bool: True at t is a boundary between steps t - 1 and t. The carry is zeroed on crossing it.
    mask (T, N) bool: a step where it is False acts as one past the length, except that its reset applies.
    last_only: return each row's last y, or 0 if it has no steps.
    library: NumPy, or another with the same `where`, `stack`, `zeros_like` and `asarray`, such as PyTorch.
    """
    N = len((*carry, *(x[0] for x in xs))[0])
    row_lengths = np.full(N, length) if lengths is None else lengths

    def select_rows(flags: Array, if_true: Any, if_false: Any) -> Any:
        return library.where(library.asarray(flags[:, None]), if_true, if_false)

    outputs: dict[int, tuple[Any, ...]] = {}
    last = None
    for t in reversed(range(length)) if reverse else range(length):
        is_active, boundary = (t < row_lengths) & (True if mask is None else mask[t]), t + reverse
        if resets is not None and boundary < length:
            is_cleared = resets[boundary] & (boundary < row_lengths)
            carry = tuple(select_rows(is_cleared, library.zeros_like(old), old) for old in carry)
        next_carry, y = step(params, carry, tuple(x[t] for x in xs))
        carry = tuple(select_rows(is_active, new, old) for new, old in zip(next_carry, carry, strict=True))
        outputs[t] = tuple(select_rows(is_active, part, library.zeros_like(part)) for part in y)
        last = tuple(select_rows(is_active, new, old) for new, old in zip(y, last or outputs[t], strict=True))
    if last_only and last is not None:
        return carry, last
    return carry, tuple(library.stack(steps) for steps in zip(*(outputs[t] for t in range(length)), strict=True))
