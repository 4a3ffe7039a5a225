"""Choose the time columns, and parse them into timestamps or integer steps."""

import re
from dataclasses import replace
from string import ascii_letters
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from fastrnn.forecast.reading.cells import sample_evenly
from fastrnn.forecast.reading.dates import can_parse_dates, compute_regularity, read_dates
from fastrnn.forecast.reading.fiscal import parse_fiscal_label, read_fiscal_times
from fastrnn.forecast.reading.options import ReadError, ReadOptions, format_names
from fastrnn.forecast.reading.patterns import COMPACT_DATE, PART_NAMES, PERIODS, YEAR, is_time_name, parse_period
from fastrnn.forecast.reading.report import ReadReport
from fastrnn.forecast.reading.table import Column, find_column

# The parts of a time in the order of writing, and the text before each.
_DATE_PREFIXES = {"date": "", "year": "", "quarter": " Q", "month": " ", "week": " W", "day": " ", "dayofyear": " doy "}
_PART_PREFIXES = _DATE_PREFIXES | {"clock": " ", "hour": " ", "minute": ":", "second": ":"}
_PACKED_DATE = re.compile(rf"{COMPACT_DATE.pattern}|(?:0?[1-9]|1[0-2])\.{YEAR}|{YEAR}\.(?:0[1-9]|1[0-2])")
# Named time columns in these ranges count from an origin: spreadsheet days from 1927 on, and Unix time from 1973 on.
_EPOCH_RANGES = [(1e4, 8e4, 86_400e3, "1899-12-30"), (1e8, 5e9, 1e3, "1970-01-01"), (1e11, 5e12, 1, "1970-01-01")]


def read_time(columns: list[Column], options: ReadOptions, report: ReadReport) -> tuple[pd.Index, list[Column]]:
    """Return each row's timestamp or step, and the columns that gave it. With no such columns, rows count from 1."""
    named = [find_column(columns, name, "--time") for name in options.time if name != "none"]
    chosen = named if options.time else _choose_time_columns(columns, options, report)
    if not chosen:
        return pd.RangeIndex(1, len(columns[0].cells) + 1), []
    times = _parse_time_column(chosen[0] if len(chosen) == 1 else _join_parts(chosen, options), options, report)
    try:
        return times.tz_convert(ZoneInfo(options.timezone)) if options.timezone else times, chosen
    except (AttributeError, TypeError, KeyError, ValueError, OSError) as error:
        expected = "a zone such as Europe/Berlin, and times with a UTC offset or Unix times"
        raise ReadError(f"--timezone is {options.timezone!r}; expected {expected}") from error


def is_counter(column: Column) -> bool:
    """Return whether a column only numbers the rows, upwards or downwards."""
    if column.kind != "number" or len(column.cells) < 2 or not all(map(str.isdigit, column.cells[:20])):
        return False
    steps = np.diff(column.parse_numbers())
    return bool((steps == 1).all() or (steps == -1).all())


def classify_part(column: Column) -> str | None:
    """Return the part of a date that the column's name, or labels such as "Jan", "Q1" or "FY19", indicate."""
    if column.kind == "date":
        fiscal = (parse_fiscal_label(cell) for cell in sample_evenly(column.cells) if cell)
        return "year" if all(label and label[3] == "none" for label in fiscal) else None
    parts = [part for part, names in PART_NAMES.items() if re.fullmatch(names, column.name.lower())]
    if column.kind == "text" and len(labels := set(column.cells)) < 40:
        numbers = {part: {parse_period(label, part) for label in labels} - {None} for part in PERIODS}
        parts += [part for part, count in PERIODS.items() if numbers[part] == {*range(1, count + 1)}]
    return parts[0] if parts else None


