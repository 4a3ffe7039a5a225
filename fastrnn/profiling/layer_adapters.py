"""Converting a NumPy or PyTorch layer and its data to the engine's arguments, without modifying either."""

import sys
from typing import Any, NamedTuple

import numpy as np

from fastrnn.cells import TORCH_CELLS, TORCH_PROJECTED_LSTM
from fastrnn.engine import Cell, Options, Weights, checks
from fastrnn.layers import TimeBiLSTM
from fastrnn.layers.common import convert_weights
from fastrnn.layers.recurrent import Recurrent

TORCH_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class EngineArguments(NamedTuple):
    """The arguments of an `ExecutionPlan` for a stack, and of its pass."""

    cell: Cell
    weights: list[list[Weights]]
    x: np.ndarray
    h0: np.ndarray | None
    c0: np.ndarray | None
    options: Options


def as_array(value: Any) -> Any:
    """Convert a tensor to an array, and return any other value unchanged."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype in (torch.float16, torch.bfloat16) else value).numpy(force=True)


def _adapt_numpy_layers(
    directions: list[Recurrent], x: Any, h0: Any, c0: Any, lengths: Any, resets: Any
) -> EngineArguments:
    first = directions[0]
    weights = [layer._as_weights(convert_weights(("Wx", "Wh", "b"), layer.params)) for layer in directions]
    if len(directions) == 1:  # its states have no axis for layers
        sizes = checks.validate_weights(first._cell, weights[0])
        shape, states = (len(checks.validate_sequence("x", x, sizes.D)), sizes.H), {"h0": h0, "c0": c0}
        h0, c0 = (
            None if state is None else checks.validate_shape(name, state, shape)[None] for name, state in states.items()
        )
    return EngineArguments(first._cell, [weights], x, h0, c0, first._options._replace(lengths=lengths, resets=resets))


def _get_module_weights(module: Any, suffix: str) -> Weights:
    arrays = (as_array(getattr(module, name + suffix, None)) for name in TORCH_WEIGHTS)
    return Weights._make(None if array is None else array.T for array in arrays)


def _adapt_module(module: Any, x: Any, h0: Any, c0: Any, lengths: Any, resets: Any) -> EngineArguments:
    from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

    batch_first = module.batch_first
    if isinstance(x, PackedSequence):
        if lengths is not None:
            raise ValueError("got both lengths and a packed sequence; expected only one")
        x, lengths = map(as_array, pad_packed_sequence(x, batch_first))
    x = checks.as_real_array("x", x)
    if x.ndim not in (2, 3) or x.shape[-1] != module.input_size:
        layout = "N, T" if batch_first else "T, N"
        raise ValueError(f"x has shape {x.shape}; expected ({layout}, {module.input_size}) or (T, {module.input_size})")
    resets = None if resets is None else checks.validate_shape("resets", resets, x.shape[:-1])
    if x.ndim == 2:
        x, resets = x[None], None if resets is None else resets[None]
        h0, c0 = (None if state is None else np.expand_dims(state, 1) for state in (h0, c0))
    elif not batch_first:
        x, resets = x.swapaxes(0, 1), None if resets is None else resets.T

    suffixes = ("", "_reverse") if module.bidirectional else ("",)
    weights = [[_get_module_weights(module, f"_l{k}{suffix}") for suffix in suffixes] for k in range(module.num_layers)]
    cell = TORCH_PROJECTED_LSTM if module.proj_size else TORCH_CELLS[module.mode]
    return EngineArguments(cell, weights, x, h0, c0, Options(lengths=lengths, resets=resets))


def adapt_layer(layer: Any, *data: Any) -> EngineArguments:
    """`data` is x, h0, c0, lengths and resets."""
    torch = sys.modules.get("torch")
    if isinstance(layer, Recurrent):
        return _adapt_numpy_layers([layer], *map(as_array, data))
    if isinstance(layer, TimeBiLSTM):
        layer._synchronize("params")
        return _adapt_numpy_layers([layer.forward_lstm, layer.backward_lstm], *map(as_array, data))
    if torch is not None and isinstance(layer, torch.nn.RNNBase):
        return _adapt_module(layer, *map(as_array, data))
    raise TypeError(
        f"layer is a {type(layer).__name__}; expected a recurrent layer, such as a TimeLSTM, a TimeScan or a "
        "torch.nn.LSTM. From a model, pass that layer and its input"
    )
