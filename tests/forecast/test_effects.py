"""Calendar effects and local time."""

import holidays
import numpy as np
import pandas as pd
import pytest

from fastrnn import Forecaster


def fit_and_compare(times, truth, horizon, tolerance, **options):
    history = pd.Series(truth + (truth > 0) * np.random.default_rng(0).normal(0, 2, len(times)), times)[:-horizon]
    model = Forecaster(horizon, steps=30, **options).fit(history)
    result = model.predict()
    assert result["ds"].tolist() == times[-horizon:].tolist()
    np.testing.assert_allclose(result["forecast"], truth[-horizon:], atol=tolerance)
    return model


def test_fixed_dates_are_learned():
    days = pd.date_range("2020", "2023-12-31")
    truth = np.select([days.month < 12, (days.day >= 20) & (days.day <= 24), days.day == 25], [100, 300, 0], 100)
    assert {"kind": "calendar", "name": "fixed date"} in fit_and_compare(days, truth, 14, 20).get_adjustments()


@pytest.mark.parametrize(("frequency", "offset"), [("D", "MS"), ("D", "ME"), ("B", "BMS"), ("B", "BME")])
def test_month_boundaries_are_learned(frequency, offset):
    days = pd.date_range("2021", "2023-10-06", freq=frequency)
    fit_and_compare(days, 100 + 400 * days.isin(pd.date_range("2021", "2024", freq=offset)), 14, 20)


def test_moving_holidays_are_learned_and_saved(tmp_path):
    days = pd.date_range("2021", "2024-04-05")
    truth = np.where([day in holidays.country_holidays("DE") for day in days], 20, 100)
    model = fit_and_compare(days, truth, 14, 8, holidays="DE")
    model.save(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(Forecaster.load(tmp_path / "model.npz").predict(), model.predict())


@pytest.mark.parametrize("seed", range(3))
def test_noise_has_no_calendar_effects(seed):
    history = pd.Series(np.random.default_rng(seed).normal(100, 5, 1100), pd.date_range("2020", periods=1100))
    assert Forecaster(7, steps=1, members=1).fit(history).get_adjustments() == []


@pytest.mark.parametrize("end", ["2024-03-31", "2024-04-02", "2024-10-27", "2024-10-29"])
@pytest.mark.parametrize("frequency", ["h", "30min"])
def test_daily_pattern_follows_local_time(end, frequency):
    times = pd.date_range(end=f"{end} 23:00", periods=900, freq=frequency, tz="Europe/Berlin")
    fit_and_compare(times, 10 + 90 * (times.hour == 8).astype(int), 24 if frequency == "h" else 48, 10)


def test_hourly_data_has_daily_and_weekly_seasons():
    times = pd.date_range(end="2024-06-09 23:00", periods=24 * 35, freq="h")
    truth = 50 + 60 * ((times.hour >= 8) & (times.hour < 18) & (times.day_of_week < 5)).astype(int)
    fit_and_compare(times, truth, 72, 10)
