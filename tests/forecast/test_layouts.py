"""Wide tables, several ids, fiscal years, units, time zones and binary formats."""

import io
import sys

import numpy as np
import pandas as pd
import pytest

from fastrnn.forecast.reading import ReadError, ReadOptions, read_series

DAYS = pd.date_range("2024-01-01", periods=31)
MONTHS = pd.date_range("2019-07", periods=36, freq="MS")
YEARS = pd.date_range("2000", periods=12, freq="YS")


def read_table(table, **options):
    content = table if isinstance(table, bytes) else pd.DataFrame(table).to_csv(index=False).encode()
    return read_series(content, ReadOptions(**options))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        *((YEARS.strftime(layout), YEARS) for layout in ["%Y", "X%Y", "%Y [YR%Y]"]),
        *((MONTHS.strftime(layout), MONTHS) for layout in ["%Y-%m", "%b-%y", "%YM%m", "%Y%m"]),
        *((DAYS.strftime(layout), DAYS) for layout in ["%Y-%m-%d", "%m/%d/%y"]),
        (YEARS.strftime("%Y")[::-1], YEARS[::-1]),
        ([f"d_{step}" for step in range(1, 21)], range(1, 21)),
    ],
)
@pytest.mark.parametrize("keys", [{"name": ["north", "south", "east"]}, {"code": [31, 17, 22]}])
def test_column_per_date_gives_a_series_per_row(labels, expected, keys):
    values = np.random.default_rng(0).integers(0, 2, (3, len(labels)))
    frame, _ = read_table(keys | dict(zip(labels, values.T, strict=True)) | {"Total": values.sum(1)})
    table = frame.pivot(index="unique_id", columns="ds", values="y")
    assert table.shape == values.shape
    np.testing.assert_array_equal(table.loc[list(map(str, *keys.values())), list(expected)], values)


def test_word_in_the_first_cell_of_a_wide_table_is_a_missing_value():
    table = {"name": ["a", "b"]} | {str(year): ["suppressed" if year == 2000 else 1, 2] for year in YEARS.year}
    assert read_table(table)[0].groupby("unique_id").size().to_dict() == {"a": 11, "b": 12}


def test_months_down_and_years_across_with_total_rows():
    rows = [(state, month) for state in ("AUS", "NSW") for month in ["Total", *MONTHS[6:18].strftime("%B")]]
    table = pd.DataFrame(rows, columns=["State", "When"]).assign(**{str(year): range(26) for year in (2020, 2021)})
    frame, report = read_table(table)
    assert frame["y"].tolist() == [*range(1, 13)] * 2 + [*range(14, 26)] * 2
    assert (report.id, report.start, report.end) == ("State", "2020-01-01", "2021-12-01")


@pytest.mark.parametrize("options", [{}, {"id": ["store", "item"]}])
def test_several_columns_identify_a_series(options):
    rows = [(day, "kg", store, item, store * item) for day in DAYS for store in (1, 2) for item in (10, 11)]
    frame, _ = read_table(pd.DataFrame(rows, columns=["date", "unit", "store", "item", "sales"]), **options)
    assert frame.groupby("unique_id")["y"].mean().to_dict() == {"1 | 10": 10, "1 | 11": 11, "2 | 10": 20, "2 | 11": 22}


def test_labels_of_transactions_are_not_ids():
    rng = np.random.default_rng(0)
    labels = {name: rng.choice(list("abcdef"), 200) for name in ("city", "line", "payment", "clerk")}
    with pytest.raises(ReadError, match="--repeats"):
        read_table({"date": rng.choice(DAYS, 200), **labels, "total": rng.random(200)})


FISCAL_YEARS = MONTHS.year + (MONTHS.month > 6)
FISCAL_MONTHS = (MONTHS.month - 7) % 12 + 1
SPANS = [f"{year - 1}/{year % 100}" for year in FISCAL_YEARS]


