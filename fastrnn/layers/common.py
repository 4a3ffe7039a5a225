"""Validation and conversion of the layers' arguments."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastrnn.engine import checks

NO_FORWARD = "backward came before forward; expected a forward pass first"


def iterate_assignments(targets: Sequence[np.ndarray], sources: Sequence[np.ndarray]) -> Iterator[None]:
    """Passed to `list`, it overwrites all `targets` before SIGINT is handled. `np.copyto` can be interrupted."""
    assign: Callable[..., None] = operator.setitem
    return map(assign, targets, itertools.repeat(...), sources)


def convert_weights(names: Sequence[str], params: Sequence[Any]) -> list[np.ndarray]:
    """`params` in the float type of the first and in native byte order. Only arrays of another dtype are copied."""
    if len(params) != len(names):
        raise ValueError(f"params has {len(params)} arrays; expected {', '.join(names)}")
    dtype, *_ = map(checks.get_float_dtype, names, params)
    return [param if param.dtype == dtype else param.astype(dtype) for param in params]


def validate_kernel_array(
    name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype, is_output: bool = False
) -> None:
    """Require an array of `shape` and `dtype`, which a kernel can use without conversion."""
    if not isinstance(value, np.ndarray) or value.dtype != dtype:
        raise TypeError(f"{name} is {checks.describe_value(value)}; expected a {dtype} array")
    if value.shape != shape:
        raise ValueError(f"{name} has shape {value.shape}; expected {shape}")
    if is_output and not value.flags.writeable:
        raise ValueError(f"{name} is read-only; expected a writable array")


def as_float_array(name: str, value: Any) -> np.ndarray:
    """For layers without weights: float64 in either byte order gives native float64, and other types float32."""
    array = checks.as_real_array(name, value)
    if array.dtype in checks.FLOAT_TYPES:
        return array
    return array.astype(np.float64 if array.dtype.type is np.float64 else np.float32)


def as_flat_int64(name: str, array: np.ndarray) -> np.ndarray:
    """A flat copy, as int64. Floats must be whole numbers."""
    if array.dtype.kind not in "iuf" and array.size:
        raise TypeError(f"{name} has dtype {array.dtype}; expected integers")
    if array.dtype.kind == "f":
        is_integer = (array == np.trunc(array)) & (np.abs(array) < np.float64(2**63))
        if not is_integer.all():
            raise TypeError(f"{name} holds {array[~is_integer][0]}; expected integers")
    return array.astype(np.int64, order="C").ravel()
