"""The embedding layer."""

import numpy as np

from fastrnn.engine import checks, memory
from fastrnn.kernels.training.embedding import gather, scatter
from fastrnn.layers import common


class TimeEmbedding:
    """Integer ids (N, T) -> the rows of W (V, D), as (N, T, D). An id outside W raises IndexError.

    >>> TimeEmbedding(np.array([[0.5], [1.5]])).forward([[1, 1, 0]]).ravel()
    array([1.5, 1.5, 0.5])
    """

    def __init__(self, W: np.ndarray) -> None:
        self.params = [W]
        self.grads = [np.zeros_like(self._get_weight())]
        self._saved: tuple[np.ndarray, tuple[int, ...], int, np.dtype] | None = None

    @property
    def W(self) -> np.ndarray:
        return self.params[0]

    @W.setter
    def W(self, value: np.ndarray) -> None:
        self.params[0] = value

    def _get_weight(self) -> np.ndarray:
        W = self.params[0]
        dtype = checks.get_float_dtype("W", W)
        if W.ndim != 2:
            raise ValueError(f"W has shape {W.shape}; expected (V, D)")
        return W.astype(dtype, copy=False)

    def forward(self, xs: np.ndarray) -> np.ndarray:
        W = self._get_weight()
        xs = checks.as_real_array("xs", xs)
        if xs.ndim != 2:
            raise ValueError(f"xs has shape {xs.shape}; expected (N, T)")
        ids, (V, D) = common.as_flat_int64("xs", xs), W.shape
        out = memory.allocate_output((*xs.shape, D), W.dtype)
        invalid_index = gather[W.dtype](len(ids), V, D, ids, out.reshape(len(ids), D), W)
        if invalid_index >= 0:
            raise IndexError(f"xs holds the id {ids[invalid_index]}; expected 0 to {V - 1}")
        self._saved = ids, out.shape, V, W.dtype
        return out

    def backward(self, dout: np.ndarray) -> None:
        """Overwrite `grads`. The gradients of repeated ids add up."""
        if self._saved is None:
            raise RuntimeError(common.NO_FORWARD)
        (ids, shape, V, dtype), dW = self._saved, self.grads[0]
        D = shape[-1]
        drows = checks.validate_shape("dout", dout, shape).astype(dtype, copy=False).reshape(len(ids), D)
        common.validate_kernel_array("the gradient of W", dW, (V, D), dtype, True)
        dW.fill(0)
        scatter[dtype](len(ids), V, D, ids, drows, dW)
