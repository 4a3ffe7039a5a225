import contextlib
import io
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from fastrnn.cli import main

MONTHS = pd.date_range("2015-01", periods=48, freq="MS")
SALES = "month,sales\n" + "".join(f"{month:%Y-%m},{100 + k + 9 * (k % 12)}\n" for k, month in enumerate(MONTHS))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sales.csv").write_text(SALES)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert main(["forecast", *line.split()]) == status
        return capsys.readouterr()

    return run


def test_no_options(run):
    report, progress = run("sales.csv")
    for fact in "'month'", "'sales'", "monthly, season 12", "2015-01-01 to 2018-12-01", "seasonal naive", "beats":
        assert fact in report
    assert "training" in progress
    result = pd.read_csv("sales.forecast.csv")
    assert result["ds"].tolist() == [f"2019-{month:02}-01" for month in range(1, 13)]
    np.testing.assert_allclose(result["forecast"], 148 + 10 * np.arange(12), atol=2)
    assert Path("sales.forecast.png").read_bytes().startswith(b"\x89PNG")


def test_report_prints_to_a_stream_without_an_encoding():
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        assert main(["forecast", "sales.csv", "--no-plot", "--folds", "0"]) == 0
    assert "monthly, season 12" in stream.getvalue()


def test_json(run):
    report = json.loads(run("sales.csv --json --no-plot --horizon 3").out)
    assert report["reading"]["target"] == "sales"
    assert set(report["backtest"]["scores"]) == {"forecast", "naive", "seasonal_naive"}
    pd.testing.assert_frame_equal(
        pd.DataFrame(report["forecast"]), pd.read_csv("sales.forecast.csv"), check_dtype=False
    )


def test_saved_model_and_standard_streams(run, monkeypatch):
    run("sales.csv --save model.npz --out first.csv --no-plot --folds 0")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SALES.encode())))
    assert run("- --model model.npz --out - --quiet") == (Path("first.csv").read_text(), "")
    Path("sales.csv").write_text(SALES + "2019-01,148\n")
    assert run("sales.csv --model model.npz --out -").out.splitlines()[1].startswith("2019-02-01,")
    assert "the saved model has 12" in run("sales.csv --model model.npz --horizon 5", 1).err
    assert "the saved model is monthly" in run("sales.csv --model model.npz --frequency D", 1).err


def test_future_inputs_set_the_horizon(run):
    offer = np.random.default_rng(0).integers(0, 2, 105)
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=105), "offer": offer, "sold": 50.0 + 20 * offer})
    frame.assign(sold=frame["sold"][:100]).to_csv("offers.csv", index=False)
    result = pd.read_csv(io.StringIO(run("offers.csv --future-inputs offer --out - --folds 0").out))
    np.testing.assert_allclose(result["forecast"], frame["sold"][100:], atol=1)


def test_times_of_day_are_iso_8601(run):
    pd.DataFrame({"time": pd.date_range("2020", periods=48, freq="h"), "y": 1.5}).to_csv("hours.csv", index=False)
    assert run("hours.csv --out - --horizon 1 --folds 0").out.splitlines()[1].startswith("2020-01-03T00:00:00,")


@pytest.mark.parametrize(
    ("suffix", "read"),
    [("tsv", lambda path: pd.read_csv(path, sep="\t")), ("json", pd.read_json), ("parquet", pd.read_parquet)],
)
def test_out_writes_the_format_of_its_suffix(run, suffix, read):
    expected = pd.read_csv(io.StringIO(run("sales.csv --out - --folds 0").out))
    run(f"sales.csv --out result.{suffix} --folds 0 --no-plot")
    result = read(f"result.{suffix}")
    pd.testing.assert_frame_equal(result.assign(ds=result["ds"].astype(str)), expected, check_dtype=False)


def test_default_outputs_replace_only_earlier_outputs(run):
    Path("report.png").write_bytes(b"a photograph")
    for _ in range(2):
        assert "report.csv, report-2.png" in run("sales.csv --out report.csv --folds 0").out
        run("sales.csv --folds 0 --no-plot")
    assert Path("report.png").read_bytes() == b"a photograph"
    Path("sales.forecast.csv").write_text("the plan for next year\n")
    assert "give --out" in run("sales.csv", 1).err
    assert Path("sales.forecast.csv").read_text() == "the plan for next year\n"


def test_outputs_of_the_first_release_are_replaced(run):
    Path("sales.forecast.csv").write_text("ds,forecast,lo_80,hi_80,lo_95,hi_95\n2019-01-01,1,1,1,1,1\n")
    Figure().savefig("sales.forecast.png")
    assert "sales.forecast.csv, sales.forecast.png" in run("sales.csv --folds 0").out


