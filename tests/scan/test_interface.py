"""Trees, sizes, errors and known values of `scan`, `scan_vjp` and `TimeScan`."""

import copy
import pickle
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import fastrnn
from fastrnn.layers import TimeScan
from tests.compare import assert_close

State = namedtuple("State", "total count")


def add_input(w, h, x):
    return (h + w * x,) * 2


def test_trees_keep_their_structure_and_only_floats_get_gradients():
    def step(params, state, x):
        total = state.total + params["gain"] * x["value"] * x["is_valid"] * params["repeats"]
        return State(total, state.count + x["weight"]), {"ratio": [total * 2, None]}

    params, carry = {"gain": 0.5, "repeats": 3, "unused": np.ones(2)}, State(np.zeros(1), np.zeros(1))
    xs = {"value": np.array([[1.0], [2.0]]), "is_valid": np.array([[True], [False]]), "weight": np.array([[4], [5]])}
    (state, ys), vjp = fastrnn.scan_vjp(step, params, carry, xs)
    assert (state.total, state.count, ys["ratio"][0].tolist(), ys["ratio"][1]) == (1.5, 9, [[3], [3]], None)
    dparams, dstate, dxs = vjp(State([1.0], None), None)
    assert (dparams["gain"], dparams["repeats"], dparams["unused"].tolist()) == (3, None, [0, 0])
    assert (dstate, dxs["value"].tolist(), dxs["is_valid"], dxs["weight"]) == ((1, 0), [[1.5], [0]], None, None)


def test_a_decoder_needs_only_a_length():
    assert fastrnn.scan(lambda _, h, x: (2 * h, h), None, 1.0, length=4, strict=True)[1].tolist() == [1, 2, 4, 8]


@pytest.mark.parametrize(("N", "T"), [(3, 0), (0, 4)])
def test_an_empty_pass_returns_the_carry_and_zero_gradients(N, T):
    (h, ys), vjp = fastrnn.scan_vjp(add_input, np.ones(2), np.full((N, 2), 7.0), np.ones((T, N, 2)))
    dw, dh, dxs = vjp(np.full((N, 2), 3.0), ys)
    assert (h.tolist(), dh.tolist(), dw.tolist()) == ([[7, 7]] * N, [[3, 3]] * N, [0, 0])
    assert ys.shape == dxs.shape == (T, N, 2)


def test_backward_does_not_depend_on_the_callers_inputs_or_results():
    h0, xs = np.ones((1, 1)), np.ones((3, 1, 1))
    (h, ys), vjp = fastrnn.scan_vjp(lambda w, h, x: (w * h * x,) * 2, 2.0, h0, xs)
    for array in h0, xs, h, ys:
        array[...] = 0
    assert [vjp(np.ones((1, 1)), None)[0] for _ in range(2)] == [12, 12]


def test_an_output_without_a_gradient_adds_no_nan():
    _, vjp = fastrnn.scan_vjp(lambda w, h, x: (h + w * x, np.sqrt(h + w * x)), 1.0, 0.0, np.array([0.0, 1, 1]))
    assert vjp(1.0, None)[0] == 2


def test_large_integer_inputs_are_not_rounded():
    times = 1_700_000_000 + 10 * np.arange(4)
    with pytest.warns(RuntimeWarning, match="float32 cannot hold exactly"):
        assert (
            fastrnn.scan(lambda _, h, x: (h + (x[1] - x[0]), None), None, np.float32(0), (times[:-1], times[1:]))[0]
            == 30
        )


def test_the_plain_loop_does_not_read_padding():
    ids = np.array([[1, 0], [1, 999]])
    with pytest.warns(RuntimeWarning, match="indexes with an array"):
        total, _ = fastrnn.scan(lambda E, h, x: (h + E[x], None), np.eye(2), np.zeros((2, 2)), ids, lengths=[2, 1])
    assert total.tolist() == [[0, 2], [1, 0]]


def test_gradients_of_two_parameters_are_separate_arrays():
    _, vjp = fastrnn.scan_vjp(lambda b, h, x: (h + (b[0] + b[1]), None), (np.ones(2),) * 2, np.ones(2), length=3)
    first, second = vjp(np.ones(2), None)[0]
    first += 1
    assert (first.tolist(), second.tolist()) == ([4, 4], [3, 3])


