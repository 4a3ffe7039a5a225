"""Convert arrays, Series and long frames to histories on one grid, and results back to frames."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fastrnn.forecast.calendar import Frequency, infer_frequency, resample_to_grid, to_time_index
from fastrnn.forecast.calendar.inference import exclude_closed_times
from fastrnn.forecast.histories import Histories
from fastrnn.forecast.timeline import Timeline

MAX_VALUE = 1e150  # squares must not overflow


def _to_frame(data: Any, columns: list[str], argument: str) -> pd.DataFrame:
    """Return `data` as a long frame with `ds` and `columns`. Errors call it `argument`."""
    if not isinstance(data, pd.DataFrame):  # an array gets steps from 0, and NaN where it is masked
        series = pd.Series(data)
        data = pd.DataFrame({"ds": series.index.to_flat_index(), "y": series.array})
    elif "ds" not in data and isinstance(data.index, pd.DatetimeIndex | pd.PeriodIndex):
        data = data.assign(ds=data.index)
    if missing := [name for name in ("ds", *columns) if name not in data]:
        raise ValueError(f"{argument} has the columns {list(data)}; expected {missing} too")
    return data


def _to_numbers(column: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(column.astype(str) if column.dtype.kind in "mMc" else column, errors="coerce")
    values = numbers.to_numpy(float, na_value=np.nan)
    if len(invalid := column[column.notna() & ~column.isin([""]) & ~(np.abs(values) <= MAX_VALUE)]):
        raise ValueError(f"column {column.name!r} holds {invalid.iloc[0]}; expected numbers below {MAX_VALUE}, or NaN")
    return values


def _append_future(frame: pd.DataFrame, future: pd.DataFrame, future_inputs: list[str]) -> pd.DataFrame:
    """Append the rows of `future`. Where both frames give an input at one step, the later row is used."""
    if not future_inputs:
        raise ValueError("future was given, but the model has no future_inputs")
    names = ["unique_id"] * ("unique_id" in frame) + future_inputs
    future = _to_frame(future, names, "future")[["ds", *names]]
    if "unique_id" in frame:
        future = future[future["unique_id"].isin(frame["unique_id"])]
    return pd.concat([part.assign(ds=to_time_index(part["ds"])) for part in (frame, future) if len(part)])


@dataclass(frozen=True)
class Panel:
    """`histories` with the timestamp `ds` of each of their rows, and their `ids` if the data named them.

    Each history runs from its first finite target to its last. `columns` names the target and the inputs.
    """

    histories: Histories
    ds: pd.Index
    ids: pd.Index | None
    frequency: Frequency
    columns: list[str]

    @classmethod
    def from_data(cls, data: Any, columns: list[str], future_count: int, freq: Any, future: Any = None) -> Self:
        """Read the `columns` of `data`, the last `future_count` of which may continue in the frame `future`."""
        if (frame := _to_frame(data, columns, "data")).empty:
            raise ValueError("data is empty; expected a series of values")
        if future is not None:
            frame = _append_future(frame, future, columns[len(columns) - future_count :])
        times, ids = to_time_index(frame["ds"]), frame.get("unique_id")
        values = np.column_stack([_to_numbers(frame[name]) for name in columns])
        frequency = infer_frequency(times, ids, freq, observed=np.isfinite(values[:, 0]))
        grid = resample_to_grid(times, values, frequency, ids, "last")
        is_observed = np.isfinite(grid.values[:, 0])
        if repeated := np.isfinite(values[:, 0]).sum() - is_observed.sum():
            raise ValueError(
                f"{repeated:,} values of y repeat a step ({frequency.label}); expected one value for each step of a "
                "series, and a unique_id column if there are several"
            )
        rows = np.flatnonzero(is_observed)
        first, stop = np.searchsorted(rows, [grid.bounds[:-1], grid.bounds[1:]])
        if (first == stop).any():
            suffix = "" if ids is None else f" for unique_id {grid.ids[first == stop].tolist()[0]!r}"
            raise ValueError(f"y has no values{suffix}; expected at least one")
        histories = Histories(grid.values, rows[first], rows[stop - 1] + 1, grid.bounds[1:], future_count)
        return cls(histories, grid.ds, None if ids is None else grid.ids, frequency, columns)

    def attach_timeline(self, holidays: str | None) -> Self:
        """Return a copy whose histories have local times and dates, if the frequency is daily or finer."""
        if 2 <= self.frequency.steps_per_week <= 7 * 288 and self.frequency.steps_per_week % 1 == 0:
            timeline = Timeline(self.ds, self.frequency, holidays)
            return replace(self, histories=replace(self.histories, timeline=timeline))
        if holidays:
            raise ValueError(f"holidays needs steps from 5 minutes to a day, but the data is {self.frequency.label}")
        return self

    def keep_last(self, steps: int) -> Self:
        """Return a copy without the rows that are more than `steps` before the end of their history."""
        old = self.histories
        offsets = np.maximum(old.starts, old.ends - steps)
        sizes = old.limits - offsets
        shift = offsets - (sizes.cumsum() - sizes)
        rows = np.arange(sizes.sum()) + shift.repeat(sizes)
        histories = Histories(old.values[rows], offsets - shift, old.ends - shift, old.limits - shift, old.future_count)
        return replace(self, histories=histories, ds=self.ds[rows])

    def to_frame(self) -> pd.DataFrame:
        """Return the long frame of this panel."""
        frame = pd.DataFrame(self.histories.values, columns=self.columns).assign(ds=self.ds)
        sizes = np.diff(self.histories.limits, prepend=0)
        return frame if self.ids is None else frame.assign(unique_id=self.ids.repeat(sizes))

    def make_frame(self, histories: Histories, horizon: int, columns: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """Return a long frame of `columns` (S, horizon) for the steps after `histories`, which index this panel."""
        frame = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
        frame.insert(0, "ds", self.frequency.get_next_times(self.ds[histories.ends - 1], horizon))
        if self.ids is not None:
            series = np.searchsorted(self.histories.starts, histories.starts)
            frame.insert(0, "unique_id", self.ids[series.repeat(horizon)])
        return frame

    def find_open_steps(self, horizon: int) -> np.ndarray:
        """Return a mask (S, horizon) that is False at weekdays and hours at which a series never has a value."""
        histories, is_open = self.histories, np.ones((len(self.histories), horizon), bool)
        for s in np.flatnonzero((histories.observed_counts < histories.lengths) & (self.frequency.steps_per_week > 1)):
            rows = np.arange(histories.starts[s], histories.ends[s])
            frequency = exclude_closed_times(self.frequency, self.ds[rows][np.isfinite(histories.values[rows, 0])])
            is_open[s] = frequency.is_open(self.frequency.get_next_times(self.ds[rows[-1:]], horizon))
        return is_open
