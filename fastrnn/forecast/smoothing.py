"""Exponential smoothing of many histories at once, with standard errors.

No optimizer runs. Every history is filtered by one grid of additive Holt-Winters models, which are averaged with
weights from their one-step errors. The constants were chosen on validation cuts and on seed 1 of the simulation.
"""

import itertools
from typing import NamedTuple

import numpy as np

from fastrnn.forecast.gaps import average_cycles, average_finite, remove_trend
from fastrnn.forecast.histories import ModelShape

# A model is (alpha, drift fraction, beta, phi, gamma). Its drift is that fraction of the history's mean slope.
_TRENDS = [(0, 0, 0), (0.5, 0, 0), (1, 0, 0), (0.5, 0.15, 0.9)]
_BASE_MODELS = list(itertools.product([0.03, 0.12, 0.25, 0.45, 0.7, 1], _TRENDS, [0, 0.12, 0.35]))
_LOCAL_TRENDS = [(0, 0.12, 1), (0, 0.35, 0.97), (0, 0.8, 0.85)]
_ADDED_MODELS = [*itertools.product([0.3, 0.6, 1], _LOCAL_TRENDS, [0]), (0, (0, 0, 0), 0), (0, (1, 0, 0), 0)]
_MODELS = np.array([(alpha, *trend, gamma) for alpha, trend, gamma in _BASE_MODELS + _ADDED_MODELS], np.float32)
_TINY = 1e-9


class Smoothed(NamedTuple):
    """`forecast` and `standard_error` (S, horizon), one-step `fitted` values (S, L), negative log-likelihood (S, 1)."""

    forecast: np.ndarray
    standard_error: np.ndarray
    fitted: np.ndarray
    loss: np.ndarray


def estimate_seasonal_pattern(z: np.ndarray, season: int) -> np.ndarray:
    """Return the mean cycle (S, season) of z (S, L), from column 0, shrunk by the ratio of noise to signal."""
    detrended = remove_trend(z, season)
    pattern, counts, noise = average_cycles(detrended, season)
    for _ in range(2):  # winsorize, so that one extreme value does not recur every season
        expected = pattern[:, np.arange(z.shape[1]) % season]
        limit = 3 * average_finite(np.abs(detrended - expected), 1)[:, None]
        pattern = average_cycles(np.clip(detrended, expected - limit, expected + limit), season)[0]
    pair_count = np.maximum(counts - 1, 0).sum(1)
    signal = (counts * pattern**2).sum(1) / max(season - 1, 1)
    shrinkage = np.where(pair_count >= season / 4, 1 - 1.3 * noise / (signal + _TINY**2), 0)
    return (pattern - pattern.mean(1, keepdims=True)) * np.maximum(shrinkage, 0)[:, None]


