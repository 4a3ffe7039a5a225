"""Parsing a call's arguments. Invalid ones raise the same exception types as in `torch.nn`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn.cells import TORCH_CELLS, TORCH_PROJECTED_LSTM
from fastrnn.engine import Options, checks
from fastrnn.torch import routing
from fastrnn.torch.prepared import (
    BATCH_FIRST,
    ONE_STEP,
    PACKED,
    TIME_FIRST,
    UNBATCHED,
    UNBATCHED_STEP,
    CallConfig,
    Layout,
    Results,
)

_NONLINEARITIES = {"tanh": TORCH_CELLS["RNN_TANH"], "relu": TORCH_CELLS["RNN_RELU"]}
_STEP_OPTIONS = Options(last_only=True)


class Extensions(NamedTuple):
    """The options that `torch.nn` lacks, and that therefore need `fallback.run_pass` where the engine cannot run."""

    lengths: Any = None
    resets: Any = None
    mask: Any = None
    recurrent_dropout: float = 0.0


_NO_EXTENSIONS = Extensions()


class ParsedCall(NamedTuple):
    """`inputs` are x and any initial states. The options may hold tensors in place of arrays."""

    config: CallConfig
    inputs: list[Tensor]


def _parse_input(module: Any, input: Any, original: Any) -> tuple[Tensor, Layout, int, int]:
    """Return x, its layout, N and T."""
    is_packed = isinstance(input, PackedSequence)
    x = input.data if is_packed else input
    rank, shape = x.dim(), x.shape
    parsed = None
    if is_packed:
        parsed = (x, PACKED, int(input.batch_sizes[0]), len(input.batch_sizes)) if rank == 2 else None
    elif rank == 2:
        parsed = x, UNBATCHED, 1, shape[0]
    elif rank == 3 and module.batch_first:
        parsed = x, BATCH_FIRST, shape[0], shape[1]
    elif rank == 3:
        parsed = x, TIME_FIRST, shape[1], shape[0]
    if parsed and parsed[3] and shape[-1] == module.input_size:
        return parsed
    original(module, input)  # raises PyTorch's own error
    raise RuntimeError(f"input has shape {tuple(shape)}; expected at least one step of {module.input_size} values")


def _parse_states(module: Any, hx: Any, leading_shape: tuple[int, ...]) -> list[Tensor]:
    """Return h0, and c0 for an LSTM. `torch.nn` does not validate them for a packed LSTM."""
    shapes = [(*leading_shape, module.proj_size or module.hidden_size)]
    if module.mode != "LSTM":
        states = [hx]
    else:
        shapes.append((*leading_shape, module.hidden_size))
        if isinstance(hx, Tensor) or len(hx) != 2:
            actual = "a single tensor" if isinstance(hx, Tensor) else f"{len(hx)} items"
            raise RuntimeError(f"Expected hx to be a pair (h, c) of sizes {shapes[0]} and {shapes[1]}, got {actual}")
        states = list(hx)
    for k, state in enumerate(states):
        if state.shape != shapes[k]:
            name = f"hidden[{k}]" if len(states) == 2 else "hidden"
            raise RuntimeError(f"Expected {name} size {shapes[k]}, got {list(state.shape)}")
    return states


def _copy_to_array(tensor: Tensor) -> np.ndarray:
    """Broadcast axes are not expanded. `numpy()` on the caller's own tensor would leave it non-resizable."""
    distinct = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return np.broadcast_to(distinct.to("cpu", copy=True).numpy(), tensor.shape)


