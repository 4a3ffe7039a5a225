import numpy as np
import pytest

from fastrnn import many_to_one
from reference import many_to_one as reference
from tests.compare import assert_close


@pytest.mark.parametrize(("name", "gate_count"), [("TimeRNN", 1), ("TimeGRU", 3), ("TimeLSTM", 4)])
def test_layers_carry_their_state_and_return_every_gradient(name, gate_count):
    rng = np.random.default_rng(0)
    weights = [
        rng.standard_normal(shape) / 2 for shape in ((2, 5 * gate_count), (5, 5 * gate_count), (5 * gate_count,))
    ]
    layer, reference_layer = getattr(many_to_one, name)(*weights), getattr(reference, name)(*weights)
    for lengths in None, np.array([4, 0, 2]):
        xs, dh = rng.standard_normal((3, 4, 2)), rng.standard_normal((3, 5))
        assert_close(layer.forward(xs, lengths), reference_layer.forward(xs, lengths))
        assert_close(layer.backward(dh), reference_layer.backward(dh))
        for grad, expected in zip([layer.dh, *layer.grads], [reference_layer.dh, *reference_layer.grads], strict=True):
            assert_close(grad, expected)


@pytest.mark.parametrize("name", ["SimpleRnngen", "RnnLSTMgen"])
@pytest.mark.parametrize("D", [1, 3])
@pytest.mark.parametrize("stateful", [True, False])
def test_generate_matches_the_reference_and_resumes_from_a_state(name, D, stateful):
    start, runs = np.random.default_rng(0).standard_normal((1, 6, D)), []
    for module in many_to_one, reference:
        np.random.seed(0)
        model = getattr(module, name)(D, 7, D, stateful, dtype=np.float64)
        first, targets = model.generate(start, range(9), sample_size=4)
        state = model.get_state()
        model.generate(-start, [], sample_size=2)
        model.set_state(state)
        rest, _ = model.generate(np.reshape(first[-1], (1, 1, D)), [], sample_size=3, reset_flag=False)
        assert targets == [0, 1, 2, 3]
        assert_close(first + rest, model.generate(start, [], sample_size=7)[0])
        runs.append(first + rest)
    assert_close(*runs)


@pytest.mark.parametrize(("O", "N", "message"), [(2, 1, "output_size is 2"), (1, 2, r"expected \(1, T, 1\)")])
def test_generate_rejects_shapes_that_cannot_be_fed_back(O, N, message):
    with pytest.raises(ValueError, match=message):
        many_to_one.RnnLSTMgen(1, 4, O).generate(np.ones((N, 3, 1)), [])
