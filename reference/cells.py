"""One step of each cell, and its derivative.

A state is `(h,)`, or `(h, c)` for the LSTM. Every cell is a pair of functions:

    forward(weights, x, state, mask)   -> next state, cache
    backward(weights, cache, dstate)   -> dx, gradient of the previous state, gradient of the weights

x is (N, D). `mask` is None or (N, P): variational dropout on whatever is multiplied by Wh.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray
State = tuple[Array, ...]
Cache = tuple[Any, ...]


class Weights(NamedTuple):
    """The weights of a cell with G gates, each of H columns."""

    Wx: Array  # (D, G*H)
    Wh: Array  # (P, G*H)
    bx: Array | None = None  # (G*H,)
    bh: Array | None = None  # (G*H,); only the reset-after GRU applies it separately from bx
    Wp: Array | None = None  # (H, P); only the LSTM projects


StepGradients = tuple[Array, State, Weights]


@np.errstate(over="ignore", under="ignore")
def sigmoid(a: Array) -> Array:
    """Relatively accurate for very negative a, as nothing is subtracted. Where exp overflows, the result is 0."""
    return 1 / (1 + np.exp(-a))


def _add_bias(a: Array, bias: Array | None) -> Array:
    return a if bias is None else a + bias


def _apply_mask(h: Array, mask: Array | None) -> Array:
    return h if mask is None else h * mask


def _split_gates(a: Array, count: int) -> list[Array]:
    H = a.shape[1] // count
    return [a[:, k * H : (k + 1) * H] for k in range(count)]


def _compute_bias_gradient(bias: Array | None, da: Array) -> Array | None:
    return None if bias is None else da.sum(axis=0)


def _affine_forward(w: Weights, x: Array, hm: Array) -> Array:
    return _add_bias(_add_bias(x @ w.Wx + hm @ w.Wh, w.bx), w.bh)


def _affine_backward(w: Weights, x: Array, hm: Array, dax: Array, dah: Array) -> tuple[Array, Array, Weights]:
    """Return dx, dhm and the weights' gradient from the gradients of x Wx + bx and of hm Wh + bh."""
    dw = Weights(x.T @ dax, hm.T @ dah, _compute_bias_gradient(w.bx, dax), _compute_bias_gradient(w.bh, dah))
    return dax @ w.Wx.T, dah @ w.Wh.T, dw


def rnn_tanh_forward(w: Weights, x: Array, state: State, mask: Array | None = None) -> tuple[State, Cache]:
    """h' = tanh(x Wx + h Wh + b)"""
    hm = _apply_mask(state[0], mask)
    h_next = np.tanh(_affine_forward(w, x, hm))
    return (h_next,), (x, hm, mask, h_next)


def rnn_tanh_backward(w: Weights, cache: Cache, dstate: State) -> StepGradients:
    x, hm, mask, h_next = cache
    da = dstate[0] * (1 - h_next**2)
    dx, dhm, dw = _affine_backward(w, x, hm, da, da)
    return dx, (_apply_mask(dhm, mask),), dw


def rnn_relu_forward(w: Weights, x: Array, state: State, mask: Array | None = None) -> tuple[State, Cache]:
    """h' = max(x Wx + h Wh + b, 0), and NaN stays NaN."""
    hm = _apply_mask(state[0], mask)
    h_next = np.maximum(_affine_forward(w, x, hm), 0)
    return (h_next,), (x, hm, mask, h_next)


def rnn_relu_backward(w: Weights, cache: Cache, dstate: State) -> StepGradients:
    x, hm, mask, h_next = cache
    da = np.where(h_next <= 0, 0, dstate[0])  # A NaN unit propagates its gradient, as in PyTorch.
    dx, dhm, dw = _affine_backward(w, x, hm, da, da)
    return dx, (_apply_mask(dhm, mask),), dw


def lstm_forward(w: Weights, x: Array, state: State, mask: Array | None = None) -> tuple[State, Cache]:
    """Gate order f, g, i, o: c' = f c + i g and h' = o tanh(c'), times Wp if there is one."""
    h, c = state
    hm = _apply_mask(h, mask)
    af, ag, ai, ao = _split_gates(_affine_forward(w, x, hm), 4)
    f, g, i, o = sigmoid(af), np.tanh(ag), sigmoid(ai), sigmoid(ao)
    c_next = f * c + i * g
    tanh_c = np.tanh(c_next)
    out = o * tanh_c
    h_next = out if w.Wp is None else out @ w.Wp
    return (h_next, c_next), (x, hm, mask, c, f, g, i, o, tanh_c)


