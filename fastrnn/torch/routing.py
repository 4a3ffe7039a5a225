"""The reasons for which a call falls back to PyTorch, and the count of calls by back end."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from fastrnn.codegen import compat as numba_compat
from fastrnn.codegen import target
from fastrnn.torch import compat

ENGINE = "engine"
SECOND_DERIVATIVE = "second derivative"
NO_BFLOAT16 = "no bfloat16 on this CPU"
_counts: defaultdict[str, int] = defaultdict(int)


def call_counts(reset: bool = False) -> Counter[str]:
    """Count this process's calls: on the engine under "engine", and in PyTorch under each fallback reason.

    A backward pass is counted only if it falls back to PyTorch. `reset` sets the counts to zero afterwards.

    >>> import fastrnn.torch
    >>> _ = call_counts(reset=True)
    >>> _ = fastrnn.torch.GRU(3, 8, device="meta")(torch.empty(20, 4, 3, device="meta"))
    >>> call_counts()
    Counter({'device meta': 1})
    """
    counts = Counter(_counts)
    if reset:
        _counts.clear()
    return counts


def count_call(path: str) -> None:
    if not is_dynamo_compiling():  # a compiled graph would be specialised on the count, and compiled at every call
        _counts[path] += 1


def get_context_fallback_reason() -> str | None:
    """Name the active tracer, transform or mode, which would not see the engine's operations, or return None."""
    if is_compiling():
        return "compiling or exporting"
    if compat.is_tracing():
        return "tracing"
    if compat.MISSING_NAMES or numba_compat.MISSING_NAMES:
        return f"missing {[*compat.MISSING_NAMES, *numba_compat.MISSING_NAMES][0]}"
    if compat.is_functorch_active():
        return "torch.func"
    if compat.is_forward_ad_active():
        return "forward-mode derivative"
    if compat.get_function_mode_count() and not compat.has_only_device_modes():
        return "function mode"
    return "dispatch mode" if compat.get_dispatch_mode_count() else None


class OverrideDetector:
    """Finds replacements of the methods that the `forward` of `base_class` calls, and that the engine's path skips."""

    def __init__(self, base_class: type[nn.Module]) -> None:
        prefixes = "check_", "get_expected_", "permute_"
        self._names = [name for name in dir(base_class) if name.startswith(prefixes)]
        self._get_methods = attrgetter(*self._names)
        self._originals = self._get_methods(base_class)

    def get_fallback_reason(self, module: nn.Module) -> str | None:
        if self._get_methods(type(module)) == self._originals and module.__dict__.keys().isdisjoint(self._names):
            return None
        return "overridden method"


def _get_storage_fallback_reason(tensor: Tensor) -> str | None:
    """Return why the values of a CPU tensor cannot be read from its address and strides, or None."""
    if tensor.is_nested:
        return "nested tensor"
    if tensor.layout is not torch.strided:
        return f"layout {tensor.layout}"
    return "lazy negation" if tensor.is_neg() else None


def get_tensor_fallback_reason(tensors: Sequence[Any], converted_dtype: torch.dtype | None = None) -> str | None:
    """The engine needs plain CPU tensors, all float32 or all float64. Those of `converted_dtype` will be converted."""
    dtype = getattr(tensors[0], "dtype", None)
    for tensor in tensors:
        tensor_type = type(tensor)
        if tensor_type is not Parameter and tensor_type is not Tensor:
            return f"type {tensor_type.__name__}"
        if not tensor.is_cpu:
            return f"device {tensor.device.type}"
        if tensor.dtype is not dtype and tensor.dtype is not converted_dtype:
            return "mixed dtypes"
        if reason := _get_storage_fallback_reason(tensor):
            return reason
    return None if dtype is torch.float32 or dtype is torch.float64 else f"dtype {dtype}"


def get_bfloat16_fallback_reason() -> str | None:
    return None if target.HAS_BFLOAT16 else NO_BFLOAT16


def get_autocast_fallback_reason() -> str | None:
    dtype = torch.get_autocast_dtype("cpu")
    return get_bfloat16_fallback_reason() if dtype is torch.bfloat16 else f"autocast to {dtype}"


def get_backward_fallback_reason(doutputs: Sequence[Tensor | None]) -> str | None:
    if torch.is_grad_enabled():
        return SECOND_DERIVATIVE
    if compat.is_functorch_active():
        return "torch.func"
    for doutput in doutputs:
        if doutput is None:
            continue
        if type(doutput) is not Tensor and type(doutput) is not Parameter:
            return f"type {type(doutput).__name__}"
        if reason := _get_storage_fallback_reason(doutput):
            return reason
        try:
            if not doutput.data_ptr() and doutput.numel():
                return "gradient without a storage"
        except RuntimeError:
            return "batched gradients"
    return "forward-mode derivative" if compat.is_forward_ad_active() else None