def _choose_time_columns(columns: list[Column], options: ReadOptions, report: ReadReport) -> list[Column]:
    flagged = [(options.target, "--target"), *((name, "--inputs") for name in options.inputs)]
    flagged += [(name, "--id") for name in options.id or () if name != "none"]
    reserved = [find_column(columns, name, flag) for name, flag in flagged if name]
    free = [column for column in columns if column not in reserved and column.kind not in ("missing", "flag")]
    parts = {part: column for column in reversed(free) if (part := classify_part(column))}
    clocks = [column for column in free if column.kind == "clock"][:1]
    clocks = clocks or [parts[part] for part in ("hour", "minute", "second") if part in parts and "hour" in parts]

    # Numbers can give the time only if other numbers remain to be forecast.
    numeric = [column for column in free if column.kind == "number"]
    has_target = options.target or options.repeats == "count" or any(column.kind == "quantity" for column in free)
    numeric = numeric if len(numeric) > 1 or has_target else []
    dated = [column for column in free if column.kind == "date" and classify_part(column) != "year"]
    # Codes such as 153-51-5717 have the shape of a date.
    dated = [c for c in dated if options.date_format or can_parse_dates(c) or parse_fiscal_label(c.cells[0])]
    packed = [c for c in numeric if _has_packed_dates(c) and len(c.cells[0]) > 4 and len({*c.cells}) > 1]
    dated = dated or [c for c in packed if is_time_name(c.name) or "." in c.cells[0] or is_sorted(c)]
    if dated:
        dated.sort(key=lambda column: (column.cells == column.cells[0]).all())
        if len(dated) > 1:
            report.notes.append(f"{format_names([column.name for column in dated])} all hold dates; choose with --time")
        # A clock beside dates that never repeat is a measurement, such as the time of sunrise.
        needs_clock = ":" not in dated[0].cells[0] and not pd.Index(dated[0].cells).is_unique
        return dated[:1] + clocks * needs_clock
    if "year" in parts:
        layouts: list[list[str]] = [["month", "day"], ["dayofyear"], ["month"], ["week"], ["quarter"], []]
        rest = next(layout for layout in layouts if all(part in parts for part in layout))
        return [parts[part] for part in ("year", *rest)] + clocks * any("day" in part for part in rest)
    if numeric and numeric[0].compute_match_share(YEAR) == 1 and is_sorted(numeric[0]):
        return _find_unnamed_parts(numeric)
    # An unsorted "hour" further right may be a measurement, and an unsorted "T" is a temperature.
    if named := [c for c in numeric if is_time_name(c.name) and (is_sorted(c) or (c is free[0] and c.name != "T"))]:
        return named[:1]
    labels = [column for column in free if column.kind in ("text", "clock", "date") and _may_be_times(column)]
    if labels and not options.date_format and labels[0].kind != "date":
        raise labels[0].make_error(0, "is not a date; give --date-format, or --time none to use the row order")
    return labels[:1] or (numeric[:1] if numeric and is_counter(numeric[0]) else [])


def _may_be_times(column: Column) -> bool:
    sample = sample_evenly(column.cells)
    is_varied = len(set(sample)) > len(sample) / 2 and column.compute_match_share(r".*\d.*") == 1
    return is_varied or column.kind == "date" or is_time_name(column.name)


def is_sorted(column: Column) -> bool:
    steps = np.diff(column.parse_numbers())
    return bool(np.mean(steps >= 0) > 0.9 or np.mean(steps <= 0) > 0.9) if len(steps) else False


def _has_packed_dates(column: Column) -> bool:
    """Return whether numbers such as 2020, 20200131 or 01.2020 are dates, and not steps or Unix times."""
    share, first = column.compute_match_share(_PACKED_DATE), column.cells[0]
    return share >= (0.9 if len(first) > 4 else 1) and (len(first) != 10 or first >= "19")


def _find_unnamed_parts(numeric: list[Column]) -> list[Column]:
    """Return the years, then as many of the next columns as make the rows unique."""
    parts = numeric[:1]
    for column, (low, high) in zip(numeric[1:-1], [(1, 12), (1, 31), (0, 24)], strict=False):
        is_in_range = np.isin(column.parse_numbers(), range(low, high + 1)).all()
        if not is_in_range or pd.MultiIndex.from_arrays([part.cells for part in parts]).is_unique:
            break
        parts.append(column)
    return parts


def _parse_time_column(column: Column, options: ReadOptions, report: ReadReport) -> pd.Index:
    if not options.date_format:
        if (times := read_fiscal_times(column, options, report)) is not None:
            return times
        if column.kind == "number" and not _has_packed_dates(column):
            return _parse_numeric_times(column, options, report)
        if (steps := _parse_cycle_labels(column, report)) is not None:
            return steps
    return read_dates(column, options, report)


