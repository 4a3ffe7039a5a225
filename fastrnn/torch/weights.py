"""The engine's views of a module's weights, which PyTorch lists flat."""

from collections.abc import Callable, Sequence
from itertools import accumulate, compress
from operator import attrgetter, call, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrnn.engine import Weights
from fastrnn.torch.tensors import NO_FORMAT, Allocator, get_format


def _name_weights(slot_weights: Sequence[Any]) -> Weights:
    """PyTorch lists two matrices, then two biases or none, then a projection or none."""
    return (
        Weights(slot_weights[0], slot_weights[1], Wp=slot_weights[2])
        if len(slot_weights) == 3
        else Weights(*slot_weights)
    )


def group_weights(flat: Sequence[Any], slot_count: int, direction_count: int) -> list[list[Weights]]:
    """Group weights as [layer][direction]. Slots are layers times directions."""
    size = len(flat) // slot_count
    named = [_name_weights(flat[k : k + size]) for k in range(0, len(flat), size)]
    return [named[k : k + direction_count] for k in range(0, slot_count, direction_count)]


_transpose = attrgetter("T")
_TORCH_DTYPES = {np.float32: torch.float32, np.float64: torch.float64}


class _GradientPlan(NamedTuple):
    """Allocators of the needed gradients and of a final None, and getters that index the list of their results."""

    allocators: list[Allocator]
    flat: Callable[[Sequence[Any]], tuple[Any, ...]]
    by_slot: Sequence[Callable[[Sequence[Any]], tuple[Any, ...]]]


class WeightViews:
    """`arrays` are views of the weights, in PyTorch's flat order and shapes."""

    def __init__(self, arrays: Sequence[np.ndarray], slot_count: int, direction_count: int) -> None:
        self.arrays, self.slot_count, self.direction_count = arrays, slot_count, direction_count
        grouped = group_weights([array.T for array in arrays], slot_count, direction_count)
        self.grouped = grouped[0][0] if slot_count == 1 else grouped
        self.flat = grouped[0][0] if slot_count == 1 else [slot_weights for layer in grouped for slot_weights in layer]
        self._gradient_plans: dict[tuple[bool, ...], _GradientPlan] = {}

    def _plan_gradients(self, needed: tuple[bool, ...]) -> _GradientPlan:
        indices = [count - 1 if is_needed else -1 for count, is_needed in zip(accumulate(needed), needed, strict=True)]
        by_slot = [
            itemgetter(*(-1 if k is None else k for k in slot))
            for (slot,) in group_weights(indices, self.slot_count, 1)
        ]
        dtype = _TORCH_DTYPES[self.arrays[0].dtype.type]
        formats = [get_format(array.shape, dtype, _transpose, False) for array in compress(self.arrays, needed)]
        plan = _GradientPlan(
            [tensor_format.allocate for tensor_format in (*formats, NO_FORMAT)], itemgetter(*indices), by_slot
        )
        return self._gradient_plans.setdefault(needed, plan)

    def allocate_gradients(self, needed: tuple[bool, ...]) -> tuple[Any, tuple[Tensor | None, ...]]:
        """Return uninitialised gradients: as views that the engine takes, and as tensors in flat order."""
        allocators, flat, by_slot = self._gradient_plans.get(needed) or self._plan_gradients(needed)
        tensors, views = zip(*map(call, allocators), strict=True)
        return by_slot[0](views) if self.slot_count == 1 else [select(views) for select in by_slot], flat(tensors)
