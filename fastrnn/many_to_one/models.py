"""Regression on the last step: a recurrent layer, an affine layer and the squared error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastrnn.engine import checks
from fastrnn.layers import TimeAffine
from fastrnn.layers.losses import TimeIdentifyWithLoss
from fastrnn.layers.recurrent import Array
from fastrnn.many_to_one.layers import LastStep, TimeLSTM, TimeRNN
from fastrnn.saving import BaseModel
from fastrnn.trainers.loop import validate_integer


class _Model(BaseModel):
    """Weights are the global `np.random.randn` / 10, drawn as Wx, Wh, W. Biases start at zero."""

    _layer_type: type[LastStep]
    _gate_count: int

    def __init__(
        self, input_size: int, hidden_size: int, output_size: int, stateful: bool = True, *, dtype: DTypeLike = "f"
    ) -> None:
        D = self.input_size = validate_integer(1, "input_size", input_size)
        H = self.hidden_size = validate_integer(1, "hidden_size", hidden_size)
        O = self.output_size = validate_integer(1, "output_size", output_size)
        columns = self._gate_count * H
        Wx, Wh, W = ((np.random.randn(*shape) / 10).astype(dtype) for shape in ((D, columns), (H, columns), (H, O)))
        self.layers: list[Any] = [
            self._layer_type(Wx, Wh, np.zeros(columns, dtype), stateful),
            TimeAffine(W, np.zeros(O, dtype)),
        ]
        self.loss_layer = TimeIdentifyWithLoss()
        self.params = [param for layer in self.layers for param in layer.params]
        self.grads = [grad for layer in self.layers for grad in layer.grads]

    def predict(self, xs: np.ndarray) -> np.ndarray:
        """xs (N, T, D) -> (N, O)."""
        for layer in self.layers:
            xs = layer.forward(xs)
        return xs

    def forward(self, xs: np.ndarray, ts: np.ndarray) -> float:
        """The loss for the targets ts (N, O)."""
        return self.loss_layer.forward(self.predict(xs), ts)

    def backward(self, dout: float = 1, *, need_dx: bool = True) -> Array:
        """Overwrite `grads`, and return the gradient of xs."""
        gradient = self.loss_layer.backward(dout)
        for layer in self.layers[:0:-1]:
            gradient = layer.backward(gradient)
        return self.layers[0].backward(gradient, need_dx=need_dx)

    def reset_state(self) -> None:
        self.layers[0].reset_state()


class SimpleRnn(_Model):
    """A tanh RNN and an affine layer.

    >>> SimpleRnn(input_size=1, hidden_size=20, output_size=2).predict(np.zeros((10, 25, 1))).shape
    (10, 2)
    """

    _layer_type, _gate_count = TimeRNN, 1

    @property
    def rnn_layer(self) -> TimeRNN:
        return self.layers[0]


class RnnLSTM(_Model):
    """An LSTM and an affine layer."""

    _layer_type, _gate_count = TimeLSTM, 4

    @property
    def lstm_layer(self) -> TimeLSTM:
        return self.layers[0]


class _Generator(_Model):
    def generate(
        self,
        start_data: np.ndarray,
        ans_data: Sequence[Any] | np.ndarray,
        skip_ids: object = None,
        sample_size: int = 100,
        reset_flag: bool = True,
    ) -> tuple[list[Any], list[Any]]:
        """Read start_data (1, T, D) once, then feed each prediction back. Return the predictions and the targets.

        A prediction is a number when D is 1, and otherwise an array (D,). The targets are the first `sample_size` of
        `ans_data`, or all of them if there are fewer. `skip_ids` has no effect.
        """
        D, (layer, affine) = self.input_size, self.layers
        if self.output_size != D:
            raise ValueError(f"output_size is {self.output_size}; expected {D}, so that a prediction can be fed back")
        start = checks.validate_sequence("start_data", start_data, D)
        if len(start) != 1:
            raise ValueError(f"start_data has shape {start.shape}; expected (1, T, {D})")
        targets = list(ans_data[: validate_integer(0, "sample_size", sample_size)])
        if reset_flag:
            self.reset_state()
        if not sample_size:
            return [], targets
        stream = layer.frozen()
        stream.set_state(layer.h, layer.c)
        stream.infer(start)
        ys = [affine.forward(stream.h)]
        for _ in range(sample_size - 1):
            ys.append(affine.forward(stream.step(ys[-1])))
        layer.set_state(stream.h, stream.c)
        predictions = np.concatenate(ys)
        return list(predictions[:, 0] if D == 1 else predictions), targets


class SimpleRnngen(_Generator, SimpleRnn):
    """`SimpleRnn` with `generate`. Its state is h."""

    def get_state(self) -> Array:
        return self.rnn_layer.h

    def set_state(self, state: Array) -> None:
        self.rnn_layer.set_state(state)


class RnnLSTMgen(_Generator, RnnLSTM):
    """`RnnLSTM` with `generate`. Its state is the pair (h, c)."""

    def get_state(self) -> tuple[Array, Array]:
        return self.lstm_layer.h, self.lstm_layer.c

    def set_state(self, state: tuple[Array, Array]) -> None:
        self.lstm_layer.set_state(*state)
