import numpy as np
import pytest

from tests.compare import assert_close


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_tolerance_is_relative_to_the_largest_element(dtype, tolerance):
    expected = np.array([[1000.0, 0.0], [1.0, -2.0]])
    actual = expected.astype(dtype)
    actual[0, 1] = 900 * tolerance
    assert_close(actual, expected)
    actual[0, 1] = 1100 * tolerance
    with pytest.raises(AssertionError, match=r"dx: 1 of 4 .* at \(0, 1\)"):
        assert_close(actual, expected, "dx")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([1.0, np.nan], [1.0, 2.0]),
        ([1.0, 2.0], [1.0, np.nan]),
        ([1.0, np.inf], [1.0, 2.0]),
        ([1.0, -np.inf], [1.0, np.inf]),
        ([5.0, np.inf], [1.0, np.inf]),
        ([5.0, np.nan], [1.0, np.nan]),
        ([0.0, 0.0], [1e-30, 2e-30]),
        ([1e-30], [0.0]),
        ([[1.0]], [1.0]),
        ([1, 2], [1.0, 2.0]),
        (1.0, 2.0),
        (None, [1.0]),
        (np.nan, None),
    ],
)
def test_rejects_mismatched_values(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected)


@pytest.mark.parametrize("value", [[1.0, np.nan, -np.inf], [0.0], np.zeros((0, 3)), 2.5, None])
def test_accepts_equal_values(value):
    assert_close(value, value)


def test_explicit_tolerance_overrides_the_default():
    assert_close([1.001], [1.0], tolerance=1e-2)
    with pytest.raises(AssertionError):
        assert_close(np.float32([1.000001]), [1.0], tolerance=0)