@pytest.mark.parametrize(
    ("columns", "rule"),
    [
        ({"Year ending June": FISCAL_YEARS, "Month": MONTHS.strftime("%b")}, None),
        ({"Year ended 30 June": FISCAL_YEARS, "Month": MONTHS.month}, None),
        ({"Year starting July": FISCAL_YEARS - 1, "Month": MONTHS.strftime("%B")}, None),
        ({"Year": SPANS, "Month": MONTHS.strftime("%b")}, None),
        ({"Fiscal Year": FISCAL_YEARS, "Month": MONTHS.strftime("%b")}, "end-jun"),
        ({"FY": FISCAL_YEARS - 1, "Fiscal Period": FISCAL_MONTHS}, "start-july"),
        ({"when": [f"FY{y % 100} P{p:02}" for y, p in zip(FISCAL_YEARS, FISCAL_MONTHS, strict=True)]}, "end-jun"),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_fiscal_months(columns, rule, direction):
    table = pd.DataFrame(columns | {"sales": np.arange(36) + 0.5})[::direction]
    frame, _ = read_table(table, fiscal_year=rule)
    assert (list(frame["ds"]), list(frame["y"])) == (list(MONTHS), list(np.arange(36) + 0.5))
    if rule:
        with pytest.raises(ReadError, match="--fiscal-year"):
            read_table(table)


@pytest.mark.parametrize("label", ["FY{y} Q{q}", "Q{q} FY20{y}", "FY{y}Q{q}", "{q}QFY{y}", "20{p}/{y} Q{q}"])
def test_fiscal_quarters(label):
    table = {"quarter": [label.format(y=y, p=y - 1, q=q) for y in (20, 21, 22) for q in (1, 2, 3, 4)], "sales": 5}
    with pytest.raises(ReadError, match="--fiscal-year"):
        read_table(table)
    assert list(read_table(table, fiscal_year="end-jun")[0]["ds"]) == list(MONTHS[::3])


def test_fiscal_years_by_months():
    table = {"Year ending June": [2020, 2021, 2022]} | {f"{month:%b}": 1 for month in MONTHS[:12]}
    assert list(read_table(table)[0]["ds"]) == list(MONTHS)


@pytest.mark.parametrize("layout", ["%d-%b", "%m/%d", "%d.%m.", "%b %d"])
@pytest.mark.parametrize("days", [DAYS, pd.date_range("2023-12-01", periods=120), pd.date_range("2023", periods=365)])
def test_days_without_a_year_need_the_year(layout, days):
    table = {"date": days.strftime(layout), "sales": 1}
    with pytest.raises(ReadError, match="--year"):
        read_table(table)
    assert list(read_table(table, year=days[0].year)[0]["ds"]) == list(days)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["950", "1.2K", "1.1k", "3M", "2bn"], [950, 1200, 1100, 3e6, 2e9]),
        (["1.2M", "1.3M", "0"], [1.2e6, 1.3e6, 0]),
        (["£1.2m", "£1.3m", "(£5m)"], [1.2e6, 1.3e6, -5e6]),
        (["1,5 Mio. €", "1,25 Mio. €", "800 €"], [1.5e6, 1.25e6, 800]),
        (["12.1 kWh", "0", "3kWh"], [12.1, 0, 3]),
        (["1.2 m", "1.3 m", "2 m"], [1.2, 1.3, 2]),
        (["1.2 m"] * 11 + ["2"], [1.2] * 11 + [2]),
        (["950 K"] * 11 + ["1.2 M"], [950e3] * 11 + [1.2e6]),
        (["1.2 K"] * 11 + ["950"], [1200] * 11 + [950]),
        (["1.2m"] * 11 + ["950k"], [1.2e6] * 11 + [950e3]),
        (["290.1 K", "291 K", "289 K"], [290.1, 291, 289]),
        (["-3 °C", "4.5 °C", "2 ℃"], [-3, 4.5, 2]),
        (["5 m³", "7 m³", "1,200.5 m³"], [5, 7, 1200.5]),
        (["2 units", "1 unit", "3 units"], [2, 1, 3]),
        (["<1", "4", "< 0.5"], [0.5, 4, 0.25]),
    ],
)
@pytest.mark.parametrize("has_dates", [True, False])
def test_units_and_multipliers(cells, expected, has_dates):
    table = ({"date": pd.date_range("2024", periods=6 * len(cells))} if has_dates else {}) | {"use": cells * 6}
    assert read_table(table, separator=",")[0]["y"].tolist() == expected * 6


