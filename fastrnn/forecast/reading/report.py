"""The report of how a file was read."""

from dataclasses import asdict, dataclass, field
from typing import Any

from fastrnn.forecast.calendar import Frequency
from fastrnn.forecast.reading.options import format_names, truncate_text

ID_SEPARATOR = " | "


@dataclass
class ReadReport:
    """How a file was read. Its texts hold no control characters, but may hold what looks like markup."""

    source: str = ""  # the encoding and separator, or the sheet
    time: list[str] = field(default_factory=list)  # the time columns; empty for the row order
    target: str = ""  # the column that became `y`
    is_percentage: bool = False  # whether the target's cells have % signs
    candidates: list[str] = field(default_factory=list)  # other columns that could be the target
    inputs: list[str] = field(default_factory=list)  # the extra columns, as the frame names them
    id: str | None = None  # the columns that became `unique_id`, joined by ID_SEPARATOR
    series: int = 1  # the number of series
    frequency: Frequency = field(default_factory=lambda: Frequency("step"))
    season: int = 0  # the frequency's season, or the cycle that labels such as "3-12" imply
    start: str | int = 0  # the first step with a value, as ISO 8601 text or an integer
    end: str | int = 0  # the last one
    last_value: float = 0.0  # the value at `end`, of the last series that reaches it
    rows: int = 0  # data rows in the file, after unpivoting
    observed: int = 0  # steps with a value
    absent: int = 0  # steps without a row that are not counted as 0
    repeated: int = 0  # rows merged into another row of the same step
    future_rows: int = 0  # steps after a series' last value that are kept for their inputs
    missing: dict[str, int] = field(default_factory=dict)  # the count of each missing target cell; "" is a blank
    skipped: list[str] = field(default_factory=list)  # lines that are not data or header: the first few, then a count
    notes: list[str] = field(default_factory=list)  # every other decision, with the flag that changes it

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values."""
        return asdict(self) | {"frequency": asdict(self.frequency) | {"label": self.frequency.label}}

    def __str__(self) -> str:
        missing = [f"{count:,} {repr(cell) if cell else 'blank'}" for cell, count in self.missing.items()]
        missing = [f"{self.absent:,} absent from the file"] * bool(self.absent) + missing
        pairs = [
            ("file", self.source),
            ("time", format_names(self.time) or "row order"),
            ("target", format_names([self.target])),
            ("other candidates", format_names(self.candidates)),
            ("inputs", format_names(self.inputs)),
            ("series", f"{self.series:,}, named by {self.id!r}" if self.id else ""),
            ("frequency", self.frequency.label + f", season {self.season}" * (self.season > 1)),
            ("span", f"{self.start} to {self.end}; {self.rows:,} rows, {self.observed:,} values"),
            ("last value", f"{self.last_value:.12g}"),
            ("future rows", f"{self.future_rows:,}" * bool(self.future_rows)),
            ("missing", ", ".join(missing[:10]) + ", ..." * (len(missing) > 10)),
            *(("skipped", truncate_text(line)) for line in self.skipped),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{heading:<17}{text}" for heading, text in pairs if text)
