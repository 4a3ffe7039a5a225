"""From a step's graph to its programs: simplify, differentiate, choose what to save, and partition."""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from fastrnn.graph import ir
from fastrnn.graph.autodiff import differentiate
from fastrnn.graph.interpreter import Interpreter
from fastrnn.graph.ir import Node, StepGraph
from fastrnn.graph.operations import is_elementwise, is_expensive
from fastrnn.graph.partition import Allocator, Partition, get_base
from fastrnn.graph.program import Gradient, Location, Program, Role, SequenceBuffer, Space
from fastrnn.graph.simplify import fuse_addends, push_slices, simplify

MAX_OPERATION_COUNT = 1000  # of a step; front ends refuse a larger one while they trace it
MAX_RECOMPUTED_OPERATIONS = 6  # of which one may be expensive: beyond that, a load from the tape takes less time

Result = TypeVar("Result")


class WeightSource(NamedTuple):
    """An array in a call's list of weights, from one of its columns on."""

    position: int
    first_column: int


class TapeFormat(NamedTuple):
    """`alignment` is the lane count. `may_save_ahead` if every step starts from the previous one's whole carry."""

    alignment: int
    may_save_ahead: bool


class TapeLayout(NamedTuple):
    """What the backward pass reads. A tape row has the carry, and then the saved values."""

    locations: dict[Node, Location]
    width: int
    inputs: list[Node]

    @property
    def saves_ahead(self) -> bool:
        """Whether a saved value is part of the next carry, so that the tape has one more step of rows."""
        return Space.NEXT_TAPE in [location.space for location in self.locations.values()]


def _make_seeds(kind: str, nodes: Sequence[Node]) -> list[Node]:
    return [ir.make_leaf(kind, index, node.shape) for index, node in enumerate(nodes)]


def _list_addends(vector: Node) -> list[Node]:
    is_sum = vector.op == "add" and vector.args[0].shape == vector.args[1].shape
    return [addend for arg in vector.args for addend in _list_addends(arg)] if is_sum else [vector]


def _choose_saved_nodes(needed: Sequence[Node], operands: Sequence[Node]) -> list[Node]:
    """Which forward values go on the tape, so that the backward pass has `needed`, and has `operands` in memory."""
    saved: dict[Node, None] = {}
    candidates = {*needed, *operands}
    for node in filter(candidates.__contains__, ir.sort_topologically([*needed, *operands])):
        expression = [part for part in ir.sort_topologically([node], saved) if part not in saved]
        operations = [part for part in expression if part.args and part.op != "slice"]
        is_cheap = len(operations) <= (0 if node in operands else MAX_RECOMPUTED_OPERATIONS)
        if is_cheap and all(map(is_elementwise, operations)) and sum(map(is_expensive, operations)) <= 1:
            saved |= dict.fromkeys(part for part in expression if part.op == "input")
        else:
            saved[node] = None
    return list(saved)


def _memoize(method: Callable[..., Result]) -> Callable[..., Result]:
    """Keep the results with the instance, so that they are freed together."""

    @functools.wraps(method)
    def call_memoized(self: "CompiledStep", *arguments: Any) -> Result:
        key = method, *arguments
        return self._memo.get(key) or self._memo.setdefault(key, method(self, *arguments))

    return call_memoized


class _SequenceTable(list[SequenceBuffer]):
    def add(self, role: Role, position: int, node: Node) -> Location:
        self.append(SequenceBuffer(role, position, node.width))
        return Location(Space.SEQUENCES + len(self) - 1, 0, node.width)


