"""Counts, anomalies, limits and baselines."""

import math

import numpy as np
import pandas as pd
import pytest

from fastrnn import Forecaster
from fastrnn.forecast.adjustments import format_adjustments
from fastrnn.forecast.backtest import Backtest

TIME = np.arange(84)
CYCLE = 100 + 20 * np.sin(2 * np.pi * TIME / 12)


def make_noise(count, deviation=2, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, count)


def make_panel(**series):
    return pd.concat(pd.DataFrame({"unique_id": name, "ds": range(len(y)), "y": y}) for name, y in series.items())


def get_report(model):
    return dict(format_adjustments(model.get_adjustments()))


def find_records(model, kind):
    return [record for record in model.get_adjustments() if record["kind"] == kind]


@pytest.mark.parametrize("seed", range(4))
def test_small_counts_get_integer_bounds_near_their_range(seed):
    counts = np.append(np.random.default_rng(seed).integers(0, 6, 23), 0)
    result = Forecaster(8, 12).fit(counts).predict()
    assert result["hi_95"].between(4, 9).all() and (result["lo_95"] >= 0).all()
    assert (result[["forecast", "lo_80", "hi_95"]] % 1 == 0).all(axis=None)


@pytest.mark.parametrize("price", [1, 19.99])
def test_intermittent_demand_has_a_zero_median_and_an_unbiased_mean(price):
    rng = np.random.default_rng(0)
    demand = price * (rng.random(400) < 0.3) * (1 + rng.poisson(3, 400))
    result = Forecaster(14, 7).fit(demand).predict()
    assert (result["forecast"] == 0).all()
    assert result["mean"].mean() == pytest.approx(demand.mean(), rel=0.15)
    assert result["hi_95"].mean() == pytest.approx(np.quantile(demand, 0.975), rel=0.2)


def test_mean_of_a_skewed_series_exceeds_its_median():
    result = Forecaster(6, 1).fit(np.random.default_rng(0).lognormal(3, 0.6, 600)).predict()
    assert (result["mean"] / result["forecast"]).mean() == pytest.approx(math.exp(0.18), rel=0.05)


@pytest.mark.parametrize("indices", [[0], [64], [71], [69, 71]], ids=str)
def test_outliers_are_ignored_and_reported(indices):
    history = CYCLE[:72] + make_noise(72)
    history[indices] = 1000
    model = Forecaster(12, 12).fit(history)
    result = model.predict()
    np.testing.assert_allclose(result["forecast"], CYCLE[72:], atol=5)
    assert result["hi_95"].max() < 200
    assert [record["ds"] for record in find_records(model, "outlier")] == [str(index) for index in indices]
    assert f"1,000 at {indices[0]}" in get_report(model)["outlier"]


@pytest.mark.parametrize("count", [24, 30, 36])
def test_spike_in_every_season_keeps_its_height(count):
    model = Forecaster(12, 12).fit(100 + 300 * (TIME[:count] % 12 == 11) + make_noise(count))
    assert find_records(model, "outlier") == []
    assert model.predict()["forecast"].max() == pytest.approx(400, rel=0.03)


def test_transient_deviations_do_not_widen_distant_intervals():
    deviations = np.convolve(make_noise(1200), 0.5 ** np.arange(20), "valid")
    result = Forecaster(120, 12).fit(deviations).predict()
    widths = (result["hi_80"] - result["lo_80"]).to_numpy()
    assert widths[-1] < 1.1 * widths[24] and widths[-1] < 3 * 1.28 * deviations.std()


def test_yearly_reset_in_two_seasons_is_not_a_level_shift():
    sawtooth = 100 + TIME + 9 * (TIME % 12)
    np.testing.assert_allclose(Forecaster(12, 12).fit(sawtooth[:24]).predict()["forecast"], sawtooth[24:36], atol=8)


def test_forecast_continues_from_a_level_shift():
    truth = 160 - 75 * (TIME >= 66)
    model = Forecaster(12, 12).fit(truth[:72] + make_noise(72))
    np.testing.assert_allclose(model.predict()["forecast"], truth[72:], atol=6)
    assert model.predict()["hi_80"].max() < 100
    assert [record["ds"] for record in find_records(model, "level shift")] == ["66"]


