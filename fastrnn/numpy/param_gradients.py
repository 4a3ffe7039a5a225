"""From the gradients of the time loop's weights to those of the step's parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastrnn.engine import memory
from fastrnn.graph import ir
from fastrnn.graph.autodiff import differentiate
from fastrnn.graph.interpreter import Interpreter
from fastrnn.graph.ir import Node
from fastrnn.graph.pipeline import CompiledStep


def is_transposed(weight: np.ndarray) -> bool:
    return weight.ndim == 2 and weight.strides[0] < weight.strides[1]


def allocate_gradient(weight: np.ndarray) -> np.ndarray:
    """In the weight's own order, so that the gradient of a transposed parameter needs no transposing."""
    if is_transposed(weight):
        return memory.allocate_output(weight.shape[::-1], weight.dtype).T
    return memory.allocate_output(weight.shape, weight.dtype)


class ParamGradients:
    """The loop writes straight into the gradient of a parameter that consists of weights. NumPy computes the others."""

    def __init__(self, step: CompiledStep) -> None:
        params, weights = step.graph.params, step.weights
        self._seeds = [ir.make_leaf("dweight", index, node.shape) for index, node in enumerate(weights.roots)]
        cotangents = differentiate(weights.roots, self._seeds, params)
        roots = [cotangents.get(param) or ir.make_zeros(param.shape) for param in params]
        uses, loop_seeds = ir.count_uses(roots), self._seeds[: len(self._seeds) - len(step.loop.per_row)]
        self._views: list[tuple[int, int, bool, Any]] = []  # weight index, param index, is transposed, selection
        self._computed_indices = []  # of params
        for index, root in enumerate(roots):
            base = root.args[0] if root.op == "transpose" else root
            selections: list[tuple[Node, Any]] = [(base, ...)]
            if base.op == "concatenate":
                leading = (slice(None),) * base.attribute
                selections = [(part, (*leading, slice(start, stop))) for part, start, stop in ir.list_parts(base)]
            if uses[root] == uses[base] == 1 and all(part in loop_seeds and uses[part] == 1 for part, _ in selections):
                self._views += [(part.attribute, index, base is not root, selection) for part, selection in selections]
            else:
                self._computed_indices.append(index)
        self._interpreter = Interpreter([roots[index] for index in self._computed_indices], set(weights.nodes))
        used = set(ir.sort_topologically(self._interpreter.roots))
        self._used_seeds = [seed for seed in self._seeds if seed in used]
        self._allocated_indices = [seed.attribute for seed in loop_seeds if seed in used]

    def list_targets(self, weights: Sequence[np.ndarray], dparams: Sequence[np.ndarray]) -> list[Any]:
        """Where the loop writes each weight's gradient, or None if no parameter needs it."""
        targets: list[Any] = [None] * len(weights)
        for weight_index, index, transposes, selection in self._views:
            targets[weight_index] = (dparams[index].T if transposes else dparams[index])[selection]
        for index in self._allocated_indices:
            targets[index] = allocate_gradient(weights[index])
        return targets

    def complete(self, values: dict[Node, Any], gradients: list[Any], dparams: Sequence[Any], dtype: np.dtype) -> None:
        """Fill the rest of `dparams` from the forward pass's values, and the weights' and per-row values' gradients."""
        if self._computed_indices:
            values = values | {seed: gradients[seed.attribute].reshape(seed.shape) for seed in self._used_seeds}
            for index, gradient in zip(self._computed_indices, self._interpreter.evaluate(values, dtype), strict=True):
                dparams[index][...] = gradient


get_param_gradients = functools.lru_cache(maxsize=256)(ParamGradients)
