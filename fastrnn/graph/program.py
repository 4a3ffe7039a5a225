"""What the time loop runs: lists of products and elementwise regions on buffers that have one row for each sequence."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple


class Space(IntEnum):
    """A buffer. Within a chunk, the rows of each step follow those of the step before."""

    VECTORS = 0  # one row, the same for all sequences
    STEP = 1  # the rows of one step
    CARRY = 2  # before this step; in the backward pass, its cotangent after this step
    NEXT_CARRY = 3
    NEXT_TAPE = 4  # the tape's rows of the following step
    TAPE = 5  # the carry and the saved values, kept for the backward pass
    CHUNK = 6  # the rows of one chunk
    SEQUENCES = 7  # this and each later space holds one of `Program.sequences`


class Role(IntEnum):
    """Which of a call's lists a sequence is in."""

    INPUT = 0
    DOUTPUT = 1  # the cotangent of an output
    RESULT = 2  # an output; in the backward pass, the cotangent of an input


class SequenceBuffer(NamedTuple):
    role: Role
    position: int  # in that list
    width: int


class Location(NamedTuple):
    """Some columns of a space. The offset and the width count elements."""

    space: int
    offset: int
    width: int


class Instruction(NamedTuple):
    """`op` is "load", "constant", an elementwise operation, or "store", "sum" or "max", which write to memory.

    `args` are indices of earlier instructions. `attribute` is a constant's value, or the space of a memory access.
    The k-th memory access uses the k-th offset of the region.
    """

    op: str
    args: tuple[int, ...]
    is_scalar: bool  # the same in every lane, so it is computed once for each row
    attribute: Any = None


REDUCTIONS = ("sum", "max")
MEMORY_OPERATIONS = ("load", "store", *REDUCTIONS)


class Access(NamedTuple):
    location: Location
    is_write: bool


class Region(NamedTuple):
    """One loop over `width` columns of each row. Its code depends on neither the width nor the offsets."""

    code: tuple[Instruction, ...]
    width: int
    offsets: tuple[int, ...]

    @property
    def has_reduction(self) -> bool:
        return True in [instruction.op in REDUCTIONS for instruction in self.code]

    def list_accesses(self) -> list[Access]:
        accesses = (instruction for instruction in self.code if instruction.op in MEMORY_OPERATIONS)
        return [
            Access(Location(space, offset, 1 if is_scalar or op in REDUCTIONS else self.width), op != "load")
            for (op, _, is_scalar, space), offset in zip(accesses, self.offsets, strict=True)
        ]


class Product(NamedTuple):
    """result = addend + operand @ matrix, or its transpose in the backward pass."""

    result: Location
    addend: Location | None
    operand: Location
    matrix: int

    @property
    def width(self) -> int:
        return self.result.width

    def list_accesses(self) -> list[Access]:
        return [Access(self.result, True), *(Access(source, False) for source in (self.addend, self.operand) if source)]


class Gradient(NamedTuple):
    """Matrix number `weight` gets operand.T @ cotangent. Without an operand, that vector gets the sum of the rows."""

    weight: int
    operand: Location | None
    cotangent: Location


Command = Region | Product


@dataclass(frozen=True, eq=False)
class Program:
    """One direction. For each chunk the loop runs the three lists of commands, and then adds to the gradients."""

    is_backward: bool
    before: list[Command]  # once for all rows of the chunk
    step: list[Command]
    after: list[Command]
    gradients: list[Gradient]
    sequences: list[SequenceBuffer]
    carry: list[Location]
    vectors: list[Location]
    widths: dict[int, int]  # by space

    @property
    def phases(self) -> tuple[list[Command], ...]:
        return self.before, self.step, self.after

    @property
    def commands(self) -> list[Command]:
        return [*self.before, *self.step, *self.after]
