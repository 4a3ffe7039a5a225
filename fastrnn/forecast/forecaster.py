"""The public forecasting API."""

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import numpy as np
import pandas as pd
from joblib import delayed

from fastrnn.files import replace_file
from fastrnn.forecast import storage
from fastrnn.forecast.adjustments import find_adjustments
from fastrnn.forecast.backtest import Backtest, run_fold, split_folds
from fastrnn.forecast.calendar import CalendarError, Frequency
from fastrnn.forecast.distribution import Limits
from fastrnn.forecast.ensemble import Ensemble, EnsembleConfig, get_minimum_length
from fastrnn.forecast.network import CELLS
from fastrnn.forecast.panel import Panel
from fastrnn.forecast.parallel import run_in_parallel
from fastrnn.forecast.preparation import get_context_length
from fastrnn.forecast.timeline import get_holidays
from fastrnn.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_HORIZON = 5000
MAX_INPUTS = 100
Levels = float | Sequence[float] | None
_MAXIMA = {"horizon": MAX_HORIZON, "season": 10_080, "hidden": 2048, "steps": 200_000, "members": 1000}
_MIN_VALUES_TO_INFER_FREQUENCY = 6


def _validate_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} is {value!r}; expected an integer from {minimum} to {maximum:,}")
    return int(value)


def validate_levels(level: Levels) -> list[float]:
    levels = np.unique(np.asarray([] if level is None else level, float))
    if not ((levels >= 1) & (levels <= 99.9)).all():
        raise ValueError(f"level is {level!r}; expected percentages from 1 to 99.9, such as [80, 95]")
    return levels.tolist()


