"""The modules as objects, and `patch`."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_sequence

import fastrnn.torch
from fastrnn.torch.call_cache import get_module_state
from tests.torch.module_pairs import (
    CELLS,
    SEQUENCES,
    assert_engine_ran,
    assert_modules_agree,
    assert_same,
    make_module_pair,
    pop_call_paths,
    randn,
)

each_kind = pytest.mark.parametrize("kind", SEQUENCES + CELLS)


@each_kind
def test_a_seed_gives_pytorchs_initial_weights(kind):
    fastrnn_module = getattr(fastrnn.torch, kind)(3, 5)
    torch.manual_seed(0)
    torch_module = getattr(nn, kind)(3, 5)
    assert isinstance(fastrnn_module, type(torch_module))
    assert repr(fastrnn_module) == repr(torch_module)
    assert list(fastrnn_module.state_dict()) == list(torch_module.state_dict())
    assert_same(fastrnn_module.state_dict(), torch_module.state_dict(), tolerance=0)


@each_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_independent(kind, duplicate):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5)
    fastrnn_module(randn(4, 3))
    copied_module = duplicate(fastrnn_module)
    nn.init.zeros_(next(fastrnn_module.parameters()))
    assert_modules_agree(copied_module, torch_module, randn(4, 3))
    assert get_module_state(copied_module).owner is not get_module_state(fastrnn_module).owner


def test_settings_are_pickled_and_appear_in_repr():
    module = pickle.loads(pickle.dumps(fastrnn.torch.GRU(3, 5, recurrent_dropout=0.25, bfloat16=True)))
    assert repr(module) == "GRU(3, 5, recurrent_dropout=0.25, bfloat16=True)"
    assert module.bfloat16().weight_ih_l0.dtype is torch.bfloat16


def test_a_used_module_is_freed_with_its_weights():
    module = fastrnn.torch.GRU(3, 5)
    module(torch.randn(4, 3))
    owner, storage = weakref.ref(get_module_state(module).owner), StorageWeakRef(module.weight_hh_l0.untyped_storage())
    del module
    gc.collect()
    assert owner() is None
    assert storage.expired()


@pytest.mark.parametrize("target", ["meta", torch.float64])
def test_a_moved_module_releases_its_old_weights(target):
    module = fastrnn.torch.GRU(3, 5)
    y, _ = module(torch.randn(4, 3))
    torch.autograd.grad(y.sum(), module.weight_ih_l0)
    del y, _
    storage = StorageWeakRef(module.weight_hh_l0.untyped_storage())
    module.to(target)
    assert storage.expired()


def test_changed_weight_strides_invalidate_the_cache():
    x, (fastrnn_module, torch_module) = randn(4, 2, 5), make_module_pair("RNN", 5, 5)
    fastrnn_module(x)
    for module in fastrnn_module, torch_module:
        module.weight_hh_l0.data = module.weight_hh_l0.data.T
    assert_modules_agree(fastrnn_module, torch_module, x)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("kind, name", [("LSTM", "weight_hh_l0"), ("GRUCell", "weight_hh")])
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
    ],
)
def test_derived_weights(kind, name, wrap):
    modules = make_module_pair(kind, 3, 5)
    for module in modules:
        torch.manual_seed(1)
        wrap(module, name)
    for _ in range(2):
        assert_modules_agree(*modules, randn(4, 3))
        for parameter in (parameter for module in modules for parameter in module.parameters()):
            parameter.data.add_(0.1)


@pytest.mark.parametrize("kind", SEQUENCES)
@pytest.mark.parametrize(
    "x, h",
    [
        (torch.zeros(3), None),
        (torch.zeros(1, 4, 2, 3), None),
        (torch.zeros(4, 2, 7), None),
        (torch.zeros(0, 2, 3), None),
        (torch.zeros(4, 2, 3, dtype=torch.float64), None),
        (torch.zeros(4, 2, 3, dtype=torch.int64), None),
        (torch.zeros(4, 2, 3).numpy(), None),
        ([[0.0, 0.0, 0.0]], None),
        (pack_sequence([torch.zeros(4, 7), torch.zeros(2, 7)]), None),
        (torch.zeros(4, 2, 3), torch.zeros(2, 2, 5)),
        (torch.zeros(4, 2, 3), torch.zeros(1, 3, 5)),
        (torch.zeros(4, 2, 3), torch.zeros(2, 5)),
        (torch.zeros(4, 3), torch.zeros(1, 1, 5)),
        (torch.zeros(4, 2, 3), torch.zeros(1, 2, 5, dtype=torch.float64)),
    ],
)
def test_same_error_types(kind, x, h):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5, dtype=torch.float32)
    hx = (h, h) if kind == "LSTM" and h is not None else h
    with pytest.raises(Exception) as expected:
        torch_module(x, hx)
    with pytest.raises(expected.type):
        fastrnn_module(x, hx)


@pytest.mark.parametrize("hx", [torch.zeros(1, 2, 5), (torch.zeros(1, 2, 5),), (torch.zeros(1, 1, 5),) * 2])
@pytest.mark.parametrize("x", [torch.zeros(4, 2, 3), pack_sequence([torch.zeros(4, 3), torch.zeros(2, 3)])])
def test_the_error_for_an_invalid_state_names_the_expected_shape(x, hx):
    with pytest.raises(RuntimeError, match=r"\(1, 2, 5\)"):
        fastrnn.torch.LSTM(3, 5)(x, hx)


@each_kind
def test_patch_applies_to_existing_modules_and_is_fully_reverted(kind):
    module, x = getattr(nn, kind)(3, 5).double(), randn(4, 3)
    expected, before = module(x), (dict(vars(type(module))), set(vars(module)))
    with fastrnn.torch.patch():
        assert_same(module(x), expected)
    assert_engine_ran()
    assert (dict(vars(type(module))), set(vars(module))) == before
    module(x)
    assert not pop_call_paths()


def test_patch_and_unpatch_are_idempotent():
    module, x = nn.GRU(3, 5), torch.randn(4, 3)
    fastrnn.torch.patch()
    with fastrnn.torch.patch():
        pass
    y, _ = module(x)
    assert_engine_ran()
    fastrnn.torch.unpatch()
    fastrnn.torch.unpatch()
    y.sum().backward()
    with pytest.raises(KeyError), fastrnn.torch.patch():
        raise KeyError
    module(x)
    assert not pop_call_paths()


def test_patch_applies_to_subclasses_and_ignores_their_attributes():
    class LearnedInitialState(nn.LSTM):
        recurrent_dropout = 0.5

        def __init__(self):
            super().__init__(1, 18, 3, batch_first=True, dtype=torch.float64)
            self.start = nn.Parameter(randn(3, 1, 18))

        def forward(self, x):
            self.flatten_parameters()
            return super().forward(x, (self.start.expand(3, len(x), 18),) * 2)

    module, x = LearnedInitialState(), randn(2, 6, 1)
    expected = module(x)
    with fastrnn.torch.patch():
        assert_same(module(x), expected)
    assert_engine_ran()


def test_pytorch_is_optional():
    code = "import sys, fastrnn; assert 'torch' not in sys.modules; sys.modules['torch'] = None; import fastrnn.torch"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "pip install 'fastrnn[torch]'" in errors.splitlines()[-1]


def test_a_lazily_negated_weight_is_read_on_every_call():
    x, (fastrnn_module, torch_module) = randn(4, 2, 3), make_module_pair("GRU", 3, 5)
    fastrnn_module.weight_hh_l0.data = torch.complex(randn(15, 5), randn(15, 5)).conj().imag
    fastrnn_module(x)
    for module in fastrnn_module, torch_module:
        module.weight_hh_l0.data.zero_()
    assert_same(fastrnn_module(x), torch_module(x))
    assert pop_call_paths() == {"lazy negation"}


@pytest.mark.parametrize("name, shape", [("weight_hh_l0", (15, 6)), ("weight_ih_l0", (15, 4))])
def test_an_invalid_weight_shape_raises_pytorchs_error_type(name, shape):
    for module in make_module_pair("GRU", 3, 5):
        getattr(module, name).data = randn(*shape)
        with pytest.raises(RuntimeError):
            module(randn(4, 2, 3))
