"""The predictive distribution: quantiles and the mean, in the data's units."""

import numpy as np

from fastrnn.forecast.preparation import Prepared

Limits = tuple[float | None, float | None]  # the minimum and the maximum; None selects the default
MEAN_PROBABILITIES = (np.arange(20) + 0.5) / 20
_MAX_BOUND = 3.5  # in multiples of the largest magnitude in the history or the point forecast


def compute_count_ratios(prepared: Prepared, probabilities: np.ndarray) -> np.ndarray:
    """Return quantiles (P, S, 1) of y / its one-step forecast, weighted by that forecast; 1 for other series."""
    fitted, result = prepared.smoothed.fitted, np.ones((len(probabilities), len(prepared.y), 1))
    recent, rows = slice(prepared.y.shape[1] - fitted.shape[1], prepared.y.shape[1]), prepared.is_count[:, 0]
    expected = np.fmax(fitted + prepared.effect[:, recent], 0)[rows]
    ratios = np.nan_to_num(prepared.y[:, recent] / prepared.unit)[rows] / (expected + 1e-12) * (expected > 0)
    if rows.any():
        result[:, rows, 0] = np.quantile(ratios, probabilities, 1, method="inverted_cdf", weights=expected + 1e-12)
    return result


def compute_distribution(
    prepared: Prepared, z: np.ndarray, offsets: np.ndarray, probabilities: np.ndarray, limits: Limits
) -> np.ndarray:
    """Return the quantiles at `probabilities`, then the mean: (P + 1, S, horizon).

    `probabilities` starts with 0.5. `offsets` holds the error quantiles of the forecast z at these and then at
    MEAN_PROBABILITIES.
    """
    P, (minimum, maximum), y = len(probabilities), limits, prepared.y
    values, column = prepared.to_data(z + offsets), probabilities[:, None, None]
    center, side = values[0].copy(), np.sign(column - 0.5)
    # Counts take the shape of their own ratios. The symmetric bound widens a tail that holds few of their values.
    ratios, error = compute_count_ratios(prepared, probabilities), prepared.smoothed.standard_error + 1e-12
    empirical = np.maximum(center, 0) * (ratios[0] + (ratios - ratios[0]) * error / error[:, :1])
    tail_counts = np.isfinite(y).sum(1, keepdims=True) * np.minimum(column, 1 - column)
    empirical += side * np.maximum(side * (values[:P] - empirical), 0) / (1 + 2 * tail_counts**2)
    empirical = np.where((y % 1 > 0).any(1, keepdims=True), empirical, empirical.round())
    is_count = prepared.is_count & (minimum is None or minimum >= 0)
    values[:P] = np.where(is_count, empirical, values[:P])
    # An outlier in the last position may be the start of a level shift, so levels from 90% extend toward it.
    reach = np.abs(center) / 2 * prepared.is_outlier[:, -1:]
    shifted = values[0] + np.clip(np.nan_to_num(y[:, -1:] - center[:, :1]), -reach, reach)
    values[:P] = np.where((np.abs(column - 0.5) > 0.449) & (side * (shifted - values[:P]) > 0), shifted, values[:P])
    bound = _MAX_BOUND * np.fmax(np.fmax.reduce(np.abs(y), 1, keepdims=True), np.abs(center))
    lower = np.where(prepared.has_floor, 0, -np.inf) if minimum is None else minimum
    values = np.clip(np.clip(values, -bound, bound), lower, maximum)
    return np.concatenate([values[:P], [np.where(is_count, np.clip(center, lower, maximum), values[P:].mean(0))]])
