"""Infer the season of histories whose frequency has none."""

import numpy as np

from fastrnn.forecast.gaps import average_cycles, average_finite, remove_trend
from fastrnn.forecast.histories import Histories

_MAX_PERIOD = 400
_MAX_SERIES = 200
_CANDIDATES_PER_VIEW = 6
_STANDARD_ERRORS = 4.5


def _compute_autocorrelation(z: np.ndarray, lags: int) -> np.ndarray:
    """Return the mean autocorrelation of the rows of z (S, L) at lags 0 to `lags`."""
    z = np.nan_to_num(z - average_finite(z, 1)[:, None])
    products = np.fft.irfft(np.abs(np.fft.rfft(z, 2 * z.shape[1])) ** 2)[:, : lags + 1]
    return (products / (products[:, :1] + 1e-18)).mean(0)


def _compute_seasonal_strength(z: np.ndarray, period: int) -> tuple[float, float]:
    """Return the autocorrelation of the detrended z at lag `period`, and its standard error under noise."""
    detrended = remove_trend(z, period)
    pairs = np.isfinite(detrended[:, period:] * detrended[:, :-period]).sum()
    # Autocorrelation reduces the effective number of pairs.
    correlation = _compute_autocorrelation(detrended, period)
    overlap = min(1 + 2 * (correlation[1 : period // 2] ** 2).sum(), max(period / 6, 1))
    return correlation[period], np.sqrt(overlap / max(pairs, 1))


def find_season(histories: Histories) -> int:
    """Return the period of a significant cycle in the histories, or 1."""
    histories = histories[:: len(histories) // _MAX_SERIES + 1]
    z = histories.get_window(min(int(histories.lengths.max()), 10 * _MAX_PERIOD))[..., 0]
    z = z / (average_finite(np.abs(z), 1)[:, None] + 1e-300)
    max_period = min(int(z.shape[1] / 2.5), _MAX_PERIOD)
    # Differences reveal sharp cycles, and detrended values reveal smooth cycles under noise.
    candidates = set()
    for view in np.diff(z), *(remove_trend(z, span) for span in (max_period, max(max_period // 8, 2))):
        correlation = _compute_autocorrelation(view, max_period + 1)
        inner = correlation[2:-1]
        peaks = np.flatnonzero((inner > correlation[1:-2]) & (inner >= correlation[3:]))
        candidates |= set((peaks[np.argsort(-inner[peaks], kind="stable")][:_CANDIDATES_PER_VIEW] + 2).tolist())
    candidates |= {round(period / parts) for period in candidates for parts in (2, 3) if period >= 2 * parts}
    strengths = {period: _compute_seasonal_strength(z, period) for period in sorted(candidates)}
    significant = {period: r for period, (r, error) in strengths.items() if r > max(_STANDARD_ERRORS * error, 0.15)}
    # Multiples of the season correlate equally, so the shortest period is selected.
    approximate = next((period for period, r in significant.items() if r >= 0.85 * max(significant.values())), None)
    if approximate is None:
        return 1
    # Adjacent periods correlate almost equally, but only the true one stays in phase over many cycles.
    detrended = remove_trend(z, approximate)
    return min(
        range(approximate - approximate // 8, approximate + approximate // 8 + 1),
        key=lambda period: average_cycles(detrended, period)[2].mean(),
    )