@dataclass(eq=False)
class Forecaster:
    """Forecasts one series or many with a blend of recurrent networks and exponential smoothing.

    Data is an array, a Series with its times as the index, or a frame with `ds`, `y`, any inputs and, for several
    series, `unique_id`. Times are dates or integer steps. NaN and missing rows are gaps.
    Invalid data raises ValueError.

    Args:
        horizon: how many steps to forecast after the last observed value of each series.
        season: steps in a cycle, 1 for none. By default it comes from the calendar, or else from the values.
        freq: a pandas offset, or an alias such as "MS", if the frequency is not to be inferred.
        cell: "lstm", "gru" or "rnn".
        past_inputs: columns that are known only as far as `y`.
        future_inputs: columns that are also known over the horizon.
        minimum, maximum: limits of all forecasts. By default there is only a floor at zero, for a series without
            negative values that has counts or zeros or is modeled in logs. `minimum=-math.inf` removes it.
        holidays: an ISO 3166 code such as "DE" or "DE-BY", to learn the effects of its public holidays.
        hidden, steps: units and training steps of each network. By default both grow with the data.
        members: networks in the ensemble.
        seed: the same seed and data give the same forecast.
        progress: show progress on stderr.

    >>> Forecaster(horizon=4).fit([0, 0, 0, 10] * 30).predict()["forecast"].round().tolist()
    [0.0, 0.0, 0.0, 10.0]
    """

    horizon: int
    season: int | None = None
    _: KW_ONLY
    freq: str | pd.offsets.BaseOffset | Frequency | None = None
    cell: str = "lstm"
    past_inputs: Sequence[str] = ()
    future_inputs: Sequence[str] = ()
    minimum: float | None = None
    maximum: float | None = None
    holidays: str | None = None
    hidden: int | None = None
    members: int = 3
    steps: int | None = None
    seed: int = 0
    progress: bool = False

    def __post_init__(self) -> None:
        if self.cell not in CELLS:
            raise ValueError(f"cell is {self.cell!r}; expected one of {', '.join(CELLS)}")
        names = self.past_inputs, self.future_inputs
        self.past_inputs, self.future_inputs = ([each] if isinstance(each, str) else list(each) for each in names)
        if len({*self._columns, "unique_id", "ds"}) < len(self._columns) + 2 or len(self._columns) > 1 + MAX_INPUTS:
            raise ValueError(f"inputs are {self._columns[1:]}; expected up to {MAX_INPUTS} distinct names, not y or ds")
        for name, maximum in _MAXIMA.items():
            if getattr(self, name) is not None or name in ("horizon", "members"):
                setattr(self, name, _validate_integer(name, getattr(self, name), 1, maximum))
        self.seed = _validate_integer("seed", self.seed, 0, 2**64 - 1)
        self.minimum, self.maximum = self._validate_limits()
        if self.holidays is not None:
            get_holidays(self.holidays, range(0))  # rejects an unknown code before training
        self._state: tuple[Ensemble, Panel] | None = None

    @property
    def _columns(self) -> list[str]:
        return ["y", *self.past_inputs, *self.future_inputs]

    def _validate_limits(self) -> Limits:
        lower = -math.inf if self.minimum is None else self.minimum
        upper = math.inf if self.maximum is None else self.maximum
        if not (isinstance(lower, numbers.Real) and isinstance(upper, numbers.Real) and lower < upper):
            raise ValueError(f"minimum is {lower!r} and maximum is {upper!r}; expected numbers with minimum < maximum")
        return None if self.minimum is None else float(lower), None if upper == math.inf else float(upper)

    def _get_state(self) -> tuple[Ensemble, Panel]:
        if self._state is None:
            raise RuntimeError("this Forecaster is not fitted; call fit first")
        return self._state

    @property
    def frequency(self) -> Frequency:
        """The frequency of the fitted data."""
        return self._get_state()[1].frequency

    @property
    def summary(self) -> dict[str, Any]:
        """What `fit` chose, as plain JSON values. `network_share` is the networks' weight in the forecast."""
        ensemble, panel = self._get_state()
        return {
            "frequency": panel.frequency.label,
            **{name: getattr(ensemble.shape, name) for name in ("horizon", "season", "window")},
            "cell": ensemble.cell,
            "hidden": len(ensemble.members[0][1]),
            "members": len(ensemble.members),
            "network_share": float(ensemble.calibration.share),
        }

    def get_adjustments(self, data: Any = None) -> list[dict[str, Any]]:
        """Return a JSON record for each baseline, outlier, level shift, launch, date effect, count series and floor.

        A record has its `kind`, and where they apply `unique_id`, `name`, `ds` and `y`. `data` is as in `predict`.
        """
        panel = self._resolve_panel(data, None)
        return list(find_adjustments(self._get_state()[0], panel, self._match_series(panel), self.minimum))

    def _match_series(self, panel: Panel) -> np.ndarray:
        """Return the index of each series in the fitted panel, or -1."""
        ids = self._get_state()[1].ids
        if ids is None or panel.ids is None:
            return np.full(len(panel.histories), 0 if ids is panel.ids else -1)
        return ids.get_indexer(panel.ids[: len(panel.histories)])

    def _make_panel(self, data: Any, freq: Any, future: pd.DataFrame | None = None) -> Panel:
        return Panel.from_data(data, self._columns, len(self.future_inputs), freq, future)

    def _make_config(self, panel: Panel) -> EnsembleConfig:
        frequency, max_length = panel.frequency, int(panel.histories.observed_counts.max())
        if max_length < (min_length := get_minimum_length(self.horizon)):
            raise ValueError(
                f"the {'series' if len(panel.histories) == 1 else 'longest series'} is too short: it has "
                f"{max_length:,} values, and a horizon of {self.horizon:,} needs at least {min_length:,}"
            )
        has_calendar_season = frequency.season > 1 or frequency.unit == "month"
        season = self.season or (frequency.season if has_calendar_season else None)
        # For hourly to weekly data, the season does not cover the year exactly.
        year = 365.2425 / 7 * frequency.steps_per_week * (self.season != 1 and 0.39 < frequency.steps_per_week <= 168)
        return EnsembleConfig(self.horizon, season, year, self.cell, self.hidden, self.members, self.steps, self.seed)

    def fit(self, data: Any) -> Self:
        """Train on all the series in `data`, the longest of which needs 10 values and 4 more than the horizon."""
        panel = self._make_panel(data, self.freq)
        config, histories = self._make_config(panel), panel.attach_timeline(self.holidays).histories
        panel.frequency.get_next_times(panel.ds[panel.histories.ends - 1].max(), self.horizon)  # fail before training
        with Progress("training", self.members + 1, quiet=not self.progress) as progress:
            self._state = Ensemble.fit(histories, config, progress.advance), panel
        return self

    def _resolve_panel(self, data: Any, future: pd.DataFrame | None) -> Panel:
        ensemble, fitted = self._get_state()
        options = [self.horizon, self.cell, *self._columns[1:]]
        if options != (expected := [ensemble.shape.horizon, ensemble.cell, *fitted.columns[1:]]):
            raise ValueError(f"horizon, cell and inputs are {options}; expected {expected} as fitted, or a new fit")
        panel = self._make_compatible_panel(data, future)
        return panel.attach_timeline(self.holidays) if ensemble.shape.week else panel

    def _make_compatible_panel(self, data: Any, future: pd.DataFrame | None) -> Panel:
        fitted = self._get_state()[1]
        if data is None:
            return fitted if future is None else self._make_panel(fitted.to_frame(), fitted.frequency, future)
        try:
            panel = self._make_panel(data, self.freq, future)
        except CalendarError:  # too few timestamps to infer the frequency
            return self._make_panel(data, fitted.frequency, future)
        if fitted.frequency.is_compatible(panel.frequency):
            if fitted.frequency.unit == "month" or panel.frequency == fitted.frequency:  # the day of the month may vary
                return panel
        elif panel.histories.observed_counts.max() >= _MIN_VALUES_TO_INFER_FREQUENCY:
            raise ValueError(f"data is {panel.frequency.label}; expected {fitted.frequency.label}, as in training")
        return self._make_panel(data, fitted.frequency, future)

    def _predict(self, panel: Panel, level: Levels) -> pd.DataFrame:
        histories, levels, is_open = panel.histories, validate_levels(level), panel.find_open_steps(self.horizon)
        future_values = histories.get_window(0, self.horizon)[is_open, 1 + len(self.past_inputs) :]
        for name, missing_count in zip(self.future_inputs, np.isnan(future_values).sum(0), strict=True):
            if missing_count:
                raise ValueError(
                    f"the future input {name!r} lacks {missing_count:,} values; expected one for each of the "
                    f"{self.horizon:,} steps after the last y, in rows whose y is blank or in `future`"
                )
        columns = self._get_state()[0].forecast(histories, self._match_series(panel), levels, self._validate_limits())
        return panel.make_frame(histories, self.horizon, columns)[is_open.ravel()].reset_index(drop=True)

    def predict(
        self, data: Any = None, *, future: pd.DataFrame | None = None, level: Levels = (80, 95)
    ) -> pd.DataFrame:
        """Return a frame with `unique_id` if the data had it, `ds`, `forecast`, `lo_80`, `hi_80`, ... and `mean`.

        `forecast` is the median. Sum `mean` for totals. A series has no rows at its closed weekdays and hours.

        Args:
            data: histories to forecast from without refitting, of any series; by default those given to `fit`.
            future: `unique_id`, `ds` and the future inputs over the horizon, unless `data` has those rows.
            level: the percentages of the intervals.
        """
        return self._predict(self._resolve_panel(data, future), level)

    def backtest(self, data: Any = None, *, folds: int | None = None, level: Levels = (80, 95)) -> Backtest:
        """Remove one more horizon from each series for every fold, refit on the rest, and score the forecast.

        `data` is by default that given to `fit`. By default there are enough folds to score 100 values, up to 3.
        This model is not modified, and need not be fitted if `data` is given.
        """
        levels, limits = validate_levels(level), self._validate_limits()
        panel = self._get_state()[1] if data is None else self._make_panel(data, self.freq)
        config, folds = self._make_config(panel), None if folds is None else _validate_integer("folds", folds, 1, 1000)
        histories = split_folds(panel.attach_timeline(self.holidays).histories, self.horizon, folds)
        tasks = [delayed(run_fold)(fold, config, levels, limits) for fold in histories]
        with Progress("backtest", len(histories), quiet=not self.progress) as progress:
            results = list(run_in_parallel(tasks, progress.advance))
        frames = []
        for fold, columns in zip(histories, results, strict=True):
            frames.append(frame := panel.make_frame(fold, self.horizon, columns))
            frame.insert(frame.columns.get_loc("y"), "cutoff", panel.ds[(fold.ends - 1).repeat(self.horizon)])
        # A fold may be too short for the season that the others have.
        return Backtest(pd.concat(frames, join="inner").dropna(subset="y").reset_index(drop=True))

    def plot(
        self, data: Any = None, *, future: pd.DataFrame | None = None, level: Levels = (80, 95), label: str = "y"
    ) -> "Figure":
        """Return a matplotlib figure of recent history, forecast and intervals, for the first six series.

        The arguments are those of `predict`, and the `label` of the values. Write it with `.savefig(path)`.
        """
        from fastrnn.forecast.plot import MAX_PANELS, draw_forecast

        panel = self._resolve_panel(data, future)
        panel = replace(panel, histories=panel.histories[:MAX_PANELS])
        return draw_forecast(panel, self._predict(panel, level), self._get_state()[0].shape, label)

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Write the model and the recent history that it forecasts from. A failure leaves an existing file intact."""
        if isinstance(path, str | os.PathLike):
            with replace_file(path) as file:
                return self.save(file)
        ensemble, panel = self._get_state()[0], self._resolve_panel(None, None)
        recent = panel.keep_last(get_context_length(panel.histories, ensemble.shape))
        options = asdict(replace(self, progress=False))  # `replace` runs the checks that `load` will run
        return storage.write_model(path, options, ensemble, recent)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. It runs no code from the file, and raises ValueError for any other file."""
        with storage.read_model(path) as (options, ensemble, panel):
            model = cls(**options)
            model._state = ensemble, panel
        return model
