"""Estimate the additive effects of future inputs and of the calendar, for each history separately."""

import numpy as np

from fastrnn.forecast.gaps import average_finite, compute_quantile, gather_neighbors, remove_trend
from fastrnn.forecast.histories import ModelShape
from fastrnn.forecast.smoothing import estimate_seasonal_pattern

MAX_YEARS = 12
_HARMONICS = 4
_WEEK_COUNT = 8


def estimate_input_effect(z: np.ndarray, inputs: np.ndarray, shape: ModelShape) -> np.ndarray:
    """Return the same-step effect of future inputs. Differences are regressed, since any two trends correlate."""
    columns = np.dstack([z, inputs[:, : z.shape[1]]])[:, -shape.memory :]
    changes = np.diff(columns, axis=1)
    if shape.season > 1:
        changes = changes[:, shape.season :] - changes[:, : -shape.season]
    is_complete = np.isfinite(changes).all(2, keepdims=True)
    y, x = np.split(np.where(is_complete, changes, 0), [1], 2)
    inverse, degrees_of_freedom = np.linalg.inv(x.mT @ x + 1e-6 * np.eye(x.shape[2])), is_complete.sum(1) - x.shape[2]
    coefficients = inverse @ (x.mT @ y)
    noise = ((y - x @ coefficients) ** 2).sum(1) / np.maximum(degrees_of_freedom, 1)
    coefficients, variances = coefficients[..., 0] * (degrees_of_freedom > 2), noise * np.einsum("scc->sc", inverse)
    coefficients *= np.maximum(1 - 4 * variances / (coefficients**2 + 1e-30), 0)  # none below two standard errors
    return np.einsum("slc,sc->sl", np.nan_to_num(inputs), coefficients)


def estimate_yearly_cycle(z: np.ndarray, shape: ModelShape) -> np.ndarray:
    """Return a yearly cycle (S, L + horizon), with each harmonic shrunk by its variance between years."""
    (S, L), year = z.shape, round(shape.year)
    years = min(L // year, MAX_YEARS) if year else 0
    if years < 2:
        return np.zeros((S, L + shape.horizon))
    harmonics = np.exp(2j * np.pi / shape.year * np.outer(np.arange(-L, shape.horizon), np.arange(1, _HARMONICS + 1)))
    detrended = remove_trend(z, year)[:, L - years * year :].reshape(S, years, year)
    is_complete = np.isfinite(detrended).mean(2, keepdims=True) > 0.7
    count = is_complete.sum(1)
    basis = harmonics[L - years * year : L].conj().reshape(years, year, -1)
    by_year = is_complete * np.einsum("syt,ytk->syk", np.nan_to_num(detrended), basis) * 2 / year
    mean = by_year.sum(1) / np.maximum(count, 1)
    variance = (is_complete * np.abs(by_year - mean[:, None]) ** 2).sum(1) / np.maximum(count * (count - 1), 1)
    shrinkage = np.maximum(1 - (1 + 8 / np.maximum(count, 1)) * variance / (np.abs(mean) ** 2 + 1e-30), 0) * (count > 1)
    return np.einsum("sk,tk->st", mean * shrinkage, harmonics).real


def estimate_weekly_cycle(z: np.ndarray, shape: ModelShape) -> np.ndarray:
    """Return what the weekly cycle adds to the daily one in z (S, L): (S, week), with phase 0 at column L."""
    count = min(z.shape[1], _WEEK_COUNT * shape.week)
    recent = z[:, -count:]
    daily = estimate_seasonal_pattern(recent, shape.season)[:, np.arange(count) % shape.season]
    return np.roll(estimate_seasonal_pattern(recent - daily, shape.week), -count, 1)


def estimate_date_effects(
    z: np.ndarray, groups: list[tuple[str, np.ndarray]], week: int, day: float
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the summed effect (S, L + horizon) of `Timeline.get_groups`, and for each name the series that have it.

    A group's effect is its mean difference from the same weekday in adjacent weeks, if that is significant.
    `week` and `day` are lengths in steps.
    """
    S, L = z.shape
    residual = z - compute_quantile(gather_neighbors(z, week, 3), 0.5)
    weekly = residual[:, L % week :].reshape(S, -1, week)
    residual -= compute_quantile(np.where(np.isfinite(weekly).any(2), average_finite(weekly, 2), np.nan), 0.5)[:, None]
    is_observed, total = np.isfinite(residual), np.zeros(groups[0][1].shape)
    found = {name: np.zeros(S, bool) for name, _ in groups}
    for name, index in groups:
        size = index.max() + 1
        index = index + size * np.arange(S)[:, None]
        members, values = index[:, :L][is_observed], residual[is_observed]
        counts, sums, squares = (np.bincount(members, values**k, S * size).reshape(S, size) for k in range(3))
        means, occurrences = sums / np.maximum(counts, 1), np.maximum(counts / day, 1e-9)
        variance = (squares - sums * means) / np.maximum(counts - day, 1)
        variance = np.maximum(variance, average_finite(residual**2, 1)[:, None]) + 1e-18
        # A holiday is expected to have an effect. The other groups are many, so chance alone gives large t values.
        threshold, min_occurrences = (2.5, 0.5) if name == "holiday" else (3.5 + 3 / occurrences, 1.5)
        is_significant = (means**2 * occurrences > threshold**2 * variance) & (occurrences > min_occurrences)
        is_significant[:, 0] = False
        effect = (means * is_significant).take(index)
        residual, total = residual - effect[:, :L], total + effect
        found[name] |= is_significant.any(1)
    return total, found
