"""One training step: forward, backward, sum the gradients of tied weights, clip, update."""

import inspect
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastrnn.layers.common import iterate_assignments
from fastrnn.optimizers import clip_grads
from fastrnn.optimizers.rules import Optimizer


class TiedParams:
    """Which parameters are the same memory as an earlier one, or its transpose. Equal values do not count."""

    def __init__(self, params: Sequence[np.ndarray]) -> None:
        self.params = tuple(params)
        self.duplicates: list[tuple[int, int, bool]] = []  # first index, duplicate's index, is transposed
        index_by_layout: dict[tuple[Any, ...], int] = {}
        for index, param in enumerate(params):
            layout, transposed = ((param.ctypes.data, view.shape, view.strides) for view in (param, param.T))
            first = index_by_layout.get(layout, index_by_layout.get(transposed))
            if first is None:
                index_by_layout[layout] = index
            else:
                self.duplicates.append((first, index, layout not in index_by_layout))
        self.unique_indices = list(index_by_layout.values())

    def is_valid_for(self, params: Sequence[np.ndarray]) -> bool:
        return len(params) == len(self.params) and all(map(operator.is_, params, self.params))

    def merge_gradients(self, grads: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Add each duplicate's gradient to the first one's, and return the unique parameters and their gradients."""
        with np.errstate(over="ignore", invalid="ignore"):  # the update reports it
            for first, duplicate, transposed in self.duplicates:
                np.add(grads[first], grads[duplicate].T if transposed else grads[duplicate], out=grads[first])
        return [self.params[index] for index in self.unique_indices], [grads[index] for index in self.unique_indices]


def _update_with_rollback(optimizer: Any, params: Sequence[np.ndarray], grads: Sequence[np.ndarray]) -> None:
    """Restore `params` if a third-party optimiser raises or writes a non-finite value."""
    for index, grad in enumerate(grads):
        if not np.isfinite(grad).all():
            raise FloatingPointError(f"grads[{index}] holds NaN or infinity")
    restore = iterate_assignments(params, [param.copy("K") for param in params])
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            optimizer.update(params, grads)
        for index, param in enumerate(params):
            if not np.isfinite(param).all():
                raise FloatingPointError(f"params[{index}] overflowed")
    except BaseException:
        list(restore)
        raise


class TrainingStep:
    """A step changes all weights or none. It raises FloatingPointError rather than leave one that is not finite."""

    def __init__(self, model: Any, optimizer: Any, max_grad: float | None) -> None:
        self.model, self.max_grad = model, max_grad
        self.backward = model.backward
        if "need_dx" in inspect.signature(model.backward).parameters:
            self.backward = partial(model.backward, need_dx=False)
        self.update = (
            optimizer.update if isinstance(optimizer, Optimizer) else partial(_update_with_rollback, optimizer)
        )
        self.tied_params = TiedParams(model.params)

    def run(self, x: np.ndarray, t: np.ndarray) -> float:
        """Return the loss before the update."""
        model = self.model
        loss = float(model.forward(x, t))
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        self.backward()
        params, grads = model.params, model.grads
        if not self.tied_params.is_valid_for(params):
            self.tied_params = TiedParams(params)
        if self.tied_params.duplicates:
            params, grads = self.tied_params.merge_gradients(grads)
        if self.max_grad is not None:
            clip_grads(grads, self.max_grad)
        self.update(params, grads)
        return loss
