import numpy as np
import pytest

from reference import stack
from tests.compare import assert_close
from tests.reference.problems import LENGTHS, VARIANTS, D, H, T, draw_stack

torch = pytest.importorskip("torch")

# The reference's gate index for each of PyTorch's gates.
GATE_ORDER = {"rnn_tanh": [0], "rnn_relu": [0], "lstm": [2, 0, 1, 3], "gru_reset_after": [1, 0, 2]}
NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def convert_to_state_dict(cell, layers):
    columns = np.concatenate([gate * H + np.arange(H) for gate in GATE_ORDER[cell]])
    return {
        f"{name}_l{k}{suffix}": (array if name == "weight_hr" else array[..., columns]).T
        for k, directions in enumerate(layers)
        for suffix, weights in zip(("", "_reverse"), directions, strict=False)
        for name, array in zip(NAMES, weights, strict=True)
        if array is not None
    }


def build_module(cell, P, **options):
    if cell == "lstm":
        return torch.nn.LSTM(D, H, proj_size=0 if P == H else P, **options)
    if cell == "gru_reset_after":
        return torch.nn.GRU(D, H, **options)
    return torch.nn.RNN(D, H, nonlinearity=cell.removeprefix("rnn_"), **options)


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["dense", "packed"])
@pytest.mark.parametrize(("depth", "directions", "bias"), [(1, 1, True), (2, 1, False), (3, 2, True)])
@pytest.mark.parametrize(("cell", "P"), [variant for variant in VARIANTS if variant[0] in GATE_ORDER])
def test_outputs_and_gradients_match_pytorch(cell, P, depth, directions, bias, lengths):
    rng = np.random.default_rng(0)
    layers, inputs, cotangents = draw_stack(rng, cell, P, depth, directions, ("bx", "bh") if bias else ())
    *outputs, tape = stack.forward(cell, layers, *inputs, lengths=lengths)
    dx, dweights, dh0, dc0 = stack.backward(tape, *cotangents)

    module = build_module(
        cell, P, num_layers=depth, bidirectional=directions == 2, bias=bias, batch_first=True
    ).double()
    module.load_state_dict({name: torch.tensor(array) for name, array in convert_to_state_dict(cell, layers).items()})
    x, *state = leaves = [torch.tensor(array, requires_grad=True) for array in inputs if array is not None]
    if lengths is not None:
        x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    y, final = module(x, tuple(state) if cell == "lstm" else state[0])
    if lengths is not None:
        y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True, total_length=T)
    expected = [y, *final] if cell == "lstm" else [y, final]
    torch.autograd.backward(expected, [torch.tensor(d) for d in cotangents if d is not None])

    for name, actual, tensor in zip(("y", "h", "c"), outputs, expected, strict=False):
        assert_close(actual, tensor.detach().numpy(), name)
    for name, actual, leaf in zip(("dx", "dh0", "dc0"), (dx, dh0, dc0), leaves, strict=False):
        assert_close(actual, leaf.grad.numpy(), name)
    for name, actual in convert_to_state_dict(cell, dweights).items():
        assert_close(actual, module.get_parameter(name).grad.numpy(), name)
