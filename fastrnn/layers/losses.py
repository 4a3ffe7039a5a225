"""Loss layers. They compute in the scores' type, and the mean of no elements is 0."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastrnn.engine import checks, memory, threads
from fastrnn.kernels.training.losses import compute_distance_loss, compute_softmax_loss, count_labels, run_softmax_task
from fastrnn.layers import common

MAX_COPIED_SCORES = 1 << 16  # elements; a larger softmax gradient is returned without a copy


class Loss:
    """`forward` computes the gradient too, and `backward` returns a copy of it."""

    def __init__(self) -> None:
        self.params: list[np.ndarray] = []
        self.grads: list[np.ndarray] = []
        self._gradient: np.ndarray | None = None

    def _take_gradient(self) -> np.ndarray:
        """The gradient for `dout` = 1, in an array that this layer no longer refers to."""
        if self._gradient is None:
            raise RuntimeError(common.NO_FORWARD)
        return self._gradient.copy()

    def backward(self, dout: float = 1) -> np.ndarray:
        """The gradient of the scores, times `dout`."""
        gradient = self._take_gradient()
        if dout != 1:
            gradient *= dout
        return gradient


class _SoftmaxInputs(NamedTuple):
    shape: tuple[int, ...]
    scores: np.ndarray  # (N T, V) and dense; usually the caller's memory
    labels: np.ndarray
    ignored_label: int
    label_count: int


@functools.lru_cache(maxsize=16)
def _make_checksum_weights(V: int, dtype: np.dtype) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, V).astype(dtype)


def _compute_softmax_loss(inputs: _SoftmaxInputs) -> tuple[float, np.ndarray, np.ndarray]:
    """The loss, its gradient, and a checksum of each row's probabilities."""
    shape, scores, labels, ignored_label, count = inputs
    dtype, (M, V) = scores.dtype, scores.shape
    dxs, checksums = memory.allocate_output(shape, dtype), np.zeros(M, dtype)
    outputs = np.empty(M, dtype), dxs.reshape(M, V), _make_checksum_weights(V, dtype), checksums
    task_count = threads.choose_task_count(M * V)
    arguments = M, V, scores, labels, ignored_label, 1 / max(count, 1), *outputs, task_count
    return compute_softmax_loss[dtype](arguments, threads.get_pool(task_count), run_softmax_task[dtype]), dxs, checksums


class TimeSoftmaxWithLoss(Loss):
    """Scores (N, T, V) and labels, (N, T) or one-hot -> mean cross-entropy over labels other than `ignore_label`.

    Above MAX_COPIED_SCORES, a repeated `backward` recomputes the gradient, and raises if the scores have changed.

    >>> round(TimeSoftmaxWithLoss().forward(np.zeros((1, 2, 4)), [[3, -1]]), 4)
    1.3863
    """

    def __init__(self) -> None:
        super().__init__()
        self.ignore_label: int | None = -1
        self._saved: tuple[_SoftmaxInputs, np.ndarray] | None = None  # for recomputation, with the checksums

    def forward(self, xs: np.ndarray, ts: np.ndarray) -> float:
        """The loss of the scores xs for the labels ts."""
        xs, ts = common.as_float_array("xs", xs), checks.as_real_array("ts", ts)
        if xs.ndim != 3:
            raise ValueError(f"xs has shape {xs.shape}; expected (N, T, V)")
        dtype, (N, T, V) = xs.dtype, xs.shape
        if ts.shape not in ((N, T), (N, T, V)):
            raise ValueError(f"ts has shape {ts.shape}; expected {(N, T)}, or {(N, T, V)} if it is one-hot")
        labels, M = common.as_flat_int64("ts", ts.argmax(axis=2) if ts.ndim == 3 else ts), N * T
        ignored_label = -(2**63) if self.ignore_label is None else self.ignore_label
        count = count_labels[dtype](M, V, labels, ignored_label)
        if count < 0:
            raise ValueError(f"ts holds {labels[-1 - count]}; expected 0 to {V - 1}, or {self.ignore_label} to ignore")
        inputs = _SoftmaxInputs(xs.shape, np.ascontiguousarray(xs).reshape(M, V), labels, ignored_label, count)
        loss, gradient, checksums = _compute_softmax_loss(inputs)
        self._gradient, self._saved = gradient, (inputs, checksums) if xs.size > MAX_COPIED_SCORES else None
        return loss

    def _take_gradient(self) -> np.ndarray:
        if self._saved is None:
            return super()._take_gradient()
        gradient, self._gradient = self._gradient, None
        if gradient is None:
            inputs, expected_checksums = self._saved
            _, gradient, checksums = _compute_softmax_loss(inputs)
            if not np.array_equal(checksums, expected_checksums, equal_nan=True):
                raise RuntimeError(
                    f"xs was modified after forward; a repeated backward of more than {MAX_COPIED_SCORES:,} scores "
                    "reads xs again, so pass a copy to forward"
                )
        return gradient


