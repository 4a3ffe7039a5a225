"""A frequency, and the conversion between times and integer ordinals in its unit."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fastrnn.forecast.calendar import times as convert
from fastrnn.forecast.calendar.times import DAY, HOUR, MINUTE, SECOND, CalendarError, Integers

MONTH_END = 31
EVERY_DAY = "1111111"
WEEKDAYS = "1111100"
FIRST_MONDAY = 4  # in days since 1970
_YEAR_10000 = pd.DatetimeIndex(np.array(["10000-01-01"], "M8[us]"))
_CLOCK_UNITS = {"hour": HOUR, "minute": MINUTE, "second": SECOND, "millisecond": 1000, "microsecond": 1}


@dataclass(frozen=True)
class Frequency:
    """The spacing of a series: one observation in `every` units.

    Attributes:
        unit: "step" for integers; "elapsed" and "clock" for microseconds, which differ in that "clock" follows
            daylight saving; "day"; or "month".
        every: units from one observation to the next.
        weekmask: the days that count, from Monday. With "month", timestamps roll to such a day within their month.
        days: the days of the month that carry timestamps; 31 is the last day of any month.
        open_slots: with "clock", the intervals of length `every` that count, indexed from Monday 00:00; empty for all.
    """

    unit: Literal["step", "elapsed", "clock", "day", "month"]
    every: int = 1
    weekmask: str = EVERY_DAY
    days: tuple[int, ...] = (1,)
    open_slots: tuple[int, ...] = ()

    @classmethod
    def parse(cls, freq: str | pd.offsets.BaseOffset) -> "Frequency":
        """Read a pandas offset or alias ("15min", "B", "ME"), a label ("monthly", "every 2 weeks") or a step ("5")."""
        text = freq.freqstr if isinstance(freq, pd.offsets.BaseOffset) else str(freq)
        match = re.fullmatch(r"(?:every )?([1-9]\d{0,8})? ?([a-z ]*)(?:-[a-z]{3}|-15)?", text.strip().lower())
        if match and any(match.groups()):
            # Case alone separates month starts from milliseconds.
            name = "millisecond" if match[2] == "ms" and "ms" in text else match[2]
            for names, base in _ALIASES.items():
                if re.fullmatch(names, name):
                    return cls(base.unit, base.every * int(match[1] or 1), base.weekmask, base.days)
        raise CalendarError(f"unknown frequency {text!r}; expected one like 15min, h, D, B, W, MS, ME, QS or YS")

    @property
    def label(self) -> str:
        """The frequency in words, such as "monthly" or "every 5 minutes"."""
        if self.unit == "month" and len(self.days) > 1:
            return f"{len(self.days)} times a month"
        if self.unit == "day" and self.weekmask != EVERY_DAY:
            sizes = {"business day": 1}
        else:
            by_unit = {"step": {"step": 1}, "day": {"week": 7, "day": 1}, "month": _MONTH_UNITS}
            sizes = by_unit.get(self.unit, _CLOCK_UNITS)
        name, count = next((name, self.every // size) for name, size in sizes.items() if self.every % size == 0)
        return f"every {count} {name}s" if count > 1 else _ADVERBS.get(name, f"every {name}")

    @property
    def season(self) -> int:
        """Observations in the shortest natural cycle (minute, hour, day, week or year); 1 if there is none."""
        if self.unit == "step":
            return 1
        if self.open_slots:  # one day if all open days have the same hours, else the week
            days, slots = (len(set(part)) for part in np.divmod(self.open_slots, DAY // self.every))
            return slots if days * slots == len(self.open_slots) else len(self.open_slots)
        if self.unit == "month":
            cycles = [12 * len(self.days)]
        elif self.unit == "day":
            cycles = [self.weekmask.count("1"), 52 * self.weekmask.count("1")]
        else:
            cycles = [DAY, 7 * DAY] if self.every >= 5 * MINUTE else [SECOND, MINUTE, HOUR]
        return next((cycle // self.every for cycle in cycles if cycle > self.every and cycle % self.every == 0), 1)

    @property
    def steps_per_week(self) -> float:
        """Observations in a week; 0 for months and integer steps."""
        units = {"day": self.weekmask.count("1"), "elapsed": 7 * DAY, "clock": 7 * DAY}.get(self.unit, 0)
        return len(self.open_slots) or units / self.every

    def is_compatible(self, other: "Frequency") -> bool:
        """Return whether data inferred as `other` can use this grid: both have one spacing, or this counts steps."""
        labels = {replace(frequency, weekmask=EVERY_DAY).label for frequency in (self, other)}
        return len(labels) == 1 or (self.unit == "step" != other.unit)

    def is_open(self, times: pd.DatetimeIndex) -> NDArray[np.bool_]:
        """Return which `times` fall on the weekdays and in the slots that count."""
        offsets = (convert.to_local_microseconds(times) - FIRST_MONDAY * DAY) % (7 * DAY)
        if self.open_slots:
            return np.isin(offsets // self.every, self.open_slots)
        return np.array([flag == "1" or self.unit != "day" for flag in self.weekmask])[offsets // DAY]

    def get_next_times(self, last: Any, horizon: int) -> pd.Index:
        """Return the `horizon` timestamps that follow `last`, in its time zone.

        `last` is one timestamp or an array of S, one per series; the result then holds S * horizon, series by series.
        Future holidays are not known. Raises CalendarError if the timestamps would pass the year 9999.
        """
        times = convert.to_time_index([last] if np.ndim(last) == 0 else last)
        start = self.to_ordinals(times)
        max_ordinal = 2**63 - 1 if self.unit == "step" else self.to_ordinals(_YEAR_10000)[0]
        if int(start.max()) + self.every * int(horizon) >= int(max_ordinal):
            raise CalendarError(f"{horizon} steps ({self.label}) after {times.max()} pass the end of the calendar")
        ordinals = start[:, None] + self.every * np.arange(1, horizon + 1)
        time_of_day = np.repeat(convert.get_time_of_day(times), horizon)
        return self.from_ordinals(ordinals.ravel(), time_of_day, getattr(times, "tz", None))

    def to_ordinals(self, times: pd.Index) -> Integers:
        """Count the units from 1970 to each time. A closed time maps to the last open unit before it."""
        if isinstance(times, pd.DatetimeIndex) == (self.unit == "step"):
            expected = "integer steps" if self.unit == "step" else "timestamps"
            raise CalendarError(f"the frequency {self.label!r} needs {expected}, got {times[0]}")
        if self.unit in ("step", "elapsed"):
            return np.asarray(times.astype(np.int64))  # timestamps in UTC
        if self.open_slots:
            weeks, offsets = np.divmod(convert.to_local_microseconds(times) - FIRST_MONDAY * DAY, 7 * DAY)
            slots = weeks * len(self.open_slots) + np.searchsorted(self.open_slots, offsets // self.every)
            return slots * self.every + np.where(self.is_open(times), offsets % self.every, -1)
        if self.unit == "clock":
            return convert.to_local_microseconds(times)
        dates = (convert.to_local_microseconds(times) // DAY).astype("M8[D]")
        if self.unit == "day":
            open_days = np.busday_offset(dates, 0, "backward", self.weekmask)
            return np.busday_count(np.datetime64(0, "D"), open_days, self.weekmask)
        months = dates.astype("M8[M]")
        part = np.searchsorted(self._first_days[1:], (dates - months).astype(np.int64) + 1, "right")
        return months.astype(np.int64) * len(self.days) + part

    def from_ordinals(self, ordinals: Integers, time_of_day: Integers | int = 0, zone: Any = None) -> pd.Index:
        """Invert `to_ordinals`. Days and months get `time_of_day`, in microseconds."""
        if self.unit == "step":
            return pd.Index(ordinals)
        if self.unit == "elapsed":
            return convert.from_microseconds(ordinals).tz_localize("UTC").tz_convert(zone)
        if self.open_slots:
            weeks, index = np.divmod(ordinals // self.every, len(self.open_slots))
            offsets = np.array(self.open_slots)[index] * self.every + ordinals % self.every
            ordinals = (7 * weeks + FIRST_MONDAY) * DAY + offsets
        wall = ordinals if self.unit == "clock" else self._to_dates(ordinals).astype(np.int64) * DAY + time_of_day
        is_dst = np.ones(len(wall), bool)  # of a time that occurs twice, take the first
        return convert.from_microseconds(wall).tz_localize(zone, ambiguous=is_dst, nonexistent="shift_forward")

    def get_period_starts(self, ordinals: Integers, zone: Any = None) -> pd.Index:
        """Return the time at which each unit begins, whichever day of it labels the period."""
        starts = replace(self, days=self._first_days, weekmask=EVERY_DAY) if self.unit == "month" else self
        return starts.from_ordinals(ordinals, 0, zone)

    @property
    def _first_days(self) -> tuple[int, ...]:
        """The first day of each period in a month: `days` label starts if they begin with 1, and otherwise ends."""
        return self.days if self.days[0] == 1 and self.days[-1] < 29 else (1, *(day + 1 for day in self.days[:-1]))

    def _to_dates(self, ordinals: Integers) -> NDArray[np.datetime64]:
        if self.unit == "day":
            return np.busday_offset(np.datetime64(0, "D"), ordinals, "forward", self.weekmask)
        months, part = np.divmod(ordinals, len(self.days))
        first, next_month = (month.astype("M8[M]").astype("M8[D]") for month in (months, months + 1))
        dates = np.minimum(first + (np.array(self.days)[part] - 1), next_month - 1)
        return np.busday_offset(dates, 0, "modifiedfollowing", self.weekmask)


_MONTH_UNITS = {"year": 12, "quarter": 3, "month": 1}
_ADVERBS = {"day": "daily"} | {name: f"{name}ly" for name in ("hour", "week", *_MONTH_UNITS)}
_ALIASES = {
    "|steps?": Frequency("step"),
    "us|microseconds?": Frequency("elapsed"),
    "milliseconds?": Frequency("elapsed", 1000),
    "s|seconds?": Frequency("elapsed", SECOND),
    "t|min|minutes?": Frequency("elapsed", MINUTE),
    "h|hours?|hourly": Frequency("elapsed", HOUR),
    "d|days?|daily": Frequency("day"),
    "b|business days?|weekdays?": Frequency("day", 1, WEEKDAYS),
    "w|weeks?|weekly": Frequency("day", 7),
    "sms": Frequency("month", days=(1, 15)),
    "sme?": Frequency("month", days=(15, MONTH_END)),
}
for _name, _months in _MONTH_UNITS.items():
    _ALIASES[f"{_name[0]}s|{_name}s?|{_name}ly"] = Frequency("month", _months)
    _ALIASES[f"{_name[0]}e?"] = Frequency("month", _months, days=(MONTH_END,))
    _ALIASES[f"b{_name[0]}s"] = Frequency("month", _months, WEEKDAYS)
    _ALIASES[f"b{_name[0]}e?"] = Frequency("month", _months, WEEKDAYS, (MONTH_END,))