class CompiledStep:
    """A step's programs, each built when it is first used, and the host's share of the work.

    The host computes `weights`: the matrices, the addends of each vector, and then the per-row values, which extend the
    carry. A call gets the first two kinds as its weights. With `takes_params` it gets the parameters instead, by their
    leaves' indices, and each of those weights must be some columns of one.

    A reset clears the first `state_count` entries of the carry.
    """

    def __init__(self, graph: StepGraph, state_count: int, takes_params: bool = False) -> None:
        self.graph, self.loop, self.state_count = graph, simplify(graph), state_count
        groups = [[matrix] for matrix in self.loop.matrices.values()] + [
            *map(_list_addends, self.loop.vectors.values())
        ]
        expressions = [expression for group in groups for expression in group]
        self.weights = Interpreter(expressions + self.loop.per_row)
        sources = (
            WeightSource(get_base(node).attribute, node.attribute[1] if node.args else 0)
            if takes_params
            else WeightSource(position, 0)
            for position, node in enumerate(expressions)
        )
        sources_by_weight = [[next(sources) for _ in group] for group in groups]
        self.matrix_sources = [source for (source,) in sources_by_weight[: len(self.loop.matrices)]]
        self.vector_sources = sources_by_weight[len(self.loop.matrices) :]
        self._forward_nodes = set(ir.sort_topologically([*self.loop.next_carry, *self.loop.outputs]))
        self._memo: dict[tuple[Any, ...], Any] = {}

    @_memoize
    def _differentiate(self, has_doutput: tuple[bool, ...]) -> tuple[list[Node], list[tuple[int, Node | None]]]:
        """The cotangents of the carry, the inputs, and then each `Gradient`, whose index and operand are listed too."""
        loop, expressions = self.loop, self.loop.matrices | self.loop.vectors
        trainable = ir.find_dependents(expressions.values(), self.graph.params)
        weights = [leaf for leaf, expression in expressions.items() if expression in trainable]
        results = [*loop.next_carry, *compress(loop.outputs, has_doutput)]
        seeds = [*_make_seeds("dcarry", loop.next_carry), *compress(_make_seeds("doutput", loop.outputs), has_doutput)]
        cotangents = differentiate(results, seeds, [*loop.carry, *loop.inputs, *weights])
        roots = [cotangents.get(leaf) or ir.make_zeros(leaf.shape) for leaf in (*loop.carry, *loop.inputs)]
        gradients: list[tuple[int, Node | None]] = []
        for node, cotangent in cotangents.items():
            if node.op == "matmul" and node.args[1] in weights:
                gradients.append((node.args[1].attribute, node.args[0]))
                roots.append(cotangent)
            elif node.op == "vector":
                gradients.append((node.attribute, None))
                roots.append(cotangent)
        forward_nodes = self._forward_nodes
        return fuse_addends(push_slices(roots, forward_nodes), forward_nodes), gradients

    @_memoize
    def lay_out_tape(self, tape_format: TapeFormat) -> TapeLayout:
        loop, forward_nodes, allocator = self.loop, self._forward_nodes, Allocator(tape_format.alignment)
        roots, gradients = self._differentiate((True,) * len(loop.outputs))
        needed = [node for node in ir.sort_topologically(roots, forward_nodes) if node in forward_nodes]
        operands = [operand for _, operand in gradients if operand is not None]
        saved = _choose_saved_nodes([node for node in needed if node.is_batched], operands)
        locations = {leaf: allocator.allocate(Space.TAPE, leaf.width) for leaf in loop.carry}
        for node in saved:
            if node.args and node in loop.next_carry and tape_format.may_save_ahead:
                locations[node] = locations[loop.carry[loop.next_carry.index(node)]]._replace(space=Space.NEXT_TAPE)
            elif node.args:
                locations[node] = allocator.allocate(Space.TAPE, node.width)
        return TapeLayout(locations, allocator[Space.TAPE], [node for node in saved if not node.args])

    def _make_program(
        self,
        is_backward: bool,
        alignment: int,
        carry: Sequence[Node],
        next_carry: Sequence[Node],
        locations: dict[Node, Location],
        sequences: _SequenceTable,
        results: dict[int, Node],
        saved: dict[Location, Node],
        gradients: Sequence[tuple[tuple[int, Node | None], Node]] = (),
    ) -> Program:
        allocator = Allocator(alignment)
        vectors = {leaf: allocator.allocate(Space.VECTORS, leaf.width) for leaf in self.loop.vectors}
        states = {leaf: allocator.allocate(Space.CARRY, leaf.width) for leaf in carry}
        targets = {
            old._replace(space=Space.NEXT_CARRY): new for old, new in zip(states.values(), next_carry, strict=True)
        }
        targets |= {sequences.add(Role.RESULT, position, node): node for position, node in results.items()}
        exported = [cotangent for _, cotangent in gradients]
        partition = Partition(locations | vectors | states, allocator, carry, targets, exported, saved)
        located = [
            Gradient(index, None if operand is None else partition.locate(operand), partition.locate(cotangent))
            for (index, operand), cotangent in gradients
        ]
        before, step, after = partition.commands
        return Program(
            is_backward, before, step, after, located, sequences, [*states.values()], [*vectors.values()], allocator
        )

    @_memoize
    def make_forward(self, tape_format: TapeFormat, keeps_tape: bool) -> Program:
        """With a tape, its CARRY space is the start of the tape's rows."""
        loop, sequences = self.loop, _SequenceTable()
        inputs = {leaf: sequences.add(Role.INPUT, k, leaf) for k, leaf in enumerate(loop.inputs)}
        tape = self.lay_out_tape(tape_format).locations if keeps_tape else {}
        saved = {location: node for node, location in tape.items() if node.args and location.space == Space.TAPE}
        outputs = dict(enumerate(loop.outputs))
        return self._make_program(
            False, tape_format.alignment, loop.carry, loop.next_carry, inputs, sequences, outputs, saved
        )

    @_memoize
    def make_backward(
        self, tape_format: TapeFormat, has_doutput: tuple[bool, ...], needs_dx: tuple[bool, ...], has_probes: bool
    ) -> Program:
        """Outputs without a cotangent are left out, since zeros would turn an infinite slope into NaN.

        With `has_probes`, the results after `needs_dx` are the cotangents of the states after each step.
        """
        loop, tape, sequences = self.loop, self.lay_out_tape(tape_format), _SequenceTable()
        has_doutput += (False,) * (len(loop.outputs) - len(has_doutput))
        (roots, gradients), count = self._differentiate(has_doutput), len(loop.carry)
        dcarry, doutputs = (
            _make_seeds("dcarry", loop.next_carry),
            [*compress(_make_seeds("doutput", loop.outputs), has_doutput)],
        )
        locations = {leaf: sequences.add(Role.DOUTPUT, leaf.attribute, leaf) for leaf in doutputs}
        locations |= {leaf: sequences.add(Role.INPUT, leaf.attribute, leaf) for leaf in tape.inputs} | tape.locations
        results = dict(compress(enumerate(roots[count:]), needs_dx))
        for k, state in enumerate(loop.next_carry[: self.state_count] if has_probes else ()):
            seeds = [doutput for doutput in doutputs if loop.outputs[doutput.attribute] is state]
            results[len(needs_dx) + k] = functools.reduce(operator.add, seeds, dcarry[k])
        pairs = [*zip(gradients, roots[count + len(loop.inputs) :], strict=True)]
        return self._make_program(
            True, tape_format.alignment, dcarry, roots[:count], locations, sequences, results, {}, pairs
        )
