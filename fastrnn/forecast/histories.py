"""Histories of a target and its inputs, and the shape of a model that reads them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastrnn.forecast.timeline import Timeline

_MAX_WINDOW = 1024
_MAX_RECURRENT_STEPS = 12


@dataclass(frozen=True)
class Histories:
    """S histories: the rows `starts[s]:ends[s]` of `values` (G, 1 + C), which is NaN where missing.

    Column 0 is the target. The last `future_count` columns are future inputs, available up to row `limits[s]`.
    Models read only `get_window`, so decreasing `ends` hides the later values. Without a `timeline` there are no
    calendar effects.
    """

    values: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    limits: np.ndarray
    future_count: int = 0
    timeline: Timeline | None = None

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, selection: Any) -> Self:
        return replace(self, starts=self.starts[selection], ends=self.ends[selection], limits=self.limits[selection])

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    @property
    def observed_counts(self) -> np.ndarray:
        """The number of finite target values in each history."""
        cumulative_counts = np.append(0, np.isfinite(self.values[:, 0]).cumsum())
        return cumulative_counts[self.ends] - cumulative_counts[self.starts]

    def drop_last(self, steps: int | np.ndarray) -> Self:
        """Remove the last `steps` and any trailing gap, so that each history ends in a finite value or is empty."""
        is_observed = np.isfinite(self.values[:, 0])
        ends = np.append(0, np.maximum.accumulate(is_observed * np.arange(1, len(is_observed) + 1)))
        return replace(self, ends=np.maximum(ends[np.maximum(self.ends - steps, 0)], self.starts))

    def get_rows(self, length: int) -> np.ndarray:
        """Return the rows (S, length) of the last steps in local time: a clock change repeats or skips rows."""
        steps, last_rows = np.arange(1 - length, 1), self.ends - 1
        shifts = self.timeline.get_clock_shifts(last_rows, steps) if self.timeline else 0
        return last_rows[:, None] + np.minimum(steps - shifts, 0)

    def get_local_steps(self, horizon: int) -> np.ndarray:
        """Return the index (S, horizon) of each future step in local time; 0 is the step after the last row."""
        shifts = self.timeline.get_clock_shifts(self.ends - 1, np.arange(1, horizon + 1)) if self.timeline else 0
        return np.broadcast_to(np.arange(horizon) + shifts, (len(self), horizon))

    def get_window(self, length: int, horizon: int = 0) -> np.ndarray:
        """Return the last `length` steps, then `horizon` steps of future inputs: (S, length + horizon, 1 + C)."""
        table = self._gather_rows(np.hstack([self.get_rows(length), self.ends[:, None] + np.arange(horizon)]))
        table[:, length:, : table.shape[2] - self.future_count] = np.nan
        return table

    def get_actual(self, horizon: int) -> np.ndarray:
        """Return the target's next values (S, horizon), for scoring."""
        return self._gather_rows(self.ends[:, None] + np.arange(horizon))[..., 0]

    def _gather_rows(self, rows: np.ndarray) -> np.ndarray:
        table = self.values.take(rows, 0, mode="clip")
        table[(rows < self.starts[:, None]) | (rows >= self.limits[:, None])] = np.nan
        return table


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model, in steps of the series.

    Attributes:
        horizon: steps forecast at once.
        season: the seasonal period; 1 if there is none.
        year: the length of a year that is longer than the season, or 0.
        window: steps that the network reads.
        stride: steps fed to the cell at a time.
        past_count, future_count: the numbers of past and future inputs.
        week: the length of a week for daily or finer steps, or 0.
        revision: the preprocessing that the networks were trained with. Files of format version 1 have revision 1,
            without anomaly removal, count distributions, calendar effects or the additional smoothing models.
    """

    horizon: int
    season: int
    year: float
    window: int
    stride: int
    past_count: int
    future_count: int
    week: int = 0
    revision: int = 2

    @classmethod
    def from_histories(cls, histories: Histories, horizon: int, season: int, year: float) -> Self:
        """Choose a window of six seasons or three horizons, but at most two thirds of the longest history."""
        max_length = int(histories.lengths.max())
        season = season if max_length > 1.25 * season else 1
        season_count = 7 if season >= 24 else 6  # seven days of hourly steps cover a week
        window = min(max(season_count * season, 3 * horizon, 16), max(_MAX_WINDOW, 2 * season))
        window = min(window, max(2 * max_length // 3, season))
        stride = season * math.ceil(window / season / _MAX_RECURRENT_STEPS)
        counts = histories.values.shape[1] - 1 - histories.future_count, histories.future_count
        week = int(histories.timeline.frequency.steps_per_week) if histories.timeline else 0
        return cls(horizon, season, year, stride * math.ceil(window / stride), stride, *counts, week)

    @property
    def memory(self) -> int:
        """Steps that smoothing reads."""
        return max(600, 10 * self.season, self.window)

    @property
    def channels(self) -> int:
        """Values per step: the target and each input, and each future input again, shifted by the horizon."""
        return 1 + self.past_count + 2 * self.future_count
