"""The reference for `fastrnn.layers`: the time layers of *Deep Learning from Scratch 2*.

`params` holds the caller's own arrays, and `backward` overwrites the arrays in `grads`.
"""

import numpy as np

from reference.cells import Array, sigmoid
from reference.recurrent import GRU, LSTM, RNN, TimeBiLSTM, TimeGRU, TimeLSTM, TimeRNN

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "TimeAffine",
    "TimeBiLSTM",
    "TimeDropout",
    "TimeEmbedding",
    "TimeGRU",
    "TimeLSTM",
    "TimeRNN",
    "TimeSigmoidWithLoss",
    "TimeSoftmaxWithLoss",
]


class Layer:
    def __init__(self, *params: Array) -> None:
        self.params = list(params)
        self.grads = [np.zeros_like(param) for param in params]


class TimeEmbedding(Layer):
    """ids (N, T) -> the rows of W, (N, T, D)."""

    def __init__(self, W: Array) -> None:
        super().__init__(W)
        self.W = W

    def forward(self, xs: Array) -> Array:
        self._ids = xs
        return self.W[xs]

    def backward(self, dout: Array) -> None:
        (dW,) = self.grads
        dW[...] = 0
        np.add.at(dW, self._ids, dout)  # Unlike +=, this adds up repeated ids.


class TimeAffine(Layer):
    """x W + b over the last axis."""

    def __init__(self, W: Array, b: Array) -> None:
        super().__init__(W, b)

    def forward(self, x: Array) -> Array:
        W, b = self.params
        self._rows = np.asarray(x, W.dtype).reshape(-1, len(W))
        return (self._rows @ W + b).reshape(*x.shape[:-1], len(b))

    def backward(self, dout: Array) -> Array:
        W, b = self.params
        drows = np.asarray(dout, W.dtype).reshape(-1, len(b))
        self.grads[0][...] = self._rows.T @ drows
        self.grads[1][...] = drows.sum(axis=0)
        return (drows @ W.T).reshape(*dout.shape[:-1], len(W))


class TimeDropout(Layer):
    """Draws one `np.random.rand(N, T, D)` per training call."""

    def __init__(self, dropout_ratio: float = 0.5) -> None:
        super().__init__()
        self.dropout_ratio = dropout_ratio
        self.train_flg = True
        self.mask: Array | None = None

    def forward(self, xs: Array) -> Array:
        if not self.train_flg:
            self.mask = None
            return xs
        is_kept = np.random.rand(*xs.shape) > self.dropout_ratio
        self.mask = is_kept.astype(xs.dtype) / (1 - self.dropout_ratio)
        return xs * self.mask

    def backward(self, dout: Array) -> Array:
        return dout if self.mask is None else dout * self.mask


class TimeSoftmaxWithLoss(Layer):
    """Scores (N, T, V) and labels, (N, T) or one-hot -> mean cross-entropy over the labels that are not ignored."""

    def __init__(self) -> None:
        super().__init__()
        self.ignore_label = -1

    def forward(self, xs: Array, ts: Array) -> float:
        labels = ts.argmax(axis=2) if ts.ndim == 3 else ts
        self._is_counted = labels != self.ignore_label
        self._targets = (*np.nonzero(self._is_counted), labels[self._is_counted])
        self._count = max(int(self._is_counted.sum()), 1)
        shifted = xs - xs.max(axis=2, keepdims=True)
        self._ys = np.exp(shifted)
        totals = self._ys.sum(axis=2)
        self._ys /= totals[:, :, None]
        return (np.log(totals[self._is_counted]) - shifted[self._targets]).sum() / self._count

    def backward(self, dout: float = 1) -> Array:
        scale = dout / self._count
        dxs = self._ys * scale
        dxs[self._targets] -= scale
        dxs[~self._is_counted] = 0
        return dxs


class TimeSigmoidWithLoss(Layer):
    """Scores and labels, both (N, T) -> mean binary cross-entropy."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, xs: Array, ts: Array) -> float:
        ts = np.asarray(ts, xs.dtype)
        self._error = sigmoid(xs) - ts
        return np.mean(ts * np.logaddexp(0, -xs) + (1 - ts) * np.logaddexp(0, xs))

    def backward(self, dout: float = 1) -> Array:
        return self._error * (dout / self._error.size)


class MaskedL1Loss(Layer):
    """Predictions and targets, both (N, O) -> the mean absolute error where the mask is true."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, xs: Array, ts: Array, mask: Array | None = None) -> float:
        is_observed = np.ones(xs.shape, bool) if mask is None else mask > 0
        self._error = np.where(is_observed, xs - ts, 0)
        self._count = max(int(is_observed.sum()), 1)
        return np.abs(self._error).sum() / self._count

    def backward(self, dout: float = 1) -> Array:
        return np.sign(self._error) * (dout / self._count)
