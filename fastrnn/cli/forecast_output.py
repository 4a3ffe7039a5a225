"""The output paths and file formats of `fastrnn forecast`."""

import argparse
import importlib.util
import itertools
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import pandas as pd

from fastrnn.forecast.calendar import Frequency

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TABLE_FORMATS = (".csv", ".tsv", ".json", ".parquet", ".txt", "")
_PLOT_SIGNATURE = "fastrnn forecast, with Matplotlib"  # in the metadata of a PNG
_CSV_HEADER = re.compile(rb"(?:unique_id,)?ds,forecast(?:,(?:lo|hi)_[\d.]+)*(?:,mean)?\n")
_PLOT_FORMATS = (".png", ".svg", ".pdf")
_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_FORMULA = r"^(?![+-]?\d+(?:\.\d+)?$)(?=\s*[=+\-@]|[\t\r])"


def _get_file_identity(path: str | int) -> object:
    """Return a key that is equal for all links to, and paths of, one file."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return path if isinstance(path, int) else os.path.realpath(path)


def _read_head(path: str) -> bytes | None:
    """Return the first bytes of `path`; None if it does not exist, and empty if it is not a regular file."""
    if not os.path.isfile(path):
        return b"" if os.path.lexists(path) else None
    with open(path, "rb") as file:
        return file.read(4096)


def _choose_table_path(arguments: argparse.Namespace) -> str:
    if not arguments.out:
        path = "forecast.csv" if arguments.file == "-" else f"{Path(arguments.file).stem}.forecast.csv"
        if (head := _read_head(path)) is not None and not _CSV_HEADER.match(head):
            raise ValueError(f"{path!r} exists and is not an earlier forecast; give --out to name the output")
        return path
    suffix = Path(arguments.out).suffix.lower()
    if suffix not in _TABLE_FORMATS:
        raise ValueError(f"--out is {arguments.out!r}; expected a name that ends in {', '.join(_TABLE_FORMATS[:4])}")
    if suffix == ".parquet" and not importlib.util.find_spec("pyarrow"):
        raise ValueError("writing Parquet needs pyarrow: pip install 'fastrnn[parquet]'")
    return arguments.out


def _choose_plot_path(table_path: str) -> str:
    """Return the first of NAME.png, NAME-2.png and so on that is free or holds an earlier plot of this command."""
    stem = Path(table_path).with_suffix("")
    paths = (f"{stem}-{number}.png" if number > 1 else f"{stem}.png" for number in itertools.count(1))
    # Version 0.1.0 left Matplotlib's signature, so its plot is recognized by the default name and the CSV beside it.
    header = _CSV_HEADER.match(_read_head(table_path) or b"") if stem.suffix == ".forecast" else None
    signature = "Matplotlib" if header and b"mean" not in header[0] else _PLOT_SIGNATURE
    return next(path for path in paths if (head := _read_head(path)) is None or signature.encode() in head)


def resolve_output_paths(arguments: argparse.Namespace) -> dict[str, str]:
    """Return the requested paths among "out", "plot" and "save". None of them is an input or another output."""
    if arguments.json and arguments.out == "-":
        raise ValueError("--json and --out - both write to standard output; expected one of them")
    out = _choose_table_path(arguments)
    to_stream = out == "-" or (os.path.exists(out) and not os.path.isfile(out))
    plot = None if arguments.no_plot else arguments.plot or (None if to_stream else _choose_plot_path(out))
    if plot and Path(plot).suffix.lower() not in _PLOT_FORMATS:
        raise ValueError(f"--plot is {plot!r}; expected a name that ends in {', '.join(_PLOT_FORMATS)}")
    requested = {"out": None if out == "-" else out, "plot": plot, "save": arguments.save}
    paths = {kind: path for kind, path in requested.items() if path}

    reserved = {_get_file_identity(0 if arguments.file == "-" else arguments.file): "the input"}
    if arguments.model:
        reserved[_get_file_identity(arguments.model)] = "the saved model"
    for kind, path in paths.items():
        if (identity := _get_file_identity(path)) in reserved:
            raise ValueError(f"--{kind} is {path!r}, which would overwrite {reserved[identity]}; expected another path")
        reserved[identity] = f"--{kind}"
    return paths


def _format_times(forecast: pd.DataFrame, frequency: Frequency) -> pd.DataFrame:
    if frequency.unit == "step":
        return forecast
    timestamps = pd.DatetimeIndex(forecast["ds"])
    if frequency.unit in ("day", "month") and timestamps.tz is None and timestamps.is_normalized:
        return forecast.assign(ds=[day.isoformat() for day in timestamps.date])
    precision = "microseconds" if timestamps.microsecond.to_numpy().any() else "seconds"
    return forecast.assign(ds=[timestamp.isoformat(timespec=precision) for timestamp in timestamps])


def to_records(forecast: pd.DataFrame, frequency: Frequency) -> list[dict[str, Any]]:
    return _format_times(forecast, frequency).to_dict("records")


def encode_forecast(forecast: pd.DataFrame, frequency: Frequency, path: str) -> bytes:
    """Return the format that the suffix of `path` names; by default CSV in UTF-8.

    In delimited text, an id that is a formula gets a leading apostrophe, and control characters are escaped.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".parquet":
        return forecast.to_parquet(index=False)
    if suffix == ".json":
        return json.dumps(to_records(forecast, frequency), indent=2).encode() + b"\n"
    table = _format_times(forecast, frequency)
    if "unique_id" in table:
        ids = table["unique_id"].astype(object).str.replace(_CONTROL, lambda code: repr(code[0])[1:-1], regex=True)
        table = table.assign(unique_id=ids.str.replace(_FORMULA, "'", regex=True))
    separator = "\t" if suffix == ".tsv" else ","
    return table.to_csv(sep=separator, index=False, float_format="%.12g", lineterminator="\n").encode()


def write_plot(figure: "Figure", file: BinaryIO, path: str) -> None:
    image_format = Path(path).suffix[1:].lower()
    metadata = {"Software": _PLOT_SIGNATURE} if image_format == "png" else None
    figure.savefig(file, format=image_format, dpi=120, metadata=metadata)
