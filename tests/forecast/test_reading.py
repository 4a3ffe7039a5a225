import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fastrnn.forecast.reading import ReadError, ReadOptions, cells, read_series

DAYS = pd.date_range("2020-01-20", periods=30)
MONTHS = pd.date_range("2018-01", periods=30, freq="MS")
HOURS = pd.date_range("2020-01-30", periods=30, freq="h")
VALUES = [round(1500 * np.sin(step) + 400.25, 2) for step in range(30)]
SWAP_MARKS = str.maketrans(",.", ".,")


def make_table(row="{t:%Y-%m-%d},{v}", header="date,sales", timestamps=DAYS, values=VALUES):
    rows = [row.format(t=t, v=v, n=n) for n, (t, v) in enumerate(zip(timestamps, values, strict=True), 1)]
    return "\n".join([header] * bool(header) + rows) + "\n"


def read_text(text, **options):
    return read_series(text.encode() if isinstance(text, str) else text, ReadOptions(**options))


def assert_series(text, timestamps=DAYS, values=VALUES, **options):
    frame, report = read_text(text, **options)
    assert list(frame["ds"]) == list(timestamps)
    np.testing.assert_array_equal(frame["y"], values)
    return report


def replace_cells(cell, rows=(5,), values=VALUES):
    return [cell if row in rows else value for row, value in enumerate(values)]


