"""Regression tests for kinds of bug reported in other engines, each with a small input and a known result."""

import itertools

import numpy as np
import pytest

from fastrnn.cells import TORCH_CELLS
from fastrnn.engine import ExecutionPlan, Options, Pass, Weights
from fastrnn.layers import TimeLSTM, TimeRNN
from tests.configurations import CELLS, draw_weights
from tests.models import LAYERS, make_random_layer

RELU, TORCH_GRU = TORCH_CELLS["RNN_RELU"], TORCH_CELLS["GRU"]


def make_cumsum_layer(dtype=np.float32, **options):
    return TimeRNN(np.ones((1, 1), dtype), np.ones((1, 1), dtype), np.zeros(1, dtype), nonlinearity="relu", **options)


def run_forward(cell, weights, x, h0=None, c0=None, **options):
    return Pass().forward(ExecutionPlan(cell, weights, x, Options(**options)), x, h0, c0)


def make_sequences(*rows):
    return np.array(rows, float)[..., None]


def test_the_reverse_direction_starts_at_the_length():
    weights = Weights(np.ones((1, 1)), np.ones((1, 1)))
    y, h, _ = run_forward(RELU, [[weights, weights]], make_sequences([1, 2, 4, 100, 100]), lengths=[3])
    assert y[0].T.tolist() == [[1, 3, 7, 0, 0], [7, 6, 4, 0, 0]]
    assert h.ravel().tolist() == [7, 7]


def test_nan_in_the_padding_reaches_no_gradient():
    layer = make_cumsum_layer()
    layer.forward(make_sequences([1, 2, np.nan]), lengths=[2])
    assert layer.backward(None, dh=[[1]]).ravel().tolist() == [1, 1, 0]
    assert [gradient.item() for gradient in layer.grads[:2]] == [3, 1]


@pytest.mark.parametrize("kind", LAYERS)
def test_nan_stays_in_its_row(kind):
    xs = np.ones((2, 9, 3))
    xs[0, 5, 1] = np.nan
    hs = make_random_layer(kind, 3, 20).forward(xs)
    assert np.isnan(hs[0, 5:]).all()
    assert np.isfinite(hs[0, :5]).all()
    assert np.isfinite(hs[1]).all()


@pytest.mark.parametrize("T", [1, 6])
@pytest.mark.parametrize("kind", LAYERS)
def test_nan_propagates_through_a_zero_state(kind, T):
    layer, xs, dhs = make_random_layer(kind, 3, 70), np.ones((20, T, 3)), np.ones((20, T, 70))
    dhs[4, 0] = np.nan
    layer.forward(xs)
    layer.backward(dhs)
    assert np.isnan(layer.grads[1]).any(axis=1).all()
    layer.params[1][5] = np.inf
    assert np.isnan(layer.forward(xs)).all()


@pytest.mark.parametrize(("x", "c", "h"), [(90, 1, 0.761594), (1e4, 1, 0.761594), (-90, 0, 0), (-1e4, 0, 0)])
def test_saturated_gates_give_finite_results(x, c, h):
    layer = TimeLSTM(np.ones((1, 4), "f"), np.zeros((1, 4), "f"), np.zeros(4, "f"))
    layer.forward(make_sequences([x]))
    assert (layer.c.item(), layer.h.item()) == (c, pytest.approx(h, abs=1e-6))
    assert all(np.isfinite(gradient).all() for gradient in (layer.backward(make_sequences([1])), *layer.grads))


@pytest.mark.parametrize(
    ("bx", "bh", "h0", "h"), [([2, -1, 0], [0, 0, 0], 1, 0.268941), ([0, 0, 0], [0, 0, 1], 0, 0.231059)]
)
def test_the_pytorch_gru_has_pytorchs_gate_order_and_second_bias(bx, bh, h0, h):
    weights = Weights(np.zeros((1, 3)), np.zeros((1, 3)), np.array(bx, float), np.array(bh, float))
    assert run_forward(TORCH_GRU, weights, make_sequences([0]), [[h0]])[1] == pytest.approx(h, abs=1e-6)


def test_the_lstm_gate_order_is_fgio():
    layer = TimeLSTM(np.zeros((1, 4)), np.zeros((1, 4)), np.array([-1, 0.5, 1, 2]), stateful=True)
    layer.set_state(None, [[1]])
    layer.forward(make_sequences([0]))
    assert (layer.c.item(), layer.h.item()) == pytest.approx((0.606776, 0.477263), abs=1e-6)


def test_the_first_axis_is_the_batch():
    assert make_cumsum_layer().forward(make_sequences([1, 2], [10, 20]))[..., 0].tolist() == [[1, 3], [10, 30]]


def test_a_bidirectional_stack_matches_finite_differences():
    rng, cell = np.random.default_rng(0), CELLS["lstm"]
    weights = [[draw_weights(rng, "lstm", D, 5, 0, np.float64) for _ in range(2)] for D in (3, 10, 10)]
    gradients = [
        Weights._make(w if w is None else np.empty_like(w) for w in layer_weights)
        for layer_weights in itertools.chain(*weights)
    ]
    x, h0, c0 = rng.standard_normal((2, 4, 3)), *rng.standard_normal((2, 6, 2, 5))
    cotangents = rng.standard_normal((2, 4, 10)), *rng.standard_normal((2, 6, 2, 5))

    def compute_loss():
        results = run_forward(cell, weights, x, h0, c0)
        return sum(np.vdot(result, cotangent) for result, cotangent in zip(results, cotangents, strict=True))

    run = Pass()
    run.forward(ExecutionPlan(cell, weights, x, Options()), x, h0, c0)
    pairs = list(zip((x, h0, c0), run.backward(*cotangents, gradients), strict=True))
    for layer_weights, gradient in zip(itertools.chain(*weights), gradients, strict=True):
        pairs += zip(layer_weights[:4], gradient[:4], strict=True)
    for values, gradient in pairs:
        direction = 1e-6 * rng.standard_normal(values.shape)
        values += direction
        above = compute_loss()
        values -= 2 * direction
        below = compute_loss()
        values += direction
        assert (above - below) / 2 == pytest.approx(np.vdot(gradient, direction), rel=1e-6)


