"""`--repeats sum` and `--repeats count`."""

import numpy as np
import pandas as pd
import pytest

from fastrnn.forecast.reading import ReadError, ReadOptions, read_series


def read_rows(columns, **options):
    return read_series(pd.DataFrame(columns).to_csv(index=False).encode(), ReadOptions(**options))


def test_periods_without_rows_are_zero_up_to_the_last_date_of_the_file():
    dates = [f"2024-01-0{day}" for day in (1, 1, 2, 3, 4, 7)]
    columns = {"date": dates, "sku": list("AABABB"), "qty": [1, 2, 5, 4, None, 6]}
    frame, report = read_rows(columns, id="sku", repeats="sum")
    np.testing.assert_array_equal(frame["y"], [3, 0, 4, 0, 0, 0, 0, 5, 0, np.nan, 0, 0, 6])
    assert "counted 8 periods without rows as 0" in report.notes


@pytest.mark.parametrize(
    ("columns", "repeats"),
    [({}, "count"), ({"price": 2.5}, "count"), ({"item": "tea"}, "count"), ({"Transaction": [7, 7, 9, 10, 12]}, "sum")],
)
def test_rows_are_counted(columns, repeats):
    dates = [f"2024-01-0{day}" for day in (1, 1, 2, 4, 4)]
    frame, report = read_rows({"date": dates} | columns, repeats=repeats)
    assert (frame["y"].tolist(), report.target) == ([2, 1, 0, 2], "count of rows")


def test_sum_without_numbers_suggests_count():
    with pytest.raises(ReadError, match="--repeats count"):
        read_rows({"date": pd.date_range("2024", periods=5), "item": "tea"}, repeats="sum")


def test_count_averages_the_inputs():
    columns = {"date": ["2024-01-01", "2024-01-01", "2024-01-02"], "price": [2, 4, 5]}
    assert read_rows(columns, repeats="count", inputs="price")[0]["price"].tolist() == [3, 5]


@pytest.mark.parametrize(
    ("start", "end", "source", "frequency", "first", "last"),
    [
        ("2023-01-01", "2023-06-30", "D", "MS", "2023-01-01", "2023-06-01"),
        ("2023-01-02", "2023-06-29", "D", "MS", "2023-02-01", "2023-05-01"),
        ("2023-01-02", "2023-06-29", "D", "ME", "2023-02-28", "2023-05-31"),
        ("2023-01-02", "2023-09-29", "B", "MS", "2023-01-01", "2023-09-01"),
        ("2023-01-03", "2023-09-28", "B", "MS", "2023-02-01", "2023-08-01"),
        ("2023-01-04", "2023-03-01", "D", "W", "2023-01-09", "2023-02-20"),
        ("2023-01-01", "2023-06-10", "D", "SMS", "2023-01-01", "2023-05-15"),
        ("2020-03-01", "2024-11-01", "MS", "YS", "2021-01-01", "2023-01-01"),
        ("2023-01-01 05:00", "2023-01-20 22:00", "h", "D", "2023-01-02", "2023-01-19"),
        ("2023-01-04", "2023-06-28", "W-WED", "W", "2023-01-04", "2023-06-28"),
    ],
)
def test_incomplete_first_and_last_periods_are_left_out(start, end, source, frequency, first, last):
    columns = {"date": pd.date_range(start, end, freq=source), "sales": 1}
    _, report = read_rows(columns, frequency=frequency, repeats="sum")
    assert (report.start, report.end) == (first, last)


def test_series_that_starts_or_stops_within_a_period():
    days = pd.date_range("2023-01-01", "2023-06-10")
    spans = {"old": days[:70], "new": days[40:], "all": days}
    columns = pd.concat(pd.DataFrame({"unique_id": name, "ds": ds, "y": 1}) for name, ds in spans.items())
    frame, report = read_rows(columns, frequency="MS", repeats="sum")
    totals = frame.groupby("unique_id")["y"].agg(list).to_dict()
    assert totals == {"old": [31, 28, 11, 0, 0], "new": [31, 30, 31], "all": [31, 28, 31, 30, 31]}
    assert "left out incomplete first or last periods: '2023-02-01', '2023-06-01'" in report.notes


@pytest.mark.parametrize(("end", "last"), [("2024-02-29 17:00", "2024-02-29"), ("2024-02-29 11:00", "2024-02-28")])
def test_transactions_end_with_a_complete_or_an_incomplete_day(end, last):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.random.default_rng(0).integers(0, 60 * 86400, 9000), "s")
    times = times[(times.hour >= 9) & (times.hour < 17) & (times < end)]
    frame, report = read_rows({"time": times}, frequency="D", repeats="count")
    assert (report.start, report.end) == ("2024-01-01", last)
    assert frame["y"].sum() == (times.normalize() <= last).sum()
    assert set(read_rows({"time": times}, frequency="h", repeats="count")[0]["ds"].dt.hour) == set(range(9, 17))


def test_no_complete_period_is_an_error():
    with pytest.raises(ReadError, match="no complete period"):
        read_rows({"date": pd.date_range("2024-01-20", periods=20), "y": 1}, frequency="MS", repeats="sum")


@pytest.mark.parametrize("repeated", [[5], [5, 30]])
def test_repeated_days_need_a_flag(repeated):
    days = pd.date_range("2024-01-01", periods=60)
    with pytest.raises(ReadError, match="--repeats sum"):
        read_rows({"date": days.append(days[repeated]), "y": [*range(60), *[5, 30][-len(repeated) :]]})


def test_hour_repeated_by_a_clock_change_is_averaged():
    times = pd.date_range("2021-10-30", periods=72, freq="h", tz="Europe/Berlin").tz_localize(None)
    assert read_rows({"time": times, "y": range(72)})[0]["y"][26] == 26.5


def test_total_rows_are_not_summed_with_their_parts():
    columns = {"date": pd.date_range("2024", periods=5).repeat(3), "shop": ["A", "B", "Total"] * 5, "y": [1, 2, 3] * 5}
    assert read_rows(columns, repeats="sum")[0]["y"].tolist() == [3] * 5
    assert read_rows(columns, repeats="sum", id="shop")[1].series == 3
