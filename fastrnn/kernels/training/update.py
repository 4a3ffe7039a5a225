"""The optimisers' rules, applied to many arrays in one call, and the norm and scaling of gradient clipping."""

from typing import NamedTuple

from fastrnn.codegen.jit import inline_function, native_function, python_entry_point
from fastrnn.codegen.team import Team
from fastrnn.codegen.values import Integers, Lanes, Row, Vector
from fastrnn.codegen.vector import get_vector_width, sqrt, sum_lanes
from fastrnn.codegen.view import broadcast, get_row_at_address, lanes, make_strided_view
from fastrnn.kernels.parallel import parallel_for
from fastrnn.kernels.rows import partition_range, vectorize_over_row

DESCENT, MOMENTUM, ADAPTIVE, ADAM = range(4)
EPSILON = 1e-7
SUM_CHUNK_SIZE = 2048  # elements summed in the arrays' type before the sum moves to float64


class Rule(NamedTuple):
    """One step of an optimiser, for a parameter p, its gradient g and its state m and v.

    DESCENT   p -= rate g
    MOMENTUM  m = a m - rate g;  p += b m - c g
    ADAPTIVE  m = a m + b g^2;  p -= rate g / (sqrt(m) + EPSILON)
    ADAM      m += a (g - m);  v += b (g^2 - v);  p = c p - rate m / (sqrt(v) + EPSILON)
    """

    kind: int
    rate: float
    a: float
    b: float
    c: float


class UpdateArguments(NamedTuple):
    """`table` has five integers for each parameter: its size, and the addresses of dense p, g, m and v.

    Without `commit` nothing is changed, and failure_buffer[0] receives the index of a non-finite result's parameter.
    """

    param_count: int
    table: Integers
    failure_buffer: Integers
    task_count: int
    rule: Rule
    commit: bool


@inline_function
def _update_lanes(j: Lanes, arguments: UpdateArguments, rule: Rule, ps: Row, gs: Row, ms: Row, vs: Row) -> Vector:
    """Zero in the lanes whose results are all finite, and NaN in the others."""
    p, g = ps[j], gs[j]
    m = v = g
    if rule.kind == DESCENT:
        p -= rule.rate * g
    elif rule.kind == MOMENTUM:
        m = rule.a * ms[j] - rule.rate * g
        p += rule.b * m - rule.c * g
    elif rule.kind == ADAPTIVE:
        m = rule.a * ms[j] + rule.b * g * g
        p -= rule.rate * g / (sqrt(m) + EPSILON)
    else:
        m = ms[j] + rule.a * (g - ms[j])
        v = vs[j] + rule.b * (g * g - vs[j])
        p = rule.c * p - rule.rate * m / (sqrt(v) + EPSILON)
    if arguments.commit:
        ps[j] = p
        if ms.is_present:
            ms[j] = m
        if vs.is_present:
            vs[j] = v
    return p * 0.0 + m * 0.0 + v * 0.0


@native_function
def run_update_task(arguments: UpdateArguments, task_index: int) -> None:
    table, rule, width = make_strided_view(arguments.table, 5, 1), arguments.rule, get_vector_width(arguments)
    for k in range(arguments.param_count):
        start, stop = partition_range(table[k, 0], arguments.task_count, task_index)
        p, g = get_row_at_address(arguments, table[k, 1]), get_row_at_address(arguments, table[k, 2])
        m, v = get_row_at_address(arguments, table[k, 3]), get_row_at_address(arguments, table[k, 4])
        nonfinite_accumulator = broadcast(p, 0.0)
        while start + width <= stop:
            nonfinite_accumulator += _update_lanes(lanes(start, width), arguments, rule, p, g, m, v)
            start += width
        if start < stop:
            nonfinite_accumulator += _update_lanes(lanes(start, stop - start), arguments, rule, p, g, m, v)
        if sum_lanes(nonfinite_accumulator) != 0:
            arguments.failure_buffer[0] = k


@python_entry_point
def update(arguments: UpdateArguments, team: Team, task: int) -> int:
    """Returns the index of a parameter whose update is not finite, or -1."""
    arguments.failure_buffer[0] = -1
    parallel_for(team, task, arguments, arguments.task_count, 1)
    return arguments.failure_buffer[0]


@python_entry_point
def sum_squares(values: Row, count: int, prescale: float) -> float:
    """The sum of (prescale x)^2 over a dense row."""
    total, width, start = 0.0, get_vector_width(values), 0
    while start < count:
        squares, stop = broadcast(values, 0.0), min(count, start + SUM_CHUNK_SIZE)
        while start < stop:
            x = values[lanes(start, stop - start)] * prescale
            squares += x * x
            start += width
        total += sum_lanes(squares)
    return total


@vectorize_over_row
def scale_dense(j: Lanes, values: Row, factor: float) -> None:
    values[j] = values[j] * factor


@python_entry_point
def scale(values: Row, count: int, factor: float) -> None:
    """Multiply a dense row in place."""
    scale_dense(count, values, factor)
