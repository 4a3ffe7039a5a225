"""The feedforward, single-step and bidirectional layers, against the reference."""

import numpy as np
import pytest

import fastrnn
from fastrnn import layers
from fastrnn.layers.losses import MaskedL1Loss, TimeIdentifyWithLoss
from reference import layers as reference
from reference import many_to_one
from tests.compare import assert_close
from tests.guards import guarded_memory

parametrize_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture
def draw(dtype):
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype(dtype)


def to_float64(*arrays):
    return [a.astype(np.float64) if a.dtype.kind == "f" else a for a in arrays]


def assert_same_pass(layer, reference_layer, inputs, douts):
    """Forward once and backward twice, filling each result with NaN after it is compared."""
    for run, run_reference, arguments in [
        (layer.forward, reference_layer.forward, inputs),
        *[(layer.backward, reference_layer.backward, douts)] * 2,
    ]:
        before = [np.copy(argument) for argument in arguments]
        results, expected = run(*arguments), run_reference(*to_float64(*before))
        pairs = zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
        for result, value in pairs:
            assert_close(result, value, run.__name__)
            if result is not None:
                result[...] = np.nan
        np.testing.assert_equal(list(arguments), before)
    for grad, value in zip(layer.grads, reference_layer.grads, strict=True):
        assert_close(grad, value, "gradient")


def assert_same_loss(layer, reference_layer, xs, *targets):
    tolerance = 1e-5 if xs.dtype == np.float32 else 1e-12
    assert_close(layer.forward(xs, *targets), reference_layer.forward(*to_float64(xs, *targets)), "loss", tolerance)
    for dout in 1, 1, -0.5:
        gradient = layer.backward(dout)
        assert gradient.dtype == xs.dtype
        assert_close(gradient, reference_layer.backward(dout), "gradient")
        gradient[...] = np.nan


def test_star_import_exports_only_the_layers():
    namespace = {}
    exec("from fastrnn.layers import *", namespace)
    assert set(namespace) - {"__builtins__"} == {*reference.__all__, "TimeScan"}


@parametrize_dtype
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("rows", "D", "O"),
    [
        ((1,), 1, 1),
        ((10,), 20, 1),
        ((3, 5), 17, 65),
        ((2, 150), 1, 300),
        ((7,), 260, 16),
        ((770,), 3, 2049),
        ((0, 4), 3, 2),
        ((4, 0), 3, 2),
    ],
)
def test_affine_matches_the_reference(rows, D, O, tied, draw):
    weights = draw(O, D).T if tied else draw(D, O), draw(2 * O)[::2]
    with guarded_memory():
        layer, reference_layer = layers.TimeAffine(*weights), reference.TimeAffine(*to_float64(*weights))
        for grad in layer.grads:
            grad[...] = np.nan
        assert_same_pass(layer, reference_layer, [draw(*rows, D)[::-1]], [draw(*rows, O)[..., ::-1]])
    assert layer.backward(np.zeros((*rows, O)), need_dx=False) is None
    assert not layer.grads[0].any()


@parametrize_dtype
def test_large_outputs_are_not_overwritten_on_two_threads(draw):
    weights, x = (draw(9, 3001), draw(3001)), draw(4, 25, 9)
    layer, before = layers.TimeAffine(*weights), fastrnn.get_num_threads()
    fastrnn.set_num_threads(2)
    try:
        earlier_output = layer.forward(x)[1:].T
        assert_same_pass(layer, reference.TimeAffine(*to_float64(*weights)), [-x], [draw(4, 25, 3001)])
        labels = np.arange(100).reshape(4, 25)
        assert_same_loss(layers.TimeSoftmaxWithLoss(), reference.TimeSoftmaxWithLoss(), draw(4, 25, 3001), labels)
    finally:
        fastrnn.set_num_threads(before)
    assert_close(earlier_output.T, (x @ weights[0].astype(np.float64) + weights[1])[1:])


@parametrize_dtype
@pytest.mark.parametrize(("N", "T", "D"), [(4, 6, 17), (1, 1, 1), (0, 3, 2)])
@pytest.mark.parametrize("integer", [np.int32, np.int64])
def test_embedding_matches_the_reference(N, T, D, integer, draw):
    ids = np.random.default_rng(1).integers(-5, 5, (T, N), integer).T
    for W in draw(5, D), draw(D, 5).T:
        with guarded_memory():
            assert_same_pass(layers.TimeEmbedding(W), reference.TimeEmbedding(*to_float64(W)), [ids], [draw(N, T, D)])


@parametrize_dtype
@pytest.mark.parametrize("training", [True, False])
def test_dropout_draws_the_same_masks(training, draw):
    xs, dout, results = draw(3, 4, 5), draw(3, 4, 5), []
    for layer in layers.TimeDropout(0.3), reference.TimeDropout(0.3):
        np.random.seed(0)
        layer.train_flg = training
        results.append((layer.forward(xs), layer.backward(dout), np.random.rand()))
    for result, value in zip(*results, strict=True):
        assert_close(result, value)


@parametrize_dtype
@pytest.mark.parametrize("V", [1, 7, 8, 15, 16, 17, 2049])
@pytest.mark.parametrize("offset", [0, -1000])
def test_softmax_matches_the_reference(V, offset, draw):
    labels = np.random.default_rng(1).integers(-1, V, (3, 4), np.int32)
    xs = (5 * draw(3, 4, V) + offset)[:, ::-1]
    with guarded_memory():
        for ts in labels, np.eye(V)[labels], np.full((3, 4), -1):
            assert_same_loss(layers.TimeSoftmaxWithLoss(), reference.TimeSoftmaxWithLoss(), xs, ts)
        assert layers.TimeSoftmaxWithLoss().forward(xs[:0], labels[:0]) == 0


