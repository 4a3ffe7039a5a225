"""Updates of parameters that share memory with each other or with a gradient, such as tied weights."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fastrnn.kernels.training.update import ADAM, Rule
from fastrnn.optimizers.update_plan import Arrays, UpdatePlan

MAX_OVERLAP_WORK = 100_000  # the exact test is NP-complete; beyond this many candidates, assume an overlap


def _shares_memory(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def has_aliased_params(params: Arrays, grads: Arrays) -> bool:
    """Whether an element of a parameter is also an element of another parameter or of a gradient."""
    arrays = [*params, *map(np.asarray, grads)]
    if len({id(array) for array in arrays if array.flags.owndata}) == len(arrays):
        return False
    open_ranges: list[tuple[int, int]] = []  # the end address and index of the arrays that contain `start`
    for (start, end), index in sorted((byte_bounds(array), index) for index, array in enumerate(arrays)):
        open_ranges = [(other_end, other) for other_end, other in open_ranges if other_end > start]
        for _, other in open_ranges:
            if min(index, other) < len(params) and _shares_memory(arrays[index], arrays[other]):
                return True
        open_ranges.append((end, index))
    return False


class SequentialUpdatePlan(UpdatePlan):
    """Updates one parameter after another, as a NumPy loop does, so that each update sees the earlier ones."""

    def __init__(self, params: Arrays, grads: Arrays, state: list[list[np.ndarray]]) -> None:
        self.arrays = (*params, *grads)
        self._params = tuple(params)
        self._updates = []
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            grad_copy, moments = np.empty_like(param, param.dtype.type), [[moment[index]] for moment in state]
            self._updates.append((grad_copy, grad, UpdatePlan([param], [grad_copy], moments)))
            for moment, (converted,) in zip(state, moments, strict=True):
                moment[index] = converted
        self._targets = [*params, *(array for moment in state for array in moment)]

    def _apply_updates(self, rule: Rule, step: int) -> int | None:
        """Return the index of the first parameter whose update is not finite, or None."""
        if rule.kind == ADAM:  # weight decay comes before all updates
            for param in self._params:
                param *= rule.c
            rule = rule._replace(c=1.0)
        for index, (grad_copy, grad, plan) in enumerate(self._updates):
            grad_copy[...] = grad
            try:
                list(map(operator.call, plan.dry_run_update(rule, step)))
            except FloatingPointError:
                return index
        return None

    def _snapshot_targets(self) -> list[Callable[[], Any]]:
        """Calls that restore the current values of the parameters and the state."""
        return [partial(operator.setitem, array, ..., array.copy("K")) for array in self._targets]

    def dry_run_update(self, rule: tuple[float, ...], step: int) -> list[Callable[[], Any]]:
        """Apply the step, record its results and roll it back. Return the calls that store the results."""
        rollback = map(operator.call, self._snapshot_targets())
        try:
            with np.errstate(all="ignore"):
                failed_index = self._apply_updates(Rule._make(rule), step)
            stores = self._snapshot_targets()
        finally:
            list(rollback)
        if failed_index is not None:
            raise FloatingPointError(self._describe_failure(failed_index, step))
        return stores