def _fit_line(z: np.ndarray, time: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Return the mean, the mean time and the slope, each (S, 1), of the first `count` finite values of z."""
    time = np.where(np.isfinite(z) & (np.isfinite(z).cumsum(1) <= count), time, np.nan)
    mean, mean_time = (average_finite(part, 1)[:, None] for part in (z + 0 * time, time))
    covariance, variance = (np.nansum((time - mean_time) * part, 1, keepdims=True) for part in (z, time))
    return mean, mean_time, covariance / (variance + _TINY)


def _run_filters(z: np.ndarray, pattern: np.ndarray, models: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the one-step errors (L, S, K), the final cycle (season, S, K), and the level, drift and slope (S, K)."""
    (alpha, drift_fraction, beta, phi, gamma), L, season = models.T, z.shape[1], pattern.shape[1]
    starts, adjusted = np.isfinite(z).argmax(1), z - pattern[:, np.arange(L) % season]
    first, early, total = (_fit_line(adjusted, np.arange(L) - starts[:, None], count) for count in (3, 6, L))
    drift, initial_slope = (total[2] * drift_fraction).astype(np.float32), early[2] * (beta > 0) * (drift_fraction == 0)
    initial_level = np.where(alpha > 0, first[0] - (drift + initial_slope) * first[1], total[0] - drift * total[1])
    level, slope = np.zeros((2, *drift.shape), np.float32)
    cycle = np.repeat(pattern.T[:, :, None].astype(np.float32), len(models), 2)
    values, mask = (np.ascontiguousarray(a.T[:, :, None], np.float32) for a in (np.nan_to_num(z), np.isfinite(z)))
    errors, start_times = np.empty((L, *drift.shape), np.float32), set(starts.tolist())
    for t in range(L):
        slope *= phi
        level += drift + slope
        if t in start_times:
            level[starts == t], slope[starts == t] = initial_level[starts == t], initial_slope[starts == t]
        error = np.multiply(values[t] - level - cycle[t % season], mask[t], out=errors[t])
        level += alpha * error
        slope += beta * error
        cycle[t % season] += gamma * error
    return errors, cycle, level, drift, slope


def smooth_histories(
    z: np.ndarray, shape: ModelShape, error_weights: np.ndarray, is_count: np.ndarray | bool, is_log: bool
) -> Smoothed:
    """Forecast z (S, L), which is NaN where missing. `error_weights` (S, L) sums to 1 in each row."""
    season, steps, is_current = shape.season, np.arange(1, shape.horizon + 1), shape.revision > 1
    counts, center = np.maximum(np.isfinite(z).sum(1, keepdims=True), 1), average_finite(z, 1)[:, None]
    pattern = estimate_seasonal_pattern(z - center, season)
    models = _MODELS if is_current else _MODELS[: len(_BASE_MODELS)]
    models = models[(models[:, 4] == 0) | (season > 1)]
    alpha, drift_fraction, beta, phi, gamma = models.T
    beta *= alpha
    gamma *= 1 - alpha
    errors, cycle, level, drift, slope = _run_filters(z - center, pattern, models)  # centered for float32

    power = 2 if is_current else 1  # normal errors; Laplace errors in revision 1, which keeps anomalies
    scale = np.einsum("st,tsk->sk", error_weights.astype(np.float32), np.abs(errors) ** power) ** (1 / power) + _TINY
    loss = counts * np.log(scale) + 1.5 * (drift_fraction == 1) + (beta > 0) * (0.5 + drift_fraction)
    # Counts are so noisy that every adaptive component needs more evidence.
    loss += is_count * ((alpha > 0) + 3.5 * (drift_fraction + beta > 0)) + (is_count - 0.5) * season * np.sqrt(gamma)
    loss += 1e3 * (is_current & (counts < 4) & (drift_fraction + beta > 0))  # a line fits two or three values by chance
    # The likelihood is tempered: one-step errors are weak evidence about distant steps.
    temperature = np.where(is_count, 1.2, 2) if is_current else 3
    weights = np.exp((loss.min(1, keepdims=True) - loss) / temperature)
    weights /= weights.sum(1, keepdims=True)

    # A drift decays over about `power` lengths of the history, unless the history follows it without noise.
    mean_drift, mean_slope, mean_scale = ((weights * part).sum(1, keepdims=True) for part in (drift, slope, scale))
    decay = np.minimum(10 * mean_scale / (np.abs(mean_drift) + _TINY), 1) / np.maximum(counts, 2) / power
    damping = np.cumsum(phi[:, None].astype(float) ** steps, 1)  # (K, horizon)
    paths = slope[..., None] * damping
    if is_log and is_current:  # a local growth rate is not compounded
        paths = np.minimum(paths, np.log1p(3 * np.abs(paths)) / 3)
    paths += level[..., None] + drift[..., None] * np.cumsum((1 - decay) ** steps, 1)[:, None]
    trend = np.einsum("sk,skh->sh", weights, paths)
    forecast = center + trend + np.einsum("sk,msk->sm", weights, cycle)[:, (z.shape[1] - 1 + steps) % season]

    residuals = np.einsum("tsk,sk->st", errors, weights.astype(np.float32))
    variance, signal = (error_weights * residuals**2).sum(1, keepdims=True), (pattern**2).mean(1, keepdims=True)
    # The seasonal pattern is fitted to the same values, which reduces the residuals and increases later errors.
    fitted_fraction = np.minimum(0.7 * (season - 1) * signal / (signal * counts + variance * season + _TINY**2), 0.6)
    variance *= (1 + fitted_fraction) / (1 - fitted_fraction)
    responses = (alpha[:, None] + beta[:, None] * damping + gamma[:, None] * (steps % season == 0)) ** 2
    growth = weights @ (np.cumsum(responses, 1) - responses)
    # Where the level moves, the slope is uncertain and may change too.
    slope_variance = (weights @ alpha**3)[:, None] / (counts + 24) * np.logical_not(is_count)
    growth += slope_variance * (1.5 + 2.2 * steps) * np.minimum(steps, 12) ** 2
    excess = variance * growth + np.einsum("sk,skh->sh", weights, (paths - trend[:, None]) ** 2)
    # The changes of slope that ended a period of fast growth do not recur.
    slowdown = is_log * np.maximum(drift.max(1, keepdims=True) - np.abs(mean_drift + mean_slope), 0)
    # At one step, a short-lived deviation looks like a change of level. A long history shows whether errors accumulate.
    lags = season * -(-shape.horizon * np.array([1, 2, 4]) // (4 * season))
    lagged = [error_weights[:, lag:] * (z[:, lag:] - (z - residuals)[:, :-lag]) ** 2 for lag in lags]
    limit = np.max([average_finite(squares, 1) for squares in lagged], 0)[:, None] * (counts + lags[-1])
    limit = np.where(np.isfinite(lagged[-1]).sum(1, keepdims=True) > 3 * lags[-1], np.maximum(limit, variance), np.inf)
    standard_error = np.sqrt(np.minimum(variance + excess / (1 + 2.5 * slowdown * steps) ** 2, limit))
    return Smoothed(forecast, standard_error, z - residuals, loss.min(1, keepdims=True))
