"""`forward` methods that parse a call, select its back end and run it. A cached call skips the first two."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch  # noqa: F401
from torch import Tensor, nn  # noqa: F401
from torch.nn.utils.rnn import PackedSequence  # noqa: F401

from fastrnn.torch import arguments, backend, compat, routing
from fastrnn.torch.arguments import Extensions
from fastrnn.torch.backend import ModuleSettings
from fastrnn.torch.call_cache import get_module_state, make_cache_key

# TorchScript compiles the source of a wrapped method, but looks its names up here: `_VF` and the unused imports.
_VF = compat.VF

Forward = Callable[..., Any]

_SEQUENCE_SETTINGS = "mode", "proj_size", "num_layers", "bidirectional", "batch_first", "dropout", "training"


class _ClassAdapter:
    """What differs between `torch.nn`'s six recurrent classes."""

    def __init__(self, module_class: type[nn.Module]) -> None:
        self.original, self.is_cell = module_class.forward, not issubclass(module_class, nn.RNNBase)
        self.get_weights = compat.get_cell_weights if self.is_cell else compat.get_flat_weights
        self.overrides = None if self.is_cell else routing.OverrideDetector(module_class)
        cell_settings = ("nonlinearity",) if module_class is nn.RNNCell else ()
        names = cell_settings if self.is_cell else _SEQUENCE_SETTINGS
        self.get_settings = attrgetter("input_size", "hidden_size", *names)

    def call_original(self, reason: str, module: Any, input: Any, hx: Any, last_only: bool) -> Any:
        result = self.original(module, input, hx)
        routing.count_call(reason)
        return (None, result[1]) if last_only else result


def _run_call(
    adapter: _ClassAdapter, module: Any, input: Any, hx: Any, last_only: bool, extensions: Extensions | None
) -> Any:
    """A call that the engine cannot run goes to `torch.nn`, or with `extensions` to the fallback loop."""
    context = routing.get_context_fallback_reason()
    if not extensions and (reason := context or (adapter.overrides and adapter.overrides.get_fallback_reason(module))):
        return adapter.call_original(reason, module, input, hx, last_only)

    weights = adapter.get_weights(module)
    state: Any = None if context else get_module_state(module)
    entry = state and state.find_entry(weights)
    settings: Any = None  # a call with extensions is not cached
    if not extensions:
        history = state.history
        if (history.second_derivative_count or history.fallback_count) and backend.expects_second_derivative(history):
            return adapter.call_original("repeated second derivatives", module, input, hx, last_only)
        settings = adapter.get_settings(module), backend.is_bfloat16_requested(module), last_only, type(hx)
        inputs = (input,) if hx is None else (input, *hx) if type(hx) is tuple else (input, hx)
        if entry and (runner := entry.calls.get(make_cache_key(settings, inputs))):
            y, h, c = runner.run(weights, *inputs)
            hx = h if c is None else (h, c)
            return hx if adapter.is_cell else (y, hx)

    if adapter.is_cell:
        call = arguments.parse_step_call(module, input, hx)
    else:
        call = arguments.parse_sequence_call(module, adapter.original, weights, input, hx, last_only, extensions)
    if isinstance(call, str):
        return adapter.call_original(call, module, input, hx, last_only)

    # The weights of a cache entry are validated, and only the first is needed, for its dtype.
    reason, bfloat16, autocast = backend.select_backend(module, call.inputs, weights[:1] if entry else weights, context)
    if not reason:
        entry = state.update_entry(entry, weights, call.config.slot_count, call.config.direction_count)
        results = backend.run_on_engine(state, entry, settings, call, weights, bfloat16, autocast)
    elif extensions:
        results = backend.run_fallback(reason, module, call, weights)
    else:
        return adapter.call_original(reason, module, input, hx, last_only)
    return arguments.format_results(module, input, call, results)


def make_forward(module_class: type[nn.Module]) -> Forward:
    """Return a replacement for the `forward` of one of `torch.nn`'s six recurrent classes."""
    adapter = _ClassAdapter(module_class)
    # torch.compile traces a cell's call as far as `call_original`, so that the cell joins the graph.
    run_call = _run_call if adapter.is_cell else compat.exclude_from_compilation(_run_call)

    def sequence_forward(
        self: Any,
        input: Any,
        hx: Any = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        mask: Any = None,
        last_only: bool = False,
    ) -> Any:
        recurrent_dropout = self.training and isinstance(self, ModuleSettings) and self.recurrent_dropout
        extensions = None
        if recurrent_dropout or lengths is not None or resets is not None or mask is not None:
            extensions = Extensions(lengths, resets, mask, recurrent_dropout)
        return run_call(adapter, self, input, hx, bool(last_only), extensions)

    def cell_forward(self: Any, input: Any, hx: Any = None) -> Any:
        return run_call(adapter, self, input, hx, False, None)

    forward: Forward = cell_forward if adapter.is_cell else sequence_forward
    compat.skip_frames(forward)
    return functools.wraps(adapter.original)(forward)
