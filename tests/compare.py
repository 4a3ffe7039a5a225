"""Numerical comparison for all tests and benchmarks."""

import numpy as np

# The error bound, as a fraction of the largest expected element. Rounding in a sum scales with its largest terms,
# not with its result, so a bound relative to each element would fail wherever terms cancel.
TOLERANCES = {
    np.dtype(np.float32): 1e-5,  # about 80 roundings
    np.dtype(np.float64): 1e-12,  # about 4,500 roundings: the float64 reference rounds as much as the code under test
}


def assert_close(actual, expected, name="", tolerance=None):
    """Fail unless the shapes are equal, NaN and infinity match, and every other element is within the tolerance.

    The tolerance is chosen by the dtype of `actual` unless given. An expected None matches only None.
    """
    __tracebackhide__ = True
    label = name or "result"
    if actual is None or expected is None:
        if actual is not expected:
            raise AssertionError(f"{label}: got {type(actual).__name__}, expected {type(expected).__name__}")
        return
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    if actual.shape != expected.shape:
        raise AssertionError(f"{label}: shape is {actual.shape}, expected {expected.shape}")
    if tolerance is None:
        if actual.dtype not in TOLERANCES:
            raise AssertionError(f"{label}: dtype is {actual.dtype}, expected float32 or float64")
        tolerance = TOLERANCES[actual.dtype]

    error_bound = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    is_mismatch = ~np.isclose(actual.astype(np.float64), expected, rtol=0, atol=error_bound, equal_nan=True)
    if is_mismatch.any():
        with np.errstate(invalid="ignore", over="ignore"):
            error = np.where(is_mismatch, np.abs(actual - expected), 0)
        worst_index = tuple(int(i) for i in np.unravel_index(error.argmax(), error.shape))
        raise AssertionError(
            f"{label}: {is_mismatch.sum()} of {is_mismatch.size} elements are off by more than {error_bound:.3g}; "
            f"at {worst_index} got {actual[worst_index]}, expected {expected[worst_index]} "
            f"(error {error[worst_index]:.3g})"
        )


def assert_close_if_conditioned(actual, expected, name, recompute, tolerance=None):
    """As `assert_close`, but return False for an array that exceeds the tolerance and is ill-conditioned.

    That is a gradient of very few elements whose terms cancel, or a ReLU within rounding of its kink. It is recognised
    without the engine: perturbing the inputs by a few ulps moves the float64 result itself out of tolerance.
    `recompute(perturb)` gives that result with `perturb` applied to each input.
    """
    if _is_close(actual, expected, tolerance):
        return True
    rng, noise = np.random.default_rng(0), 8 * np.finfo(actual.dtype).eps

    def perturb(values):
        return None if values is None else values.astype(np.float64) * rng.uniform(1 - noise, 1 + noise, values.shape)

    perturbed_results = (recompute(perturb).astype(actual.dtype) for _ in range(20))
    if not np.isfinite(actual).all() or all(_is_close(result, expected, tolerance) for result in perturbed_results):
        assert_close(actual, expected, name, tolerance)
    return False


def _is_close(actual, expected, tolerance):
    try:
        assert_close(actual, expected, tolerance=tolerance)
    except AssertionError:
        return False
    return True
