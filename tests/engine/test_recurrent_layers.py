"""State, aliasing and errors of TimeRNN, TimeLSTM and TimeGRU, and their streams."""

import copy
import pickle

import numpy as np
import pytest

from fastrnn.engine import memory, pool
from fastrnn.layers import TimeGRU, TimeLSTM, TimeRNN
from reference import sequence
from reference.cells import Weights
from tests import processes
from tests.compare import assert_close
from tests.models import LAYERS, make_random_layer, run_training_pass

N, T, D, H = 3, 5, 4, 6
XS, DHS = (np.random.default_rng(0).standard_normal((N, T, width), np.float32) for width in (D, H))
each_kind = pytest.mark.parametrize("kind", LAYERS)


@each_kind
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_layers_agree_with_the_reference(kind, dtype):
    layer = make_random_layer(kind, D, H, dtype)
    Wx, Wh, b = (param.astype(np.float64) for param in layer.params)
    y, h, c, tape = sequence.forward(kind, Weights(Wx, Wh, *np.atleast_2d(b)), XS.astype(np.float64))
    dx, dweights, dh, dc = sequence.backward(tape, DHS)
    actual = layer.forward(XS), layer.h, layer.c, layer.backward(DHS), layer.dh, layer.dc, *layer.grads[:2]
    actual += tuple(np.atleast_2d(layer.grads[2]))
    for result, expected in zip(actual, (y, h, c, dx, dh, dc, *dweights), strict=False):
        assert result is None or result.dtype == dtype
        assert_close(result, expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int8, np.uint64, bool, ">f4"])
def test_inputs_of_any_real_type_are_converted(dtype):
    layer, xs = make_random_layer("lstm", D, H), XS > 0
    np.testing.assert_array_equal(layer.forward(xs.astype(dtype)), layer.forward(xs.astype(np.float32)), strict=True)


@each_kind
def test_state_carries_over_only_when_stateful(kind):
    layer = make_random_layer(kind, D, H)
    assert layer.h is layer.c is layer.dh is None
    expected_hs = layer.forward(XS)
    np.testing.assert_array_equal(layer.h, expected_hs[:, -1])
    np.testing.assert_array_equal(layer.forward(XS), expected_hs)
    layer.stateful = True
    layer.reset_state()
    assert_close(np.hstack([layer.forward(XS[:, :2]), layer.infer(XS[:, 2:])]), expected_hs)


def test_an_omitted_c_is_zero_when_h_is_given():
    layer, h = make_random_layer("lstm", D, H, stateful=True), np.ones((N, H))
    layer.forward(XS)
    layer.set_state(h)
    assert layer.c is None
    without_c = layer.forward(XS)
    layer.set_state(h, 0 * h)
    np.testing.assert_array_equal(layer.forward(XS), without_c)


