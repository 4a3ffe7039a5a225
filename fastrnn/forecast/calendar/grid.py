"""Resample observations to a regular grid, with NaN where a row is absent."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fastrnn.forecast.calendar import times as convert
from fastrnn.forecast.calendar.frequency import FIRST_MONDAY, MONTH_END, Frequency
from fastrnn.forecast.calendar.times import CalendarError, Integers

MAX_STEPS = 20_000_000
TOTALS = ("sum", "count")
REPEATS = ("mean", *TOTALS, "first", "last")
# Past this many steps a grid may be at most this much longer than the data: more is a mistyped timestamp or frequency.
_SMALL_GRID = 10_000
_MAX_STEPS_PER_ROW = 100


@dataclass(frozen=True)
class Grid:
    """S series concatenated over G regular steps, each from its first time to its last."""

    ds: pd.Index  # (G,)
    values: NDArray[np.float64]  # (G,) or (G, C), NaN at absent steps
    ids: pd.Index  # (S,) in order of first appearance, in their own type; [0] if none were given
    bounds: Integers  # (S + 1,) series s is `bounds[s]:bounds[s + 1]`
    row_steps: Integers  # (R,) each row's index into `ds`; -1 for a row without a value at a closed time
    absent: int  # steps without a row
    repeated: int  # rows merged into another row of the same step
    moved: int  # rows whose time was not exactly that of their step


def resample_to_grid(ds: Any, values: Any, frequency: Frequency, ids: Any = None, repeats: str = "mean") -> Grid:
    """Sort rows onto the grid of `frequency`.

    Slightly early or late times go to the nearest step. Times finer than the frequency go to the period they fall in.

    Args:
        ds: (R,) timestamps or integer steps, in any order.
        values: (R,) or (R, C) numbers.
        ids: (R,) the series of each row, or None for one series.
        repeats: how the values of one step merge, one of REPEATS. With TOTALS, all series share their periods and
            run to the last one. "count" sums the first column and averages the others.

    Raises:
        CalendarError: before allocating, if the grid would pass MAX_STEPS, or 10,000 steps and 100 for each row.
    """
    times, values = convert.to_time_index(ds), np.asarray(values, np.float64)
    times = times if frequency.unit == "step" else convert.decode_integer_dates(times)
    codes, labels = convert.factorize_ids(ids, len(times))
    columns, ordinals = values.reshape(len(values), -1), frequency.to_ordinals(times)
    groups = np.zeros_like(codes) if repeats in TOTALS else codes  # series that share a phase and a last step
    series_groups = _compute_group_bounds(groups, codes)[0]
    steps, phase = _assign_steps(ordinals, groups, frequency)
    first, last = _compute_group_bounds(steps, codes)[0], _compute_group_bounds(steps, groups)[1][series_groups]
    lengths = last - first + 1
    total, limit = lengths.sum(dtype=float), max(_SMALL_GRID, _MAX_STEPS_PER_ROW * len(times))
    limit = min(MAX_STEPS, limit * len(labels) if repeats in TOTALS else limit)
    if total > limit:
        raise CalendarError(
            f"{len(times):,} timestamps from {times.min()} to {times.max()} imply {total:,.0f} steps "
            f"({frequency.label}), over the limit of {limit:,}; check those two timestamps and the frequency"
        )
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    shift = bounds[:-1] - first
    used = ~np.isnan(columns[:, 0]) | (frequency.unit == "step" or frequency.is_open(times))
    row_steps = np.where(used, steps + shift[codes], -1)
    indices, table = row_steps[used], np.full((bounds[-1], columns.shape[1]), np.nan)
    rows = pd.DataFrame(columns[used]).groupby(indices)
    merged = rows.sum(min_count=1) if repeats == "sum" else rows.agg(repeats.replace("count", "mean"))
    table[merged.index] = merged
    if repeats == "count":
        table[merged.index, 0] = rows[0].sum(min_count=1)

    steps = np.arange(bounds[-1]) - np.repeat(shift, lengths)
    ordinals = steps * frequency.every + np.repeat(phase[series_groups], lengths)
    earliest, latest = _compute_group_bounds(convert.get_time_of_day(times), groups)
    time_of_day = np.repeat(np.where(earliest == latest, latest, 0)[series_groups], lengths)
    ds = frequency.from_ordinals(ordinals, time_of_day, getattr(times, "tz", None))
    moved = int(np.count_nonzero(ds[indices] != times[used]))
    table = table.reshape(-1, *values.shape[1:])
    return Grid(ds, table, labels, bounds, row_steps, len(ds) - len(merged), len(indices) - len(merged), moved)


def get_period_origin(frequency: Frequency) -> int:
    """Return an ordinal at which a period starts: weeks start on Monday, quarters and years in January."""
    return FIRST_MONDAY if frequency.unit == "day" else 0


def is_mostly_on_grid(distances: Integers, spacing: int) -> bool:
    """Return whether 90% of `distances` are within a fifth of `spacing` of one of its multiples."""
    return bool(np.mean(np.abs(_compute_signed_remainder(distances, spacing)) <= spacing / 5) >= 0.9)


def _compute_signed_remainder(numbers: Integers, divisor: int) -> Integers:
    return (numbers + divisor // 2) % divisor - divisor // 2


def _compute_group_bounds(numbers: Integers, codes: Integers) -> tuple[Integers, Integers]:
    groups = pd.Series(numbers).groupby(codes)
    return groups.min().to_numpy(), groups.max().to_numpy()


def _assign_steps(ordinals: Integers, codes: Integers, frequency: Frequency) -> tuple[Integers, Integers]:
    """Return each row's step and each series' phase, so that a step lies at `step * every + phase` units."""
    every = frequency.every
    phase = _compute_group_bounds(ordinals, codes)[0] % every
    errors = _compute_signed_remainder(ordinals - phase[codes], every)
    if errors.any():
        phase += pd.Series(errors).groupby(codes).median().to_numpy(np.int64)
        if frequency.unit in ("elapsed", "clock") and is_mostly_on_grid(ordinals, every):
            phase[:] = 0
        if not is_mostly_on_grid(ordinals - phase[codes], every):
            start = get_period_origin(frequency)
            phase[:] = every - 1 if frequency.days == (MONTH_END,) else start
            return (ordinals - start) // every, phase
    return (ordinals - phase[codes] + every // 2) // every, phase
