"""The general case of the matrix product: any size and any strides, cut into blocks that stay in cache."""

from fastrnn.codegen.jit import inline_function, native_function
from fastrnn.codegen.record import invoke, record
from fastrnn.codegen.target import CACHE_LINE, L2_BYTES, TILE
from fastrnn.codegen.values import Matrix
from fastrnn.codegen.vector import get_vector_width
from fastrnn.codegen.view import make_byte_strided_view, make_null_view, make_strided_view
from fastrnn.kernels.gemm.product import (
    CACHED_BYTES,
    MR,
    PANEL_VECTORS,
    Product,
    Runtime,
    copy,
    count_staged_rows,
    distribute_prefetches,
    get_panel_view,
    get_tail_view,
    get_tail_width,
    multiply_tail,
    run_strips,
    stage_block,
)
from fastrnn.kernels.gemm.skinny import Dots, prefers_dot_products
from fastrnn.kernels.parallel import get_thread_buffer
from fastrnn.kernels.rows import ceil_div, partition_range

PANEL_BYTES = TILE.vectors * TILE.vector_bytes
KC = 256
L1_DEPTH = 96  # rows of a panel that stay in L1 beside those of A
MC = 16 * MR  # a block of A, MC by KC in float64 and twice as tall in float32, stays in L2 while the panels go by
A_STRIDE = KC + 16  # an odd number of cache lines
A_BLOCK_BYTES = MC * A_STRIDE * 8
B_BLOCK_BYTES = KC * PANEL_BYTES
C_BLOCK_BYTES = 2 * MC * PANEL_BYTES
BUFFER_BYTES = CACHE_LINE + A_BLOCK_BYTES + B_BLOCK_BYTES + C_BLOCK_BYTES  # too much for a small thread stack


