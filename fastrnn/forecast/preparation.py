"""Transform histories for the models: remove units, calendar and input effects, and anomalies.

Each history is transformed on its own, so a fitted model can forecast series that it was not trained on.
"""

from typing import NamedTuple

import numpy as np

from fastrnn.forecast import effects
from fastrnn.forecast.anomalies import classify_jumps, find_jumps
from fastrnn.forecast.gaps import average_finite, compute_quantile
from fastrnn.forecast.histories import Histories, ModelShape
from fastrnn.forecast.smoothing import Smoothed, smooth_histories

_LOG_PRIORS = {1: 6, 2: 3}  # in log-likelihood, by revision: most positive series vary in proportion to their level
_MAX_LOG = 30.0
_MAX_COUNT_MEAN = 25


class Prepared(NamedTuple):
    """Transformed histories.

    Attributes:
        y: (S, L) the target, in the data's units.
        z: (S, L) the transformed target, without effects and anomalies.
        inputs: (S, L + horizon, C) standardized.
        smoothed: the forecast of z by exponential smoothing.
        effect: (S, L + horizon) the calendar and input effects.
        unit, shift, is_log: (S, 1) z + effect is y / unit, or log(y / unit + shift).
        has_floor: (S, 1) the data support a lower bound of zero.
        is_count: (S, 1) small counts or intermittent demand, whose errors are not symmetric.
        is_outlier, is_shift: (S, L) the anomalies.
        date_effects: for each kind of date effect, the mask (S,) of the series that have it.
    """

    y: np.ndarray
    z: np.ndarray
    inputs: np.ndarray
    smoothed: Smoothed
    effect: np.ndarray
    unit: np.ndarray
    shift: np.ndarray
    is_log: np.ndarray
    has_floor: np.ndarray
    is_count: np.ndarray
    is_outlier: np.ndarray
    is_shift: np.ndarray
    date_effects: dict[str, np.ndarray]

    def to_data(self, z: np.ndarray) -> np.ndarray:
        """Convert future values (..., S, horizon) of z to the data's units."""
        z = z + self.effect[:, self.z.shape[1] :]
        return self.unit * np.where(self.is_log, np.exp(np.minimum(z, _MAX_LOG)) - self.shift, z)

    def from_data(self, y: np.ndarray) -> np.ndarray:
        """Invert `to_data`."""
        z = np.where(self.is_log, _compute_log(y / self.unit + self.shift), y / self.unit)
        return z - self.effect[:, self.z.shape[1] :]


def get_context_length(histories: Histories, shape: ModelShape, length: int = 0) -> int:
    """Return the number of steps that `prepare_histories` reads."""
    week_count = 110 if histories.timeline and histories.timeline.holidays else 20
    length = max(length, shape.memory, int(effects.MAX_YEARS * shape.year), week_count * shape.week)
    return max(min(length, int(histories.lengths.max())), shape.window)


def _compute_log(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, 1e-6))


