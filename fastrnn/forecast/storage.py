"""The saved model: a NumPy .npz archive of plain arrays and one JSON header."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from fastrnn.forecast.calendar import Frequency
from fastrnn.forecast.calibration import Calibration
from fastrnn.forecast.ensemble import Ensemble
from fastrnn.forecast.histories import Histories, ModelShape
from fastrnn.forecast.network import get_weight_shapes
from fastrnn.forecast.panel import Panel

FORMAT, VERSION = "fastrnn forecaster", 2
_HISTORIES = ("values", "starts", "ends", "limits")
Arrays = dict[str, np.ndarray]


def _describe_index(index: pd.Index, name: str, values: bool) -> dict[str, Any]:
    """Return JSON for the dtype of `index`, and for its `values` if set, checked to round-trip."""
    data = index.tolist() if values else []
    description = {"data": json.loads(json.dumps(data, default=str)), "dtype": str(index.dtype)}
    with suppress(TypeError, ValueError):
        if pd.Index(**description).tolist() == data:
            return description
    expected = "text, numbers, or timestamps in a zoneinfo time zone"
    raise ValueError(f"{name} holds values like {index[0]!r}, which cannot be saved; expected {expected}")


def write_model(file: BinaryIO, options: dict[str, Any], ensemble: Ensemble, panel: Panel) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "options": options,
        "shape": asdict(ensemble.shape),
        "frequency": asdict(panel.frequency),
        "ds": _describe_index(panel.ds, "ds", values=False),
        "ids": None if panel.ids is None else _describe_index(panel.ids, "unique_id", values=True),
    }
    arrays = {name: getattr(panel.histories, name) for name in _HISTORIES}
    arrays["ds"] = panel.ds.to_numpy(panel.ds.dtype.base)  # in UTC
    arrays |= ensemble.calibration._asdict()
    arrays |= {f"weights{k}": np.stack(weights) for k, weights in enumerate(zip(*ensemble.members, strict=True))}
    arrays["header"] = np.frombuffer(json.dumps(header, default=lambda offset: offset.freqstr).encode(), np.uint8)
    np.savez(file, **arrays)


@contextmanager
def read_model(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, Any], Ensemble, Panel]]:
    """Yield the arguments of `write_model`. An error here or in the block is reported as a damaged file."""
    problem = "is damaged or not a saved fastrnn forecaster"
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                # `write_model` does not compress, so larger entries indicate another writer.
                entries = archive.zip.infolist() if archive.zip else []
                if sum(entry.file_size for entry in entries) > os.path.getsize(path):
                    raise ValueError("compressed")
                arrays = dict(archive)
            header = json.loads(arrays["header"].tobytes(), object_hook=_decode_frequency)
            if header["format"] != FORMAT or header["version"] not in (1, VERSION):
                problem = f"has format version {header['version']!r}; expected 1 or {VERSION}"
                raise ValueError(problem)
            if header["version"] == 1:
                _migrate_version_1(header, arrays)
            yield header["options"], _read_ensemble(header, arrays), _read_panel(header, arrays)
        except Exception as error:  # the exception type depends on where the archive is damaged
            raise ValueError(f"{path} {problem}") from error


def _decode_frequency(fields: dict[str, Any]) -> Any:
    tuples: dict[str, Any] = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    return Frequency(**fields | tuples) if "weekmask" in fields else fields


def _migrate_version_1(header: dict[str, Any], arrays: Arrays) -> None:
    """Keep the point forecasts. The interval corrections are reset: they scaled a different standard error."""
    shape = header["shape"]
    shape.update(past_count=shape.pop("past"), future_count=shape.pop("ahead"), revision=1)
    zeros = np.zeros(len(arrays["ends"]) + 1, int)
    arrays.update(log_scales=zeros, baselines=zeros, default_error=arrays["typical"])


def _read_panel(header: dict[str, Any], arrays: Arrays) -> Panel:
    options, ds = header["options"], pd.Index(arrays["ds"])
    if zone := getattr(pd.Index(**header["ds"]), "tz", None):
        ds = ds.tz_localize("UTC").tz_convert(zone)
    values, starts, ends, limits = (arrays[name] for name in _HISTORIES)
    histories = Histories(values, starts, ends, limits, len(options["future_inputs"]))
    ids = None if header["ids"] is None else pd.Index(**header["ids"])
    columns = ["y", *options["past_inputs"], *options["future_inputs"]]
    return Panel(histories, ds, ids, header["frequency"], columns)


def _read_ensemble(header: dict[str, Any], arrays: Arrays) -> Ensemble:
    shape, cell = ModelShape(**header["shape"]), header["options"]["cell"]
    count, hidden, _ = arrays["weights1"].shape
    sizes = {f"weights{k}": (count, *size) for k, size in enumerate(get_weight_shapes(shape, cell, hidden))}
    members, rows = [[arrays[name][k] for name in sizes] for k in range(count)], (len(arrays["ends"]) + 1,)
    for name, size in (sizes | dict(zip(Calibration._fields, [(), rows, rows, (shape.horizon,)], strict=True))).items():
        if arrays[name].shape != size or not np.isfinite(arrays[name]).all():
            raise ValueError(f"{name} has shape {arrays[name].shape}; expected finite numbers of shape {size}")
    return Ensemble(shape, cell, members, Calibration._make(arrays[name][()] for name in Calibration._fields))
