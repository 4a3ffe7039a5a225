"""The language models of *Deep Learning from Scratch 2*, built on any module of layers.

`layers` is `reference.layers` or `fastrnn.layers`. Weights come from the global `np.random`, in the book's order.
"""

from types import ModuleType
from typing import Any

import numpy as np

import reference.layers
from reference.cells import Array


class Sequential:
    """Layers applied one after another, then a loss."""

    def __init__(self, layers: list[Any], loss_layer: Any) -> None:
        self.layers, self.loss_layer = layers, loss_layer
        self.params = [param for layer in layers for param in layer.params]
        self.grads = [grad for layer in layers for grad in layer.grads]

    def predict(self, xs: Array) -> Array:
        for layer in self.layers:
            xs = layer.forward(xs)
        return xs

    def forward(self, xs: Array, ts: Array) -> float:
        return self.loss_layer.forward(self.predict(xs), ts)

    def backward(self, dout: float = 1) -> Array | None:
        gradient = self.loss_layer.backward(dout)
        for layer in reversed(self.layers):
            gradient = layer.backward(gradient)
        return gradient


def _draw_fan_in_weights(rows: int, columns: int, dtype: type) -> Array:
    return (np.random.randn(rows, columns) / np.sqrt(rows)).astype(dtype)


def _make_embedding_and_lstm(
    layers: ModuleType, V: int, D: int, H: int, dtype: type, stateful: bool
) -> tuple[Any, Any]:
    embedding = layers.TimeEmbedding((np.random.randn(V, D) / 100).astype(dtype))
    Wx, Wh = _draw_fan_in_weights(D, 4 * H, dtype), _draw_fan_in_weights(H, 4 * H, dtype)
    return embedding, layers.TimeLSTM(Wx, Wh, np.zeros(4 * H, dtype), stateful=stateful)


class Rnnlm(Sequential):
    """Word ids (N, T) -> scores for the next word (N, T, V): embedding, stateful LSTM, affine."""

    def __init__(
        self,
        vocab_size: int = 10000,
        wordvec_size: int = 100,
        hidden_size: int = 100,
        *,
        layers: ModuleType = reference.layers,
        dtype: type = np.float32,
    ) -> None:
        V, D, H = vocab_size, wordvec_size, hidden_size
        embedding, self.lstm_layer = _make_embedding_and_lstm(layers, V, D, H, dtype, stateful=True)
        affine = layers.TimeAffine(_draw_fan_in_weights(H, V, dtype), np.zeros(V, dtype))
        super().__init__([embedding, self.lstm_layer, affine], layers.TimeSoftmaxWithLoss())

    def reset_state(self) -> None:
        self.lstm_layer.reset_state()


class Seq2seq:
    """An LSTM reads xs, and its last h starts a language model of ts, whose first symbol is the start token."""

    def __init__(
        self,
        vocab_size: int,
        wordvec_size: int,
        hidden_size: int,
        *,
        layers: ModuleType = reference.layers,
        dtype: type = np.float32,
    ) -> None:
        sizes = vocab_size, wordvec_size, hidden_size
        self.embedding, self.encoder = _make_embedding_and_lstm(layers, *sizes, dtype, stateful=False)
        self.decoder = Rnnlm(*sizes, layers=layers, dtype=dtype)
        self.params = self.embedding.params + self.encoder.params + self.decoder.params
        self.grads = self.embedding.grads + self.encoder.grads + self.decoder.grads

    def _encode(self, xs: Array) -> None:
        self._hs = self.encoder.forward(self.embedding.forward(xs))
        self.decoder.lstm_layer.set_state(self._hs[:, -1])

    def forward(self, xs: Array, ts: Array) -> float:
        self._encode(xs)
        return self.decoder.forward(ts[:, :-1], ts[:, 1:])

    def backward(self, dout: float = 1) -> None:
        self.decoder.backward(dout)
        dhs = np.zeros_like(self._hs)
        dhs[:, -1] = self.decoder.lstm_layer.dh
        self.embedding.backward(self.encoder.backward(dhs))

    def generate(self, xs: Array, start_id: int, sample_size: int) -> list[int]:
        """The most probable symbol at each step, for xs (1, T)."""
        self._encode(xs)
        ids = [start_id]
        for _ in range(sample_size):
            ids.append(int(self.decoder.predict(np.array([ids[-1:]])).argmax()))
        return ids[1:]