def _parse_array(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """Return `value` as an array, or as a tensor if a transform hides its values."""
    if routing.get_context_fallback_reason() or (isinstance(value, Tensor) and value.is_meta):
        value = torch.as_tensor(value)
        if value.shape != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {shape}")
        return value
    return checks.validate_shape(name, _copy_to_array(value) if isinstance(value, Tensor) else value, shape)


def _parse_lengths(value: Any, N: int, T: int, is_batched: bool) -> Any:
    """Return (N,) lengths. Like the flags they are a copy, since the caller may overwrite `value` before backward."""
    value = _parse_array("lengths", value, (N,) if is_batched else ()).reshape(N)
    return checks.validate_lengths(value, N, T) if isinstance(value, np.ndarray) else value


def _parse_flags(name: str, value: Any, N: int, T: int, is_batched: bool, batch_first: bool) -> Any:
    """Return (N, T) flags from `value`, which has the layout of the input."""
    value = _parse_array(name, value, ((N, T) if batch_first else (T, N)) if is_batched else (T,))
    value = value.reshape(N, T) if batch_first or not is_batched else value.T
    return checks.validate_flags(name, value, N, T) if isinstance(value, np.ndarray) else value


def parse_sequence_call(
    module: Any,
    original: Any,
    weights: Sequence[Tensor],
    input: Any,
    hx: Any,
    last_only: bool,
    extensions: Extensions | None,
) -> ParsedCall | str:
    """Parse a call of an `nn.RNNBase`, or return the reason to pass it to `original`."""
    if not extensions and isinstance(input, Tensor) and input.is_nested:  # it has no shape to validate
        return "nested tensor"
    x, layout, N, T = _parse_input(module, input, original)
    is_batched = layout.is_batched
    batch_sizes, order = (input.batch_sizes, input.sorted_indices) if layout is PACKED else (None, None)
    direction_count = 2 if module.bidirectional else 1
    slot_count = module.num_layers * direction_count
    inputs = [x]
    if hx is not None:
        states = _parse_states(module, hx, (slot_count, N) if is_batched else (slot_count,))
        hx = module.permute_hidden(states[0] if len(states) == 1 else tuple(states), order)
        inputs += [hx] if isinstance(hx, Tensor) else hx

    lengths, resets, mask, recurrent_dropout = extensions or _NO_EXTENSIONS
    if layout is PACKED and (lengths is not None or mask is not None):
        name = "mask" if lengths is None else "lengths"
        raise ValueError(f"{name} came with a PackedSequence; expected one or the other")
    if lengths is not None:
        lengths = _parse_lengths(lengths, N, T, is_batched)
    if mask is not None:
        mask = _parse_flags("mask", mask, N, T, is_batched, module.batch_first)
    if resets is not None:
        resets = _parse_flags("resets", resets, N, T, is_batched, module.batch_first)
        if order is not None:
            resets = resets[order if isinstance(resets, Tensor) else order.tolist()]
    recurrent_masks: Any = None
    if recurrent_dropout:
        ones = weights[1].new_ones(slot_count, N, weights[1].shape[1])
        recurrent_masks = nn.functional.dropout(ones, recurrent_dropout)
    options = Options(
        last_only=last_only,
        lengths=lengths,
        resets=resets,
        mask=mask,
        batch_sizes=batch_sizes,
        dropout=module.dropout if module.training and module.num_layers > 1 else 0.0,
        recurrent_masks=recurrent_masks,
    )
    cell = TORCH_PROJECTED_LSTM if module.proj_size else TORCH_CELLS[module.mode]
    return ParsedCall(CallConfig(cell, layout, slot_count, direction_count, options), inputs)


def parse_step_call(module: Any, input: Any, hx: Any) -> ParsedCall | str:
    """Parse a call of an `nn.RNNCellBase`, or return the reason to pass it to PyTorch, which raises any error."""
    if not isinstance(module, nn.RNNCell):
        cell = TORCH_CELLS["LSTM" if isinstance(module, nn.LSTMCell) else "GRU"]
    elif module.nonlinearity in _NONLINEARITIES:
        cell = _NONLINEARITIES[module.nonlinearity]
    else:
        return "unknown nonlinearity"
    states = [] if hx is None else list(hx) if cell.has_c and isinstance(hx, tuple | list) else [hx]
    inputs = [input, *states]
    for tensor in inputs:
        if not isinstance(tensor, Tensor):
            return f"type {type(tensor).__name__}"
        if tensor.is_nested:
            return "nested tensor"
    shape = input.shape
    if not 0 < len(shape) < 3 or shape[-1] != module.input_size:
        return "unexpected shape"
    is_batched = len(shape) == 2
    state_shape = (shape[0], module.hidden_size) if is_batched else (module.hidden_size,)
    if hx is not None and [state.shape for state in states] != [state_shape] * (1 + cell.has_c):
        return "unexpected shape"
    return ParsedCall(CallConfig(cell, ONE_STEP if is_batched else UNBATCHED_STEP, 1, 1, _STEP_OPTIONS), inputs)


def format_results(module: Any, input: Any, call: ParsedCall, results: Results) -> Any:
    """Return (y, h, c) in the form that `torch.nn` returns for `input`."""
    (y, h, c), layout = results, call.config.layout
    state = h if c is None else (h, c)
    if layout.is_step:
        return state
    if layout is PACKED and y is not None:
        y = PackedSequence(y, *input[1:])
    return y, module.permute_hidden(state, input.unsorted_indices if layout is PACKED else None)
