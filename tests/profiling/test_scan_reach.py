"""`gradient_reach` of a `TimeScan` layer."""

import tracemalloc

import numpy as np
import pytest

from fastrnn import gradient_reach
from fastrnn.engine import memory
from fastrnn.engine.observers import observers
from fastrnn.layers import TimeLSTM, TimeScan
from tests.compare import assert_close
from tests.scan.cells import load_cells

N, T, D, H = 4, 12, 2, 5
LSTM_GATES = {"sigmoid 1": "output", "sigmoid 2": "forget", "sigmoid 3": "input", "tanh 1": "candidate"}


def make_linear_layer(readout=lambda h: h, rate=0.5):
    def step(W, h, x):
        h = rate * h + x @ W
        return h, readout(h)

    return TimeScan(step, np.ones((D, H)), np.zeros(H))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("options", [{}, {"lengths": [T, 0, 5, 1]}, {"resets": np.eye(N, T, 4)}], ids=list)
def test_a_users_lstm_has_the_norms_and_saturation_of_the_built_in(options, reverse):
    rng = np.random.default_rng(0)
    params = [rng.normal(0, 1.5, shape) for shape in ((D, 4 * H), (H, 4 * H), 4 * H)]
    xs, (h0, c0) = rng.normal(size=(N, T, D)), rng.normal(size=(2, N, H))
    layer = TimeScan(load_cells().lstm, params, (np.zeros(H), np.zeros(H)), reverse=reverse)
    (actual,) = gradient_reach(layer, xs, h0=(h0, c0), **options).layers
    (expected,) = gradient_reach(TimeLSTM(*params, reverse=reverse), xs, h0=h0, c0=c0, **options).layers
    assert_close(actual.norms, expected.norms)
    assert actual.saturation.keys() == {*LSTM_GATES, "tanh 2"}
    assert {gate: actual.saturation[name] for name, gate in LSTM_GATES.items()} == expected.saturation
    assert layer.state is None and not layer.stateful and not any(map(np.any, layer.grads))


def test_a_step_without_activations_prints_and_plots(tmp_path):
    reach = gradient_reach(make_linear_layer(), np.ones((N, T, D)))
    assert_close(reach.layers[0].norms, 0.5 ** np.arange(T))
    assert str(reach) == "TimeScan: 99% of the gradient lies in the last 7 of 12 steps"
    reach.plot(tmp_path / "reach.png")
    assert (tmp_path / "reach.png").read_bytes().startswith(b"\x89PNG")


def test_an_output_outside_the_carry_reaches_it_one_step_earlier():
    layer = make_linear_layer(lambda h: {"state": h, "scaled": 3 * h[:, :1]})
    dh = {"state": None, "scaled": np.ones((N, 1))}
    norms = gradient_reach(layer, np.ones((N, T, D)), dh, lengths=[5] * N).layers[0].norms
    assert_close(norms, [0, 1.5, 0.75, 0.375, 0.1875])


def test_saturation_is_a_fraction_of_each_activations_own_width():
    layer = make_linear_layer(lambda h: (np.tanh(h[:, :2]), np.maximum(h * np.array([1, 1, 1, 1, -1.0]), 0)))
    assert gradient_reach(layer, np.ones((N, T, D))).layers[0].saturation == {"tanh 1": (0, 1), "relu 1": (0.2, 0)}


def test_a_long_pass_recomputes_in_bounded_memory(monkeypatch):
    layer, xs = make_linear_layer(lambda h: (h, np.tanh(h)), rate=0.9), np.broadcast_to(1.0, (32, 50_000, D))
    dh, kinds = (np.ones((32, H)), None), set()
    gradient_reach(layer, xs[:, :5], dh)
    monkeypatch.setattr(memory, "_budget", 0)
    observers.append(lambda call: kinds.add(call.kind))
    tracemalloc.start()
    try:
        reach = gradient_reach(layer, xs, dh)
        assert tracemalloc.get_traced_memory()[1] < 30e6  # the probes of all steps would take 128 MB
    finally:
        tracemalloc.stop()
        observers.pop()
    assert "recomputation" in kinds and reach.steps == 44 and reach.layers[0].saturation == {"tanh 1": (0, 1)}


@pytest.mark.parametrize(
    ("readout", "shape", "options", "message"),
    [
        (np.tanh, (N, 0, D), {}, "no steps"),
        (np.tanh, (0, T, D), {}, "no steps"),
        (np.tanh, (N, T, D), {"c0": np.ones((N, H))}, "got c0 for a TimeScan"),
        (np.tanh, (N, T, D), {"dh": np.ones(H)}, r"dh has shape \(5,\); expected \(4, 5\)"),
        (np.tanh, (N, T, D), {"h0": np.ones(H)}, r"has shape \(5,\); expected \(4, 5\)"),
        (lambda h: None, (N, T, D), {}, "1 states and 0 outputs"),
    ],
)
def test_invalid_arguments_raise_value_error(readout, shape, options, message):
    with pytest.raises(ValueError, match=message):
        gradient_reach(make_linear_layer(readout), np.ones(shape), **options)
