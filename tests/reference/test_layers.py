from functools import partial

import numpy as np
import pytest

from reference import layers, many_to_one, models
from tests.compare import assert_close
from tests.reference.problems import LENGTHS, D, H, N, T, draw_weights, estimate_gradient

V = 6


@pytest.fixture
def rng():
    np.random.seed(0)
    return np.random.default_rng(0)


def draw_params(rng, cell):
    Wx, Wh, bx, bh, _ = draw_weights(rng, cell)
    return Wx, Wh, np.array([bx, bh]) if cell == "gru_reset_after" else bx


def check_grads(model, compute_loss):
    for index, (param, grad) in enumerate(zip(model.params, model.grads, strict=True)):
        assert_close(grad, estimate_gradient(compute_loss, param), f"grads[{index}]", tolerance=1e-7)


@pytest.mark.parametrize(
    ("build", "cells"),
    [
        (layers.TimeRNN, ["rnn_tanh"]),
        (partial(layers.TimeRNN, nonlinearity="relu"), ["rnn_relu"]),
        (layers.TimeLSTM, ["lstm"]),
        (layers.TimeGRU, ["gru"]),
        (partial(layers.TimeGRU, reset_after=True), ["gru_reset_after"]),
        (layers.TimeBiLSTM, ["lstm", "lstm"]),
        (partial(many_to_one.TimeGRU, stateful=False), ["gru"]),
    ],
)
def test_recurrent_gradients_match_finite_differences(rng, build, cells):
    layer, xs = build(*(p for cell in cells for p in draw_params(rng, cell))), rng.normal(size=(N, T, D))
    dhs = rng.normal(size=layer.forward(xs).shape)
    layer.backward(dhs)
    dxs = layer.backward(dhs)  # Repeating it must not accumulate.

    def compute_loss():
        return np.vdot(layer.forward(xs), dhs)

    check_grads(layer, compute_loss)
    assert_close(dxs, estimate_gradient(compute_loss, xs), "dxs", tolerance=1e-7)


@pytest.mark.parametrize(("name", "cell"), [("RNN", "rnn_tanh"), ("GRU", "gru"), ("LSTM", "lstm")])
def test_a_loop_over_cells_matches_the_time_layer(rng, name, cell):
    weights, xs, dh = draw_params(rng, cell), rng.normal(size=(N, T, D)), rng.normal(size=(N, H))
    time_layer = getattr(many_to_one, f"Time{name}")(*weights)
    steps = [getattr(layers, name)(*weights) for _ in range(T)]
    state, dstate = ([np.zeros((N, H))] * 2, [dh, 0]) if name == "LSTM" else ([np.zeros((N, H))], [dh])
    for t, step in enumerate(steps):
        state = np.reshape(step.forward(xs[:, t], *state), (-1, N, H))
    dxs = np.empty_like(xs)
    for t in reversed(range(T)):
        dxs[:, t], *dstate = steps[t].backward(*dstate)

    assert_close(state[0], time_layer.forward(xs), "h")
    assert_close(dxs, time_layer.backward(dh), "dxs")
    assert_close(dstate[0], time_layer.dh, "dh")
    assert_close(sum(step.grads[1] for step in steps), time_layer.grads[1], "dWh")


def test_only_a_stateful_layer_carries_state_between_calls(rng):
    weights, xs = draw_params(rng, "lstm"), rng.normal(size=(N, T, D))
    stateless, stateful = layers.TimeLSTM(*weights), layers.TimeLSTM(*weights, stateful=True)
    hs = stateless.forward(xs)
    assert_close(stateless.forward(xs), hs)
    assert_close(np.hstack((stateful.forward(xs[:, :2]), stateful.infer(xs[:, 2:]))), hs)
    stateful.reset_state()
    assert_close(stateful.forward(xs), hs)
    assert_close(many_to_one.TimeLSTM(*weights).forward(xs, lengths=LENGTHS), hs[np.arange(N), LENGTHS - 1])


@pytest.mark.parametrize("model_class", [models.Rnnlm, models.Seq2seq, many_to_one.SimpleRnn, many_to_one.RnnLSTM])
def test_model_gradients_match_finite_differences(rng, model_class):
    model = model_class(V, D, H, dtype=np.float64)
    for param in model.params:
        param[...] = rng.normal(0, 0.7, param.shape)
    if model_class.__module__ == models.__name__:
        xs, ts = rng.integers(V, size=(2, N, T))
        ts[0, -1] = -1
    else:
        xs, ts = rng.normal(size=(N, T, V)), rng.normal(size=(N, H))

    def compute_loss():
        if model_class is not models.Seq2seq:
            model.reset_state()
        return 3 * model.forward(xs, ts)

    compute_loss()
    model.backward()
    model.backward(3)
    check_grads(model, compute_loss)


def test_softmax_loss_is_the_mean_over_counted_labels():
    layer, scores = layers.TimeSoftmaxWithLoss(), np.log([[[1.0, 3.0], [1.0, 1.0]]]) + 1000
    assert_close(layer.forward(scores, np.array([[1, -1]])), np.log(4 / 3))
    assert_close(layer.forward(scores, np.array([[[0, 1], [1, 0]]])), np.log(8 / 3) / 2)
    assert layer.forward(scores, np.array([[-1, -1]])) == 0
    assert not layer.backward().any()


def test_sigmoid_loss_matches_known_values():
    layer = layers.TimeSigmoidWithLoss()
    assert_close(layer.forward(np.array([[np.log(3), 1000]]), np.array([[1, 0]])), (np.log(4 / 3) + 1000) / 2)
    assert_close(layer.backward(2), [[-0.25, 1]])


def test_squared_loss_does_not_broadcast_flat_targets():
    assert many_to_one.TimeIdentifyWithLoss().forward(np.array([[1.0], [5.0]]), np.array([1, 3])) == 1


def test_dropout_follows_the_global_seed(rng):
    layer, xs = layers.TimeDropout(0.25), rng.normal(size=(N, T, D))
    expected = xs * (np.random.RandomState(0).rand(N, T, D) > 0.25) / 0.75
    assert_close(layer.forward(xs), expected)
    assert_close(layer.backward(xs), expected)
    layer.train_flg = False
    assert_close(layer.forward(xs), xs)


@pytest.mark.parametrize("stateful", [True, False])
@pytest.mark.parametrize(("model_class", "columns"), [(many_to_one.SimpleRnngen, 1), (many_to_one.RnnLSTMgen, 2)])
def test_generate_matches_predict_on_the_extended_sequence(rng, model_class, columns, stateful):
    model, xs = model_class(columns, H, columns, stateful, dtype=np.float64), rng.normal(size=(1, T, columns))
    predictions, targets = model.generate(xs, range(9), sample_size=3)
    assert targets == [0, 1, 2]
    for prediction in predictions:
        model.reset_state()
        assert_close(np.reshape(prediction, (1, columns)), model.predict(xs))
        xs = np.hstack((xs, np.reshape(prediction, (1, 1, columns))))


def test_seq2seq_decodes_greedily(rng):
    model, xs = models.Seq2seq(V, D, H), rng.integers(V, size=(1, T))
    ids = model.generate(xs, 0, 4)
    model.decoder.lstm_layer.set_state(model.encoder.h)
    assert model.decoder.predict(np.array([[0, *ids[:-1]]])).argmax(axis=2).tolist() == [ids]
