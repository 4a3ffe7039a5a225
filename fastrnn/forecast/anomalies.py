"""Detect outliers and level shifts from the step-to-step changes of a history."""

import numpy as np

from fastrnn.forecast.gaps import compute_quantile, gather_neighbors

_THRESHOLD = 5.3  # in multiples of the 60th percentile of the residuals: about 7 standard deviations of white noise
_MAX_JUMP_COUNT = 6
_MAX_JUMP_FRACTION = 0.02
_MAX_SHIFT_COUNT = 2


def find_jumps(z: np.ndarray, season: int, min_scale: np.ndarray | float) -> np.ndarray:
    """Return the unexplained part of each anomalous change z[t] - z[t - 1], and 0 elsewhere: (S, L).

    A change is anomalous if it is far from the median of the adjacent changes, and from the change at the same phase
    in each of the adjacent seasons. `min_scale` (S, 1) is a lower bound for the size of a normal residual.
    """
    changes = np.diff(z, prepend=np.nan)
    residual = changes - compute_quantile(gather_neighbors(changes, 1, 3), 0.5)
    distance, counts = np.abs(residual), np.maximum(np.isfinite(residual).sum(1, keepdims=True), 1)
    scale = compute_quantile(distance, 0.6)[:, None]
    if season > 1:
        neighbors = gather_neighbors(changes, season, 2)
        seasonal = changes - compute_quantile(neighbors, 0.5)
        seasonal_scale = compute_quantile(np.abs(changes - neighbors[..., 1]), 0.6)[:, None]
        is_seasonal = (seasonal_scale < 0.8 * scale) & (counts >= season + 8) & np.isfinite(seasonal)
        residual, scale = np.where(is_seasonal, seasonal, residual), np.where(is_seasonal, seasonal_scale, scale)
        distance = np.fmin(distance, np.fmin.reduce(np.abs(changes[..., None] - neighbors), 2))
        distance[np.isnan(seasonal) & (counts >= 2 * season - 1)] = np.nan  # a seasonal change that is seen only once
    scale = np.fmax(np.fmax(scale, min_scale), 0.8 * compute_quantile(gather_neighbors(distance, 1, 5), 0.5))
    # Jumps that recur belong to the error distribution, so the threshold also exceeds all but the largest few.
    rank = np.clip(1 - _MAX_JUMP_COUNT / counts, 0.5, 1 - _MAX_JUMP_FRACTION)
    threshold = np.fmax((_THRESHOLD + 10 / counts) * scale, 2 * compute_quantile(distance, rank)[:, None])
    # The last value may start a trend, unless its jump also exceeds the usual change over six or more steps.
    long_changes = np.abs(z - gather_neighbors(z, season * -(-6 // season), 1)[..., 0])
    threshold[:, -1] = np.fmax(threshold[:, -1], 4 * compute_quantile(long_changes, 0.5))
    return np.where((distance > threshold) & (counts >= 7), residual, 0)


def classify_jumps(z: np.ndarray, jumps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks (S, L) of outliers and of level shifts.

    A value is an outlier if the next change reverses its jump, or if no value follows that could confirm a shift.
    """
    changes = np.diff(z, prepend=np.nan, append=np.nan)
    reverses = ~(changes[:, 1:] * np.sign(jumps) > -np.abs(jumps) / 2)
    is_outlier = (jumps != 0) & reverses
    # In a run of reversals, every second one is the return from an outlier.
    time = np.arange(z.shape[1])
    is_outlier &= (time - np.maximum.accumulate(np.where(is_outlier, -1, time), 1)) % 2 == 1
    is_shift = (jumps != 0) & ~is_outlier
    is_shift[:, 1:] &= ~is_outlier[:, :-1]
    # Only the return is a jump if the outlier is the first value, or if its own change is just below the threshold.
    is_return = is_shift[:, 1:] & ~(changes[:, :-2] * np.sign(jumps[:, 1:]) > -np.abs(jumps[:, 1:]) / 2)
    is_outlier[:, :-1] |= is_return
    is_shift[:, 1:] &= ~is_return
    is_shift &= np.isfinite(z).cumsum(1) > 3  # fewer preceding values do not establish a level
    return is_outlier, is_shift & (is_shift.sum(1, keepdims=True) <= _MAX_SHIFT_COUNT)
