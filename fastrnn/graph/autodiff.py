"""Reverse-mode differentiation of a graph."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fastrnn.graph import ir
from fastrnn.graph.ir import Node
from fastrnn.graph.operations import OPERATIONS


def _fit_cotangent(cotangent: Node, shape: ir.Shape) -> Node:
    """Sum over the axes along which a value of this shape was broadcast, and broadcast along the reduced ones."""
    full_shape = ir.broadcast_shapes(cotangent.shape, shape)
    cotangent, extra_axes = ir.broadcast_to(cotangent, full_shape), len(full_shape) - len(shape)
    for axis, size in enumerate((1,) * extra_axes + shape):
        if size == 1:
            cotangent = ir.reduce_axis("sum", cotangent, axis)
    return ir.reshape(cotangent, shape)


def _join_slices(shape: ir.Shape, slices: dict[tuple[int, int, int], Node]) -> list[Node]:
    """The cotangents of some slices, by (axis, start, stop), as the fewest concatenations of disjoint ones."""
    terms, remaining = [], sorted(slices)
    while remaining:
        axis, parts, position = remaining[0][0], [], 0
        for key in list(remaining):
            if key[0] == axis and key[1] >= position:
                parts += [ir.make_zeros(ir.resize_axis(shape, axis, key[1] - position)), slices[key]]
                position = key[2]
                remaining.remove(key)
        parts.append(ir.make_zeros(ir.resize_axis(shape, axis, shape[axis] - position)))
        terms.append(ir.concatenate([part for part in parts if part.shape[axis]], axis))
    return terms


def differentiate(results: Sequence[Node], seeds: Sequence[Node], sources: Iterable[Node]) -> dict[Node, Node]:
    """The cotangent of each node between `sources` and `results`, given `seeds` for the results. Zeros are left out."""
    active = ir.find_dependents(results, sources)
    terms: dict[Node, list[Node]] = defaultdict(list)
    slices: dict[Node, dict[tuple[int, int, int], Node]] = defaultdict(dict)
    for result, seed in zip(results, seeds, strict=True):
        terms[result].append(seed)

    cotangents = {}
    for node in reversed(ir.sort_topologically(results)):
        if node not in active or not (node_terms := terms[node] + _join_slices(node.shape, slices[node])):
            continue
        cotangent = cotangents[node] = functools.reduce(operator.add, node_terms)
        if node.op == "slice":
            slices[node.args[0]][node.attribute] = cotangent
        elif node.args:
            for arg, term in zip(
                node.args, OPERATIONS[node.op].differentiate(cotangent, node, *node.args), strict=True
            ):
                if term is not None and arg in active:
                    terms[arg].append(_fit_cotangent(term, arg.shape))
    return cotangents