LAYOUTS = {
    "clean": make_table(),
    "old line ends": make_table().replace("\n", "\r"),
    "utf-16 with tabs": make_table().replace(",", "\t").encode("utf-16"),
    "byte-order mark": make_table().encode("utf-8-sig"),
    "aligned with spaces": "# by day\n" + make_table("  {t:%Y-%m-%d} {v:10}", "# date sales"),
    "title and footer": "Sales, by day\n\n" + make_table() + "\nTotal,5\nSource: shop 12, 2020\n",
    "export details": "Exported,2021-05-05\nRows,30\n\n" + make_table(),
    "details like data": "Report,Shop\n2021-05-05,30\n\n" + make_table(),
    "units": make_table(header="date,sales\n,(kg)"),
    "groups": make_table(header="When,What\ndate,sales"),
    "joined files": make_table(timestamps=DAYS[:9], values=VALUES[:9])
    + make_table(timestamps=DAYS[9:], values=VALUES[9:]),
    "subtotals": make_table().replace("2020-02-01", "Total 2020,5\n2020-02-01"),
    "newest first": make_table(timestamps=DAYS[::-1], values=VALUES[::-1]),
    "row counter": make_table("{n},{t:%Y-%m-%d},{v}", ",date,sales"),
    "row names": make_table("{n},{t:%Y-%m-%d},{v}"),
    "remarks": make_table('{v},"a,\nb",{t:%Y-%m-%d}', "sales,remark,date"),
    "decimal commas": make_table("{t:%Y-%m-%d};{v:,} €", "date;sales").translate(SWAP_MARKS),
    "dollars": make_table('{t:%Y-%m-%d},"${v:,}"'),
    "accounting negatives": make_table(values=[f"({-v})" if v < 0 else v for v in VALUES]),
    "split date": make_table("{t.day},{t:%b},{t.year},{v}", "Day,Month,Year,sales"),
    "day of the year": make_table("{t.year},{t.day_of_year},{v}", "YEAR,DOY,sales"),
    "spreadsheet days": make_table(timestamps=range(43850, 43880), row="{t},{v}"),
    "unix time": make_table(timestamps=[int(day.timestamp()) for day in DAYS], row="{t},{v}"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    assert assert_series(LAYOUTS[layout]).target == "sales"


@pytest.mark.parametrize(
    ("timestamps", "date_format"),
    [
        *(
            (DAYS, s)
            for s in ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y%m%d", "%d-%b-%y", "%A, %B %d, %Y", "%Y年%m月%d日"]
        ),
        *((MONTHS, s) for s in ["%d/%m/%Y", "%m/%d/%Y", "%Y%m", "%b-%y", "%B %Y", "%m/%Y", "%YM%m", "%Y.%m"]),
        *((HOURS, s) for s in ["%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%Y%m%d%H", "%Y-%m-%dT%H:%M:%S.000"]),
        (pd.date_range("1940", periods=30, freq="37MS"), "%b %Y"),
        (pd.date_range("1960", periods=30, freq="YS"), "%b-%y"),
        (pd.date_range("1749", periods=30, freq="YS"), "%Y"),
        (pd.date_range("2020-10-05", periods=30, freq="W-MON"), "%G-W%V"),
    ],
)
@pytest.mark.parametrize("header", ["date,sales", ""])
def test_date_formats(timestamps, date_format, header):
    assert_series(make_table(f'"{{t:{date_format}}}",{{v}}', header, timestamps), timestamps)


@pytest.mark.parametrize(
    ("row", "header", "timestamps"),
    [
        ("{t:%Y-%m-%d},{t:%H:%M},{v}", "Date,Time,sales", HOURS),
        ("{t:%Y-%m-%d},{t.hour},{v}", "Date,Hour,sales", HOURS),
        ("{t:%Y%m%d},{t:%H:%M},{v}", "Date,Time,sales", HOURS),
        ("{t:%G},W{t:%V},{v}", "Year,Week,sales", pd.date_range("2020-10-05", periods=30, freq="W-MON")),
        ("{t.year},{t.month},{v}", "", MONTHS),
        ("{t.year},M{t:%m},{v}", "Year,Period,sales", MONTHS),
        ("{t.year} Q{t.quarter},{v}", "when,sales", pd.date_range("2001", periods=30, freq="QS")),
        ("{t.year},Q{t.quarter},{v}", "year,quarter,sales", pd.date_range("2001", periods=30, freq="QS")),
        ("{t},{v}", "date,sales", pd.date_range("2021-10-30 12:00", periods=30, freq="h", tz="Europe/Berlin")),
        ("{t},{v}", "step,sales", range(0, 300, 10)),
        ("{v}", "sales", range(1, 31)),
    ],
)
def test_time_columns(row, header, timestamps):
    assert_series(make_table(row, header, timestamps), timestamps)


def test_day_first_by_spacing_or_by_option():
    days = pd.date_range("2020-04-01", "2020-10-01")
    frame, report = read_text(make_table("{t:%d-%m-%Y},{n}", timestamps=days, values=days))
    assert report.frequency.get_next_times(frame["ds"].iloc[-1], 1)[0] == pd.Timestamp("2020-10-02")
    year = make_table("{t:%d/%m/%Y},{v}", timestamps=MONTHS[:12], values=VALUES[:12])
    with pytest.raises(ReadError, match="--date-order"):
        read_text(year)
    assert_series(year, MONTHS[:12], VALUES[:12], date_order="dmy")
    assert_series(year, MONTHS[:12], VALUES[:12], date_format="%d/%m/%Y")


def test_a_column_per_month():
    cells_by_year = np.array(VALUES + ["***"] * 6, object).reshape(3, 12)
    rows = [",".join(map(str, [2018 + year, *row, 1.5])) for year, row in enumerate(cells_by_year)]
    report = assert_series("\n".join([",".join(["Year", *MONTHS[:12].strftime("%b"), "All"]), *rows]), MONTHS)
    assert (report.target, report.missing) == ("Jan to Dec", {"***": 6})


@pytest.mark.parametrize("corner", ["Month", ""])
@pytest.mark.parametrize("start", ["2018-01", "2018-04"])
@pytest.mark.parametrize("transposed", [False, True])
def test_years_by_months_run_in_the_order_written(corner, start, transposed):
    months = pd.date_range(start, periods=30, freq="MS")
    grid = pd.DataFrame(np.reshape(VALUES + [np.nan] * 6, (3, 12)), [2018, 2019, 2020], months[:12].strftime("%b"))
    text = grid.T.to_csv(index_label=corner) if transposed else grid.to_csv()
    assert bool(assert_series(text, months).notes) == (start == "2018-04")


@pytest.mark.parametrize("start", ["2018-01", "2018-04"])
def test_blank_year_cells_are_forward_filled(start):
    months = pd.date_range(start, periods=30, freq="MS")
    rows = [f"{'' if n % 12 else t.year},{t:%B},{VALUES[n]}" for n, t in enumerate(months)]
    assert_series("\n".join(["Year,Month,sales", *rows]), months)


def test_a_few_labels_like_months_name_series():
    rows = [f"{year},M{machine},{year % 7}" for year in range(2000, 2020) for machine in range(1, 5)]
    assert read_text("\n".join(["Year,Machine,output", *rows]))[1].series == 4


@pytest.mark.parametrize("count", [12, 30])
def test_fiscal_years_are_not_months(count):
    years = pd.date_range("2000", periods=count, freq="YS")
    assert_series(make_table("{t.year}/{n:02},{v}", timestamps=years, values=VALUES[:count]), years, VALUES[:count])


@pytest.mark.parametrize(
    ("cell", "value"), [("1.200,-", 1200), ("12,-- €", 12), ("-12,-", -12), ("12,50-", -12.5), ("$ -", 0), ("- €", 0)]
)
def test_dashes_in_amounts(cell, value):
    text = make_table("{t:%Y-%m-%d};{v}", "date;sales", values=replace_cells(cell, range(5), ["1,5"] * 30))
    assert_series(text, values=replace_cells(value, range(5), [1.5] * 30))


def test_two_stations_with_quality_columns():
    text = make_table("{t:%Y/%m/%d},1{n}.5,8,{v},8", ",北,北,南,南\n年月日,気温,気温,気温,気温\n,,品質,,品質").encode(
        "cp932"
    )
    assert assert_series(text, target="南 気温", encoding="cp932").candidates == ["北 気温"]


@pytest.mark.parametrize("sentinel", ["", "NA", ".", "#DIV/0!", "closed", "inf", "?0.2", "-9999"])
def test_missing_cells_are_counted(sentinel):
    report = assert_series(make_table(values=replace_cells(sentinel)), values=replace_cells(np.nan))
    assert (report.missing, report.observed, report.rows) == ({sentinel: 1}, 29, 30)


def test_an_empty_line_in_a_single_column_is_a_missing_value():
    assert_series(make_table("{v}", "sales", values=replace_cells("")), range(1, 31), replace_cells(np.nan))


def test_repeated_outlier_needs_a_flag_or_a_second_column():
    values = replace_cells(-200, (4, 9), range(30))
    gapped = replace_cells(np.nan, (4, 9), range(30))
    with pytest.raises(ReadError, match=r"--missing=-200.*--keep=-200"):
        read_text(make_table(values=values))
    assert_series(make_table(values=values), values=gapped, missing=["-200.0"])
    assert_series(make_table(values=values), values=values, keep=["-200"])
    assert_series(make_table("{t:%Y-%m-%d},{v},{v}", "date,a,b", values=values), values=gapped, target="b")


@pytest.mark.parametrize("values", [[0, 0, 10] * 10, [0, 0, 999] * 10, [7] * 30, replace_cells(50000, values=[0] * 30)])
def test_spikes_are_values(values):
    assert_series(make_table(values=values), values=values)


def test_long_file_with_inputs_known_ahead():
    text = "date,shop,sales,price\n" + "".join(
        f"2020-01-0{day},{shop},{day * 10 if day < 4 else ''},{day if day < 5 else ''}\n"
        for day in (1, 3, 2, 4, 5)
        for shop in ("north", "007")
    )
    frame, report = read_text(text, inputs=["Price"], id="shop")
    assert frame["unique_id"].tolist() == ["north"] * 4 + ["007"] * 4
    np.testing.assert_array_equal(frame[["y", "price"]], [[10, 1], [20, 2], [30, 3], [np.nan, 4]] * 2)
    assert (report.series, report.future_rows, report.end) == (2, 2, "2020-01-03")
    assert read_text(text, target="sales")[1].id == "shop"


def test_report_is_plain_json_without_control_characters():
    text = "\x1b[2JTitle\n" + make_table(
        header="date,\x1b[31msales", timestamps=DAYS[[0, *range(28), 29]], values=[VALUES[0], *VALUES[:28], VALUES[-1]]
    )
    _, report = read_text(text)
    record = json.loads(json.dumps(report.to_dict()))
    assert (record["absent"], record["repeated"], record["last_value"]) == (1, 1, VALUES[-1])
    assert record["skipped"] == ["line 1: [2JTitle"]
    assert "2020-01-20 to 2020-02-18" in str(report)
    assert "\x1b" not in str(report)


def test_sheet_selection():
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["About this file"])
    for name, factor in (("first", 1), ("second", 2)):
        sheet = book.create_sheet(name)
        for row in [["Title"], [], ["date", "sales"], *zip(DAYS, np.multiply(VALUES, factor), strict=True)]:
            sheet.append(row)
    book.save(file)
    assert "--sheet" in assert_series(file.getvalue()).notes[0]
    assert_series(file.getvalue(), values=np.multiply(VALUES, 2), sheet="second")
    with pytest.raises(ReadError, match="'first', 'second'"):
        read_text(file.getvalue(), sheet="third")


INVALID_INPUTS = {
    "empty": (b"", {}, "empty"),
    "binary": (np.random.default_rng(0).bytes(3000), {}, "binary"),
    "zeros": (bytes(500), {}, "binary"),
    "broken workbook": (b"PK\x03\x04 cut short", {}, "xlsx"),
    "header only": ("date,sales\n", {}, "no rows"),
    "one row": ("date,sales\n2020-01-01,5\n", {}, "too short"),
    "two candidates": (make_table("{t},{v},{v}", "date,a,b"), {}, "--target from 'a', 'b'"),
    "unknown column": (make_table(), {"target": "profit"}, "--target 'profit'"),
    "thousands or decimals": (make_table("{t};1.{n:03}", "date;sales"), {}, "--decimal"),
    "mixed marks": (make_table(values=replace_cells('"1,5"', range(5))), {}, "--decimal"),
    "unquoted thousands": (make_table("{t},{v:,}"), {}, "beyond the header"),
    "unquoted thousands throughout": (
        make_table("{t},1,{n:03}"),
        {"target": "sales"},
        "beyond the header.*--separator",
    ),
    "days without a year": (
        make_table("{t:%m/%d},{v}", timestamps=pd.date_range("2021-01-02", periods=60), values=range(60)),
        {},
        "without its year",
    ),
    "open quote": (make_table(values=replace_cells('"5')), {}, "line 7.*quote"),
    "impossible date": (make_table() + "2020-02-31,5\n", {}, "line 32"),
    "mistyped last date": (make_table() + "2020-02-1o,5\n", {}, "line 32"),
    "mistyped first date": (make_table().replace("2020-01-20", "x2020-01-20"), {}, "line 2"),
    "mistyped year": (make_table() + "2022-02-19,5\n", {}, "far from all other times"),
    "absurd span": (make_table(), {"frequency": "ms"}, "limit"),
    "unknown dates": (make_table("{n} tammikuuta,{v}", "pvm,sales"), {}, "--date-format"),
    "packed dates": (make_table("{t:%d%m%y},{v}"), {}, "--date-format"),
    "one column or two": (make_table("{n},5", "sales"), {}, "--separator"),
    "stacked series": (make_table() + make_table(values=range(30)), {}, "--id.*--repeats"),
    "wrong encoding": ("é," + make_table(), {"encoding": "ascii"}, "--encoding"),
    "wrong option": (make_table(), {"date_order": "ydm"}, "--date-order"),
}


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_names_the_cause(case):
    text, options, cause = INVALID_INPUTS[case]
    with pytest.raises(ReadError, match=cause) as error:
        read_text(text, **options)
    assert str(error.value).isprintable()


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_CELLS"])
def test_size_limits_are_enforced(limit, tmp_path, monkeypatch):
    path = tmp_path / "sales.csv"
    with pytest.raises(ReadError, match="cannot read"):
        read_series(path)
    path.write_text(make_table())
    assert read_series(path)[1].rows == 30
    monkeypatch.setattr(cells, limit, 50)
    with pytest.raises(ReadError, match="limit of 50"):
        read_series(path)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("row", ["{t:%d.%m.%Y};{n},5 €", "{t:%d.%m.%Y};£{n}.5"])
def test_currency_signs_survive_decoding(row, encoding):
    days, values = pd.date_range("2020", periods=30), np.arange(30) + 1.5
    report = assert_series(make_table(row, "Datum;Umsätze", days, values).encode(encoding), days, values)
    assert report.target == "Umsätze"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("row", ["{t:%Y-%m-%d};{n}", "{t:%d.%m.%Y};{n};north"])
def test_one_non_ascii_name_in_a_long_file_is_decoded(encoding, row):
    name = "日付別の売上"
    days, values = pd.date_range("2020", periods=1000), np.arange(1000) + 1
    text = make_table(row, f"date;{name}" + ";shop" * ("north" in row), days, values)
    assert assert_series(text.encode(encoding), days, values).target == name


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "Café"), ("cp1251", "Продажи"), ("cp949", "판매량")])
def test_an_estimated_encoding_is_reported_with_the_flag_that_overrides_it(encoding, name):
    days, values = pd.date_range("2020", periods=1000), np.arange(1000) + 1
    data = make_table("{t:%Y-%m-%d};{n}", f"date;{name}", days, values).encode(encoding)
    assert "--encoding" in str(assert_series(data, days, values))
    assert assert_series(data, days, values, encoding=encoding).target == name


def test_a_garbled_currency_sign_gives_an_error_that_names_the_flag():
    days, values = pd.date_range("2020", periods=400), np.arange(400) + 1.5
    data = make_table("{t:%d.%m.%Y};£{n}.5", "Datum;Umsätze", days, values).encode("cp1252")
    assert assert_series(data, days, values, encoding="cp1252").target == "Umsätze"
    with pytest.raises(ReadError, match="--encoding"):
        assert_series(data, days, values, encoding="cp1251")
