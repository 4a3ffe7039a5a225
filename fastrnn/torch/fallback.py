"""The engine's pass as a loop of PyTorch operations: slow, but correct on any device and under any transform.

It is used for second derivatives, and the options that `torch.nn` lacks wherever the engine cannot run.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import dropout, linear

from fastrnn.engine.description import Cell, CellWeights, Weights
from fastrnn.torch.prepared import CallConfig
from fastrnn.torch.weights import group_weights

# From the input's product, h, c and the parameters to the next h and c. A cell without c returns it unchanged.
Step = Callable[[Tensor, Tensor, Tensor, list[Tensor]], tuple[Tensor, Tensor]]
Scan = Callable[..., tuple[Tensor, Tensor, Tensor]]


class _TensorWeights(CellWeights):
    """Weights in PyTorch's (outputs, inputs) layout, for a step whose x is the product hoisted out of the loop."""

    def __init__(self, gates: str, Wh: Any, bh: Any = None, Wp: Any = None, recurrent_mask: Any = None) -> None:
        self.weights, self.gates, self.recurrent_mask = Weights(None, Wh, None, bh, Wp), gates, recurrent_mask

    def apply_affine(self, a: Any, matrix: Any, bias: Any) -> Any:
        return linear(a, matrix, bias)

    def multiply_input(self, x: Any, gates: str | None = None) -> Any:
        return x

    def split(self, a: Any, gates: str) -> list[Any]:
        # The gradient of a slice is a zero-filled tensor of the full width, whereas chunks are concatenated once.
        chunks = a.chunk(len(gates), -1) if len(gates) > 1 else [a]
        return [chunks[self.gates.index(gate)] for gate in gates]


def _make_step(cell: Cell, parameter_names: tuple[str, ...]) -> Step:
    def step(product: Any, h: Any, c: Any, parameters: Any) -> Any:
        weights = _TensorWeights(cell.gates, **{name: parameters[k] for k, name in enumerate(parameter_names)})
        return cell.step(weights, (h, c), product) if cell.has_c else (*cell.step(weights, (h,), product), c)

    return step


def _script_step(step: Step) -> Step:
    """Compile the source that `torch.fx` generates from `step`, which is not itself valid TorchScript."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    arguments: Any = [fx.Proxy(graph.placeholder(name), tracer) for name in ("product", "h", "c", "parameters")]
    results: Any = step(*arguments)
    graph.output(tuple([result.node for result in results]))
    # Drop the signature, and the `; name = None` after each value's last use.
    body = re.sub(";.*", "", graph.python_code("self").src.partition("):\n")[2])
    return torch.jit.CompilationUnit(f"def step(product, h, c, parameters: List[Tensor]):\n{body}").step


# A test for None in the loop's own body would make that value loop-carried, which the ONNX exporter cannot type.
def _apply_reset(state: Tensor, resets: Tensor | None, t: int) -> Tensor:
    return state if resets is None else state.masked_fill(resets[t], 0)


def _unbind_steps(sequence: Tensor) -> list[Tensor]:
    # The ONNX exporter gives the results of unbind the wrong rank.
    return sequence.split(1) if torch.jit.is_scripting() else list(sequence.unbind(0))


def _get_step(steps: list[Tensor], t: int) -> Tensor:
    return steps[t][0] if torch.jit.is_scripting() else steps[t]


def _make_scan(step: Step) -> Scan:
    def scan(
        from_x: Tensor,
        h: Tensor,
        c: Tensor,
        parameters: list[Tensor],
        active: Tensor,
        resets: Tensor | None,
        has_c: bool,
        reverse: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run one direction of one layer from its input products (T, N, G H), and return y, h and c."""
        if reverse:
            from_x, active = from_x.flip(0), active.flip(0)
            if resets is not None:  # the state is cleared after a marked step, but not after step 0
                resets = torch.cat([torch.zeros_like(resets[:1]), resets[1:].flip(0)])
        products, ys = _unbind_steps(from_x), []
        for t in range(from_x.shape[0]):
            h = _apply_reset(h, resets, t)
            if has_c:
                c = _apply_reset(c, resets, t)
            next_h, next_c = step(_get_step(products, t), h, c, parameters)
            is_active = active[t]
            h = torch.where(is_active, next_h, h)
            if has_c:
                c = torch.where(is_active, next_c, c)
            ys.append(h)
        y = torch.stack(ys).masked_fill(~active, 0)
        return y.flip(0) if reverse else y, h, c

    return scan


@functools.cache
def _script_scan(cell: Cell, parameter_names: tuple[str, ...]) -> Scan:
    return torch.jit.script(_make_scan(_script_step(_make_step(cell, parameter_names))))


