"""Find the frequency that timestamps follow, whatever their order, gaps and repeats."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fastrnn.forecast.calendar import times as convert
from fastrnn.forecast.calendar.frequency import FIRST_MONDAY, MONTH_END, WEEKDAYS, Frequency
from fastrnn.forecast.calendar.grid import is_mostly_on_grid
from fastrnn.forecast.calendar.times import DAY, HOUR, MINUTE, SECOND, CalendarError, Integers


def infer_frequency(ds: Any, ids: Any = None, freq: str | Frequency | None = None, observed: Any = None) -> Frequency:
    """Return the one frequency that the timestamps of all series share.

    Args:
        ds: (R,) timestamps or integer steps, in any order. Gaps, repeats and slightly late timestamps are allowed.
        ids: (R,) the series of each row, or None for one series.
        freq: overrides the inference. Text goes through `Frequency.parse`, and monthly timestamps keep their day.
        observed: (R,) which rows have a value; by default all. Weekdays and hours without any are left out.

    Raises:
        CalendarError: no series has two different timestamps, or the spacing is irregular.
    """
    if isinstance(freq, Frequency):
        return freq
    times = convert.decode_integer_dates(convert.to_time_index(ds))
    if freq is not None:
        parsed = Frequency.parse(freq)
        if parsed.unit == "month" and len(parsed.days) == 1 and isinstance(times, pd.DatetimeIndex):
            anchored = _infer_month_days(convert.to_local_microseconds(times) // DAY)
            if anchored and len(anchored.days) == 1:
                return replace(anchored, every=parsed.every)
        return parsed
    codes, _ = convert.factorize_ids(ids, len(times))
    gaps = _compute_gaps(np.asarray(times.astype(np.int64)), codes)
    if not len(gaps):
        raise CalendarError("no series has two different timestamps, so the frequency must be given")
    if isinstance(times, pd.DatetimeIndex):
        found = _infer_date_frequency(times, codes, gaps) or _infer_clock_frequency(times, codes, gaps)
    else:
        found = Frequency("step", _find_exact_spacing(gaps) or int(np.gcd.reduce(gaps)))
    if found is None:
        shortest, longest = (pd.Timedelta(int(gap), "us") for gap in (gaps.min(), gaps.max()))
        raise CalendarError(f"the times are irregular, {shortest} to {longest} apart, so the frequency must be given")
    return exclude_closed_times(found, times if observed is None else times[np.asarray(observed)])


def exclude_closed_times(frequency: Frequency, times: pd.Index) -> Frequency:
    """Restrict a daily or finer `frequency` to the weekdays and times of day at which `times` occur."""
    slot_length = frequency.every * {"day": DAY, "elapsed": 1, "clock": 1}.get(frequency.unit, 0)
    if slot_length < MINUTE or DAY % slot_length or times.empty or not isinstance(times, pd.DatetimeIndex):
        return frequency
    per_day = DAY // slot_length
    slots = np.unique((convert.to_local_microseconds(times) - FIRST_MONDAY * DAY) // slot_length)
    days = np.unique(slots // per_day)
    weekdays = _find_open_positions(days, 7)
    if weekdays.all() and days[0] // 7 != days[-1] // 7 and (days % 7 < 5).all():  # a few days around a weekend
        weekdays[5:] = False
    if frequency.unit == "day":
        return replace(frequency, weekmask="".join(map(str, weekdays.astype(int))))
    is_open = np.outer(weekdays, _find_open_positions(slots, per_day)).ravel()
    open_slots = tuple(np.flatnonzero(is_open & _find_open_positions(slots, 7 * per_day)).tolist())
    return frequency if len(open_slots) == 7 * per_day else Frequency("clock", slot_length, open_slots=open_slots)


def _find_open_positions(slots: Integers, cycle: int) -> np.ndarray:
    """Return which positions in `cycle` the sorted `slots` use; all, if random gaps could explain the unused ones."""
    used = np.bincount(slots % cycle, minlength=cycle) > 0
    cycle_count = min((slots[-1] - slots[0] + 1) / cycle, len(np.unique(slots // cycle)))
    gap_rate = max(0.0, 1 - len(slots) / (used.sum() * cycle_count))
    return used if cycle_count >= 2.5 and cycle * gap_rate**cycle_count < 0.05 else np.ones(cycle, bool)


def _compute_gaps(ordinals: Integers, codes: Integers) -> Integers:
    """Return the distances between consecutive distinct times of each series."""
    order = np.lexsort((ordinals, codes))
    gaps = np.diff(ordinals[order])
    return gaps[(gaps > 0) & (np.diff(codes[order]) == 0)]


def _find_exact_spacing(gaps: Integers) -> int | None:
    """Return the spacing that divides every gap, unless it is so rare that off-grid times explain it better."""
    spacing = int(np.gcd.reduce(gaps))
    return spacing if np.mean(gaps == spacing) >= 0.1 else None


def _infer_clock_frequency(times: pd.DatetimeIndex, codes: Integers, gaps: Integers) -> Frequency | None:
    if spacing := _find_exact_spacing(gaps):
        return Frequency("elapsed", spacing)
    if spacing := _find_exact_spacing(_compute_gaps(convert.to_local_microseconds(times), codes)):
        return Frequency("clock", spacing)
    # A logger's jitter cancels in the mean, which is then rounded to the coarsest unit that fits.
    step_counts = np.round(gaps / np.quantile(gaps, 0.5, method="lower"))
    mean = gaps[step_counts == 1].mean()
    candidates = (round(mean / unit) * unit for unit in (HOUR, MINUTE, SECOND, 10_000, 1000, 1))
    spacing = next((spacing for spacing in candidates if abs(spacing - mean) < mean / 30), round(mean))
    return Frequency("elapsed", spacing) if is_mostly_on_grid(gaps, spacing) else None


def _infer_date_frequency(times: pd.DatetimeIndex, codes: Integers, instant_gaps: Integers) -> Frequency | None:
    days = convert.to_local_microseconds(times) // DAY
    gaps = _compute_gaps(days, codes)
    shortest = instant_gaps.min()
    is_fractional = len(instant_gaps) > 1 and shortest % DAY and not (instant_gaps % shortest).any()  # as 36 hours is
    if len(gaps) < len(instant_gaps) or is_fractional:
        return None
    typical = int(np.quantile(gaps, 0.5, method="lower"))
    month_gaps = _compute_gaps(days.astype("M8[D]").astype("M8[M]").astype(np.int64), codes)
    once_a_month = typical >= 26 and len(month_gaps) == len(gaps)
    anchored = _infer_month_days(days) if typical >= 3 else None
    if anchored and len(anchored.days) == 1 and once_a_month:
        return replace(anchored, every=int(np.gcd.reduce(month_gaps)))
    spacing = _find_exact_spacing(gaps)
    if spacing and spacing > 1:
        return Frequency("day", spacing)
    if anchored and len(anchored.days) > 1 and typical <= 16:
        return anchored
    if once_a_month:
        day = int(np.median(times.day))
        return Frequency("month", int(np.gcd.reduce(month_gaps)), days=(MONTH_END if day > 27 else day,))
    if typical >= 5 and is_mostly_on_grid(gaps, typical):  # weekly, say, but moved by holidays
        return Frequency("day", typical)
    daily = Frequency("day")
    return daily if spacing or gaps.min() == 1 or exclude_closed_times(daily, times) != daily else None


def _infer_month_days(days: Integers) -> Frequency | None:
    """Return a monthly frequency whose timestamps include all these days."""
    days = np.unique(days)
    times = convert.from_microseconds(days * DAY)
    in_use = np.unique(np.where(times.is_month_end, MONTH_END, times.day)).tolist()
    candidates = [Frequency("month", days=(day,)) for day in (MONTH_END, int(times.day.max()))]
    candidates += [Frequency("month", 1, WEEKDAYS, (day,)) for day in (MONTH_END, 1)]
    if len(in_use) <= 10 and len(days) >= 2 * len(in_use):
        candidates.append(Frequency("month", days=tuple(in_use)))
    return next((each for each in candidates if each.from_ordinals(each.to_ordinals(times)).equals(times)), None)