@each_kind
def test_inputs_are_not_written_and_results_do_not_alias_the_tape(kind):
    layer, xs, dhs = make_random_layer(kind, D, H, stateful=True), XS.copy(), DHS.copy()
    grads, state = list(layer.grads), np.ones((N, H), np.float32)
    xs.flags.writeable = dhs.flags.writeable = state.flags.writeable = False
    layer.set_state(state, state)
    hs = layer.forward(xs)
    first = [layer.backward(dhs), layer.dh, *copy.deepcopy(layer.grads)]

    hs[...] = layer.h[...] = np.nan
    layer.reset_state()
    layer.infer(2 * xs)
    for result, expected in zip([layer.backward(dhs), layer.dh, *layer.grads], first, strict=True):
        np.testing.assert_array_equal(result, expected)
    assert all(current is before for current, before in zip(layer.grads, grads, strict=True))
    assert np.isnan(hs).all()
    assert (state == 1).all()
    assert (xs == XS).all()
    assert (dhs == DHS).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer: layer.forward(XS[0]), ValueError, r"xs has shape \(5, 4\); expected \(N, T, 4\)"),
        (lambda layer: layer.forward(DHS), ValueError, r"xs has shape \(3, 5, 6\); expected \(N, T, 4\)"),
        (lambda layer: layer.forward(XS[:2]), ValueError, r"h has shape \(3, 6\); expected \(2, 6\)"),
        (lambda layer: layer.forward(XS * 1j), TypeError, "xs has dtype complex64; expected float"),
        (lambda layer: layer.infer(XS.astype(str)), TypeError, "xs has dtype <U"),
        (lambda layer: layer.forward([[[1], [2, 3]]]), ValueError, "xs is ragged"),
        (lambda layer: layer.forward(np.ma.masked_less(XS, 0)), TypeError, "xs is a masked array"),
        (lambda layer: layer.forward(XS, [1, 2]), ValueError, r"lengths has shape \(2,\); expected \(3,\)"),
        (lambda layer: layer.forward(XS, [1, 2, 6]), ValueError, "lengths run from 1 to 6; expected 0 to T = 5"),
        (lambda layer: layer.forward(XS, [-1, 2, 3]), ValueError, "lengths run from -1 to 3"),
        (lambda layer: layer.forward(XS, [1.5, 2, 3]), TypeError, "lengths has dtype float64; expected integers"),
        (lambda layer: layer.forward(XS, resets=np.ones((T, N))), ValueError, r"resets has shape \(5, 3\)"),
        (lambda layer: layer.forward(XS, resets=np.full((N, T), 0.5)), ValueError, "resets holds 0.5"),
        (lambda layer: layer.backward(DHS[:, 1:]), ValueError, r"dhs has shape \(3, 4, 6\); expected \(3, 5, 6\)"),
        (lambda layer: layer.backward(None), TypeError, "dhs is None"),
        (lambda layer: layer.backward(DHS, dc=np.ones(H)), ValueError, r"dc has shape \(6,\); expected \(3, 6\)"),
    ],
)
def test_an_invalid_call_names_its_argument_and_changes_nothing(call, error, message):
    layer = make_random_layer("lstm", D, H, stateful=True)
    layer.forward(XS)
    dxs, before, grads = layer.backward(DHS), (layer.h, layer.c, layer.dh), copy.deepcopy(layer.grads)
    with pytest.raises(error, match=message):
        call(layer)
    assert all(current is previous for current, previous in zip((layer.h, layer.c, layer.dh), before, strict=True))
    assert all(np.array_equal(current, previous) for current, previous in zip(layer.grads, grads, strict=True))
    np.testing.assert_array_equal(layer.backward(DHS), dxs)


def test_backward_before_forward_raises():
    layer = make_random_layer("gru", D, H)
    layer.infer(XS)
    with pytest.raises(RuntimeError, match="backward came before forward"):
        layer.backward(DHS)


@pytest.mark.parametrize(
    ("index", "invalid_weight", "error", "message"),
    [
        (0, np.zeros((D, 3 * H), "f"), ValueError, r"Wx has shape \(4, 18\); expected \(4, 24\)"),
        (1, np.zeros((H, H), "f"), ValueError, r"Wh has shape \(6, 6\); expected \(6, 24\)"),
        (1, np.zeros(H, "f"), ValueError, r"Wh has shape \(6,\); expected a matrix"),
        (2, np.zeros(H, "f"), ValueError, r"b has shape \(6,\); expected \(24,\)"),
        (2, np.zeros(4 * H, np.float16), TypeError, "b is a float16 array; expected a float32 or float64 array"),
        (0, np.zeros((D, 4 * H), int), TypeError, "Wx is a int64 array; expected a float32 or float64 array"),
        (0, [[0.0] * 4 * H] * D, TypeError, "Wx is a list; expected a float32 or float64 array"),
    ],
)
def test_invalid_weights_are_rejected_at_construction_and_after_assignment(index, invalid_weight, error, message):
    layer = make_random_layer("lstm", D, H)
    layer.params[index] = invalid_weight
    for call in lambda: TimeLSTM(*layer.params), lambda: layer.forward(XS):
        with pytest.raises(error, match=message):
            call()


def test_arrays_that_changed_after_forward_never_reach_a_kernel():
    layer, xs = make_random_layer("lstm", D, H), XS.copy()
    layer.forward(xs)
    dxs = layer.backward(DHS)
    xs.shape, layer.params[1].shape = (1, N * T, D), (4 * H, H)
    np.testing.assert_array_equal(layer.backward(DHS), dxs)
    layer.grads[1] = np.zeros((2, 2), "f")
    with pytest.raises(ValueError, match=r"gradient of Wh has shape \(2, 2\); expected \(6, 24\)"):
        layer.backward(DHS)
    layer.grads[1] = np.broadcast_to(np.float32(0), (H, 4 * H))
    with pytest.raises(ValueError, match="gradient of Wh is read-only"):
        layer.backward(DHS)