def lstm_backward(w: Weights, cache: Cache, dstate: State) -> StepGradients:
    x, hm, mask, c, f, g, i, o, tanh_c = cache
    dh_next, dc_next = dstate
    dout = dh_next if w.Wp is None else dh_next @ w.Wp.T
    dc = dc_next + dout * o * (1 - tanh_c**2)
    daf = dc * c * f * (1 - f)
    dag = dc * i * (1 - g**2)
    dai = dc * g * i * (1 - i)
    dao = dout * tanh_c * o * (1 - o)
    da = np.hstack((daf, dag, dai, dao))
    dx, dhm, dw = _affine_backward(w, x, hm, da, da)
    if w.Wp is not None:
        dw = dw._replace(Wp=(o * tanh_c).T @ dh_next)
    return dx, (_apply_mask(dhm, mask), dc * f), dw


def gru_forward(w: Weights, x: Array, state: State, mask: Array | None = None) -> tuple[State, Cache]:
    """Gate order z, r, n: n = tanh(x Wxn + (r h) Whn + bn) and h' = (1 - z) h + z n."""
    (h,) = state
    hm = _apply_mask(h, mask)
    xz, xr, xn = _split_gates(_add_bias(_add_bias(x @ w.Wx, w.bx), w.bh), 3)
    Whz, Whr, Whn = _split_gates(w.Wh, 3)
    z = sigmoid(xz + hm @ Whz)
    r = sigmoid(xr + hm @ Whr)
    n = np.tanh(xn + (r * hm) @ Whn)
    return ((1 - z) * h + z * n,), (x, hm, mask, h, z, r, n)


def gru_backward(w: Weights, cache: Cache, dstate: State) -> StepGradients:
    x, hm, mask, h, z, r, n = cache
    (dh_next,) = dstate
    Whz, Whr, Whn = _split_gates(w.Wh, 3)
    dan = dh_next * z * (1 - n**2)
    drh = dan @ Whn.T
    daz = dh_next * (n - h) * z * (1 - z)
    dar = drh * hm * r * (1 - r)
    da = np.hstack((daz, dar, dan))
    dhm = daz @ Whz.T + dar @ Whr.T + drh * r
    dWh = np.hstack((hm.T @ daz, hm.T @ dar, (r * hm).T @ dan))
    dw = Weights(x.T @ da, dWh, _compute_bias_gradient(w.bx, da), _compute_bias_gradient(w.bh, da))
    return da @ w.Wx.T, (dh_next * (1 - z) + _apply_mask(dhm, mask),), dw


def gru_reset_after_forward(w: Weights, x: Array, state: State, mask: Array | None = None) -> tuple[State, Cache]:
    """Gate order z, r, n: n = tanh(x Wxn + bxn + r (h Whn + bhn)) and h' = (1 - z) n + z h."""
    (h,) = state
    hm = _apply_mask(h, mask)
    xz, xr, xn = _split_gates(_add_bias(x @ w.Wx, w.bx), 3)
    hz, hr, hn = _split_gates(_add_bias(hm @ w.Wh, w.bh), 3)
    z = sigmoid(xz + hz)
    r = sigmoid(xr + hr)
    n = np.tanh(xn + r * hn)
    return ((1 - z) * n + z * h,), (x, hm, mask, h, z, r, n, hn)


def gru_reset_after_backward(w: Weights, cache: Cache, dstate: State) -> StepGradients:
    x, hm, mask, h, z, r, n, hn = cache
    (dh_next,) = dstate
    dan = dh_next * (1 - z) * (1 - n**2)
    daz = dh_next * (h - n) * z * (1 - z)
    dar = dan * hn * r * (1 - r)
    dx, dhm, dw = _affine_backward(w, x, hm, np.hstack((daz, dar, dan)), np.hstack((daz, dar, dan * r)))
    return dx, (dh_next * z + _apply_mask(dhm, mask),), dw


class Cell(NamedTuple):
    gates: int
    has_c: bool
    forward: Callable[[Weights, Array, State, Array | None], tuple[State, Cache]]
    backward: Callable[[Weights, Cache, State], StepGradients]


CELLS = {
    "rnn_tanh": Cell(1, False, rnn_tanh_forward, rnn_tanh_backward),
    "rnn_relu": Cell(1, False, rnn_relu_forward, rnn_relu_backward),
    "lstm": Cell(4, True, lstm_forward, lstm_backward),
    "gru": Cell(3, False, gru_forward, gru_backward),
    "gru_reset_after": Cell(3, False, gru_reset_after_forward, gru_reset_after_backward),
}
