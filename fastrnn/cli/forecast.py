"""`fastrnn forecast`: read a file, train, backtest, print a report, and write the forecast and a plot."""

import argparse
import dataclasses
import json
import math
import sys
import textwrap
from contextlib import ExitStack
from typing import Any

import pandas as pd

from fastrnn.cli.forecast_output import encode_forecast, resolve_output_paths, to_records, write_plot
from fastrnn.files import replace_file
from fastrnn.forecast.adjustments import format_adjustments
from fastrnn.forecast.backtest import Backtest, InsufficientHistoryError
from fastrnn.forecast.calendar.grid import REPEATS
from fastrnn.forecast.forecaster import MAX_HORIZON, Forecaster, validate_levels
from fastrnn.forecast.network import CELLS
from fastrnn.forecast.reading import MAX_BYTES, ReadOptions, ReadReport, read_series
from fastrnn.forecast.reading.options import DATE_ORDERS, sanitize_text

_TRAINING_OPTIONS = ("horizon", "season", "cell", "hidden", "members", "steps", "seed", "holidays")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="text, .xlsx, .xls, .ods or Parquet; - for stdin")
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}

    add = parser.add_argument_group("forecast").add_argument
    add("--horizon", type=int, metavar="N", help=f"steps to forecast, up to {MAX_HORIZON} (default: a season or two)")
    add("--season", type=int, metavar="N", help="steps in a cycle, 1 for none (default: inferred)")
    add("--level", type=float, nargs="+", default=[80, 95], metavar="P", help="intervals in percent (default: 80 95)")
    add("--min", type=float, dest="minimum", metavar="X", help="the lowest possible value (default: 0 or none)")
    add("--max", type=float, dest="maximum", metavar="X", help="the highest possible value (default: 100 for %% signs)")
    add("--holidays", metavar="COUNTRY", help="learn the effects of public holidays, such as those of US or DE-BY")
    add("--folds", type=int, metavar="N", help="backtest folds, 0 for none (default: up to 3)")
    add("--cell", choices=CELLS, help="the recurrent cell (default: lstm)")
    add("--hidden", type=int, metavar="N", help="units of each network (default: by the amount of data)")
    add("--steps", type=int, metavar="N", help="training steps of each network (default: by the amount of data)")
    add("--members", type=int, metavar="N", help="networks in the ensemble (default: 3)")
    add("--seed", type=int, metavar="N", help="seed of the training (default: 0)")
    add("--model", metavar="PATH", help="forecast with a saved model instead of training")

    add = parser.add_argument_group("output").add_argument
    add("--out", metavar="PATH", help=".csv, .tsv, .json or .parquet; - for stdout (default: NAME.forecast.csv)")
    add("--plot", metavar="PATH", help="the plot, as .png, .svg or .pdf (default: a .png beside --out)")
    add("--no-plot", action="store_true", help="write no plot")
    add("--save", metavar="PATH", help="save the model, with the recent history")
    add("--json", action="store_true", help="print the reading, the scores and the forecast as JSON")
    add("--quiet", action="store_true", help="print no report and no progress")

    add = parser.add_argument_group("reading", "Give a column by its name, or by its position from 1.").add_argument
    add("--target", metavar="COLUMN", help="the column to forecast")
    add("--time", metavar="COLUMN", help="the time column or its parts; none for the row order", **several)
    add("--id", metavar="COLUMN", help="the columns that identify the series; none for one series", **several)
    add("--inputs", metavar="COLUMN", help="extra columns that are known only as far as the target", **several)
    add("--future-inputs", metavar="COLUMN", help="extra columns that continue after the target ends", **several)
    add("--frequency", metavar="F", help="such as 15min, h, D, B, W, MS or quarterly")
    add("--repeats", choices=REPEATS, help="how rows of one period merge; sum and count make empty periods 0")
    add("--missing", metavar="CELL", help="cells that mean no value, such as --missing=-200", **several)
    add("--keep", metavar="NUMBER", help="numbers that are real although they look like missing-value codes", **several)
    add("--date-order", choices=DATE_ORDERS, help="the order of day, month and year")
    add("--date-format", metavar="FORMAT", help="a strptime format, such as %%d.%%m.%%Y")
    add("--year", type=int, metavar="YEAR", help="the year of the first row, for dates without one")
    add("--fiscal-year", metavar="RULE", help="end-jun if FY2020 ends in June 2020, start-apr if it starts in April")
    add("--timezone", metavar="ZONE", help="the local zone of times with a UTC offset, such as Europe/Berlin")
    add("--decimal", metavar="MARK", help="a point or a comma")
    add("--separator", metavar="S", help="one character, or tab or space")
    add("--encoding", metavar="NAME", help="such as utf-8, cp1252 or cp932")
    add("--sheet", metavar="SHEET", help="a worksheet's name or position")


