"""Choose the columns that identify the series, and the target."""

import re

import numpy as np
import pandas as pd

from fastrnn.forecast.reading.options import ReadError, ReadOptions, format_names
from fastrnn.forecast.reading.patterns import PART_NAMES, normalize_text
from fastrnn.forecast.reading.report import ID_SEPARATOR, ReadReport
from fastrnn.forecast.reading.table import Column, find_column
from fastrnn.forecast.reading.time_axis import is_counter, is_sorted

MAX_SHARE_REPEATED = 0.1  # clock changes and duplicated rows stay below this; stacked series and transactions do not
_ID_NAME = re.compile(r"(?:.*[ _.])?id|series|store|shop|station|item|sku|dept|branch", re.IGNORECASE)
_COUNTER_NAME = re.compile(r"column \d+|unnamed.*|__index_level.*|index|row|id|no\.?|nr\.?|#", re.IGNORECASE)
_SERIAL_NAME = re.compile(r"(?i)(?:transaction|receipt|invoice|order)[ _]?(no|number|id|#)?|(.*[ _])?no|.*n(umme)?r")
_PART_NAME = re.compile("|".join(PART_NAMES.values()), re.IGNORECASE)


def choose_ids(columns: list[Column], times: pd.Index, is_wide: bool, options: ReadOptions) -> list[Column]:
    """Return `options.id`, or `unique_id`, or else the fewest label columns that make repeated `times` unique."""
    if options.id:
        return [find_column(columns, name, "--id") for name in options.id if name != "none"]
    if named := [column for column in columns if column.name.lower() == "unique_id"]:
        return named[:1]
    if (options.repeats and not is_wide) or times.duplicated().mean() <= MAX_SHARE_REPEATED:
        return []
    labels = [column for column in columns if column.kind in ("text", "quantity") or _ID_NAME.fullmatch(column.name)]
    codes = {column: pd.factorize(column.cells)[0] for column in labels if column.name != options.target}

    def identifies_series(keys: list[Column], min_length: float) -> bool:
        table = pd.DataFrame(np.column_stack([codes[key] for key in keys]))
        is_unique = table.assign(time=times).duplicated().mean() <= MAX_SHARE_REPEATED / 10
        return is_unique and len(table.drop_duplicates()) * min_length <= len(times)

    chosen = [column for column in codes if 0 < codes[column].max() < len(times) / 2]
    if single := next(([column] for column in chosen if identifies_series([column], 2)), None):
        return single
    for column in chosen[::-1]:
        if len(chosen) > 2 and identifies_series(fewer := [other for other in chosen if other is not column], 1):
            chosen = fewer
    # The labels of transactions are unique in combination too, but each combination then has few of the times.
    return chosen if chosen and identifies_series(chosen, max(2, times.nunique() / 2)) else []


def join_ids(columns: list[Column]) -> np.ndarray:
    """Return each row's `unique_id`: its cells in `columns`, joined by ID_SEPARATOR. Full-width forms equal ASCII."""
    codes, keys = pd.MultiIndex.from_arrays([column.cells for column in columns]).factorize()
    if not (ids := pd.Series([ID_SEPARATOR.join(key) for key in keys], dtype=object)).is_unique:
        raise ReadError(f"the --id columns contain {ID_SEPARATOR!r}, so two series get the same unique_id; rename one")
    return ids.sort_values().groupby(ids.map(normalize_text)).transform("first").sort_index().to_numpy(object)[codes]


def choose_target(columns: list[Column], has_time: bool, options: ReadOptions, report: ReadReport) -> Column | None:
    """Return the column to forecast, or None if rows are to be counted."""

    def is_identifier(column: Column) -> bool:
        is_index = (column.position == 1 or _COUNTER_NAME.fullmatch(column.name)) and is_counter(column)
        is_label = _ID_NAME.fullmatch(column.name) or (has_time and _PART_NAME.fullmatch(column.name))
        serial = _SERIAL_NAME.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name).rstrip("."))
        is_integer = np.mean(np.modf(column.parse_numbers())[0] == 0) > 0.9
        return bool(is_index or (is_integer and (is_label or (serial and (serial[1] or is_sorted(column))))))

    numeric = [column for column in columns if column.is_numeric]
    candidates = [column for column in numeric if not is_identifier(column)]
    if options.target:
        chosen = [find_column(columns, options.target, "--target")]
    elif options.repeats == "count" or (options.repeats == "sum" and numeric and not candidates):
        return None
    else:
        candidates = candidates or numeric
        chosen = [column for column in candidates if column.name.lower() in ("y", "value", "target")] or candidates
    if not chosen:
        raise ReadError(
            "the file has no column of numbers; give --repeats count to count its rows, --separator or --encoding"
        )
    if len(chosen) > 1:
        names = format_names([column.name for column in chosen])
        raise ReadError(f"several columns hold numbers; choose a name or a position with --target from {names}")
    report.candidates = [column.name for column in candidates if column is not chosen[0]]
    return chosen[0]