def _get_scan(cell: Cell, parameter_names: tuple[str, ...]) -> Scan:
    if torch.jit.is_tracing():  # a trace would unroll a Python loop for the example's T
        return _script_scan(cell, parameter_names)
    return _make_scan(_make_step(cell, parameter_names))


class _Padding:
    """The active steps and the resets as (T, N, 1) flags, and conversion to and from padded (T, N, width)."""

    def __init__(self, config: CallConfig, x: Tensor) -> None:
        options, self.layout = config.options, config.layout
        self.is_packed = options.batch_sizes is not None
        if self.is_packed:
            sizes = torch.as_tensor(options.batch_sizes, device=x.device)
            self.active = (torch.arange(int(sizes[0]), device=x.device) < sizes[:, None])[..., None]
        else:
            N, T, _ = config.layout.to_engine(x).shape
            lengths = x.new_full((N,), T, dtype=torch.int64) if options.lengths is None else options.lengths
            steps = torch.arange(T, device=x.device)
            self.active = (steps[:, None] < torch.as_tensor(lengths, device=x.device))[..., None]
        self.resets = None
        if options.resets is not None:
            self.resets = torch.as_tensor(options.resets, device=x.device).bool().T[..., None] & self.active
        if options.mask is not None:  # after the resets, which apply at masked steps too
            self.active = self.active & torch.as_tensor(options.mask, device=x.device).bool().T[..., None]

    def pad(self, sequence: Tensor) -> Tensor:
        if self.is_packed:
            return sequence.new_zeros(*self.active.shape[:2], sequence.shape[1]).masked_scatter(self.active, sequence)
        return torch.where(self.active, self.layout.to_engine(sequence).swapaxes(0, 1), 0)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded[self.active[..., 0]] if self.is_packed else self.layout.from_engine(padded.swapaxes(0, 1))

    def apply_dropout(self, padded: Tensor, ratio: float) -> Tensor:
        """Draw the mask that `torch.nn` draws: a packed sequence has no elements for padding."""
        return self.pad(dropout(self.unpad(padded), ratio)) if self.is_packed else dropout(padded.contiguous(), ratio)


def run_pass(
    config: CallConfig,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    dropout_scales: Sequence[Tensor] | None = None,
) -> tuple[Any, Any, Any]:
    """Return y, h and c as the engine does. Without `dropout_scales`, PyTorch draws its own."""
    cell, options, padding = config.cell, config.options, _Padding(config, x)
    x = padding.pad(x)
    if isinstance(x.shape[0], torch.SymInt):
        raise RuntimeError(
            "the number of steps is dynamic; lengths, resets, mask and recurrent_dropout are exported as an unrolled "
            "loop, which needs a static one. torch.jit.trace keeps the loop"
        )
    N, P, H = x.shape[1], weights[1].shape[1], weights[1].shape[0] // len(cell.gates)
    h0 = x.new_zeros(config.slot_count, N, P) if h0 is None else h0.reshape(config.slot_count, N, P)
    c0 = x.new_zeros(config.slot_count, N, H) if c0 is None else c0.reshape(config.slot_count, N, H)
    masks = None if options.recurrent_masks is None else torch.as_tensor(options.recurrent_masks).reshape(h0.shape)

    hs: list[Tensor] = []
    cs: list[Tensor] = []
    layers: Any = group_weights(weights, config.slot_count, config.direction_count)
    for k, layer in enumerate(layers):
        if k and options.dropout:
            x = x * padding.pad(dropout_scales[k - 1]) if dropout_scales else padding.apply_dropout(x, options.dropout)
        ys = []
        for direction, weight in enumerate(layer):
            slot = len(hs)
            recurrent_mask = None if masks is None else masks[slot]
            optional = {"Wh": weight.Wh, "bh": weight.bh, "Wp": weight.Wp, "recurrent_mask": recurrent_mask}
            parameters = {name: value for name, value in optional.items() if value is not None}
            scan, from_x = _get_scan(cell, tuple(parameters)), linear(x, weight.Wx, weight.bx)
            flags = padding.active, padding.resets, cell.has_c, direction == 1
            y, h, c = scan(from_x, h0[slot], c0[slot], [*parameters.values()], *flags)
            ys.append(y)
            hs.append(h)
            cs.append(c)
        x = torch.cat(ys, -1)
    h, c = (states[0] if config.layout.is_step else torch.stack(states) for states in (hs, cs))
    if not config.layout.is_batched:
        h, c = h.squeeze(-2), c.squeeze(-2)
    return None if options.last_only else padding.unpad(x), h, c if cell.has_c else None
