"""Dropout, and the options that `torch.nn` lacks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence, unpack_sequence
from torch.utils.flop_counter import FlopCounterMode

import fastrnn.torch
from fastrnn.codegen import target
from reference import stack
from reference.cells import Weights
from tests.compare import assert_close
from tests.torch.module_pairs import (
    CELLS,
    SEQUENCES,
    append_gradients,
    assert_engine_ran,
    assert_same,
    list_float_tensors,
    make_module_pair,
    make_random_state,
    pop_call_paths,
    randn,
)

each_kind = pytest.mark.parametrize("kind", SEQUENCES)
each_layout = pytest.mark.parametrize("batch_first", [False, True])


@each_kind
@each_layout
def test_lengths_equal_packing(kind, batch_first):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5, 2, bidirectional=True, batch_first=batch_first)
    x, hx = randn(4, 6, 3) if batch_first else randn(6, 4, 3), make_random_state(fastrnn_module, 4)
    lengths = torch.tensor([2, 5, 1, 5])
    y, state = torch_module(pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False), hx)
    expected = pad_packed_sequence(y, batch_first, total_length=6)[0], state
    assert_same(
        append_gradients(fastrnn_module(x, hx, lengths=lengths), fastrnn_module, x, hx),
        append_gradients(expected, torch_module, x, hx),
    )
    assert_engine_ran()


@each_kind
def test_resets_equal_a_loop(kind):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5, 2)
    x, hx, resets = randn(6, 4, 3), make_random_state(fastrnn_module, 4), torch.rand(6, 4) < 0.3
    state, ys = hx, []
    for step, done in zip(x, resets, strict=True):
        kept = [part * ~done[:, None] for part in list_float_tensors(state)]
        y, state = torch_module(step[None], kept if kind == "LSTM" else kept[0])
        ys.append(y)
    expected = append_gradients((torch.cat(ys), state), torch_module, x, hx)
    assert_same(append_gradients(fastrnn_module(x, hx, resets=resets), fastrnn_module, x, hx), expected)
    assert_engine_ran()


@each_kind
@each_layout
def test_a_mask_equals_removing_the_masked_steps(kind, batch_first):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5, 2, bidirectional=True)
    x, hx, mask = randn(6, 4, 3), make_random_state(fastrnn_module, 4), torch.rand(6, 4) < 0.6
    mask[2] = True  # PyTorch packs no empty row
    packed_y, state = torch_module(pack_sequence([x[mask[:, n], n] for n in range(4)], enforce_sorted=False), hx)
    y = x.new_zeros(4, 6, 10).masked_scatter(mask.T[..., None], torch.cat(unpack_sequence(packed_y)))
    expected = append_gradients((y if batch_first else y.transpose(0, 1), state), torch_module, x, hx)
    fastrnn_module.batch_first = batch_first
    padded = x.masked_fill(~mask[..., None], torch.nan)
    result = fastrnn_module(padded.transpose(0, 1) if batch_first else padded, hx, mask=mask.T if batch_first else mask)
    assert_same(append_gradients(result, fastrnn_module, x, hx), expected)
    assert_engine_ran()


def test_patched_modules_take_a_mask():
    fastrnn_module, torch_module = make_module_pair("GRU", 3, 5)
    x, mask = randn(4, 3), [1, 0, 0, 1]
    expected = torch_module(x[[0, 3]])[1]
    with fastrnn.torch.patch():
        assert_same([torch_module(x, mask=mask)[1], fastrnn_module(x, mask=mask)[1]], [expected] * 2)
    assert_engine_ran()


def test_options_in_every_input_form():
    module, _ = make_module_pair("GRU", 3, 5, bidirectional=True)
    x, lengths, resets = randn(6, 3, 3), [2, 6, 4], torch.rand(6, 3) < 0.4
    y, h = module(x, lengths=lengths, resets=resets)
    assert_same(module(x[:, 2], lengths=4, resets=resets[:, 2]), (y[:, 2], h[:, 2]))
    packed, state = module(pack_padded_sequence(x, lengths, enforce_sorted=False), resets=resets.numpy())
    assert_same((pad_packed_sequence(packed)[0], state), (y, h))
    module.batch_first = True
    assert_same(module(x.transpose(0, 1), lengths=np.array(lengths), resets=resets.T), (y.transpose(0, 1), h))
    assert_engine_ran()


@each_kind
@pytest.mark.parametrize("bidirectional", [False, True])
def test_last_only(kind, bidirectional):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5, 2, bidirectional=bidirectional)
    x = randn(6, 4, 3)
    y, state = fastrnn_module(x, last_only=True)
    assert y is None
    assert_same(append_gradients(state, fastrnn_module, x), append_gradients(torch_module(x)[1], torch_module, x))
    assert_engine_ran()


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths has shape \(3,\); expected \(2,\)"),
        ({"lengths": [1, 5]}, ValueError, "expected 0 to T = 4"),
        ({"lengths": torch.tensor([1.0, 2.0])}, TypeError, "expected integers"),
        ({"resets": torch.zeros(2, 4)}, ValueError, r"resets has shape \(2, 4\); expected \(4, 2\)"),
        ({"resets": torch.full((4, 2), 0.5)}, ValueError, "resets holds 0.5"),
        ({"mask": torch.zeros(2, 4)}, ValueError, r"mask has shape \(2, 4\); expected \(4, 2\)"),
        ({"mask": torch.full((4, 2), 0.5)}, ValueError, "mask holds 0.5"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_invalid_call_options_raise(options, error, message, dtype):
    with pytest.raises(error, match=message):
        fastrnn.torch.GRU(3, 5, dtype=dtype)(torch.zeros(4, 2, 3, dtype=dtype), **options)


def test_invalid_settings_raise():
    with pytest.raises(ValueError, match="recurrent_dropout is 2"):
        fastrnn.torch.GRU(3, 5, recurrent_dropout=2)
    with pytest.raises(TypeError, match="bfloat16 is 'no'"):
        fastrnn.torch.GRUCell(3, 5, bfloat16="no")
    with pytest.raises(ValueError, match="lengths came with a PackedSequence"):
        fastrnn.torch.GRU(3, 5)(pack_padded_sequence(torch.zeros(4, 2, 3), [4, 2]), lengths=[4, 2])
    with pytest.raises(ValueError, match="mask came with a PackedSequence"):
        fastrnn.torch.GRU(3, 5)(pack_padded_sequence(torch.zeros(4, 2, 3), [4, 2]), mask=torch.ones(4, 2))


def test_dropout_follows_the_seed_the_ratio_and_the_mode():
    module = fastrnn.torch.RNN(8, 8, 2, "relu", bias=False, dropout=0.25)
    for name, weight in module.named_parameters():
        weight.data = torch.eye(8) * ("ih" in name)
    x = torch.ones(50, 20, 8)
    torch.manual_seed(1)
    first, second = module(x)[0], module(x)[0]
    torch.manual_seed(1)
    assert torch.equal(module(x)[0], first) and not torch.equal(first, second)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(module.eval()(x)[0], x)
    assert_engine_ran()


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("N", [1, 4])
def test_recurrent_dropout_holds_one_mask_for_all_steps(layers, N):
    module = fastrnn.torch.RNN(3, 5, layers, batch_first=True, recurrent_dropout=0.5, dtype=torch.float64)
    x = randn(N, 6, 3)
    weights = [[Weights(*(w.detach().numpy().T for w in slot_weights))] for slot_weights in module.all_weights]
    torch.manual_seed(1)
    masks = nn.functional.dropout(torch.ones(layers, N, 5, dtype=torch.float64), 0.5).numpy()
    for training in (True, False):
        torch.manual_seed(1)
        expected = stack.forward("rnn_tanh", weights, x.detach().numpy(), recurrent_masks=masks if training else None)
        assert_close(module.train(training)(x)[0].detach().numpy(), expected[0])
    assert_engine_ran()


@pytest.mark.parametrize("kind, options", [("RNN", {}), ("GRU", {}), ("LSTM", {}), ("LSTM", {"proj_size": 2})])
@pytest.mark.parametrize("form", ["lengths", "lengths and mask", "packed"])
@each_layout
def test_the_fallback_applies_the_options(kind, options, form, batch_first):
    options = options | {"bidirectional": True, "batch_first": batch_first, "recurrent_dropout": 0.3}
    module = getattr(fastrnn.torch, kind)(3, 5, 2, dtype=torch.float64, **options)
    x, hx, keywords = randn(4, 4, 3), make_random_state(module, 4), {"resets": torch.rand(4, 4) < 0.3}
    if form == "packed":
        x = pack_padded_sequence(x, [2, 4, 1, 3], batch_first, enforce_sorted=False)
    else:
        keywords["lengths"] = [2, 4, 0, 3]
    if "mask" in form:
        keywords["mask"] = torch.rand(4, 4) < 0.6
    torch.manual_seed(1)
    expected = append_gradients(module(x, hx, **keywords), module, x, hx)
    assert_engine_ran()
    torch.manual_seed(1)
    with FlopCounterMode(display=False):
        result = module(x, hx, **keywords)
    assert_same(append_gradients(result, module, x, hx), expected)
    assert pop_call_paths() == {"dispatch mode"}


def test_options_on_another_dtype_and_device():
    module, x = fastrnn.torch.GRU(3, 5, dtype=torch.float16), torch.randn(4, 2, 3, dtype=torch.float16)
    y, h = module(x, lengths=[4, 2])
    assert y.dtype is torch.float16 and torch.equal(h[0, 1], y[1, 1]) and not y[2:, 1].any()
    assert module(x, last_only=True)[0] is None
    assert module.to("meta")(x.to("meta"), lengths=[4, 2], resets=torch.zeros(4, 2))[0].is_meta
    assert pop_call_paths() == {"dtype torch.float16", "device meta"}


# bfloat16 keeps 8 bits, and a pass rounds a few times on the way to each result.
BFLOAT16_TOLERANCE = 2**-5
with_bfloat16 = pytest.mark.skipif(not target.HAS_BFLOAT16, reason="needs a CPU with bfloat16")


@with_bfloat16
@pytest.mark.parametrize("kind", SEQUENCES + CELLS)
def test_bfloat16_keyword(kind):
    module, x = getattr(fastrnn.torch, kind)(64, 64, bfloat16=True), randn(8, 64, dtype=torch.float32)
    result = append_gradients(module(x), module, x)
    assert result[0].grad_fn is not None and all(tensor.dtype is torch.float32 for tensor in result)
    module.bfloat16_products = False
    assert_same(result, append_gradients(module(x), module, x), BFLOAT16_TOLERANCE)
    assert_engine_ran()


@with_bfloat16
def test_bfloat16_is_used_only_when_requested():
    def uses_bfloat16(module):
        return module(torch.randn(4, 2, 3))[0].grad_fn.runner.prepared.config.options.bfloat16

    assert uses_bfloat16(fastrnn.torch.GRU(3, 5, bfloat16=True)) and not uses_bfloat16(fastrnn.torch.GRU(3, 5))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert uses_bfloat16(fastrnn.torch.GRU(3, 5))


@pytest.mark.usefixtures("autocast_on_engine")
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "kind, options",
    [(kind, {}) for kind in ("RNN", "GRU", *CELLS)]
    + [("LSTM", {"proj_size": 4}), pytest.param("LSTM", {}, marks=with_bfloat16)],  # for PyTorch's oneDNN kernel
)
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("h_dtype", [None, torch.float32, torch.bfloat16])
def test_autocast_returns_pytorchs_dtypes(kind, options, x_dtype, h_dtype):
    modules = make_module_pair(kind, 6, 8, dtype=torch.float32, **options)
    x, hx = randn(4, 3, 6, dtype=x_dtype), h_dtype and make_random_state(modules[0], 3, dtype=h_dtype)
    for form in [x[0]] if kind in CELLS else [x, pack_padded_sequence(x, [4, 2, 1])]:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            results = [module(form, hx) for module in modules]
        fastrnn_module, torch_module = (
            append_gradients(result, module, x) for result, module in zip(results, modules, strict=True)
        )
        assert [tensor.dtype for tensor in fastrnn_module] == [tensor.dtype for tensor in torch_module]
        assert_same([t.float() for t in fastrnn_module], [t.float() for t in torch_module], BFLOAT16_TOLERANCE)
    assert_engine_ran()


def test_calls_fall_back_on_a_cpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr(target, "HAS_BFLOAT16", False)
    fastrnn_module, torch_module = make_module_pair("GRU", 3, 5, dtype=torch.float32)
    x = torch.randn(4, 2, 3)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype=dtype):
            assert_same(fastrnn_module(x), torch_module(x), tolerance=0)
    assert pop_call_paths() == {"no bfloat16 on this CPU", "autocast to torch.float16"}
    fastrnn_module.bfloat16_products = True
    with pytest.warns(RuntimeWarning, match="bfloat16=True has no effect"):
        assert_same(fastrnn_module(x), torch_module(x), tolerance=0)


def test_float64_stays_float64_under_autocast():
    fastrnn_module, torch_module = make_module_pair("GRU", 3, 5)
    x = randn(4, 2, 3)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_same(fastrnn_module(x), torch_module(x))
    assert_engine_ran()