@pytest.mark.parametrize(
    ("function", "x", "value", "slope"),
    [
        (lambda x: 1 / (1 + np.exp(-x)), -1000, 0, 0),
        (lambda x: np.log(1 + np.exp(x)), 1000, 1000, 1),
        (lambda x: np.logaddexp(x, x), -np.inf, -np.inf, 1),
        (lambda x: np.where(x > 0, np.sqrt(x + 1), x), -0.75, -0.75, 1),
        (lambda x: np.maximum(x, 0), 0, 0, 0),
        (lambda x: np.maximum(x, 3 * x - 2), 1, 1, 2),
        (lambda x: np.minimum(x, np.nan), 1, np.nan, 1),
        (lambda x: np.clip(x, -1, 1), 1, 1, 1),
        (abs, 0, 0, 0),
        (lambda x: np.linalg.norm(x) + x.std() + 0 * x, 0, 0, 0),
        (lambda x: x**2.5, 0, 0, 0),
    ],
)
def test_values_and_gradients_at_extremes_and_ties(function, x, value, slope):
    (_, ys), vjp = fastrnn.scan_vjp(lambda _, h, x: (h, function(x)), None, None, np.full((1, 1), x, float))
    np.testing.assert_array_equal([ys.item(), vjp(None, np.ones((1, 1)))[2].item()], [value, slope])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("function", "units"), [(np.log, 2), (np.log1p, 6), (np.expm1, 6)])
def test_the_logarithms_are_within_their_stated_errors(function, units, dtype):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("this CPU has no wider float to compare with")
    limits = np.finfo(dtype)
    sizes = np.geomspace(4 * limits.tiny, 80 if function is np.expm1 else limits.max / 2, 50_000)
    x = np.concatenate([sizes, -sizes, np.linspace(-2, 4, 100_001), [0, -1, np.inf, -np.inf, np.nan]]).astype(dtype)
    actual = fastrnn.scan(lambda _, h, x: (h, function(x)), None, None, x[None], strict=True)[1][0]
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.longdouble))
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~is_finite], exact[~is_finite])
    assert (
        np.max(np.abs(actual[is_finite] - exact[is_finite]) / np.spacing(np.abs(exact[is_finite]).astype(dtype)))
        <= units
    )


def test_power_has_numpys_special_cases_and_its_stated_error():
    special = [0, 1, -1, 2, -3, 0.5, -0.25, np.inf, -np.inf, np.nan]
    a, b = np.concatenate(
        [np.reshape(np.meshgrid(special, special), (2, -1)), np.random.default_rng(0).uniform(0, 9, (2, 9999))], 1
    )
    a, b = a.astype(np.float32), b.astype(np.float32)
    actual = fastrnn.scan(lambda _, h, x: (h, x[0] ** x[1]), None, None, (a[None], b[None]), strict=True)[1][0]
    with np.errstate(all="ignore"):
        exact, units = a.astype(np.float64) ** b, np.nan_to_num(6 + 3 * np.abs(b * np.log(np.abs(a))), posinf=0)
        is_close = np.abs(actual - exact) <= units * np.spacing(np.abs(exact).astype(np.float32))
    np.testing.assert_array_equal(actual[~is_close], exact[~is_close])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"length": 4}, ValueError, r"step counts \[3, 4\]"),
        ({"xs": None}, ValueError, r"step counts \[\]"),
        ({"xs": 1.0}, ValueError, "expected a time axis"),
        ({"lengths": [1, 4]}, ValueError, "expected 0 to T = 3"),
        ({"resets": np.zeros((2, 3))}, ValueError, r"expected \(3, 2\)"),
        ({"threads": 0}, ValueError, "threads is 0"),
        ({"carry": "text"}, TypeError, "carry has dtype"),
        ({"params": SimpleNamespace(w=np.ones(1))}, TypeError, "params holds a SimpleNamespace"),
        ({"revers": True}, TypeError, "revers"),
        ({"step": lambda w, h, x: h}, ValueError, r"returned one value; expected \(carry, y\)"),
        ({"step": lambda w, h, x: ((h, h), h), "carry": [np.ones((2, 1))]}, ValueError, "structure"),
        ({"step": lambda w, h, x: (h @ np.ones((5, 5)), h)}, ValueError, "matmul"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"step": add_input, "params": 1.0, "carry": np.ones((2, 1)), "xs": np.ones((3, 2, 1))}
    with pytest.raises(error, match=message):
        fastrnn.scan(**arguments | changes)


def test_a_stateful_layer_continues_and_can_be_copied():
    layer, xs = TimeScan(add_input, np.ones(1, np.float32), np.ones(1), stateful=True), np.ones((2, 3, 1))
    assert layer.forward(xs)[0].ravel().tolist() == [2, 3, 4]
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer:
        assert twin.infer(xs)[1].ravel().tolist() == [5, 6, 7]
    assert layer.backward(np.ones((2, 3, 1)), need_dx=False) is None
    assert (layer.grads[0].tolist(), layer.dstate.tolist(), layer.state.dtype) == ([12], [[3], [3]], np.float32)
    with pytest.raises(ValueError, match=r"state has shape \(2, 1\); expected \(5, 1\)"):
        layer.forward(np.ones((5, 3, 1)))
    layer.reset_state()
    assert layer.forward(np.ones((5, 1, 1))).ravel().tolist() == [2] * 5


