"""Products with few rows or columns, as dot products. A tile would be mostly padding, or need B transposed first."""

from typing import NamedTuple

from fastrnn.codegen.dots import DOT_COLUMNS, DOT_ROWS, dots
from fastrnn.codegen.jit import inline_function, native_function
from fastrnn.codegen.values import Matrix
from fastrnn.kernels.rows import ceil_div

# The costs are estimates from the instructions. On Zen 5, a single step of 1 to 16 rows gains from what they choose.
SUM_COST = 4  # of adding up one dot product's lanes, in vector FMAs
TRANSPOSE_COST = 8  # of one vector
STRIP_BYTES = 16_384  # of B, which stay in L1 while the rows go by


@inline_function
def choose_tail_width(N: int, K: int, width: int) -> int:
    """The columns past the last whole vector, if their dot products take less time than a tile's K FMAs, or else 0."""
    tail = 0 if N // width == 1 else N % width  # a tile of one vector is hardly quicker than one of two
    # A dot product loads more than a tile does for each FMA, so it must save a fifth.
    return tail if tail * (ceil_div(K, width) + SUM_COST) * 5 < K * 4 else 0


@inline_function
def prefers_dot_products(M: int, K: int, width: int) -> bool:
    """Whether M dot products with each column take less time than transposing it for a tile."""
    return M * (ceil_div(K, width) + SUM_COST) * width < K * (M + TRANSPOSE_COST)


class Dots(NamedTuple):
    """C = Z + A B for a small M. A and B.T are dense."""

    M: int
    N: int
    K: int
    C: Matrix
    Z: Matrix
    A: Matrix
    B: Matrix


@native_function
def dot_products(job: Dots) -> None:
    M, N, K, C, Z, A, B = job.M, job.N, job.K, job.C, job.Z, job.A, job.B
    strip = N if M <= DOT_ROWS else max(DOT_COLUMNS, STRIP_BYTES // (K * C.itemsize) & -DOT_COLUMNS)
    j = 0
    while j < N:
        i = 0
        while i < M:
            dots(min(DOT_ROWS, M - i), min(strip, N - j), K, C[i:, j:], Z[i:, j:], A[i:], B[:, j:])
            i += DOT_ROWS
        j += strip
