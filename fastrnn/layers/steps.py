"""Recurrent cells that take one step, from a state that the caller carries."""

from typing import Any

import numpy as np

from fastrnn.engine import checks
from fastrnn.layers.recurrent import Recurrent, TimeGRU, TimeLSTM, TimeRNN


class _SingleStepLayer:
    """A time layer run for T = 1. A gradient may be a scalar, such as 0."""

    _time_layer: type[Recurrent]

    def __init__(self, Wx: np.ndarray, Wh: np.ndarray, b: np.ndarray, **options: Any) -> None:
        self._layer = self._time_layer(Wx, Wh, b, stateful=True, **options)
        self.params, self.grads = self._layer.params, self._layer.grads
        self._shape: tuple[int, ...] = ()

    def _forward(self, x: np.ndarray, h: np.ndarray, c: np.ndarray | None = None) -> tuple[Any, Any]:
        layer, x = self._layer, checks.as_real_array("x", x)
        if x.shape[1:] != (len(self.params[0]),):
            raise ValueError(f"x has shape {x.shape}; expected (N, {len(self.params[0])})")
        layer.params = self.params
        layer.set_state(h, c)
        self._shape = layer.forward(x[:, None])[:, 0].shape
        return layer.h, layer.c

    def _backward(self, *dstate: Any) -> tuple[Any, Any, Any]:
        layer = self._layer
        layer.grads = self.grads
        dxs: Any = layer.backward(None, *(np.full(self._shape, d) if np.ndim(d) == 0 else d for d in dstate))
        return dxs[:, 0], layer.dh, layer.dc


class RNN(_SingleStepLayer):
    """One step of `TimeRNN`.

    >>> RNN(np.ones((1, 1)), np.ones((1, 1)), np.zeros(1)).forward([[0.25]], [[0.25]]).round(4)
    array([[0.4621]])
    """

    _time_layer: type[Recurrent] = TimeRNN

    def forward(self, x: np.ndarray, h_prev: np.ndarray) -> np.ndarray:
        """x (N, D) and h_prev (N, H) -> h (N, H)."""
        return self._forward(x, h_prev)[0]

    def backward(self, dh_next: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Overwrite `grads`, and return dx and dh_prev."""
        return self._backward(dh_next)[:2]


class GRU(RNN):
    """One step of `TimeGRU`."""

    _time_layer = TimeGRU


class LSTM(_SingleStepLayer):
    """One step of `TimeLSTM`."""

    _time_layer = TimeLSTM

    def forward(self, x: np.ndarray, h_prev: np.ndarray, c_prev: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """x (N, D), and h_prev and c_prev (N, H) -> h and c."""
        return self._forward(x, h_prev, c_prev)

    def backward(self, dh_next: np.ndarray | float, dc_next: np.ndarray | float) -> tuple[np.ndarray, ...]:
        """Overwrite `grads`, and return dx, dh_prev and dc_prev."""
        return self._backward(dh_next, dc_next)
