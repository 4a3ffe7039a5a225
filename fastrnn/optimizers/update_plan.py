"""The address tables of the update kernel, built once for a list of parameters, gradients and state."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from fastrnn.engine import checks, threads
from fastrnn.kernels.training.update import run_update_task, update

Arrays = Sequence[np.ndarray]


def validate_arrays(params: Arrays, grads: Arrays, state: list[list[np.ndarray]]) -> None:
    if len(grads) != len(params):
        raise ValueError(f"grads has {len(grads)} arrays; expected {len(params)}, like params")
    for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
        checks.get_float_dtype(f"params[{index}]", param)
        if not param.flags.writeable:
            raise ValueError(f"params[{index}] is read-only; expected a writable array")
        checks.validate_shape(f"grads[{index}]", grad, param.shape)
    shapes = [param.shape for param in params]
    for moment in state:
        if (expected_shapes := [array.shape for array in moment]) != shapes:
            raise ValueError(f"params have the shapes {shapes}; expected {expected_shapes}, as in the first update")


class UpdatePlan:
    """The addresses of one list of parameters and gradients. It holds a reference to each array that they point into.

    `state` holds one list of arrays per moment, which are converted in place to their parameters' layout. A gradient
    of another layout, or a parameter that is not contiguous, is copied to a contiguous buffer on every step.
    The arrays must have passed `validate_arrays`, and no parameter may share memory with another array.
    """

    def __init__(self, params: Arrays, grads: Arrays, state: list[list[np.ndarray]]) -> None:
        self.arrays = (*params, *grads)
        self.loads: list[Callable[[], Any]] = []
        self.stores: list[Callable[[], Any]] = []
        rows: dict[np.dtype, dict[int, list[int]]] = {}
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            order: Literal["C", "F"] = "F" if param.flags.fnc else "C"
            dtype = np.dtype(param.dtype.type)  # in native byte order
            for moment in state:
                moment[index] = np.asarray(moment[index], dtype, order)
            p, g = self._as_contiguous(param, dtype, order), self._as_contiguous(grad, dtype, order)
            if p is not param:
                self.stores.append(partial(operator.setitem, param, ..., p))  # np.copyto is interruptible
            addresses = [array.ctypes.data for array in (p, g, *(moment[index] for moment in state))]
            rows.setdefault(dtype, {})[index] = [param.size, *addresses, 0, 0][:5]
        self.size = sum(param.size for param in params)
        self.failure_buffer = np.zeros(1, np.int64)
        self.groups = [
            (update[dtype], run_update_task[dtype], list(group), np.array(list(group.values()), np.int64).ravel())
            for dtype, group in rows.items()
        ]

    def _as_contiguous(self, array: np.ndarray, dtype: np.dtype, order: Literal["C", "F"]) -> np.ndarray:
        if isinstance(array, np.ndarray) and array.dtype == dtype and array.flags[order]:
            return array
        copy = np.empty(np.shape(array), dtype, order)
        self.loads.append(partial(np.copyto, copy, array))
        return copy

    def is_valid_for(self, params: Arrays, grads: Arrays) -> bool:
        arrays = self.arrays
        return 2 * len(params) == 2 * len(grads) == len(arrays) and all(map(operator.is_, (*params, *grads), arrays))

    def dry_run_update(self, rule: tuple[float, ...], step: int) -> list[Callable[[], Any]]:
        """Check that update number `step` stays finite, without writing, and return the calls that commit it."""
        for load in self.loads:
            load()
        task_count, calls = threads.choose_task_count(self.size), []
        pool = threads.get_pool(task_count)
        for kernel, task, indices, table in self.groups:
            failed_index = kernel((len(indices), table, self.failure_buffer, task_count, rule, False), pool, task)
            if failed_index >= 0:
                raise FloatingPointError(self._describe_failure(indices[failed_index], step))
            calls.append(
                partial(kernel, (len(indices), table, self.failure_buffer, task_count, rule, True), pool, task)
            )
        return calls + self.stores

    def _describe_failure(self, index: int, step: int) -> str:
        param, grad = self.arrays[index], self.arrays[len(self.arrays) // 2 + index]
        for name, array in (f"params[{index}]", param), (f"grads[{index}]", grad):
            if not np.isfinite(array).all():
                return f"{name} holds NaN or infinity in update {step}, which was not applied"
        return f"params[{index}] would overflow in update {step}, which was not applied"
