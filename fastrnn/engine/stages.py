"""Dividing a program's commands among the threads of a group, and finding where those must join."""

from typing import NamedTuple

from fastrnn.graph.program import Command, Location, Product, Region, Space
from fastrnn.kernels.rows import partition_range

# What a step's spaces are to the next step. The others have separate rows for each step.
_SPACES_AT_NEXT_STEP: dict[int, int] = {
    Space.STEP: Space.STEP,
    Space.CARRY: Space.NEXT_CARRY,
    Space.NEXT_CARRY: Space.CARRY,
}


class _Footprint(NamedTuple):
    location: Location
    is_write: bool
    owner: str  # "divided" by columns, the "first" thread, or "all" of them


class UnitDivision(NamedTuple):
    """`thread_count` threads share the columns of each command, in whole cache lines of `line` elements.

    A product whose result is several times `gate_width` wide is divided gate by gate. Each thread then computes the
    columns that its regions read.
    """

    thread_count: int
    line: int
    gate_width: int  # or 0

    def get_columns(self, width: int, index: int) -> range:
        """The last thread also takes what is left after the whole lines, so that no share is narrower than a vector."""
        first, stop = partition_range(width // self.line, self.thread_count, index)
        return range(first * self.line, width if index == self.thread_count - 1 else stop * self.line)

    def _list_gates(self, command: Command) -> list[range]:
        has_gates = isinstance(command, Product) and self.gate_width and command.width % self.gate_width == 0
        width = self.gate_width if has_gates else max(1, command.width)
        return [range(start, start + width) for start in range(0, command.width, width)]

    def _is_divided(self, command: Command) -> bool:
        return command.width >= self.line and not (isinstance(command, Region) and command.has_reduction)

    def list_column_ranges(self, command: Command, index: int) -> list[range]:
        """Those of a command's columns that thread `index` computes."""
        if self.thread_count == 1 or not self._is_divided(command):
            return [range(command.width)] * (index == 0 and command.width > 0)
        shares = [(gate.start, self.get_columns(len(gate), index)) for gate in self._list_gates(command)]
        return [range(start + columns.start, start + columns.stop) for start, columns in shares if columns]

    def _list_footprints(self, command: Command) -> list[_Footprint]:
        accesses = command.list_accesses()
        if not self._is_divided(command):
            return [_Footprint(*access, "first") for access in accesses]
        footprints = [_Footprint(*accesses.pop(), "all")] if isinstance(command, Product) else []
        for (space, offset, width), is_write in accesses:
            if width != command.width:  # a scalar
                footprints.append(_Footprint(Location(space, offset, width), is_write, "all"))
                continue
            gates = (Location(space, offset + gate.start, len(gate)) for gate in self._list_gates(command))
            footprints += [_Footprint(gate, is_write, "divided") for gate in gates]
        return footprints

    def _needs_join(self, earlier: list[Command], later: list[Command], is_next_step: bool = False) -> bool:
        """Whether one thread writes columns that another reads or writes."""
        others = [footprint for command in later for footprint in self._list_footprints(command)]
        for location, is_write, owner in (item for command in earlier for item in self._list_footprints(command)):
            location = (
                location._replace(space=_SPACES_AT_NEXT_STEP.get(location.space, -1)) if is_next_step else location
            )
            for other in others:
                (space, start, width), (other_space, other_start, other_width) = location, other.location
                overlaps = space == other_space and max(start, other_start) < min(
                    start + width, other_start + other_width
                )
                is_same_thread = owner == other.owner and (owner == "first" or location == other.location)
                if overlaps and (is_write or other.is_write) and not is_same_thread:
                    return True
        return False

    def split_stages(self, commands: list[Command]) -> list[list[Command]]:
        """The longest runs of commands that need no join."""
        stages: list[list[Command]] = []
        for command in commands:
            if not stages or (self.thread_count > 1 and self._needs_join(stages[-1], [command])):
                stages.append([])
            stages[-1].append(command)
        return stages

    def can_merge_steps(self, stages: list[list[Command]]) -> bool:
        return len(stages) > 1 and not self._needs_join(stages[-1], stages[0], is_next_step=True)