@pytest.mark.parametrize("row_shape", [(), (2,), (2, 3)])
@pytest.mark.parametrize(
    ("reverse", "expected_ys", "expected_dxs"), [(False, [6, 7, 6], [2, 1, 1]), (True, [7, 6, 6], [1, 2, 1])]
)
def test_a_reset_restores_the_initial_state_of_a_layer(row_shape, reverse, expected_ys, expected_dxs):
    layer = TimeScan(add_input, np.ones(()), np.full(row_shape, 5.0), reverse=reverse)
    xs, resets = np.ones((2, 3, *row_shape)), [[0, 0, 1], [0, 0, 0]]
    ys = layer.forward(xs, resets=resets)
    assert (expected_ys == ys[0].T).all() and (ys[1].max(), ys.shape) == (8, xs.shape)
    assert (layer.infer(xs, resets=resets) == ys).all()
    assert (expected_dxs == layer.backward(xs)[0].T).all()
    assert layer.backward(xs, need_dx=False) is None


def test_explain_shows_the_graph_the_assembly_and_the_reason():
    def run_two_scans():
        fastrnn.scan(add_input, 1.5, np.ones(40), np.ones((3, 40)))
        with pytest.warns(RuntimeWarning):
            fastrnn.scan(lambda _, h, x: (np.sort(h), None), None, np.ones(2), length=1)

    fused, plain = fastrnn.explain(run_two_scans).loops
    assert "multiply(" in fused.format_graph() and "routine" in fused.format_assembly()
    assert str(plain).startswith("<lambda>: not fused: ") and str(plain).endswith("numpy.sort is not supported")


@pytest.mark.parametrize("last_only", [False, True])
def test_a_frozen_layer_streams_with_the_parameters_that_it_had(last_only):
    def step(params, state, x):
        total = np.tanh(state.total @ params[0].T + x["value"] * x["is_valid"]) + params[1]
        return State(total, state.count + 1), {"y": total * state.count[:, None]}

    rng = np.random.default_rng(0)
    params, initial_state = (rng.normal(size=(3, 3)), rng.normal(size=(2, 3))), State(np.ones(3), 2.0)
    xs = {"value": rng.normal(size=(2, 6, 3)), "is_valid": rng.random((2, 6, 1)) < 0.7}
    whole, layer = (
        TimeScan(step, params, initial_state),
        TimeScan(step, params, initial_state, True, last_only=last_only),
    )
    expected = whole.infer(xs)["y"]

    def select_steps(index):
        return {name: x[:, index] for name, x in xs.items()}

    layer.infer(select_steps(slice(1)))
    stream = layer.frozen()
    params[0][...] = params[1][...] = 0
    ys, state = [stream.step(select_steps(t))["y"] for t in (1, 2)], stream.state
    duplicate = copy.copy(stream)
    ys += [stream.infer(select_steps(slice(3, 4)))["y"][:, 0], *(stream.step(select_steps(t))["y"] for t in (4, 5))]
    assert_close(np.stack(ys, 1), expected[:, 1:])
    assert_close(stream.state.total, whole.state.total)
    stream.set_state(state)
    for source in stream, duplicate:
        assert_close(source.step(select_steps(3))["y"], expected[:, 3])
    stream.reset_state()
    assert stream.state is None
    assert_close(stream.step(select_steps(0))["y"], expected[:, 0])


def test_a_stream_rejects_a_reversed_layer_and_another_batch_size():
    with pytest.raises(ValueError, match="reverse=True"):
        TimeScan(add_input, np.ones(1), np.ones(1), reverse=True).frozen()
    stream = TimeScan(add_input, np.ones(1), np.ones(1)).frozen()
    stream.step(np.ones((1, 1)))
    with pytest.raises(ValueError, match=r"state has shape \(1, 1\); expected \(2, 1\)"):
        stream.step(np.ones((2, 1)))
    assert pickle.loads(pickle.dumps(stream)).step([[1.0]]) == stream.step([[1.0]]) == 3


def test_a_layer_validates_the_arrays_that_receive_its_gradients():
    layer, xs = TimeScan(add_input, np.ones(2), np.ones(2)), np.ones((1, 1, 2))
    layer.forward(xs)
    layer.grads[0] = np.zeros(2, np.float32)
    layer.backward(xs)
    assert layer.grads[0].tolist() == [1, 1]
    layer.grads[0] = np.zeros(1)
    with pytest.raises(ValueError, match="broadcast"):
        layer.backward(xs)


def test_a_profile_lists_each_layer_and_each_step():
    layers, xs = [TimeScan(add_input, np.ones(1), np.ones(1)) for _ in range(2)], np.ones((2, 3, 1))
    with fastrnn.profile() as profile:
        for layer in layers:
            layer.backward(layer.forward(xs))
        fastrnn.scan(add_input, 1.0, np.ones((3, 1)), xs)
    names = [(layer.name, layer.steps) for layer in profile.layers]
    assert names == [("TimeScan", 3), ("TimeScan #2", 3), ("add_input", 2)]
    assert [*profile.other] == ["checks and allocation"]
