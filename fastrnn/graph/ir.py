"""The one node type. Nodes are immutable and interned, so equal expressions are the same object."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

BATCH = -1  # the first axis of a value that has one row for each sequence. Such a value has exactly two axes.

Shape = tuple[int, ...]


class Node:
    """The result of `op`, a key of `operations.OPERATIONS`, or a leaf that has no `args`."""

    __slots__ = ("__weakref__", "args", "attribute", "op", "shape")

    def __init__(self, op: str, args: tuple["Node", ...], shape: Shape, attribute: Any) -> None:
        self.op, self.args, self.shape, self.attribute = op, args, shape, attribute

    @property
    def is_batched(self) -> bool:
        return BATCH in self.shape

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    def __add__(self, other: "Node | float") -> "Node":
        return apply_elementwise("add", self, other)

    def __sub__(self, other: "Node | float") -> "Node":
        return apply_elementwise("subtract", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply_elementwise("subtract", other, self)

    def __mul__(self, other: "Node | float") -> "Node":
        return apply_elementwise("multiply", self, other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return apply_elementwise("divide", self, other)

    def __neg__(self) -> "Node":
        return self.args[0] if self.op == "negative" else apply_elementwise("negative", self)

    def __matmul__(self, matrix: "Node") -> "Node":
        return multiply_matrices(self, matrix)

    def __getitem__(self, index: tuple[EllipsisType, slice]) -> "Node":
        """`node[..., start:stop]`."""
        return take_slice(self, len(self.shape) - 1, index[1].start, index[1].stop)

    def sigmoid(self) -> "Node":
        return apply_elementwise("sigmoid", self)

    def tanh(self) -> "Node":
        return apply_elementwise("tanh", self)

    def relu(self) -> "Node":
        return apply_elementwise("relu", self)


class StepGraph(NamedTuple):
    """What a front end builds. The first four fields are leaves, of which only `captured` get no gradient."""

    params: tuple[Node, ...]
    captured: tuple[Node, ...]
    carry: tuple[Node, ...]
    inputs: tuple[Node, ...]
    next_carry: tuple[Node, ...]
    outputs: tuple[Node, ...]


class _NodeTable:
    """The live nodes by content. Dead entries are swept, since a weak reference's callback could swallow a Ctrl-C."""

    MIN_SWEEP_SIZE = 4096

    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[Node]] = {}
        self._sweep_size = self.MIN_SWEEP_SIZE
        self.create_lock()

    def create_lock(self) -> None:
        self._lock = threading.RLock()

    def intern_node(self, key: tuple[str, tuple[Node, ...], Shape, Hashable]) -> Node:
        with self._lock:
            reference = self._references.get(key)
            node = None if reference is None else reference()
            if node is None:
                node = Node(*key)
                self._references[key] = weakref.ref(node)
                if len(self._references) > self._sweep_size:
                    self._remove_dead_entries()
            return node

    def _remove_dead_entries(self) -> None:
        keys = [*self._references]
        while keys:  # newest first, since a key keeps its node's arguments alive
            key = keys.pop()
            if self._references[key]() is None:
                del self._references[key]
        self._sweep_size = max(self.MIN_SWEEP_SIZE, 2 * len(self._references))


_nodes = _NodeTable()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_nodes.create_lock)


def make_node(op: str, args: Sequence[Node], shape: Shape, attribute: Hashable = None) -> Node:
    return _nodes.intern_node((op, tuple(args), shape, attribute))


def make_leaf(kind: str, index: int, shape: Shape) -> Node:
    return make_node(kind, (), shape, index)


def make_constant(value: float) -> Node:
    return make_node("constant", (), (), float(value))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)]
    if True in [len(sizes) > 1 for sizes in axes]:
        raise ValueError(f"the shapes {shapes} do not broadcast")
    return tuple(sizes.pop() if sizes else 1 for sizes in axes)


def apply_elementwise(op: str, *operands: Node | float) -> Node:
    args = [operand if isinstance(operand, Node) else make_constant(operand) for operand in operands]
    return make_node(op, args, broadcast_shapes(*(arg.shape for arg in args)))


def broadcast_to(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else make_node("broadcast", (node,), shape)


def make_zeros(shape: Shape) -> Node:
    return broadcast_to(make_constant(0), shape)


def reshape(node: Node, shape: Shape) -> Node:
    """Of a value that is not batched."""
    node = node.args[0] if node.op == "reshape" else node
    return node if node.shape == shape else make_node("reshape", (node,), shape)


def transpose(matrix: Node) -> Node:
    return matrix.args[0] if matrix.op == "transpose" else make_node("transpose", (matrix,), matrix.shape[::-1])


def resize_axis(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def take_slice(node: Node, axis: int, start: int, stop: int) -> Node:
    if (start, stop) == (0, node.shape[axis]):
        return node
    if node.op == "slice" and node.attribute[0] == axis:
        return take_slice(node.args[0], axis, node.attribute[1] + start, node.attribute[1] + stop)
    return make_node("slice", (node,), resize_axis(node.shape, axis, stop - start), (axis, start, stop))


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    shape = resize_axis(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else make_node("concatenate", parts, shape, axis)


def list_parts(concatenation: Node) -> list[tuple[Node, int, int]]:
    """Each argument with its start and stop along the axis."""
    parts, start = [], 0
    for part in concatenation.args:
        parts.append((part, start, start := start + part.shape[concatenation.attribute]))
    return parts


def reduce_axis(op: str, node: Node, axis: int) -> Node:
    """The axis stays, with size 1."""
    return node if node.shape[axis] == 1 else make_node(op, (node,), resize_axis(node.shape, axis, 1), axis)


def multiply_matrices(a: Node, matrix: Node, addend: Node | None = None) -> Node:
    """a @ matrix + addend, where the matrix is not batched and the addend broadcasts along the rows only."""
    return make_node("matmul", (a, matrix) if addend is None else (a, matrix, addend), (a.shape[0], matrix.width))


def sort_topologically(roots: Iterable[Node], boundary: Container[Node] = ()) -> list[Node]:
    """Arguments come before their users. Nodes in `boundary` are listed, but not their arguments."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded or node in boundary:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(order)


def count_uses(roots: Sequence[Node], boundary: Container[Node] = ()) -> Counter[Node]:
    users = (node for node in sort_topologically(roots, boundary) if node not in boundary)
    return Counter([*roots, *(arg for node in users for arg in node.args)])


def find_dependents(roots: Iterable[Node], sources: Iterable[Node], boundary: Container[Node] = ()) -> set[Node]:
    """The sources, and the nodes under `roots` that depend on one."""
    dependents = set(sources)
    for node in sort_topologically(roots, boundary):
        if node not in boundary and not dependents.isdisjoint(node.args):
            dependents.add(node)
    return dependents


def replace_args(node: Node, args: Sequence[Node]) -> Node:
    return make_node(node.op, args, node.shape, node.attribute)


def rewrite(
    roots: Sequence[Node], rule: Callable[[Node, dict[Node, Node]], Node | None], boundary: Container[Node] = ()
) -> list[Node]:
    """Rebuild a graph from its leaves. `rule(node, rebuilt)` returns the new node, or None to keep the operation."""
    rebuilt: dict[Node, Node] = {}
    for node in sort_topologically(roots, boundary):
        if node in boundary:
            rebuilt[node] = node
        else:
            rebuilt[node] = rule(node, rebuilt) or replace_args(node, [rebuilt[arg] for arg in node.args])
    return [rebuilt[root] for root in roots]
