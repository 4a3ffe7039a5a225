"""Evaluating a graph with NumPy: the values that depend only on parameters, and any pass's result in a test."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastrnn.graph.ir import BATCH, Node, sort_topologically
from fastrnn.graph.operations import OPERATIONS, is_elementwise

_COPYING_OPERATIONS = {"constant", "broadcast", "concatenate", "reshape", "slice", "transpose"}


class Interpreter:
    """Computes `roots` from the values of the leaves and of the nodes in `known`."""

    def __init__(self, roots: Sequence[Node], known: Collection[Node] = ()) -> None:
        self.roots = roots
        nodes = sort_topologically(roots, known)
        self.nodes = [node for node in nodes if node not in known and (node.args or node.op == "constant")]
        self._functions = [(node, _bind_operation(node)) for node in self.nodes]
        self._has_arithmetic = not {node.op for node in self.nodes} <= _COPYING_OPERATIONS

    def evaluate(self, values: dict[Node, np.ndarray], dtype: np.dtype, row_count: int = 1) -> list[np.ndarray]:
        """Add each computed node to `values`, and return those of the roots. They may be views of one another."""
        if self._has_arithmetic:
            with np.errstate(all="ignore"):  # as in a kernel
                self._evaluate_nodes(values, dtype, row_count)
        elif self.nodes:
            self._evaluate_nodes(values, dtype, row_count)
        return [*map(values.__getitem__, self.roots)]

    def _evaluate_nodes(self, values: dict[Node, np.ndarray], dtype: np.dtype, row_count: int) -> None:
        get_value = values.__getitem__
        for node, function in self._functions:
            value = np.asarray(function(*map(get_value, node.args)), dtype)
            if value.shape != node.shape:
                value = np.full([row_count if size == BATCH else size for size in node.shape], value)
            values[node] = value


def _bind_operation(node: Node) -> Callable[..., Any]:
    if not node.args:
        return partial(float, node.attribute)
    evaluate = OPERATIONS[node.op].evaluate
    return evaluate if is_elementwise(node) else partial(evaluate, node)
