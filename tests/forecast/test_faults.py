"""Failure modes that are common in forecasting tools."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from fastrnn import Forecaster
from fastrnn.cli import main


def make_monthly_sine(count, start="1920-01"):
    values = 50 + 10 * np.sin(2 * np.pi * np.arange(count) / 12)
    return pd.Series(values, pd.date_range(start, periods=count, freq="MS"))


def fit_and_predict(data, horizon):
    return Forecaster(horizon).fit(data).predict()


def format_dates(frame):
    return frame["ds"].dt.strftime("%Y-%m-%d").tolist()


@pytest.fixture
def run_command(tmp_path, capsys):
    """Run the command on a file's text, and return the report and the bytes of the CSV and the plot."""

    def run(text, *options):
        (tmp_path / "in.csv").write_text(text)
        assert main(["forecast", str(tmp_path / "in.csv"), "--out", str(tmp_path / "out.csv"), *options]) == 0
        return capsys.readouterr().out, *(path.read_bytes() for path in sorted(tmp_path.glob("out.*")))

    return run


def test_long_horizon_keeps_the_amplitude():
    wave = 50000 + 3000 * np.sin(2 * np.pi * np.arange(576) / 24)
    values = fit_and_predict(wave[:480], 96)["forecast"]
    assert np.abs(values - wave[480:]).mean() < 300
    assert np.ptp(values[-24:]) > 0.95 * 6000


def test_periodic_spikes_keep_their_phase():
    np.testing.assert_allclose(fit_and_predict([0, 0, 0, 10] * 60, 8)["forecast"], [0, 0, 0, 10] * 2, atol=1)


def test_linear_trend_is_extrapolated():
    np.testing.assert_allclose(fit_and_predict(np.arange(1, 101), 10)["forecast"], np.arange(101, 111), atol=1)


def test_backtest_reports_when_naive_wins():
    winners = set()
    for seed in range(4):
        backtest = Forecaster(10).backtest(np.random.default_rng(seed).normal(size=200).cumsum(), folds=1)
        errors = backtest.scores["MAE"]
        winners.add(backtest.winner)
        assert backtest.winner == errors.idxmin()
        assert ("LOSES to the naive" if errors["naive"] < errors["forecast"] else "beats the naive") in str(backtest)
        assert f"{errors['naive']:#.4g}" in str(backtest)
    assert winners == {"forecast", "naive"}


@pytest.mark.parametrize("other", [-1000.0, 0.0, 1e6])
def test_held_out_values_do_not_change_the_forecast(other):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(96, 2)), columns=["y", "x"])
    frame = frame.assign(ds=np.arange(96), y=frame["y"] + make_monthly_sine(96).to_numpy())
    changed = frame.copy()
    changed.loc[84:, ["y", "x"]] = other
    before, after = (Forecaster(12, past_inputs="x").backtest(data, folds=1) for data in (frame, changed))
    pd.testing.assert_frame_equal(before.frame.drop(columns="y"), after.frame.drop(columns="y"), check_exact=True)
    assert after.scores.loc["forecast", "MAE"] > 10 * before.scores.loc["forecast", "MAE"]


def test_loaded_model_keeps_the_units(tmp_path):
    model = Forecaster(6).fit(1e6 * make_monthly_sine(60) + np.random.default_rng(0).normal(0, 1e6, 60))
    model.save(tmp_path / "model.npz")
    script = "import fastrnn, sys; print(fastrnn.Forecaster.load(sys.argv[1]).predict().to_csv(), end='')"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.npz"], text=True)
    assert output == model.predict().to_csv()
    np.testing.assert_allclose(model.predict()["forecast"], 1e6 * make_monthly_sine(6), rtol=0.05)


def test_loaded_model_uses_new_history(tmp_path):
    history = make_monthly_sine(240)
    Forecaster(3).fit(history[:"1937"]).save(tmp_path / "model.npz")
    history["1938":] *= 2
    result = Forecaster.load(tmp_path / "model.npz").predict(history)
    assert format_dates(result)[0] == "1940-01-01"
    np.testing.assert_allclose(result["forecast"], 2 * make_monthly_sine(3), rtol=0.1)


def test_missing_values_give_a_finite_forecast(run_command):
    history = make_monthly_sine(120)
    history.iloc[[40, 41, 42, 118, 119]] = np.nan
    np.testing.assert_allclose(fit_and_predict(history, 12)["forecast"], make_monthly_sine(130)[118:], atol=0.5)
    report, csv = run_command(history.to_csv(header=["y"], index_label="month"), "--no-plot")
    assert "5 blank" in report
    assert b",," not in csv and "NaN" not in report


def test_missing_rows_keep_the_phase():
    complete = make_monthly_sine(132)
    result = fit_and_predict(complete[:120].drop(complete.index[[100, 101]]), 12)
    np.testing.assert_allclose(result["forecast"], complete[120:], atol=0.5)


def test_business_days_resume_on_monday():
    days = pd.bdate_range("2021-01-04", "2021-06-25").drop(pd.to_datetime(["2021-02-15", "2021-04-02", "2021-05-31"]))
    assert format_dates(fit_and_predict(pd.Series(np.arange(len(days)), days), 6))[::5] == ["2021-06-28", "2021-07-05"]


def test_month_ends_are_continued():
    history = pd.Series(np.arange(40), pd.date_range(end="2020-01-31", periods=40, freq="ME"))
    assert format_dates(fit_and_predict(history, 2)) == ["2020-02-29", "2020-03-31"]


def test_day_first_dates_are_continued(run_command):
    rows = [f"{day:%d-%m-%Y},{k % 7}" for k, day in enumerate(pd.date_range("2020-04-01", "2020-10-01"))]
    _, csv = run_command("\n".join(["date,sales", *rows]), "--no-plot", "--folds", "0")
    assert csv.splitlines()[1].startswith(b"2020-10-02,")


def test_short_series_gets_a_short_window_or_an_error():
    model = Forecaster(12).fit(make_monthly_sine(36))
    assert model.summary["window"] < 36
    np.testing.assert_allclose(model.predict()["forecast"], make_monthly_sine(12), atol=0.5)
    with pytest.raises(ValueError, match="it has 5 values, and a horizon of 12 needs at least 16"):
        model.fit(make_monthly_sine(5))


@pytest.mark.parametrize("value", [7, 0, -3])
def test_constant_series_has_zero_error(value):
    model = Forecaster(6).fit([value] * 60)
    np.testing.assert_allclose(model.predict().drop(columns="ds"), value, atol=1e-9)
    backtest = model.backtest()
    np.testing.assert_allclose(backtest.scores, 0, atol=1e-9)
    assert "ties" in backtest.verdict


def test_single_spike_gives_bounds_within_the_data():
    history = np.zeros(100)
    history[85] = 50000
    values = fit_and_predict(history, 12).drop(columns="ds")
    assert ((values >= 0) & (values <= 50000)).all(axis=None)


def test_command_output_is_deterministic(run_command):
    text = (make_monthly_sine(60) + np.random.default_rng(0).normal(size=60)).to_csv(header=["y"], index_label="month")
    assert run_command(text) == run_command(text)
