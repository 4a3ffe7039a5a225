"""Read a file's series, and resample them to a regular grid."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fastrnn.forecast.calendar import CalendarError, Frequency, Grid, infer_frequency, resample_to_grid, to_time_index
from fastrnn.forecast.calendar.grid import TOTALS
from fastrnn.forecast.calendar.inference import exclude_closed_times
from fastrnn.forecast.calendar.totals import aggregate_totals
from fastrnn.forecast.reading.cells import read_cells
from fastrnn.forecast.reading.numbers import check_unfilled_rows, read_numbers
from fastrnn.forecast.reading.options import ReadError, ReadOptions, format_names
from fastrnn.forecast.reading.report import ID_SEPARATOR, ReadReport
from fastrnn.forecast.reading.roles import MAX_SHARE_REPEATED, choose_ids, choose_target, join_ids
from fastrnn.forecast.reading.table import Column, find_column, find_table
from fastrnn.forecast.reading.time_axis import read_time
from fastrnn.forecast.reading.wide import drop_total_rows, unpivot_table


def read_series(
    source: bytes | str | os.PathLike[str], options: ReadOptions | None = None
) -> tuple[pd.DataFrame, ReadReport]:
    """Read delimited text, a workbook or a Parquet file, given by its path or its bytes.

    Returns:
        A frame, and a report of how it was read. The frame has `unique_id` (text, only for several series), `ds`
        (timestamps or integers), `y` and the extra inputs (float64). Each series is in time order on the regular grid
        of `report.frequency`, with NaN where a value is missing. It runs from its first value to its last, and on to
        the last row that has an input.

    Raises:
        ReadError: the file is unreadable, beyond a limit, or ambiguous under these options.
    """
    options, report = options or ReadOptions(), ReadReport()
    cells = read_cells(source, options, report)
    table = find_table(cells, options, report)
    columns = drop_total_rows(stacked := unpivot_table(table, options), options, report)
    times, time_columns = read_time(columns, options, report)
    rest = [column for column in columns if column not in time_columns]
    inputs = list(dict.fromkeys(find_column(rest, name, "--inputs") for name in options.inputs))
    id_columns = choose_ids([column for column in rest if column not in inputs], times, stacked is not table, options)
    target = choose_target([c for c in rest if c not in inputs + id_columns], bool(time_columns), options, report)
    ids = join_ids(id_columns) if id_columns else None
    if id_columns and not time_columns:
        times = pd.Index(pd.Series(ids).groupby(ids).cumcount() + 1)

    if target and options.repeats != "count":
        y, report.missing = read_numbers(target, rest, ids, cells.separator, options, report)
        check_unfilled_rows(target, y, times, options)
        report.target, report.is_percentage = target.name, any("%" in cell for cell in set(target.cells))
    else:
        y = (target.cells != "").astype(float) if target else np.ones(len(times))
        report.target, options = f"count of {target.name if target else 'rows'}", replace(options, repeats="count")
    values = [y]
    for column in inputs:
        numbers, missing = read_numbers(column, rest, ids, cells.separator, options, report)
        values.append(numbers)
        if missing:
            report.notes.append(f"{sum(missing.values()):,} of {column.name!r} are missing: {format_names([*missing])}")

    report.time, report.rows = [column.name for column in time_columns], len(y)
    report.id = ID_SEPARATOR.join(column.name for column in id_columns) or None
    report.inputs = [f"{c.name} (input)" if c.name in ("unique_id", "ds", "y") else c.name for c in inputs]
    if time_columns:
        _check_outlying_times(times, time_columns[0], options)
    return _build_frame(_build_grid(times, np.column_stack(values), ids, options, report), report), report


def _check_outlying_times(times: pd.Index, column: Column, options: ReadOptions) -> None:
    """Reject a first or last time further from the rest than twice their span: its year is likely mistyped."""
    ordered = times.unique().sort_values()
    if len(ordered) < 10 or options.frequency:
        return
    for outlier, neighbor, far_end in (ordered[[0, 1, -1]], ordered[[-1, -2, 0]]):
        if abs(outlier - neighbor) / 2 > abs(far_end - neighbor):
            row = (times == outlier).argmax()
            raise column.make_error(row, "is far from all other times; correct it, or give --frequency if it is right")


def _build_grid(times: pd.Index, values: np.ndarray, ids: Any, options: ReadOptions, report: ReadReport) -> Grid:
    if len(times) < 2:
        raise ReadError("the file is too short: it has one row of data")
    repeats, is_total, observed = options.repeats or "mean", options.repeats in TOTALS, ~np.isnan(values[:, 0])
    try:
        times = to_time_index(times)
        if is_total:
            frequency = exclude_closed_times(infer_frequency(times, None, options.frequency), times[observed])
            grid, incomplete = aggregate_totals(times, values, frequency, ids, repeats)
        else:
            frequency = infer_frequency(times, ids, options.frequency, observed)
            grid, incomplete = resample_to_grid(times, values, frequency, ids, repeats), times[:0]
    except CalendarError as error:
        raise ReadError(f"{error}; see --frequency, --time and, for transactions, --repeats") from error
    if grid.repeated and not options.repeats:
        _check_repeats(grid, values[:, 0], frequency)
    report.season, report.repeated = report.season or frequency.season, grid.repeated
    report.frequency, report.absent = frequency, 0 if is_total else grid.absent
    has_closed_times = frequency.open_slots or (frequency.unit == "day" and "0" in frequency.weekmask)
    has_many_gaps = report.absent > len(grid.ds) / 10
    periods = format_names([str(_format_time(time, incomplete)) for time in incomplete], 5)
    notes = [
        (grid.repeated, f"merged {grid.repeated:,} rows that repeat a time, taking the {repeats}; see --repeats"),
        (has_closed_times, f"left out closed days or hours; a week has {frequency.steps_per_week:g} steps"),
        (is_total and grid.absent, f"counted {grid.absent:,} periods without rows as 0"),
        (periods, f"left out incomplete first or last periods: {periods}"),
        (has_many_gaps, "absent rows are gaps; if they mean 0, as days without a sale do, give --repeats sum"),
        (not is_total and grid.moved, f"moved {grid.moved:,} times onto a regular grid; see --frequency"),
    ]
    report.notes += [note for applies, note in notes if applies]
    return grid


def _check_repeats(grid: Grid, y: np.ndarray, frequency: Frequency) -> None:
    """Raise ReadError unless the repeats are one duplicated row, or sub-daily duplicates, jitter or clock changes."""
    distinct = pd.Series(y).groupby(grid.row_steps).nunique()
    conflicts = grid.ds[distinct.index[distinct > 1]]
    is_harmless = conflicts.empty and grid.repeated == 1
    if frequency.unit in ("elapsed", "clock"):
        is_harmless |= bool(grid.moved) or conflicts.normalize().nunique() == conflicts.year.nunique()
    if not is_harmless or grid.repeated > max(1, MAX_SHARE_REPEATED * len(y)):
        example = f", as at {_format_time(conflicts[0], conflicts)}" if len(conflicts) else ""
        raise ReadError(
            f"{grid.repeated:,} of {len(y):,} rows repeat a time ({frequency.label}){example}; "
            "give --id for the columns that identify the series, or --repeats sum, count, mean, first or last"
        )


def _build_frame(grid: Grid, report: ReadReport) -> pd.DataFrame:
    frame = pd.DataFrame(grid.values, columns=["y", *report.inputs])
    ids, is_finite = grid.ids.repeat(np.diff(grid.bounds)), frame.notna()
    if not is_finite["y"].any():
        raise ReadError(f"the rows cover no complete period ({report.frequency.label}); give a finer --frequency")
    remaining = is_finite[::-1].groupby(ids[::-1]).cummax()[::-1]  # whether a value follows in the series
    keep = is_finite["y"].groupby(ids).cummax() & remaining.any(axis=1)
    times = grid.ds[is_finite["y"]]
    report.start, report.end = _format_time(times.min(), times), _format_time(times.max(), times)
    report.last_value = float(frame["y"].dropna()[times == times.max()].iloc[-1])
    report.observed, report.future_rows = len(times), int((keep & ~remaining["y"]).sum())
    report.series = ids[keep].nunique()
    if empty := list(grid.ids.difference(ids[keep])):
        report.notes.append(f"left out series that have no values: {format_names(empty, 5)}")
    frame.insert(0, "ds", grid.ds)
    if report.id:
        frame.insert(0, "unique_id", ids)
    return frame[keep].reset_index(drop=True)


def _format_time(timestamp: pd.Timestamp | int, times: pd.Index) -> str | int:
    if not isinstance(timestamp, pd.Timestamp):
        return int(timestamp)
    return timestamp.date().isoformat() if times.tz is None and times.is_normalized else timestamp.isoformat()
