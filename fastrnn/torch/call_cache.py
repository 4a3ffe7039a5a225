"""The per-module cache. It is stored outside the module, so that copies, pickles and patched modules contain none.

Validating a call takes longer than a small pass, so a call reuses the `CallRunner` of an earlier one with the same key.
The cache holds no tensor and no storage.
"""

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled, nn

from fastrnn.engine import Owner
from fastrnn.engine.memory import get_memory_budget
from fastrnn.torch import compat
from fastrnn.torch.function import CallRunner
from fastrnn.torch.history import SecondDerivativeHistory
from fastrnn.torch.tensors import view_tensor
from fastrnn.torch.weights import WeightViews

MAX_CALL_COUNT = 16  # for each module


def make_cache_key(settings: Hashable, inputs: Sequence[Any]) -> Hashable:
    """`settings` are all of a call's non-tensor dependencies. Return None if an input is no strided tensor."""
    key: list[Any] = [settings, is_grad_enabled(), get_num_threads(), get_memory_budget()]
    try:
        for x in inputs:
            key += type(x), x.shape, x.stride(), x.layout, x.dtype, x.is_cpu, x.requires_grad, x.is_neg()
    except (AttributeError, RuntimeError, TypeError):
        return None
    return tuple(key)


class WeightCacheEntry:
    """Views of a module's validated weights at their current addresses, and the calls prepared for them."""

    def __init__(self, weights: Sequence[Tensor], slot_count: int, direction_count: int) -> None:
        self.views = WeightViews([*map(view_tensor, weights)], slot_count, direction_count)
        self.calls: dict[Hashable, CallRunner] = {}
        self._identities, self._addresses = [*map(id, weights)], [*map(Tensor.data_ptr, weights)]
        self._guard = compat.make_tensor_guard(weights)

    def matches(self, weights: Sequence[Tensor]) -> bool:
        try:
            return (
                [*map(id, weights)] == self._identities
                and [*map(Tensor.data_ptr, weights)] == self._addresses
                and self._guard(*weights)
            )
        except RuntimeError:  # a tensor without a storage has the id of a freed weight
            return False

    def insert(self, key: Hashable, runner: CallRunner) -> None:
        if key is not None:
            for oldest in [*self.calls][: 1 - MAX_CALL_COUNT]:
                self.calls.pop(oldest, None)
            self.calls[key] = runner


class ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self.owner = Owner(type(module).__name__)  # identifies the module to observers
        self.history = SecondDerivativeHistory()
        self.entry: WeightCacheEntry | None = None
        # The callback is not Python code, in which a KeyboardInterrupt would be discarded.
        self._reference = weakref.ref(module, partial(_states.pop, id(module)))

    def find_entry(self, weights: Sequence[Tensor]) -> WeightCacheEntry | None:
        entry = self.entry
        return entry if entry and entry.matches(weights) else None

    def update_entry(
        self, cached_entry: WeightCacheEntry | None, weights: Sequence[Tensor], slot_count: int, direction_count: int
    ) -> WeightCacheEntry:
        """Return the entry for validated `weights`. `cached_entry` is the result of `find_entry`."""
        if cached_entry is None or (cached_entry.views.slot_count, cached_entry.views.direction_count) != (
            slot_count,
            direction_count,
        ):
            cached_entry = self.entry = WeightCacheEntry(weights, slot_count, direction_count)
        return cached_entry


_states: dict[int, ModuleState] = {}


def get_module_state(module: nn.Module) -> ModuleState:
    return _states.get(id(module)) or _states.setdefault(id(module), ModuleState(module))
