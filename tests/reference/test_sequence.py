"""The semantics of the options and of the reset-before GRU, which PyTorch and finite differences cannot verify."""

import math

import numpy as np
import pytest

from reference import sequence, stack
from reference.cells import CELLS, Weights, sigmoid
from tests.compare import assert_close
from tests.reference.problems import LENGTHS, D, H, N, T, draw_stack, draw_weights

CUMSUM_WEIGHTS = Weights(np.ones((1, 1)), np.ones((1, 1)))


def make_sequence(*values):
    return np.array(values, float).reshape(1, -1, 1)


def test_both_directions_stop_at_the_length():
    y, h, c, _ = stack.forward(
        "rnn_relu", [[CUMSUM_WEIGHTS, CUMSUM_WEIGHTS]], make_sequence(1, 2, 4, 100, 100), lengths=np.array([3])
    )
    assert y[0].T.tolist() == [[1, 3, 7, 0, 0], [7, 6, 4, 0, 0]]
    assert h.ravel().tolist() == [7, 7]
    assert c is None


@pytest.mark.parametrize(
    ("reverse", "reset_index", "length", "expected", "dh0"),
    [
        (False, 2, 4, [11, 13, 4, 12], 0),
        (False, 0, 4, [1, 3, 7, 15], 0),
        (False, 3, 3, [11, 13, 17, 0], 1),
        (True, 2, 4, [3, 2, 22, 18], 0),
        (True, 0, 4, [25, 24, 22, 18], 1),
        (True, 3, 3, [17, 16, 14, 0], 1),
    ],
)
def test_a_reset_is_a_boundary_between_steps(reverse, reset_index, length, expected, dh0):
    options = {"reverse": reverse, "lengths": np.array([length]), "resets": np.arange(4)[None] == reset_index}
    y, h, _, tape = sequence.forward(
        "rnn_relu", CUMSUM_WEIGHTS, make_sequence(1, 2, 4, 8), np.array([[10.0]]), **options
    )
    assert y.ravel().tolist() == expected
    assert h.item() == expected[0 if reverse else length - 1]
    assert sequence.backward(tape, dh=np.ones((1, 1))).dh0.item() == dh0


@pytest.mark.parametrize("cell", CELLS)
def test_nan_stays_in_its_row_until_a_reset(cell):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, T, D))
    x[0, 1] = np.nan
    y = sequence.forward(cell, draw_weights(rng, cell), x, resets=np.tile(np.arange(T) == 3, (2, 1)))[0]
    assert np.isnan(y[0, 1:3]).all()
    assert np.isnan(y).sum() == 2 * H


@pytest.mark.parametrize("cell", CELLS)
def test_padding_is_never_read(cell):
    layers, (x, *state), (dy, *dstate) = draw_stack(np.random.default_rng(0), cell, H, 2, 2)
    padding = np.arange(T) >= LENGTHS[:, None]

    def run():
        y, h, _, tape = stack.forward(cell, layers, x, *state, lengths=LENGTHS)
        gradients = stack.backward(tape, dy, *dstate)
        return y, h, gradients.dx, gradients.dh0, *gradients.dweights[0][1]

    expected_results = run()
    x[padding] = dy[padding] = np.nan
    for actual, expected in zip(run(), expected_results, strict=True):
        assert_close(actual, expected, tolerance=0)


@pytest.mark.parametrize(("rows", "steps", "lengths"), [(N, 0, None), (0, T, None), (N, T, np.zeros(N, int))])
def test_without_steps_the_state_and_its_gradient_pass_through(rows, steps, lengths):
    rng = np.random.default_rng(0)
    h0, c0, dh, dc = rng.normal(size=(4, rows, H))
    x = np.ones((rows, steps, D))
    y, h, c, tape = sequence.forward("lstm", draw_weights(rng, "lstm"), x, h0, c0, lengths=lengths)
    dx, dweights, dh0, dc0 = sequence.backward(tape, np.ones_like(y), dh, dc)
    assert_close([h, c, dh0, dc0], [h0, c0, dh, dc], tolerance=0)
    assert not any(array.any() for array in (y, dx, *dweights[:4]))


def test_gru_resets_before_the_product_and_z_weights_the_new_value():
    # z = 3/4 and r = (1/2, 1/4); Whn swaps the two units, so resetting after it would give a different result.
    bias = np.array([math.log(3), math.log(3), 0, -math.log(3), 0, 0])
    Wh = np.hstack((np.zeros((2, 4)), [[0, 1], [1, 0]]))
    h = sequence.forward("gru", Weights(np.zeros((1, 6)), Wh, bias), make_sequence(0), np.array([[1.0, 4.0]]))[1]
    assert_close(h, [[0.25 + 0.75 * math.tanh(1), 1 + 0.75 * math.tanh(0.5)]])


@pytest.mark.parametrize("cell", CELLS)
def test_a_recurrent_mask_scales_the_rows_of_wh(cell):
    rng = np.random.default_rng(0)
    weights, x, h0 = draw_weights(rng, cell), rng.normal(size=(1, T, D)), rng.normal(size=(1, H))
    mask = np.array([[2.0, 0.0, 2.0, 0.0]])
    y = sequence.forward(cell, weights, x, h0, recurrent_mask=mask)[0]
    assert_close(y, sequence.forward(cell, weights._replace(Wh=mask.T * weights.Wh), x, h0)[0])


@pytest.mark.parametrize("cell", CELLS)
def test_float32_stays_float32(cell):
    rng = np.random.default_rng(0)
    weights = Weights(*(w.astype(np.float32) for w in draw_weights(rng, cell)[:4]))
    y, h, _, tape = sequence.forward(cell, weights, np.ones((N, T, D), np.float32), resets=np.eye(N, T, dtype=bool))
    dx, dweights, dh0, _ = sequence.backward(tape, y)
    assert {array.dtype.name for array in (y, h, dx, dh0, *dweights[:4])} == {"float32"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sigmoid_is_accurate_when_saturated_and_never_warns(dtype):
    with np.errstate(all="raise"):
        assert_close(sigmoid(np.array([-80], dtype)), [math.exp(-80)])
        assert_close(sigmoid(np.array([-np.inf, -1e4, 1e4, np.inf, np.nan], dtype)), [0, 0, 1, 1, np.nan])
