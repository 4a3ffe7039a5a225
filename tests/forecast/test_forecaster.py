import io
import json
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest

import fastrnn
from fastrnn import Forecaster


def make_stores(ids=("b", "a", "c"), months=60, seed=0):
    rng, ds = np.random.default_rng(seed), pd.date_range("2015-01", periods=months, freq="MS")
    cycle = 1 + 0.3 * np.sin(2 * np.pi * np.arange(months) / 12)
    y = [100 * (k + 1) * cycle * rng.lognormal(0, 0.05, months) for k in range(len(ids))]
    return pd.DataFrame({"unique_id": pd.Index(ids).repeat(months), "ds": np.tile(ds, len(ids)), "y": np.ravel(y)})


def assert_same(first, second):
    pd.testing.assert_frame_equal(first, second, check_exact=True)


@pytest.fixture(scope="module")
def model():
    return Forecaster(6).fit(make_stores())


def test_columns_and_order(model):
    result = model.predict()
    assert list(result) == ["unique_id", "ds", "forecast", "lo_80", "hi_80", "lo_95", "hi_95", "mean"]
    assert result["unique_id"].tolist() == [*"bbbbbbaaaaaacccccc"]
    assert (np.diff(result[["lo_95", "lo_80", "forecast", "hi_80", "hi_95"]]) > 0).all()
    assert list(model.predict(level=50))[3:] == ["lo_50", "hi_50", "mean"]
    assert list(model.predict(level=None))[2:] == ["forecast", "mean"]


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_networks_learn_nonseasonal_cycles(cell):
    time = np.arange(820)
    waves = np.sin(time / 2.7) + np.sin(time / 1.13)
    model = Forecaster(20, season=1, cell=cell).fit(waves[:800])
    assert model.summary["network_share"] > 0.9
    assert np.abs(model.predict()["forecast"] - waves[800:]).mean() < 0.15


@pytest.mark.parametrize(
    "ids", [[3, 1], ["007", "7"], [1.5, 2.0], pd.Categorical(["x", "y"]), pd.to_datetime(["2001", "2002"]), [1, "1"]]
)
def test_ids_keep_their_type_even_when_saved(ids, tmp_path):
    frame = make_stores(ids, 24)
    model = Forecaster(2, steps=5).fit(frame)
    assert model.predict()["unique_id"].dtype == frame["unique_id"].dtype
    assert model.predict()["unique_id"].tolist()[::2] == list(ids)
    model.save(tmp_path / "m")
    assert_same(Forecaster.load(tmp_path / "m").predict(), model.predict())


@pytest.mark.parametrize("count", [1, 3])
def test_short_series_among_longer_ones(count):
    short = pd.DataFrame({"unique_id": "new", "ds": pd.date_range("2019-01", periods=count, freq="MS"), "y": 40.0})
    model = Forecaster(6).fit(pd.concat([make_stores(), short]))
    result = model.predict().query("unique_id == 'new'")
    assert result["ds"].iloc[0] == pd.Timestamp(2019, count + 1, 1)
    np.testing.assert_allclose(result["forecast"], 40, rtol=0.3)
    assert (result["hi_80"] > 1.05 * result["lo_80"]).all()
    assert np.isfinite(model.backtest().scores).all(axis=None)


def test_row_order_and_units_do_not_matter(model):
    other = make_stores().sort_values("ds", ascending=False, kind="stable")
    result = Forecaster(6).fit(other.assign(y=other["y"] * 2.0**-100)).predict()
    np.testing.assert_allclose(result["forecast"] * 2.0**100, model.predict()["forecast"], rtol=1e-6)


def test_small_changes_of_a_large_value():
    wave = np.sin(2 * np.pi * np.arange(132) / 12)
    np.testing.assert_allclose(Forecaster(12).fit(1e9 + wave[:120]).predict()["forecast"] - 1e9, wave[120:], atol=0.1)


@pytest.mark.parametrize("period", [4, 7, 12, 24, 52])
def test_season_is_found_from_the_values(period):
    rng, time = np.random.default_rng(period), np.arange(12 * period)
    values = np.sin(2 * np.pi * time / period) + 0.02 * time + rng.normal(0, 0.2, len(time))
    assert Forecaster(2, steps=1, members=1).fit(values).summary["season"] == period