def test_mixed_units_are_an_error():
    with pytest.raises(ReadError, match="'2 MWh'"):
        read_table({"date": DAYS[:30], "use": ["900 kWh", "950 kWh", "2 MWh"] * 10})


def test_mixed_currencies_are_an_error_only_within_a_series():
    table = {"date": DAYS.repeat(2), "shop": ["a", "b"] * 31, "sales": ["$5", "6 €"] * 30 + ["7", "8"]}
    assert read_table(table)[0]["y"].tolist() == [5] * 30 + [7] + [6] * 30 + [8]
    with pytest.raises(ReadError, match=r"'6 €'.*line 3, is not in \$"):
        read_table(table, repeats="sum")


def test_recurring_nines_need_a_flag():
    table = {"date": DAYS[:30], "revenue": [0, 149, 999, 199, 299] * 6}
    with pytest.raises(ReadError, match=r"--missing=999.*--keep=999"):
        read_table(table)
    assert read_table(table, keep="999")[0]["y"].tolist() == table["revenue"]


def test_possible_refund_needs_a_flag():
    with pytest.raises(ReadError, match="--keep=-99"):
        read_table({"date": DAYS[:4], "revenue": [99, -99, 49, 20]})


def test_trailing_accounting_dashes_need_a_flag():
    table = {"month": MONTHS, "revenue": ["$0"] + ["$50"] * 30 + ["$ -"] * 5}
    with pytest.raises(ReadError, match=r"--missing='\$ -'.*--keep=0"):
        read_table(table)
    assert read_table(table, missing="$ -")[0]["y"].tolist() == [0] + [50] * 30
    assert read_table(table, keep="0")[0]["y"].tolist() == [0] + [50] * 30 + [0] * 5


def test_trailing_zeros_need_a_flag_only_in_the_future():
    sales = [50] * 31 + [0] * 5
    assert read_table({"month": MONTHS, "sales": sales})[0]["y"].tolist() == sales
    with pytest.raises(ReadError, match="--missing='0'"):
        read_table({"month": MONTHS + pd.DateOffset(years=150), "sales": sales})


def test_codes_shaped_like_dates_are_not_the_time():
    table = {"Invoice ID": [f"{150 + n}-51-{5717 + n}" for n in range(31)], "Date": DAYS, "Total": 5}
    assert read_table(table)[1].time == ["Date"]


def test_target_is_found_under_several_header_rows():
    rows = "".join(f"{day:%F},50.5,{1000 + day.day}\n" for day in DAYS)
    frame, report = read_table(f"Price,Close,Volume\nTicker,XYZ,XYZ\nDate,,\n{rows}".encode(), target="Close")
    assert (report.time, report.target, set(frame["y"])) == (["Date"], "Close", {50.5})


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Australia/Sydney"])
def test_local_time_is_kept_across_clock_changes(zone):
    times = pd.date_range("2024-03-01", "2024-11-15", freq="h", tz=zone)
    frame, report = read_table({"time": times[:1200], "y": 1})
    result = [*frame["ds"], *report.frequency.get_next_times(frame["ds"].iloc[-1], len(times) - 1200)]
    assert [time.isoformat() for time in result] == [time.isoformat() for time in times]


def test_timezone_converts_utc_to_local_time():
    times = pd.date_range("2024-03-30", periods=48, freq="h", tz="Europe/Berlin")
    for cells in times.tz_convert("UTC"), [int(time.timestamp()) for time in times]:
        assert list(read_table({"time": cells, "y": 1}, timezone="Europe/Berlin")[0]["ds"].dt.hour) == list(times.hour)
    with pytest.raises(ReadError, match="--timezone"):
        read_table({"time": DAYS, "y": 1}, timezone="Europe/Berlin")


