"""Estimate from held-out errors the weight of the networks, the width of intervals and the use of baselines."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fastrnn.forecast.gaps import get_last_finite
from fastrnn.forecast.histories import Histories
from fastrnn.forecast.preparation import Prepared

BASELINES = {"naive": "naive", "seasonal_naive": "seasonal naive"}  # column names and their labels
_MAX_SHARE_EVIDENCE = 25  # many series still cover one time span, which may favor either model
_SHARE_PRIOR_CURVE = np.log([60, 3000, 8000, 50_000]), [-0.1, 0.45, 0.8, 0.87]  # networks gain with more values
_SHARE_PRIOR_DEVIATION = 0.2
_POOLED_PRIOR_SERIES = 50  # the weight of the prior, as a number of series
_SERIES_PRIOR_EVIDENCE = 16
_MAX_POOLED_RATIO, _SHOCK_RATIO = 2.5, 7.5  # in expected absolute errors
_MEAN_ERROR_PROBABILITY = [0.7875]  # this normal quantile equals the mean absolute error
_BASELINE_MARGIN = 2.4
_MAX_TRIALS = 2000
_MAX_TRIALS_PER_SERIES = 40
_MIN_VALUE_COUNT = 8
_TINY = 1e-12


def _compute_standard_quantiles(probabilities: list[float], counts: np.ndarray) -> np.ndarray:
    """Return quantiles (P, S, 1) of the standardized error for histories of `counts` (S, 1) values.

    They are normal quantiles, widened like Student's t: residuals understate future errors, most of all in the tails.
    """
    normal = np.array([NormalDist().inv_cdf(p) for p in probabilities])[:, None, None]
    return normal * (1 + (0.8 + normal**2 * 0.7) / (counts + 1))


class Calibration(NamedTuple):
    """Corrections for S fitted series. Row -1 applies to any other series.

    Attributes:
        share: the weight of the networks in the forecast; smoothing has the rest.
        log_scales: (S + 1,) the log of the factor on the standard error.
        baselines: (S + 1,) 0 for the model, or 1 + the index of the baseline that replaces it.
        default_error: (horizon,) the standard error of a series with fewer than _MIN_VALUE_COUNT values.
    """

    share: float
    log_scales: np.ndarray
    baselines: np.ndarray
    default_error: np.ndarray

    def compute_offsets(self, prepared: Prepared, series: np.ndarray, probabilities: list[float]) -> np.ndarray:
        """Return the error quantiles (P, S, horizon) of the `prepared` histories, whose rows here are `series`."""
        counts = np.isfinite(prepared.y).sum(1, keepdims=True)
        error = np.maximum(prepared.smoothed.standard_error, self.default_error * (counts < _MIN_VALUE_COUNT))
        return error * np.exp(self.log_scales[series, None]) * _compute_standard_quantiles(probabilities, counts)


class Holdout(NamedTuple):
    """The `training` part of S histories, and N `trials` whose forecast origins lie in the held-out part.

    Attributes:
        series: (N,) the history of each trial.
        actual: (N, horizon) the held-out values.
        evidence: (S,) the approximate number of independent errors in the overlapping trials of each history.
    """

    training: Histories
    trials: Histories
    series: np.ndarray
    actual: np.ndarray
    evidence: np.ndarray


def split_holdout(histories: Histories, horizon: int) -> Holdout:
    """Hold out one horizon of each history, or more in a small panel, but at most a third of its values."""
    sizes = np.minimum(int(horizon * (1 + 60 / len(histories))), histories.observed_counts // 3)
    tested = np.flatnonzero(sizes)
    count = np.clip(_MAX_TRIALS // len(tested), 1, _MAX_TRIALS_PER_SERIES)
    offsets = np.ceil(sizes[tested, None] * np.arange(1, count + 1) / count).astype(np.int64)
    series, offset = np.unique([np.repeat(tested, count), offsets.ravel()], axis=1)
    trials = histories[series].drop_last(offset)
    is_before_end = trials.ends[:, None] + np.arange(horizon) < histories.ends[series, None]
    actual = np.where(is_before_end, trials.get_actual(horizon), np.nan)
    return Holdout(histories.drop_last(sizes), trials, series, actual, sizes / np.sqrt(sizes.clip(1, horizon)))


def _sum_by_series(values: np.ndarray, holdout: Holdout) -> np.ndarray:
    """Sum the finite `values` (N, horizon) over the steps and trials of each series: (S,)."""
    return np.bincount(holdout.series, np.nansum(values, 1), len(holdout.evidence))


def estimate_share(errors: np.ndarray, differences: np.ndarray, holdout: Holdout) -> float:
    """Return `Calibration.share` as a posterior mean, from smoothing's `errors` and networks - smoothing."""
    grid, evidence = np.linspace(0, 1, 21), np.minimum(holdout.evidence, _MAX_SHARE_EVIDENCE)
    losses = np.log([_sum_by_series(np.abs(errors - share * differences), holdout) + 1e-6 for share in grid])
    loss = losses @ evidence * min(1, _MAX_SHARE_EVIDENCE / evidence.sum())
    prior = np.interp(np.log(holdout.training.observed_counts.sum()), *_SHARE_PRIOR_CURVE)
    posterior = np.exp(loss.min() - loss - ((grid - prior) / _SHARE_PRIOR_DEVIATION) ** 2 / 2)
    return posterior @ grid / posterior.sum()


