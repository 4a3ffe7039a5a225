"""Scale-free scores of point and interval forecasts, shared by the forecasting benchmarks."""

import time

import numpy as np
import pandas as pd

COLUMNS = ["forecast", "lo_80", "hi_80", "lo_95", "hi_95"]


def make_long_frame(histories):
    """Return the frame that `Forecaster.fit` takes, with integer steps."""
    ids = np.repeat(np.arange(len(histories)), [len(history) for history in histories])
    frame = pd.DataFrame({"unique_id": ids, "y": np.concatenate(histories)})
    return frame.assign(ds=frame.groupby("unique_id").cumcount())


def stack_columns(forecast, horizon):
    """Return COLUMNS of the result of `Forecaster.predict` as an array (5, S, horizon)."""
    return forecast[COLUMNS].to_numpy().T.reshape(len(COLUMNS), -1, horizon)


def forecast_with_statsforecast(model_name, histories, horizon, season):
    """Return COLUMNS (5, S, horizon) and the CPU seconds. statsforecast accepts no gaps, so they are interpolated."""
    from statsforecast import models

    model, start = getattr(models, model_name)(season_length=season), time.process_time()
    results = [model.forecast(pd.Series(y).interpolate().to_numpy(), horizon, level=[80, 95]) for y in histories]
    columns = [[result[key] for result in results] for key in ("mean", "lo-80", "hi-80", "lo-95", "hi-95")]
    return np.array(columns), time.process_time() - start


def format_table(rows):
    """Return a Markdown table of dictionaries with equal keys. All columns but the first are right-aligned."""
    lines = [f"| {' | '.join(cells)} |" for cells in (rows[0], *(row.values() for row in rows))]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(rows[0]) - 1), *lines[1:]])


def score_series(histories, actual, columns, lag):
    """Return a row of scores for each series, from `actual` (S, horizon) and `columns` (5, S, horizon).

    The interval score is the width of the 95% interval plus 40 times the distance of a value outside it. Like MASE, it
    is divided by the mean absolute change over `lag` steps in the history.
    """
    forecast, lo_80, hi_80, lo_95, hi_95 = columns
    scale = np.array([np.nanmean(np.abs(y[lag:] - y[:-lag])) for y in histories])[:, None]
    scale[scale == 0] = np.nan  # a constant history has no scaled score
    scores = {
        "mase": np.abs(actual - forecast) / scale,
        "interval": (hi_95 - lo_95 + 40 * np.abs(actual - actual.clip(lo_95, hi_95))) / scale,
        "coverage_80": 100 * ((lo_80 <= actual) & (actual <= hi_80)),
        "coverage_95": 100 * ((lo_95 <= actual) & (actual <= hi_95)),
    }
    return pd.DataFrame({name: values.mean(1) for name, values in scores.items()})
