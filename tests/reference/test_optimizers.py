import math

import numpy as np
import pytest

from reference import optimizers
from tests.compare import assert_close

EPSILON = 1e-7


# The value of a parameter that starts at 0, after the gradients 3 and then 4, with lr = 1.
@pytest.mark.parametrize(
    ("optimizer", "options", "expected"),
    [
        (optimizers.SGD, {}, -7),
        (optimizers.Momentum, {"momentum": 0.5}, -3 - 5.5),
        (optimizers.Nesterov, {"momentum": 0.5}, -(0.75 + 4.5) - (1.375 + 6)),
        (optimizers.AdaGrad, {}, -3 / (3 + EPSILON) - 4 / (5 + EPSILON)),
        (optimizers.RMSprop, {"decay_rate": 0.75}, -3 / (1.5 + EPSILON) - 4 / (math.sqrt(5.6875) + EPSILON)),
        (
            optimizers.Adam,
            {"beta1": 0.5, "beta2": 0.75},
            -1.5 / (1.5 + EPSILON) - math.sqrt(0.4375) / 0.75 * 2.75 / (math.sqrt(5.6875) + EPSILON),
        ),
    ],
)
def test_two_updates_match_known_values(optimizer, options, expected):
    params, optimizer = [np.zeros(2), np.zeros((1, 1))], optimizer(lr=1, **options)
    for g in (3.0, 4.0):
        optimizer.update(params, [np.full(2, g), np.full((1, 1), -g)])
    assert_close(params[0], [expected] * 2)
    assert_close(params[1], [[-expected]])


@pytest.mark.parametrize(("max_norm", "rate"), [(1, 1 / 5.000001), (6, 1)])
def test_clipping_uses_the_joint_norm(max_norm, rate):
    grads = [np.array([3.0]), np.array([4.0])]
    optimizers.clip_grads(grads, max_norm)
    assert_close(grads, [[3 * rate], [4 * rate]])
