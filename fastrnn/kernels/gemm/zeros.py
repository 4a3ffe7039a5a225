"""Finding products that would add nothing: most sequences start from a zero state, and short ones gain by skipping it.

Zero times infinity or NaN is NaN, so the other operand must be finite.
"""

from math import inf

from fastrnn.codegen.jit import inline_function, outlined_function
from fastrnn.codegen.values import Matrix, Row
from fastrnn.codegen.vector import get_vector_width, sum_lanes
from fastrnn.codegen.view import lanes

MIN_CHECKED_WIDTH = 48  # below this, looking takes about as long as multiplying


@outlined_function
def _sum_magnitudes(count: int, row: Row) -> float:
    total, start = abs(row[lanes(0, count)]), get_vector_width(row)
    while start < count:
        total += abs(row[lanes(start, count - start)])
        start += get_vector_width(row)
    return sum_lanes(total)


@inline_function
def count_zero_rows(rows: int, count: int, matrix: Matrix) -> int:
    """How many rows come before the first that is not all zero. Narrow ones do not count."""
    i = 0
    while i < rows and count >= MIN_CHECKED_WIDTH and _sum_magnitudes(count, matrix[i]) == 0:
        i += 1
    return i


@inline_function
def count_finite_rows(rows: int, count: int, matrix: Matrix) -> int:
    """How many rows come before the first that is not finite, or whose sum is not."""
    i = 0
    while i < rows and _sum_magnitudes(count, matrix[i]) < inf:
        i += 1
    return i