@pytest.mark.parametrize("engine", ["openpyxl", "odf", "parquet"])
def test_binary_formats(engine):
    table, file = pd.DataFrame({"date": DAYS, "y": [1.234, 987, np.nan] * 10 + [5]}), io.BytesIO()
    if engine == "parquet":
        table.set_index("date").to_parquet(file)
    else:
        with pd.ExcelWriter(file, engine=engine) as writer:
            index = pd.DataFrame({"Series": list("ABCDEFGHIJKL"), "Start": DAYS[0], "Rows": 72})
            index.to_excel(writer, sheet_name="A")
            table.to_excel(writer, sheet_name="B", index=False)
    frame, _ = read_table(file.getvalue())
    assert list(frame["ds"]) == list(DAYS)
    np.testing.assert_array_equal(frame["y"], table["y"])
    with pytest.raises(ReadError, match=r"not (a )?readable"):
        read_table(file.getvalue()[:600])


def test_parquet_without_pyarrow_names_the_extra(monkeypatch):
    content = pd.DataFrame({"y": [1, 2]}).to_parquet()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ReadError, match=r"fastrnn\[parquet\]"):
        read_table(content)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1252", "Zürich"), ("cp1251", "Выручка"), ("cp932", "平均気温(℃)"), ("cp1252", "Logroño"), ("utf-8", "Łódź")],
)
def test_text_after_many_ascii_rows_is_decoded(encoding, name):
    table = pd.DataFrame({"date": [*DAYS, *DAYS], "shop": ["north"] * 31 + [name] * 31, "y": 1})
    assert read_table(table.to_csv(index=False).encode(encoding))[0]["unique_id"].iloc[-1] == name


def test_full_width_digit_in_an_id_is_the_same_series():
    ids = ["\uff11", *["1"] * 30, *["\uff21"] * 31]
    frame, _ = read_table({"date": [*DAYS, *DAYS], "store": ids, "y": 1}, id="store")
    assert frame["unique_id"].value_counts().to_dict() == {"1": 31, "\uff21": 31}


def test_receipt_numbers_in_exponent_form_are_counted():
    receipts = [f"{number:.5E}" for number in range(123_456_789_000, 123_456_789_062)]
    frame, _ = read_table({"date": DAYS.repeat(2), "Receipt": receipts}, repeats="sum")
    assert list(frame["y"]) == [2] * 31


@pytest.mark.parametrize("index", [0, 7])
def test_marked_month_does_not_disable_fiscal_dates(index):
    def read_marked(markup, **options):
        months = [markup.format(name) if row == index else name for row, name in enumerate(MONTHS.strftime("%b"))]
        rows = [f"{year},{month},1" for year, month in zip(FISCAL_YEARS, months, strict=True)]
        return read_table("\n".join(["Fiscal Year,Month,sales", *rows]).encode(), **options)[0]

    for markup in "{}*", "**{}**", "{}\0":
        assert list(read_marked(markup, fiscal_year="end-jun")["ds"]) == list(MONTHS)
    for options in {}, {"fiscal_year": "end-jun"}:
        with pytest.raises(ReadError, match=f"line {index + 2}, is not a period of a --fiscal-year"):
            read_marked("{} (p)", **options)


def test_credit_mark_is_not_dropped_as_a_unit():
    with pytest.raises(ReadError):
        read_table({"date": DAYS[:30], "balance": ["100 CR", "90 CR", "50"] * 10})


def test_fiscal_year_is_found_in_a_long_title():
    table = pd.DataFrame({"Year": FISCAL_YEARS, "Month": MONTHS.strftime("%b"), "sales": 1})
    title = "Spend in March and other months for each year ending June (thousands of dollars; unaudited)\n\n"
    assert list(read_table((title + table.to_csv(index=False)).encode())[0]["ds"]) == list(MONTHS)


def test_id_that_starts_with_a_hash_is_not_a_comment():
    assert read_table({"sku": ["A1", "#B2"] * 31, "date": DAYS.repeat(2), "sales": 1})[1].series == 2


@pytest.mark.parametrize(("name", "candidates"), [("Cappuccino", ["Cappuccino"]), ("SlipNo", []), ("Beleg-Nr.", [])])
def test_only_serial_numbers_are_excluded_as_targets(name, candidates):
    assert read_table({"date": DAYS, name: range(100, 193, 3), "y": 2.5})[1].candidates == candidates