class TimeSigmoidWithLoss(Loss):
    """Scores and labels, both (N, T) -> mean binary cross-entropy.

    >>> round(TimeSigmoidWithLoss().forward(np.zeros((1, 2)), [[0, 1]]), 4)
    0.6931
    """

    def forward(self, xs: np.ndarray, ts: np.ndarray) -> float:
        """The loss of the scores xs for the labels ts."""
        xs = common.as_float_array("xs", xs)
        ts = checks.validate_shape("ts", ts, xs.shape).astype(xs.dtype, copy=False)
        count = max(xs.size, 1)
        tail = np.log1p(np.exp(-np.abs(xs)))
        loss_if_one, loss_if_zero = tail + np.maximum(-xs, 0), tail + np.maximum(xs, 0)
        self._gradient = (np.exp(-loss_if_one) - ts) / count
        return float(np.sum(ts * loss_if_one + (1 - ts) * loss_if_zero)) / count


def _flatten_like(name: str, value: Any, xs: np.ndarray) -> np.ndarray:
    """`value` as a flat contiguous array. Its shape must be that of xs (N, O), or (N,) if O is 1."""
    array = checks.as_real_array(name, value)
    if array.shape != xs.shape and (*array.shape, 1) != xs.shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {xs.shape}, like xs")
    return array.astype(xs.dtype, copy=False).ravel()


def _compute_distance_loss(xs: Any, ts: Any, mask: Any, squared: bool) -> tuple[float, np.ndarray]:
    xs = common.as_float_array("xs", xs)
    if xs.ndim != 2:
        raise ValueError(f"xs has shape {xs.shape}; expected (N, O)")
    ts, count = _flatten_like("ts", ts, xs), len(xs) if squared else xs.size
    if mask is not None:
        mask = _flatten_like("mask", mask, xs)
        count = int(np.count_nonzero(mask > 0))
    dxs = np.empty(xs.shape, xs.dtype)
    return compute_distance_loss[xs.dtype](xs.size, xs.ravel(), ts, mask, squared, 1 / (count or 1), dxs.ravel()), dxs


class TimeIdentifyWithLoss(Loss):
    """Predictions and targets, both (N, O) -> half the squared error, summed and divided by N.

    >>> TimeIdentifyWithLoss().forward(np.array([[1.0], [3.0]]), [0, 0])
    2.5
    """

    def forward(self, xs: np.ndarray, ts: np.ndarray) -> float:
        """The loss of the predictions xs for the targets ts."""
        loss, self._gradient = _compute_distance_loss(xs, ts, None, True)
        return loss


class MaskedL1Loss(Loss):
    """Predictions and targets, both (N, O) -> the mean absolute error where a mask is true.

    >>> MaskedL1Loss().forward(np.array([[1.0, 3.0, 5.0]]), [[0, 0, np.nan]], [[True, True, False]])
    2.0
    """

    def forward(self, xs: np.ndarray, ts: np.ndarray, mask: np.ndarray | None = None) -> float:
        """Where `mask` (N, O) is false or 0, ts may hold anything. Without a mask every element counts."""
        loss, self._gradient = _compute_distance_loss(xs, ts, mask, False)
        return loss
