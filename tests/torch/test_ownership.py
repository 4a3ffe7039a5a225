"""What a caller may do to its tensors around a call: all that `torch.nn` allows."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn.torch
from fastrnn.engine import memory, pool
from fastrnn.torch import ownership
from fastrnn.torch.weights import WeightViews
from tests.torch.module_pairs import (
    CELLS,
    SEQUENCES,
    append_gradients,
    assert_engine_ran,
    assert_same,
    compute_loss,
    list_float_tensors,
    make_module_pair,
    make_random_state,
    randn,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

T, N, D, H = 4, 3, 5, 6
# How to make the input from a buffer (T, 2 N, 2 D). The forms with "batch" in their name are for batch_first.
INPUT_FORMS = {
    "time first": lambda x: x.flatten()[: T * N * D].view(T, N, D),
    "some rows": lambda x: x[:, :N, :D],
    "some columns": lambda x: x.flatten()[: T * N * 2 * D].view(T, N, 2 * D)[..., :D],
    "broadcast": lambda x: x[:1, :N, :D].expand(T, N, D),
    "batch first": lambda x: x.flatten()[: T * N * D].view(N, T, D),
    "batch first, transposed": lambda x: x.flatten()[: T * N * D].view(T, N, D).transpose(0, 1),
    "unbatched": lambda x: x[:, 0, :D],
    "packed": lambda x: pack_padded_sequence(x[:, :N, :D], [4, 3, 1]),
    "packed, unsorted": lambda x: pack_padded_sequence(x[:, :N, :D], [3, 4, 1], enforce_sorted=False),
}


def find_saved_inputs(module, x, hx):
    """Return the indices of those of x, h0 and c0 whose memory the graph holds."""
    addresses = set()

    def pack(tensor):
        addresses.add(tensor.untyped_storage().data_ptr())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        module(x, hx)
    return {
        k for k, tensor in enumerate(list_float_tensors((x, hx))) if tensor.untyped_storage().data_ptr() in addresses
    }


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("RNN", {}), ("GRU", {"num_layers": 2, "bidirectional": True}), ("LSTM", {}), ("LSTM", {"proj_size": 2})],
)
def test_the_graph_holds_no_input_that_pytorch_copies(kind, options, dtype, form):
    fastrnn_module, torch_module = make_module_pair(
        kind, D, H, dtype=dtype, batch_first="batch first" in form, **options
    )
    x = INPUT_FORMS[form](randn(T, 2 * N, 2 * D, dtype=dtype))
    dense = make_random_state(fastrnn_module, *[N] * (form != "unbatched"), dtype=dtype)
    strided = [torch.stack([state, state], -1)[..., 0] for state in list_float_tensors(dense)]
    for is_trained in True, False:
        for hx in dense, tuple(strided) if kind == "LSTM" else strided[0]:
            actual, expected = (
                find_saved_inputs(m.requires_grad_(is_trained), x, hx) for m in (fastrnn_module, torch_module)
            )
            assert actual <= expected
            if form == "time first" and is_trained:
                assert 0 in actual, "x was copied"
    assert_engine_ran()


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_cell_holds_no_input_that_pytorch_does_not(kind, is_trained):
    fastrnn_module, torch_module = (module.requires_grad_(is_trained) for module in make_module_pair(kind, D, H))
    x, hx = randn(N, 2 * D)[:, :D], make_random_state(fastrnn_module, N)
    actual, expected = (find_saved_inputs(module, x, hx) for module in (fastrnn_module, torch_module))
    assert actual == expected if is_trained else not actual
    assert_engine_ran()


@pytest.mark.usefixtures("autocast_on_engine")
@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_the_graph_holds_no_input_under_autocast(kind):
    module = getattr(fastrnn.torch, kind)(D, H)
    x, hx = torch.randn(*[T] * (kind == "GRU"), N, D), make_random_state(module, N, dtype=torch.float32)
    with torch.autocast("cpu"):
        assert not find_saved_inputs(module, x, hx)
    assert_engine_ran()


def fill_one_buffer_twice(module, data):
    buffer, total = np.empty((N, T, D)), 0
    for sign in 1, -2:
        buffer[...] = sign * data[:, :T].numpy()
        total = total + compute_loss(module(torch.from_numpy(buffer)))
    return total


def add_residual_in_place(module, data):
    x = data.clone()
    x += module(x)[0]
    return compute_loss(x)


def append_predictions(module, data):
    series = data.clone()
    for t in range(4, 8):
        series[:, t] = module(series[:, t - 4 : t])[0][:, -1]
    return compute_loss(series)


def use_inference_tensor(module, data):
    with torch.inference_mode():
        x = data.clone()
    return compute_loss(module(x))


@pytest.mark.parametrize("kind", SEQUENCES)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "run", [fill_one_buffer_twice, add_residual_in_place, append_predictions, use_inference_tensor]
)
def test_a_batch_first_input_may_be_reused(kind, run, create_graph):
    data = torch.randn(N, 8, D, dtype=torch.float64)
    assert_same(
        *(
            torch.autograd.grad(run(module, data), [*module.parameters()], create_graph=create_graph)
            for module in make_module_pair(kind, D, D, batch_first=True)
        )
    )
    assert "engine" in fastrnn.torch.call_counts()


def test_a_frozen_module_allows_an_in_place_residual():
    x = randn(T, N, D)
    modules = [module.requires_grad_(False) for module in make_module_pair("GRU", D, D)]
    assert_same(*(torch.autograd.grad(add_residual_in_place(module, x), x) for module in modules))
    assert_engine_ran()


def test_lengths_flags_and_batch_sizes_may_be_reused():
    module, x = make_module_pair("GRU", D, H)[0], randn(T, N, D)
    results = []
    for overwrite in False, True:
        lengths, resets, packed = torch.tensor([4, 1, 3]), torch.eye(T, N).bool(), pack_padded_sequence(x, [4, 3, 1])
        packed = type(packed)(packed.data, packed.batch_sizes.clone())
        mask = ~resets.flip(0)
        result = module(x, lengths=lengths, resets=resets, mask=mask), module(packed)
        for tensor in (lengths, resets, mask, packed.batch_sizes) if overwrite else ():
            tensor.zero_()
        results.append(append_gradients(result, module, x))
    assert_same(*results, tolerance=0)


@pytest.mark.parametrize("kind", CELLS)
def test_weights_that_backward_does_not_use_may_be_updated(kind):
    """As when two optimisers step in turn on losses of one forward pass."""
    x, h, gradients = torch.randn(N, D).double(), torch.randn(N, H).double(), []
    for module in make_module_pair(kind, D, H):
        total = compute_loss(module(x, (h, h) if kind == "LSTMCell" else h))
        for parameter in module.parameters():
            parameter.detach().mul_(3)
        gradients.append(torch.autograd.grad(total, [*module.parameters()]))
    assert_same(*gradients)
    assert_engine_ran()


@pytest.mark.usefixtures("autocast_on_engine")
@pytest.mark.parametrize("kind", ["GRU", "LSTMCell"])
def test_weights_may_be_updated_before_backward_under_autocast(kind):
    module, x = getattr(fastrnn.torch, kind)(D, H), randn(N, D, dtype=torch.float32)
    hx, results, expected = make_random_state(module, *[N] * (kind in CELLS), dtype=torch.float32), [], []
    for update in torch.Tensor.detach, lambda parameter: parameter.data, torch.Tensor.detach:
        with torch.autocast("cpu"):
            results.append(module(x, hx))
        expected.append([t.float() for t in append_gradients(results[-1], module, x, hx)])
        for parameter in module.parameters():
            update(parameter).mul_(2)
    actual = [[t.float() for t in append_gradients(result, module, x, hx)] for result in results]
    assert_same(actual, expected, tolerance=0)
    assert_engine_ran()


def test_steps_share_one_copy_of_the_weights():
    copier, weights = ownership.WeightCopier(), WeightViews([np.ones((2, 2)), np.ones((2, 2))], 1, 1)
    first = copier.copy(weights)
    assert copier.copy(weights) is first
    weights.arrays[1][0, 0] = 2
    assert copier.copy(weights) is not first and first.arrays[1][0, 0] == 1


def test_a_second_derivative_reports_a_modified_bias():
    module, x = make_module_pair("GRU", D, H)[0], randn(T, N, D)
    total = compute_loss(module(x))
    module.bias_ih_l0.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(total, x, create_graph=True)


@pytest.mark.parametrize("change", ["assign the input", "add to a weight"])
def test_a_second_derivative_reports_a_change_through_data(change):
    module, x = make_module_pair("GRU", D, H)[0], randn(T, N, D)
    total = compute_loss(module(x))
    if change == "assign the input":
        x.data = torch.zeros_like(x)
    else:
        module.weight_ih_l0.data.add_(1)
    with pytest.raises(RuntimeError, match="modified through"):
        torch.autograd.grad(total, module.weight_hh_l0, create_graph=True)


def test_the_input_weights_above_frozen_layers_may_be_updated():
    x, gradients = torch.randn(T, N, D).double(), []
    for module in make_module_pair("GRU", D, H, num_layers=2):
        module.requires_grad_(False).weight_hh_l1.requires_grad_()
        total = compute_loss(module(x))
        module.weight_ih_l1.add_(1)
        gradients.append(torch.autograd.grad(total, module.weight_hh_l1))
    assert_same(*gradients)
    assert_engine_ran()


@pytest.mark.parametrize("form", ["plain", "options", "packed", "cell", "pooled", "second derivative"])
def test_every_tensor_stays_resizable(form):
    steps = 2000 if form == "pooled" else T
    options = (
        {} if form == "cell" else {"num_layers": 2, "dropout": 0.5, "recurrent_dropout": 0.5 * (form == "options")}
    )
    module = getattr(fastrnn.torch, "LSTMCell" if form == "cell" else "LSTM")(D, 16, **options)
    x, hx = randn(steps, N, D, dtype=torch.float32), make_random_state(module, N, dtype=torch.float32)
    keywords = {"lengths": torch.tensor([4, 1, 3]), "resets": torch.eye(T, N).bool()} if form == "options" else {}
    module_input = {"packed": pack_padded_sequence(x, [4, 3, 1]), "cell": x[0]}.get(form, x)
    leaves = [x, *hx, *module.parameters()]
    for _ in range(4):
        results = list_float_tensors(module(module_input, hx, **keywords))
        doutputs = [*map(torch.randn_like, results)]
        gradients = torch.autograd.grad(results, leaves, doutputs, True, create_graph=form == "second derivative")
        integers = [*keywords.values(), *([module_input.batch_sizes] if form == "packed" else [])]
        for tensor in *leaves, *results, *doutputs, *gradients, *integers:
            assert tensor.untyped_storage().resizable()
            assert tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    assert torch.ones(100_000, out=results[1].detach_().resize_(0)).sum() == 100_000


@contextlib.contextmanager
def free_storages(tensors):
    """Free them as FSDP does, and restore their values at other addresses on exit."""
    values = [tensor.detach().clone() for tensor in tensors]
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    nan_tensors = [torch.full_like(value, torch.nan) for value in values for _ in range(20)]
    yield
    for tensor, value in zip(tensors, values, strict=True):
        tensor.untyped_storage().resize_(value.untyped_storage().nbytes())
        tensor.data.copy_(value)
    del nan_tensors


@pytest.mark.parametrize("steps", [T, 30_000])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2}, {"num_layers": 2, "bidirectional": True}])
def test_backward_reads_reallocated_storages(options, steps):
    module, x = make_module_pair("LSTM", D, H, **options)[0], randn(steps, N, D)
    result = module(x)
    expected = [tensor.clone() for tensor in append_gradients(result, module, x)]
    with free_storages([x, *module.parameters()]), pytest.raises(RuntimeError, match="storage of 0 bytes"):
        compute_loss(result).backward(retain_graph=True)
    with fastrnn.profile() as profile:
        assert_same(append_gradients(result, module, x), expected, tolerance=0)
    assert not any(layer.phases["recurrence"] for layer in profile.layers)
    assert_same(module(x), result, tolerance=0)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "GRUCell"])
def test_backward_allows_freed_biases(kind):
    x, results = randn(N, D), []
    for module in make_module_pair(kind, D, H):
        total = compute_loss(module(x))
        with free_storages([parameter for name, parameter in module.named_parameters() if "bias" in name]):
            results.append(torch.autograd.grad(total, [x, *module.parameters()]))
    assert_same(*results)
    assert_engine_ran()


def test_a_call_with_freed_weights_raises():
    module, x = make_module_pair("GRU", D, H)[0], randn(T, N, D)
    module(x)
    with free_storages([module.bias_hh_l0]), pytest.raises(RuntimeError, match="storage of 0 bytes"):
        module(x)


@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, lambda dy: torch.complex(dy, -dy).conj().imag], ids=["sparse", "negated"]
)
def test_a_gradient_without_plain_memory_goes_to_pytorch(convert):
    module, x, dy = make_module_pair("GRU", D, H)[0], randn(T, N, D), torch.randn(T, N, H).double()
    y, _ = module(x)
    expected = torch.autograd.grad(y, x, dy, retain_graph=True)
    assert_same(torch.autograd.grad(y, x, convert(dy)), expected)


@pytest.fixture
def make_pooled_output(monkeypatch):
    monkeypatch.setattr(pool, "_entries", {})
    module, x = fastrnn.torch.RNN(1, 64).requires_grad_(False), torch.ones(64, memory.MIN_POOLED_OUTPUT_SIZE // 4096, 1)
    module(x)
    return lambda: module(x)[0]


def test_a_large_output_reuses_the_storage_of_a_dropped_one(make_pooled_output):
    address = make_pooled_output().data_ptr()
    other_tensor = torch.empty(memory.MIN_POOLED_OUTPUT_SIZE)  # it would get that address from malloc
    y = make_pooled_output()
    assert y.data_ptr() == address != other_tensor.data_ptr()
    assert y._base is None and y.add_(1).detach_().resize_(10**6).numel() == 10**6


@pytest.mark.parametrize(
    "retain", [lambda y: y[1:], torch.Tensor.untyped_storage, torch.Tensor.numpy, torch.utils.dlpack.to_dlpack]
)
def test_any_reference_to_an_output_prevents_its_reuse(make_pooled_output, retain):
    y = make_pooled_output()
    address, reference = y.data_ptr(), retain(y)
    del y
    assert make_pooled_output().data_ptr() != address
    del reference


@pytest.mark.parametrize("alter", [torch.Tensor.numpy, torch.Tensor.share_memory_, lambda y: y.resize_(10**6)])
def test_an_altered_storage_is_not_reused(make_pooled_output, alter):
    alter(make_pooled_output())
    storage = make_pooled_output().untyped_storage()
    assert storage.resizable() and not storage.is_shared() and storage.nbytes() == 4 * memory.MIN_POOLED_OUTPUT_SIZE
