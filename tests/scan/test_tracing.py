"""Steps as people write them: each gives the plain loop's results, compiled or not."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

import fastrnn
from fastrnn.graph.pipeline import MAX_OPERATION_COUNT
from tests.compare import assert_close

RNG = np.random.default_rng(0)
W, H0, XS = RNG.normal(size=(6, 6)) / 3, RNG.normal(size=(4, 6)), RNG.normal(size=(5, 4, 6))
call_count = 0


def run_loop(step, params=W, carry=H0, xs=XS):
    carry, ys = carry.copy(), []
    for x in xs:
        carry, y = step(params, carry, x)
        ys.append(np.array(y))
    return carry, np.stack(ys)


def make_step(expression):
    return lambda W, h, x: (np.tanh(h + x), expression(W, h, x))


def assert_same_results(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def update_in_place(W, h, x):
    a, b = np.zeros_like(h), np.zeros_like(h)
    a += x
    b += h
    first, second = np.split(a * b, 2, 1)
    first += 1
    return first * second


def diffuse(W, h, x):
    for _ in range(12):
        h = h + 0.1 * (np.hstack([h[:, 1:], h[:, :1]]) + np.hstack([h[:, -1:], h[:, :-1]]) - 2 * h)
    return h


SUPPORTED = {
    "in place": update_in_place,
    "nested shifts": diffuse,
    "equal to the maximum": lambda W, h, x: (h * W[0] + x == (h * W[0] + x).max(1, keepdims=True)) * (h * W[0]),
    "dot": lambda W, h, x: np.dot(h, W.T) + h.dot(W[0])[:, None] + (W @ W)[1],
    "powers": lambda W, h, x: h**3 + abs(h) ** 0.5 + (1 + h * h) ** -2 + 2**x + np.square(x) + np.reciprocal(3 + h),
    "negative base": lambda W, h, x: np.power(h, np.float64(3)) + np.power(h, np.array(0.0)),
    "logic": lambda W, h, x: ((h > 0) & ~(x <= 0.1) | (h == x)).astype(np.float32) + np.sign(x) * (h != 0),
    "statistics": lambda W, h, x: h.var(1, ddof=1) + np.std(x, axis=-1) + np.min(h, 1) + np.linalg.norm(x, axis=1),
    "reshape": lambda W, h, x: h.reshape(len(h), 2, 3)[:, 1] * x.reshape(-1, 3, 2)[..., 0],
    "stack": lambda W, h, x: np.stack([h, x], axis=1) * np.expand_dims(W[0], 0),
    "reversed columns": lambda W, h, x: h[:, ::-1] * W[::2].sum(0) + np.concatenate([x[:, -1:], h[:, :-1]], 1),
    "fills": lambda W, h, x: np.concatenate([np.zeros_like(h), np.full_like(x, 0.3), np.ones((4, 2))], -1),
    "constant output": lambda W, h, x: W[:4] * 2,
    "captured rows": lambda W, h, x: h * H0 + np.arange(4)[:, None],
    "clip": lambda W, h, x: np.clip(h, -0.2, None) + x.clip(max=W[0]) + np.logaddexp(0, h) + np.maximum(0, x),
    "input itself": lambda W, h, x: x,
}
UNSUPPORTED = {
    "mean over axis 0": (lambda W, h, x: h - h.mean(0), "mixes or moves the rows"),
    "total": (lambda W, h, x: h.sum(), "mixes or moves the rows"),
    "row": (lambda W, h, x: h * x[0], "mixes or moves the rows"),
    "rows reversed": (lambda W, h, x: h[::-1], "mixes or moves the rows"),
    "left product": (lambda W, h, x: W[:4, :4] @ h, "mixes or moves the rows"),
    "row sums as columns": (lambda W, h, x: h[:, :4] + x.sum(1), "mixes or moves the rows"),
    "outer product": (lambda W, h, x: h[:, None] * x[:, :, None], "a row can only be a vector"),
    "branch": (lambda W, h, x: h if h.max(1) is None or W[0, 0] > 0 else x, "needs the values"),
    "function": (lambda W, h, x: np.sin(h), "sin is not supported"),
    "array function": (lambda W, h, x: np.cumsum(h, 1), "numpy.cumsum is not supported"),
    "type test": (lambda W, h, x: h if isinstance(h, np.ndarray) else x, "tests whether a value is an array"),
    "large integers": (lambda W, h, x: h * 0 + np.array([2**60]), "cannot hold exactly"),
    "method": (lambda W, h, x: h.round(), "AttributeError"),
    "rounding": (lambda W, h, x: h.astype(np.float32), "converts float64 to float32"),
    "boolean sum": (lambda W, h, x: ((h > 0) + (x > 0)) * 1.0, "applies add to booleans"),
    "too large": (lambda W, h, x: sum([h] * MAX_OPERATION_COUNT), "more than 1000 operations"),
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_supported_expression_is_compiled(name):
    step = make_step(SUPPORTED[name])
    assert_same_results(fastrnn.scan(step, W, H0, XS, strict=True), run_loop(step))


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_expression_runs_as_a_plain_loop(name):
    step, reason = make_step(UNSUPPORTED[name][0]), UNSUPPORTED[name][1]
    with pytest.warns(RuntimeWarning, match=rf"test_tracing.py:\d+: .*{reason}"):
        assert_same_results(fastrnn.scan(step, W, H0, XS), run_loop(step))
    with pytest.raises(fastrnn.UnsupportedStepError, match=reason):
        fastrnn.scan_vjp(step, W, H0, XS)


def make_impure_steps():
    counter, log, generator, ticks = 0, [], np.random.default_rng(1), itertools.count()
    buffer, model = np.zeros(1), type("Model", (), {"get_scale": lambda self: self.scale})()
    model.scale = 1.0
    np.random.seed(2)
    random.seed(3)

    def count_nonlocally(W, h, x):
        nonlocal counter
        counter += 1
        return h if counter % 4 else x

    def count_globally(W, h, x):
        global call_count
        call_count += 1
        return h if call_count % 5 else x

    def change_attribute(W, h, x):
        model.scale *= 0.9
        return h * model.get_scale()

    @dataclasses.dataclass(slots=True)
    class Slotted:
        position: int = 0

        def count_steps(self, W, h, x):
            self.position += 1
            return h if self.position < 3 else x

    class Counter:
        total = 0

    def count_in_class(W, h, x):
        Counter.total += 1
        return h if Counter.total < 3 else x

    def change_array(W, h, x):
        buffer[0] += 1
        return h * (buffer[0] > 3)

    return {
        "assigns to counter": count_nonlocally,
        "assigns to call_count": count_globally,
        "assigns to scale": change_attribute,
        "assigns to position": Slotted().count_steps,
        "assigns to total": count_in_class,
        "changes an array in place": change_array,
        "changes a list": lambda W, h, x: log.append(h) or log[0],
        "draws random numbers": lambda W, h, x: h * generator.random(h.shape) + np.random.rand() + random.random(),
        "refers to an iterator": lambda W, h, x: h * next(ticks),
    }


@pytest.mark.parametrize("reason", make_impure_steps())
def test_a_step_with_side_effects_has_those_of_the_plain_loop(reason):
    expected, expected_draw = run_loop(make_step(make_impure_steps()[reason])), np.random.rand()
    with pytest.warns(RuntimeWarning, match=reason):
        assert_same_results(fastrnn.scan(make_step(make_impure_steps()[reason]), W, H0, XS), expected)
    assert np.random.rand() == expected_draw


def test_noise_from_a_new_generator_differs_between_steps():
    with pytest.warns(RuntimeWarning, match="calls default_rng"):
        _, ys = fastrnn.scan(make_step(lambda W, h, x: np.random.default_rng().random(h.shape)), W, H0, XS)
    assert len(np.unique(ys)) == ys.size


def test_a_caught_tracing_error_still_prevents_compilation():
    def choose_value(W, h, x):
        try:
            return np.cos(h)
        except TypeError:
            return h

    with pytest.warns(RuntimeWarning, match="cos is not supported"):
        assert_same_results(fastrnn.scan(make_step(choose_value), W, H0, XS), run_loop(make_step(choose_value)))


def test_an_in_place_change_that_an_alias_sees_is_not_compiled():
    def change_alias(W, h, x):
        a = h * 3
        view = a[:, :2]
        a += x
        return view

    with pytest.warns(RuntimeWarning, match="through another name"):
        assert_same_results(fastrnn.scan(make_step(change_alias), W, H0, XS), run_loop(make_step(change_alias)))


def test_changed_python_values_take_effect_in_the_next_call():
    settings, offset = {"scale": 0.3, "is_linear": False}, np.zeros(6)
    step = make_step(lambda W, h, x: (h if settings["is_linear"] else np.exp(h)) * settings["scale"] + offset)
    for settings["scale"], settings["is_linear"], offset[0] in (0.3, False, 0), (0.4, False, 1), (2, True, 1):
        assert_same_results(fastrnn.scan(step, W, H0, XS, strict=True), run_loop(step))


def test_an_unbatched_step_may_multiply_from_the_left():
    def step(W, h, x):
        return np.tanh(W @ h + x), h @ x + h.sum() + h[2]

    assert_same_results(fastrnn.scan(step, W, H0[0], XS[:, 0], strict=True), run_loop(step, W, H0[0], XS[:, 0]))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("last_only", [False, True])
def test_the_plain_loop_has_the_same_options(reverse, batch_first, last_only):
    resets = np.random.default_rng(1).random((5, 4)) < 0.3
    xs, resets = (XS.swapaxes(0, 1), resets.T) if batch_first else (XS, resets)
    options = {"reverse": reverse, "batch_first": batch_first, "last_only": last_only, "resets": resets}
    options["mask"] = np.random.default_rng(2).random(resets.shape) < 0.7
    expected = fastrnn.scan(make_step(lambda W, h, x: h @ W), W, H0, xs, lengths=[5, 0, 2, 4], **options)
    with pytest.warns(RuntimeWarning, match="einsum"):
        step = make_step(lambda W, h, x: np.einsum("ni,ij->nj", h, W))
        assert_same_results(fastrnn.scan(step, W, H0, xs, lengths=[5, 0, 2, 4], **options), expected)


def test_a_step_that_changes_a_large_array_runs_as_a_plain_loop():
    counts = np.zeros(1_000_000)

    def step(params, h, x):
        np.add(counts, 1, out=counts)
        return h + 1, None

    with pytest.warns(RuntimeWarning, match="changes an array in place"):
        fastrnn.scan(step, None, np.zeros(1), length=3)
    assert counts[-1] == 3
