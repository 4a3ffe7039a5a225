"""The one matrix product. What is too large or too awkward for the short way here goes to `blocking.py`.

B is read in panels of `TILE.vectors` vectors. A matrix that is used many times is packed first:

    | panel 0: K rows of NR | panel 1: K rows of NR | ... | last panel: K rows of the whole vectors it needs | tail |

The tail is the few columns past the last whole vector, if `choose_tail_width` says so. They lie one after another.
Any other B is read where it lies if its layout allows, and otherwise staged a block at a time in the thread's buffer.
Columns past N hold no particular values, and nothing that is computed from them is used.
With bfloat16, staging rounds too, and puts each two rows of B, or columns of A, into one.
"""

from typing import NamedTuple

from fastrnn.codegen.jit import inline_function, native_function
from fastrnn.codegen.record import invoke, record
from fastrnn.codegen.target import CACHE_LINE, L2_BYTES, TILE
from fastrnn.codegen.team import Team
from fastrnn.codegen.tile import float_tiles
from fastrnn.codegen.values import Matrix
from fastrnn.codegen.vector import get_vector_width
from fastrnn.codegen.view import make_byte_strided_view, make_null_view, make_strided_view
from fastrnn.kernels.gemm.copy import Copy
from fastrnn.kernels.gemm.skinny import Dots, choose_tail_width
from fastrnn.kernels.parallel import ThreadStorage, parallel_for
from fastrnn.kernels.rows import ceil_div, partition_range

MR = TILE.rows
PANEL_VECTORS = TILE.vectors
CACHED_BYTES = L2_BYTES // 2
MIN_TASK_FMAS = 12_000  # vector FMAs that take as long as a parallel loop's fork and join: 2 us on Zen 5


class Runtime(NamedTuple):
    """The addresses that a kernel needs to multiply and copy."""

    storage: ThreadStorage
    product: int
    strip: int
    dots: int
    copy: int
    stage: int  # `copy`, or the routine that rounds and pairs
    paired: int  # 1 if it is the latter, and 0 if not
    min_task_fmas: int  # a product is split into no smaller tasks


class PrefetchRange(NamedTuple):
    """Memory that will be needed soon. A product leaves the memory system idle, so it fetches this meanwhile."""

    start: Matrix
    size_bytes: int


class Product(NamedTuple):
    """C = Z + A B, with C of M by N. Z may be C, a broadcast row, or absent.

    If B is `packed`, only its address counts, A is dense, and so are C and Z, with rows padded to whole vectors.
    Otherwise all strides are free. Each of `task_count` threads computes its own piece of C.
    """

    runtime: Runtime
    task_count: int
    M: int
    N: int
    K: int
    C: Matrix
    Z: Matrix
    A: Matrix
    B: Matrix
    packed: bool
    prefetch_range: Matrix
    prefetch_bytes: int


class Strip(NamedTuple):
    """The arguments of `codegen.tile.float_tiles`."""

    panels: int
    tiles: int
    rows: int
    vectors: int
    K: int
    C: Matrix
    Z: Matrix
    A: Matrix
    B: Matrix
    prefetches: Matrix


@native_function
def float_strip(job: Strip) -> None:
    # Inlined into the product, LLVM would hoist the addressing of every tile shape out of the loops, and spill it all.
    float_tiles(job.panels, job.tiles, job.rows, job.vectors, job.K, job.C, job.Z, job.A, job.B, job.prefetches)


@inline_function
def copy(runtime: Runtime, rows: int, columns: int, target: Matrix, source: Matrix, addend: Matrix) -> None:
    """target = source + addend; see `Copy`."""
    invoke(runtime.copy, record(Copy(rows, columns, target, source, addend)))


@inline_function
def stage_block(runtime: Runtime, K: int, columns: int, target: Matrix, source: Matrix) -> None:
    invoke(runtime.stage, record(Copy(K, columns, target, source, make_null_view(source))))


@inline_function
def count_staged_rows(runtime: Runtime, K: int) -> int:
    """The rows that K rows of B take once they are staged."""
    return (K + runtime.paired) >> runtime.paired


@inline_function
def get_tail_width(runtime: Runtime, N: int, K: int, like: Matrix) -> int:
    return 0 if runtime.paired else choose_tail_width(N, K, get_vector_width(like))


@inline_function
def get_tail_view(panels: Matrix, K: int, j: int) -> Matrix:
    """The tail of a packed B, which starts at column j."""
    L = get_vector_width(panels)
    return make_strided_view(make_strided_view(panels, 1)[j * K :], 1, ceil_div(K, L) * L)


@inline_function
def multiply_tail(runtime: Runtime, M: int, N: int, K: int, C: Matrix, Z: Matrix, A: Matrix, B: Matrix) -> None:
    invoke(runtime.dots, record(Dots(N, M, K, C.T, Z.T, B.T, A.T)))


