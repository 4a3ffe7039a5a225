"""List what the model did to each series, as JSON records and as report lines."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastrnn.forecast.calibration import BASELINES
from fastrnn.forecast.ensemble import Ensemble, prepare_chunks
from fastrnn.forecast.panel import Panel
from fastrnn.forecast.reading.options import truncate_text

_MAX_LISTED = 5
_DESCRIPTIONS = {
    "baseline": "replaces the model, which clearly lost on held-out values",
    "outlier": "ignored",
    "launch": "the zeros before it are ignored",
    "level shift": "earlier values are moved to the new level",
    "calendar": "effects learned from the history",
    "counts": "forecast from its own distribution, without the networks",
    "floor": "the lower limit, unless a minimum (--min) is given",
}


def find_adjustments(ensemble: Ensemble, panel: Panel, series: np.ndarray, minimum: float | None) -> Iterator[dict]:
    """Yield the records of `Forecaster.get_adjustments`. `series` holds the calibration's row indices."""
    for rows, prepared in prepare_chunks(panel.histories, ensemble.shape):
        table_rows = panel.histories[rows].get_rows(prepared.y.shape[1])
        choices = ensemble.calibration.baselines[series[rows]]
        found: list[tuple[str, Any, dict[str, Any]]] = []
        baselines = {label: choices == index for index, label in enumerate(BASELINES.values(), 1)}
        counts = {"small counts or intermittent demand": prepared.is_count[:, 0] & (choices == 0)}
        for kind, masks in ("calendar", prepared.date_effects), ("baseline", baselines), ("counts", counts):
            found += [(kind, s, {"name": name}) for name, mask in masks.items() for s in np.flatnonzero(mask)]
        is_masked = np.isnan(prepared.y) & (panel.histories[rows].get_window(prepared.y.shape[1])[..., 0] == 0)
        is_launch = is_masked.any(1, keepdims=True) & (np.isfinite(prepared.y).cumsum(1) == 1) & (prepared.y > 0)
        for kind, mask in ("outlier", prepared.is_outlier), ("level shift", prepared.is_shift), ("launch", is_launch):
            for s, t in np.argwhere(mask):
                ds = str(panel.ds[table_rows[s, t]]).removesuffix(" 00:00:00")
                found.append((kind, s, {"ds": ds, "y": float(prepared.y[s, t])}))
        # The floor is reported only where it is likely to clip an interval.
        lowest = prepared.to_data(prepared.smoothed.forecast - 2 * prepared.smoothed.standard_error).min(1)
        found += [("floor", s, {}) for s in np.flatnonzero(prepared.has_floor[:, 0] & (lowest < 0)) if minimum is None]
        for kind, s, fields in found:
            yield {"kind": kind} | ({} if panel.ids is None else {"unique_id": str(panel.ids[rows.start + s])}) | fields


def format_adjustments(records: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yield one (heading, text) line for each kind in `records`, with its first _MAX_LISTED instances."""
    for kind, description in _DESCRIPTIONS.items():
        matches, items = [record for record in records if record["kind"] == kind], []
        for record in matches[:_MAX_LISTED]:
            detail = f"{record['y']:,.10g} at {record['ds']}" if "ds" in record else record.get("name", "0")
            items.append(f"{detail} in {truncate_text(record['unique_id'])!r}" if "unique_id" in record else detail)
        if matches:
            remainder = f" and {len(matches) - len(items):,} more" * (len(matches) > len(items))
            yield kind, f"{', '.join(items)}{remainder}: {description}"
