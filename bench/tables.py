"""Results as rows, and rows as Markdown tables."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from bench.runner import Timing

MAX_ROWS = 60  # A longer table shows only its lowest ratios.
LOWEST_ROWS = 15
SMALL_HIDDEN_SIZE = 128


@dataclass(frozen=True)
class Row:
    """The timings of one workload. It is saved as the `extra_info` of pytest-benchmark's record."""

    table: str
    name: str
    timings: list[Timing]
    flops: float | None = None  # of one call
    peak: float | None = None  # GFLOP/s over all threads
    note: str = ""  # printed under the table
    hidden_size: int | None = None  # H; the summary gives the lowest ratio up to SMALL_HIDDEN_SIZE
    baseline: str = ""  # the name of a peer that gets a ratio column of its own

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Row":
        return replace(cls(**saved), timings=[Timing(**timing) for timing in saved["timings"]])

    @property
    def best_timings(self) -> dict[str, Timing]:
        """Each name at its fastest setting."""
        names = [timing.name for timing in self.timings]
        return {name: min((t for t in self.timings if t.name == name), key=lambda t: t.median) for name in names}

    @property
    def slowest_fastrnn_timing(self) -> Timing:
        return max(
            (timing for timing in self.best_timings.values() if timing.is_fastrnn), key=lambda timing: timing.median
        )

    @property
    def fastest_peer(self) -> Timing:
        return min((timing for timing in self.timings if not timing.is_fastrnn), key=lambda timing: timing.median)

    @property
    def ratio(self) -> float:
        return self.fastest_peer.median / self.slowest_fastrnn_timing.median

    @property
    def baseline_ratio(self) -> float:
        return self.best_timings[self.baseline].median / self.slowest_fastrnn_timing.median


def group_by_table(rows: Iterable[Row]) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {}
    for row in rows:
        tables.setdefault(row.table, []).append(row)
    return tables


def format_markdown(rows: list[Row]) -> str:
    """A table, aligned so that it also reads well in a terminal, and its summary."""
    ranked = sorted(rows, key=lambda row: row.ratio)
    shown = rows if len(rows) <= MAX_ROWS else ranked[:LOWEST_ROWS]
    timings = sorted((timing for row in shown for timing in row.timings), key=lambda timing: not timing.is_fastrnn)
    names = list(dict.fromkeys(timing.name for timing in timings))
    # Each row has a measurement, since a single one is too low if a core is preempted during it.
    peak = max(row.peak or 0 for row in rows)
    baseline = rows[0].baseline
    lines = [
        ["ms (threads)", *names, "ratio", f"ratio to {baseline}", "spread", "of peak"],
        *(_format_cells(row, names, peak) for row in shown),
    ]
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]

    summary = [
        f"Geometric mean **{statistics.geometric_mean(row.ratio for row in rows):.2f}x**;",
        f"lowest {ranked[0].ratio:.2f}x ({ranked[0].name});",
        f"{sum(row.ratio < 1 for row in rows)} of {len(rows)} below 1x.",
    ]
    if small_rows := [row for row in ranked if row.hidden_size and row.hidden_size <= SMALL_HIDDEN_SIZE]:
        summary.append(f"Lowest where H <= {SMALL_HIDDEN_SIZE}: {small_rows[0].ratio:.2f}x ({small_rows[0].name}).")
    if baseline:
        mean_ratio = statistics.geometric_mean(row.baseline_ratio for row in rows)
        summary.append(f"Geometric mean against {baseline} **{mean_ratio:.2f}x**.")
    if len(shown) < len(rows):
        summary.append(f"The table shows the lowest {len(shown)}.")
    if peak:
        summary.append(f"FMA peak {peak:.0f} GFLOP/s.")
    summary += dict.fromkeys(row.note for row in rows if row.note)
    return _align_columns(columns) + "\n\n" + " ".join(summary)


def describe_machine(machine_info: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine_info["versions"].items())
    cpu = machine_info["cpu"].get("brand_raw", machine_info["machine"])
    return f"{cpu}, {machine_info['threads']} threads; Python {machine_info['python_version']}, {versions}."


def _format_cells(row: Row, names: list[str], peak: float) -> list[str]:
    best_timings, fastrnn_timing = row.best_timings, row.slowest_fastrnn_timing
    return [
        row.name,
        *(_format_milliseconds(best_timings[name]) if name in best_timings else "" for name in names),
        f"{row.ratio:.2f}x",
        f"{row.baseline_ratio:.2f}x" if row.baseline else "",
        f"{max(fastrnn_timing.relative_iqr, row.fastest_peer.relative_iqr):.0%}",
        f"{row.flops / fastrnn_timing.median / (peak * 1e9):.0%}" if row.flops and peak else "",
    ]


def _format_milliseconds(timing: Timing) -> str:
    value = timing.median * 1e3
    digits = f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
    return digits if timing.is_fastrnn else f"{digits} ({timing.threads})"


def _align_columns(columns: list[tuple[str, ...]]) -> str:
    padded = []
    for index, (head, *cells) in enumerate(columns):
        width = max(map(len, (head, *cells)))
        pad, rule = (str.rjust, ":".rjust(width, "-")) if index else (str.ljust, "-" * width)
        padded.append([pad(text, width) for text in (head, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
