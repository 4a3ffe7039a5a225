"""Calls that the engine does not support return PyTorch's result, and count the reason."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn.torch
from tests.torch.module_pairs import (
    CELLS,
    SEQUENCES,
    append_gradients,
    assert_same,
    compute_loss,
    list_float_tensors,
    make_module_pair,
    make_random_state,
    pop_call_paths,
    randn,
)

pytestmark = pytest.mark.filterwarnings(r"ignore:.*torch\.jit\..* (is|are) (deprecated|not supported)")


@pytest.mark.parametrize("kind", SEQUENCES + CELLS)
def test_other_dtypes_and_devices(kind):
    fastrnn_module, torch_module = make_module_pair(kind, 3, 5, dtype=torch.bfloat16)
    x = randn(4, 3, dtype=torch.bfloat16)
    assert all(map(torch.equal, list_float_tensors(fastrnn_module(x)), list_float_tensors(torch_module(x))))
    assert list_float_tensors(fastrnn_module.to("meta")(x.to("meta")))[0].is_meta
    assert fastrnn.torch.call_counts() == {"dtype torch.bfloat16": 1, "device meta": 1}


def test_tensor_subclasses_keep_their_type():
    class Tagged(torch.Tensor):
        pass

    assert type(fastrnn.torch.GRU(3, 5)(torch.randn(4, 3).as_subclass(Tagged))[0]) is Tagged
    assert pop_call_paths() == {"type Tagged"}


@pytest.mark.parametrize("kind", [*SEQUENCES, *CELLS, "packed"])
def test_second_derivatives_through_chained_calls(kind):
    x, results = randn(4, 3) if kind in CELLS else randn(4, 2, 3), []
    options = {} if kind in CELLS else {"num_layers": 2, "bidirectional": True}
    for module in make_module_pair("LSTM" if kind == "packed" else kind, 3, 5, **options):
        sequence = pack_padded_sequence(x, [2, 4], enforce_sorted=False) if kind == "packed" else x
        first = module(sequence)
        total = compute_loss(
            [t.square() for t in list_float_tensors(module(sequence, first if kind in CELLS else first[1]))]
        )
        gradients = torch.autograd.grad(total, [x, *module.parameters()], create_graph=True)
        results.append(append_gradients(gradients, module, x))
    assert_same(*results)
    assert pop_call_paths() == {"engine", "second derivative"}


@pytest.mark.parametrize(
    ("kind", "options"), [("LSTM", {}), ("LSTM", {"num_layers": 2, "dropout": 0.3}), ("LSTMCell", {})]
)
def test_unbatched_second_derivatives_match(kind, options):
    modules, results = make_module_pair(kind, 3, 5, **options), []
    x, hx = randn(3) if kind in CELLS else randn(4, 3), make_random_state(modules[0])
    for module in modules:
        torch.manual_seed(1)
        gradients = torch.autograd.grad(compute_loss(module(x, hx)), [x, *hx], create_graph=True)
        results.append(append_gradients(gradients, module, x, hx))
    assert_same(*results)
    assert pop_call_paths() == {"engine", "second derivative"}


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_second_derivatives_use_the_dropout_masks_of_the_forward_pass(bidirectional, packed):
    options = {"dropout": 0.4, "recurrent_dropout": 0.3, "bidirectional": bidirectional}
    module, x = fastrnn.torch.GRU(3, 5, 3, dtype=torch.float64, **options), randn(4, 2, 3)
    mask = torch.tensor([[1, 0], [0, 1], [1, 1], [1, 0]])

    def run(x):
        torch.manual_seed(1)
        return compute_loss(module(pack_padded_sequence(x, [4, 2])) if packed else module(x, lengths=[3, 4], mask=mask))

    assert_same(torch.autograd.grad(run(x), x, create_graph=True), torch.autograd.grad(run(x), x))
    assert torch.autograd.gradgradcheck(run, x, fast_mode=True)


@pytest.mark.parametrize(
    "differentiate, expected",
    [
        (lambda f, x: torch.func.grad(f)(x), {"torch.func"}),
        (lambda f, x: torch.func.jvp(f, (x,), (x,)), {"torch.func"}),
        (lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True), {"engine", "batched gradients"}),
        (lambda f, x: torch.vmap(lambda v: torch.autograd.grad(f, x, v))(x[0, 0]), {"engine", "torch.func"}),
    ],
    ids=["grad", "jvp", "vectorized jacobian", "vmap of backward"],
)
def test_transforms(differentiate, expected):
    x, results = randn(4, 2, 3), []
    for module in make_module_pair("GRU", 3, 5):

        def run(x, module=module):
            return module(x)[0].square().sum()

        results.append(differentiate(run(x) if expected == {"engine", "torch.func"} else run, x))
    assert_same(*results)
    assert pop_call_paths() == expected


def test_per_sample_gradients_with_lengths():
    module, _ = make_module_pair("GRU", 3, 5)
    x, lengths = randn(2, 4, 3), torch.tensor([4, 2])
    gradients = torch.vmap(torch.func.grad(lambda x, length: module(x, lengths=length)[1].sum()))(x, lengths)
    assert pop_call_paths() == {"torch.func"}
    assert_same(gradients, torch.autograd.grad(module(x.transpose(0, 1), lengths=lengths)[1].sum(), x))


def test_forward_mode():
    x = randn(4, 2, 3)
    with forward_ad.dual_level():
        assert_same(*(forward_ad.unpack_dual(m(forward_ad.make_dual(x, x))[0]) for m in make_module_pair("GRU", 3, 5)))
    assert pop_call_paths() == {"forward-mode derivative"}


@pytest.mark.parametrize("on_instance", [False, True])
@pytest.mark.parametrize("name", ["permute_hidden", "check_forward_args", "check_input", "get_expected_hidden_size"])
def test_an_overridden_method_is_called_as_in_pytorch(library, name, on_instance):
    def run(base_class):
        torch.manual_seed(0)
        module, calls = type("Subclass", (base_class,), {})(3, 5), []
        module(torch.ones(4, 2, 3), torch.ones(1, 2, 5))

        def method(self, *arguments):
            calls.append(name)
            result = getattr(base_class, name)(self, *arguments)
            return 2 * result if name == "permute_hidden" else result

        setattr(*((module, name, method.__get__(module)) if on_instance else (type(module), name, method)))
        return module(torch.ones(4, 2, 3), torch.ones(1, 2, 5)), calls

    actual, actual_calls = run(library.GRU)
    assert pop_call_paths() == {"engine", "overridden method"}
    fastrnn.torch.unpatch()
    expected, expected_calls = run(nn.GRU)
    assert_same(actual, expected)
    assert actual_calls == expected_calls != []


def test_permute_hidden_is_called_with_lengths_too():
    fastrnn_module, torch_module = make_module_pair("GRU", 3, 5)
    fastrnn_module.permute_hidden = torch_module.permute_hidden = lambda hx, permutation: 2 * hx
    x, hx = randn(4, 2, 3), randn(1, 2, 5)
    assert_same(fastrnn_module(x, hx, lengths=[4, 4]), torch_module(x, hx))


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_a_function_mode_sees_pytorchs_operation(kind):
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.add(function.__name__)
            return function(*args, **kwargs or {})

    (fastrnn_module, torch_module), x, names = make_module_pair(kind, 3, 5), randn(4, 3), set()
    with Recorder():
        fastrnn_module(x)
    assert names & {"gru", "gru_cell"} and pop_call_paths() == {"function mode"}
    with torch.device("meta"):  # a function mode too
        result = fastrnn_module(x)
    assert_same(result, torch_module(x))
    assert pop_call_paths() == {"engine"}


def run_penalty_step(module, x, plain_count=0):
    total = sum(compute_loss(module(x.detach())) for _ in range(plain_count))
    (dx,) = torch.autograd.grad(compute_loss(module(x)), x, create_graph=True)
    return torch.autograd.grad(total + dx.square().sum(), [*module.parameters()])


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_repeated_second_derivatives_go_to_pytorch_until_they_stop(kind):
    (fastrnn_module, torch_module), x = make_module_pair(kind, 3, 5), randn(4, 3)
    expected = run_penalty_step(torch_module, x)
    for _ in range(50):
        assert_same(run_penalty_step(fastrnn_module, x), expected)
    counts = fastrnn.torch.call_counts()
    assert counts == {"engine": 3, "second derivative": 3, "repeated second derivatives": 47}
    for _ in range(32):
        compute_loss(fastrnn_module(x)).backward()
    pop_call_paths()
    compute_loss(fastrnn_module(x)).backward()
    assert pop_call_paths() == {"engine"}


def test_occasional_second_derivatives_stay_on_the_engine():
    module, x = make_module_pair("GRU", 3, 5)[0], randn(4, 3)
    for _ in range(5):
        run_penalty_step(module, x, plain_count=2)
    assert pop_call_paths() == {"engine", "second derivative"}
