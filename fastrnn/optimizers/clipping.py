"""Clipping by the global norm."""

import math
from collections.abc import Sequence

import numpy as np

from fastrnn.engine import checks
from fastrnn.kernels.training.update import scale, sum_squares


def _compute_norm(rows: list[np.ndarray], prescale: float) -> float:
    return math.sqrt(sum([sum_squares[row.dtype](row, len(row), prescale) for row in rows])) / prescale


def clip_grads(grads: Sequence[np.ndarray], max_norm: float) -> None:
    """Scale all gradients in place by max_norm / (their joint L2 norm + 1e-6), if that is below 1.

    Gradients that hold NaN or infinity are left unchanged, and `update` then raises.

    >>> grads = [np.array([3.0]), np.array([4.0])]
    >>> clip_grads(grads, 1)
    >>> np.concatenate(grads).round(6)
    array([0.6, 0.8])
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm is {max_norm}; expected 0 or more")
    rows = []
    for index, grad in enumerate(grads):
        dtype = checks.get_float_dtype(f"grads[{index}]", grad)
        if not grad.flags.writeable:
            raise ValueError(f"grads[{index}] is read-only; expected a writable array")
        rows.append(np.asarray(grad, dtype).ravel("K"))
    norm = _compute_norm(rows, 1.0)
    if norm == math.inf:  # the squares can overflow while the gradient is finite
        norm = _compute_norm(rows, 2.0 ** (-0.75 * min(np.finfo(row.dtype).maxexp for row in rows)))
    factor = max_norm / (norm + 1e-6)
    if factor < 1 and norm < math.inf:
        for grad, row in zip(grads, rows, strict=True):
            if grad.flags.forc and grad.dtype.isnative and factor > 1e-30:  # kernels read a subnormal factor as zero
                scale[row.dtype](row, len(row), factor)
            else:
                grad *= np.float64(factor)
