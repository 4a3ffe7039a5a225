"""The affine layer."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastrnn.codegen.record import StoredRecord
from fastrnn.engine import checks, memory, threads
from fastrnn.engine.runtime import get_runtime
from fastrnn.kernels.training import affine as kernels
from fastrnn.layers import common

Shape = tuple[int, ...]


class _Plan(NamedTuple):
    runtime: StoredRecord
    M: int
    D: int
    O: int
    y_shape: Shape
    is_wide: bool
    allocate_x: memory.Allocator
    allocate_y: memory.Allocator


@functools.lru_cache(maxsize=256)
def _make_plan(x: Shape, W: Shape, b: Shape, dtype: np.dtype) -> _Plan:
    """Validate the shapes. Cached, since a small layer's product takes less time than the validation."""
    if len(W) != 2 or b != W[1:]:
        raise ValueError(f"W and b have the shapes {W} and {b}; expected (D, O) and (O,)")
    (D, O), M = W, math.prod(x[:-1])
    if len(x) < 2 or x[-1] != D:
        raise ValueError(f"x has shape {x}; expected (N, {D}) or (N, T, {D})")
    y_shape, is_wide = (*x[:-1], O), M >= 96 and O >= 2048 and 0 < D <= 256
    allocate_x, allocate_y = memory.make_output_allocator(x, dtype), memory.make_output_allocator(y_shape, dtype)
    return _Plan(StoredRecord(get_runtime(dtype)), M, D, O, y_shape, is_wide, allocate_x, allocate_y)


class TimeAffine:
    """x W + b over the last axis, such as (N, T, D) -> (N, T, O) or (N, D) -> (N, O). W is (D, O) and b is (O,).

    >>> layer = TimeAffine(np.array([[1.0], [2.0]]), np.array([0.5]))
    >>> layer.forward([[1, 1], [0, 3]])
    array([[3.5],
           [6.5]])
    """

    def __init__(self, W: np.ndarray, b: np.ndarray) -> None:
        self.params = [W, b]
        W, b = common.convert_weights(("W", "b"), self.params)
        if W.ndim != 2:
            raise ValueError(f"W has shape {W.shape}; expected (D, O)")
        common.validate_kernel_array("b", b, W.shape[1:], W.dtype)
        self.grads = [np.zeros_like(W), np.zeros_like(b)]
        self.x: np.ndarray | None = None

    def _get_weights(self) -> list[np.ndarray]:
        W, b = params = self.params
        if W.dtype is b.dtype and W.dtype in checks.FLOAT_TYPES:
            return params
        return common.convert_weights(("W", "b"), params)

    def forward(self, x: np.ndarray) -> np.ndarray:
        """Return x W + b, and keep a copy of x for `backward`."""
        W, b = self._get_weights()
        dtype, source = W.dtype, checks.as_real_array("x", x)
        stored_runtime, M, D, O, _, is_wide, allocate_x, allocate_y = _make_plan(source.shape, W.shape, b.shape, dtype)
        x = allocate_x()
        x[...] = source
        self.x = x
        y = y_rows = allocate_y()
        if M and O:
            if x.ndim > 2:
                x, y_rows = x.reshape(M, D), y.reshape(M, O)
            task_count = threads.choose_task_count(M * D * O)
            arguments = stored_runtime.address, task_count, M, D, O, y_rows, x, W, b
            kernels.affine_forward[dtype](
                arguments, threads.get_pool(task_count), kernels.run_wide_forward_task[dtype] if is_wide else 0
            )
        return y

    def backward(self, dout: np.ndarray, *, need_dx: bool = True) -> np.ndarray | None:
        """From the gradient of the output, overwrite `grads` and return the gradient of x."""
        x, (W, b), (dW, db) = self.x, self._get_weights(), self.grads
        if x is None:
            raise RuntimeError(common.NO_FORWARD)
        dtype = W.dtype
        stored_runtime, M, D, O, y_shape, is_wide, _, _ = _make_plan(x.shape, W.shape, b.shape, dtype)
        common.validate_kernel_array("the gradient of W", dW, (D, O), dtype, True)
        common.validate_kernel_array("the gradient of b", db, (O,), dtype, True)
        dy = checks.validate_shape("dout", dout, y_shape).astype(dtype, copy=False)
        if not dy.size:
            dW[...] = db[...] = 0
            return np.zeros_like(x) if need_dx else None

        dx = dx_rows = memory.allocate_output(x.shape, dtype) if need_dx else None
        if x.ndim > 2:
            x, dy, dx_rows = x.reshape(M, D), dy.reshape(M, O), None if dx is None else dx.reshape(M, D)
        task_count, task, dxs = threads.choose_task_count(M * D * O), 0, None
        if is_wide:
            task_count, task = min(task_count, O // kernels.BACKWARD_COLUMNS), kernels.run_wide_backward_task[dtype]
            dxs = memory.allocate_output((task_count, M, D), dtype) if need_dx else None
        arguments = (stored_runtime.address, task_count, M, D, O, dy, x, W, db), dW, dxs
        kernels.affine_backward[dtype](arguments, dx_rows, threads.get_pool(task_count), task)
        return dx
