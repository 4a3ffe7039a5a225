"""`fastrnn.torch.scan` against the eager loop: results, gradients and side effects."""

import contextlib
import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import fastrnn
import fastrnn.torch
from fastrnn.engine import memory
from tests.compare import assert_close
from tests.scan.test_guards import count_traces

N, T, H = 4, 6, 10


class Cell(nn.Module):
    """Its step is `expression(self, h, x)`, followed by tanh."""

    def __init__(self, expression):
        super().__init__()
        torch.manual_seed(0)
        self.expression, self.gain = expression, nn.Parameter(torch.randn(H))
        self.linear, self.norm, self.rms, self.batch_norm = (
            nn.Linear(H, H),
            nn.LayerNorm(H),
            nn.RMSNorm(H),
            nn.BatchNorm1d(H),
        )
        self.lstm, self.gru, self.rnn = nn.LSTMCell(H, H), fastrnn.torch.GRUCell(H, H), nn.RNNCell(H, H, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(2 * H, 7), nn.ReLU(inplace=True), nn.Dropout(0.0), nn.Linear(7, H), nn.SiLU()
        )
        self.register_buffer("mask", torch.rand(H, H) < 0.5)
        self.register_buffer("count", torch.zeros(()))
        self.double()

    def forward(self, h, x):
        y = self.expression(self, h, x)
        return torch.tanh(y), y


class ReverseGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def detach_by_context(m, h, x):
    with torch.no_grad():
        gate = h.sigmoid()
    return gate * m.linear(h + x)


SUPPORTED = {
    "layer norm": lambda m, h, x: m.norm(m.linear(h) + x) + m.rms(x),
    "built-in cells": lambda m, h, x: sum(m.lstm(x, (h, -h))) + m.gru(x, h) + m.rnn(h),
    "sequential": lambda m, h, x: m.mlp(torch.cat([x, h], dim=-1)),
    "masked weights": lambda m, h, x: h @ (m.linear.weight * m.mask).t() + functional.softplus(m.gain) * x,
    "tensor on the left": lambda m, h, x: (
        (m.gain - h) * (m.gain > x) + m.gain / (2 + m.gain.abs() ** h) + m.gain.where(h > 0, x)
    ),
    "methods": lambda m, h, x: h.clamp(min=-0.3).mul(x.exp()).sub(h.var(1, keepdim=True)) + (x > 0).to(h.dtype),
    "shapes": lambda m, h, x: (
        torch.cat([*h.view(h.size(0), 2, -1).unbind(1)[::-1]], 1) + torch.cat(x.split([3, 7], 1)[::-1], 1)
    ),
    "activations": lambda m, h, x: (
        functional.elu(h) + functional.leaky_relu(x, 0.2) + functional.logsigmoid(h) + functional.softplus(x, 2)
    ),
    "softmax": lambda m, h, x: functional.softmax(m.linear(h), dim=-1) * x + torch.lerp(h, x, m.gain.sigmoid()),
    "maximum": lambda m, h, x: torch.maximum(h, m.gain) + torch.where(x < 0, x.amax(-1, keepdim=True), h.relu()),
}
UNSUPPORTED = {
    "detach": (lambda m, h, x: m.linear(h.detach()) + x, "detach is not supported"),
    "no_grad": (detach_by_context, "changes the grad mode"),
    "custom gradient": (lambda m, h, x: ReverseGradient.apply(m.linear(h)) + x, "has its own backward"),
    "dropout": (lambda m, h, x: functional.dropout(m.linear(h), 0.5) + x, "draws random numbers"),
    "noise": (lambda m, h, x: m.linear(h) + x * torch.randn(N, H, dtype=x.dtype), "draws random numbers"),
    "batch norm": (lambda m, h, x: m.batch_norm(h + x), "changes a tensor in place"),
    "counter": (lambda m, h, x: m.linear(h) + x * (m.count.add_(1) > 3), "changes a tensor in place"),
    "mean over the batch": (lambda m, h, x: m.linear(h) + x.mean(0), "mixes or moves the rows"),
    "max with indices": (lambda m, h, x: h + x.max(1, keepdim=True).values, "max is not supported"),
}


def draw_inputs():
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in ((N, H), (T, N, H))
    ]


def run_eagerly(step, h, xs):
    ys = []
    for x in xs:
        h, y = step(h, x)
        ys.append(y)
    return h, torch.stack(ys)