def _read_input(arguments: argparse.Namespace, saved: Forecaster | None) -> tuple[pd.DataFrame, ReadReport]:
    options = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(ReadOptions)}
    options["inputs"] = arguments.inputs + arguments.future_inputs
    if saved:
        options["inputs"] = [*saved.past_inputs, *saved.future_inputs]
    source = sys.stdin.buffer.read(MAX_BYTES + 1) if arguments.file == "-" else arguments.file
    frame, report = read_series(source, ReadOptions(**options))
    if len(report.inputs) < len(options["inputs"]):
        raise ValueError("--inputs and --future-inputs name a column twice; expected each column once")
    if saved and not (trained := saved.frequency).is_compatible(report.frequency):
        raise ValueError(
            f"the file is {report.frequency.label}, but the saved model is {trained.label}; see --frequency"
        )
    if saved:
        saved.freq = report.frequency if trained.unit == "month" else trained  # months may be labelled by another day
    return frame, report


def _load_model(arguments: argparse.Namespace) -> Forecaster:
    model = Forecaster.load(arguments.model)
    trained = {name: getattr(model, name) for name in _TRAINING_OPTIONS} | model.summary
    trained |= {"inputs": model.past_inputs, "future_inputs": model.future_inputs}
    for name in *_TRAINING_OPTIONS, "inputs", "future_inputs":
        if getattr(arguments, name) not in (None, [], trained[name]):
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(f"{flag} is {getattr(arguments, name)}, but the saved model has {trained[name]}")
    for name in "minimum", "maximum":
        if getattr(arguments, name) is not None:
            setattr(model, name, getattr(arguments, name))
    return model


