"""Scheduling a graph: which values are kept in memory, where, and which command computes each.

Elementwise expressions are inlined into their users. Only the values that a product, a reduction, another region or the
caller needs are stored. Those that do not depend on the carry are computed before a chunk's steps, and the products on
which the carry does not depend are computed after them.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fastrnn.graph import ir
from fastrnn.graph.ir import Node
from fastrnn.graph.operations import is_elementwise, is_expensive
from fastrnn.graph.program import REDUCTIONS, Command, Instruction, Location, Product, Region, Space

BEFORE, STEP, AFTER = range(3)
MAX_REPEATED_OPERATIONS = 2  # an expression that two regions need is stored if it has more, or an expensive one


class Allocator(dict[int, int]):
    """The width of each space. Offsets are multiples of `alignment`, since a product writes whole vectors."""

    def __init__(self, alignment: int) -> None:
        super().__init__(dict.fromkeys(Space, 0))
        self._alignment = alignment

    def allocate(self, space: Space, width: int) -> Location:
        offset = self[space]
        self[space] += -(-width // self._alignment) * self._alignment
        return Location(space, offset, width)


def get_base(node: Node) -> Node:
    return node.args[0] if node.op == "slice" else node


class _Store(NamedTuple):
    """Write `value` to the columns from `offset` of `target`, which is a node or a fixed location."""

    value: Node
    target: Node | Location
    offset: int = 0

    @property
    def defines_value(self) -> bool:
        return self.target is self.value

    @property
    def is_product(self) -> bool:
        return self.defines_value and self.value.op == "matmul"

    @property
    def width(self) -> int:
        is_reduction = self.defines_value and self.value.op in REDUCTIONS
        return self.value.args[0].width if is_reduction else self.value.width


class Partition:
    """Schedules `roots`: afterwards `commands` has a list for each phase, and `locate` finds the exported nodes.

    Args:
        locations: the nodes that are in memory already. The schedule adds its own.
        carry: the leaves that change from step to step.
        targets: the nodes to write to NEXT_CARRY and to sequences, by location.
        exported: nodes that are read after the chunk.
        saved: nodes to write to the tape, by location.
    """

    def __init__(
        self,
        locations: dict[Node, Location],
        allocator: Allocator,
        carry: Sequence[Node],
        targets: dict[Location, Node],
        exported: Sequence[Node],
        saved: dict[Location, Node],
    ) -> None:
        self._inputs, self._locations = set(locations), dict(locations)
        roots = [*targets.values(), *exported, *saved.values()]
        next_carry = [node for location, node in targets.items() if location.space == Space.NEXT_CARRY]
        self._nodes = [node for node in ir.sort_topologically(roots, self._inputs) if node not in self._inputs]
        self._phases = self._assign_phases(roots, carry, next_carry)
        self._exported = {self._get_source(node) for node in exported}
        self._stored = self._find_stored_nodes() | self._exported | self._inputs

        self._copies: list[_Store] = []
        uses = ir.count_uses(roots, self._inputs)
        for location, node in saved.items():
            if node.op == "slice":  # its other users read the base, which is ready sooner
                self._copies.append(_Store(node, location))
            else:
                self._locations[node] = location
                self._stored.add(node)
        for location, node in targets.items():
            is_in_phase = location.space != Space.NEXT_CARRY or self._phases.get(node) == STEP
            if node.op == "matmul" and uses[node] == 1 and is_in_phase and node not in self._inputs:
                self._locations[node] = location
            else:
                self._copies.append(_Store(node, location))

        while shared := self._find_shared_nodes(groups := self._group_stores()):
            self._stored |= shared
        self._allocate(groups, allocator)
        self.commands: list[list[Command]] = [[], [], []]
        for (phase, *_), stores in groups.items():
            self.commands[phase].append(
                self._make_product(*stores) if stores[0].is_product else self._make_region(stores)
            )

    def _get_source(self, node: Node) -> Node:
        """The node whose memory holds this one."""
        return node if node in self._inputs else get_base(node)

    def locate(self, node: Node) -> Location:
        source = self._get_source(node)
        space, offset, _ = self._locations[source]
        return Location(space, offset + (0 if source is node else node.attribute[1]), node.width)

    def _assign_phases(self, roots: list[Node], carry: Sequence[Node], next_carry: list[Node]) -> dict[Node, int]:
        recurrent = ir.find_dependents(roots, carry, self._inputs)
        feeds_carry = set(ir.sort_topologically(next_carry, self._inputs))
        phases = {node: STEP if node in recurrent else BEFORE for node in (*self._inputs, *self._nodes)}
        for node in self._nodes:
            if node in recurrent and node not in feeds_carry:
                phases[node] = AFTER if node.op == "matmul" else max(phases[arg] for arg in node.args)
        return phases

    def _find_stored_nodes(self) -> set[Node]:
        stored: set[Node] = set()
        for node in self._nodes:
            if node.op == "matmul":
                stored.update(map(self._get_source, node.args[::2]))
            if node.is_batched and not is_elementwise(node):
                stored.add(get_base(node))
        return stored

    def _list_expression(self, store: _Store) -> list[Node]:
        """The nodes that a store computes or loads, in order. It does not include a product or a reduction itself."""
        node = store.value
        roots = [node] if not store.defines_value else node.args[::2] if store.is_product else node.args
        order = ir.sort_topologically(roots, self)
        return [*order, node] if store.defines_value and is_elementwise(node) else order

    def __contains__(self, node: object) -> bool:
        """Whether a node is read from memory."""
        return node in self._stored or (isinstance(node, Node) and node.op == "slice")

    def _list_loads(self, store: _Store) -> list[Node]:
        return [node for node in self._list_expression(store) if node in self and node is not store.target]

    def _group_stores(self) -> dict[tuple[int, int, Hashable], list[_Store]]:
        """Each store runs at the earliest stage of its phase. Those of one stage and width share a region."""
        stores = []
        for node in self._nodes:
            if node.op == "concatenate":
                stores += [_Store(part, node, start) for part, start, _ in ir.list_parts(node)]
            elif node in self._stored:
                stores.append(_Store(node, node))
        producers: dict[Node | Location, list[tuple[_Store, int, int, bool]]] = defaultdict(list)
        groups: dict[tuple[int, int, Hashable], list[_Store]] = defaultdict(list)
        for store in stores + self._copies:
            phase, stage = self._get_phase(store), 0
            computed = (node for node in self._list_expression(store) if node not in self or node is store.target)
            has_activation = any(map(is_expensive, computed))
            for load in self._list_loads(store):
                for producer, producer_phase, producer_stage, producer_has_activation in producers[
                    self._get_source(load)
                ]:
                    can_share = producer.value is load and producer.defines_value and is_elementwise(load)
                    can_share &= load.width == store.width and not store.is_product
                    # A core overlaps the rows of two short loops better than those of one long chain of activations.
                    can_share &= not (has_activation and producer_has_activation)
                    if producer_phase == phase:
                        stage = max(stage, producer_stage + (not can_share))
            producers[store.target].append((store, phase, stage, has_activation))
            groups[phase, stage, store if store.is_product else store.width].append(store)
        return dict(sorted(groups.items(), key=lambda group: group[0][:2]))

    def _get_phase(self, store: _Store) -> int:
        is_carry = isinstance(store.target, Location) and store.target.space == Space.NEXT_CARRY
        return STEP if is_carry else self._phases[store.value]

    def _find_shared_nodes(self, groups: dict[tuple[int, int, Hashable], list[_Store]]) -> set[Node]:
        """The outermost expressions that several regions compute, and that cost more than a load."""
        costs: Counter[Node] = Counter()
        for node in self._nodes:
            if node not in self and node.args:
                own_cost = 1 + MAX_REPEATED_OPERATIONS * is_expensive(node)
                costs[node] = min(own_cost + sum(costs[arg] for arg in node.args), MAX_REPEATED_OPERATIONS + 1)
        users: dict[Node, set[Hashable]] = defaultdict(set)  # regions, and newly shared nodes, which may start one
        for key, stores in groups.items():
            for store in stores:
                for root in store.value.args if store.defines_value else (store.value,):
                    users[root].add(key)
        shared = set()
        for node in reversed(self._nodes):
            if node not in self:
                if len(users[node]) > 1 and node.is_batched and costs[node] > MAX_REPEATED_OPERATIONS:
                    shared.add(node)
                for arg in node.args:
                    users[arg] |= {node} if node in shared else users[node]
        return shared

    def _allocate(self, groups: dict[tuple[int, int, Hashable], list[_Store]], allocator: Allocator) -> None:
        """A value that only its own region uses stays in a register."""
        phases: dict[Node, set[int]] = defaultdict(set, {node: {AFTER} for node in self._exported})
        for (phase, *_), stores in groups.items():
            defined = {store.value for store in stores if store.defines_value}
            for store in stores:
                for load in self._list_loads(store):
                    if load not in defined:
                        phases[self._get_source(load)].add(phase)
                if not store.defines_value and isinstance(store.target, Node):
                    phases[store.target].add(phase)
        for node in self._nodes:
            if node in phases and node not in self._locations:
                is_local = phases[node] | {self._phases[node]} == {STEP}
                self._locations[node] = allocator.allocate(Space.STEP if is_local else Space.CHUNK, node.width)

    def _make_product(self, store: _Store) -> Product:
        operand, matrix, *addend = store.value.args
        index = (matrix.args[0] if matrix.op == "transpose" else matrix).attribute
        return Product(self.locate(store.value), self.locate(*addend) if addend else None, self.locate(operand), index)

    def _make_region(self, stores: list[_Store]) -> Region:
        code: list[Instruction] = []
        offsets: list[int] = []
        indices: dict[Node, int] = {}
        for store in stores:
            for node in self._list_expression(store):
                if node in indices:
                    continue
                if node in self and node is not store.target:
                    space, offset, _ = self.locate(node)
                    offsets.append(offset)
                    code.append(Instruction("load", (), node.width == 1, space))
                else:
                    args = tuple(indices[arg] for arg in node.args)
                    code.append(
                        Instruction(node.op, args, False not in [code[arg].is_scalar for arg in args], node.attribute)
                    )
                indices[node] = len(code) - 1
            location = store.target if isinstance(store.target, Location) else self._locations.get(store.target)
            if location is not None:
                is_reduction = store.defines_value and store.value.op in REDUCTIONS
                op, value = (store.value.op, store.value.args[0]) if is_reduction else ("store", store.value)
                offsets.append(location.offset + store.offset)
                code.append(Instruction(op, (indices[value],), store.width == 1, location.space))
        return Region(tuple(code), stores[0].width, tuple(offsets))