def forecast_baselines(y: np.ndarray, season: int, local_steps: np.ndarray) -> np.ndarray:
    """Return the last finite value of y (S, L), then the last one at each phase of the season: (2, S, horizon)."""
    naive = get_last_finite(y)[:, None]
    padded = np.pad(y, ((0, 0), (4 * season, 0)), constant_values=np.nan)
    cycle = get_last_finite(padded[:, -4 * season :].reshape(len(y), 4, season))
    seasonal = np.take_along_axis(np.where(np.isnan(cycle), naive, cycle), local_steps % season, 1)
    return np.stack(np.broadcast_arrays(naive, seasonal))


def select_baselines(errors: np.ndarray, holdout: Holdout) -> np.ndarray:
    """Return `Calibration.baselines`, from the absolute `errors` (3, N, horizon) of the model and the baselines."""
    totals = np.column_stack([_sum_by_series(part, holdout) for part in errors]) + 1e-6
    # The log ratio that counts as a clear loss falls with the evidence, like its standard error.
    margin = np.maximum(_BASELINE_MARGIN / np.sqrt(holdout.evidence + _TINY), 0.1)
    is_clear_loss = np.log(totals[:, 0] / totals[:, 1:].min(1)) > margin
    return np.append(is_clear_loss * (1 + totals[:, 1:].argmin(1)), 0)


def estimate_widths(errors: np.ndarray, standard_error: np.ndarray, holdout: Holdout) -> np.ndarray:
    """Return `Calibration.log_scales`, from absolute `errors` (N, horizon).

    Each series has a bounded influence on the pooled scale, and its own scale is shrunk toward the pooled one.
    """
    counts = holdout.trials.observed_counts[:, None]
    ratios = errors / (standard_error * _compute_standard_quantiles(_MEAN_ERROR_PROBABILITY, counts)[0] + 1e-9)
    # One shock appears in every trial that spans it. It says nothing about the scale of the other errors.
    ratios[(ratios > _SHOCK_RATIO) | (standard_error < 1e-9)] = np.nan
    sums, weights = (_sum_by_series(part, holdout) for part in (ratios, np.isfinite(ratios)))
    has_errors, mean_ratios = weights > 0, sums / (weights + _TINY)
    excess = np.minimum(mean_ratios, _MAX_POOLED_RATIO) - has_errors
    pooled = np.log1p(excess.sum() / (has_errors.sum() + _POOLED_PRIOR_SERIES))
    # The last term corrects the bias of the log of a mean of few errors.
    log_ratios = np.log(np.maximum(mean_ratios, 0.02)) - pooled + 0.5 / (1 + holdout.evidence)
    # A large deviation is unlikely to be noise, so it is shrunk less.
    evidence = has_errors * holdout.evidence
    evidence = evidence * (1 + np.clip(evidence / 3 - 1, 0, 8) * log_ratios**2)
    return pooled + np.append(log_ratios * evidence / (evidence + _SERIES_PRIOR_EVIDENCE), 0)
