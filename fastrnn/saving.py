"""Saving and loading a model's `params`.

A file is a NumPy .npz archive with the members "fastrnn_params", the format's version, and "arr_0", "arr_1" and so on.
Pickled lists of float arrays, which the from-scratch programs write, are read too.
"""

import io
import os
import pickle
import zipfile
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from fastrnn.engine import checks
from fastrnn.files import replace_file
from fastrnn.layers.common import iterate_assignments

VERSION = 1
FileName = str | os.PathLike[str]


class _PickledDtype:
    """A safe substitute for `numpy.dtype`, whose constructor and pickled state can describe arrays of raw pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype({"f2": np.float16, "f4": np.float32, "f8": np.float64}[code])

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray:
    """Replaces `numpy.ndarray`. Protocol 5 passes the contents to the constructor, and the others as state."""

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) == 4:
            self._fill(*arguments)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, pickled_dtype, is_fortran_order, content = state
        self._fill(content, pickled_dtype, shape, "F" if is_fortran_order else "C")

    def _fill(self, content: bytes, pickled_dtype: _PickledDtype, shape: tuple[int, ...], order: Any) -> None:
        self.array = np.frombuffer(content, pickled_dtype.dtype).reshape(shape, order=order)


class _ArrayUnpickler(pickle.Unpickler):
    """Resolves NumPy's array constructors to the substitutes above, and rejects every other global."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _PickledDtype if name == "dtype" else _PickledArray
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _read_pickle(file: BinaryIO) -> list[np.ndarray]:
    items = _ArrayUnpickler(file).load()
    if not isinstance(items, list) or not all(isinstance(item, _PickledArray) for item in items):
        raise ValueError("it does not hold a list of arrays")
    if not all(np.isfinite(item.array).all() for item in items):
        raise ValueError("it holds NaN or infinity")
    return [item.array for item in items]


def _read_archive(file: BinaryIO) -> list[np.ndarray]:
    with zipfile.ZipFile(file) as archive:

        def read_member(name: str) -> np.ndarray:  # zipfile verifies the checksum only on a complete read
            return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)

        if (version := read_member("fastrnn_params")) != VERSION:
            raise ValueError(f"its format has version {version}, and this fastrnn reads version {VERSION}")
        return [read_member(f"arr_{index}") for index in range(len(archive.namelist()) - 1)]


def save_params(params: Sequence[np.ndarray], file_name: FileName) -> None:
    """Write the arrays at full precision. If that fails, an existing file of this name is unchanged.

    Raises ValueError if an array holds NaN or infinity.
    """
    arrays = [checks.as_real_array(f"params[{index}]", param) for index, param in enumerate(params)]
    for index, array in enumerate(arrays):
        if not np.isfinite(array).all():
            raise ValueError(f"params[{index}] holds NaN or infinity, so {file_name} was not written")
    with replace_file(file_name) as file:
        np.savez(file, *arrays, fastrnn_params=VERSION)


def load_params(params: Sequence[np.ndarray], file_name: FileName) -> None:
    """Overwrite the arrays in place. A wrong or damaged file raises ValueError and changes none of them."""
    with open(file_name, "rb") as file:
        read = _read_archive if file.peek(2).startswith(b"PK") else _read_pickle
        try:
            saved = read(file)
        except Exception as error:  # damaged bytes can make a parser raise nearly anything
            raise ValueError(f"{file_name} is damaged or is not a file of parameters: {error}") from error
    if len(saved) != len(params):
        raise ValueError(f"{file_name} holds {len(saved)} arrays; expected {len(params)}, like the model")
    for index, (array, param) in enumerate(zip(saved, params, strict=True)):
        if array.shape != param.shape:
            raise ValueError(f"{file_name} has the shape {array.shape} for params[{index}]; expected {param.shape}")
        if not param.flags.writeable:
            raise ValueError(f"params[{index}] is read-only; expected a writable array")
        try:
            with np.errstate(over="raise", under="ignore"):
                saved[index] = array.astype(param.dtype, casting="same_kind", copy=False)
        except (FloatingPointError, TypeError) as error:
            raise ValueError(f"{file_name} has values for params[{index}] that {param.dtype} cannot hold") from error
    list(iterate_assignments(params, saved))


class BaseModel:
    """Gives a model with `params` the methods `save_params` and `load_params`. The default file is <ClassName>.pkl."""

    params: list[np.ndarray]

    def _resolve_file_name(self, file_name: FileName | None) -> FileName:
        return f"{type(self).__name__}.pkl" if file_name is None else file_name

    def save_params(self, file_name: FileName | None = None) -> None:
        save_params(self.params, self._resolve_file_name(file_name))

    def load_params(self, file_name: FileName | None = None) -> None:
        load_params(self.params, self._resolve_file_name(file_name))
