"""Read a column of dates, using regular spacing to decide whether the day or the month comes first."""

import re
from collections import defaultdict
from datetime import UTC, date, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fastrnn.forecast.calendar import CalendarError, infer_frequency
from fastrnn.forecast.reading.cells import sample_evenly
from fastrnn.forecast.reading.options import ReadError, ReadOptions
from fastrnn.forecast.reading.patterns import CLOCK, DATE_FILLER, MONTHS, normalize_text
from fastrnn.forecast.reading.report import ReadReport
from fastrnn.forecast.reading.table import Column

# Layouts of a date once `_normalize_date_fields` has reduced it to fields, with the date orders that allow each.
# "M" precedes a month that was spelled out, "Q" the first month of a quarter and "W" an ISO week.
_ANY_ORDER = "dmy mdy ymd"
_LAYOUTS = {
    **dict.fromkeys(["%Y %m %d", "%Y %m", "%m %Y", "%Y", "%Y M%m %d", "%d M%m %Y", "M%m %d %Y"], _ANY_ORDER),
    **dict.fromkeys(["%Y M%m", "M%m %Y", "M%m %y", "%y M%m", "M%m %d %y", "%Y Q%m", "Q%m %Y", "Q%m %y"], _ANY_ORDER),
    **dict.fromkeys(["%G W%V %u", "%Y doy %j"], _ANY_ORDER),
    **dict.fromkeys(["%d %m %Y", "%d %m %y", "%d M%m %y"], "dmy"),
    **dict.fromkeys(["%m %d %Y", "%m %d %y"], "mdy"),
    **dict.fromkeys(["%y %m %d", "%y M%m %d", "%y %m"], "ymd"),
    "%m %y": "dmy mdy",
}
_YEARLESS_LAYOUTS = {"%d M%m": _ANY_ORDER, "M%m %d": _ANY_ORDER, "%d %m": "dmy", "%m %d": "mdy"}
_YEARLESS_MESSAGE = "may be a day without its year; give --year if so, and otherwise --date-format"
_REGION = re.compile("(?:Africa|America|Asia|Atlantic|Australia|Europe|Pacific)/")
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?")
_COMPACT = re.compile(r"^(\d{4})(\d\d)(\d\d)?(?:t?(\d\d)(\d\d)?(\d\d)?(z)?)?(?= |$)")
_MAX_FUTURE_YEARS = 15  # a two-digit year further ahead than this belongs to the last century


def read_dates(column: Column, options: ReadOptions, report: ReadReport) -> pd.DatetimeIndex:
    """Parse every cell of `column`, or raise ReadError at the first that is not a date."""
    codes, cells = pd.factorize(column.cells)
    if options.date_format:
        try:
            times = pd.to_datetime(cells, format=options.date_format, errors="coerce", utc="%z" in options.date_format)
        except (ValueError, re.error) as error:
            raise ReadError(f"--date-format {options.date_format!r} is not usable: {error}") from error
        return _require_all_parsed(times[codes], column)
    if all(map(_ISO.fullmatch, cells)) and (iso := pd.to_datetime(cells, "coerce", format="ISO8601")).notna().all():
        return iso[codes]

    halves = np.array([_split_clock(cell) for cell in cells], object)
    (day_codes, days), (clock_codes, clocks) = map(pd.factorize, halves.T)
    seconds, offsets = np.array([_parse_clock(clock) for clock in clocks]).T[:, clock_codes[codes]]
    fields = np.array([_normalize_date_fields(day) for day in days], object)
    clock = pd.TimedeltaIndex(np.round(seconds * 1e6).astype("m8[us]"))
    dates = _parse_yearless_layouts(fields, column, options) or _parse_candidate_layouts(fields, options.date_order)
    if not dates:
        raise column.make_error(0, "is not a known form of date; give --date-format, --date-order, --year or --time")
    candidates = {layout: parsed[day_codes[codes]] + clock for layout, parsed in dates.items()}
    return _apply_utc_offsets(_select_most_regular(candidates, column, report), offsets, column, report)