@inline_function
def multiply_packed(
    runtime: Runtime, M: int, N: int, K: int, C: Matrix, Z: Matrix, A: Matrix, B: Matrix, prefetch: PrefetchRange
) -> None:
    """C = Z + A B for a packed B. One that stays in L2 needs no blocks, which take long to choose for a small one."""
    if runtime.paired or K * N * C.itemsize > CACHED_BYTES:
        invoke(
            runtime.product, record(Product(runtime, 1, M, N, K, C, Z, A, B, True, prefetch.start, prefetch.size_bytes))
        )
        return
    L = get_vector_width(C)
    NR, tiles, tail = PANEL_VECTORS * L, ceil_div(M, MR), choose_tail_width(N, K, L)
    N -= tail
    if tail:
        multiply_tail(runtime, M, tail, K, C[:, N:], Z[:, N:], A, get_tail_view(B, K, N))
    panels, vectors = ceil_div(N, L) // PANEL_VECTORS, ceil_div(N, L) % PANEL_VECTORS
    prefetches = distribute_prefetches(prefetch.start, prefetch.size_bytes, tiles * ceil_div(N, NR), K)
    if panels:
        run_strips(runtime, panels, M, PANEL_VECTORS, K, C, Z, A, make_strided_view(B, NR, 1), prefetches)
    if vectors:
        j = panels * NR
        b = make_strided_view(make_strided_view(B, 1)[j * K :], vectors * L, 1)
        run_strips(runtime, 1, M, vectors, K, C[:, j:], Z[:, j:], A, b, prefetches[:, panels * tiles :])


@inline_function
def multiply(
    runtime: Runtime,
    team: Team,
    threads: int,
    M: int,
    N: int,
    K: int,
    C: Matrix,
    Z: Matrix,
    A: Matrix,
    B: Matrix,
    packed: bool,
) -> None:
    """C = Z + A B, on as many of `threads` as the size is worth; see `Product`."""
    task_count = 1
    if threads > 1:  # with few rows the time goes into loading B
        task_count = max(1, min(threads, max(M, 4) * ceil_div(N, get_vector_width(C)) * K // runtime.min_task_fmas))
    job = record(Product(runtime, task_count, M, N, K, C, Z, A, B, packed, C, 0))
    parallel_for(team, runtime.product, job, task_count, 1)


@inline_function
def get_panel_view(runtime: Runtime, panels: Matrix, K: int, k: int, j: int, width: int) -> Matrix:
    """Packed B from row k, in the panel that starts at column j and has this width."""
    return make_strided_view(make_strided_view(panels, 1)[j * count_staged_rows(runtime, K) :], width, 1)[
        count_staged_rows(runtime, k) :
    ]


@inline_function
def pack(runtime: Runtime, K: int, N: int, panels: Matrix, B: Matrix, task_count: int, task_index: int) -> None:
    """Pack one share of B's panels. All of them take at most K times N, rounded up to whole vectors, elements."""
    L = get_vector_width(B)
    NR, tail = PANEL_VECTORS * L, get_tail_width(runtime, N, K, B)
    N -= tail
    if tail and task_index == 0:
        copy(runtime, K, tail, get_tail_view(panels, K, N), B[:, N:], make_null_view(B))
    first, stop = partition_range(ceil_div(N, NR), task_count, task_index)
    for panel in range(first, stop):
        j = panel * NR
        columns = min(NR, N - j)
        stage_block(runtime, K, columns, get_panel_view(runtime, panels, K, 0, j, ceil_div(columns, L) * L), B[:, j:])


@inline_function
def run_strips(
    runtime: Runtime,
    panels: int,
    rows: int,
    vectors: int,
    K: int,
    C: Matrix,
    Z: Matrix,
    A: Matrix,
    B: Matrix,
    prefetches: Matrix,
) -> None:
    """Cover the rows with the fewest tiles, as even in height as they can be."""
    count = ceil_div(rows, MR)
    height = rows if count == 1 else rows // count
    taller = rows - count * height
    if taller:
        invoke(runtime.strip, record(Strip(panels, taller, height + 1, vectors, K, C, Z, A, B, prefetches)))
    i = taller * (height + 1)
    shorter = Strip(
        panels, count - taller, height, vectors, K, C[i:], Z[i:], A[i:], B, prefetches[:, panels * taller :]
    )
    invoke(runtime.strip, record(shorter))


@inline_function
def distribute_prefetches(start: Matrix, size_bytes: int, tiles: int, rounds: int) -> Matrix:
    """An address for each round of each tile, which together cover the memory, or as much as one line each can."""
    step = min(CACHE_LINE, ceil_div(size_bytes, max(1, tiles * rounds))) if size_bytes else 0
    return make_byte_strided_view(start, step, rounds * step)