def test_invalid_options_are_rejected():
    with pytest.raises(ValueError, match="nonlinearity is 'gelu'"):
        TimeRNN(*make_random_layer("rnn_tanh", D, H).params, nonlinearity="gelu")
    with pytest.raises(ValueError, match=r"b has shape \(18,\); expected \(2, 3H\)"):
        TimeGRU(*make_random_layer("gru", D, H).params, reset_after=True)
    with pytest.raises(TypeError, match="expected float32 with bfloat16=True"):
        make_random_layer("lstm", D, H, np.float64, bfloat16=True).forward(XS)


@each_kind
def test_a_stream_steps_through_a_snapshot(kind):
    layer = make_random_layer(kind, D, H, stateful=True)
    expected_hs = layer.infer(XS)
    layer.reset_state()
    layer.infer(XS[:, :1])
    stream = layer.frozen()
    layer.params[0][...] = np.nan
    steps = [
        stream.step(XS[:, 1]),
        stream.step(XS[:, 2].tolist()),
        stream.infer(XS[:, 3:4])[:, 0],
        stream.step(XS[:, 4]),
    ]
    assert_close(np.stack(steps, axis=1), expected_hs[:, 1:])
    with pytest.raises(ValueError, match=r"h has shape \(3, 6\); expected \(1, 6\)"):
        stream.step(XS[:1, 0])
    with pytest.raises(ValueError, match=r"x has shape \(4,\); expected \(N, 4\)"):
        stream.step(XS[0, 0])
    assert_close(stream.h, expected_hs[:, -1])
    stream.reset_state()
    assert_close(stream.step(XS[:1, 0]), expected_hs[:1, 0])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_used_layers_and_streams_can_be_duplicated(duplicate):
    layer = make_random_layer("lstm", D, H)
    expected_hs, stream = layer.forward(XS), layer.frozen()
    np.testing.assert_array_equal((other := duplicate(layer)).forward(XS), expected_hs)
    for param in other.params:
        param[...] = 0
    assert not other.forward(XS).any()
    stream.step(XS[:, 0]), stream.step(XS[:, 1])
    duplicated_stream = duplicate(stream)
    for each_stream in stream, duplicated_stream:
        assert_close(each_stream.step(XS[:, 2]), expected_hs[:, 2])


def test_idle_scratch_is_reused_and_bounded(monkeypatch):
    monkeypatch.setattr(pool, "_entries", {})
    monkeypatch.setattr(memory, "_budget", 0)
    layer = make_random_layer("lstm", D, 64)
    run_training_pass(layer, 16, 50)
    tape = layer._pass.tape.ctypes.data
    run_training_pass(layer, 16, 50)
    assert layer._pass.tape.ctypes.data == tape
    buffers = [memory.make_scratch_allocator(5_000_000, np.dtype(np.float32))() for _ in range(10)]
    assert len({lease.ctypes.data for lease in buffers}) == 10
    del buffers
    assert 0 < pool.get_idle_bytes() <= 64_000_000


@pytest.mark.parametrize("view", [lambda y: y[1:], np.ravel, memoryview, lambda y: y.view(np.recarray).T])
def test_any_view_of_an_output_keeps_its_memory_from_the_pool(view, monkeypatch):
    monkeypatch.setattr(pool, "_entries", {})
    allocate = memory.make_output_allocator((4, memory.MIN_POOLED_OUTPUT_SIZE), np.dtype(np.float32))
    kept = view(allocate())
    assert pool.get_idle_bytes() == 0
    assert not np.shares_memory(allocate(), np.asarray(kept))
    del kept
    assert pool.get_idle_bytes() // allocate().nbytes == 2


def test_the_layers_import_no_large_dependency():
    script = "import sys, fastrnn.layers; print({'torch', 'pandas', 'matplotlib', 'rich', 'joblib'} & set(sys.modules))"
    assert processes.run(script) == "set()\n"
