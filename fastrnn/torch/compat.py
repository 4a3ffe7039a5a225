"""Every private PyTorch name that fastrnn uses. No other module uses one.

Importing this module does not fail when a release lacks one. An optional name has a slower fallback with the same
results. A required name is listed in `MISSING_NAMES`, and every call then goes to PyTorch.
"""

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, is_, itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING_NAMES: list[str] = []


def _resolve_optional(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def _resolve_required(name: str) -> Any:
    value = _resolve_optional(name)
    if value is None:
        MISSING_NAMES.append(name.replace(":", "."))
    return value


# Modes and transforms. Without these names, the engine could run where its work would go unrecorded.

is_functorch_active = _resolve_required("torch._C:_are_functorch_transforms_active")
get_dispatch_mode_count = _resolve_required("torch._C:_len_torch_dispatch_stack")
get_function_mode_count = _resolve_required("torch._C:_len_torch_function_stack")
_resolve_required("torch.autograd.forward_ad:_current_level")
is_tracing = _resolve_optional("torch._C:_is_tracing", torch.jit.is_tracing)
_get_function_mode = _resolve_optional("torch._C:_get_function_stack_at", lambda index: None)
_DeviceContext = _resolve_optional("torch.utils._device:DeviceContext", ())


def is_forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_only_device_modes() -> bool:
    """Whether each active function mode comes from `torch.device` or `torch.set_default_device`."""
    modes = map(_get_function_mode, range(get_function_mode_count()))
    return not [mode for mode in modes if not isinstance(mode, _DeviceContext)]


# Autograd.

is_graph_retained = _resolve_optional("torch._C._autograd:_get_current_graph_task_keep_graph", lambda: True)
# None if a tensor's version cannot be read.
get_version = _resolve_optional("torch:Tensor._version") and attrgetter("_version")


def _probe_saved_tensor_hooks(ignore_is_tracing: bool) -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("fastrnn is probing for saved-tensor hooks"):
            return False
    except RuntimeError:
        return True


# Returns a true value if any are installed.
get_saved_tensor_hooks = partial(
    _resolve_optional("torch._C._autograd:_top_saved_tensors_default_hooks", _probe_saved_tensor_hooks), False
)


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its microseconds of preparation for torch.func."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# Memory.


def _allocate_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


allocate_strided = _resolve_optional("torch._C._dynamo.guards:_empty_strided_cpu", _allocate_strided)
_get_use_count = _resolve_optional("torch._C:_storage_Use_Count")
CAN_COUNT_STORAGE_USES = bool(_get_use_count and _resolve_optional("torch:UntypedStorage._cdata"))


def get_storage_use_count(storage: UntypedStorage) -> int:
    """One for the Python object, and one for each tensor or other owner in C++."""
    return _get_use_count(storage._cdata)


# Modules.

VF = _resolve_optional("torch:_VF")
# The shared library that links to PyTorch's OpenMP runtime.
EXTENSION_PATH = _resolve_optional("torch._C:__file__")
_TensorGuards = _resolve_optional("torch._C._dynamo.guards:TensorGuards")
_CELL_WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_select_cell_weights = itemgetter(*_CELL_WEIGHT_NAMES)


def _describe_tensors(tensors: Sequence[Tensor]) -> list[Any]:
    return [
        torch.is_autocast_enabled("cpu"),
        *[(type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()) for t in tensors],
    ]


def make_tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a predicate: do its arguments have the metadata of `tensors`, under the same autocast state?

    It holds no tensor. It aborts the process on a sparse or nested one.
    """
    try:
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (TypeError, AttributeError):
        expected = _describe_tensors(tensors)
        return lambda *actual: _describe_tensors(actual) == expected


def get_flat_weights(module: Any) -> list[Tensor]:
    """Return the weights that `torch.nn` would use. Its search for replaced weights takes as long as a small pass."""
    try:
        if not all(map(is_, module._flat_weights, map(module._parameters.get, module._flat_weights_names))):
            module._update_flat_weights()
        return module._flat_weights
    except AttributeError:
        return [weight for slot in module.all_weights for weight in slot]


def get_cell_weights(module: Any) -> list[Tensor]:
    try:
        weights = [*_select_cell_weights(module._parameters)]  # Module.__getattr__ is several times slower
    except (KeyError, AttributeError):
        weights = [getattr(module, name) for name in _CELL_WEIGHT_NAMES]
    return weights[:2] if weights[2] is None and weights[3] is None else weights


_GLOBAL_HOOK_TABLES = [
    _resolve_optional(f"torch.nn.modules.module:_global_{kind}_hooks", {})
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def has_call_hooks(module: Any) -> bool:
    """Whether a hook runs when `module` is called or differentiated."""
    tables = [table for name, table in vars(module).items() if name.endswith("_hooks") and "state_dict" not in name]
    return any([*tables, *_GLOBAL_HOOK_TABLES])


# torch.compile.

_eval_frame = _resolve_optional("torch._C._dynamo:eval_frame")


def skip_frames(function: Function) -> bool:
    """Where torch.compile breaks its graph to call `function`, have it run as plain Python, callees included.

    Return whether this release can do so. `torch.compiler.disable` takes a second to import, slows every call, and
    breaks graphs that cells can be part of.
    """
    try:
        skip = _eval_frame._FrameAction.SKIP
        _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    except (TypeError, AttributeError):
        return False
    return True


def exclude_from_compilation(function: Function) -> Function:
    return function if skip_frames(function) else torch.compiler.disable(function)
