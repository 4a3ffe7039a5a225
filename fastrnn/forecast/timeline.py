"""The local time and the calendar attributes of each step."""

from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd

from fastrnn.forecast.calendar import Frequency
from fastrnn.forecast.calendar.times import DAY, to_local_microseconds


def get_holidays(region: str, years: range) -> dict[date, str]:
    """Return the name of each public holiday of `region`, an ISO 3166 code such as "DE" or "DE-BY"."""
    import holidays

    country, _, subdivision = str(region).upper().partition("-")
    try:
        return dict(holidays.country_holidays(country, subdivision or None, years=years))
    except (NotImplementedError, TypeError):
        raise ValueError(f"holidays is {region!r}; expected an ISO 3166 code such as US, DE or DE-BY") from None


@dataclass(frozen=True)
class Timeline:
    """The timestamp `ds` of each row of a panel with daily or finer steps, and the region whose `holidays` apply."""

    ds: pd.DatetimeIndex
    frequency: Frequency
    holidays: str | None

    def get_dates(self, rows: np.ndarray, horizon: int) -> np.ndarray:
        """Return the local dates of `rows` (S, L) and of the `horizon` steps after them, in days from 1970."""
        future = to_local_microseconds(self.frequency.get_next_times(self.ds[rows[:, -1]], horizon))
        past = to_local_microseconds(self.ds[rows.clip(0).ravel()])
        return np.hstack([part.reshape(len(rows), -1) for part in (past, future)]) // DAY

    def get_clock_shifts(self, last_rows: np.ndarray, steps: np.ndarray) -> np.ndarray | int:
        """Return by how many steps the UTC offset at `steps` (K,) from each of `last_rows` exceeds that row's."""
        if self.ds.tz is None or self.frequency.unit != "elapsed":
            return 0
        times = self.ds.asi8[last_rows, None] + self.frequency.every * np.append(0, steps)
        local_times = to_local_microseconds(self.frequency.from_ordinals(times.ravel(), 0, self.ds.tz))
        offsets = local_times.reshape(times.shape) - times
        return np.rint((offsets[:, 1:] - offsets[:, :1]) / self.frequency.every).astype(int)

    def get_groups(self, days: np.ndarray) -> list[tuple[str, np.ndarray]]:
        """Return each calendar attribute's name and its group index for `days`; group 0 has no effect."""
        dates = np.arange(days.min(), days.max() + 1).astype("M8[D]")
        months, weekmask = dates.astype("M8[M]"), self.frequency.weekmask
        day = (dates - months).astype(int) + 1
        groups = []
        if self.holidays:
            names = get_holidays(self.holidays, range(dates[0].item().year, dates[-1].item().year + 1))
            codes = pd.Series(dates.tolist()).map(names).factorize()[0] + 1
            groups += [("holiday", np.sign(codes)), ("holiday", codes)]
            groups += [("day next to a holiday", np.roll(codes, shift) * (codes == 0)) for shift in (-1, 1)]
        # Trading days are counted from both ends of the month, since paydays and closings move with weekends.
        elapsed = np.busday_count(months.astype("M8[D]"), dates, weekmask) + 1
        remaining = np.busday_count(dates, (months + 1).astype("M8[D]"), weekmask)
        groups += [("day of month", index) for index in (elapsed * (elapsed < 4), remaining * (remaining < 4), day)]
        groups.append(("fixed date", months.astype(int) % 12 * 31 + day))
        return [(name, index[days - days.min()]) for name, index in groups]
