"""Date the months and quarters of years that need not start in January."""

import re

import numpy as np
import pandas as pd

from fastrnn.forecast.reading.options import ReadOptions
from fastrnn.forecast.reading.patterns import FISCAL_YEAR_NAME, MONTHS, YEAR_BOUNDARY, normalize_text, parse_period
from fastrnn.forecast.reading.report import ReadReport
from fastrnn.forecast.reading.table import Column

_YEAR_LABEL = re.compile(r"(?P<prefix>fy ?'?)?(?P<year>(?(prefix)(?:\d\d)?|\d\d)\d\d)(?:[-/](?P<next>\d{4}|\d\d))?\b")


def parse_fiscal_label(cell: str) -> tuple[int, str, int, str] | None:
    """Split "FY19 Q1" into (year, year style, period number, period style). A bare number is a month.

    The year style is "span" (2019/20), "fy" or "plain"; the period style is "quarter", "month", "name" or "none".
    """
    text = re.sub(r"(?<=\d\d)(?=[qp])", " ", normalize_text(cell).lower())
    if not (match := _YEAR_LABEL.search(text)):
        return None
    year = int(match["year"]) + (0 if len(match["year"]) == 4 else 1900 if match["year"] > "68" else 2000)
    if match["next"] and int(match["next"]) % 100 != (year + 1) % 100:
        return None
    style = "span" if match["next"] else "fy" if match["prefix"] else "plain"
    period = " ".join(re.findall(r"[^\W_]+", text[: match.start()] + text[match.end() :]))
    if number := parse_period(period, "quarter"):
        return year, style, number, "quarter"
    if 0 < (number := parse_period(period, "month") or 0) <= 12:
        return year, style, number, "name" if period in MONTHS else "month"
    return None if period else (year, style, 1, "none")


def read_fiscal_times(column: Column, options: ReadOptions, report: ReadReport) -> pd.DatetimeIndex | None:
    """Return the start of each row's period, or None unless the labels, their order or `options` are fiscal."""
    codes, cells = pd.factorize(column.cells)
    labels = [*map(parse_fiscal_label, cells)] if any(map(parse_fiscal_label, cells[:2])) else [None]
    is_named = bool(FISCAL_YEAR_NAME.fullmatch(column.name.split(" + ")[0].lower()))
    if None in labels and (options.fiscal_year or (is_named and labels.count(None) < len(labels) / 2)):
        raise column.make_error(np.argmax(codes == labels.index(None)), "is not a period of a --fiscal-year")
    if None in labels:
        return None
    years, styles, periods, period_styles = map(np.array, zip(*labels, strict=True))
    length = 3 if period_styles[0] == "quarter" else 1  # months in a period
    months, first_month = (periods - 1) * length, _find_first_month(years, periods, length)  # both from 0
    is_marked = is_named or styles[0] != "plain"
    if len({*styles}) > 1 or months.max() >= 12 or not (is_marked or first_month or options.fiscal_year):
        return None
    is_relative = period_styles[0] != "name" and not first_month  # Q1 is the first quarter of the fiscal year
    names_end = False
    if boundary := YEAR_BOUNDARY.search("\n".join([options.fiscal_year or "", column.name, *report.skipped]).lower()):
        names_end = boundary["side"] == "end" and styles[0] != "span"
        first_month = (MONTHS[boundary["month"]] - (boundary["side"] != "end")) % 12
    elif period_styles[0] != "none" and is_marked and not (styles[0] == "span" and first_month):
        advice = "--fiscal-year end-jun if year 2020 ends in June 2020, or start-apr if it starts in April 2020"
        raise column.make_error(0, f"is in a fiscal year whose dates the file does not state; give, e.g., {advice}")
    offsets = months if is_relative else (months - first_month) % 12
    starts = (years - 1970 - (names_end and first_month > 0)) * 12 + first_month + offsets
    times = pd.DatetimeIndex(starts.astype("M8[M]").astype("M8[us]"))[codes]
    report.notes.append(f"read {column.cells[-1]!r} as {times[-1].date()}; see --fiscal-year")
    return times


def _find_first_month(years: np.ndarray, periods: np.ndarray, length: int) -> int:
    """Return the month, from 0, that starts each year if consecutive labels pass December within one; otherwise 0."""
    if np.sum(np.diff(periods) == -1) > np.sum(np.diff(periods) == 1):
        years, periods = years[::-1], periods[::-1]
    steps, is_new_year = np.diff(periods), np.diff(years) != 0
    wraps = steps == 1 - 12 // length
    if not wraps.any() or is_new_year[wraps].any() or np.mean(wraps | (steps == 1)) < 0.8:
        return 0
    return int([*periods[1:][is_new_year & (steps == 1)], periods[0]][0] - 1) * length
