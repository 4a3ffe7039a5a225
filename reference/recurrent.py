"""The recurrent layers of *Deep Learning from Scratch 2*, over `reference.sequence`."""

from typing import Any

import numpy as np

from reference import sequence
from reference.cells import Array, Weights


class _TimeRecurrent:
    """xs (N, T, D) -> hs (N, T, H), computed in the weights' dtype."""

    cell: str

    def __init__(self, Wx: Array, Wh: Array, b: Array, stateful: bool = False) -> None:
        self.params = [Wx, Wh, b]
        self.grads = [np.zeros_like(param) for param in self.params]
        self.stateful = stateful
        self.h: Array | None = None
        self.c: Array | None = None
        self.dh: Array | None = None
        self._dc: Array | None = None

    def forward(
        self, xs: Array, lengths: Array | None = None, resets: Array | None = None, mask: Array | None = None
    ) -> Array:
        Wx, Wh, b = self.params
        weights = Weights(Wx, Wh, *np.atleast_2d(b))
        h, c = (self.h, self.c) if self.stateful else (None, None)
        xs = np.asarray(xs, Wx.dtype)
        hs, self.h, self.c, self._tape = sequence.forward(
            self.cell, weights, xs, h, c, lengths=lengths, resets=resets, mask=mask
        )
        return hs

    def infer(
        self, xs: Array, lengths: Array | None = None, resets: Array | None = None, mask: Array | None = None
    ) -> Array:
        """The same result and state as `forward`."""
        return self.forward(xs, lengths, resets, mask)

    def backward(self, dhs: Array) -> Array:
        return self._backward(dy=np.asarray(dhs, self.params[0].dtype))

    def _backward(self, dy: Array | None = None, dh: Array | None = None, dc: Array | None = None) -> Array:
        dxs, dw, self.dh, self._dc = sequence.backward(self._tape, dy, dh, dc)
        self.grads[0][...] = dw.Wx
        self.grads[1][...] = dw.Wh
        self.grads[2][...] = dw.bx if dw.bh is None else (dw.bx, dw.bh)
        return dxs

    def set_state(self, h: Array | None, c: Array | None = None) -> None:
        self.h, self.c = h, c

    def reset_state(self) -> None:
        self.set_state(None)


class TimeRNN(_TimeRecurrent):
    def __init__(self, Wx: Array, Wh: Array, b: Array, stateful: bool = False, *, nonlinearity: str = "tanh") -> None:
        super().__init__(Wx, Wh, b, stateful)
        self.cell = f"rnn_{nonlinearity}"


class TimeLSTM(_TimeRecurrent):
    cell = "lstm"


class TimeGRU(_TimeRecurrent):
    """With `reset_after`, b is (2, 3H): the input bias, then the recurrent one."""

    def __init__(self, Wx: Array, Wh: Array, b: Array, stateful: bool = False, *, reset_after: bool = False) -> None:
        super().__init__(Wx, Wh, b, stateful)
        self.cell = "gru_reset_after" if reset_after else "gru"


class TimeBiLSTM:
    """xs (N, T, D) -> (N, T, 2H), the forward half first."""

    def __init__(
        self, Wx1: Array, Wh1: Array, b1: Array, Wx2: Array, Wh2: Array, b2: Array, stateful: bool = False
    ) -> None:
        self.forward_lstm = TimeLSTM(Wx1, Wh1, b1, stateful)
        self.backward_lstm = TimeLSTM(Wx2, Wh2, b2, stateful)
        self.params = self.forward_lstm.params + self.backward_lstm.params
        self.grads = self.forward_lstm.grads + self.backward_lstm.grads

    def forward(self, xs: Array) -> Array:
        return np.concatenate((self.forward_lstm.forward(xs), self.backward_lstm.forward(xs[:, ::-1])[:, ::-1]), axis=2)

    def backward(self, dhs: Array) -> Array:
        H = len(self.forward_lstm.params[1])
        return self.forward_lstm.backward(dhs[:, :, :H]) + self.backward_lstm.backward(dhs[:, ::-1, H:])[:, ::-1]


class _SingleStepLayer:
    """A time layer run for one step, from a state that the caller carries."""

    time_layer: type[_TimeRecurrent]

    def __init__(self, Wx: Array, Wh: Array, b: Array) -> None:
        self._layer = self.time_layer(Wx, Wh, b, stateful=True)
        self.params, self.grads = self._layer.params, self._layer.grads

    def _forward(self, x: Array, *state: Array) -> tuple[Any, Any]:
        self._layer.set_state(*state)
        return self._layer.forward(x[:, None])[:, 0], self._layer.c

    def _backward(self, *dstate: Array | float) -> tuple[Array, Any, Any]:
        """A gradient may be the scalar 0."""
        dxs = self._layer._backward(None, *(np.broadcast_to(d, self._layer._tape.final[0].shape) for d in dstate))
        return dxs[:, 0], self._layer.dh, self._layer._dc


class RNN(_SingleStepLayer):
    time_layer: type[_TimeRecurrent] = TimeRNN

    def forward(self, x: Array, h_prev: Array) -> Array:
        return self._forward(x, h_prev)[0]

    def backward(self, dh_next: Array | float) -> tuple[Array, Array]:
        """Return dx and dh_prev."""
        return self._backward(dh_next)[:2]


class GRU(RNN):
    time_layer = TimeGRU


class LSTM(_SingleStepLayer):
    time_layer = TimeLSTM

    def forward(self, x: Array, h_prev: Array, c_prev: Array) -> tuple[Array, Array]:
        return self._forward(x, h_prev, c_prev)

    def backward(self, dh_next: Array | float, dc_next: Array | float) -> tuple[Array, Array, Array]:
        """Return dx, dh_prev and dc_prev."""
        return self._backward(dh_next, dc_next)
