"""The dropout layer."""

import numpy as np

from fastrnn.engine import checks
from fastrnn.layers import common


class TimeDropout:
    """While `train_flg` is set, zero a fraction `dropout_ratio` of the values and scale the others up.

    Each such call draws one global `np.random.rand` of the input's shape, so `np.random.seed` fixes the masks.

    >>> sorted(set(TimeDropout(0.5).forward(np.ones((4, 5, 6))).ravel().tolist()))
    [0.0, 2.0]
    """

    def __init__(self, dropout_ratio: float = 0.5) -> None:
        if not 0 <= dropout_ratio < 1:
            raise ValueError(f"dropout_ratio is {dropout_ratio}; expected at least 0 and less than 1")
        self.params: list[np.ndarray] = []
        self.grads: list[np.ndarray] = []
        self.dropout_ratio = dropout_ratio
        self.train_flg = True
        self.mask: np.ndarray | None = None
        self._shape: tuple[int, ...] | None = None

    def forward(self, xs: np.ndarray) -> np.ndarray:
        xs = common.as_float_array("xs", xs)
        self._shape, self.mask = xs.shape, None
        if not self.train_flg:
            return xs
        is_kept = np.random.rand(*xs.shape) > self.dropout_ratio
        self.mask = np.multiply(is_kept, 1 / (1 - self.dropout_ratio), dtype=xs.dtype)
        return xs * self.mask

    def backward(self, dout: np.ndarray) -> np.ndarray:
        if self._shape is None:
            raise RuntimeError(common.NO_FORWARD)
        dout = checks.validate_shape("dout", dout, self._shape)
        return dout if self.mask is None else dout * self.mask
