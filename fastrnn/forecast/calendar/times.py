"""Convert the `ds` and id columns of a long frame to indexes and integers."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Integers = NDArray[np.int64]

SECOND = 1_000_000  # in microseconds, as all clock times here
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
_INTEGER_DATE_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by digits


class CalendarError(ValueError):
    """Times that fit no usable grid. The message is one line."""


def to_time_index(ds: Any) -> pd.Index:
    """Return integers, timestamps, dates, periods or ISO 8601 text as an int64 index or a microsecond DatetimeIndex."""
    times = pd.Index(ds)
    if times.empty or times.hasnans:
        raise CalendarError(f"ds has {times.isna().sum()} missing of {len(times)} times; expected one for each row")
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if times.inferred_type in ("integer", "floating"):
        numbers = times.to_numpy(float)
        if (invalid := (numbers != np.round(numbers)) | (np.abs(numbers) >= 2**62)).any():
            raise CalendarError(f"ds holds {times[invalid][0]}; expected timestamps or integer steps below 2**62")
        return times.astype(np.int64)
    if not isinstance(times, pd.DatetimeIndex):
        try:
            times = pd.DatetimeIndex(pd.to_datetime(times.astype(object), format="ISO8601"))
        except pd.errors.OutOfBoundsDatetime:  # pandas 2 parses to nanoseconds, which span only 1677 to 2262
            times = pd.DatetimeIndex(times.to_numpy().astype("M8[us]"))
        except (ValueError, TypeError) as error:
            expected = "integer steps, or timestamps or ISO 8601 text in one time zone"
            raise CalendarError(f"ds holds values like {times[0]!r}; expected {expected}") from error
    return times.as_unit("us")


def decode_integer_dates(times: pd.Index) -> pd.Index:
    """Return `times` as timestamps if all are integer dates such as 202212, 20240331 or the ISO week 202252."""
    if isinstance(times, pd.DatetimeIndex) or not "1900" <= str(times.min()) <= str(times.max()) < "2200":
        return times
    codes, distinct = times.factorize()
    if date_format := _INTEGER_DATE_FORMATS.get(len(str(times.max()))):
        for text, layout in (distinct.astype(str), date_format), (distinct.astype(str) + "1", "%G%V%u"):
            with suppress(ValueError):
                if (dates := pd.to_datetime(text, format=layout)).strftime(layout).equals(text):
                    return dates.as_unit("us")[codes]
    return times


def factorize_ids(ids: Any, row_count: int) -> tuple[Integers, pd.Index]:
    """Return each row's series code, in order of first appearance, and each code's id."""
    if ids is None:
        return np.zeros(row_count, np.int64), pd.Index([0])
    codes, labels = pd.Index(ids, tupleize_cols=False).factorize()
    if len(codes) != row_count or (codes < 0).any():
        raise CalendarError(f"ids has {(codes >= 0).sum()} values; expected one for each of {row_count} rows")
    return codes, labels


def from_microseconds(microseconds: Integers) -> pd.DatetimeIndex:
    """Return naive timestamps for `microseconds` since 1970."""
    return pd.DatetimeIndex(microseconds.astype("M8[us]"))


def to_local_microseconds(times: pd.DatetimeIndex) -> Integers:
    """Return microseconds since 1970 in local wall-clock time."""
    return times.tz_localize(None).values.view(np.int64)


def get_time_of_day(times: pd.Index) -> Integers:
    """Return microseconds since local midnight; zeros for integer steps."""
    return to_local_microseconds(times) % DAY if isinstance(times, pd.DatetimeIndex) else np.zeros(len(times), np.int64)
