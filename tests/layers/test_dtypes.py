"""Arrays in non-native byte order, or of mixed types, give the results of their converted copies."""

import numpy as np
import pytest

from fastrnn import layers
from fastrnn.layers.losses import MaskedL1Loss, TimeIdentifyWithLoss

LSTM_SHAPES = [(3, 8), (2, 8), (8,)]
# The class, and the shapes of its weights and of its float inputs. An array is passed as it is.
LABELS = np.arange(20).reshape(4, 5) % 3
CASES = {
    "affine": (layers.TimeAffine, [(3, 2), (2,)], [(4, 5, 3)]),
    "embedding": (layers.TimeEmbedding, [(3, 2)], [LABELS]),
    "dropout": (layers.TimeDropout, [], [(4, 5, 3)]),
    "softmax": (layers.TimeSoftmaxWithLoss, [], [(4, 5, 3), LABELS]),
    "sigmoid": (layers.TimeSigmoidWithLoss, [], [(4, 5), LABELS % 2]),
    "squared error": (TimeIdentifyWithLoss, [], [(4, 5)] * 2),
    "absolute error": (MaskedL1Loss, [], [(4, 5)] * 3),
    "lstm": (layers.TimeLSTM, LSTM_SHAPES, [(4, 5, 3), np.arange(4) + 2, LABELS % 2]),
    "lstm step": (layers.LSTM, LSTM_SHAPES, [(4, 3), (4, 2), (4, 2)]),
    "bidirectional": (layers.TimeBiLSTM, LSTM_SHAPES * 2, [(4, 5, 3)]),
}


def swap_byte_order(array):
    return array.astype(array.dtype.newbyteorder())


def run_layer(name, dtype, convert_weights=list, convert_input=np.asarray):
    """Two passes, with an in-place change of the weights between them."""
    rng = np.random.default_rng(0)
    np.random.seed(0)

    def draw(shape):
        return rng.standard_normal(shape).astype(dtype) if isinstance(shape, tuple) else shape

    layer_type, weight_shapes, input_shapes = CASES[name]
    weights = convert_weights([draw(shape) for shape in weight_shapes])
    layer, results = layer_type(*weights), []
    for _ in range(2):
        output = layer.forward(*(convert_input(draw(shape)) for shape in input_shapes))
        outputs = output if isinstance(output, tuple) else (output,)
        gradient = layer.backward(*(convert_input(draw(part.shape)) for part in outputs if np.ndim(part)))
        results += [*outputs, *(gradient if isinstance(gradient, tuple) else [gradient]), *map(np.copy, layer.grads)]
        for weight in weights:
            weight *= 0.5
    return results


def assert_identical(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_inputs_and_gradients_in_non_native_byte_order(name, dtype):
    assert_identical(run_layer(name, dtype, convert_input=swap_byte_order), run_layer(name, dtype))


@pytest.mark.parametrize(
    "convert_weights",
    [lambda weights: list(map(swap_byte_order, weights)), lambda weights: [weights[0], *map(np.float64, weights[1:])]],
    ids=["byte order", "mixed types"],
)
@pytest.mark.parametrize("name", ["affine", "embedding", "lstm", "lstm step"])
def test_weights_are_converted_to_the_type_of_the_first(name, convert_weights):
    assert_identical(run_layer(name, np.float32, convert_weights), run_layer(name, np.float32))


@pytest.mark.parametrize("name", ["embedding", "softmax"])
def test_ids_and_labels_may_be_integer_valued_floats(name):
    assert_identical(run_layer(name, np.float64, convert_input=np.float64), run_layer(name, np.float64))


@pytest.mark.parametrize("value", [0.5, np.nan, np.inf, 1e30])
def test_other_float_ids_are_rejected(value):
    with pytest.raises(TypeError, match=r"xs holds .*; expected integers"):
        layers.TimeEmbedding(np.ones((3, 2))).forward([[1, value]])
