"""A scan as a loop of PyTorch operations: slow, but right on any device and under any transform."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn.graph import ir
from fastrnn.graph.ir import BATCH, Node
from fastrnn.numpy import trees
from fastrnn.numpy.arguments import ScanOptions, count_steps
from fastrnn.numpy.tracing import TracedStep, unpack_step_result

TorchStep = Callable[[Any, Any], tuple[Any, Any]]

# The operations that have no function of the same name and arguments in PyTorch. Each takes its node first.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "equal": lambda y, a, b: a == b,
    "where": lambda y, condition, a, b: torch.where(condition != 0, a, b),
    "norm_sqrt": lambda y, a: torch.where(a == 0, 0, torch.where(a == 0, 1, a).sqrt()),
    "power": lambda y, a, b: a**b,
    "softplus": lambda y, a: torch.logaddexp(a, torch.zeros_like(a)),
    "broadcast": lambda y, a: a,
    "per_row": lambda y, a: a,
    "sum": lambda y, a: a.sum(y.attribute, keepdim=True),
    "max": lambda y, a: a.amax(y.attribute, keepdim=True),
    "transpose": lambda y, a: a.T,
    "reshape": lambda y, a: a.reshape(y.shape),
    "slice": lambda y, a: a.narrow(y.attribute[0], y.attribute[1], y.attribute[2] - y.attribute[1]),
    "concatenate": lambda y, *parts: torch.cat(parts, y.attribute),
}


def _select_rows(flags: Tensor, chosen: Any, other: Tensor) -> Tensor:
    """A tensor without a batch axis, such as a step counter, takes `chosen` only if all rows do."""
    if other.shape[: flags.dim()] != flags.shape:
        return torch.where(flags.all(), chosen, other)
    return torch.where(flags.reshape(flags.shape + (1,) * (other.dim() - flags.dim())), chosen, other)


def run_plain_loop(step: TorchStep, carry: Any, xs: Any, options: ScanOptions) -> tuple[Any, Any]:
    """If there are no steps, the outputs are None."""
    (states, carry_structure), (sequences, x_structure) = trees.flatten(carry), trees.flatten(xs)
    T = count_steps([sequence.shape for sequence in sequences], options)
    time_axis, device = int(options.batch_first), (*states, *sequences, torch.empty(0))[0].device
    steps = [sequence.unbind(time_axis) for sequence in sequences]
    lengths = None if options.lengths is None else torch.as_tensor(options.lengths, device=device)
    resets, mask = (
        None if flags is None else torch.as_tensor(flags, device=device).bool().unbind(time_axis)
        for flags in (options.resets, options.mask)
    )
    outputs: list[list[Tensor]] = []
    y_structure = None
    for t in reversed(range(T)) if options.reverse else range(T):
        boundary, x = t + options.reverse, [sequence[t] for sequence in steps]
        is_idle = None if lengths is None else t >= lengths
        if mask is not None:
            is_idle = ~mask[t] if is_idle is None else is_idle | ~mask[t]
        if resets is not None and boundary < T:
            is_cleared = resets[boundary] if lengths is None else resets[boundary] & (boundary < lengths)
            states = [_select_rows(is_cleared, torch.zeros_like(state), state) for state in states]
        previous = states
        if is_idle is not None:  # padding may be NaN, which would reach the gradients
            x = [_select_rows(is_idle, torch.zeros_like(part), part) for part in x]
        new_carry, y = unpack_step_result(
            step(trees.unflatten(carry_structure, states), trees.unflatten(x_structure, x))
        )
        states = trees.flatten_like("the step's carry", new_carry, carry_structure)
        y, y_structure = trees.flatten(y)
        if is_idle is not None:
            states = [_select_rows(is_idle, old, new) for old, new in zip(previous, states, strict=True)]
            idle = outputs[-1] if options.last_only and outputs else map(torch.zeros_like, y)
            y = [_select_rows(is_idle, old, new) for old, new in zip(idle, y, strict=True)]
        outputs[0 if options.last_only else len(outputs) :] = [y]
    parts = zip(*(outputs[::-1] if options.reverse else outputs), strict=True)
    ys = [part[0] if options.last_only else torch.stack(part, time_axis) for part in parts]
    return trees.unflatten(carry_structure, states), trees.unflatten(y_structure, ys)


def make_graph_step(traced: TracedStep, constants: dict[Node, Tensor], row_count: int, dtype: torch.dtype) -> TorchStep:
    """The traced step in PyTorch's operations, on flat lists. It does not see later changes to the user's code."""
    graph = traced.graph
    nodes = ir.sort_topologically(graph.next_carry + graph.outputs)

    def evaluate_node(node: Node, args: Sequence[Tensor]) -> Tensor:
        if node.op == "constant":
            return torch.tensor(node.attribute, dtype=dtype, device="cpu")
        value = _OPERATIONS[node.op](node, *args) if node.op in _OPERATIONS else getattr(torch, node.op)(*args)
        return value.to(dtype).expand([row_count if size == BATCH else size for size in node.shape])

    def run_step(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        leaves = zip(graph.carry + graph.inputs, carry + x, strict=True)
        values = constants | {leaf: tensor.reshape(row_count, leaf.width).to(dtype) for leaf, tensor in leaves}
        for node in nodes:
            if node not in values:
                values[node] = evaluate_node(node, [values[arg] for arg in node.args])
        next_carry = [values[node].reshape(old.shape) for node, old in zip(graph.next_carry, carry, strict=True)]
        return next_carry, [
            values[node].reshape(s) for node, s in zip(graph.outputs, traced.output_shapes, strict=True)
        ]

    return run_step