def list_effects(scan, cell, order=1):
    """The results, the gradients of that order, the buffers and the next random number."""
    torch.manual_seed(2)
    h0, xs = draw_inputs()
    h, ys = scan(cell, h0, xs)
    sources, loss = [h0, xs, *cell.parameters()], h.sum() + ys.sin().sum()
    for remaining in reversed(range(order)):
        gradients = torch.autograd.grad(loss, sources, create_graph=remaining > 0, materialize_grads=True)
        loss = sum(gradient.square().sum() for gradient in gradients)
    return [h, ys, *gradients, *(buffer.double() for buffer in cell.buffers()), torch.rand(1)]


def assert_same_effects(cell, scan=fastrnn.torch.scan, order=1):
    expected = list_effects(run_eagerly, copy.deepcopy(cell), order)
    for index, pair in enumerate(zip(list_effects(scan, cell, order), expected, strict=True)):
        assert_close(*(tensor.detach() for tensor in pair), f"tensor {index}")


def scan_strictly(*arguments):
    return fastrnn.torch.scan(*arguments, strict=True)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", SUPPORTED)
def test_a_supported_step_is_compiled(name, order):
    assert_same_effects(Cell(SUPPORTED[name]), scan_strictly, order)


def test_patched_cells_are_compiled_too():
    with fastrnn.torch.patch():
        assert_same_effects(Cell(SUPPORTED["built-in cells"]), scan_strictly)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_step_runs_as_a_plain_loop(name):
    expression, reason = UNSUPPORTED[name]
    with pytest.warns(RuntimeWarning, match=reason):
        assert_same_effects(Cell(expression))
    with pytest.raises(fastrnn.UnsupportedStepError, match=reason):
        scan_strictly(Cell(expression), *draw_inputs())


def test_a_hook_runs_at_every_step():
    cell, calls = Cell(SUPPORTED["layer norm"]), []
    cell.norm.register_forward_hook(lambda *_: calls.append(None))
    with pytest.warns(RuntimeWarning, match="LayerNorm that has hooks"):
        fastrnn.torch.scan(cell, *draw_inputs())
    assert len(calls) == T


def test_a_changed_mode_takes_effect_in_the_next_call():
    cell = Cell(lambda m, h, x: m.linear(h) * (0.3 if m.training else 0.7) + x)
    for is_training in True, False:
        assert_same_effects(cell.train(is_training), scan_strictly)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("last_only", [False, True])
@pytest.mark.parametrize("order", [1, 2])
def test_the_plain_loop_has_the_same_options(reverse, last_only, order):
    cell, resets = Cell(SUPPORTED["layer norm"]), torch.rand(N, T, generator=torch.Generator().manual_seed(0)) < 0.3
    options = {"reverse": reverse, "last_only": last_only, "resets": resets, "lengths": torch.tensor([T, 0, 2, 5])}
    options["mask"] = torch.rand(N, T, generator=torch.Generator().manual_seed(1)) < 0.7

    def scan(cell, h, xs):
        return fastrnn.torch.scan(cell, h, xs.transpose(0, 1), batch_first=True, strict=True, **options)

    fastrnn.torch.call_counts(reset=True)
    actual = list_effects(scan, cell, order)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        expected = list_effects(scan, cell, order)
    counts = fastrnn.torch.call_counts()
    assert (counts["engine"], counts["autocast or saved-tensor hooks"]) == (1, 1)
    for pair in zip(actual, expected, strict=True):
        assert_close(*(tensor.detach() for tensor in pair))


def test_transforms_and_other_devices_get_the_plain_loop():
    cell, (h, xs) = Cell(SUPPORTED["layer norm"]), draw_inputs()
    fastrnn.torch.call_counts(reset=True)
    gradient = torch.func.grad(lambda xs: fastrnn.torch.scan(cell, h, xs)[1].sum())(xs)
    assert_close(gradient.detach(), torch.autograd.grad(run_eagerly(cell, h, xs)[1].sum(), xs)[0])
    assert fastrnn.torch.scan(cell.to("meta"), h.to("meta"), xs.to("meta"))[1].shape == (T, N, H)
    assert fastrnn.torch.call_counts() == {"torch.func": 1, "device meta": 1}


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_all_tensors_stay_resizable(context):
    cell, (h, xs) = Cell(SUPPORTED["masked weights"]), draw_inputs()
    with context():
        results = scan_strictly(cell, h, xs)
    if results[1].requires_grad:
        results[1].sum().backward()
    tensors = *results, h, xs, xs.grad, cell.mask, cell.gain, cell.gain.grad
    assert all(tensor.untyped_storage().resizable() for tensor in tensors if tensor is not None)
    assert results[1].requires_grad == (context is contextlib.nullcontext)


