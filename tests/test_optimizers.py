import copy
import pickle

import numpy as np
import pytest

from fastrnn import optimizers
from fastrnn.optimizers.aliasing import has_aliased_params
from reference import optimizers as reference
from tests.compare import assert_close
from tests.guards import Guards

NAMES = ["SGD", "Momentum", "Nesterov", "AdaGrad", "RMSprop", "Adam"]


def draw_arrays_in_varied_layouts(rng, dtype):
    def draw(*shape):
        return rng.standard_normal(shape).astype(dtype)

    return [draw(), draw(0, 3), draw(15), draw(17, 5).T, draw(6, 9)[::-2, 1:], draw(2, 3, 4), draw(70_001)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in NAMES), ("Adam", {"weight_decay": 0.5})])
def test_matches_reference_in_any_layout(name, settings, dtype):
    rng = np.random.default_rng(0)
    params = draw_arrays_in_varied_layouts(rng, dtype)
    expected = [param.astype(np.float64) for param in params]
    grads = [np.zeros(param.shape, dtype) for param in params]
    optimizer, reference_optimizer = getattr(optimizers, name)(**settings), getattr(reference, name)(**settings)
    for step in range(5):
        if step == 3:
            optimizer.lr = reference_optimizer.lr = 0.1
            grads = [np.zeros_like(param, np.float64) for param in params]
        for grad in grads:
            grad[...] = rng.standard_normal(grad.shape)
        optimizer.update(params, grads)
        reference_optimizer.update(expected, [grad.astype(np.float64) for grad in grads])
    for param, value in zip(params, expected, strict=True):
        assert_close(param, value)


@pytest.mark.parametrize("size", [1, 15, 16, 17])
def test_update_does_not_write_out_of_bounds(size):
    guards = Guards()
    param, grad = guards.allocate_array((size,), np.float32), guards.allocate_array((size,), np.float32)
    param[:], grad[:] = 1, 5
    optimizers.clip_grads([grad], 1)
    optimizers.Adam().update([param], [grad])
    guards.check()
    assert_close(param, np.full(size, 0.999))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 3e38])
def test_a_step_that_is_not_finite_changes_nothing(name, invalid_value):
    params = [np.ones(3), np.ones(40, np.float32)]
    grads = [np.ones_like(param) for param in params]
    optimizer = getattr(optimizers, name)(lr=10)
    optimizer.update(params, grads)
    expected, optimizer_copy = copy.deepcopy(params), copy.deepcopy(optimizer)
    grads[1][-1] = invalid_value
    with pytest.raises(FloatingPointError, match=r"\[1\] .* in update 2"):
        optimizer.update(params, grads)
    grads[1][-1] = 1
    optimizer.update(params, grads)
    optimizer_copy.update(expected, grads)
    np.testing.assert_equal(params, expected)


def test_an_unpickled_optimizer_resumes_from_its_state():
    params, grads, optimizer = [np.ones(4)], [np.arange(4.0)], optimizers.Adam()
    optimizer.update(params, grads)
    other_params, other = pickle.loads(pickle.dumps((params, optimizer)))
    optimizer.update(params, grads)
    other.update(other_params, grads)
    np.testing.assert_equal(other_params, params)


@pytest.mark.parametrize(
    ("params", "grads", "message"),
    [
        ([np.ones(2)], [], "grads has 0 arrays; expected 1"),
        ([np.ones(2)], [np.ones(3)], r"grads\[0\] has shape \(3,\); expected \(2,\)"),
        ([np.ones(2, int)], [np.ones(2)], r"params\[0\] is a int64 array"),
        ([np.broadcast_to(1.0, 2)], [np.ones(2)], "read-only"),
        ([np.ones(3)], [np.ones(3)], "as in the first update"),
    ],
)
def test_invalid_arguments_are_rejected(params, grads, message):
    optimizer = optimizers.Momentum()
    optimizer.update([np.ones(2)], [np.ones(2)])
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.update(params, grads)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("max_norm", [0.5, 1e9])
def test_clipping_matches_reference(dtype, max_norm):
    grads = draw_arrays_in_varied_layouts(np.random.default_rng(1), dtype)
    expected = [grad.astype(np.float64) for grad in grads]
    optimizers.clip_grads(grads, max_norm)
    reference.clip_grads(expected, max_norm)
    for grad, value in zip(grads, expected, strict=True):
        assert_close(grad, value)


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e25), (np.float32, 5e37), (np.float64, 1e200)])
def test_clipping_a_gradient_whose_squares_overflow(dtype, size):
    grad = np.array([3 * size, 4 * size], dtype)
    optimizers.clip_grads([grad], 1)
    assert_close(grad, [0.6, 0.8])


def test_a_strided_parameter_and_its_transpose_are_both_updated():
    W = np.zeros((2, 4))[:, :2]
    optimizers.SGD(1).update([W, W.T], [np.ones((2, 2)), np.ones((2, 2))])
    assert (W == -2).all()


# From a square matrix W and a gradient G like it, to params and grads.
ALIASES = {
    "same array": lambda W, G: ([W, W], [G, G[::-1]]),
    "transpose": lambda W, G: ([W, W.T], [G, G]),
    "strided": lambda W, G: ([W[::2], W[:, ::2].T, W[::-2]], [G[::2]] * 3),
    "shifted": lambda W, G: ([W[:-1], W[1:]], [G[1:], G[:-1]]),
    "gradient is an earlier parameter": lambda W, G: ([W, G[::2]], [G.T, W[::2]]),
    "gradient overlaps its parameter": lambda W, G: ([W[1:]], [W[:-1]]),
}


@pytest.mark.parametrize("size", [6, 300])
@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in NAMES), ("Adam", {"weight_decay": 0.5})])
def test_aliased_arrays_match_the_reference(name, settings, alias, size):
    results = []
    for module in optimizers, reference:
        W, G = (np.random.default_rng(seed).uniform(1, 2, (size, size)) for seed in range(2))
        optimizer, (params, grads) = getattr(module, name)(lr=0.1, **settings), ALIASES[alias](W, G)
        for _ in range(3):
            optimizer.update(params, grads)
        module.clip_grads([*params, *grads], size)
        results.append([W, G])
    assert_close(*results)


def test_an_aliased_update_that_overflows_only_in_total_changes_nothing():
    W, optimizer = np.zeros(3, np.float32), optimizers.Momentum(lr=1)
    with pytest.raises(FloatingPointError, match=r"params\[1\] would overflow in update 1"):
        optimizer.update([W, W], [np.full(3, 2e38, np.float32)] * 2)
    optimizer.update([W, W], [np.ones(3, np.float32)] * 2)
    assert (W == -2).all()


def test_interleaved_parameters_are_not_aliased():
    W, G = np.zeros((4, 6)), np.zeros((4, 3))
    assert not has_aliased_params([W[:, :3], W[:, 3:]], [G, G])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_non_native_byte_order_gives_the_same_bits(dtype):
    results = []
    for byte_order in "<>":
        param, grad = np.random.default_rng(0).standard_normal((2, 20)).astype(np.dtype(dtype).newbyteorder(byte_order))
        optimizers.clip_grads([grad], 2 * np.linalg.norm(grad))
        optimizers.Adam().update([param], [grad])
        optimizers.clip_grads([grad], 1)
        assert_close(np.linalg.norm(grad.astype(dtype)), 1, tolerance=2e-6)
        results.append(param)
    np.testing.assert_equal(*results)