def _estimate_effects(
    z: np.ndarray, inputs: np.ndarray, histories: Histories, shape: ModelShape
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the sum (S, L + horizon) of all effects on z (S, L), and `Prepared.date_effects`."""
    (S, L), timeline, found = z.shape, histories.timeline, dict[str, np.ndarray]()
    effect = np.zeros((S, L + shape.horizon))
    if timeline and 2 * shape.week <= L:
        groups = timeline.get_groups(timeline.get_dates(histories.get_rows(L), shape.horizon))
        effect, found = effects.estimate_date_effects(z, groups, shape.week, max(shape.week / 7, 1))
    effect += effects.estimate_yearly_cycle(z - effect[:, :L], shape)
    if 1 < shape.season < shape.week <= L / 2 and shape.week % shape.season == 0:
        steps = np.hstack([np.tile(np.arange(-L, 0), (S, 1)), histories.get_local_steps(shape.horizon)])
        effect += np.take_along_axis(effects.estimate_weekly_cycle(z - effect[:, :L], shape), steps % shape.week, 1)
    return effect + effects.estimate_input_effect(z - effect[:, :L], inputs[:, :, shape.past_count :], shape), found


def _weight_errors(y: np.ndarray, season: int, is_uniform: np.ndarray) -> np.ndarray:
    """Return weights (S, L) that discount old errors, and those made while y was below a third of its maximum."""
    size = np.maximum.accumulate(np.abs(np.nan_to_num(y)), 1) + 1e-300
    half_life = np.maximum(5 * max(season, 6), np.isfinite(y).sum(1, keepdims=True) / 3)
    recency = 0.5 ** (np.arange(y.shape[1])[::-1] / half_life)
    return np.isfinite(y) * np.where(is_uniform, 1, recency * np.minimum(3 * size / size[:, -1:], 1) ** 2)


def _mask_leading_zeros(y: np.ndarray, season: int) -> np.ndarray:
    """Return y (S, L) with NaN for the zeros before a launch, whose end would be fitted as a trend or a season."""
    is_leading = ~np.logical_or.accumulate(np.abs(y) > 0, 1)
    later = np.where(is_leading, np.nan, y)
    zero_count, later_count = (is_leading & (y == 0)).sum(1), np.isfinite(later).sum(1)
    is_launch = (zero_count > 3) & (later_count >= 2) & (zero_count + later_count > season)  # not a closed season
    is_launch &= ~(later <= 0).any(1) & (average_finite(later, 1) >= _MAX_COUNT_MEAN)  # not intermittent demand
    return np.where(is_launch[:, None], later, y)


def prepare_histories(histories: Histories, shape: ModelShape, length: int = 0) -> Prepared:
    """Transform the recent part of each history, or its last `length` steps if that is more."""
    S, L = len(histories), get_context_length(histories, shape, length)
    table = histories.get_window(L, shape.horizon)
    y, inputs = table[:, :L, 0], table[:, :, 1:]
    y = _mask_leading_zeros(y, shape.season) if shape.revision > 1 else y
    recent = slice(max(L - shape.memory, 0), L)
    inputs = inputs - average_finite(inputs[:, recent], 1)[:, None]
    deviation = np.sqrt(average_finite(inputs[:, recent] ** 2, 1))[:, None]
    inputs = np.divide(inputs, deviation, out=np.zeros_like(inputs), where=deviation > 1e-12)

    unit = average_finite(np.abs(y[:, recent]), 1)[:, None]
    unit = np.where(unit > 0, unit, 1)
    is_nonnegative, has_zero = ~(y < 0).any(1, keepdims=True), (y[:, recent] == 0).any(1, keepdims=True)
    is_integer, shift = ~(y % 1 > 0).any(1, keepdims=True), 0.1 * has_zero
    # Both candidate transforms are fitted: the linear one, then the logarithmic one.
    targets = [y / unit, _compute_log(y / unit + shift)]
    fits = [_estimate_effects(z, inputs, histories, shape) for z in targets]
    zs = [z - effect[:, :L] for z, (effect, _) in zip(targets, fits, strict=True)]
    is_outlier = is_shift = np.zeros((S, L), bool)
    is_small, error_weights = np.zeros((S, 1), bool), 1.0 * np.isfinite(y[:, recent])
    if shape.revision > 1:
        typical = compute_quantile(np.where(y[:, recent] > 0, y[:, recent], np.nan), 0.5)[:, None]
        is_small = is_nonnegative & (has_zero | is_integer & (typical < _MAX_COUNT_MEAN))
        # A change from zero to a typical value, or a small one in an integer series, is never an anomaly.
        min_scale = np.fmax(is_nonnegative * has_zero * typical / 3, 0.6 * is_integer) / unit + 1e-9
        jumps = [find_jumps(zs[0], shape.season, min_scale), find_jumps(zs[1], shape.season, 1e-9)]
        is_outlier, is_shift = classify_jumps(zs[0], jumps[0] * ((jumps[1] != 0) | is_small | ~is_nonnegative))
        is_shift &= ~(is_nonnegative & has_zero)  # moving zeros to a new level would turn them into demand
        for z, sizes in zip(zs, jumps * is_shift[None], strict=True):
            z += np.where(is_outlier, np.nan, sizes.sum(1, keepdims=True) - sizes.cumsum(1))
        error_weights = _weight_errors(np.where(is_outlier, np.nan, y)[:, recent], shape.season, is_small)
    error_weights /= error_weights.sum(1, keepdims=True) + 1e-300
    linear = smooth_histories(zs[0][:, recent], shape, error_weights, is_small, is_log=False)
    logarithmic = smooth_histories(zs[1][:, recent], shape, error_weights, is_count=False, is_log=True)

    # Zeros that the model predicts, such as closed days, do not make a series intermittent.
    expected = np.fmax(linear.fitted + fits[0][0][:, recent], 0)
    is_intermittent = np.sum(expected * ((y[:, recent] == 0) - 0.03), 1, keepdims=True) > 0
    has_count_noise = is_integer & (unit < _MAX_COUNT_MEAN) & (linear.standard_error[:, :1] > 0.5 / np.sqrt(unit))
    is_count = is_small & (is_intermittent | has_count_noise)
    # The Jacobian makes the likelihoods comparable. Logs would hide a fall toward zero, so there they need evidence.
    jacobian = np.nansum(targets[1][:, recent] * error_weights, 1) * (error_weights > 0).sum(1)
    is_falling = (linear.forecast[:, -shape.season :].mean(1) < 0.4) & (shape.revision > 1)
    prior = np.where(is_falling, -2, _LOG_PRIORS[shape.revision])
    is_log = logarithmic.loss + (jacobian - prior)[:, None] < linear.loss
    is_log &= is_nonnegative & ~is_count & (linear.standard_error[:, :1] >= 1e-7)
    # Integers that trend below zero are counts if their variance falls with their level, and otherwise rounded amounts.
    squares, level = (zs[0][:, recent] - linear.fitted) ** 2, np.fmax(expected, 0.02) + 0 * y[:, recent]
    count_variance = average_finite(squares / level, 1) * np.exp(average_finite(np.log(level), 1))
    is_amount = (linear.forecast < 0).any(1) & (average_finite(squares, 1) <= count_variance)
    has_floor = is_nonnegative & (is_log | has_zero | is_integer & ~is_amount[:, None] | (shape.revision == 1))
    smoothed = Smoothed(*(np.where(is_log, *pair) for pair in zip(logarithmic, linear, strict=True)))
    z, effect = np.where(is_log, zs[1], zs[0]), np.where(is_log, fits[1][0], fits[0][0])
    dates = {name: np.where(is_log[:, 0], fits[1][1][name], mask) for name, mask in fits[0][1].items()}
    masks = is_log, has_floor, is_count, is_outlier, is_shift
    return Prepared(y, z, inputs, smoothed, effect, unit, shift, *masks, dates)
