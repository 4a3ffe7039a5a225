"""Every output and gradient against the reference, over shapes, strides, options and schedules."""

import dataclasses

import numpy as np
import pytest

from fastrnn.codegen.target import HAS_BFLOAT16
from tests.compare import assert_close
from tests.configurations import (
    CELLS,
    DTYPES,
    Configuration,
    check_configuration,
    draw_configuration,
    run_configuration,
)


@pytest.mark.parametrize("first_seed", range(0, 400, 50))
def test_random_configurations_match_the_reference(first_seed):
    are_conditioned = [check_configuration(draw_configuration(seed)) for seed in range(first_seed, first_seed + 50)]
    assert are_conditioned.count(False) <= 1


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("N", "T", "D", "H"), [(110, 50, 9, 20), (1, 1100, 9, 50), (1, 40, 300, 300), (30, 12, 280, 270), (5, 1, 200, 330)]
)
def test_results_match_at_sizes_where_the_schedule_changes(cell, N, T, D, H):
    P = H // 2 if cell == "projected_lstm" else 0
    # ReLU's gradient jumps at zero, and among so many units one lies within float32 rounding of it.
    dtype = DTYPES[cell == "rnn_relu"]
    assert check_configuration(Configuration(cell, dtype, N, T, D, H, P, threads=2))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("rows", ["full", "lengths", "packed"])
@pytest.mark.parametrize("seed", range(3))
def test_long_sequences_in_several_row_blocks_match_the_reference(cell, rows, seed):
    P = 3 if cell == "projected_lstm" else 0
    options = {"directions": 2, "rows": rows, "resets": seed == 2, "threads": 2, "schedule": True, "seed": seed}
    assert check_configuration(Configuration(cell, DTYPES[1], 7, 60, 2, 5, P, **options))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("seed", range(20))
def test_skipping_the_product_of_a_zero_initial_state_matches_the_reference(cell, seed):
    sizes = {"N": 45, "T": 1 + seed % 7, "D": 3, "H": 60, "P": 50 * (cell == "projected_lstm")}
    assert check_configuration(
        dataclasses.replace(draw_configuration(seed), cell=cell, dtype=DTYPES[1], from_zero=True, **sizes)
    )


@pytest.mark.parametrize("cell", sorted(set(CELLS) - {"projected_lstm"}))
@pytest.mark.parametrize(("D", "H"), [(0, 3), (3, 0)])
def test_zero_inputs_or_units_match_the_reference(cell, D, H):
    assert check_configuration(Configuration(cell, DTYPES[0], 2, 3, D, H))


@pytest.mark.parametrize("seed", range(20))
def test_recomputation_gives_the_same_bits(seed):
    config = dataclasses.replace(draw_configuration(seed), T=23, span=2)
    stored, recomputed = (
        run_configuration(dataclasses.replace(config, recompute=recompute))[0] for recompute in (False, True)
    )
    for name, values in stored.items():
        np.testing.assert_array_equal(recomputed[name], values, name)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16 products")
@pytest.mark.parametrize("cell", sorted(set(CELLS) - {"rnn_relu"}))
@pytest.mark.parametrize("seed", range(4))
def test_bfloat16_is_near_the_reference_but_not_float32(cell, seed):
    P = 21 if cell == "projected_lstm" else 0
    config = Configuration(cell, DTYPES[0], 9, 12, 35, 67, P, threads=2, schedule=True, rows="lengths", seed=seed)
    actual, reference = run_configuration(config, bfloat16=True)
    expected = reference()
    for name, values in actual.items():
        assert_close(values, expected[name], name, tolerance=2e-2)  # five roundings of 2^-8
    with pytest.raises(AssertionError):
        assert_close(actual["y"], expected["y"])
