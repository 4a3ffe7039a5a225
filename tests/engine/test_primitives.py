"""Activations, copies and the matrix product, each in isolation."""

import itertools

import numpy as np
import pytest

import fastrnn
from fastrnn.codegen.jit import python_entry_point
from fastrnn.codegen.target import HAS_BFLOAT16, TILE
from fastrnn.codegen.team import Team
from fastrnn.codegen.values import Matrix
from fastrnn.engine import threads
from fastrnn.engine.runtime import get_runtime
from fastrnn.kernels.gemm.blocking import KC, MC
from fastrnn.kernels.gemm.product import MR, PrefetchRange, Runtime, copy, multiply, multiply_packed, pack
from reference import bfloat16
from tests.compare import assert_close
from tests.configurations import DTYPES, allocate_in_random_layout, apply_random_layout
from tests.guards import Guards

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@python_entry_point
def run_copy(addresses: Runtime, rows: int, columns: int, target: Matrix, source: Matrix, addend: Matrix) -> None:
    copy(addresses, rows, columns, target, source, addend)


@python_entry_point
def run_product(
    addresses: Runtime,
    team: Team,
    task_count: int,
    M: int,
    N: int,
    K: int,
    C: Matrix,
    Z: Matrix,
    A: Matrix,
    B: Matrix,
    panels: Matrix,
) -> None:
    if panels.is_present:
        for task_index in range(task_count):
            pack(addresses, K, N, panels, B, task_count, task_index)
    if panels.is_present and task_count == 1:
        multiply_packed(addresses, M, N, K, C, Z, A, panels, PrefetchRange(C, 0))
        return
    multiply(addresses, team, task_count, M, N, K, C, Z, A, panels if panels.is_present else B, panels.is_present)


def compute_activations(x):
    def step(params, carry, row):
        return carry, (1 / (1 + np.exp(-row)), np.tanh(row), np.exp(row))

    return np.concatenate(fastrnn.scan(step, None, np.zeros(1, x.dtype), x[None], strict=True)[1])


@each_dtype
def test_activations_are_within_four_units_in_the_last_place(dtype):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("this CPU has no wider float to compare with")
    edge, tiny = -np.log(np.finfo(dtype).tiny) - 1, np.geomspace(np.finfo(dtype).tiny * 4, 1, 5000)
    x = np.concatenate([np.linspace(-edge, edge, 100_001), np.linspace(-4, 4, 100_001), tiny, -tiny]).astype(dtype)
    wide = x.astype(np.longdouble)
    for actual, expected in zip(
        compute_activations(x), (1 / (1 + np.exp(-wide)), np.tanh(wide), np.exp(wide)), strict=True
    ):
        assert np.max(np.abs(actual - expected) / np.spacing(np.abs(expected).astype(dtype))) <= 4


@each_dtype
def test_activations_saturate_exactly_and_keep_nan(dtype):
    results = compute_activations(np.array([-np.inf, -1e4, 0, 1e4, np.inf, np.nan], dtype))
    expected = [[0, 0, 0.5, 1, 1, np.nan], [-1, -1, 0, 1, 1, np.nan], [0, 0, 1, np.inf, np.inf, np.nan]]
    np.testing.assert_array_equal(results, expected)


@each_dtype
def test_sigmoid_and_tanh_never_round_past_one(dtype):
    sigmoid_values, tanh_values, _ = compute_activations(np.linspace(-40, 40, 400_001, dtype=dtype))
    assert (sigmoid_values.max(), tanh_values.min(), tanh_values.max()) == (1, -1, 1)


def list_sizes_around(*edges):
    return sorted({max(1, edge + offset) for edge in edges for offset in (-1, 0, 1)})


@each_dtype
def test_copy_is_exact_between_any_layouts(dtype):
    rng, guards, lanes = np.random.default_rng(0), Guards(), TILE.vector_bytes // dtype.itemsize
    for rows, columns, _ in itertools.product(*[list_sizes_around(1, lanes, 2 * lanes)] * 2, range(10)):
        source, initial = rng.standard_normal((2, rows, columns)).astype(dtype)
        target, accumulates = allocate_in_random_layout(rng, guards, (rows, columns), dtype), rng.integers(2)
        if accumulates:
            target[...] = initial
        run_copy[dtype](
            get_runtime(dtype), rows, columns, target, apply_random_layout(rng, source), target if accumulates else None
        )
        np.testing.assert_array_equal(target, source + initial if accumulates else source)
    guards.check()


@pytest.mark.parametrize("packed", [False, True], ids=["unpacked", "packed"])
@pytest.mark.parametrize("kind", ["float32", "float64", "bfloat16"])
def test_the_product_is_correct_at_every_tile_boundary(kind, packed):
    is_bfloat16 = kind == "bfloat16"
    if is_bfloat16 and not HAS_BFLOAT16:
        pytest.skip("this CPU has no bfloat16 products")
    dtype = np.dtype("float32" if is_bfloat16 else kind)
    rng, lanes = np.random.default_rng(1), TILE.vector_bytes // dtype.itemsize
    addresses = get_runtime(dtype, is_bfloat16)._replace(min_task_fmas=1)
    widths = list_sizes_around(*(lanes * k for k in range(1, TILE.vectors + 1)), 5 * TILE.vectors * lanes)
    for M, N in itertools.product([*range(1, MR + 1), *list_sizes_around(2 * MR, 8 * MR, MC)], [1, *widths]):
        K, guards = int(rng.choice([0, 1, 2, 3, 5, 16, 17, 33, 100, KC, KC + 1, 2 * KC + 3])), Guards()
        A, B, bias = (rng.standard_normal(shape).astype(dtype) for shape in ((M, K), (K, N), (1, N)))
        A, B = np.abs(A), np.abs(B)  # cancellation in a single sum would make the relative tolerance meaningless
        padded = -(-N // lanes) * lanes if packed else N
        C = (
            guards.allocate_array((M, padded), dtype)
            if packed
            else allocate_in_random_layout(rng, guards, (M, N), dtype)
        )
        panels = guards.allocate_array((1, K * padded), dtype) if packed else None
        Z = [None, C, np.broadcast_to(np.resize(np.abs(bias), padded), C.shape)][rng.integers(3)]
        if Z is C:
            C[:, :N] = np.abs(bias)
        task_count = int(rng.integers(1, 4))
        run_product[dtype](
            addresses,
            threads.get_pool(task_count),
            task_count,
            M,
            N,
            K,
            C,
            Z,
            A if packed else apply_random_layout(rng, A),
            apply_random_layout(rng, B),
            panels,
        )

        expected = bfloat16.product(A, B) if is_bfloat16 else A.astype(np.float64) @ B
        assert_close(C[:, :N], expected if Z is None else expected + np.abs(bias), f"M={M} N={N} K={K}")
        guards.check()


@pytest.mark.parametrize("invalid_array", [[1.0], np.ones(1), np.ones((1, 1, 1), np.float32), np.ones(1, np.int32)])
def test_a_kernel_rejects_an_array_of_the_wrong_type_or_rank(invalid_array):
    with pytest.raises(TypeError, match="source must be None or a 2-dimensional float32 array"):
        run_copy[DTYPES[0]](get_runtime(DTYPES[0]), 1, 1, np.empty((1, 1), np.float32), invalid_array, None)
