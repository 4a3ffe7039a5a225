"""The reference for `fastrnn.many_to_one`: layers and models that map a sequence to one output, at its last step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reference.cells import CELLS, Array
from reference.layers import Layer, TimeAffine
from reference.models import Sequential
from reference.recurrent import _TimeRecurrent
from reference.trainers import BaseTrainer, generate_consecutive_epochs, generate_shuffled_epochs


class _LastStep(_TimeRecurrent):
    """xs (N, T, D) -> the last h (N, H). Stateful by default."""

    def __init__(self, Wx: Array, Wh: Array, b: Array, stateful: bool = True) -> None:
        super().__init__(Wx, Wh, b, stateful)

    def forward(
        self, xs: Array, lengths: Array | None = None, resets: Array | None = None, mask: Array | None = None
    ) -> Array:
        super().forward(xs, lengths, resets, mask)
        return np.array(self.h)

    def backward(self, dh: Array) -> Array:
        return self._backward(dh=dh)


class TimeRNN(_LastStep):
    cell = "rnn_tanh"


class TimeLSTM(_LastStep):
    cell = "lstm"


class TimeGRU(_LastStep):
    cell = "gru"


class TimeIdentifyWithLoss(Layer):
    """Predictions and targets, both (N, O) -> half the squared error, summed and divided by N."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, xs: Array, ts: Array) -> float:
        self._error = xs - np.asarray(ts, xs.dtype).reshape(xs.shape)  # Targets (N,) must not broadcast to (N, N).
        return 0.5 * np.sum(self._error**2) / len(xs)

    def backward(self, dout: float = 1) -> Array:
        return self._error * (dout / len(self._error))


class _Model(Sequential):
    """A recurrent layer, then an affine one. Weights are the global `np.random.randn` / 10, drawn as Wx, Wh, W."""

    layer_type: type[_LastStep]

    def __init__(
        self, input_size: int, hidden_size: int, output_size: int, stateful: bool = True, *, dtype: type = np.float32
    ) -> None:
        self.input_size, self.hidden_size, self.output_size = input_size, hidden_size, output_size
        columns = CELLS[self.layer_type.cell].gates * hidden_size
        shapes = (input_size, columns), (hidden_size, columns), (hidden_size, output_size)
        weights: list[Array] = [(np.random.randn(*shape) / 10).astype(dtype) for shape in shapes]
        Wx, Wh, W = weights
        layers = [
            self.layer_type(Wx, Wh, np.zeros(columns, dtype), stateful),
            TimeAffine(W, np.zeros(output_size, dtype)),
        ]
        super().__init__(layers, TimeIdentifyWithLoss())

    def reset_state(self) -> None:
        self.layers[0].reset_state()


class SimpleRnn(_Model):
    layer_type = TimeRNN

    @property
    def rnn_layer(self) -> TimeRNN:
        return self.layers[0]


class RnnLSTM(_Model):
    layer_type = TimeLSTM

    @property
    def lstm_layer(self) -> TimeLSTM:
        return self.layers[0]


class _Generator(_Model):
    def generate(
        self,
        start_data: Array,
        ans_data: Sequence[Any] | Array,
        skip_ids: object = None,
        sample_size: int = 100,
        reset_flag: bool = True,
    ) -> tuple[list[Any], list[Any]]:
        """Read start_data (1, T, D) once, then feed each prediction back. Return the predictions and the targets.

        A prediction is a number when D is 1, and otherwise an array (D,). `skip_ids` has no effect.
        """
        if reset_flag:
            self.reset_state()
        layer = self.layers[0]
        stateful, layer.stateful = layer.stateful, True
        xs, predictions = start_data, []
        for _ in range(sample_size):
            ys = self.predict(xs)
            predictions.append(ys[0, 0] if self.output_size == 1 else ys[0])
            xs = ys[:, None]
        layer.stateful = stateful
        return predictions, list(ans_data[:sample_size])


class SimpleRnngen(_Generator, SimpleRnn):
    def get_state(self) -> Array | None:
        return self.rnn_layer.h

    def set_state(self, state: Array | None) -> None:
        self.rnn_layer.set_state(state)


class RnnLSTMgen(_Generator, RnnLSTM):
    def get_state(self) -> tuple[Array | None, Array | None]:
        return self.lstm_layer.h, self.lstm_layer.c

    def set_state(self, state: tuple[Array | None, Array | None]) -> None:
        self.lstm_layer.set_state(*state)


class Trainer(BaseTrainer):
    def fit(self, x: Array, t: Array, time_size: int, max_epoch: int, N: int, max_grad: float | None = None) -> None:
        for batches in generate_shuffled_epochs(x, t, max_epoch, N):
            losses = [self.run_step(xs.reshape(N, time_size, -1), ts.reshape(N, -1), max_grad) for xs, ts in batches]
            self.loss_list.append(round(sum(losses) / len(losses), 5))


class RnnlmTrainer(BaseTrainer):
    def fit(self, x: Array, t: Array, max_epoch: int, N: int, time_size: int, max_grad: float | None = None) -> None:
        for batches in generate_consecutive_epochs(x, t, max_epoch, N, time_size):
            losses = [
                self.run_step(xs.reshape(N, time_size, -1), ts[:, -1].reshape(N, -1), max_grad) for xs, ts in batches
            ]
            self.loss_list.append(round(sum(losses) / len(losses), 5))
