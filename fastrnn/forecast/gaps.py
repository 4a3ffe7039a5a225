"""Statistics of arrays that are NaN where a value is missing."""

import numpy as np


def average_finite(values: np.ndarray, axis: int) -> np.ndarray:
    """Return the mean of the finite values along an axis; 0 where there is none."""
    is_observed = np.isfinite(values)
    return np.where(is_observed, values, 0).sum(axis) / np.maximum(is_observed.sum(axis), 1).astype(values.dtype)


def remove_trend(z: np.ndarray, period: int) -> np.ndarray:
    """Subtract from z (S, L) its centered moving average over one period, extrapolated at its mean slope."""
    L = z.shape[1]
    is_observed = np.isfinite(z)
    sums, counts = (np.pad(a.cumsum(1), ((0, 0), (1, 0))) for a in (np.where(is_observed, z, 0), is_observed))
    sums, counts = sums[:, period:] - sums[:, :-period], counts[:, period:] - counts[:, :-period]
    is_covered = np.maximum.accumulate(is_observed, 1)[:, : counts.shape[1]] & (counts >= 0.7 * period)
    average = np.where(is_covered, sums / np.maximum(counts, 1), np.nan)
    if period % 2 == 0:
        average = (average[:, 1:] + average[:, :-1]) / 2
    defined = np.isfinite(average)
    if not defined.any():
        return np.full(z.shape, np.nan)
    first, last = defined.argmax(1, keepdims=True), defined.shape[1] - 1 - defined[:, ::-1].argmax(1, keepdims=True)
    time = np.arange(L) - period // 2
    nearest = np.clip(time, first, last)
    trend = np.take_along_axis(average, nearest, 1)
    slope = (trend[:, -1:] - trend[:, :1]) / np.maximum(last - first, period / 4)
    return z - trend - slope * (time - nearest)


def average_cycles(z: np.ndarray, period: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean and count (S, period) of z (S, L) at each phase, and the residual variance (S,)."""
    cycles = np.pad(z, ((0, 0), (0, -z.shape[1] % period)), constant_values=np.nan).reshape(len(z), -1, period)
    means, counts = average_finite(cycles, 1), np.isfinite(cycles).sum(1)
    degrees_of_freedom = np.maximum(counts - 1, 0).sum(1)
    return means, counts, np.nansum((cycles - means[:, None]) ** 2, (1, 2)) / np.maximum(degrees_of_freedom, 1)


def get_last_finite(values: np.ndarray) -> np.ndarray:
    """Return the last finite value along axis 1; NaN where there is none."""
    position = values.shape[1] - 1 - np.isfinite(values[:, ::-1]).argmax(1, keepdims=True)
    return np.take_along_axis(values, position, 1)[:, 0]


def compute_quantile(values: np.ndarray, probability: float | np.ndarray) -> np.ndarray:
    """Return the quantile of the finite values along the last axis; NaN where there is none."""
    ordered = np.sort(values, -1)
    position = probability * np.maximum(np.isfinite(ordered).sum(-1, keepdims=True) - 1, 0)
    lower, upper = (np.take_along_axis(ordered, f(position).astype(int), -1) for f in (np.floor, np.ceil))
    return (lower + upper)[..., 0] / 2


def gather_neighbors(values: np.ndarray, stride: int, radius: int) -> np.ndarray:
    """Return the `radius` elements before and after each of `values` (S, L), `stride` apart: (S, L, 2 * radius)."""
    padded = np.pad(values, ((0, 0), (stride * radius, stride * radius)), constant_values=np.nan)
    return np.dstack([padded[:, k * stride :][:, : values.shape[1]] for k in range(2 * radius + 1) if k != radius])
