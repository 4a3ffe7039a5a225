"""Published files, which stay out of the repository. FASTRNN_SAMPLES names their directory."""

import os
from pathlib import Path

import pandas as pd
import pytest

from fastrnn.forecast.reading import ReadOptions, read_series

SAMPLES = os.environ.get("FASTRNN_SAMPLES")
pytestmark = pytest.mark.skipif(not SAMPLES, reason="FASTRNN_SAMPLES is not set")

# file, whether the target needs --target, target, rows, missing cells, last value, next timestamp
FILES = [
    ("monthly_temperature_1900_2018.csv", False, "column 2", 1413, 0, 5.6, "2018-02"),
    ("jma_daily_tokyo_2006_2016.csv", False, "平均気温(℃)", 4018, 0, 6.3, "2017-01-01"),
    ("jma_monthly_asahikawa.csv", True, "平均気温(℃)", 8, 0, 12.4, "2021-06"),
    ("jma_hourly_asahikawa.csv", True, "気温(℃)", 5112, 1, 2.7, "2021-05-02 01:00"),
    ("jma_hourly_two_stations.csv", True, "札幌 気温(℃)", 2736, 0, 20.0, "2021-07-02 01:00"),
    ("jma_hourly_split_date.csv", True, "気温(℃)", 5112, 1, 2.7, "2021-05-02 01:00"),
    ("nottingham_monthly_mean_temp.csv", False, "Temperature", 240, 0, 37.8, "1940-01"),
    ("sunspots_monthly.csv", False, "Sunspots", 2820, 0, 33.4, "1984-01"),
    ("shampoo.csv", False, "Sales", 36, 0, 646.9, 37),
    ("airline_datamarket_footer.csv", False, "NoOfPassengers", 144, 0, 432, "1961-01"),
    ("melbourne_datamarket_semicolon.csv", True, "column 2", 3650, 3, 13.0, "1991-01-01"),
    ("gistemp_wide.csv", False, "Jan to Dec", 1680, 3, 0.9, "2019-10"),
    ("noaa_global_anomaly_yyyymm.csv", False, "Value", 1653, 0, 0.78, "2017-10"),
    ("co2_mauna_loa.csv", True, "average", 768, 0, 419.28, "2022-03"),
    ("dwd_goettingen_monthly.txt", True, "MO_TT", 1932, 0, 3.78, "2018-01"),
    ("dwd_goettingen_monthly.txt", True, "MO_TX", 1932, 354, 5.89, "2018-01"),
    ("fred_dgs10_dot.csv", False, "DGS10", 14883, 637, 2.75, "2019-01-18"),
    ("eia_gasoline_weekly_desc.csv", False, "Gasoline", 1578, 0, 8864, "2021-05-07"),
    ("airquality_mac_cr.csv", True, "CO(GT)", 9357, 1683, 2.2, "2005-04-04 15:00"),
    ("nab_machine_temperature.csv", False, "value", 22695, 0, 96.90386085, "2014-02-19 15:30"),
    ("airlines_datecells.xlsx", False, "Passengers", 96, 0, 306, "2003-01"),
]


@pytest.mark.parametrize(("name", "needs_target", "target", "rows", "missing", "last", "next_time"), FILES)
def test_real_file(name, needs_target, target, rows, missing, last, next_time):
    frame, report = read_series(Path(SAMPLES, name), ReadOptions(target=target if needs_target else None))
    assert needs_target or report.target == target
    assert (report.rows, sum(report.missing.values())) == (rows, missing)
    assert report.last_value == frame["y"].iloc[-1] == last
    expected = next_time if isinstance(next_time, int) else pd.Timestamp(next_time)
    assert report.frequency.get_next_times(frame["ds"].iloc[-1], 1)[0] == expected


MONTHLY_SUMS = {"frequency": "MS", "repeats": "sum"}
# file, options, series, last value, next time
LAYOUTS = [
    ("worldbank.csv", {}, 239, 14196912534.6337, "2015"),
    ("eurostat.csv", {}, 607, None, "2020-10"),
    ("abs_births.csv", {}, 9, 150, "2023-01"),
    ("abs_cpi.xlsx", {"target": "Index Numbers ; All groups CPI ; Sydney ;"}, 1, 116.8, "2020-12"),
    ("abs_vehicles.xls", {"target": "A367169W"}, 1, 36748, "2018-01"),
    ("otexts.csv", MONTHLY_SUMS, 1, None, "2022-04"),
    ("m5_long.csv", MONTHLY_SUMS, 8, None, "2016-06"),
    ("supermarket.csv", {"target": "Total", "id": "Branch", "frequency": "D", "repeats": "sum"}, 3, None, "2019-03-31"),
    ("pedestrians.csv", {}, 1, 24572, "2021-07-01"),
]


@pytest.mark.parametrize(("name", "options", "series_count", "last", "next_time"), LAYOUTS)
def test_real_layout(name, options, series_count, last, next_time):
    frame, report = read_series(Path(SAMPLES, "layouts", name), ReadOptions(**options))
    assert report.series == series_count
    assert last in (None, report.last_value)
    assert report.frequency.get_next_times(frame["ds"].max(), 1)[0] == pd.Timestamp(next_time)