def can_parse_dates(column: Column) -> bool:
    """Return whether most of a sample of `column` are dates in some known layout."""
    fields = np.array([_normalize_date_fields(_split_clock(cell)[0]) for cell in sample_evenly(column.cells)], object)
    return any(dates.notna().mean() > 0.5 for dates in _parse_candidate_layouts(fields, None).values())


def compute_regularity(times: pd.Index) -> float:
    """Return the share of the steps spanned by `times` that occur in it; 0 if the spacing is irregular."""
    times = times.unique()
    try:
        frequency = infer_frequency(times)
    except CalendarError:
        return 0.0
    ordinals = frequency.to_ordinals(times if frequency.unit == "step" else times.as_unit("us"))
    return min(1.0, len(times) / (float(np.ptp(ordinals)) / frequency.every + 1))


def _require_all_parsed(times: pd.DatetimeIndex, column: Column) -> pd.DatetimeIndex:
    if times.hasnans:
        row = times.isna().argmax()
        raise column.make_error(row, "is not a date like the others; correct it, or give --date-format or --time")
    return times


def _split_clock(cell: str) -> tuple[str, str]:
    cell = normalize_text(cell[:100]).lower()
    if compact := _COMPACT.match(cell):
        year, month, day, hour, minute, second, zone = compact.groups("")
        cell = f"{year} {month} {day} " + (hour and f"{hour}:{minute or 0}:{second or 0}{zone}") + cell[compact.end() :]
    clock = re.search(r"\d\d?:.*", cell) or CLOCK.search(cell)
    return (cell[: clock.start()], clock[0]) if clock else (cell, "")


def _parse_clock(clock: str) -> tuple[float, float]:
    """Return the seconds from midnight (24:00 is the end of the day), and those ahead of UTC or NaN."""
    if not (match := CLOCK.match(clock)):
        return np.nan if clock else 0.0, np.nan
    hour, minute, second = (float((match[part] or "0").replace(",", ".")) for part in ("hour", "minute", "second"))
    if hour > 24 or minute > 59 or second >= 61:
        return np.nan, np.nan
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    offset = 0.0 if match["zone"] else np.nan
    if text := match["offset"]:
        offset = int(text[0] + "1") * (3600 * int(text[1:3]) + 60 * int(text[3:].lstrip(":") or 0))
    return 3600 * hour + 60 * minute + second, offset if not abs(offset) >= 86400 else np.nan


def _normalize_date_fields(day: str) -> str:
    day = re.sub(r"q ?([1-4])(?!\d)|(?<!\d)([1-4])q", lambda m: f" Q{3 * int(m[1] or m[2]) - 2} ", day)
    day = re.sub(r"(?<=\d{4})\W?w(\d\d?)$", r" W\1 1", DATE_FILLER.sub("", day))
    words = re.findall(r"[QW]?\d+|[^\W\d_]+", day)
    ignored = ("t", "m", "p", "de", *"年月日년월일")
    return " ".join(f"M{MONTHS[word]}" if word in MONTHS else word for word in words if word not in ignored)


def _parse_layout(fields: NDArray[np.object_], layout: str) -> pd.DatetimeIndex:
    dates = pd.to_datetime(fields, format=layout, errors="coerce").as_unit("us")
    if "%y" in layout:
        dates = dates.where(~(dates.year > date.today().year + _MAX_FUTURE_YEARS), dates - pd.DateOffset(years=100))
    return dates


def _parse_candidate_layouts(fields: NDArray[np.object_], date_order: str | None) -> dict[str, pd.DatetimeIndex]:
    """Parse the dates under each of the layouts that fit a sample best."""
    sample = sample_evenly(fields, 50)
    widths = {len(text.split()) for text in sample}
    allowed = [layout for layout, orders in _LAYOUTS.items() if (date_order or "") in orders]
    fits = {layout: _parse_layout(sample, layout).notna().sum() for layout in allowed if len(layout.split()) in widths}
    return {layout: _parse_layout(fields, layout) for layout, fit in fits.items() if 0 < fit == max(fits.values())}


