"""`mask` through the public layers and their reference implementations."""

import numpy as np
import pytest

from fastrnn import layers, many_to_one
from reference import layers as reference_layers
from reference import many_to_one as reference_many_to_one
from tests.compare import assert_close
from tests.models import make_random_layer

XS = np.array([1, np.nan, 4, 8, np.nan]).reshape(1, 5, 1)
MASK = ~np.isnan(XS[..., 0])


def make_cumsum_layer(module):
    return module.TimeRNN(np.ones((1, 1)), np.ones((1, 1)), np.zeros(1), False, nonlinearity="relu")


@pytest.mark.parametrize("module", [layers, reference_layers])
@pytest.mark.parametrize(
    ("options", "hs", "h", "dxs"),
    [
        ({}, [1, 0, 5, 13, 0], 13, [3, 0, 2, 1, 0]),
        ({"lengths": [3]}, [1, 0, 5, 0, 0], 5, [2, 0, 1, 0, 0]),
        ({"resets": [[0, 1, 0, 0, 0]]}, [1, 0, 4, 12, 0], 12, [1, 0, 2, 1, 0]),
    ],
)
def test_a_masked_step_keeps_the_state_and_outputs_zero(module, options, hs, h, dxs):
    layer = make_cumsum_layer(module)
    assert layer.infer(XS, mask=MASK, **options).ravel().tolist() == hs
    assert layer.forward(XS, mask=MASK.astype(int).tolist(), **options).ravel().tolist() == hs
    assert layer.h.item() == h
    assert layer.backward(np.ones_like(XS)).ravel().tolist() == dxs
    assert layer.grads[2].item() == sum(dxs)


@pytest.mark.parametrize("module", [many_to_one, reference_many_to_one])
def test_a_many_to_one_layer_returns_the_last_unmasked_state(module):
    layer = module.TimeRNN(np.full((1, 1), 0.1), np.ones((1, 1)), np.zeros(1), False)
    expected = [[np.tanh(0.8 + np.tanh(0.4 + np.tanh(0.1)))]]
    assert_close(layer.infer(XS, mask=MASK), expected)
    assert_close(layer.forward(XS, mask=MASK), expected)
    np.testing.assert_array_equal(layer.backward(np.ones((1, 1)))[..., 0] > 0, MASK)


def test_both_directions_skip_masked_steps():
    params = [param for seed in range(2) for param in make_random_layer("lstm", 1, 3, np.float64, seed).params]
    layer, reference = layers.TimeBiLSTM(*params), reference_layers.TimeBiLSTM(*params)
    dhs, kept = np.random.default_rng(0).standard_normal((1, 5, 6)), MASK[0]
    actual = layer.forward(XS, mask=MASK), layer.backward(dhs)
    for sequence, expected in zip(
        actual, (reference.forward(XS[:, kept]), reference.backward(dhs[:, kept])), strict=True
    ):
        assert_close(sequence[:, kept], expected)
        assert not sequence[:, ~kept].any()
    for pair in zip(layer.grads, reference.grads, strict=True):
        assert_close(*pair)


def test_a_mask_of_the_wrong_shape_is_rejected():
    with pytest.raises(ValueError, match=r"mask has shape \(5, 1\); expected \(1, 5\)"):
        make_cumsum_layer(layers).forward(XS, mask=MASK.T)
