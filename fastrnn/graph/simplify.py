"""Rewrites that turn a step as people write it into the form that the time loop runs fastest."""

import functools
import operator
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fastrnn.graph import ir
from fastrnn.graph.ir import BATCH, Node, StepGraph, apply_elementwise
from fastrnn.graph.operations import is_elementwise
from fastrnn.graph.program import REDUCTIONS

_ZERO, _ONE = ir.make_constant(0), ir.make_constant(1)


class LoopGraph(NamedTuple):
    """A step without the values that depend only on parameters. The host computes those once per call.

    `matrices` and `vectors` map the leaves that replace them to their expressions. A vector's leaf is batched, with the
    same value in every row. The carry ends with one constant entry for each of the `per_row` expressions.
    """

    matrices: dict[Node, Node]
    vectors: dict[Node, Node]
    per_row: list[Node]
    carry: list[Node]
    inputs: list[Node]
    next_carry: list[Node]
    outputs: list[Node]


def _match_one_plus_exp(node: Node) -> Node | None:
    """a, if the node is 1 + exp(a)."""
    if node.op == "add" and _ONE in node.args:
        other = node.args[node.args[0] is _ONE]
        return other.args[0] if other.op == "exp" else None
    return None


def _recognize_idiom(node: Node, rebuilt: dict[Node, Node]) -> Node | None:
    """The stable forms have finite gradients where exp overflows."""
    args = [rebuilt[arg] for arg in node.args]
    if node.op == "divide" and (exponent := _match_one_plus_exp(args[1])):
        if args[0] is apply_elementwise("exp", exponent):
            return apply_elementwise("sigmoid", exponent)
        gate = apply_elementwise("sigmoid", -exponent)
        return gate if args[0] is _ONE else args[0] * gate
    if node.op == "divide" and args[1].op == "sqrt" and args[1].width < node.width:  # one division for a whole row
        return args[0] * (_ONE / args[1])
    if node.op == "log" and (exponent := _match_one_plus_exp(args[0])):
        return apply_elementwise("softplus", exponent)
    if node.op == "log1p" and args[0].op == "exp":
        return apply_elementwise("softplus", args[0].args[0])
    if node.op == "maximum" and _ZERO in args:
        return apply_elementwise("relu", args[args[0] is _ZERO])
    if node.op == "matmul" and node.is_batched and args[0].op == "concatenate":
        return _multiply_parts(*args)
    return None


def recognize_idioms(roots: Sequence[Node]) -> list[Node]:
    return ir.rewrite(roots, _recognize_idiom)


def _multiply_parts(operand: Node, matrix: Node) -> Node:
    """concatenate([x, h]) @ W as x @ W[:D] + h @ W[D:], whose first product can leave the loop."""
    if operand.op != "concatenate":
        return ir.multiply_matrices(operand, matrix)
    parts = ir.list_parts(operand)
    return _add_all([_multiply_parts(part, ir.take_slice(matrix, 0, start, stop)) for part, start, stop in parts])


def _add_all(terms: Sequence[Node]) -> Node:
    return functools.reduce(operator.add, terms)


class _Sum(NamedTuple):
    """The terms of a tree of additions."""

    products: list[Node]  # used by nothing else; those that do not depend on the carry come first
    biases: list[Node]  # not batched
    others: list[Node]


def _find_sums(roots: Sequence[Node], recurrent: Container[Node], boundary: Container[Node] = ()) -> dict[Node, _Sum]:
    """The largest batched sums that have a product among their terms. A lone product counts as one."""
    uses, sums, absorbed = ir.count_uses(roots, boundary), {}, set()
    for root in reversed(ir.sort_topologically(roots, boundary)):
        if root in absorbed or not root.is_batched:
            continue
        terms, pending = _Sum([], [], []), [root]
        while pending:
            node = pending.pop()
            is_private = node is root or (uses[node] == 1 and node.shape == root.shape)
            if is_private and node not in boundary and node.op in ("add", "matmul"):
                absorbed.add(node)
                pending += node.args[::-1] if node.op == "add" else []
                terms.products.extend([node] if node.op == "matmul" else [])
            else:
                (terms.others if node.is_batched or node.width != root.width else terms.biases).append(node)
        if terms.products:
            terms.products.sort(key=lambda product: product in recurrent)
            sums[root] = terms
    return sums


def _merge_products(roots: Sequence[Node], carry: Sequence[Node]) -> list[Node]:
    """Make each sum of products one chain of them, and merge the chains of gates that have the same operands."""
    sums = _find_sums(roots, ir.find_dependents(roots, carry))
    groups: dict[tuple[Node, ...], list[Node]] = defaultdict(list)
    for root in reversed(sums):
        groups[tuple(product.args[0] for product in sums[root].products)].append(root)

    def get_bias(root: Node) -> Node:
        biases = [ir.reshape(bias, (root.width,)) for bias in sums[root].biases]
        return _add_all(biases or [ir.make_zeros((root.width,))])

    def merge(root: Node, rebuilt: dict[Node, Node]) -> Node | None:
        if root not in sums:
            return None
        operands = tuple(product.args[0] for product in sums[root].products)
        group = groups[operands]
        chain = ir.concatenate([*map(get_bias, group)], 0) if [gate for gate in group if sums[gate].biases] else None
        for index, operand in enumerate(operands):
            matrix = ir.concatenate([sums[gate].products[index].args[1] for gate in group], 1)
            chain = ir.multiply_matrices(rebuilt[operand], matrix, chain)
        assert chain is not None
        start = sum(gate.width for gate in group[: group.index(root)])
        return _add_all(
            [ir.take_slice(chain, 1, start, start + root.width), *map(rebuilt.__getitem__, sums[root].others)]
        )

    return ir.rewrite(roots, merge)


