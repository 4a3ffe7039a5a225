"""Unpivot a table with a column per period into a row per period."""

import re
from dataclasses import replace

import numpy as np

from fastrnn.forecast.calendar.grid import TOTALS
from fastrnn.forecast.reading.options import ReadOptions, format_names
from fastrnn.forecast.reading.patterns import PERIODS, TOTAL, classify_cell, is_date_label, is_time_name, parse_period
from fastrnn.forecast.reading.report import ReadReport
from fastrnn.forecast.reading.table import Column, find_column
from fastrnn.forecast.reading.time_axis import classify_part

_YEAR_NAME = re.compile(r"(?:x|y|yr)?((?:1[5-9]|2[01])\d\d)(?: \[yr\d{4}\])?", re.IGNORECASE)
_STEP_NAME = re.compile(r"(?:d|day|w|wk|week|m|month|p|period|t|step)[ _]?(\d+)", re.IGNORECASE)


def unpivot_table(columns: list[Column], options: ReadOptions) -> list[Column]:
    """Stack the columns that are named by dates, years, months, quarters or steps; return other tables unchanged."""
    if options.time or any(column.name == options.target for column in columns):
        return columns
    values = [column for column in columns if column.is_numeric or column.kind == "missing"]
    years = [c for c in columns if c.compute_match_share(_YEAR_NAME) == 1 or classify_part(c) == "year"]
    has_time = any(column.kind == "date" or is_time_name(column.name) for column in columns)
    for part, count in PERIODS.items():
        labels = {column: column.name for column in values if parse_period(column.name, part)}
        if sorted(parse_period(name, part) or 0 for name in labels.values()) == [*range(1, count + 1)]:
            if years := [column for column in years if column not in labels]:
                years[0].name = years[0].name if classify_part(years[0]) else "year"
                return _stack_columns(columns, labels, part, years[0])
            if not has_time:
                return _stack_columns(columns, {column: str(step) for step, column in enumerate(labels, 1)}, "step")
    has_periods = any(classify_part(column) in PERIODS for column in columns)
    dates = {column: column.name for column in values if is_date_label(column.name)}
    if len(dates) >= 3:
        return _stack_columns(columns, dates, "date")
    for name, pattern, minimum in ("year", _YEAR_NAME, 1 if has_periods else 3), ("step", _STEP_NAME, 10):
        labels = {column: match[1] for column in values if (match := pattern.fullmatch(column.name))}
        if len(labels) >= minimum and (not has_time or (has_periods and name == "year")):
            return _stack_columns(columns, labels, name)
    return columns


def drop_total_rows(columns: list[Column], options: ReadOptions, report: ReadReport) -> list[Column]:
    """Remove the rows whose month or quarter is "Total", and those that `options.repeats` would count twice."""
    ids = [find_column(columns, name, "--id") for name in options.id or () if name != "none"]
    merged = [c for c in columns if options.repeats in TOTALS and c.kind == "text" and c not in ids]
    kept = np.ones(len(columns[0].cells), bool)
    for column in (column for column in columns if column in merged or classify_part(column) in PERIODS):
        if 0 < len(totals := sorted(filter(TOTAL.fullmatch, labels := set(column.cells)))) < len(labels):
            kept &= ~np.isin(column.cells, totals)
            report.skipped.append(f"the rows whose {column.name!r} is {format_names(totals)}")
    return [replace(column, cells=column.cells[kept], lines=column.lines[kept]) for column in columns]


def _stack_columns(
    columns: list[Column], labels: dict[Column, str], name: str, year: Column | None = None
) -> list[Column]:
    """Return a column `name` of `labels`, the identifying columns, and one column of values, in chronological order."""
    first, last = next(iter(labels)), next(reversed(labels))
    rows, indices = np.indices((len(first.cells), len(labels))).reshape(2, -1, order="C" if year else "F")
    lines, cells = first.lines[rows], np.column_stack([column.cells for column in labels])[rows, indices]
    codes = [c for c in columns[: first.position - 1] if c.kind != "number" or all(map(str.isdigit, c.cells))]
    keys = [c for c in columns if c not in labels and (c.kind == "text" or c in codes or c is year)]
    times = np.array([*labels.values()], object)[indices]
    return [
        Column(name, 0, times, lines, "text" if year else classify_cell(times[0])),
        *(replace(key, cells=key.cells[rows], lines=lines, kind=key.kind if key is year else "text") for key in keys),
        Column(f"{first.name} to {last.name}", first.position, cells, lines, "number"),
    ]
