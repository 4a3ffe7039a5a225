"""Read a column of numbers, whatever its decimal mark, grouping, unit and missing-value sentinels."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fastrnn.forecast.reading.cells import sample_evenly
from fastrnn.forecast.reading.options import ReadError, ReadOptions, truncate_text
from fastrnn.forecast.reading.patterns import MULTIPLIERS, ZERO_DASH, classify_cell, match_number
from fastrnn.forecast.reading.report import ReadReport
from fastrnn.forecast.reading.table import Column

Floats = NDArray[np.float64]

_VALID_DIGITS = {
    mark: re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{2,3}})*[{group}' ]\d{{3}})(?:[{mark}]\d*)?")
    for mark, group in (".,", ",.")
}
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_NINES = re.compile(r"-(?:99+(?:\.9+)?|9\.99+)|999+(?:\.9+)?")


def read_numbers(
    column: Column, columns: list[Column], ids: Any, separator: str, options: ReadOptions, report: ReadReport
) -> tuple[Floats, dict[str, int]]:
    """Return a column's values, and how often each cell was taken as missing. `ids` has each row's series, if any."""
    codes, cells = pd.factorize(column.cells)
    declared = np.array([cell in options.missing for cell in cells])
    texts = np.where(declared, "", cells)
    mark = options.decimal or _infer_decimal_mark(column, texts, columns, separator, report)
    distinct, suffixes, currencies = map(np.array, zip(*(_parse_number(cell, mark) for cell in texts), strict=True))
    if len({*currencies} - {""}) > 1:
        signs = pd.Series(currencies[codes]).mask(lambda sign: sign == "")
        expected = signs.groupby(0 * codes if ids is None else ids).transform("first")
        if (row := signs.index[signs.notna() & (signs != expected)].min()) >= 0:
            raise column.make_error(row, f"is not in {expected[row]} like earlier values; convert them, or give --id")
    if any(suffixes):
        distinct = _apply_suffixes(distinct, suffixes, codes, column, report)
    if bounds := [index for index, cell in enumerate(texts) if cell[:1] == "<" and distinct[index] > 0]:
        report.notes.append(f"read {texts[bounds[0]]!r} in {column.name!r} as half of that bound; see --missing")
        distinct[bounds] /= 2

    # Words mark missing values. Cells with digits that do not parse may be values, so only a few may be dropped.
    malformed = np.zeros(len(cells), bool)
    for index in np.flatnonzero(np.isnan(distinct)):
        malformed[index] = classify_cell(texts[index]) != "missing" and any(map(str.isdigit, texts[index]))
    if (count := malformed[codes].sum()) > max(1, len(codes) // 50):
        problem = f"is one of {count:,} cells that are not numbers like the others"
        raise column.make_error(malformed[codes].argmax(), f"{problem}; correct them, or give --decimal or --missing")

    literals = [cell for cell in options.missing if not ZERO_DASH.match(cell) and not cell.startswith("<")]
    distinct[np.isinf(distinct) | np.isin(distinct, [_parse_number(cell, mark)[0] for cell in literals])] = np.nan
    kept = [_parse_number(cell, mark)[0] for cell in options.keep]
    while (sentinel := _find_sentinel(distinct[codes])) is not None and sentinel not in kept:
        _confirm_sentinel(sentinel, column, columns, report)
        distinct[distinct == sentinel] = np.nan
    if np.isnan(distinct).all():
        raise ReadError(f"column {column.name!r} holds no numbers; choose another with --target or --inputs")

    values = distinct[codes]
    return values, dict(Counter(map(truncate_text, column.cells[np.isnan(values)])).most_common())


def check_unfilled_rows(column: Column, values: Floats, times: pd.Index, options: ReadOptions) -> None:
    """Raise ReadError if the latest periods hold an unusual run of accounting dashes, or of future zeros."""
    cell = column.cells[row := int(times.argmax())]
    is_future = isinstance(times, pd.DatetimeIndex) and times[row] > pd.Timestamp.now(times.tz)
    if values[row] != 0 or not (is_future or ZERO_DASH.match(cell)) or {cell, "0"} & set(options.keep):
        return
    is_zero = pd.Series(np.nan_to_num(values) == 0).groupby(times).all().to_numpy()
    run_length = int(is_zero[::-1].argmin())
    if run_length and is_zero[:-run_length].mean() ** run_length < 0.01:
        advice = f"give --missing='{cell}' if they are not filled in yet, or --keep=0 if they are zero"
        raise column.make_error(row, f"fills the last {run_length:,} of {len(is_zero):,} periods; {advice}")


def _parse_number(cell: str, mark: str) -> tuple[float, str, str]:
    """Return the number in `cell` or NaN, its multiplier or unit with any leading space, and its currency or "%"."""
    if "_" not in cell and (mark == "." or "." not in cell):
        with suppress(ValueError):
            return float(cell.replace(mark, ".")), "", ""
    match = match_number(cell)
    if not match or not _VALID_DIGITS[mark].fullmatch(match["digits"]):
        return np.nan, "", ""
    size = float(re.sub(rf"[^\d{mark}]", "", match["digits"]).replace(",", ".") + (match["exponent"] or ""))
    currency = (signs := match["before"] + match["after"]).strip("-+(<) ")
    size, suffix = -size if "-" in signs or "(" in signs else size, match["suffix"] or ""
    if suffix.strip() in MULTIPLIERS and currency:  # beside a currency, "m" is not meters
        return float(f"{size * MULTIPLIERS[suffix.strip()]:.15g}"), "", currency
    return size, suffix, currency


def _apply_suffixes(numbers: Floats, suffixes: NDArray, codes: NDArray, column: Column, report: ReadReport) -> Floats:
    """Drop the unit that most nonzero cells share, or else apply multipliers. Any other suffix gives NaN."""
    counts = Counter(suffixes[codes][np.abs(numbers[codes]) > 0].tolist())
    common, count = max(counts.items(), key=lambda item: item[1], default=("", 0))
    unit, factors = common.strip(), MULTIPLIERS | {"": 1.0}
    # " K" in every cell is kelvin, and "m" in nearly all is meters. Beside another multiplier, both multiply.
    is_uniform = count > 0.9 * counts.total() if unit == "m" else unit != common and count == counts.total()
    if unit and (unit not in MULTIPLIERS or (is_uniform and {*map(str.strip, counts)} <= {"", unit})):
        report.notes.append(f"the values of {column.name!r} are in {unit!r}")
        factors = dict.fromkeys(["", unit, f"{unit}s", unit.removesuffix("s")], 1.0)
    scaled = numbers * [factors.get(suffix.strip(), np.nan) for suffix in suffixes]
    return np.array([float(f"{number:.15g}") for number in scaled])


def _vote_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark under which more of these numbers are well formed."""
    groups = [match["digits"] for match in map(match_number, cells) if match]
    point, comma = (sum(bool(_VALID_DIGITS[mark].fullmatch(digits)) for digits in groups) for mark in ".,")
    return None if point == comma else "." if point > comma else ","


