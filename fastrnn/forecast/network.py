"""One member of the ensemble: a recurrent layer, whose last state and a linear map of the window give the horizon."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastrnn.forecast.histories import ModelShape
from fastrnn.forecast.windows import Examples, Windows
from fastrnn.layers.affine import TimeAffine
from fastrnn.layers.losses import MaskedL1Loss
from fastrnn.many_to_one.layers import TimeGRU, TimeLSTM, TimeRNN
from fastrnn.optimizers import Adam, clip_grads

CELLS = {"lstm": (TimeLSTM, 4), "gru": (TimeGRU, 3), "rnn": (TimeRNN, 1)}  # the layer, and its gates
PEAK_LEARNING_RATE = 5e-3
WEIGHT_DECAY = 0.3


def get_weight_shapes(shape: ModelShape, cell: str, H: int) -> list[tuple[int, ...]]:
    """Wx, Wh and b of the cell, then W and b of the output, which reads the state followed by the window."""
    D, G = (shape.channels + 1) * shape.stride + 1, CELLS[cell][1]
    return [(D, G * H), (H, G * H), (G * H,), (H + shape.channels * shape.window, shape.horizon), (shape.horizon,)]


def _build_layers(cell: str, weights: Sequence[np.ndarray]) -> tuple[Any, TimeAffine]:
    # Members run in parallel instead, which also makes rounding independent of the thread count.
    return CELLS[cell][0](weights[0], weights[1], weights[2], stateful=False, threads=1), TimeAffine(*weights[3:])


def run_network(cell: str, weights: Sequence[np.ndarray], windows: Windows) -> np.ndarray:
    """Return the scaled forecasts (N, horizon) of N windows."""
    recurrent, output = _build_layers(cell, weights)
    return output.forward(np.hstack([recurrent.infer(windows.steps), windows.flat]))


def train_network(
    examples: Examples, shape: ModelShape, cell: str, H: int, steps: int, batch: int, seed: Sequence[int]
) -> list[np.ndarray]:
    """Return the weights of a new network after one cycle of AdamW on the L1 loss."""
    rng = np.random.default_rng(seed)
    sizes, (windows, targets, probabilities) = get_weight_shapes(shape, cell, H), examples
    weights = [(rng.uniform(-1, 1, size) / math.sqrt(H)).astype(np.float32) for size in sizes]
    weights[3][H:] = weights[4][:] = 0
    (recurrent, output), loss, optimizer = _build_layers(cell, weights), MaskedL1Loss(), Adam(weight_decay=WEIGHT_DECAY)
    params, grads = recurrent.params + output.params, recurrent.grads + output.grads
    rates = PEAK_LEARNING_RATE * np.interp(np.arange(steps), [-1, 0.2 * steps, steps], [0, 1, 0])
    # Counts and a shuffle avoid the search that `rng.choice` makes for every draw.
    sample_indices = np.repeat(np.arange(len(targets)), rng.multinomial(steps * batch, probabilities))
    for rate, rows in zip(rates.tolist(), rng.permutation(sample_indices).reshape(steps, batch), strict=True):
        features = np.hstack([recurrent.forward(windows.steps.take(rows, 0)), windows.flat.take(rows, 0)])
        loss.forward(output.forward(features), expected := targets.take(rows, 0), np.isfinite(expected))
        recurrent.backward(np.asarray(output.backward(loss.backward()))[:, :H], need_dx=False)
        clip_grads(grads, 1.0)
        optimizer.lr = rate
        optimizer.update(params, grads)
    return weights