def test_the_next_pass_uses_changed_weights():
    layer = make_cumsum_layer()
    layer.forward(make_sequences([1, 2, 4]))
    layer.params[0][...] = 2
    assert layer.forward(make_sequences([1, 2, 4])).ravel().tolist() == [2, 6, 14]
    layer.params[0] = np.full((1, 1), 3, "f")
    assert layer.forward(make_sequences([1, 2, 4])).ravel().tolist() == [3, 9, 21]


def test_float64_is_never_rounded_to_float32():
    assert make_cumsum_layer(np.float64).forward(make_sequences([1, 1e-12]))[0, 1, 0] == 1.000000000001


def test_a_reset_clears_the_state_and_the_gradient():
    layer = make_cumsum_layer()
    assert layer.forward(make_sequences([1, 2, 4, 8]), resets=[[0, 0, 1, 0]]).ravel().tolist() == [1, 3, 4, 12]
    assert layer.backward(make_sequences([0, 0, 0, 1])).ravel().tolist() == [0, 0, 1, 1]


def test_in_reverse_a_reset_separates_the_same_episodes():
    hs = make_cumsum_layer(reverse=True).forward(make_sequences([1, 2, 4, 8]), resets=[[0, 0, 1, 0]])
    assert hs.ravel().tolist() == [3, 2, 12, 8]


@pytest.mark.parametrize(("T", "lengths"), [(0, None), (3, [0, 0])])
def test_no_steps_pass_the_state_and_its_gradient_through(T, lengths):
    layer, (h, c, dh, dc) = make_random_layer("lstm", 3, 5, stateful=True), np.arange(40, dtype="f").reshape(4, 2, 5)
    layer.set_state(h, c)
    layer.backward(np.ones_like(layer.forward(np.ones((2, T, 3)), lengths)), dh, dc)
    np.testing.assert_array_equal([layer.h, layer.c, layer.dh, layer.dc], [h, c, dh, dc])
    assert not any(gradient.any() for gradient in layer.grads)


@pytest.mark.parametrize("kind", LAYERS)
def test_an_empty_batch_gives_zero_gradients(kind):
    layer = make_random_layer(kind, 3, 5)
    for gradient in layer.grads:
        gradient[...] = 1
    hs = layer.forward(np.ones((0, 4, 3)))
    assert (hs.shape, layer.backward(hs).shape) == ((0, 4, 5), (0, 4, 3))
    assert not any(gradient.any() for gradient in layer.grads)


def test_a_state_with_the_wrong_layer_count_or_batch_is_rejected():
    weights = [[Weights(np.ones((1, 1)), np.ones((1, 1)))]] * 2
    for h0 in np.zeros((1, 3, 1)), np.zeros((2, 4, 1)):
        with pytest.raises(ValueError, match=r"expected \(2, 3, 1\)"):
            run_forward(RELU, weights, np.ones((3, 2, 1)), h0)


@pytest.mark.parametrize("kind", LAYERS)
def test_broadcast_and_strided_arguments_equal_their_copies(kind):
    rng = np.random.default_rng(0)
    state = np.broadcast_to(rng.standard_normal(20, "f"), (4, 20))
    xs, dhs = rng.standard_normal((8, 6, 3), "f")[::2], np.broadcast_to(np.float32(0.5), (4, 6, 20))
    results = []
    for convert_layout in lambda values: values, np.ascontiguousarray:
        layer = make_random_layer(kind, 3, 20, stateful=True)
        layer.set_state(convert_layout(state), convert_layout(state))
        results.append([layer.forward(convert_layout(xs)), layer.backward(convert_layout(dhs)), layer.dh, *layer.grads])
    for strided, contiguous in zip(*results, strict=True):
        np.testing.assert_array_equal(strided, contiguous)


def test_step_counts_do_not_overflow_16_bits():
    layer = make_cumsum_layer()
    layer.forward(np.ones((1, 70_000, 1)))
    assert layer.h.item() == 70_000
    assert (layer.backward(None, dh=[[1]]) == 1).all()


def test_subnormals_are_flushed_only_inside_kernels():
    layer = TimeRNN(np.zeros((1, 4), "f"), 0.9 * np.eye(4, dtype="f"), np.zeros(4, "f"), stateful=True)
    layer.set_state(np.full((2, 4), 1e-36))
    hs = layer.forward(np.zeros((2, 2000, 1)))
    layer.backward(None, dh=np.ones((2, 4)))
    assert hs[0, 0, 0] == pytest.approx(9e-37, rel=1e-6, abs=0)
    assert not ((hs != 0) & (hs < np.finfo("f").tiny)).any()
    assert not layer.dh.any()
    assert np.float32(1e-38) / np.float32(16) > 0
