"""Find the table among titles, comments and footers, and name its columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, zip_longest

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fastrnn.forecast.reading.cells import COMMENT, Cells, Row, check_size, sample_evenly
from fastrnn.forecast.reading.options import ReadError, ReadOptions, format_names, sanitize_text, truncate_text
from fastrnn.forecast.reading.patterns import COMPACT_DATE, TOTAL, classify_cell, is_date_label, is_time_name
from fastrnn.forecast.reading.report import ReadReport

_MAX_HEADER_ROWS = 12
_MAX_SKIPPED_SHOWN = 8
_DATA_KINDS = ("date", "clock", "number", "quantity")


@dataclass(eq=False)
class Column:
    """A column's text cells and the line of each. `kind` is the result of `_classify_column`, or "flag"."""

    name: str
    position: int
    cells: NDArray[np.object_]
    lines: NDArray[np.int64]
    kind: str
    header: tuple[str, ...] = ()

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "quantity")

    def parse_numbers(self) -> NDArray[np.float64]:
        """Parse unformatted numbers; anything else is NaN."""
        return np.asarray(pd.to_numeric(self.cells, errors="coerce"), np.float64)

    def compute_match_share(self, pattern: str | re.Pattern[str]) -> float:
        """Return the share of a sample of the cells that match `pattern` in full."""
        return float(np.mean([bool(re.fullmatch(pattern, cell)) for cell in sample_evenly(self.cells)]))

    def make_error(self, row: int | np.integer, problem: str) -> ReadError:
        """Return an error that quotes the cell at `row` and its location, followed by `problem`."""
        cell = truncate_text(self.cells[row])
        return ReadError(f"{cell!r} in column {self.name!r}, line {self.lines[row]}, {problem}")