@pytest.mark.parametrize("steady_count", [1, 2, 8])
@pytest.mark.parametrize("kind", ["shift", "outlier", "growth"])
def test_anomalous_series_does_not_change_other_intervals(kind, steady_count):
    steady = {f"s{seed}": 100 + make_noise(72, seed=seed) for seed in range(steady_count)}
    anomaly = {"shift": -50 * (TIME >= 66), "outlier": 900 * (TIME == 71), "growth": 1.3 ** (TIME - 45.0)}[kind]
    widths = []
    for panel in make_panel(**steady), make_panel(**steady, other=100 + anomaly[:72] + make_noise(72, seed=99)):
        result = Forecaster(12, 12).fit(panel).predict()[: 12 * steady_count]
        widths.append((result["hi_95"] - result["lo_95"]).groupby(result["unique_id"]).mean())
    np.testing.assert_allclose(widths[1], widths[0], rtol=0.2)


def test_saturated_growth_stays_level():
    users = np.ceil(2000 / (1 + np.exp(-0.55 * (TIME[:24] - 12))))
    np.testing.assert_allclose(Forecaster(8, 12).fit(users).predict()["forecast"], 2000, rtol=0.03)


@pytest.mark.parametrize(("unit", "decimals"), [(1, 2), (1, 0), (1000, 0)])
def test_falling_profit_has_no_floor(unit, decimals):
    profit = (unit * (60 - TIME[:58] + make_noise(58, 0.4))).round(decimals)
    assert Forecaster(12, 12).fit(profit).predict()["forecast"].iloc[-1] / unit == pytest.approx(-9, abs=1.5)


@pytest.mark.parametrize("unit", [3, 1000])
def test_falling_counts_have_a_floor_unless_minimum_removes_it(unit):
    counts = np.random.default_rng(0).poisson(unit * (62 - TIME[:58]))
    model = Forecaster(12, 12).fit(counts)
    assert model.predict()["lo_95"].min() == 0 and "floor" in get_report(model)
    assert Forecaster(12, 12, minimum=-math.inf).fit(counts).predict()["forecast"].iloc[-1] < 0


@pytest.mark.parametrize(("zero_count", "sale_count"), [(24, 2), (24, 4), (24, 12), (8, 20)])
def test_zeros_before_a_launch_are_ignored_and_reported(zero_count, sale_count):
    sales = np.append(np.zeros(zero_count), np.random.default_rng(0).poisson(200, sale_count))
    model = Forecaster(6, 12).fit(sales)
    np.testing.assert_allclose(model.predict()["forecast"], sales[zero_count:].mean(), rtol=0.15)
    assert get_report(model)["launch"] == f"{sales[zero_count]:g} at {zero_count}: the zeros before it are ignored"


def test_limits_apply_to_every_column_and_are_saved(tmp_path):
    model = Forecaster(12, 12, minimum=90, maximum=110).fit(CYCLE + make_noise(84))
    model.save(tmp_path / "model.npz")
    for frame in Forecaster.load(tmp_path / "model.npz").predict(), model.backtest(folds=1).frame:
        values = frame[["forecast", "lo_95", "hi_95", "mean"]].to_numpy()
        assert (values.min(), values.max()) == (90, 110)


def test_series_that_clearly_loses_gets_the_baseline(tmp_path):
    # The pattern changes halfway and then repeats exactly, which smoothing learns slowly.
    patterns = np.random.default_rng(0).uniform(50, 150, (2, 12))
    panel = make_panel(changed=patterns.repeat(3, 0).ravel(), steady=CYCLE[:72] + make_noise(72))
    Forecaster(12, 12).fit(panel).save(tmp_path / "model.npz")
    model = Forecaster.load(tmp_path / "model.npz")
    assert find_records(model, "baseline") == [{"kind": "baseline", "unique_id": "changed", "name": "seasonal naive"}]
    assert "seasonal naive in 'changed'" in get_report(model)["baseline"]
    np.testing.assert_allclose(model.predict(panel[::-1])["forecast"][12:], patterns[1])


def test_largest_series_does_not_decide_the_verdict():
    columns = {
        "unique_id": ["large", "a", "b"],
        "y": [1e6, 10, 10],
        "forecast": [9e5, 11, 11],
        "naive": [9.2e5, 14, 15],
    }
    backtest = Backtest(pd.DataFrame(columns))
    assert backtest.scores["MAE"].idxmin() == "naive"
    assert backtest.winner == "forecast" and "lower on 2 of 3 series" in backtest.verdict
    assert backtest.to_dict()["series"][1] == {"unique_id": "a", "forecast": 1, "naive": 4, "winner": "forecast"}
    assert "large" in str(backtest)
