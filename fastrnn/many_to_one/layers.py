"""Recurrent layers that return only their last step."""

from typing import Any

import numpy as np

from fastrnn import layers
from fastrnn.layers.recurrent import Array, Recurrent


class LastStep(Recurrent):
    """xs (N, T, D) -> the last hidden state (N, H). Stateful by default."""

    _last_only = True

    def __init__(self, Wx: np.ndarray, Wh: np.ndarray, b: np.ndarray, stateful: bool = True, **options: Any) -> None:
        super().__init__(Wx, Wh, b, stateful, **options)

    def backward(self, dh: Array, *, need_dx: bool = True) -> Array:  # type: ignore[override]
        """From the gradient of the output (N, H), fill `grads` and return that of xs."""
        if dh is None:
            raise TypeError("dh is None; expected the gradient of the output")
        return self._backward(None, dh, None, need_dx)


class TimeRNN(LastStep, layers.TimeRNN):
    """The last step of `fastrnn.layers.TimeRNN`.

    >>> layer = TimeRNN(np.ones((1, 1)), np.ones((1, 1)), np.zeros(1), nonlinearity="relu")
    >>> layer.forward([[[1], [2]]]), layer.forward([[[4]]])
    (array([[3.]]), array([[7.]]))
    """


class TimeLSTM(LastStep, layers.TimeLSTM):
    """The last step of `fastrnn.layers.TimeLSTM`."""


class TimeGRU(LastStep, layers.TimeGRU):
    """The last step of `fastrnn.layers.TimeGRU`."""
