"""Turn a text file, a workbook or a Parquet file into rows of text cells."""

import csv
import io
import os
import re
import zipfile
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import chardet
import python_calamine as calamine

from fastrnn.forecast.reading.options import ReadError, ReadOptions, format_names
from fastrnn.forecast.reading.patterns import classify_cell
from fastrnn.forecast.reading.report import ReadReport

MAX_BYTES = 500_000_000
MAX_CELLS = 30_000_000
# A table gives chardet little evidence, so it chooses among common encodings.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += ["cp1252", "cp1251", "cp932", "cp949", "gb18030"]
_detect_encoding = partial(chardet.detect, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS)
_SEPARATORS = "\t;|, "  # the later ones also occur inside numbers and dates
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# A spreadsheet's "#N/A" and an id such as "#12" or "#B2" are data.
COMMENT = re.compile(r"#(?![A-Za-z-]*\d|N/A|[A-Z/0]+[!?])|//|```")
_make_reader = partial(csv.reader, skipinitialspace=True)

Row = tuple[str, ...]


class Cells(NamedTuple):
    """Rows without trailing blank cells, the line on which each ends, and the separator ("" for a workbook)."""

    rows: list[Row]
    lines: list[int]
    separator: str


def read_cells(source: bytes | str | os.PathLike[str], options: ReadOptions, report: ReadReport) -> Cells:
    """Load a file, or its bytes, and split it into cells."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            check_size(len(data := file.read(MAX_BYTES + 1)), "bytes")
    except OSError as error:
        raise ReadError(f"cannot read {error.filename!r}: {error.strerror}") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):  # a zip archive or an OLE file
        rows = _read_workbook_rows(data, options, report)
    elif data.startswith(b"PAR1") and b"\0" in data[:100]:
        rows, report.source = _read_parquet_rows(data), "Parquet"
    else:
        return _read_text_cells(data, options, report)
    return Cells(rows, list(range(1, len(rows) + 1)), "")


def sample_evenly(items: Any, count: int = 200) -> Any:
    """Sample a sequence from end to end. The stride is odd, so that alternating rows are both sampled."""
    return items[:: len(items) // count | 1]


def check_size(count: int, unit: str = "cells") -> None:
    """Reject a file whose `count` of "cells" or "bytes" would not fit in memory."""
    if count > (limit := MAX_CELLS if unit == "cells" else MAX_BYTES):
        raise ReadError(f"the file holds more than the limit of {limit:,} {unit}; keep only the columns you need")


def _read_text_cells(data: bytes, options: ReadOptions, report: ReadReport) -> Cells:
    if not (encoding := options.encoding or _detect_encoding(data)["encoding"]):
        raise ReadError("the file is binary; expected text, .xlsx, .xls, .ods or Parquet (for text, give --encoding)")
    try:
        text = data.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise ReadError(f"the file is not {encoding} text ({error}); give the right --encoding") from error
    check_size(max(text.count("\n"), text.count("\r")))
    lines = [line.strip(" \n\x1a\ufeff") + "\n" for line in io.StringIO(text.replace("\0", ""), newline=None)]
    separator = _SEPARATOR_NAMES.get(options.separator or "", options.separator) or _find_separator(lines)
    if len(separator) != 1 or separator in '"\r\n':
        raise ReadError(f"--separator is {separator!r}; expected one character, 'tab' or 'space'")
    check_size(len(lines) + (len(text) // 8 if separator == " " else text.count(separator)))
    report.source = f"{encoding} text, separator {separator!r}"
    if not (options.encoding or text.isascii() or encoding.lower().startswith("utf")):
        report.notes.append(f"the encoding {encoding} is an estimate; if names are garbled, give --encoding")

    reader = _make_reader((line.replace('"', "") if line[0] == "#" else line for line in lines), delimiter=separator)
    cells, done = Cells([], [], separator), 0
    try:
        for fields in reader:
            # A quoted cell may hold line breaks, but not what looks like further rows.
            if reader.line_num > done + 1 and re.search(rf"\n\d.*{re.escape(separator)}", "".join(fields)):
                raise csv.Error("a quote is not closed")
            cells.rows.append(_strip_row(fields))
            cells.lines.append(done := reader.line_num)
    except csv.Error as error:
        raise ReadError(f"line {done + 1} is not a row of a table: {error}") from error
    return cells


def _find_separator(lines: list[str]) -> str:
    """Take the first separator that splits most lines. csv.Sniffer fails on titles and takes decimal commas."""
    sample = [line[:10_000] for line in sample_evenly(lines) if re.search(r"\d", line) and not COMMENT.match(line)]
    for separator in _SEPARATORS:
        if sum(len(next(_make_reader([line], delimiter=separator))) > 1 for line in sample) > len(sample) / 2:
            return separator
    return ","


def _strip_row(fields: Sequence[str]) -> Row:
    row = [field.strip() for field in fields]
    while row and not row[-1]:
        row.pop()
    return tuple(row)


def _format_rows(rows: Iterable[Iterable[Any]]) -> list[Row]:
    """Format typed cells as text. A float gets no ".0", and never three decimals, which could be thousands."""

    def format_cell(value: Any) -> str:
        text = "" if value is None else str(value)
        return text.removesuffix(".0") + "0" * (text[-4:-3] == ".") if isinstance(value, float | Decimal) else text

    return [_strip_row([format_cell(value) for value in row]) for row in rows]


def _read_parquet_rows(data: bytes) -> list[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise ReadError("reading Parquet needs pyarrow: pip install 'fastrnn[parquet]'") from error
    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        check_size(file.metadata.num_rows * file.metadata.num_columns)
        table = file.read()
    except (ArrowException, OSError) as error:
        raise ReadError(f"the file is not readable Parquet: {error}") from error
    return _format_rows([table.column_names, *zip(*(column.to_pylist() for column in table.columns), strict=True)])


def _read_workbook_rows(data: bytes, options: ReadOptions, report: ReadReport) -> list[Row]:
    """Return the rows of `options.sheet`, or else of the first sheet that holds a series, or else of the fullest."""
    try:
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                check_size(sum(member.file_size for member in archive.infolist()), "bytes")
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
        chosen = [name for index, name in enumerate(names, 1) if options.sheet in (None, name, str(index))]
        if not chosen:
            raise ReadError(f"--sheet {options.sheet!r} is not in the workbook, which has {format_names(names)}")
        candidates = []
        for name in sorted(chosen, key=lambda name: name != options.sheet):
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            check_size((sheet.total_height + 1) * (sheet.total_width + 1))
            rows = _format_rows(sheet.to_python(skip_empty_area=False))
            candidates.append((_count_periods(rows), name, rows))
            if options.sheet or candidates[-1][0] >= 10:  # the shortest series that can be fitted
                break
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise ReadError(f"the file is not a readable .xlsx, .xls or .ods workbook: {error}") from error
    _, name, rows = max(candidates, key=lambda candidate: candidate[0])
    report.source = f"workbook, sheet {name!r}"
    if len(chosen) > 1:
        report.notes.append(f"the workbook has the sheets {format_names(names)}; choose with --sheet")
    return rows


def _count_periods(rows: list[Row]) -> int:
    """Estimate the length of a sheet's series: its distinct dates if most rows have one, or else half its numbers."""
    sample = [[(classify_cell(cell), cell) for cell in row[:100]] for row in sample_evenly(rows)]
    counts = [sum(kind in ("number", "quantity") for kind, _ in row) for row in sample]
    dates = [found[0] for row in sample if (found := [cell for kind, cell in row if kind == "date"])]
    return len(set(dates)) if len(dates) > max(1, sum(map(bool, counts)) / 2) else sum(counts) // 2
