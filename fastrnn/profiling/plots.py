"""The figures. They are made without pyplot, so they need no display and do not affect the caller's figures."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter, StrMethodFormatter

from fastrnn.files import replace_file
from fastrnn.profiling.layer_reach import REACH_FRACTION, LayerReach
from fastrnn.profiling.sweep import Measurement


def get_image_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix[1:].lower()
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"the plot's name is {os.fspath(path)!r}; expected a suffix such as .png, .svg or .pdf")
    return suffix


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    image_format = get_image_format(path)
    with replace_file(path) as file:
        figure.savefig(file, format=image_format, dpi=120)


def _make_two_panel_figure() -> tuple[Figure, Axes, Axes]:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, left, right


def _draw_norms(axes: Axes, layers: Sequence[LayerReach], reach_steps: int | None) -> None:
    plotted_steps = max(10, 3 * reach_steps) if reach_steps is not None else None
    lines, labels = [], []
    for layer in layers:
        norms, steps = layer.norms[:plotted_steps], layer.steps
        # Exponents on a linear axis: a logarithmic one fails on zeros alone, and on the range of an explosion.
        exponents = np.log10(np.where(np.isfinite(norms) & (norms > 0), norms, np.nan))
        lines += axes.plot(exponents, marker="." if np.isfinite(exponents).sum() < 50 else "")
        labels.append(
            f"{layer.name}: " + ("not finite" if steps is None else f"{REACH_FRACTION:.0%} in {steps:,} steps")
        )
        if steps:
            axes.axvline(steps, color=lines[-1].get_color(), linestyle="--", linewidth=0.8)
    axes.set(title="Gradient of the state", xlabel="steps back from the end", ylabel="log10 of the norm")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.locator_params(axis="x", integer=True, nbins=6)
    for text in axes.legend(lines, labels, loc="best", fontsize="small").get_texts():
        text.set(parse_math=False, usetex=False)


def _draw_saturation(axes: Axes, layers: Sequence[LayerReach]) -> None:
    names = [f"{layer.name}: {gate}" if layers[1:] else gate for layer in layers for gate in layer.saturation]
    low, high = np.transpose([ends for layer in layers for ends in layer.saturation.values()])
    rows = range(len(names))
    axes.barh(rows, low, color="#4c5b8f", label="low end")
    axes.barh(rows, 1 - low - high, left=low, color="0.88", label="between")
    axes.barh(rows, high, left=1 - high, color="#c8553d", label="high end")
    axes.set_yticks(rows, names, parse_math=False, usetex=False)
    axes.set(title="Gate saturation", xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.07), ncols=3, frameon=False)


def draw_reach(layers: Sequence[LayerReach], reach_steps: int | None) -> Figure:
    figure, left, right = _make_two_panel_figure()
    activation_count = sum(len(layer.saturation) for layer in layers)
    figure.set_figheight(max(4, 0.8 * len(layers), 0.2 * activation_count))
    _draw_norms(left, layers, reach_steps)
    if activation_count:
        _draw_saturation(right, layers)
    else:
        right.set_axis_off()
        right.text(0.5, 0.5, "The step has no sigmoid, tanh or ReLU", ha="center", color="0.4")
    return figure


def draw_sweep(measurements: Sequence[Measurement]) -> Figure:
    """Time and memory against T, with a line for each library."""
    figure, left, right = _make_two_panel_figure()
    for library in dict.fromkeys(measurement.case.library for measurement in measurements):
        series = [measurement for measurement in measurements if measurement.case.library == library]
        lengths = [measurement.case.T for measurement in series]
        left.plot(lengths, [measurement.seconds for measurement in series], marker="o", label=library)
        right.plot(lengths, [max(measurement.peak_bytes, 1e3) for measurement in series], marker="o")
    for axes, title, unit in (left, "Time of a forward and backward pass", "s"), (right, "Peak extra memory", "B"):
        axes.set(title=title, xlabel="steps T", xscale="log", yscale="log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(EngFormatter(unit))
        bottom, top = axes.get_ylim()
        axes.yaxis.set_minor_formatter(EngFormatter(unit) if top < 20 * bottom else NullFormatter())
        axes.grid(color="0.9")
    left.legend()
    figure.suptitle(measurements[0].case.title, fontsize="medium")
    return figure
