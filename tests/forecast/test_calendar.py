import numpy as np
import pandas as pd
import pytest

from fastrnn.forecast.calendar import CalendarError, Frequency, infer_frequency, resample_to_grid, to_time_index

SEASONS = {
    "100ms": 10, "s": 60, "min": 60, "5min": 288, "h": 24, "6h": 4, "36h": 1, "D": 7, "2D": 182, "B": 5, "W": 52,
    "W-WED": 52, "2W": 26, "28D": 13, "30D": 1, "SMS": 24, "SME": 24, "MS": 12, "ME": 12, "BME": 12, "BMS": 12,
    "2MS": 6, "QS": 4, "QE": 4, "QS-FEB": 4, "6MS": 2, "YS": 1, "YE-JUN": 1, "5YS": 1,
}  # fmt: skip


def get_next_times(ds, horizon, **arguments):
    frequency = infer_frequency(ds, **arguments)
    return list(frequency.get_next_times(resample_to_grid(ds, np.zeros(len(ds)), frequency).ds[-1], horizon))


def parse_timestamps(*texts):
    return [pd.Timestamp(text) for text in texts]


@pytest.mark.parametrize("year", ["1749", "2020"])
@pytest.mark.parametrize("alias", SEASONS)
def test_shuffled_timestamps_with_gaps_continue_as_pandas_does(alias, year):
    expected_times = pd.date_range(year, periods=45, freq=alias)
    kept = np.random.default_rng(0).permutation(np.delete(np.arange(40), [3, 17, 18]))
    frequency = infer_frequency(expected_times[kept])
    grid = resample_to_grid(expected_times[kept], kept, frequency)
    assert list(grid.ds) + list(frequency.get_next_times(grid.ds[-1], 5)) == list(expected_times)
    assert np.flatnonzero(grid.values != np.arange(40)).tolist() == [3, 17, 18]
    assert (grid.absent, grid.repeated, grid.moved, frequency.season) == (3, 0, 0, SEASONS[alias])
    assert Frequency.parse(alias) == Frequency.parse(pd.tseries.frequencies.to_offset(alias)) == frequency


def test_trading_days_resume_on_monday():
    days = pd.bdate_range("2019-12-02", "2020-01-24").drop(parse_timestamps("2019-12-25", "2020-01-01", "2020-01-20"))
    assert get_next_times(days, 2) == parse_timestamps("2020-01-27", "2020-01-28")


def test_other_working_weeks():
    days = pd.bdate_range("2020-01-05", "2020-02-27", freq="C", weekmask="Sun Mon Tue Wed Thu")
    assert get_next_times(days, 1) == parse_timestamps("2020-03-01")


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("2019-11-30 2019-12-31 2020-01-31", "2020-02-29 2020-03-31"),
        ("2019-11-15 2019-12-15 2020-01-15", "2020-02-15 2020-03-15"),
        ("2020-12-30 2021-01-30 2021-02-28", "2021-03-30 2021-04-30"),
        ("2020-01-16 2020-02-15 2020-03-16 2020-04-16 2020-05-16", "2020-06-16 2020-07-16"),
        ("2020-01-01T09:00 2020-01-02T09:00", "2020-01-03T09:00 2020-01-04T09:00"),
        ("2020-03-20 2020-03-27 2020-04-03 2020-04-09 2020-04-17 2020-04-23", "2020-05-01 2020-05-08"),
    ],
)
def test_next_times_keep_the_anchor(history, expected):
    assert get_next_times(parse_timestamps(*history.split()), 2) == parse_timestamps(*expected.split())


@pytest.mark.parametrize("start", ["2021-03-20", "2021-10-24"])
@pytest.mark.parametrize("alias", ["h", "D", "W", "MS"])
def test_daylight_saving(alias, start):
    expected_times = pd.date_range(start, periods=300, freq=alias, tz="Europe/Berlin")
    assert get_next_times(expected_times[:5], 295) == list(expected_times[5:])
    assert get_next_times(expected_times[:-1], 1) == [expected_times[-1]]


def test_clock_times_hold_across_daylight_saving():
    expected_times = pd.date_range("2021-03-20", periods=60, freq="6h").tz_localize("Europe/Berlin")
    assert get_next_times(expected_times[:50], 10) == list(expected_times[50:])


@pytest.mark.parametrize("alias", ["10min", "7min", "h"])
def test_late_timestamps_snap_to_the_grid(alias):
    expected_times = pd.date_range(pd.Timestamp("2020").floor(alias), periods=100, freq=alias)
    late = expected_times + pd.to_timedelta(np.random.default_rng(0).integers(-20, 20, 100), "s")
    grid = resample_to_grid(late, np.arange(100), infer_frequency(late))
    assert list(grid.ds) == list(expected_times)
    assert grid.moved == (late != expected_times).sum()


@pytest.mark.parametrize(("repeats", "merged"), [("mean", 3), ("sum", 6), ("first", 2), ("last", 4)])
def test_repeats(repeats, merged):
    grid = resample_to_grid([10, 20, 20, 20, 30], [1, 2, 4, np.nan, 5], Frequency("step", 10), repeats=repeats)
    assert (grid.values.tolist(), grid.repeated) == ([1, merged, 5], 2)


@pytest.mark.parametrize(
    ("freq", "first", "sums"),
    [("QS", "2024-01-01", [91, 9]), ("QE", "2024-03-31", [91, 9]), ("W", "2024-01-01", [7, 7])],
)
def test_a_coarser_frequency_aggregates_periods(freq, first, sums):
    days = pd.date_range("2024-01-01", periods=100)
    grid = resample_to_grid(days, np.ones(100), infer_frequency(days, freq=freq), repeats="sum")
    assert (grid.ds[0], grid.values[:2].tolist()) == (pd.Timestamp(first), sums)


def test_series_keep_their_ids_and_phases():
    ds, ids = parse_timestamps("2020-01-06", "2020-01-01", "2020-01-13", "2020-01-15", "2020-02-02"), [7, 3, 7, 3, 5]
    frequency = infer_frequency(ds, ids)
    grid = resample_to_grid(ds, np.arange(10).reshape(5, 2), frequency, ids)
    assert (grid.ids.tolist(), grid.bounds.tolist()) == ([7, 3, 5], [0, 2, 5, 6])
    np.testing.assert_array_equal(grid.values[:, 0], [0, 4, 2, np.nan, 6, 8])
    assert list(frequency.get_next_times(grid.ds[grid.bounds[1:] - 1], 1)) == parse_timestamps(
        "2020-01-20", "2020-01-22", "2020-02-09"
    )


def test_kinds_of_timestamp():
    expected = parse_timestamps("2020-01-01", "2020-02-01")
    for ds in (["2020-01", "2020-02"], pd.period_range("2020-01", periods=2, freq="M"), [s.date() for s in expected]):
        assert list(to_time_index(ds)) == expected
    assert get_next_times([5.0, 10.0, 20.0], 2) == [25, 30]


@pytest.mark.parametrize(
    ("ds", "freq", "cause"),
    [
        ([], None, "0 times"),
        ([1, None], None, "1 missing"),
        ([0.5, 1.5], None, "integer steps"),
        (["1/2/2020"], None, "ISO 8601"),
        ([3, 3], None, "two different"),
        ([1, 2, 3, 10**15], None, "limit"),
        (["2020-01-01T00:00:00", "2020-01-01T00:00:01", "9000-01-01"], None, "limit"),
        (["2020-01-01", "2020-01-04", "2020-01-15", "2020-03-02", "2020-03-19"], None, "irregular"),
        ([1, 2], "D", "needs timestamps"),
        ([1, 2], "often", "unknown frequency"),
        (["2020-01-01"], "0D", "unknown frequency"),
        (["9998-01-01", "9999-01-01"], None, "end of the calendar"),
    ],
)
def test_invalid_times_name_the_cause(ds, freq, cause):
    with pytest.raises(CalendarError, match=cause):
        get_next_times(ds, 1, freq=freq)


@pytest.mark.parametrize(
    ("days", "hours", "season", "steps_per_week"),
    [(range(7), range(9, 17), 8, 56), (range(5), range(9, 17), 8, 40), (range(6), range(24), 24, 144)],
)
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_closed_hours_are_left_out(days, hours, season, steps_per_week, zone):
    times = pd.date_range("2024-03-01", "2024-04-20", freq="h", tz=zone if len(hours) < 24 else None)
    times = times[times.day_of_week.isin(days) & times.hour.isin(hours)]
    frequency = infer_frequency(times[:-200].delete([20, 77]))
    assert (frequency.label, frequency.season, frequency.steps_per_week) == ("hourly", season, steps_per_week)
    assert list(frequency.get_next_times(times[-201], 200)) == list(times[-200:])


def test_short_saturdays_make_the_week_the_season():
    times = pd.date_range("2024-01-01", periods=24 * 42, freq="h")
    times = times[(times.day_of_week < 6) & (times.hour >= 9) & (times.hour < np.where(times.day_of_week == 5, 12, 17))]
    assert infer_frequency(times).season == 43
    assert get_next_times(times[:-43], 43) == list(times[-43:])


def test_weekdays_without_values_are_left_out():
    days = pd.date_range("2024-01-01", periods=34)
    values = np.where(days.day_of_week == 6, np.nan, 1)
    frequency = infer_frequency(days, observed=np.isfinite(values))
    grid = resample_to_grid(days, values, frequency)
    assert (list(grid.ds), grid.absent, grid.repeated) == (list(days[days.day_of_week < 6]), 0, 0)
    assert frequency.get_next_times(days[-1], 1)[0] == pd.Timestamp("2024-02-05")


@pytest.mark.parametrize("seed", range(10))
def test_random_gaps_close_no_hours(seed):
    times = pd.date_range("2024-01-01", periods=24 * 21, freq="h")
    assert infer_frequency(times[np.random.default_rng(seed).random(len(times)) > 0.3]).open_slots == ()


@pytest.mark.parametrize("days", [(1, 6, 11, 16, 21, 26), (1, 8, 15, 22), (1, 11, 21), (5, 10, 15, 20, 25, 31)])
def test_fixed_days_of_the_month_keep_their_dates(days):
    months = pd.date_range("2021-01", periods=8, freq="MS")
    times = [month.replace(day=min(day, month.days_in_month)) for month in months for day in days]
    assert get_next_times(times[: -len(days)], len(days)) == times[-len(days) :]


@pytest.mark.parametrize(
    ("ds", "expected"),
    [
        ([202210, 202211, 202212], "2023-01-01"),
        ([20240329, 20240330, 20240331], "2024-04-01"),
        ([2024033121, 2024033122, 2024033123], "2024-04-01"),
        ([202250, 202251, 202252], "2023-01-02"),
        ([2020, 2021, 2022], 2023),
        ([200098, 200099, 200100], 200101),
    ],
)
def test_integer_dates_follow_the_calendar(ds, expected):
    assert get_next_times(ds, 1) == [pd.Timestamp(expected) if isinstance(expected, str) else expected]


def test_integer_dates_stay_steps_under_a_step_frequency():
    assert get_next_times([202211, 202212], 1, freq="1") == [202213]