def test_softmax_handles_extreme_scores():
    loss = layers.TimeSoftmaxWithLoss()
    assert loss.forward(np.float32([[[0, 1e4, -np.inf]]]), [[0]]) == 1e4
    assert loss.backward().tolist() == [[[-1, 1, 0]]]
    assert np.isnan(loss.forward(np.float32([[[0, np.nan]]]), [[0]]))


@parametrize_dtype
def test_sigmoid_loss_matches_the_reference(draw):
    assert_same_loss(layers.TimeSigmoidWithLoss(), reference.TimeSigmoidWithLoss(), 60 * draw(4, 5), draw(4, 5) > 0)


@parametrize_dtype
@pytest.mark.parametrize(("N", "O"), [(1, 1), (10, 1), (5, 7), (4, 4)])
def test_distance_losses_match_the_reference(N, O, draw):
    xs, ts, is_observed = draw(O, N).T, draw(N, O), draw(N, O) > 0
    squared = TimeIdentifyWithLoss(), many_to_one.TimeIdentifyWithLoss()
    assert_same_loss(*squared, xs, ts[:, 0] if O == 1 else ts)
    assert_same_loss(MaskedL1Loss(), reference.MaskedL1Loss(), xs, ts)
    assert_same_loss(MaskedL1Loss(), reference.MaskedL1Loss(), xs, np.where(is_observed, ts, np.nan), is_observed)


@parametrize_dtype
@pytest.mark.parametrize(("name", "gate_count", "state_count"), [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)])
def test_single_steps_match_the_reference(name, gate_count, state_count, draw):
    weights = draw(3, 5 * gate_count) / 2, draw(5, 5 * gate_count) / 2, draw(5 * gate_count)
    layer, reference_layer = getattr(layers, name)(*weights), getattr(reference, name)(*to_float64(*weights))
    inputs = [draw(2, 3), *draw(state_count, 2, 5)]
    assert_same_pass(layer, reference_layer, inputs, list(draw(state_count, 2, 5)))
    assert_same_pass(layer, reference_layer, inputs, [draw(2, 5), 0][-state_count:])


@parametrize_dtype
def test_bidirectional_matches_the_reference(draw):
    weights = [draw(*shape) / 2 for shape in [(3, 20), (5, 20), (20,)] * 2]
    layer, reference_layer = (
        layers.TimeBiLSTM(*weights, stateful=True),
        reference.TimeBiLSTM(*to_float64(*weights), stateful=True),
    )
    for _ in range(2):
        assert_same_pass(layer, reference_layer, [draw(2, 6, 3)], [draw(2, 6, 10)])
    layer.reset_state()
    xs = draw(2, 6, 3)
    expected = reference.TimeBiLSTM(*to_float64(*weights)).forward(xs[1:, :4])
    assert_close(layer.infer(xs, lengths=[6, 4])[1:, :4], expected)


def run_forward(layer, *inputs):
    layer.forward(*inputs)
    return layer


W, b, xs = np.ones((3, 2)), np.ones(2), np.ones((4, 5, 3))
LSTM_WEIGHTS = np.ones((3, 8)), np.ones((2, 8)), np.ones(8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.TimeAffine(W, np.ones(3)), r"b has shape \(3,\); expected \(2,\)"),
        (lambda: layers.TimeAffine(W, np.float16(b)), "b is a float16 array; expected a float32 or float64"),
        (lambda: layers.TimeAffine(W.astype(int), b), "W is a int64 array"),
        (lambda: layers.TimeAffine(W, b).forward(xs[..., :2]), r"x has shape \(4, 5, 2\)"),
        (lambda: layers.TimeAffine(W, b).backward(xs), "backward came before forward"),
        (lambda: run_forward(layers.TimeAffine(W, b), xs).backward(np.ones((4, 4, 2))), r"expected \(4, 5, 2\)"),
        (lambda: layers.TimeEmbedding(W).forward([[0, 3]]), "id 3; expected 0 to 2"),
        (lambda: layers.TimeEmbedding(W).forward([[0.5]]), "expected integers"),
        (lambda: layers.TimeEmbedding(W).forward([[True]]), "dtype bool; expected integers"),
        (lambda: run_forward(layers.TimeEmbedding(W), [[0, 1]]).backward(np.ones((1, 1, 2))), r"expected \(1, 2, 2\)"),
        (lambda: layers.TimeDropout(1), "dropout_ratio is 1"),
        (lambda: layers.TimeSoftmaxWithLoss().forward(xs, np.full((4, 5), 3)), "ts holds 3; expected 0 to 2"),
        (lambda: layers.TimeSoftmaxWithLoss().forward(xs, np.zeros((5, 4), int)), r"ts has shape \(5, 4\)"),
        (lambda: layers.TimeSoftmaxWithLoss().backward(), "backward came before forward"),
        (lambda: TimeIdentifyWithLoss().forward(W, b), r"ts has shape \(2,\); expected \(3, 2\)"),
        (lambda: layers.LSTM(*LSTM_WEIGHTS).forward(xs, None, None), r"x has shape .*; expected \(N, 3\)"),
        (lambda: run_forward(layers.TimeBiLSTM(*LSTM_WEIGHTS * 2), xs).backward(xs), r"expected \(4, 5, 4\)"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        call()