def _parse_yearless_layouts(fields: np.ndarray, column: Column, options: ReadOptions) -> dict[str, pd.DatetimeIndex]:
    """Parse days such as "01-Jan" from `options.year` on. Without it, raise ReadError if the cells may be such days."""
    candidates = {}
    for layout in (layout for layout, orders in _YEARLESS_LAYOUTS.items() if (options.date_order or "") in orders):
        if fields[0].count(" ") != 1 or (days := _parse_layout("2000 " + fields, "%Y " + layout)).hasnans:
            continue
        gaps = np.diff(days.day_of_year, prepend=days.day_of_year[0])
        is_daily = days.month.nunique() == 1 or (abs(np.median(gaps)) < 26 and abs(np.sign(gaps).mean()) > 0.6)
        if options.year:
            years = options.year - np.cumsum(np.round(gaps / 366).astype(int))
            candidates[layout] = _parse_layout(years.astype(str).astype(object) + " " + fields, "%Y " + layout)
        elif is_daily and compute_regularity(days) >= 0.5:
            raise column.make_error(0, _YEARLESS_MESSAGE)
    return candidates


def _select_most_regular(parsed: dict[str, pd.DatetimeIndex], column: Column, report: ReadReport) -> pd.DatetimeIndex:
    _require_all_parsed(max(parsed.values(), key=lambda times: times.notna().sum()), column)
    complete = {layout: times for layout, times in parsed.items() if not times.hasnans}
    orders = _LAYOUTS | _YEARLESS_LAYOUTS
    scores = {layout: compute_regularity(times) if len(complete) > 1 else 1.0 for layout, times in complete.items()}
    layout, *alternatives = sorted(complete, key=lambda layout: -scores[layout])
    for alternative in alternatives:
        differs = complete[alternative] != complete[layout]
        # A clear winner fills half of its grid, and leaves under half the share of gaps of the alternative.
        if differs.any() and (scores[layout] < 0.5 or 1 - scores[layout] >= (1 - scores[alternative]) / 2):
            row = differs.argmax()
            one, other = (complete[each][row].date() for each in (layout, alternative))
            flags = "--date-format" if orders[layout] == orders[alternative] else "--date-order dmy, mdy or ymd"
            raise column.make_error(row, f"may be {one} or {other}; give {flags}")
    if "%y" in layout and "%d" not in layout and compute_regularity(complete[layout]) < 0.5:
        raise column.make_error(0, _YEARLESS_MESSAGE)
    if orders[layout] != _ANY_ORDER or "%y" in layout:
        example = f"{column.cells[-1]!r} as {complete[layout][-1].date()}"
        report.notes.append(f"read {example}; if that is wrong, give --date-order or --date-format")
    return complete[layout]


def _apply_utc_offsets(wall: pd.DatetimeIndex, offsets: np.ndarray, column: Column, report: ReadReport) -> pd.Index:
    """Localize `wall` to a zone with these UTC `offsets` (seconds), or else to the latest offset."""
    if (is_naive := np.isnan(offsets)).all():
        return wall
    if is_naive.any():
        raise column.make_error(is_naive.argmax(), "has no time zone, unlike other rows; give all or none a zone")
    utc = (wall - pd.to_timedelta(offsets, "s").as_unit("us")).tz_localize(UTC)
    if np.ptp(offsets) and (zone := _find_zone(pd.Series(offsets, utc).sort_index())):
        report.notes.append(f"the UTC offset changes as it does in {zone}, whose clock is used; see --timezone")
        return utc.tz_convert(zone)
    fixed = timezone(timedelta(seconds=offsets[wall.argmax()]))
    return utc.tz_convert(fixed) if (wall - wall.normalize()).nunique() > 1 else wall.tz_localize(fixed)


def _find_zone(offsets: pd.Series) -> tzinfo | None:
    """Return a zone that has `offsets` on both sides of each change, and the most common rules for the next year."""
    changes = offsets[(offsets.diff() != 0) | (offsets.diff(-1) != 0)].tail(200)
    future = pd.date_range(offsets.index[-1], periods=53, freq="7D").to_pydatetime()
    zones = defaultdict(list)
    for zone in map(ZoneInfo, sorted(filter(_REGION.match, available_timezones()))):
        if all(time.tz_convert(zone).utcoffset().total_seconds() == offset for time, offset in changes.items()):
            zones[tuple(time.astimezone(zone).utcoffset() for time in future)].append(zone)
    return max(zones.values(), key=len)[-1] if zones else None