@pytest.mark.parametrize("seed", range(4))
def test_noise_has_no_season(seed):
    noise = np.random.default_rng(seed).normal(size=300)
    assert [Forecaster(2, steps=1, members=1).fit(y).summary["season"] for y in (noise, noise.cumsum())] == [1, 1]


def test_daily_data_keeps_its_yearly_cycle():
    days = pd.date_range("2010", periods=1661)
    cycle = 10 * np.sin(2 * np.pi * np.arange(len(days)) / 365.25)
    history = pd.Series(cycle + np.random.default_rng(0).normal(size=len(days)), days)[:-200]
    assert np.abs(Forecaster(200, steps=30).fit(history).predict()["forecast"] - cycle[-200:]).mean() < 0.7


def test_long_gap_before_the_last_values():
    values = 100 + np.random.default_rng(0).normal(size=1200)
    values[300:1195] = np.nan
    model = Forecaster(10, steps=30).fit(values)
    np.testing.assert_allclose(model.predict()["forecast"], 100, atol=3)
    with pytest.raises(ValueError, match="follow a gap"):
        model.backtest()


def test_intervals_cover_random_walks():
    walks = np.random.default_rng(0).normal(size=(300, 68)).cumsum(1)
    frame = pd.DataFrame({"unique_id": np.arange(300).repeat(68), "ds": np.tile(range(68), 300), "y": walks.ravel()})
    coverage = Forecaster(8, steps=50).backtest(frame).coverage
    assert coverage == pytest.approx({"80": 80, "95": 95}, abs=5)


def test_intervals_stop_widening_when_the_errors_do():
    shocks = np.random.default_rng(0).normal(size=3000)
    stationary = np.convolve(shocks, 0.8 ** np.arange(50), "valid")  # one step ahead it looks like a random walk
    result = Forecaster(100, season=1, steps=100).fit(stationary).predict()
    assert (result["hi_80"] - result["forecast"])[30:].mean() == pytest.approx(1.28 * stationary.std(), rel=0.25)


def test_future_input(tmp_path):
    rng = np.random.default_rng(0)
    offer = rng.integers(0, 2, 210)
    frame = pd.DataFrame({"ds": range(210), "offer": offer, "y": 100 + 30 * offer + rng.normal(size=210)})
    model = Forecaster(10, future_inputs="offer").fit(frame[:200])
    result = model.predict(future=frame[200:])
    np.testing.assert_allclose(result["forecast"], 100 + 30 * offer[200:], atol=3)
    assert_same(model.predict(frame.assign(y=frame["y"][:200])), result)
    model.save(tmp_path / "m")
    assert_same(Forecaster.load(tmp_path / "m").predict(future=frame[200:]), result)
    with pytest.raises(ValueError, match="'offer' lacks 3 values"):
        model.predict(future=frame[200:207])


def test_past_input_that_leads_the_target():
    rng = np.random.default_rng(0)
    x = rng.normal(size=604)
    frame = pd.DataFrame({"ds": range(600), "x": x[4:], "y": 5 * x[:-4] + rng.normal(0, 0.2, 600)})
    scores = Forecaster(4, past_inputs="x").backtest(frame).scores["MAE"]
    assert scores["forecast"] < 0.25 * scores["naive"]


def test_backtest_equals_fitting_at_each_cutoff(model):
    frame, result = make_stores(), model.backtest(folds=2).frame
    assert result["cutoff"].astype(str).unique().tolist() == ["2018-12-01", "2019-06-01"]
    np.testing.assert_array_equal(result.merge(frame, on=["unique_id", "ds"]).eval("y_x - y_y"), np.zeros(36))
    last = result[18:]
    alone = Forecaster(6).fit(frame[frame["ds"] <= "2019-06"]).predict()
    np.testing.assert_array_equal(last["forecast"], alone["forecast"])
    y = frame["y"].to_numpy().reshape(3, 60)
    np.testing.assert_array_equal(last["naive"], y[:, 53].repeat(6))
    np.testing.assert_array_equal(last["seasonal_naive"], y[:, 42:48].ravel())


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_backend_does_not_change_the_result(model, backend):
    with joblib.parallel_config(backend, n_jobs=2):
        assert_same(Forecaster(6).fit(make_stores()).predict(), model.predict())