@inline_function
def _prefetch_panel_rows(runtime: Runtime, B: Matrix, tiles: int) -> Matrix:
    """As `distribute_prefetches`, for a panel that is not packed, whose row stride defeats the hardware prefetcher."""
    return make_byte_strided_view(B, B.strides[0] << runtime.paired, PANEL_BYTES // tiles)


@inline_function
def _uses_all_cache_sets(matrix: Matrix) -> bool:
    """Dense rows an odd number of lines apart share the cache as well as a staged copy would."""
    return matrix.is_dense and matrix.strides[0] % (2 * CACHE_LINE) == CACHE_LINE


@inline_function
def _use_dot_products(job: Product, task_index: int, space: Matrix) -> int:
    """Compute the last columns, or all, where that is quicker than tiles. Return the columns that are left."""
    runtime, M, N, K, C, Z, A, B = job.runtime, job.M, job.N, job.K, job.C, job.Z, job.A, job.B
    if (
        prefers_dot_products(M, K, get_vector_width(C))
        and A.is_dense
        and B.T.is_dense
        and not (job.packed or runtime.paired)
    ):
        left, right = partition_range(N, job.task_count, task_index)
        invoke(runtime.dots, record(Dots(M, right - left, K, C[:, left:], Z[:, left:], A, B[:, left:])))
        return 0
    tail = get_tail_width(runtime, N, K, C)
    if not (tail and (job.packed or (A.is_dense and tail * K * C.itemsize <= A_BLOCK_BYTES))):
        return N
    j = N - tail
    b = get_tail_view(B, K, j) if job.packed else B[:, j:]
    if not b.T.is_dense:
        copy(runtime, K, tail, make_strided_view(space, 1, K), b, make_null_view(b))
        b = make_strided_view(space, 1, K)
    top, bottom = partition_range(M, job.task_count, task_index)
    multiply_tail(runtime, bottom - top, tail, K, C[top:, j:], Z[top:, j:], A[top:], b)
    return j


@native_function
def product(job: Product, task_index: int) -> None:
    runtime, M, K, C, Z, A, B = job.runtime, job.M, job.K, job.C, job.Z, job.A, job.B
    L = get_vector_width(C)
    NR = PANEL_VECTORS * L
    buffer = get_thread_buffer(runtime.storage, C, BUFFER_BYTES)
    a_block = make_strided_view(buffer, A_STRIDE, 1)
    N = _use_dot_products(job, task_index, a_block)
    if N == 0:
        return
    if not C.is_dense and C.T.is_dense:
        M, N, C, Z, A, B = N, M, C.T, Z.T, B.T, A.T
    b_block = make_strided_view(buffer[A_BLOCK_BYTES // C.itemsize :], NR, 1)
    c_block = b_block[KC:]

    top, bottom, first_panel, last_panel = 0, M, 0, ceil_div(N, NR)
    if job.task_count > 1:
        if M > N or last_panel < job.task_count:
            top, bottom = partition_range(M, job.task_count, task_index)
        else:
            first_panel, last_panel = partition_range(last_panel, job.task_count, task_index)

    depth, C_is_cached = KC << runtime.paired, M * N * C.itemsize <= L2_BYTES
    has_staged_stride = not (job.packed or runtime.paired) and _uses_all_cache_sets(B)
    # A matrix that is touched only once is best walked along its rows, a few at a time, for the prefetchers' sake.
    if M <= MR and B.is_dense and not job.packed and N > 4 * NR:
        depth = 16
    elif has_staged_stride and C_is_cached and K > L1_DEPTH:
        depth = ceil_div(K, ceil_div(K, L1_DEPTH))
    height = 2 * MR if K <= 16 and B.is_dense and not job.packed else MC * 8 // C.itemsize
    transposes_A = not A.is_dense and M > MR and N >= 4 * NR and not (C_is_cached and _uses_all_cache_sets(A.T))
    stages_A = transposes_A or runtime.paired != 0
    streams_B = job.packed != 0 and count_staged_rows(runtime, K) * N * C.itemsize > CACHED_BYTES
    prefetches = distribute_prefetches(
        job.prefetch_range,
        job.prefetch_bytes,
        ceil_div(M, MR) * last_panel * ceil_div(K, depth),
        count_staged_rows(runtime, min(K, depth)),
    )

    k = 0
    while True:
        kc, addend = min(depth, K - k), C if k else Z
        rounds = count_staged_rows(runtime, kc)
        i = top
        while i < bottom:
            rows, a = min(height, bottom - i), A[i:, k:]
            tiles = ceil_div(rows, MR)
            reads_in_place = (
                B.is_dense and not runtime.paired and (has_staged_stride or rows <= 8 * MR or kc <= 16 or N <= 2 * NR)
            )
            if stages_A:
                stage_block(runtime, kc, rows, a_block.T, a.T)
                a = a_block
            for panel in range(first_panel, last_panel):
                j = panel * NR
                columns = min(NR, N - j)
                vectors = ceil_div(columns, L)
                # A last panel that ends inside a vector starts that much earlier, and its first columns are dropped.
                overlap = 0 if job.packed else vectors * L - columns
                whole = overlap == 0
                if job.packed:
                    b = get_panel_view(runtime, B, K, k, j, vectors * L)
                    if streams_B:
                        next_j, next_k = j + NR, k
                        if panel == last_panel - 1:
                            next_j, next_k = first_panel * NR, k if i + rows < bottom else (k + kc) % K
                        following = get_panel_view(runtime, B, K, next_k, next_j, NR)
                        prefetches = distribute_prefetches(following, rounds * PANEL_BYTES, tiles, rounds)
                elif reads_in_place and overlap <= j:
                    b = B[k:, j - overlap :]
                    if N <= 2 * NR and not job.prefetch_bytes:  # likely one of a row of such products
                        prefetches = _prefetch_panel_rows(runtime, B[k:, j + N :], tiles)
                    elif has_staged_stride:
                        prefetches = _prefetch_panel_rows(runtime, B[k:, j + NR :], tiles)
                else:
                    stage_block(runtime, kc, columns, b_block, B[k:, j:])
                    b, overlap = b_block, 0
                    if B.is_dense:
                        prefetches = _prefetch_panel_rows(runtime, B[k:, j + NR :], tiles)

                in_place = whole and C.is_dense and (addend.is_dense or not addend.is_present)
                c, z = (C[i:, j:], addend[i:, j:]) if in_place else (c_block, make_null_view(C))
                run_strips(runtime, 1, rows, vectors, rounds, c, z, a, b, prefetches)
                if not in_place:
                    copy(runtime, rows, columns, C[i:, j:], c_block[:, overlap:], addend[i:, j:])
                prefetches = prefetches[:, tiles:]
            i += rows
        k += kc
        if k == K:
            return
