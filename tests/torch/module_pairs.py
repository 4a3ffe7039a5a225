"""Pairs of a fastrnn module and a `torch.nn` module with the same weights, and comparisons of their results."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fastrnn.torch
from tests.compare import assert_close

SEQUENCES = ["RNN", "LSTM", "GRU"]
CELLS = ["RNNCell", "LSTMCell", "GRUCell"]


def make_module_pair(kind, *args, dtype=torch.float64, **kwargs):
    fastrnn_module, torch_module = (
        getattr(library, kind)(*args, dtype=dtype, **kwargs) for library in (fastrnn.torch, nn)
    )
    torch_module.load_state_dict(fastrnn_module.state_dict())
    return fastrnn_module, torch_module


def randn(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def make_random_state(module, *rows, dtype=torch.float64):
    if isinstance(module, nn.RNNBase):
        rows = (module.num_layers * (1 + module.bidirectional), *rows)
    h = randn(*rows, getattr(module, "proj_size", 0) or module.hidden_size, dtype=dtype)
    return (h, randn(*rows, module.hidden_size, dtype=dtype)) if isinstance(module, nn.LSTM | nn.LSTMCell) else h


def list_float_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def compute_loss(result):
    """Depends on every element, by weights that depend only on the shapes."""
    generator = torch.Generator().manual_seed(1)
    return sum((leaf * torch.randn(leaf.shape, generator=generator)).sum() for leaf in list_float_tensors(result))


def append_gradients(result, *sources):
    """The result, then the gradients of its loss for modules' parameters and for tensors."""
    leaves = [leaf for s in sources for leaf in (s.parameters() if isinstance(s, nn.Module) else list_float_tensors(s))]
    return [*list_float_tensors(result), *torch.autograd.grad(compute_loss(result), leaves, retain_graph=True)]


def assert_same(actual, expected, tolerance=None):
    for k, (actual_tensor, expected_tensor) in enumerate(
        zip(list_float_tensors(actual), list_float_tensors(expected), strict=True)
    ):
        assert_close(actual_tensor.detach().numpy(), expected_tensor.detach().numpy(), f"tensor {k}", tolerance)


def assert_modules_agree(fastrnn_module, torch_module, *inputs):
    assert_same(
        append_gradients(fastrnn_module(*inputs), fastrnn_module, inputs),
        append_gradients(torch_module(*inputs), torch_module, inputs),
    )
    assert_engine_ran()


def pop_call_paths():
    """Return the keys of `call_counts`, and reset it."""
    return set(fastrnn.torch.call_counts(reset=True))


def assert_engine_ran():
    assert pop_call_paths() == {"engine"}
