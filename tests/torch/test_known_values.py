"""Results with closed forms, for cases in which other implementations have had bugs."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fastrnn.torch
from tests.torch.module_pairs import SEQUENCES, assert_engine_ran


@pytest.fixture(autouse=True)
def require_engine():
    yield
    assert_engine_ran()


def fill_parameters(module, **values):
    for name, parameter in module.named_parameters():
        parameter.data[:] = torch.tensor(values.get(name.partition("_l0")[0], 0.0))
    return module


def make_running_sum(**options):
    module = fastrnn.torch.RNN(1, 1, nonlinearity="relu", bias=False, batch_first=True, **options)
    return fill_parameters(module, weight_ih=1, weight_hh=1)


def make_rows(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[..., None].requires_grad_()


def test_both_directions_stop_at_the_length():
    y, h = make_running_sum(bidirectional=True)(make_rows([1, 2, 4, 100, 100]), lengths=[3])
    assert y[0].T.tolist() == [[1, 3, 7, 0, 0], [7, 6, 4, 0, 0]]
    assert h.flatten().tolist() == [7, 7]


def test_nan_in_the_padding_reaches_no_gradient():
    module, x = make_running_sum(), make_rows([1, 2, math.nan])
    module(x, lengths=[2])[1].sum().backward()
    assert x.grad.flatten().tolist() == [1, 1, 0]
    assert [weight.grad.item() for weight in module.parameters()] == [3, 1]


@pytest.mark.parametrize("kind", SEQUENCES)
def test_nan_does_not_propagate_to_other_rows(kind):
    x = torch.randn(9, 2, 3)
    x[5, 0, 0] = math.nan
    y, _ = getattr(fastrnn.torch, kind)(3, 4)(x)
    assert y[5:, 0].isnan().all() and y[:5].isfinite().all() and y[:, 1].isfinite().all()


def test_saturated_gates():
    x = make_rows([90], [1e4], [-90], [-1e4])
    y, (h, c) = fill_parameters(fastrnn.torch.LSTM(1, 1, batch_first=True), weight_ih=1)(x)
    assert c.flatten().tolist() == pytest.approx([1, 1, 0, 0], abs=1e-6)
    assert h.flatten().tolist() == pytest.approx([0.761594, 0.761594, 0, 0], abs=1e-6)
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_gate_orders_and_the_two_gru_biases():
    x, actual_tensor = torch.zeros(1, 1), torch.ones(1, 1)
    assert fill_parameters(fastrnn.torch.GRU(1, 1), bias_ih=[2, -1, 0])(x, actual_tensor)[1].item() == pytest.approx(
        0.268941, abs=1e-6
    )
    assert fill_parameters(fastrnn.torch.GRU(1, 1), bias_hh=[0, 0, 1])(x)[1].item() == pytest.approx(0.231059, abs=1e-6)
    _, (h, c) = fill_parameters(fastrnn.torch.LSTM(1, 1), bias_ih=[1, -1, 0.5, 2])(
        x, (0 * actual_tensor, actual_tensor)
    )
    assert (c.item(), h.item()) == pytest.approx((0.606776, 0.477263), abs=1e-6)


def test_batch_first():
    assert make_running_sum()(make_rows([1, 2], [10, 20]))[0].squeeze().tolist() == [[1, 3], [10, 30]]


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize(
    "double",
    [
        lambda module: module.weight_ih_l0.data.mul_(2),
        lambda module: module.weight_ih_l0.detach().numpy().fill(2),
        lambda module: setattr(module.weight_ih_l0, "data", torch.full((1, 1), 2.0)),
        lambda module: setattr(module, "weight_ih_l0", nn.Parameter(torch.full((1, 1), 2.0))),
        lambda module: module._parameters.update(weight_ih_l0=torch.full((1, 1), 2.0)),
        lambda module: module.load_state_dict({"weight_ih_l0": torch.full((1, 1), 2.0)}, strict=False, assign=True),
        lambda module: module.share_memory().weight_ih_l0.data.mul_(2),
        lambda module: parametrize.register_parametrization(module, "weight_ih_l0", Doubled()),
    ],
    ids=["data", "numpy", "new data", "assignment", "dict", "state_dict", "shared memory", "parametrization"],
)
def test_changed_weights_take_effect(double):
    module, x = make_running_sum(), make_rows([1, 2, 4])
    assert module(x)[0].flatten().tolist() == [1, 3, 7]
    double(module)
    assert module(x)[0].flatten().tolist() == [2, 6, 14]


def test_float64_is_not_narrowed():
    assert make_running_sum(dtype=torch.float64)(make_rows([1, 1e-12], dtype=torch.float64))[1].item() == 1.000000000001


def test_a_reset_stops_the_state_and_its_gradient():
    x = make_rows([1, 2, 4, 8])
    y, _ = make_running_sum()(x, resets=torch.tensor([[0.0, 0, 1, 0]]))
    assert y.flatten().tolist() == [1, 3, 4, 12]
    assert torch.autograd.grad(y[0, -1], x)[0].flatten().tolist() == [0, 0, 1, 1]


def test_a_masked_step_keeps_the_state_but_applies_a_reset():
    x = make_rows([1, math.nan, 4, math.nan, 16])
    y, h = make_running_sum(bidirectional=True)(x, mask=[[1, 0, 1, 0, 1]], resets=[[0, 0, 0, 1, 0]])
    assert y[0].T.tolist() == [[1, 0, 5, 0, 16], [5, 0, 4, 0, 16]]
    assert torch.autograd.grad(h.sum(), x)[0].flatten().tolist() == [1, 0, 1, 0, 1]


def test_a_row_of_length_zero_passes_its_state_through():
    h0 = make_rows([5, 5])
    _, h = make_running_sum()(make_rows([1], [1]), h0, lengths=[0, 1])
    assert h.flatten().tolist() == [5, 6]
    assert torch.autograd.grad(h.sum(), h0)[0].flatten().tolist() == [1, 1]


def test_the_step_count_may_exceed_16_bits():
    x = torch.ones(1, 70_000, 1, requires_grad=True)
    _, h = make_running_sum()(x, last_only=True)
    assert h.item() == 70_000
    assert (torch.autograd.grad(h, x)[0] == 1).all()