@pytest.mark.parametrize(
    ("cell", "flags", "maximum"), [("{}%", "", 100), ("{}", "--max 100", 100), ("{}%", "--max 105", 105)]
)
def test_percentages_and_max_bound_the_forecast(run, cell, flags, maximum):
    rows = [f"{month:%Y-%m},{cell.format(52 + k)}" for k, month in enumerate(MONTHS)]
    Path("rooms.csv").write_text("\n".join(["month,occupancy", *rows]))
    result = pd.read_csv(io.StringIO(run(f"rooms.csv --out - --folds 0 {flags}").out))
    assert result.drop(columns="ds").max(axis=None) == maximum


def test_series_is_not_forecast_on_its_own_closed_days(run):
    days = pd.date_range("2024-01-01", periods=56)
    rows = [f"{day:%F},{shop},{day.day}" for day in days for shop in "ab" if shop == "a" or day.day_of_week < 6]
    Path("shops.csv").write_text("\n".join(["date,shop,sales", *rows]))
    result = pd.read_csv(io.StringIO(run("--id shop shops.csv --out - --folds 0").out), parse_dates=["ds"])
    assert set(result["unique_id"][result["ds"].dt.day_of_week == 6]) == {"a"}


def test_saved_model_keeps_its_opening_hours(run):
    times = pd.date_range("2024-01-01", periods=24 * 28, freq="h")
    frame = pd.DataFrame({"time": times, "y": times.hour})[(times.hour >= 9) & (times.hour < 17)]
    frame.to_csv("hours.csv", index=False)
    frame.tail(12).to_csv("recent.csv", index=False)
    run("hours.csv --save model.npz --folds 0 --no-plot")
    result = pd.read_csv(io.StringIO(run("recent.csv --model model.npz --out -").out), parse_dates=["ds"])
    assert result["ds"].dt.hour.tolist() == [*range(9, 17)] * 2


def test_text_stays_text(run):
    names = ["=1+1", "@x", "-5", "$a^$", "[red]b", "\x1b[2J"]
    rows = [f"{name},{month:%Y-%m},{k}" for name in names for k, month in enumerate(MONTHS)]
    Path("special.csv").write_text("\n".join(["unique_id,ds,[bold]$x^$", *rows]))
    report = run("special.csv --horizon 1 --folds 0 --encoding utf-8").out
    assert "[bold]$x^$" in report
    assert pd.read_csv("special.forecast.csv")["unique_id"].tolist() == [
        "'=1+1",
        "'@x",
        "-5",
        "$a^$",
        "[red]b",
        r"\x1b[2J",
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", "", "empty"),
        (bytes(range(256)) * 9, "", "binary"),
        (SALES.encode()[:72], "", "too short"),
        (SALES.encode(), "--horizon 1000000000", "from 1 to 5,000"),
        (SALES.encode(), "--out in.csv", "overwrite the input"),
        (SALES.encode(), "--save link.csv", "overwrite the input"),
        (SALES.encode(), "--out x.csv --save x.csv", "overwrite --out"),
        (SALES.encode(), "--out x.xlsx", "ends in .csv, .tsv, .json, .parquet"),
        (SALES.encode(), "--out x.csv.gz", "ends in .csv"),
        (SALES.encode(), "--plot x.doc", "ends in .png"),
        (SALES.encode(), "--plot absent/x.png", "No such file"),
        (SALES.encode(), "--level 200", "level is"),
        (SALES.encode(), "--folds 9", "backtest needs 124"),
        (SALES.encode(), "--model sales.csv", "not a saved"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_failure_is_one_line_and_writes_nothing(run, content, options, message):
    Path("in.csv").write_bytes(content)
    os.link("in.csv", "link.csv")
    (line,) = run(f"in.csv --quiet {options}", 1).err.splitlines()
    assert message in line
    assert sorted(os.listdir()) == ["in.csv", "link.csv", "sales.csv"]
    assert Path("in.csv").read_bytes() == content


@pytest.mark.skipif(not os.environ.get("FASTRNN_SAMPLES"), reason="FASTRNN_SAMPLES is not set")
def test_temperature(run):
    lines = Path(os.environ["FASTRNN_SAMPLES"], "monthly_temperature_1900_2018.csv").read_text().splitlines()
    Path("temperature.csv").write_text("\n".join(lines[:-117]))
    run("temperature.csv --horizon 117 --out F.csv")
    errors = pd.read_csv("F.csv")["forecast"] - [float(line.split(",")[1]) for line in lines[-117:]]
    assert np.sqrt((errors**2).mean()) <= 0.92
