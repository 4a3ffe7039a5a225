"""Slice prepared histories into the scaled windows that the network reads."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastrnn.forecast.gaps import average_finite, get_last_finite
from fastrnn.forecast.histories import ModelShape
from fastrnn.forecast.preparation import Prepared

_MAX_EXAMPLES = 100_000
_MAX_VALUES = 24_000_000
_CLIP_LIMIT = 10  # in units of the scale, so that one outlier does not dominate a batch


class Windows(NamedTuple):
    """N windows of T recurrent steps.

    Attributes:
        steps: (N, T, D) for the cell: a stride of each channel, the target's mask, and the log of its scale.
        flat: (N, channels * window) the channels again, for the linear map.
        level, scale: (N, 1) the network's outputs represent `level + scale * output`.
    """

    steps: np.ndarray
    flat: np.ndarray
    level: np.ndarray
    scale: np.ndarray


Examples = tuple[Windows, np.ndarray, np.ndarray]  # with scaled targets (N, horizon) and sampling probabilities (N,)


def _gather_slices(values: np.ndarray, series: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """`values[series, start : start + length]` in float32 for each pair, NaN outside the array."""
    padded = np.pad(values.astype(np.float32), ((0, 0), (length, length)), constant_values=np.nan)
    return sliding_window_view(padded, length, 1)[series, starts + length]


def _compute_level(values: np.ndarray, shape: ModelShape) -> np.ndarray:
    """Return the mean of the last season, or the last finite value if that season has none."""
    last = values[:, -shape.season :]
    level, empty = average_finite(last, 1), np.isnan(last).all(1)
    level[empty] = np.nan_to_num(get_last_finite(values[empty]))
    return level[:, None]


def _scale_values(values: np.ndarray, level: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.clip((values - level) / scale, -_CLIP_LIMIT, _CLIP_LIMIT), copy=False)


def _make_windows(
    z: np.ndarray, inputs: np.ndarray, series: np.ndarray, origins: np.ndarray, shape: ModelShape
) -> Windows:
    window, stride = shape.window, shape.stride
    target = _gather_slices(z, series, origins - window, window)
    level = _compute_level(target, shape)
    min_scale = 0.02 * average_finite(np.abs(z), 1)[series, None].astype(np.float32) + 1e-12
    scale = np.maximum(average_finite(np.abs(target - level), 1)[:, None], min_scale)
    channels = [_scale_values(target, level, scale)]
    for column in range(shape.past_count + shape.future_count):
        values = _gather_slices(inputs[..., column], series, origins - window, window + shape.horizon)
        center = _compute_level(values[:, :window], shape)
        size = average_finite(np.abs(values[:, :window] - center), 1)[:, None] + 0.05
        channels.append(_scale_values(values[:, :window], center, size))
        if column >= shape.past_count:
            channels.append(_scale_values(values[:, shape.horizon :], center, size))
    grouped = (len(series), window // stride, stride)
    log_scale = np.broadcast_to((np.log(np.maximum(scale, 1e-3))[..., None] + 2) / 2, (*grouped[:2], 1))
    steps = np.concatenate([*(part.reshape(grouped) for part in (*channels, np.isfinite(target))), log_scale], 2)
    return Windows(steps, np.hstack(channels), level, scale)


def make_latest_windows(prepared: Prepared, shape: ModelShape) -> Windows:
    """Return the window at the end of each history."""
    center = average_finite(prepared.z, 1)[:, None]
    z = prepared.z - center  # small enough for float32 to resolve
    windows = _make_windows(z, prepared.inputs, np.arange(len(z)), np.full(len(z), z.shape[1]), shape)
    varies = np.nan_to_num(z).any(1, keepdims=True)  # a constant series gets an exactly constant forecast
    return windows._replace(level=windows.level + center, scale=windows.scale * varies)


def make_training_examples(prepared: Prepared, shape: ModelShape, rng: np.random.Generator) -> Examples:
    """Return windows at origins with finite values on both sides, precomputed so that a batch is one gather.

    Each history has about the same sampling probability, whatever its length.
    """
    z = prepared.z - average_finite(prepared.z, 1)[:, None]
    is_observed = np.isfinite(z)
    preceding_counts = is_observed.cumsum(1) - is_observed
    min_history = np.clip(is_observed.sum(1, keepdims=True) // 4, 1, max(shape.season, shape.window // 4))
    usable = is_observed & (preceding_counts >= min_history)
    weights = usable / np.maximum(usable.sum(1, keepdims=True), shape.horizon)
    series, origins = np.nonzero(usable)
    if not len(series):
        raise ValueError(f"the last {z.shape[1]:,} steps are almost all gaps; expected several values to train on")
    weights = weights[series, origins]
    max_count = min(_MAX_EXAMPLES, _MAX_VALUES // ((2 * shape.channels + 1) * shape.window + 2 * shape.horizon) + 1)
    if len(series) > max_count:
        keep_probability = np.minimum(weights * max_count / weights.sum(), 1)
        kept = rng.random(len(series)) < keep_probability
        series, origins, weights = series[kept], origins[kept], (weights / keep_probability)[kept]

    windows = _make_windows(z, prepared.inputs, series, origins, shape)
    future = _gather_slices(z, series, origins, shape.horizon)
    # Sampling by scale weights errors in the units of z. The cap limits the influence of the largest windows.
    weights *= np.minimum(windows.scale, np.quantile(windows.scale, 0.95))[:, 0]
    return windows, (future - windows.level) / windows.scale, weights / weights.sum()