def test_thread_count_and_global_random_state_do_not_matter():
    before, state, results = fastrnn.get_num_threads(), np.random.get_state()[1].copy(), []
    try:
        for count in 1, 2:
            fastrnn.set_num_threads(count)
            results.append(Forecaster(100, steps=5).fit(make_stores(range(30), 400)).predict())
    finally:
        fastrnn.set_num_threads(before)
    assert_same(*results)
    np.testing.assert_array_equal(np.random.get_state()[1], state)


def test_saved_model_keeps_time_zone_and_only_recent_history(tmp_path):
    times = pd.date_range(end="2021-03-27 23:00", periods=20_000, freq="15min", tz="Europe/Berlin")
    model = Forecaster(20, steps=5).fit(pd.Series(np.random.default_rng(0).normal(size=20_000), times))
    model.save(tmp_path / "m")
    assert_same(Forecaster.load(tmp_path / "m").predict(), model.predict())
    with np.load(tmp_path / "m") as archive:
        assert len(archive["values"]) == 20 * 7 * 96  # the 20 weeks that calendar effects read


@pytest.mark.parametrize("name", ["v1_monthly", "v1_zoned", "v2_monthly"])
def test_every_format_version_keeps_its_point_forecasts(name, tmp_path):
    path = Path(__file__).parent / "fixtures" / f"forecaster_{name}"
    model, expected = Forecaster.load(path.with_suffix(".npz")), pd.read_csv(path.with_suffix(".csv"))
    result = model.predict()
    assert result["ds"].astype(str).tolist() == expected["ds"].tolist()
    np.testing.assert_allclose(result["forecast"], expected["forecast"], rtol=1e-5, atol=1e-5)
    model.save(tmp_path / "migrated.npz")
    assert_same(Forecaster.load(tmp_path / "migrated.npz").predict(), result)


def test_invalid_files_are_rejected(model, tmp_path):
    path = tmp_path / "m.npz"
    model.save(path)
    content_bytes = path.read_bytes()
    with np.load(io.BytesIO(content_bytes)) as archive:
        arrays = dict(archive)
    for content in b"", b"ds,y\n", content_bytes[:-100], content_bytes[:999] + bytes(99) + content_bytes[1098:]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged or not a saved"):
            Forecaster.load(path)
    for change in {"weights3": arrays["weights3"][:, 1:]}, {"share": np.array(None)}:
        np.savez(path, **arrays | change)
        with pytest.raises(ValueError, match="damaged or not a saved"):
            Forecaster.load(path)
    header = json.dumps(json.loads(arrays["header"].tobytes()) | {"version": 3})
    np.savez(path, **arrays | {"header": np.frombuffer(header.encode(), np.uint8)})
    with pytest.raises(ValueError, match="version 3; expected 1 or 2"):
        Forecaster.load(path)


def test_failed_save_keeps_the_old_file(tmp_path):
    (tmp_path / "m").write_text("old")
    with pytest.raises(ValueError, match="cannot be saved"):
        Forecaster(2, steps=1).fit(make_stores([frozenset("a"), frozenset("b")], 24)).save(tmp_path / "m")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("name", "value"), [("minimum", np.nan), ("holidays", "nowhere"), ("cell", "gru")])
def test_save_rejects_what_load_would_reject(name, value, tmp_path):
    model = Forecaster(2, steps=1).fit(make_stores(months=24))
    setattr(model, name, value)
    with pytest.raises(ValueError, match="expected"):
        model.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_interrupted_save_keeps_the_old_file(model, tmp_path, monkeypatch):
    def write_partially(file, **arrays):
        file.write(b"PK")
        raise KeyboardInterrupt

    (tmp_path / "m").write_text("old")
    monkeypatch.setattr(np, "savez", write_partially)
    with pytest.raises(KeyboardInterrupt):
        model.save(tmp_path / "m")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_closed_days_of_one_series_are_not_predicted_or_plotted():
    days = pd.DataFrame({"ds": pd.date_range("2024-01-01", periods=55), "y": 100.0 + np.arange(55) % 5})
    shops = pd.concat([days[days["ds"].dt.day_of_week < 6].assign(unique_id="a"), days.assign(unique_id="b")])
    model = Forecaster(7, steps=5).fit(shops)
    weekdays = model.predict().groupby("unique_id")["ds"].agg(lambda ds: ds.dt.day_of_week.tolist())
    assert weekdays.to_dict() == {"a": [0, 1, 2, 3, 4, 5], "b": [6, 0, 1, 2, 3, 4, 5]}
    assert [np.isfinite(axes.lines[1].get_ydata()).sum() for axes in model.plot().axes] == [1 + 6, 1 + 7]


