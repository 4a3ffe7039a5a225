"""Sum or count rows by period."""

from typing import Any

import numpy as np
import pandas as pd

from fastrnn.forecast.calendar.frequency import Frequency
from fastrnn.forecast.calendar.grid import Grid, get_period_origin, resample_to_grid
from fastrnn.forecast.calendar.inference import infer_frequency
from fastrnn.forecast.calendar.times import SECOND, CalendarError, Integers, factorize_ids


def aggregate_totals(
    times: pd.Index, values: np.ndarray, frequency: Frequency, ids: Any, repeats: str
) -> tuple[Grid, pd.Index]:
    """Resample `values` (R, C) with `repeats` "sum" or "count". Return the grid and its incomplete periods' times.

    In column 0, a period without rows is 0, from each series' first row to the last value of any series, and a first or
    last period that the rows cover only in part is NaN.
    """
    grid = resample_to_grid(times, values, frequency, ids, repeats)
    observed = ~np.isnan(values[:, 0])
    times, steps = times[observed], grid.row_steps[observed]
    target, last = grid.values[:, 0], grid.ds[steps].max()
    target[(~np.isin(np.arange(len(target)), grid.row_steps)) & (grid.ds <= last)] = 0
    incomplete = np.zeros(len(target), bool)
    if isinstance(times, pd.DatetimeIndex):
        before, after = _count_margin_steps(times, frequency)
        periods, pooled = frequency.to_ordinals(grid.ds[steps]), np.zeros(len(steps), np.int64)
        for margins, order in (before, periods), (after, -periods):
            incomplete |= grid.ds.isin(grid.ds[steps[_has_outlying_margin(margins, order, pooled)]])
        codes = factorize_ids(ids, len(observed))[0][observed]
        incomplete[steps[_has_outlying_margin(before, periods, codes)]] = True  # a series that starts later
    target[incomplete] = np.nan
    return grid, grid.ds[incomplete].unique().sort_values()


def _count_margin_steps(times: pd.DatetimeIndex, frequency: Frequency) -> tuple[Integers, Integers]:
    """Count the steps of the rows' own frequency that precede and follow each row within its period."""
    try:
        source = infer_frequency(times)
    except CalendarError:
        source = Frequency("elapsed", SECOND)
    ordinals = frequency.to_ordinals(times)
    starts = ordinals - (ordinals - get_period_origin(frequency)) % frequency.every
    previous_end, end = (
        source.to_ordinals(frequency.get_period_starts(boundary, times.tz) - np.timedelta64(1, "us"))
        for boundary in (starts, starts + frequency.every)
    )
    positions = source.to_ordinals(times)
    return (positions - previous_end - 1) // source.every, (end - positions) // source.every


def _has_outlying_margin(margins: Integers, periods: Integers, codes: Integers) -> np.ndarray:
    """Flag the rows of each series' lowest period if its margin is far beyond those of the series' other periods.

    Rows at every step leave no margin, so one missing step counts. For sparse rows the margin is about exponential,
    and twice its 90% quantile is exceeded by chance in 1% of periods.
    """
    by_period = pd.Series(margins).groupby([codes, periods]).min()
    is_lowest = ~by_period.index.get_level_values(0).duplicated()
    others, lowest = by_period[~is_lowest].groupby(level=0), by_period[is_lowest]
    limits = (2 * others.quantile(0.9, "lower") - others.min()).reindex(lowest.index.get_level_values(0))
    return pd.MultiIndex.from_arrays([codes, periods]).isin(lowest.index[lowest.to_numpy() > limits.to_numpy()])