def find_column(columns: list[Column], requested: str, flag: str) -> Column:
    """Look a column up by its name, its position, or a header cell that only it has."""

    def normalize_name(name: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", name).casefold().split())

    matches = (
        [column for column in columns if column.name == requested]
        or [column for column in columns if normalize_name(column.name) == normalize_name(requested)]
        or [column for column in columns if normalize_name(requested).removeprefix("column ") == str(column.position)]
        or [column for column in columns if normalize_name(requested) in map(normalize_name, column.header)]
    )
    if len(matches) != 1:
        raise ReadError(f"{flag} {requested!r} is not one of the columns {format_names([c.name for c in columns])}")
    return matches[0]


def find_table(cells: Cells, options: ReadOptions, report: ReadReport) -> list[Column]:
    """Return the named columns of the data rows, and record the lines that were left out."""
    rows = cells.rows
    filled = [index for index, row in enumerate(rows) if row and not COMMENT.match(row[0])]
    if not any(rows):
        raise ReadError("the file is empty")
    kinds = _classify_columns([rows[index] for index in sample_evenly(filled)])
    typed = [index for kind in _DATA_KINDS for index, found in enumerate(kinds) if found == kind]
    if not typed:
        raise ReadError("the file has no rows of numbers; if it should, give --separator or --encoding")
    key = typed[0]  # the column that distinguishes data rows from titles and footers
    body = _find_data_rows(rows, filled, kinds, typed)
    width = max(len(rows[index]) for index in body)
    check_size(width * len(body))
    header = _find_header_rows(rows, body[0], width)
    if width == 1 and kinds[key] != "date":  # an empty line is an empty cell
        body = sorted(body + [index for index in range(body[0], body[-1]) if not rows[index]])
    _record_skipped(cells, body + header, report)

    lines = np.array(cells.lines)[body]
    data = [rows[index] for index in body]
    table = [_strip_zero_fraction([row[index] if index < len(row) else "" for row in data]) for index in range(width)]
    names, flags = _build_column_names([_strip_comment_prefix(rows[index], width) for index in header], key, table)
    columns = []
    for index, (name, column) in enumerate(zip(names, table, strict=True)):
        kind = "flag" if index in flags else _classify_column(sample_evenly(list(filter(None, column))))
        aliases = tuple(rows[line][index] for line in header if index < len(rows[line]))
        columns.append(Column(name, index + 1, np.array(column, object), lines, kind, aliases))
    separator = None if options.separator else cells.separator  # if it was inferred, it may have split numbers
    has_one_name = body[0] and len(rows[body[0] - 1]) == 1
    if header:
        _check_width(columns, max(len(rows[index]) for index in header), separator == ",", report)
    elif has_one_name and separator in (",", " ") and [column.kind for column in columns] == ["number"] * 2:
        raise ReadError(f"pairs of numbers have one name; give --separator ';' for one column or {separator!r} for two")
    return columns


def _classify_column(cells: Iterable[str]) -> str:
    """Return the most common kind among the distinct cells, so that a frequent sentinel counts once."""
    counts = Counter(map(classify_cell, dict.fromkeys(cells)))
    del counts["missing"]
    return max(("date", "clock", "number", "quantity", "text"), key=lambda kind: counts[kind]) if counts else "missing"


def _classify_columns(sample: list[Row]) -> list[str]:
    """Classify each column from the rows that hold data, ignoring sparse columns, a preamble and a header of dates."""
    sample = [row[:1000] for row in sample if any(classify_cell(cell) in _DATA_KINDS for cell in row[:50])]
    headers = [row for row in sample[:5] if sum(map(is_date_label, row[:50])) >= 3]
    sample = [row for row in sample if row not in headers[:1]]
    columns = zip_longest(*sample, fillvalue="")
    return [_classify_column(cells) if sum(map(bool, cells)) > len(cells) / 10 else "missing" for cells in columns]


def _find_data_rows(rows: list[Row], filled: list[int], kinds: list[str], typed: list[int]) -> list[int]:
    key = typed[0]

    def get_kind(index: int, column: int) -> str:
        return classify_cell(rows[index][column]) if column < len(rows[index]) else "missing"

    def is_data(index: int) -> bool:
        cell, kind = "".join(rows[index][key : key + 1]), get_kind(index, key)
        if TOTAL.fullmatch(rows[index][0] or "".join(rows[index][:key])):
            return False
        if kind == kinds[key] or (kind, kinds[key]) == ("number", "quantity"):
            return True
        value_count = sum(get_kind(index, column) in ("number", "quantity") for column in typed[1:])
        if kinds[key] == "number" and key > 0 and value_count > max(2, len(typed) / 2):  # a wide row with a word in it
            return True
        if kind == "missing" and kinds[key] in ("number", "quantity"):
            return bool(cell) or (key > 0 and value_count > 0)
        # A mistyped date must reach the parser and raise an error there, not be skipped as a title or a footer.
        return value_count > 0 and len(re.findall(r"\d", cell)) * 2 > len(cell)

    def is_header(index: int) -> bool:
        return all(get_kind(index, column) == "text" for column in typed)

    start = next((index for index in range(len(filled)) if is_data(filled[index])), None)
    if start is None:
        raise ReadError("the file has no rows of data")
    start += (key > 0 or len(typed) > 3) and _is_time_header(rows[filled[start]], key)
    # Export details above the header may look like data.
    seen = {rows[index] for index in filled[:start]}
    leading = [index for index in range(start, min(start + 5, len(filled) // 2)) if rows[filled[index]] not in seen]
    start = next((index + 1 for index in leading if len(typed) > 1 and is_header(filled[index])), start)
    start = next((index for index in range(start, len(filled)) if is_data(filled[index])), len(filled) - 1)
    end = next((index for index in range(len(filled) - 1, start, -1) if is_data(filled[index])), start)
    above = {rows[index] for index in filled[:start]}  # joined files repeat their header
    return [row for row in filled[start : end + 1] if rows[row] not in above and not TOTAL.fullmatch(rows[row][0])]


def _is_time_header(row: Row, key: int) -> bool:
    """Distinguish a header such as "Month, 2020, 2021" or "Item, 202001, 202002" from a row of values."""
    numbers = [cell for cell in row[key:] if classify_cell(cell) == "number"]
    if not numbers or not all(map(COMPACT_DATE.fullmatch, numbers)):
        return False
    steps = np.diff([int(cell) for cell in numbers])
    return set(steps) in ({1}, {-1}) or is_time_name(row[0]) or (len(steps) > 2 and abs(np.sign(steps).mean()) == 1)


def _strip_zero_fraction(cells: list[str]) -> list[str]:
    """Restore integers that a program wrote as floats, so that 202001.0 can be a date."""
    return [cell[:-2] for cell in cells] if all(re.fullmatch(r"\d+\.0", cell) for cell in cells) else cells


def _strip_comment_prefix(row: Row, width: int) -> Row:
    if not COMMENT.match(row[0]):
        return row
    return row[1:] if row[0] == "#" and len(row) > width else (row[0].lstrip("#/ "), *row[1:])


def _find_header_rows(rows: list[Row], start: int, width: int) -> list[int]:
    above = [index for index in range(max(0, start - _MAX_HEADER_ROWS), start) if rows[index]]
    header = [index for index in above if not COMMENT.match(rows[index][0]) and len(rows[index]) >= min(2, width)]
    if not header and above and len(_strip_comment_prefix(rows[above[-1]], width)) == width > 1:
        return above[-1:]  # names in a comment
    if width == 1:
        return header[-1:]
    # Keep the last run of rows; a title or an empty row ends it, unless only qualifiers lie below.
    first = len(header) - 1
    while first > 0 and (header[first - 1] == header[first] - 1 or not any(rows[index][0] for index in header[first:])):
        first -= 1
    has_index_name = header and above[-1] not in header and is_time_name(rows[above[-1]][0])  # as pandas writes it
    return header[max(first, 0) :] + above[-1:] * bool(has_index_name)


def _build_column_names(header: list[Row], key: int, table: list[list[str]]) -> tuple[list[str], set[int]]:
    """Return a distinct name for each column, and the columns that only qualify another one."""
    width = len(table)
    if len(header) == 1 and len(header[0]) == width - 1 and table[0][:3] == ["1", "2", "3"]:
        header = [("", *header[0])]  # R writes no name above its row numbers
    padded = [[sanitize_text(cell) for cell in (row + ("",) * width)[:width]] for row in header] or [[""] * width]

    def score_header_row(index: int) -> tuple[int, bool, int, int]:
        # Units come in brackets, and codes hold runs of digits.
        words = [cell for cell in padded[index][:key] + padded[index][key + 1 :] if re.match(r"[^(\[-]", cell)]
        distinct = {word for word in words if is_date_label(word) or not re.search(r"\d{5}|^[\d.]{1,3}$", word)}
        return len(words), is_time_name(padded[index][key]), len(distinct), index

    main = max(range(len(padded)), key=score_header_row)
    above = padded[main - 1] if main else [""] * width
    groups = list(accumulate(above, lambda left, cell: cell or left, initial=""))[1:]  # forward-fill merged cells
    below = [any(cells[1:]) for cells in zip(*padded[main:], strict=True)]
    names = padded[main]
    names[key] = next((row[key] for row in padded[main:] if is_time_name(row[key])), names[key])
    names[key] = names[key] or f"column {key + 1}" * (len(padded) > 5)  # the rows below are labelled metadata
    unqualified = {(groups[index], names[index]) for index in range(width) if names[index] and not below[index]}
    flags = {index for index in range(width) if below[index] and (groups[index], names[index]) in unqualified}

    for row in *padded[main + 1 :], groups, [f"column {index + 1}" for index in range(width)]:
        variants = Counter(name for name, _ in set(zip(names, row, strict=True)))
        for index, (name, cell) in enumerate(zip(names, row, strict=True)):
            if variants[name] > 1 if name else row is not groups:
                names[index] = (f"{cell} {name}" if row is groups else f"{name} {cell}").strip()
    return names, flags


def _check_width(columns: list[Column], name_count: int, inferred_comma: bool, report: ReadReport) -> None:
    """Reject extra cells that occur in some rows only, or are bare digits: an unquoted separator split a cell."""
    extra = [column for column in columns[name_count:] if column.kind == "number" and column.name.startswith("column ")]
    problem = "lies beyond the header; quote numbers that hold the separator, or give --separator if it is a column"
    if extra and (not extra[0].cells.all() or (inferred_comma and all(map(str.isdigit, extra[-1].cells)))):
        raise extra[0].make_error(extra[0].cells.astype(bool).argmax(), problem)
    if extra:
        report.notes.append(f"the header has {name_count} names for {len(columns)} columns; they apply from the left")


def _record_skipped(cells: Cells, used: list[int], report: ReadReport) -> None:
    skipped = [index for index in np.delete(np.arange(len(cells.rows)), used) if cells.rows[index]]
    shown, join = skipped[:_MAX_SKIPPED_SHOWN], (cells.separator or " ").join
    report.skipped = [f"line {cells.lines[index]}: {sanitize_text(join(cells.rows[index])[:300])}" for index in shown]
    if len(shown) < len(skipped):
        report.skipped.append(f"{len(skipped) - len(shown):,} more lines")
