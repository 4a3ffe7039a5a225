"""Selecting the back end and the precision of a parsed call, and running it there."""

import warnings
from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrnn.engine import Options, Owner
from fastrnn.torch import compat, fallback, routing
from fastrnn.torch.arguments import ParsedCall
from fastrnn.torch.call_cache import ModuleState, WeightCacheEntry, make_cache_key
from fastrnn.torch.dropout import add_dropout
from fastrnn.torch.function import CallRunner
from fastrnn.torch.history import SecondDerivativeHistory
from fastrnn.torch.prepared import CallConfig, Results
from fastrnn.torch.tensors import view_tensor


class ModuleSettings:
    """Marks fastrnn's own modules. Another library's subclass may use these names for something else."""

    recurrent_dropout = 0.0
    bfloat16_products = False


def is_bfloat16_requested(module: Any) -> bool:
    return isinstance(module, ModuleSettings) and module.bfloat16_products


def select_backend(
    module: Any, inputs: list[Any], weights: list[Tensor], context: str | None
) -> tuple[str | None, bool, bool]:
    """Return the fallback reason or None, whether products are in bfloat16, and whether autocast selected that."""
    if context:
        return context, False, False
    if torch.is_autocast_enabled("cpu") and weights[0].dtype is torch.float32:
        reason = routing.get_tensor_fallback_reason(weights) or routing.get_tensor_fallback_reason(
            [weights[0], *inputs], torch.bfloat16
        )
        return reason or routing.get_autocast_fallback_reason(), True, True
    reason = routing.get_tensor_fallback_reason(weights + inputs)
    if not is_bfloat16_requested(module):
        return reason, False, False
    if reason is None and weights[0].dtype is torch.float32 and not (reason := routing.get_bfloat16_fallback_reason()):
        return None, True, False
    warnings.warn(f"bfloat16=True has no effect ({reason or 'dtype torch.float64'})", RuntimeWarning, stacklevel=2)
    return reason, False, False


def expects_second_derivative(history: SecondDerivativeHistory) -> bool:
    # torch.utils.checkpoint installs hooks, and its recomputation must take the same path as its forward pass.
    return torch.is_grad_enabled() and not compat.get_saved_tensor_hooks() and history.consume_fallback()


def make_options(call: ParsedCall, weights: list[Tensor], owner: Owner, bfloat16: bool) -> Options:
    """Complete the options of `call` for the engine, and draw its masks for dropout between layers."""
    config = call.config
    batch_sizes: Any = config.options.batch_sizes
    masks: Any = config.options.recurrent_masks
    options = config.options._replace(
        keep_tape=torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), weights + call.inputs)),
        batch_sizes=None if batch_sizes is None else np.array(batch_sizes.tolist()),
        time_first=True,
        recurrent_masks=None if masks is None else view_tensor(masks.squeeze(0)).copy(),
        threads=torch.get_num_threads(),
        bfloat16=bfloat16,
        owner=owner,
        openmp_library=compat.EXTENSION_PATH,
    )
    if not options.dropout:
        return options
    layer_count, width = config.slot_count // config.direction_count, config.direction_count * weights[1].shape[1]
    return add_dropout(options, options.dropout, layer_count - 1, call.inputs[0].shape[:-1].numel(), width)


def run_on_engine(
    state: ModuleState,
    entry: WeightCacheEntry,
    settings: Hashable,
    call: ParsedCall,
    weights: list[Tensor],
    bfloat16: bool,
    autocast: bool,
) -> Results:
    """Run `call`, and cache its runner in `entry` unless `settings` is None or the call draws dropout masks."""
    config, key = call.config, None
    inputs = [tensor.float() for tensor in call.inputs] if autocast else call.inputs
    if settings and not config.options.dropout:
        batch_sizes = config.options.batch_sizes
        if batch_sizes is not None or autocast:
            # These inputs were unpacked or converted, so their key must differ from that of a caller's own arguments.
            settings = settings, autocast, None if batch_sizes is None else tuple(batch_sizes.tolist())
        key = make_cache_key(settings, inputs)
    runner = entry.calls.get(key)
    if runner is None:
        config = config._replace(options=make_options(call, weights, state.owner, bfloat16))
        runner = CallRunner(config, entry.views, state.history, inputs, weights, autocast)
        entry.insert(key, runner)
    results = runner.run(weights, *inputs)
    return _cast_autocast_results(runner.prepared.config, results, call.inputs[-1]) if autocast else results


def run_fallback(reason: str, module: Any, call: ParsedCall, weights: list[Tensor]) -> Results:
    x, h0, c0 = (*call.inputs, None, None)[:3]
    assert x is not None
    module.check_input(x if call.config.layout.is_batched else x[None], call.config.options.batch_sizes)
    routing.count_call(reason)
    return fallback.run_pass(call.config, x, h0, c0, weights)


def _cast_autocast_results(config: CallConfig, results: Results, last_input: Tensor) -> Results:
    """Convert float32 results to the dtypes that PyTorch's CPU kernels return under autocast."""
    y, h, c = results
    cell, sizes = config.cell, config.options.batch_sizes
    is_dense = not config.layout.is_step and (sizes is None or sizes[0] == sizes[-1])
    is_all_bfloat16 = len(cell.gates) == 1 or (cell.has_c and not cell.has_projection and is_dense)
    # Elsewhere the state that passes from step to step outside a product keeps its own dtype.
    carry_dtype = torch.bfloat16 if is_all_bfloat16 else last_input.dtype
    output_dtype = torch.bfloat16 if cell.has_projection else carry_dtype
    return None if y is None else y.to(output_dtype), h.to(output_dtype), None if c is None else c.to(carry_dtype)
