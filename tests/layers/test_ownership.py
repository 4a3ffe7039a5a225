"""`backward` does not depend on arrays that the caller changed, and assignments to `params` and `grads` take effect."""

import copy

import numpy as np
import pytest

from fastrnn import gradient_reach, layers
from fastrnn.layers.losses import MAX_COPIED_SCORES, MaskedL1Loss, TimeIdentifyWithLoss
from tests.compare import assert_close


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def draw_labels(V, *shape):
    return np.random.default_rng(0).integers(0, V, shape)


CASES = {
    "affine": lambda: (layers.TimeAffine(draw(3, 2), draw(2)), [draw(4, 5, 3)]),
    "affine, pooled": lambda: (layers.TimeAffine(draw(300, 2), draw(2)), [draw(300, 300)]),
    "embedding": lambda: (layers.TimeEmbedding(draw(6, 2)), [draw_labels(6, 4, 5)]),
    "dropout": lambda: (layers.TimeDropout(), [draw(4, 5, 3)]),
    "softmax": lambda: (layers.TimeSoftmaxWithLoss(), [draw(4, 5, 3), draw_labels(3, 4, 5)]),
    "sigmoid": lambda: (layers.TimeSigmoidWithLoss(), [draw(4, 5), draw_labels(2, 4, 5)]),
    "squared error": lambda: (TimeIdentifyWithLoss(), [draw(4, 5), draw(5, 4).T]),
    "absolute error": lambda: (MaskedL1Loss(), [draw(4, 5), draw(5, 4).T, draw_labels(2, 4, 5)]),
}


@pytest.mark.parametrize("name", CASES)
def test_backward_ignores_changes_to_inputs_and_outputs(name):
    results = []
    for overwrite in False, True:
        np.random.seed(0)
        layer, inputs = CASES[name]()
        arrays = [*inputs, output := layer.forward(*inputs)]
        for _ in range(2):
            for array in arrays:
                if overwrite and isinstance(array, np.ndarray):
                    array[...] = 0
            arrays.append(layer.backward(draw(*output.shape) if np.ndim(output) else 1))
            results.append(copy.deepcopy([arrays[-1], *layer.grads]))
    for result in results[1:]:
        np.testing.assert_equal(result, results[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("columns", [(1, 2), (1, 17), (-1, -2)], ids=str)
def test_a_repeated_large_softmax_backward_detects_changed_scores(columns, dtype):
    xs, ts = draw(2, 40, 1003).astype(dtype), np.zeros((2, 40), int)
    assert xs.size > MAX_COPIED_SCORES
    layer = layers.TimeSoftmaxWithLoss()
    layer.forward(xs, ts)
    expected = layer.backward()
    ts[...] = 1
    np.testing.assert_equal(layer.backward(), expected)

    layer.forward(xs, 0 * ts)
    xs[1, 7, columns] = xs[1, 7, columns[::-1]]  # this leaves the loss unchanged
    np.testing.assert_equal(layer.backward(), expected)
    with pytest.raises(RuntimeError, match="xs was modified after forward"):
        layer.backward()


def assign_item(layer, name, arrays):
    for index, array in enumerate(arrays):
        getattr(layer, name)[index] = array


def assign_to_directions(layer, name, arrays):
    assign_item(layer.forward_lstm, name, arrays[:3])
    setattr(layer.backward_lstm, name, arrays[3:])


@pytest.mark.parametrize("assign", [assign_item, setattr, assign_to_directions])
def test_bidirectional_layer_uses_assigned_params_and_grads(assign):
    params = [draw(2, *shape)[direction] for direction in range(2) for shape in [(3, 8), (2, 8), (8,)]]
    grads, xs = [np.zeros_like(param) for param in params], draw(4, 5, 3)
    layer, expected = layers.TimeBiLSTM(*map(np.zeros_like, params)), layers.TimeBiLSTM(*params)
    layer.backward(layer.forward(xs))
    assign(layer, "params", list(params))
    assign(layer, "grads", list(grads))
    assert_close(*(gradient_reach(copy.deepcopy(one), xs).layers[1].norms for one in (layer, expected)))
    assert_close(layer.backward(layer.forward(xs)), expected.backward(expected.forward(xs)))
    np.testing.assert_equal(grads, expected.grads)
    assert list(map(id, layer.params + layer.grads)) == list(map(id, params + grads))


def test_bidirectional_layer_rejects_an_assignment_before_changing_state():
    layer = layers.TimeBiLSTM(*[draw(3, 8), draw(2, 8), draw(8)] * 2, stateful=True)
    layer.params[5] = draw(4)
    with pytest.raises(ValueError, match=r"params\[5\] has shape \(4,\); expected \(8,\)"):
        layer.forward(draw(4, 5, 3))
    assert layer.forward_lstm.h is None
