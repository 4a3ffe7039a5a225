"""How the engine's node behaves in a graph."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn.engine.observers import observers
from fastrnn.torch.prepared import PreparedCall
from tests.torch.module_pairs import (
    CELLS,
    SEQUENCES,
    append_gradients,
    assert_engine_ran,
    assert_modules_agree,
    assert_same,
    compute_loss,
    list_float_tensors,
    make_module_pair,
    make_random_state,
    randn,
)

layer_counts = pytest.mark.parametrize("layers", [1, 2])


@pytest.fixture
def pass_references(monkeypatch):
    """A weak reference for each pass. It is cleared when the tape is freed, without the cycle collector."""
    references, forward = [], PreparedCall.forward

    def record_forward(prepared, *args):
        results, tape, x_view = forward(prepared, *args)
        references.append(weakref.ref(x_view))
        return results, tape, x_view

    monkeypatch.setattr(PreparedCall, "forward", record_forward)
    gc.disable()
    yield references
    gc.enable()


@layer_counts
def test_the_tape_is_freed_with_the_graph(pass_references, layers):
    module, _ = make_module_pair("LSTM", 3, 5, layers)
    total = compute_loss(module(randn(4, 2, 3)))
    total.backward(retain_graph=True)
    assert pass_references[0]() is not None
    total.backward()
    assert pass_references[0]() is None
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()

    module(randn(4, 2, 3))
    assert pass_references[1]() is None


@layer_counts
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_keeps_no_tape(pass_references, layers, reentrant):
    module, _ = make_module_pair("GRU", 3, 5, layers, dropout=0.5 * (layers - 1))
    x = randn(4, 2, 3)
    torch.manual_seed(1)
    result = checkpoint(module, x, use_reentrant=reentrant)
    assert pass_references[0]() is None
    compute_loss(result).backward()
    torch.manual_seed(1)
    assert_same([*result, x.grad, *(p.grad for p in module.parameters())], append_gradients(module(x), x, module))
    assert_engine_ran()


def test_inputs_and_weights_are_not_copied():
    module, _ = make_module_pair("GRU", 3, 5)
    x = randn(4, 2, 3)
    y, _ = module(x)
    assert y.grad_fn.tape[1].ctypes.data == x.data_ptr()
    assert y.grad_fn.runner.prepared.plan.weights.Wh.ctypes.data == module.weight_hh_l0.data_ptr()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", SEQUENCES + CELLS)
def test_results_match_with_gradients_disabled(mode, kind):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5)
    with mode():
        x = randn(4, 3)
        result, expected = fastrnn_module(x), torch_module(x)
    assert_same(result, expected)
    assert [(t.requires_grad, t.is_inference()) for t in list_float_tensors(result)] == [
        (t.requires_grad, t.is_inference()) for t in list_float_tensors(expected)
    ]
    assert_engine_ran()


@layer_counts
@pytest.mark.parametrize("leaf_index", range(8))
def test_a_single_requested_gradient_matches(layers, leaf_index):
    x, gradients = randn(4, 2, 3), []
    modules = make_module_pair("LSTM", 3, 5, layers, proj_size=2)
    hx = make_random_state(modules[0], 2)
    for module in modules:
        leaves = [x, *hx, *module.parameters()]
        for k, leaf in enumerate(leaves):
            leaf.requires_grad_(k == leaf_index)
        gradients.append(torch.autograd.grad(compute_loss(module(x, hx)), leaves[leaf_index]))
    assert_same(*gradients)
    assert_engine_ran()


def test_unneeded_gradients_are_not_computed():
    module, _ = make_module_pair("GRU", 3, 5)
    calls = []

    def observer(call):
        calls.append(call)

    observers.append(observer)
    try:
        compute_loss(module(randn(4, 2, 3))).backward()
        compute_loss(module(randn(4, 2, 3).detach())).backward()
        compute_loss(module.requires_grad_(False)(randn(4, 2, 3))).backward()
    finally:
        observers.remove(observer)
    all_flops, without_x, without_weights = (call.flops for call in calls if call.kind == "backward")
    assert all_flops > without_x > without_weights
    assert [owner.name for owner in {call.owner for call in calls}] == ["GRU"]


@pytest.mark.parametrize("used", range(3))
def test_gradients_of_a_single_result_match(used):
    x = randn(4, 2, 3)
    assert_same(
        *(
            append_gradients(list_float_tensors(module(x))[used], module, x)
            for module in make_module_pair("LSTM", 3, 5, 2)
        )
    )
    assert_engine_ran()


@pytest.mark.parametrize("kind", SEQUENCES)
def test_several_forwards_before_repeated_backwards(kind):
    xs, results = [randn(T, 2, 3) for T in (4, 1, 4)], []
    for module in make_module_pair(kind, 3, 5):
        state, ys = None, []
        for x in xs:
            y, state = module(x, state)
            ys.append(y)
        results.append([append_gradients(ys, module, xs) for _ in range(2)])
    assert_same(*results)
    assert_engine_ran()


@pytest.mark.parametrize("changed", range(5))
def test_modifying_an_input_in_place_raises(changed):
    module, _ = make_module_pair("LSTM", 3, 5)
    x, hx = randn(4, 2, 3), make_random_state(module, 2)
    total = compute_loss(module(x, hx))
    [x, *hx, *module.parameters()][changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@layer_counts
@pytest.mark.parametrize("kind", SEQUENCES)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_results_may_be_changed_in_place(kind, layers, bidirectional):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5, layers, bidirectional=bidirectional)
    x = randn(4, 2, 3)
    changed = [tensor.mul_(3).relu_() for tensor in list_float_tensors(fastrnn_module(x))]
    expected = [(3 * tensor).relu() for tensor in list_float_tensors(torch_module(x))]
    assert_same(append_gradients(changed, fastrnn_module, x), append_gradients(expected, torch_module, x))
    assert not any(tensor.detach_().requires_grad for tensor in changed)


@layer_counts
@pytest.mark.parametrize("batch_first", [False, True])
def test_results_and_gradients_have_pytorchs_strides(layers, batch_first):
    x, strides = randn(4, 2, 3), []
    for module in make_module_pair("LSTM", 3, 5, layers, batch_first=batch_first):
        result = module(x)
        compute_loss(result).backward()
        strides.append([t.stride() for t in (*list_float_tensors(result), *(p.grad for p in module.parameters()))])
    assert strides[0] == strides[1]


def test_tensors_may_move_to_shared_memory_before_backward():
    fastrnn_module, torch_module = make_module_pair("GRU", 3, 5)
    x = randn(4, 2, 3)
    result = fastrnn_module(x)
    x.share_memory_()
    fastrnn_module.share_memory()
    nan_tensors = [
        torch.full_like(tensor, torch.nan) for tensor in (x, *fastrnn_module.parameters()) for _ in range(20)
    ]
    assert_same(append_gradients(result, fastrnn_module, x), append_gradients(torch_module(x), torch_module, x))
    del nan_tensors


def test_tied_weights():
    fastrnn_module, torch_module = make_module_pair("GRU", 5, 5)
    for module in fastrnn_module, torch_module:
        module.weight_hh_l0 = module.weight_ih_l0
    assert_modules_agree(fastrnn_module, torch_module, randn(4, 2, 5))


def test_recomputation_gives_identical_results():
    module, _ = make_module_pair("LSTM", 2, 4, 2, dropout=0.3)
    x, results, budget = randn(30_000, 4, 2), [], fastrnn.get_memory_budget()
    try:
        for size in (budget, 2_000_000):  # the masks fit both
            fastrnn.set_memory_budget(size)
            torch.manual_seed(1)
            result = module(x)
            assert bool(result[0].grad_fn.runner.prepared.plan.executor.levels[0][0].executor.interval) == (
                size < budget
            )
            results.append(append_gradients(result, module, x))
    finally:
        fastrnn.set_memory_budget(budget)
    assert_same(*results, tolerance=0)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_assigning_data_after_forward_does_not_change_gradients(kind, layers):
    module, x = make_module_pair(kind, 3, 5, layers)[0], randn(4, 2, 3)
    weights = list(module.parameters())
    expected = torch.autograd.grad(module(x)[0].sum(), weights)
    y = module(x)[0]
    x.data = randn(7, 2, 3)
    for weight in weights:
        weight.data = 3 * weight.data
    assert_same(torch.autograd.grad(y.sum(), weights), expected, tolerance=0)
