"""Draw history, forecast and intervals."""

import math

import numpy as np
import pandas as pd
from matplotlib import dates, font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastrnn.forecast.histories import ModelShape
from fastrnn.forecast.panel import Panel
from fastrnn.forecast.reading.options import truncate_text

MAX_PANELS = 6
_HISTORY, _FORECAST = "#333333", "#1f6fb4"


def _get_text_properties(text: str, fallback: str) -> dict[str, object]:
    """Return properties that render `text` literally in an installed font, or `fallback` if no font has it."""
    text = truncate_text(text)
    installed = (font.fname for font in font_manager.fontManager.ttflist if "LastResort" not in font.fname)
    for path in font_manager.findfont(font_manager.FontProperties()), *sorted(installed):
        if all(font_manager.get_font(path).get_char_index(ord(character)) for character in text):
            return {"text": text, "font": font_manager.FontProperties(fname=path), "parse_math": False, "usetex": False}
    return {"text": fallback}


def _draw_series(axes: Axes, history: pd.Series, forecast: pd.DataFrame) -> None:
    table = pd.concat([history.to_frame("history"), forecast])
    table.iloc[len(history) - 1] = history.iloc[-1]  # all start from the last value, so that a single step shows too
    ds, gaps = table.index, table.index[1:] - table.index[:-1]
    if isinstance(ds, pd.DatetimeIndex):  # a row of NaN breaks the lines at closed times; the axis shows local time
        table = table.reindex(ds.union(ds[:-1][gaps > 1.5 * gaps.median()] + gaps.median())).tz_localize(None)
    for name, color, width in ("history", _HISTORY, 1.1), ("forecast", _FORECAST, 1.5):
        is_finite = np.pad(table[name].notna(), 1)
        is_isolated = (is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]).tolist()  # a line would not show these
        axes.plot(table[name], color=color, linewidth=width, marker=".", markevery=is_isolated, label=name)
    levels = [name.removeprefix("lo_") for name in table if name.startswith("lo_")]
    for rank, level in enumerate(levels):
        low, high, alpha = table[f"lo_{level}"], table[f"hi_{level}"], 0.28 / (1 + rank)
        axes.fill_between(table.index, low, high, color=_FORECAST, alpha=alpha, linewidth=0, label=f"{level}% interval")
    if isinstance(ds, pd.DatetimeIndex):
        locator = dates.AutoDateLocator(minticks=3, maxticks=9)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
        axes.ticklabel_format(axis="x", style="plain", useOffset=False)
        axes.set_xlabel("step")
    axes.ticklabel_format(axis="y", scilimits=(-5, 9), useOffset=False)
    axes.margins(x=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def draw_forecast(panel: Panel, forecast: pd.DataFrame, shape: ModelShape, label: str) -> Figure:
    """Draw one subplot per series. The figure is not registered with pyplot, so it needs no display and no closing."""
    count = len(panel.histories)
    horizon, columns = shape.horizon, 1 if count < 4 else 2
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(9 + 2 * columns, 2.2 + 2.3 * rows), layout="constrained")
    for k, (start, end) in enumerate(zip(panel.histories.starts, panel.histories.ends, strict=True)):
        axes = figure.add_subplot(rows, columns, k + 1)
        visible = slice(max(start, end - max(3 * horizon, 4 * shape.season, 100)), end)
        own_rows = forecast if panel.ids is None else forecast[forecast["unique_id"].isin(panel.ids[k : k + 1])]
        history = pd.Series(panel.histories.values[visible, 0], panel.ds[visible])
        _draw_series(axes, history, own_rows.set_index("ds").drop(columns="unique_id", errors="ignore"))
        axes.yaxis.label.set(**_get_text_properties(label, "value"))
        if panel.ids is not None:
            axes.title.set(**_get_text_properties(str(panel.ids[k]), f"series {k + 1}"))
    figure.suptitle(f"Forecast {horizon:,} step{'s' * (horizon > 1)} ahead ({panel.frequency.label})")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure
