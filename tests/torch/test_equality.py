"""Outputs, states and every gradient against `torch.nn`."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn.torch
from tests.torch.module_pairs import (
    CELLS,
    SEQUENCES,
    append_gradients,
    assert_engine_ran,
    assert_modules_agree,
    assert_same,
    list_float_tensors,
    make_module_pair,
    make_random_state,
    randn,
)


@pytest.mark.parametrize("seed", range(150))
def test_random_configuration(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kind, N, T, D = SEQUENCES[seed % 3], rng.randint(1, 9), rng.randint(1, 7), rng.randint(1, 18)
    H = rng.choice([2, 7, 8, 9, 15, 16, 17, 33])
    options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    if kind == "RNN":
        options["nonlinearity"] = rng.choice(["tanh", "relu"])
    if kind == "LSTM" and rng.random() < 0.4:
        options["proj_size"] = rng.randint(1, H - 1)
    fastrnn_module, torch_module = make_module_pair(kind, D, H, rng.randint(1, 3), **options)

    form = rng.choice(["batched", "unbatched", "sorted", "unsorted"])
    x = randn(T, D) if form == "unbatched" else randn(N, T, D) if fastrnn_module.batch_first else randn(T, N, D)
    if form.endswith("sorted"):
        lengths = [rng.randint(1, T) for _ in range(N)]
        lengths = sorted(lengths, reverse=True) if form == "sorted" else lengths
        x = pack_padded_sequence(x, lengths, fastrnn_module.batch_first, enforce_sorted=form == "sorted")
    hx = make_random_state(fastrnn_module, *([] if form == "unbatched" else [N])) if rng.random() < 0.7 else None
    assert_modules_agree(fastrnn_module, torch_module, x, hx)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("rows", [(), (1,), (7,)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_cells(kind, rows, bias):
    fastrnn_module, torch_module = make_module_pair(
        kind, 5, 9, bias, **({"nonlinearity": "relu"} if kind == "RNNCell" and bias else {})
    )
    assert_modules_agree(fastrnn_module, torch_module, randn(*rows, 5))
    assert_modules_agree(fastrnn_module, torch_module, randn(*rows, 5), make_random_state(fastrnn_module, *rows))


@pytest.mark.parametrize("kind", SEQUENCES)
def test_float32(kind):
    fastrnn_module, torch_module = make_module_pair(kind, 5, 20, 2, bidirectional=True, dtype=torch.float32)
    x = randn(12, 7, 5, dtype=torch.float32)
    assert_same(
        append_gradients(fastrnn_module(x), fastrnn_module, x),
        append_gradients(torch_module.double()(x.double()), torch_module, x),
    )
    assert_engine_ran()


@pytest.mark.parametrize("kind", SEQUENCES)
def test_gradcheck_of_three_bidirectional_layers_with_dropout(kind):
    module, _ = make_module_pair(kind, 3, 5, 3, bidirectional=True, dropout=0.3)
    names, weights = zip(*module.named_parameters(), strict=True)

    def run(x, *weights):
        torch.manual_seed(1)
        return tuple(list_float_tensors(functional_call(module, dict(zip(names, weights, strict=True)), x)))

    assert torch.autograd.gradcheck(run, (randn(3, 2, 3), *weights), fast_mode=True)
    assert_engine_ran()


@pytest.mark.parametrize("kind", SEQUENCES)
def test_strided_and_broadcast_arguments(kind):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5)
    x, h = randn(4, 8, 6)[:, ::2, ::2], randn(1, 1, 5).expand(1, 4, 5)
    hx = (h, h) if kind == "LSTM" else h
    assert_modules_agree(fastrnn_module, torch_module, x, hx)
    assert_same(*(torch.autograd.grad(module(x, hx)[0].sum(), x) for module in (fastrnn_module, torch_module)))


@pytest.mark.parametrize("kind", SEQUENCES + CELLS)
def test_empty_batch(kind):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5)
    assert_modules_agree(fastrnn_module, torch_module, randn(0, 3) if kind in CELLS else randn(4, 0, 3))


@pytest.fixture(scope="module")
def module_db():
    with warnings.catch_warnings(action="ignore", category=ImportWarning), pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(torch.backends, "disable_global_flags", lambda: None)  # its import would lock them for good
        from torch.testing._internal.common_modules import module_db
    return {info.module_cls: info for info in module_db}


def make_cpu_samples(make, info, dtype):
    samples = make(info, device="cpu", dtype=dtype, requires_grad=False, training=True)
    assert samples
    return samples


def build_module(library, kind, sample):
    torch.manual_seed(0)
    return getattr(library, kind)(*sample.constructor_input.args, **sample.constructor_input.kwargs)


@pytest.mark.parametrize("kind", SEQUENCES + CELLS)
def test_pytorchs_own_samples(module_db, kind):
    info = module_db[getattr(nn, kind)]
    for sample in make_cpu_samples(info.module_inputs_func, info, torch.float64):
        fastrnn_module, torch_module = (build_module(library, kind, sample).double() for library in (fastrnn.torch, nn))
        args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
        assert_same(*(append_gradients(module(*args, **kwargs), module) for module in (fastrnn_module, torch_module)))
        assert_engine_ran()


@pytest.mark.parametrize("kind", SEQUENCES + CELLS)
def test_pytorchs_own_error_samples(module_db, kind):
    info = module_db[getattr(nn, kind)]
    for case in make_cpu_samples(info.module_error_inputs_func, info, torch.float32):
        sample = case.module_error_input
        with pytest.raises(case.error_type, match=case.error_regex):
            build_module(fastrnn.torch, kind, sample)(*sample.forward_input.args, **sample.forward_input.kwargs)