def _infer_decimal_mark(
    column: Column, cells: NDArray[np.object_], columns: list[Column], separator: str, report: ReadReport
) -> str:
    marked = [cell for cell in cells if "." in cell or "," in cell]
    mark = _vote_decimal_mark(sample_evenly(marked)) or _vote_decimal_mark(marked)
    digits = (match["digits"] for match in map(match_number, marked) if match)
    if mark or not (ambiguous := next(filter(_AMBIGUOUS_NUMBER.fullmatch, digits), None)):
        return mark or "."
    if mark := _vote_decimal_mark(cell for c in columns if c.kind == "number" for cell in sample_evenly(c.cells)):
        return mark
    # 1.234 beside 987 suggests grouping; semicolons suggest a country where the comma is the decimal mark.
    has_hundreds = any(re.fullmatch(r"-?\d{3}", cell) for cell in cells)
    if "." in ambiguous and separator != ";" and not has_hundreds:
        return "."
    if "," in ambiguous and separator == ",":
        report.notes.append(f"read the comma in {ambiguous} as grouping thousands; if not, give --decimal ','")
        return "."
    raise ReadError(f"{ambiguous!r} in {column.name!r} may have decimals or thousands; give --decimal '.' or ','")


def _find_sentinel(values: Floats) -> float | None:
    """Return an extreme value that looks like a code for "missing": -999, say, or a repeated -200."""
    finite = values[~np.isnan(values)]
    if not len(finite) or finite.min() == finite.max():
        return None
    for value in (float(finite.min()), float(finite.max())):
        rest = finite[finite != value]
        low, high = float(rest.min()), float(rest.max())
        is_outlier = max(low - value, value - high) > high - low
        is_nines, is_negative_code = _NINES.fullmatch(f"{value:.15g}"), value < 0 and (is_outlier or low >= 0)
        is_code = (is_nines and is_outlier) or (is_negative_code and value <= -99 and value.is_integer())
        # Neither a single outlier nor one of a few levels between which the series switches.
        is_recurring = len(finite) - len(rest) >= 2 and ((rest > low) & (rest < high)).any()
        if (is_nines and is_negative_code) or (is_code and is_recurring):
            return value
    return None


def _confirm_sentinel(sentinel: float, column: Column, columns: list[Column], report: ReadReport) -> None:
    """Accept a negative `sentinel` that another column uses too, or of nines unless it may be a refund; else raise."""
    text = f"{sentinel:.15g}"
    others = (other.parse_numbers() for other in columns if other is not column and other.kind == "number")
    is_conventional = _NINES.fullmatch(text) and -sentinel not in column.parse_numbers()
    if sentinel > 0 or not (is_conventional or sentinel in map(_find_sentinel, others)):
        raise ReadError(
            f"{text} in column {column.name!r} is far from all other values; "
            f"give --missing={text} if it marks missing values, or --keep={text} if it is real"
        )
    report.notes.append(f"took {text} in {column.name!r}, far from all other values, as missing; or give --keep={text}")
