"""Dropout between layers draws PyTorch's masks, and leaves the generator where PyTorch does."""

import contextlib

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import fastrnn
from tests.torch.module_pairs import (
    append_gradients,
    assert_engine_ran,
    assert_same,
    make_module_pair,
    pop_call_paths,
    randn,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

INPUT_FORMS = {
    "time first": lambda x: x,
    "batch first": lambda x: x,
    "unbatched": lambda x: x[:, 0],
    "packed": lambda x: pack_padded_sequence(x, [2, 7, 1, 5], enforce_sorted=False),
    "packed, equal lengths": lambda x: pack_padded_sequence(x, [7] * 4),
    "no rows": lambda x: x[:, :0],
}


def run_seeded(module, x, **keywords):
    """Return the results and the gradients, and then the generator's next numbers."""
    torch.manual_seed(0)
    result = module(x, **keywords)
    return append_gradients(result, module), torch.rand(3)


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("kind", "options"), [("RNN", {}), ("GRU", {}), ("LSTM", {}), ("LSTM", {"proj_size": 2})])
def test_masks_equal_pytorchs(kind, options, bidirectional, dtype, form):
    options = options | {"bidirectional": bidirectional, "batch_first": form == "batch first"}
    modules = make_module_pair(kind, 3, 5, 3, dropout=0.3, dtype=dtype, **options)
    x = INPUT_FORMS[form](torch.randn(7, 4, 3, dtype=dtype))
    assert_same(*(run_seeded(module, x) for module in modules))
    assert_engine_ran()


@pytest.mark.parametrize("ratio", [0.3, 1.0])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_masks_equal_pytorchs_in_every_grad_mode(mode, ratio):
    x, results = torch.randn(7, 4, 3).double(), []
    for module in make_module_pair("GRU", 3, 5, 2, dropout=ratio):
        torch.manual_seed(0)
        with mode():
            results.append((module(x), module(x), torch.rand(3)))
    assert_same(*results)
    assert_engine_ran()


@pytest.mark.parametrize("packed", [False, True])
def test_masks_equal_pytorchs_in_a_pass_that_recomputes(packed, monkeypatch):
    monkeypatch.setattr(fastrnn.engine.memory, "_budget", 8_000_000)
    x = torch.randn(200, 300, 3).double()
    x = pack_padded_sequence(x, torch.linspace(200, 100, 300).long()) if packed else x
    with fastrnn.profile() as profile:
        assert_same(*(run_seeded(module, x) for module in make_module_pair("LSTM", 3, 16, 2, dropout=0.3)))
    assert all(layer.phases["recomputation"] for layer in profile.layers)


@pytest.mark.parametrize("form", ["time first", "batch first", "packed"])
def test_masks_equal_pytorchs_in_the_fallback_loop(form):
    fastrnn_module, torch_module = make_module_pair(
        "GRU", 3, 5, 3, dropout=0.3, bidirectional=True, batch_first=form == "batch first"
    )
    x = INPUT_FORMS[form](torch.randn(7, 4, 3).double())
    torch.manual_seed(0)
    with FlopCounterMode(display=False):
        result = fastrnn_module(x, resets=torch.zeros(7, 4))
    assert_same((append_gradients(result, fastrnn_module), torch.rand(3)), run_seeded(torch_module, x))
    assert pop_call_paths() == {"dispatch mode"}


def test_masks_equal_pytorchs_in_a_second_derivative():
    x, results = randn(7, 4, 3), []
    for module in make_module_pair("GRU", 3, 5, 2, dropout=0.3, batch_first=True):
        torch.manual_seed(0)
        (dx,) = torch.autograd.grad(module(x)[0].square().sum(), x, create_graph=True)
        results.append((append_gradients(dx, module), torch.rand(3)))
    assert_same(*results)


@pytest.mark.usefixtures("autocast_on_engine")
def test_masks_equal_pytorchs_under_autocast():
    results = []
    for module in make_module_pair("RNN", 8, 8, 2, "relu", bias=False, dropout=0.5, dtype=torch.float32):
        for name, weight in module.named_parameters():
            weight.data = torch.eye(8) * ("ih" in name)
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            results.append((module(torch.ones(7, 4, 8))[0].float(), torch.rand(3)))
    assert_same(*results, tolerance=0)
    assert_engine_ran()
