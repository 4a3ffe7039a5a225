"""Which of the caller's tensors a backward pass may depend on: those that `torch.nn` saves too.

A caller may overwrite any other between forward and backward. `tests/torch/test_ownership.py` compares with PyTorch.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastrnn.torch.prepared import BATCH_FIRST, CallConfig
from fastrnn.torch.weights import WeightViews, group_weights


def select_copied_inputs(
    config: CallConfig, inputs: Sequence[Any], weights: Sequence[Tensor], autocast: bool
) -> list[bool]:
    """Return, for x, h0 and c0, whether the graph must save a copy.

    `torch.nn` saves an input only for the gradient of the weight that multiplies it. A sequence module first makes it
    contiguous in time-first order, and autocast first converts it.
    """
    x, h0, c0 = inputs
    layers: Any = group_weights(weights, config.slot_count, config.direction_count)
    needs_x = False not in [slot.Wx.requires_grad for slot in layers[0]]
    needs_state = False not in [slot.Wh.requires_grad for layer in layers for slot in layer]

    def is_copied(tensor: Tensor | None, is_needed: bool) -> bool:
        if tensor is None:
            return False
        return autocast or not is_needed or not (config.layout.is_step or tensor.is_contiguous())

    time_first = x.detach().transpose(0, 1) if config.layout is BATCH_FIRST else x
    return [is_copied(time_first, needs_x), is_copied(h0, needs_state), is_copied(c0, needs_state)]


def select_used_weights(config: CallConfig, inputs: Sequence[Any], weights: Sequence[Tensor], T: int) -> list[bool]:
    """Return, for each weight, whether a backward pass from the tape uses its values. It uses no bias."""
    x, h0, c0 = inputs
    trains_state = True in [state is not None and state.requires_grad for state in (h0, c0)]
    uses_Wh = T > 1 or (h0 is not None and h0.requires_grad)
    used: set[Any] = set()
    uses_Wx = x.requires_grad
    layers: Any = group_weights(range(len(weights)), config.slot_count, config.direction_count)
    for layer in layers:
        for slot in layer:
            used |= {slot.Wx if uses_Wx else None, slot.Wh if uses_Wh else None, slot.Wp}
        is_trained = True in [weights[index].requires_grad for slot in layer for index in slot if index is not None]
        uses_Wx = uses_Wx or trains_state or is_trained  # for the layer above
    return [index in used for index in range(len(weights))]


class WeightCopier:
    """Copies weights for backward. Live graphs share one copy while the values are equal, as a loop of steps needs."""

    def __init__(self) -> None:
        self._get_last_copy: Callable[[], WeightViews | None] = lambda: None

    def copy(self, weights: WeightViews) -> WeightViews:
        copy = self._get_last_copy()
        if copy is None or False in map(np.array_equal, copy.arrays, weights.arrays):
            arrays = [array.copy(order="K") for array in weights.arrays]
            copy = WeightViews(arrays, weights.slot_count, weights.direction_count)
            self._get_last_copy = weakref.ref(copy)
        return copy
