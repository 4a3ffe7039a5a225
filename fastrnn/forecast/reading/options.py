"""The options of `read_series`, and the error that names the missing one."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastrnn.forecast.calendar.grid import REPEATS
from fastrnn.forecast.reading.patterns import YEAR_BOUNDARY

DATE_ORDERS = ("dmy", "mdy", "ymd")


class ReadError(ValueError):
    """A file that is unreadable or ambiguous. The message is one line with the cause and any flag that resolves it."""

    def __init__(self, message: str) -> None:
        super().__init__(sanitize_text(message) + ("" if message.isascii() else "; garbled text needs --encoding"))


@dataclass(frozen=True)
class ReadOptions:
    """Overrides for what is otherwise found from the file. Messages call `date_order` "--date-order", and so on.

    A column is given by its name, in any letter case, or by its position from 1.
    """

    time: Sequence[str] = ()  # the time column or its parts (date and clock; year and month); "none" for the row order
    target: str | None = None  # the column to forecast
    inputs: Sequence[str] = ()  # extra numeric columns to return
    id: Sequence[str] | None = ()  # the columns that identify the series; "none" for one series
    date_order: str | None = None  # one of DATE_ORDERS
    date_format: str | None = None  # a `strptime` format for the time column, or for its parts joined by spaces
    decimal: str | None = None  # "." or ","
    separator: str | None = None  # one character, "tab" or "space"
    encoding: str | None = None  # a Python codec name
    sheet: str | None = None  # a worksheet's name, or its position from 1
    missing: Sequence[str] = ()  # more cells or numbers that mean "no value"
    keep: Sequence[str] = ()  # numbers that are real although they look like missing-value sentinels
    frequency: str | None = None  # a pandas alias such as "15min", "B" or "MS", or a word such as "weekly"
    repeats: str | None = None  # how rows of one step merge: "mean", "sum", "count", "first" or "last"
    year: int | None = None  # the year of the first row, for dates without one
    fiscal_year: str | None = None  # "end-jun" if year 2020 ends in June 2020, "start-apr" if it starts in April 2020
    timezone: str | None = None  # an IANA zone, to which times with a UTC offset and Unix times are converted

    def __post_init__(self) -> None:
        for name in ("time", "inputs", "id", "missing", "keep"):
            items = getattr(self, name) or ()
            object.__setattr__(self, name, (items,) if isinstance(items, str) else tuple(map(str, items)))
        for name, choices in {"date_order": DATE_ORDERS, "decimal": (".", ","), "repeats": REPEATS}.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ReadError(f"--{name.replace('_', '-')} is {value!r}; expected {format_names(choices)}")
        if self.fiscal_year and not YEAR_BOUNDARY.fullmatch(self.fiscal_year.lower()):
            raise ReadError(f"--fiscal-year is {self.fiscal_year!r}; expected end-MONTH or start-MONTH, as in end-jun")


def sanitize_text(text: str) -> str:
    """Return one line that is free of control characters, so that a terminal shows it as text."""
    return "".join(character if character.isprintable() else " " for character in text).strip()


def truncate_text(text: str) -> str:
    """Return at most 60 printable characters of `text`, eliding the middle: long names often differ at the end."""
    return sanitize_text(text if len(text) <= 60 else f"{text[:27]}...{text[-30:]}")


def format_names(names: Sequence[str], max_count: int = 15) -> str:
    """Quote the first names of a list for a message."""
    shown = ", ".join(repr(truncate_text(name)) for name in names[:max_count])
    return shown if len(names) <= max_count else f"{shown} and {len(names) - max_count} more"
