"""Formatting numbers, names and tables as plain text."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def _format_with_unit(value: float, units: dict[str, float]) -> str:
    """Three digits, in the first unit that needs no leading zero."""
    unit = next((name for name, scale in units.items() if value >= 0.9995 * scale), list(units)[-1])
    value /= units[unit]
    return f"{value:,.0f} {unit}" if value >= 99.95 or not value else f"{value:#.3g} {unit}"


def format_duration(seconds: float | None) -> str:
    return "" if seconds is None else _format_with_unit(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9})


def format_size(count: float) -> str:
    return _format_with_unit(count, {"GB": 1e9, "MB": 1e6, "kB": 1e3})


def format_layer_name(owner: str, slot: int, reverse: bool) -> str:
    """The slot is the layer's index in a stack's states."""
    return owner + (f"[{slot}]" if slot else "") + (" reverse" if reverse else "")


def format_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, aligned for a terminal. Cells are never read as markup."""
    columns = (Column(Text(heading), justify="right" if k else "left") for k, heading in enumerate(headings))
    result = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        result.add_row(*map(Text, row))
    output = io.StringIO()
    Console(file=output, width=1000, color_system=None, force_jupyter=False).print(result)
    return output.getvalue().strip()