@pytest.mark.parametrize(("budget", "T"), [(memory.DEFAULT_BUDGET, 3), (10_000_000, 200_000)])
def test_the_inputs_may_be_reused_before_backward(budget, T, monkeypatch):
    monkeypatch.setattr(memory, "_budget", budget)
    weight, xs = torch.ones(1, requires_grad=True), torch.ones(T, 1, 1)
    total, _ = scan_strictly(lambda h, x: (h + weight * x, None), torch.zeros(1, 1), xs)
    xs.zero_()
    total.sum().backward()
    assert weight.grad.item() == T
    with pytest.raises(RuntimeError, match="a second time"):
        total.sum().backward()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_tensor_that_the_loss_does_not_reach_gets_no_gradient(create_graph):
    decay, gain, xs = (torch.ones(shape, requires_grad=True) for shape in (2, 2, (3, 4, 2)))
    h, _ = fastrnn.torch.scan(lambda h, x: (h * decay, x * gain), torch.ones(4, 2), xs, strict=True)
    ddecay, dgain, dxs = torch.autograd.grad(h.sum(), (decay, gain, xs), allow_unused=True, create_graph=create_graph)
    assert (ddecay.tolist(), dgain, dxs) == ([12, 12], None, None)


@pytest.mark.parametrize("changed_index", range(3))
def test_changing_a_weight_after_forward_does_not_change_the_gradient(changed_index):
    torch.manual_seed(0)
    tensors = W, rate, mask = torch.randn(2, 2, requires_grad=True), torch.randn(2, requires_grad=True), torch.randn(2)

    def step(h, x):
        return (torch.tanh((h @ W) * rate + x * rate * mask + h * mask),) * 2

    loss = fastrnn.torch.scan(step, torch.ones(4, 2), torch.randn(3, 4, 2), strict=True)[1].sum()
    expected = torch.autograd.grad(loss, (W, rate), retain_graph=True)
    tensors[changed_index].detach().mul_(2)
    torch.testing.assert_close(torch.autograd.grad(loss, (W, rate)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("changed_index", range(3))
def test_a_second_derivative_reports_a_change_through_data(changed_index):
    torch.manual_seed(0)
    tensors = W, h0, xs = torch.randn(2, 2, requires_grad=True), torch.randn(4, 2), torch.randn(3, 4, 2)
    loss = fastrnn.torch.scan(lambda h, x: (torch.tanh(h @ W + x),) * 2, h0, xs, strict=True)[1].sum()
    tensors[changed_index].data.add_(1)
    with pytest.raises(RuntimeError, match="modified through"):
        torch.autograd.grad(loss, W, create_graph=True)


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_a_masked_step_reads_no_input_and_passes_the_gradient_of_its_carry(context):
    h0, xs = torch.ones(2, 1, requires_grad=True), torch.tensor([[[2.0], [torch.nan]]], requires_grad=True)
    with context():
        h, ys = fastrnn.torch.scan(lambda h, x: (x * x,) * 2, h0, xs, mask=torch.tensor([[1, 0]]), strict=True)
    dh0, dxs = torch.autograd.grad(h.sum(), (h0, xs))
    assert [a.ravel().tolist() for a in (h, ys, dh0, dxs)] == [[4, 1], [4, 0], [0, 1], [4, 0]]


@pytest.mark.parametrize("name", [name for name in SUPPORTED if name != "built-in cells"])
def test_new_weights_take_effect_without_a_trace(name):
    cell = Cell(SUPPORTED[name])
    with count_traces() as trace:
        list_effects(scan_strictly, cell)
        trace.reset_mock()
        for parameter in cell.parameters():
            parameter.data = parameter.data.flip(0) * 0.9
        cell.mask.logical_not_()
        assert_same_effects(cell, scan_strictly)
    assert not trace.called


class Model(nn.Module):
    """Its step is a new closure in each call."""

    def __init__(self):
        super().__init__()
        self.cell, self.scale = Cell(None), 0.3

    def forward(self, scan, h, xs):
        cell = self.cell

        def step(h, x):
            y = cell.mlp(torch.cat([cell.lstm(x, (h, h))[0], cell.rnn(x, h)], 1)) * self.scale
            return y + cell.gain[0] if cell.count > 0 or not self.training else cell.linear(y), y

        return scan(step, h, xs)


MODEL_CHANGES = {
    "attribute": lambda m: setattr(m, "scale", 0.6),
    "mode": lambda m: m.eval(),
    "branch on a buffer": lambda m: m.cell.count.add_(1),
    "submodule": lambda m: m.cell.mlp.__setitem__(1, nn.Tanh()),
    "appended module": lambda m: m.cell.mlp.append(nn.Sigmoid()),
    "removed bias": lambda m: setattr(m.cell.linear, "bias", None),
    "added bias": lambda m: setattr(m.cell.rnn, "bias_ih", nn.Parameter(torch.ones(H).double())),
    "tied bias": lambda m: setattr(m.cell.linear, "bias", m.cell.mlp[3].bias),
    "frozen weight": lambda m: m.cell.linear.weight.requires_grad_(False),
    "nonlinearity": lambda m: setattr(m.cell.rnn, "nonlinearity", "relu"),
    "forward of an instance": lambda m: setattr(m.cell.linear, "forward", torch.tanh),
    "parametrization": lambda m: nn.utils.parametrize.register_parametrization(m.cell.linear, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("name", MODEL_CHANGES)
def test_a_changed_module_takes_effect_in_the_next_call(name):
    model, inputs = Model(), draw_inputs()
    model(scan_strictly, *inputs)  # PyTorch imports modules during the first trace, which runs pytest's import hook
    with count_traces() as trace:
        model(scan_strictly, *inputs)
        trace.reset_mock()
        model(scan_strictly, *inputs)
    assert not trace.called
    MODEL_CHANGES[name](model)
    sources, results = [*inputs, *(p for p in model.parameters() if p.requires_grad)], []
    for scan in scan_strictly, run_eagerly:
        h, ys = model(scan, *inputs)
        gradients = torch.autograd.grad(h.sum() + ys.sum(), sources, materialize_grads=True)
        results.append([result.detach() for result in (ys, *gradients)])
    for pair in zip(*results, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_added_after_a_call_is_noticed(is_global):
    model = Model()
    model(scan_strictly, *draw_inputs())
    register = nn.modules.module.register_module_forward_hook if is_global else model.cell.linear.register_forward_hook
    with register(lambda *_: None), pytest.raises(fastrnn.UnsupportedStepError, match="has hooks"):
        model(scan_strictly, *draw_inputs())


def test_a_changed_tensor_in_a_slice_takes_effect():
    start, h0 = torch.tensor(0), torch.tensor([[3.0, 5.0]])
    for expected in 3.0, 5.0:
        assert fastrnn.torch.scan(lambda h, x: (h, h[:, start:][:, 0]), h0, length=1, strict=True)[1] == expected
        start.add_(1)


def test_a_method_added_to_tensors_is_traced_in_each_call(monkeypatch):
    scales, weight = [3.0], torch.ones(1)
    monkeypatch.setattr(torch.Tensor, "scale", lambda self: self * scales[0], raising=False)
    for scales[0] in 3.0, 5.0:
        h, _ = fastrnn.torch.scan(lambda h, x: (h * weight.scale(), None), torch.ones(1), length=1, strict=True)
        assert h == scales[0]


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_step_that_changes_a_weight_runs_as_a_plain_loop(has_grad):
    weight = nn.Parameter(torch.ones(1))

    def step_through_data(h, x):
        weight.data *= 2
        return h + weight, None

    step = step_through_data if has_grad else lambda h, x: (h + weight.mul_(2), None)
    with torch.set_grad_enabled(has_grad), pytest.warns(RuntimeWarning, match="changes a tensor in place"):
        h, _ = fastrnn.torch.scan(step, torch.zeros(1), length=3)
    assert (h.item(), weight.item()) == (14, 8)


@pytest.mark.parametrize("size", [1, 2_000_000])
def test_an_augmented_assignment_to_a_weight_of_any_size_runs_as_a_plain_loop(size):
    weights = [nn.Parameter(torch.ones(size))]

    def step(h, x):
        weights[0] *= 2
        return h + weights[0][:1], None

    with torch.no_grad(), pytest.warns(RuntimeWarning, match="changes a tensor in place"):
        h, _ = fastrnn.torch.scan(step, torch.zeros(1), length=3)
    assert (h.item(), weights[0][-1].item()) == (14, 8)


@pytest.mark.parametrize("make_module", [lambda: nn.LazyLinear(3), nn.LazyBatchNorm1d])
def test_a_lazy_module_is_initialized_by_the_plain_loop(make_module):
    module = make_module()
    with pytest.warns(RuntimeWarning, match="has hooks"):
        h, _ = fastrnn.torch.scan(lambda h, x: (module(h).relu_(), None), torch.ones(2, 3), length=1)
    assert torch.equal(h, module(torch.ones(2, 3)).relu())


def test_the_cache_keeps_no_module_or_tensor_alive():
    model, inputs = Model(), draw_inputs()
    for _ in range(2):
        model(scan_strictly, *inputs)[1].sum().backward()
    references = [*map(weakref.ref, (model, model.cell.linear.weight, model.cell.count, *inputs))]
    del model, inputs
    assert [reference() for reference in references] == [None] * 5
