"""A call with a cached key skips validation. Any difference in its arguments must cause a cache miss."""

import gc
import weakref

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn.torch
from fastrnn.torch import backend
from tests.torch.module_pairs import (
    CELLS,
    SEQUENCES,
    assert_modules_agree,
    assert_same,
    make_module_pair,
    make_random_state,
    pop_call_paths,
    randn,
)

each_kind = pytest.mark.parametrize("kind", SEQUENCES + CELLS)


def make_arguments(module, kind, N=4):
    return randn(N, 3) if kind in CELLS else randn(4, N, 3), make_random_state(module, N)


def make_cached_module_pair(kind, **options):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5, **options)
    for _ in range(2):
        assert_modules_agree(fastrnn_module, torch_module, *make_arguments(fastrnn_module, kind))
    return fastrnn_module, torch_module


@each_kind
def test_a_loop_is_validated_once_with_a_state_and_once_without(kind, monkeypatch):
    fastrnn_module, torch_module = make_cached_module_pair(kind)
    assert_modules_agree(fastrnn_module, torch_module, make_arguments(fastrnn_module, kind)[0])
    monkeypatch.setattr(backend, "select_backend", None)
    for _ in range(2):
        x, state = make_arguments(fastrnn_module, kind)
        assert_modules_agree(fastrnn_module, torch_module, x)
        assert_modules_agree(fastrnn_module, torch_module, x, state)


@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell"])
@pytest.mark.usefixtures("autocast_on_engine")
@pytest.mark.parametrize("form", ["one tensor twice", "learned", "list", "unbatched", "autocast"])
def test_other_forms_of_call_reuse_their_prepared_call(kind, form, monkeypatch):
    module = getattr(fastrnn.torch, kind)(3, 5)
    rows = () if form == "unbatched" else (2,)
    x, (h, c) = torch.randn(*(4,) * (kind == "LSTM"), *rows, 3), make_random_state(module, *rows, dtype=torch.float32)
    state = {"one tensor twice": (h, h), "learned": (torch.nn.Parameter(h), c), "list": [h, c]}.get(form, (h, c))
    with torch.autocast("cpu", enabled=form == "autocast"):
        first = module(x, state)[0]
        monkeypatch.setattr(backend, "make_options", None)
        assert torch.equal(module(x, state)[0], first)


def test_a_setting_may_be_a_property():
    class Switching(fastrnn.torch.RNNCell):
        choice = "tanh"
        nonlinearity = property(lambda self: self.choice, lambda self, _: None)

    cell, x = Switching(3, 5), torch.randn(4, 3)
    assert cell(x).min() < 0
    cell.choice = "relu"
    assert cell(x).min() == 0


def test_regrouping_the_weights_invalidates_the_cache():
    fastrnn_module, torch_module = make_module_pair("GRU", 5, 5, bidirectional=True)
    assert_modules_agree(fastrnn_module, torch_module, randn(4, 2, 5))
    for module in fastrnn_module, torch_module:
        module.bidirectional, module.num_layers = False, 2
    assert_modules_agree(fastrnn_module, torch_module, randn(4, 2, 5))


@each_kind
def test_other_shapes_and_grad_modes(kind):
    fastrnn_module, torch_module = make_cached_module_pair(kind)
    for N in 2, 4:
        inputs = make_arguments(fastrnn_module, kind, N)
        with torch.no_grad():
            assert_same(fastrnn_module(*inputs), torch_module(*inputs))
        assert_modules_agree(fastrnn_module, torch_module, *inputs)


@pytest.mark.parametrize(
    ("kind", "options", "name", "value"),
    [
        ("GRU", {}, "batch_first", True),
        ("GRU", {"num_layers": 2}, "dropout", 1.0),
        ("RNN", {}, "mode", "RNN_RELU"),
        ("RNNCell", {}, "nonlinearity", "relu"),
    ],
)
def test_a_changed_setting_misses_the_cache(kind, options, name, value):
    fastrnn_module, torch_module = make_cached_module_pair(kind, **options)
    for module in fastrnn_module, torch_module:
        setattr(module, name, value)
    assert_modules_agree(fastrnn_module, torch_module, *make_arguments(fastrnn_module, kind))


@each_kind
def test_unfreezing_the_weights_invalidates_the_cache(kind):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5)
    x = make_arguments(fastrnn_module, kind)[0].detach()
    fastrnn_module.requires_grad_(False)(x)
    fastrnn_module.requires_grad_()(x)[0].sum().backward()
    torch_module(x)[0].sum().backward()
    assert_same(*([weight.grad for weight in module.parameters()] for module in (fastrnn_module, torch_module)))


def test_unbatched_and_batched_calls_have_distinct_keys():
    fastrnn_module, torch_module = make_module_pair("GRU", 3, 5)
    for shape in (4, 3), (1, 4, 3), (4, 3):
        assert_modules_agree(fastrnn_module, torch_module, randn(*shape))


@pytest.mark.usefixtures("autocast_on_engine")
@pytest.mark.parametrize("order", [1, -1])
def test_unbatched_and_batched_calls_have_distinct_keys_under_autocast(order):
    module, x = fastrnn.torch.GRU(3, 5), torch.randn(4, 3)
    with torch.autocast("cpu"):
        for module_input, state_shape in [(x, (1, 5)), (x[None], (1, 4, 5))][::order]:
            assert module(module_input)[1].shape == state_shape


def test_packed_sequences_of_one_size_and_other_lengths():
    fastrnn_module, torch_module = make_module_pair("LSTM", 3, 5)
    for lengths in [3, 3], [4, 2], [2, 4], [4, 2]:
        assert_modules_agree(
            fastrnn_module, torch_module, pack_padded_sequence(randn(4, 2, 3), lengths, enforce_sorted=False)
        )


@each_kind
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:Sparse CSR")
def test_unusual_arguments_still_behave_as_in_pytorch(kind):
    fastrnn_module, torch_module = make_cached_module_pair(kind)
    x, state = make_arguments(fastrnn_module, kind)
    for invalid_arguments in (x.float(), state), (x, make_random_state(fastrnn_module, 2)):
        with pytest.raises(Exception) as expected:
            torch_module(*invalid_arguments)
        with pytest.raises(expected.type):
            fastrnn_module(*invalid_arguments)
    for non_strided in torch.nested.as_nested_tensor([*x]), x.to_sparse_csr(), x.to_sparse():
        try:
            expected = torch_module(non_strided, state)
        except (RuntimeError, TypeError) as error:
            with pytest.raises(type(error)):
                fastrnn_module(non_strided, state)
        else:
            assert_same(fastrnn_module(non_strided, state), expected)
    pop_call_paths()
    assert_modules_agree(fastrnn_module, torch_module, x, state)


def test_a_module_is_freed_though_its_weights_refer_to_it():
    module = fastrnn.torch.GRU(3, 5)
    module.weight_hh_l0.owner = module
    module(torch.randn(4, 3))
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None
