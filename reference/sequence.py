"""One cell run over time, and backpropagation through it."""

from typing import NamedTuple

import numpy as np

from reference.cells import CELLS, Array, Cache, Cell, State, Weights

Rows = slice | Array


class Step(NamedTuple):
    t: int
    rows: Rows  # the rows that are within their length and not masked
    cleared: Array | None  # (N,) bool: the rows whose state was zeroed first
    cache: Cache


class Tape(NamedTuple):
    cell: Cell
    weights: Weights
    x: Array
    final: State
    steps: list[Step]


class Gradients(NamedTuple):
    dx: Array
    dweights: Weights
    dh0: Array
    dc0: Array | None


def forward(
    cell: str,
    weights: Weights,
    x: Array,
    h0: Array | None = None,
    c0: Array | None = None,
    *,
    reverse: bool = False,
    lengths: Array | None = None,
    resets: Array | None = None,
    mask: Array | None = None,
    recurrent_mask: Array | None = None,
) -> tuple[Array, Array, Array | None, Tape]:
    """Run over x (N, T, D). Return y (N, T, P), the final h (N, P), the final c (N, H) or None, and the tape.

    lengths (N,): past its length a row's state passes through, y is 0 and x is never read.
    resets (N, T) bool: True at t is a boundary between steps t - 1 and t. The state is zeroed on crossing it.
    mask (N, T) bool: a step where it is False acts as one past the length, except that its reset applies.
    recurrent_mask (N, P), already scaled: multiplies whatever is multiplied by Wh.
    """
    definition = CELLS[cell]
    N, T, _ = x.shape
    P, H = weights.Wh.shape[0], weights.Wh.shape[1] // definition.gates
    dtype = np.result_type(x, weights.Wx)
    state: State = (_copy_or_zeros(h0, (N, P), dtype),)
    if definition.has_c:
        state += (_copy_or_zeros(c0, (N, H), dtype),)
    clear_before = None if resets is None else _find_cleared_steps(resets, lengths, reverse)

    y = np.zeros((N, T, P), dtype)
    steps = []
    for t in reversed(range(T)) if reverse else range(T):
        rows = slice(None) if lengths is None else t < np.asarray(lengths)
        if mask is not None:
            is_unmasked = np.asarray(mask, bool)[:, t]
            rows = is_unmasked if lengths is None else rows & is_unmasked
        cleared = None if clear_before is None else clear_before[:, t]
        row_mask = None if recurrent_mask is None else recurrent_mask[rows]
        state = _clear_rows(state, cleared)
        next_state, cache = definition.forward(weights, x[rows, t], _take_rows(state, rows), row_mask)
        state = _put_rows(state, rows, next_state)
        y[rows, t] = next_state[0]
        steps.append(Step(t, rows, cleared, cache))

    # The caches may hold the final state, so the caller gets copies.
    return y, state[0].copy(), state[1].copy() if definition.has_c else None, Tape(definition, weights, x, state, steps)


def backward(tape: Tape, dy: Array | None = None, dh: Array | None = None, dc: Array | None = None) -> Gradients:
    """Backpropagate the gradients of y and of the final state; None is zero.

    Past its length a row's state gradient passes through, dx is 0 and dy is never read.
    """
    definition, weights, x, final, steps = tape
    dtype = final[0].dtype
    dstate = tuple(_copy_or_zeros(d, part.shape, dtype) for d, part in zip((dh, dc), final, strict=False))
    dx = np.zeros(x.shape, dtype)
    totals = [None if w is None else np.zeros(w.shape, dtype) for w in weights]

    for t, rows, cleared, cache in reversed(steps):
        dnext_state = _take_rows(dstate, rows)
        if dy is not None:
            dnext_state = (dnext_state[0] + dy[rows, t], *dnext_state[1:])
        dx[rows, t], dprevious, dweights = definition.backward(weights, cache, dnext_state)
        dstate = _clear_rows(_put_rows(dstate, rows, dprevious), cleared)
        for total, dw in zip(totals, dweights, strict=True):
            if total is not None:
                total += dw

    return Gradients(dx, Weights._make(totals), dstate[0], dstate[1] if definition.has_c else None)


def _copy_or_zeros(array: Array | None, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return np.zeros(shape, dtype) if array is None else np.array(array, dtype)


def _find_cleared_steps(resets: Array, lengths: Array | None, reverse: bool) -> Array:
    """(N, T) bool: whether a row's state is zeroed just before step t."""
    boundary = np.asarray(resets, bool)
    if lengths is not None:
        boundary = boundary & (np.arange(boundary.shape[1]) < np.asarray(lengths)[:, None])
    if not reverse:
        return boundary
    before = np.zeros_like(boundary)
    before[:, :-1] = boundary[:, 1:]
    return before


def _clear_rows(state: State, cleared: Array | None) -> State:
    # A select rather than a product, so that NaN is cleared too.
    return state if cleared is None else tuple(np.where(cleared[:, None], 0, part) for part in state)


def _take_rows(state: State, rows: Rows) -> State:
    return state if isinstance(rows, slice) else tuple(part[rows] for part in state)


def _put_rows(state: State, rows: Rows, values: State) -> State:
    """A new state: `values` in `rows`, and `state` elsewhere."""
    if isinstance(rows, slice):
        return values
    merged = tuple(part.copy() for part in state)
    for part, value in zip(merged, values, strict=True):
        part[rows] = value
    return merged
