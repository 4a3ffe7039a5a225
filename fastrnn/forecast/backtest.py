"""Forecast held-out values from earlier cutoffs, and score the model against two baselines."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fastrnn.forecast.calibration import BASELINES, forecast_baselines
from fastrnn.forecast.distribution import Limits
from fastrnn.forecast.ensemble import Ensemble, EnsembleConfig, get_minimum_length
from fastrnn.forecast.histories import Histories
from fastrnn.forecast.reading.options import truncate_text

_TARGET_VALUE_COUNT = 100
_MAX_PRINTED_SERIES = 10


class InsufficientHistoryError(ValueError):
    """No series would keep enough values for training."""


def split_folds(histories: Histories, horizon: int, folds: int | None) -> list[Histories]:
    """Return the training part of each fold, earliest first; by default one short fold if no full one fits."""
    minimum_length, max_length = get_minimum_length(horizon), int(histories.observed_counts.max())
    offsets = horizon * np.arange(folds or min(3, math.ceil(_TARGET_VALUE_COUNT / (len(histories) * horizon))), 0, -1)
    parts = [histories.drop_last(offset) for offset in offsets.tolist()]
    parts = [part for part in parts if part.observed_counts.max() >= minimum_length]
    if not parts and not folds and max_length > minimum_length:
        parts = [histories.drop_last(min(max_length - minimum_length, horizon))]
    if len(parts) < (folds or 1):
        required = minimum_length + (folds * horizon if folds else 1)
        raise InsufficientHistoryError(
            f"the longest series has {max_length:,} values, and the backtest needs {required:,}"
        )
    parts = [part[part.lengths > 0] for part in parts]
    if not (parts := [part for part in parts if np.isfinite(part.get_actual(horizon)).any()]):
        raise InsufficientHistoryError("the last values follow a gap that is longer than the horizon")
    return parts


def run_fold(histories: Histories, config: EnsembleConfig, levels: list[float], limits: Limits) -> dict[str, Any]:
    """Fit to `histories`, forecast them, and return the columns (S, horizon) of a backtest."""
    ensemble = Ensemble.fit(histories, config)
    columns, season = ensemble.forecast(histories, np.arange(len(histories)), levels, limits), ensemble.shape.season
    mean, steps = columns.pop("mean"), histories.get_local_steps(config.horizon)
    baselines = forecast_baselines(histories.get_window(4 * season)[..., 0], season, steps)[: 1 + (season > 1)]
    columns |= dict(zip(BASELINES, baselines, strict=False))
    return {"y": histories.get_actual(config.horizon), **columns, "mean": mean}


@dataclass(frozen=True)
class Backtest:
    """`frame` has `unique_id` for several series, `ds`, `cutoff`, `y`, `forecast`, intervals, baselines and `mean`.

    It holds only the steps with an observed `y`. Printing a backtest shows the scores and the verdict.
    """

    frame: pd.DataFrame

    @property
    def _forecasts(self) -> pd.DataFrame:
        return self.frame[[name for name in ("forecast", *BASELINES) if name in self.frame]]

    @property
    def scores(self) -> pd.DataFrame:
        """MAE, RMSE and sMAPE (0 to 200) over all values, with a row for the forecast and for each baseline."""
        errors = self._forecasts.sub(self.frame["y"], axis=0).abs()
        relative = (200 * errors / self._forecasts.abs().add(self.frame["y"].abs(), axis=0)).fillna(0)
        return pd.DataFrame({"MAE": errors.mean(), "RMSE": (errors**2).mean() ** 0.5, "sMAPE": relative.mean()})

    @property
    def series_scores(self) -> pd.DataFrame:
        """The MAE of the forecast and of each baseline, and the `winner`, with a row for each series."""
        y, ids = self.frame["y"], self.frame.get("unique_id", np.zeros(len(self.frame), int))
        table = self._forecasts.sub(y, axis=0).assign(y=y).abs().groupby(ids, sort=False, observed=True).mean()
        table = table.mask(table.le(1e-9 * table["y"], axis=0), 0).drop(columns="y")  # rounding errors count as 0
        return table.assign(winner=table.iloc[:, ::-1].idxmin(axis=1))

    @property
    def coverage(self) -> dict[str, float]:
        """The percentage of values inside each interval, by its level."""
        frame, levels = self.frame, [name.removeprefix("lo_") for name in self.frame if name.startswith("lo_")]
        return {p: 100 * float(frame["y"].between(frame[f"lo_{p}"], frame[f"hi_{p}"]).mean()) for p in levels}

    def _compute_relative_errors(self) -> pd.Series:
        """Return each method's MAE relative to the mean of all methods, averaged with equal weight per series."""
        errors = self.series_scores.drop(columns="winner")
        return errors.div(errors.mean(axis=1), axis=0).fillna(1).mean().round(6)

    @property
    def winner(self) -> str:
        """The row of `scores` with the lowest relative MAE per series; a baseline if there is a tie."""
        return str(self._compute_relative_errors()[::-1].idxmin())

    @property
    def verdict(self) -> str:
        """One sentence that compares the model with the better baseline. Every series has the same weight."""
        errors, table = self._compute_relative_errors(), self.series_scores
        baseline = errors.drop("forecast").idxmin()
        name, reduction = BASELINES[baseline], errors[baseline] - errors["forecast"]
        if reduction == 0:
            return f"The model ties with the {name} forecast."
        if len(table) > 1:
            lower, higher = (table["forecast"] < table[baseline]).sum(), (table["forecast"] > table[baseline]).sum()
            wins = f"its MAE is lower on {lower:,} of {len(table):,} series, and higher on {higher:,}"
            return f"The model {'beats' if reduction > 0 else 'LOSES to'} the {name} forecast: {wins}."
        if reduction > 0:
            return f"The model beats the {name} forecast: its MAE is {100 * reduction / errors[baseline]:.3g}% lower."
        model_mae, baseline_mae = table.iloc[0][["forecast", baseline]]
        return f"The model LOSES to the {name} forecast, with an MAE of {model_mae:,.4g} against {baseline_mae:,.4g}."

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values. `series` has the rows of `series_scores`, by the text of their id."""
        fields = {name: getattr(self, name) for name in ("coverage", "winner", "verdict")}
        series = [{"unique_id": str(name), **row} for name, row in self.series_scores.to_dict("index").items()]
        return {"values": len(self.frame), "scores": self.scores.to_dict("index"), **fields, "series": series}

    def __str__(self) -> str:
        labels, series = {"forecast": "model", **BASELINES}, self.series_scores
        lines = [_format_table(self.scores.rename(index=labels))]
        if len(series) > 1:
            ratios = series["forecast"] / series.drop(columns=["forecast", "winner"]).min(axis=1)
            worst = series.iloc[np.argsort(-ratios.fillna(1).to_numpy(), kind="stable")[:_MAX_PRINTED_SERIES]]
            worst = worst.replace(labels).rename(index=lambda name: truncate_text(str(name)), columns=labels)
            lines += [f"MAE of {len(worst)} of {len(series):,} series, the model's worst first:", _format_table(worst)]
        if coverage := ", ".join(f"{share:.0f}% in the {level}% interval" for level, share in self.coverage.items()):
            lines.append(f"Of {len(self.frame):,} values, {coverage}.")
        return "\n".join([*lines, self.verdict])


def _format_table(table: pd.DataFrame) -> str:
    return table.to_string(
        col_space=10, index_names=False, float_format=lambda x: f"{x:,.0f}" if 1e3 <= x < 1e12 else f"{x:#.4g}"
    )