def _choose_horizon(arguments: argparse.Namespace, frame: pd.DataFrame, report: ReadReport) -> int:
    """Return the steps that future inputs cover, or else a season (two if short), up to a third of the history."""
    if arguments.future_inputs and report.future_rows:
        return max(report.future_rows // report.series, 1)
    season = arguments.season or report.season
    longest = frame.groupby("unique_id")["y"].count().max() if report.id else report.observed
    return int(max(1, min(10 if season <= 1 else 2 * season if season < 12 else season, longest // 3, MAX_HORIZON)))


def _build_model(arguments: argparse.Namespace, frame: pd.DataFrame, report: ReadReport) -> Forecaster:
    options = {name: getattr(arguments, name) for name in _TRAINING_OPTIONS if getattr(arguments, name) is not None}
    options.setdefault("horizon", _choose_horizon(arguments, frame, report))
    if report.season != report.frequency.season:
        options.setdefault("season", report.season)
    is_share = report.is_percentage and frame["y"].dropna().between(0, 100).all()
    return Forecaster(
        **options,
        freq=report.frequency,
        past_inputs=report.inputs[: len(arguments.inputs)],
        future_inputs=report.inputs[len(arguments.inputs) :],
        minimum=arguments.minimum,
        maximum=100 if is_share and arguments.maximum is None else arguments.maximum,
        progress=not arguments.quiet,
    )


def _run_backtest(arguments: argparse.Namespace, model: Forecaster, history: pd.DataFrame | None) -> Backtest | str:
    """Return the backtest, or the reason that there is none."""
    if arguments.folds == 0 or (arguments.model and arguments.folds is None):
        return "none; --folds N runs one"
    try:
        return model.backtest(history, folds=arguments.folds, level=arguments.level)
    except InsufficientHistoryError as error:
        if arguments.folds:
            raise
        return f"none, so the forecast is unchecked: {error}"


def _format_line(heading: str, text: str) -> str:
    return f"{heading:<17}{sanitize_text(text)}"


def _get_reported_options(model: Forecaster) -> dict[str, Any]:
    minimum = None if model.minimum == -math.inf else model.minimum  # JSON has no infinity
    return {"minimum": minimum, "maximum": model.maximum, "holidays": model.holidays}


def _format_model_report(model: Forecaster, adjustments: list[dict[str, Any]], backtest: Backtest | str) -> str:
    summary = model.summary
    season = f"season {summary['season']}" if summary["season"] > 1 else "no season"
    networks = f"{summary['members']} x {summary['cell'].upper()} of {summary['hidden']} units"
    share = summary["network_share"]
    pairs = [
        ("horizon", f"{summary['horizon']:,} ({summary['frequency']}), {season}"),
        ("model", f"{share:.0%} networks ({networks}), {1 - share:.0%} exponential smoothing"),
        *((name, str(value)) for name, value in _get_reported_options(model).items() if value is not None),
        *format_adjustments(adjustments),
        ("backtest", backtest if isinstance(backtest, str) else "retrained without the last values, to forecast them"),
    ]
    scores = [] if isinstance(backtest, str) else [textwrap.indent(str(backtest), "  ")]
    return "\n".join([*(_format_line(heading, text) for heading, text in pairs), *scores])


def _print_report(arguments: argparse.Namespace, text: str) -> None:
    stream = sys.stderr if arguments.json or arguments.out == "-" else sys.stdout
    if not arguments.quiet:
        encoding = stream.encoding or "utf-8"  # a StringIO has none
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def run(arguments: argparse.Namespace) -> None:
    if arguments.file is None:
        if len(arguments.id) < 2:
            raise ValueError("FILE is missing; give it before any flag that takes several values")
        arguments.file = arguments.id.pop()  # in `--id store sales.csv`, --id consumes both
    paths = resolve_output_paths(arguments)
    validate_levels(arguments.level)
    saved = _load_model(arguments) if arguments.model else None
    with ExitStack() as stack:  # a bad path fails before the work, and any failure leaves no output
        files = {kind: stack.enter_context(replace_file(path)) for kind, path in paths.items()}
        frame, report = _read_input(arguments, saved)
        _print_report(arguments, str(report))
        model = saved or _build_model(arguments, frame, report).fit(frame)
        history = frame if saved else None
        forecast = model.predict(history, level=arguments.level)
        if closed_count := report.series * model.horizon - len(forecast):
            note = f"left out {closed_count:,} steps at weekdays or hours at which their series never has a value"
            _print_report(arguments, _format_line("note", note))
        backtest, adjustments = _run_backtest(arguments, model, history), model.get_adjustments(history)
        _print_report(arguments, _format_model_report(model, adjustments, backtest))
        content = encode_forecast(forecast, report.frequency, paths.get("out", "-"))
        if "out" in files:
            files["out"].write(content)
        if "save" in files:
            model.save(files["save"])
        if "plot" in files:
            write_plot(model.plot(history, level=arguments.level, label=report.target), files["plot"], paths["plot"])
    if paths:
        _print_report(arguments, _format_line("wrote", ", ".join(paths.values())))
    if arguments.out == "-":
        sys.stdout.buffer.write(content)
    if arguments.json:
        record: dict[str, Any] = {"reading": report.to_dict(), "model": model.summary | _get_reported_options(model)}
        record |= {"files": paths, "adjustments": adjustments}
        record["backtest"] = backtest.to_dict() if isinstance(backtest, Backtest) else None
        print(json.dumps(record | {"forecast": to_records(forecast, report.frequency)}, indent=2))
