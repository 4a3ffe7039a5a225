"""Validation of a caller's arguments. Kernels validate nothing."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastrnn.engine import memory
from fastrnn.engine.description import Cell, Weights

NO_TAPE = "backward came before forward; expected a forward pass that keeps its tape"
FLOAT_TYPES = (np.dtype(np.float32), np.dtype(np.float64))


class Sizes(NamedTuple):
    """What a layer's weights imply. P is the width of h."""

    dtype: np.dtype
    D: int
    H: int
    P: int


def describe_value(value: Any) -> str:
    return f"a {value.dtype} array" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"


def get_float_dtype(name: str, value: Any) -> np.dtype:
    """The native dtype of a float32 or float64 array of either byte order."""
    if not isinstance(value, np.ndarray) or value.dtype.type not in (np.float32, np.float64):
        raise TypeError(f"{name} is {describe_value(value)}; expected a float32 or float64 array")
    return np.dtype(value.dtype.type)


def as_real_array(name: str, value: Any) -> np.ndarray:
    """An array of any real type, without a copy where it is one already."""
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; expected a plain one, with the masked values filled in")
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is ragged; expected a rectangular array") from error
    if value.dtype.kind not in "fiub":
        raise TypeError(f"{name} has dtype {value.dtype}; expected float, integer or bool")
    return value


def validate_shape(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A real array of this shape."""
    array = as_real_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}")
    return array


def validate_state(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    """None, or an array of this shape converted to this type."""
    if value is None or (type(value) is np.ndarray and value.dtype is dtype and value.shape == shape):
        return value
    return validate_shape(name, value, shape).astype(dtype, copy=False)


def validate_sequence(name: str, value: Any, D: int) -> np.ndarray:
    """A real (N, T, D) array. Its type is converted later, a span at a time."""
    array = as_real_array(name, value)
    if array.ndim != 3 or array.shape[2] != D:
        raise ValueError(f"{name} has shape {array.shape}; expected (N, T, {D})")
    return array


def remove_broadcast(array: np.ndarray) -> np.ndarray:
    """Return a view in which each axis of stride 0 has length 1."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)] if 0 in array.strides else array


def _remove_broadcast_checked(array: np.ndarray) -> np.ndarray:
    """Without the repeats of a broadcast axis, so that a pass that cannot fit is not slow to say so."""
    array = remove_broadcast(array)
    memory.check_available_memory(2 * array.nbytes, memory.SIZE_ADVICE)
    return array


def _restore_broadcast(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast again, but writable: PyTorch warns of arrays that are not."""
    return array if array.shape == shape else as_strided(array, shape, np.broadcast_to(array, shape).strides)


def validate_lengths(value: Any, N: int, T: int) -> np.ndarray:
    """A copy, as int64."""
    array = _remove_broadcast_checked(validate_shape("lengths", value, (N,)))
    if N and array.dtype.kind not in "iu":
        raise TypeError(f"lengths has dtype {array.dtype}; expected integers")
    lengths = array.astype(np.int64)
    if N and (unsigned := lengths.view(np.uint64))[unsigned.argmax()] > T:  # a negative length becomes a large one
        raise ValueError(f"lengths run from {array.min()} to {array.max()}; expected 0 to T = {T}")
    return _restore_broadcast(lengths, (N,))


def validate_flags(name: str, value: Any, N: int, T: int) -> np.ndarray:
    """A copy, as bool."""
    array = _remove_broadcast_checked(validate_shape(name, value, (N, T)))
    flags = array.astype(bool)
    if array.dtype.kind != "b" and (array != flags).any():
        raise ValueError(f"{name} holds {array[array != flags][0]}; expected only True and False, or 1 and 0")
    return _restore_broadcast(flags, (N, T))


def validate_masks(value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A dense copy."""
    return validate_shape("recurrent_masks", value, shape).astype(dtype, order="C")


def _describe_weights(arrays: Weights) -> tuple[Any, ...]:
    """Shapes and types, flat so that they hash quickly."""
    Wx, Wh, bx, bh, Wp = arrays
    try:
        return (
            None if Wx is None else (Wx.shape, Wx.dtype, type(Wx)),
            None if Wh is None else (Wh.shape, Wh.dtype, type(Wh)),
            None if bx is None else (bx.shape, bx.dtype, type(bx)),
            None if bh is None else (bh.shape, bh.dtype, type(bh)),
            None if Wp is None else (Wp.shape, Wp.dtype, type(Wp)),
        )
    except AttributeError:
        return tuple(a if a is None else (getattr(a, "shape", ()), getattr(a, "dtype", None), type(a)) for a in arrays)


def validate_weights(cell: Cell, arrays: Weights) -> Sizes:
    return _compute_sizes(cell, _describe_weights(arrays))


@functools.lru_cache(maxsize=256)
def _compute_sizes(cell: Cell, layout: tuple[Any, ...]) -> Sizes:
    has_projection = cell.has_projection
    present = dict(zip(("Wx", "Wh", "b" if layout[3] is None else "bx", "bh", "Wp"), layout, strict=True))
    for name in ("Wx", "Wh", "Wp") if has_projection else ("Wx", "Wh"):
        if present[name] is None:
            raise TypeError(f"{name} is None; expected a NumPy array")
    present = {name: metadata for name, metadata in present.items() if metadata is not None}
    for name, (shape, dtype, kind) in present.items():
        if not issubclass(kind, np.ndarray):
            raise TypeError(f"{name} is a {kind.__name__}; expected a NumPy array")
        if dtype not in FLOAT_TYPES:
            raise TypeError(f"{name} has dtype {dtype}; expected float32 or float64")
        if dtype != present["Wx"][1]:
            raise TypeError(f"{name} has dtype {dtype}; expected {present['Wx'][1]}, like Wx")
        if name.startswith("W") and len(shape) != 2:
            raise ValueError(f"{name} has shape {shape}; expected a matrix")

    D, P = present["Wx"][0][0], present["Wh"][0][0]
    H = present["Wp"][0][0] if has_projection else P
    columns = len(cell.gates) * H
    expected = {"Wh": (P, columns), "Wx": (D, columns), "Wp": (H, P) if has_projection else None}
    for name in sorted(present, key="Wh".__ne__):  # Wh determines H, so its error is reported first
        if present[name][0] != (shape := expected.get(name, (columns,))):
            raise ValueError(f"{name} has shape {present[name][0]}; expected {shape} for {cell.name} with H = {H}")
    return Sizes(np.dtype(present["Wx"][1].type), D, H, P)


def validate_gradients(arrays: Weights, targets: Weights) -> None:
    """Each target is None, or a writable array like its weight."""
    for name, target, weight in zip(Weights._fields, targets, arrays, strict=True):
        if target is None:
            continue
        if weight is None or not isinstance(target, np.ndarray) or target.dtype != weight.dtype:
            raise TypeError(f"the gradient of {name} is {describe_value(target)}; expected {describe_value(weight)}")
        if target.shape != weight.shape:
            raise ValueError(f"the gradient of {name} has shape {target.shape}; expected {weight.shape}")
        if not target.flags.writeable:
            raise ValueError(f"the gradient of {name} is read-only; expected a writable array")