def _parse_numeric_times(column: Column, options: ReadOptions, report: ReadReport) -> pd.Index:
    numbers = pd.to_numeric([cell.replace(",", ".") for cell in column.cells], errors="coerce").astype(float)
    if (invalid := ~(np.abs(numbers) < 2**53)).any():
        raise column.make_error(invalid.argmax(), "is not a time or a step; correct it, or give --time")
    counts_steps = re.fullmatch(r"t|step|epoch|period|column \d+", column.name.lower()) or not is_time_name(column.name)
    for low, high, milliseconds, origin in _EPOCH_RANGES:
        if low <= numbers.min() and numbers.max() < high and not (counts_steps and high < 1e5):
            resolution = 1000 if high < 1e5 else 1  # fractions of a day are seldom exact
            elapsed = np.round(numbers * milliseconds / resolution).astype(np.int64) * resolution
            times = pd.DatetimeIndex(np.datetime64(origin, "ms") + elapsed.astype("m8[ms]"))
            report.notes.append(f"read {column.cells[-1]} as {times[-1]}; for plain steps give --time none")
            return times.tz_localize("UTC") if options.timezone and high > 1e5 else times
    if not counts_steps and numbers.min() >= 1e4 and 1e5 < numbers.max() < 1e8:
        raise column.make_error(0, "may be a date without separators; give --date-format, or --time none")
    if (is_integer := numbers == np.round(numbers)).all():
        return pd.Index(numbers.astype(np.int64))
    if numbers.min() >= 1000 and numbers.max() < 3000:  # fractional years, at the start or the middle of each month
        months = pd.DatetimeIndex(np.floor((numbers - 1970) * 12 + 0.1).astype(np.int64).astype("M8[M]"))
        if months.nunique() == len(np.unique(numbers)) and compute_regularity(months) > 0.9:
            return months
    raise column.make_error(is_integer.argmin(), "is not a date or an integer; give --time none for the row order")


def _parse_cycle_labels(column: Column, report: ReadReport) -> pd.Index | None:
    """Convert labels such as "3-12", month 12 of an undated year 3, to steps."""
    if not all(re.fullmatch(r"\d\d?-\d\d?", cell) for cell in column.cells):
        return None
    cycle, position = np.array([cell.split("-") for cell in column.cells], np.int64).T
    steps = (cycle - 1) * position.max() + position
    if cycle.min() != 1 or position.max() not in (4, 12) or set(np.abs(np.diff(steps))) != {1}:
        return None
    report.season = int(position.max())
    report.notes.append(f"read {column.cells[-1]!r} as step {steps[-1]}; for dates give --date-format")
    return pd.Index(steps)


def _join_parts(columns: list[Column], options: ReadOptions) -> Column:
    """Write the parts of each row as one time, such as "2020 Q1" or "2020 Jan 31 9:0"."""
    joined = replace(columns[0], name=" + ".join(column.name for column in columns), kind="date")
    if options.date_format:
        return replace(joined, cells=np.array([*map(" ".join, zip(*(c.cells for c in columns), strict=True))], object))
    parts = {column.kind: pd.Series(column.cells) for column in columns if column.kind == "clock"}
    columns = [column for column in columns if column.kind != "clock"]
    has_date = columns and len(columns[0].cells[0]) > 4 and classify_part(columns[0]) != "year"
    order = ["date"] if has_date else ["year", "month", "day"]
    for column, default in zip(columns, [*order, "hour", "minute", "second"], strict=False):
        parts[default if default == "date" else classify_part(column) or default] = pd.Series(column.cells)
    if "year" in parts:  # a merged cell, or a pivot table's label, fills only its first row
        parts["year"] = parts["year"].mask(parts["year"] == "").ffill().fillna("")
    elif not has_date:
        raise ReadError(f"--time {joined.name!r} has no year or date")
    for part in {"quarter", "week"} & {*parts}:
        parts[part] = parts[part].str.strip(ascii_letters + " ")
    cells = np.sum([prefix + np.array(parts[part]) for part, prefix in _PART_PREFIXES.items() if part in parts], 0)
    return replace(joined, cells=cells + ":0" * ("hour" in parts and "minute" not in parts))