def test_plot_breaks_lines_at_closed_hours():
    times = pd.date_range("2024-01-01", periods=24 * 10, freq="h", tz="Europe/Berlin")
    model = Forecaster(16, steps=5).fit(pd.Series(times.hour, times)[(times.hour >= 9) & (times.hour < 17)])
    for line in model.plot().axes[0].lines:
        x, y = line.get_xydata().T
        np.testing.assert_allclose(np.diff(x)[np.isfinite(np.diff(y))], 1 / 24)


def test_future_inputs_are_not_required_at_closed_times():
    days = pd.DataFrame({"ds": pd.date_range("2024-01-01", periods=63), "offer": np.arange(63) % 5})
    shops = pd.concat([days[days["ds"].dt.day_of_week < 6].assign(unique_id="a"), days.assign(unique_id="b")])
    history = shops[shops["ds"] < "2024-02-25"].eval("y = 50.5 + 10 * offer")
    result = Forecaster(7, future_inputs="offer", steps=5).fit(history).predict(future=shops).merge(shops)
    assert len(result) == 6 + 7
    np.testing.assert_allclose(result["forecast"], 50.5 + 10 * result["offer"], atol=2)


def test_frequency_may_be_a_pandas_offset(tmp_path):
    history = pd.Series(np.arange(30.0), pd.date_range("2024", periods=30))
    Forecaster(2, freq=pd.offsets.Day(), steps=1).fit(history).save(tmp_path / "m")
    assert Forecaster.load(tmp_path / "m").predict(history)["ds"].dt.day.tolist() == [31, 1]


def test_changed_horizon_needs_a_new_fit():
    model = Forecaster(2, steps=1).fit(np.arange(30.0))
    model.horizon = 5
    with pytest.raises(ValueError, match=r"horizon.*5.*expected.*2.*a new fit"):
        model.predict()
    assert len(model.fit(np.arange(30.0)).predict()) == 5


def test_plot_renders_labels_literally(model):
    figure = model.plot(make_stores([r"$\nonsense$", "札幌"]), label="$ per $")
    figure.savefig(io.BytesIO())
    assert (figure.axes[0].get_title(), figure.axes[0].get_ylabel()) == (r"$\nonsense$", "$ per $")
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata()[:60], make_stores()["y"][:60])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model: Forecaster(0), "horizon is 0"),
        (lambda model: Forecaster(10**9), "from 1 to 5,000"),
        (lambda model: Forecaster(2, 1.5), "season is 1.5"),
        (lambda model: Forecaster(2, cell="LTSM"), "cell is 'LTSM'"),
        (lambda model: Forecaster(2, future_inputs="y"), "not y or ds"),
        (lambda model: Forecaster(2, minimum=5, maximum=5), "expected numbers with minimum < maximum"),
        (lambda model: Forecaster(2, maximum=np.nan), "maximum is nan"),
        (lambda model: Forecaster(2, holidays="XX"), "holidays is 'XX'"),
        (lambda model: Forecaster(2, holidays="DE").fit(make_stores()), "the data is monthly"),
        (lambda model: model.fit([]), "data is empty"),
        (lambda model: model.fit(np.zeros((30, 2))), r"shape \(30, 2\)"),
        (lambda model: model.fit([np.nan] * 30), "y has no values"),
        (lambda model: model.fit([1.0] * 30 + [np.inf]), "holds inf"),
        (lambda model: model.fit(["a"] * 30), "holds a; expected numbers"),
        (lambda model: model.fit(make_stores().drop(columns="y")), r"expected \['y'\] too"),
        (lambda model: model.fit(make_stores().drop(columns="unique_id")), "120 values of y repeat"),
        (lambda model: model.predict(level=0.95), "level is 0.95"),
        (lambda model: model.predict(pd.Series(1, pd.date_range("2020", periods=40))), "daily; expected monthly"),
        (lambda model: model.backtest(folds=20), "needs 130"),
    ],
)
def test_invalid_input_leaves_the_model_unchanged(model, action, message):
    before = model.predict()
    with pytest.raises(ValueError, match=message):
        action(model)
    assert_same(model.predict(), before)


def test_predict_before_fit_raises():
    with pytest.raises(RuntimeError, match="call fit first"):
        Forecaster(2).predict()