def fuse_addends(roots: Sequence[Node], boundary: Container[Node]) -> list[Node]:
    """Let the products in a sum of cotangents add the other terms themselves."""
    sums = _find_sums(roots, (), boundary)

    def fuse(root: Node, rebuilt: dict[Node, Node]) -> Node | None:
        if root not in sums or {term.shape for term in sums[root].biases + sums[root].others} - {root.shape}:
            return None
        chain = _add_all([rebuilt[term] for term in sums[root].others]) if sums[root].others else None
        for product in sums[root].products:
            chain = ir.multiply_matrices(rebuilt[product.args[0]], product.args[1], chain)
        return chain

    return ir.rewrite(roots, fuse, boundary)


def push_slices(roots: Sequence[Node], boundary: Container[Node] = ()) -> list[Node]:
    """Apply slices before elementwise operations and concatenations, so that all gates can share one loop.

    They do not pass a value that a reduction needs whole, which would then be computed and saved twice.
    """
    reduced = [node.args[0] for node in ir.sort_topologically(roots, boundary) if node.op in REDUCTIONS]
    whole = {part for node in reduced for part in ir.sort_topologically([node], _SliceBoundary(node.width, boundary))}
    rebuilt_whole: set[Node] = set()

    @functools.cache
    def push(node: Node, start: int, stop: int) -> Node:
        if stop - start == node.width:
            return node
        sliced: dict[Node, Node] = {}
        order = ir.sort_topologically([node], stops := _SliceBoundary(node.width, boundary, rebuilt_whole))
        for value in order:
            if value.width != node.width:  # it is broadcast
                sliced[value] = value
            elif value not in stops:
                sliced[value] = ir.make_node(value.op, [sliced[arg] for arg in value.args], (BATCH, stop - start))
            elif value.op == "concatenate" and value not in boundary:
                parts = [
                    (part, max(start, low) - low, min(stop, high) - low) for part, low, high in ir.list_parts(value)
                ]
                sliced[value] = ir.concatenate([push(*part) for part in parts if part[1] < part[2]], 1)
            else:
                sliced[value] = ir.take_slice(value, 1, start, stop)
        return sliced[node]

    def apply_rule(node: Node, rebuilt: dict[Node, Node]) -> Node | None:
        if node in whole and is_elementwise(node):
            rebuilt_whole.add(ir.replace_args(node, [rebuilt[arg] for arg in node.args]))
        return push(rebuilt[node.args[0]], *node.attribute[1:]) if node.op == "slice" else None

    return ir.rewrite(roots, apply_rule, boundary)


@dataclass(frozen=True)
class _SliceBoundary:
    """The nodes that a slice of a value of this width cannot pass."""

    width: int
    boundary: Container[Node]
    whole: Container[Node] = ()

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        is_fixed = node in self.boundary or node in self.whole
        return is_fixed or node.width != self.width or not is_elementwise(node) or not node.is_batched


def _hoist_parameters(graph: StepGraph, roots: Sequence[Node]) -> tuple[LoopGraph, list[Node]]:
    loop = LoopGraph({}, {}, [], [*graph.carry], [*graph.inputs], [], [])
    leaves: dict[tuple[str, Node], Node] = {}

    def get_leaf(kind: str, expression: Node) -> Node:
        if (kind, expression) not in leaves:
            if kind == "matrix":
                leaf = ir.make_leaf(kind, len(loop.matrices), expression.shape)
                loop.matrices[leaf] = expression
            elif kind == "vector":
                leaf = ir.make_leaf(kind, len(loop.vectors), (BATCH, expression.width))
                loop.vectors[leaf] = expression
            else:
                leaf = ir.make_leaf("carry", len(loop.carry), (BATCH, expression.width))
                loop.carry.append(leaf)
                loop.per_row.append(expression)
            leaves[kind, expression] = leaf
        return leaves[kind, expression]

    def hoist(node: Node, rebuilt: dict[Node, Node]) -> Node:
        if node.op == "per_row":
            return get_leaf("per_row", node.args[0])
        args = [rebuilt[arg] for arg in node.args]
        for index, arg in enumerate(args):
            if node.op == "matmul" and index == 1:
                args[index] = get_leaf("matrix", arg)
            elif not arg.is_batched and arg.op != "constant":
                args[index] = get_leaf("vector", ir.reshape(arg, (arg.width,)))
        return args[0] if node.op == "broadcast" and args[0].shape == node.shape else ir.replace_args(node, args)

    return loop, ir.rewrite(roots, hoist, {node for node in ir.sort_topologically(roots) if not node.is_batched})


def simplify(graph: StepGraph) -> LoopGraph:
    roots = recognize_idioms([*graph.next_carry, *graph.outputs])
    loop, roots = _hoist_parameters(graph, _merge_products(roots, graph.carry))
    roots, count = push_slices(roots), len(graph.carry)
    return loop._replace(next_carry=roots[:count] + loop.carry[count:], outputs=roots[count:])
