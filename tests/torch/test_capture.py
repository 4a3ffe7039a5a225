"""Tracing, scripting, exporting and compiling a model that holds a recurrent module."""

import copy
import io

import pytest
import torch
from torch import nn

import fastrnn.torch
from tests.torch.module_pairs import CELLS, SEQUENCES, append_gradients, assert_same, pop_call_paths, randn

pytestmark = pytest.mark.filterwarnings(r"ignore:.*torch\.jit\..* (is|are) (deprecated|not supported)")


class Model(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.before, self.recurrent, self.after = nn.Linear(3, 3), recurrent, nn.Linear(5, 2)

    def forward(self, x):
        return self.after(self.recurrent(self.before(x).tanh())[0]).sin()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:The tensor attributes")
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell"])
@pytest.mark.parametrize(
    "capture, expected",
    [
        (lambda model, x: torch.jit.trace(model, x, check_trace=False), {"tracing"}),
        (lambda model, x: torch.jit.script(model), set()),
        (lambda model, x: torch.export.export(model, (x,)).module(), {"compiling or exporting"}),
    ],
    ids=["trace", "script", "export"],
)
def test_captured_graphs_contain_the_recurrence(library, kind, capture, expected):
    model = Model(getattr(library, kind)(3, 5)).double()
    captured = capture(copy.deepcopy(model), randn(4, 3).detach())
    assert pop_call_paths() - {"dispatch mode"} == expected  # strict export also runs the module on fake tensors
    x = randn(4, 3)
    assert_same(captured(x), model(x))
    assert pop_call_paths() == {"engine"}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Exporting a model")
def test_onnx_export(library):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    module, file, x = library.LSTM(3, 5), io.BytesIO(), torch.randn(4, 1, 3)
    torch.onnx.export(module, (torch.zeros_like(x),), file, input_names=["x"], dynamo=False)
    assert pop_call_paths() == {"tracing"}
    results = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_same([torch.from_numpy(result) for result in results], module(x))


@pytest.mark.parametrize("kind, expected", [("LSTM", {"engine"}), ("LSTMCell", set())])
def test_compile(library, kind, expected):
    """PyTorch breaks the graph at a sequence module, which then runs on the engine. A cell joins the graph."""
    torch.compiler.reset()
    model, x = Model(getattr(library, kind)(3, 5)).double(), randn(4, 3)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=kind in CELLS)
    result = append_gradients(compiled(x), model, x)
    assert pop_call_paths() == expected
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
    assert_same(result, append_gradients(model(x), model, x))


@pytest.mark.parametrize("kind", SEQUENCES + CELLS)
def test_scripting_does_not_modify_the_model(kind):
    recurrent = getattr(fastrnn.torch, kind)(3, 5)
    model, x, file = Model(recurrent).double(), randn(4, 3), io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    assert model.recurrent is recurrent
    assert_same(torch.jit.load(io.BytesIO(file.getvalue()))(x), model(x))
    assert fastrnn.torch.call_counts() == {"engine": 1}


@pytest.mark.parametrize("kind", SEQUENCES + CELLS)
def test_fx_keeps_a_module_as_one_node(library, kind):
    model, x = Model(getattr(library, kind)(3, 5)).double(), randn(4, 3)
    traced = torch.fx.symbolic_trace(model)
    assert ("call_module", "recurrent") in [(node.op, node.target) for node in traced.graph.nodes]
    assert_same(traced(x), model(x))
    assert pop_call_paths() == {"engine"}


class MaskedModel(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x, lengths, resets, mask):
        return self.recurrent(x, lengths=lengths, resets=resets, mask=mask)


def make_masked_inputs(T, batch_first=False):
    shape = (2, T) if batch_first else (T, 2)
    return torch.randn(*shape, 3), torch.tensor([T - 3, T]), torch.rand(shape) < 0.2, torch.rand(shape) < 0.7


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", SEQUENCES)
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_trace_with_lengths_runs_at_any_length(kind, batch_first):
    model = MaskedModel(getattr(fastrnn.torch, kind)(3, 5, 2, bidirectional=True, batch_first=batch_first))
    traced = torch.jit.trace(model, make_masked_inputs(10, batch_first), check_trace=False)
    for T in 20, 4:
        inputs = make_masked_inputs(T, batch_first)
        assert_same(traced(*inputs), model(*inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Constant folding")
def test_an_onnx_export_with_lengths_runs_at_any_length():
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    model, file = MaskedModel(fastrnn.torch.LSTM(3, 5, bidirectional=True)), io.BytesIO()
    names, axes = ["x", "lengths", "resets", "mask"], {"x": [0], "resets": [0], "mask": [0]}
    with pytest.warns(UserWarning, match="No names were found"):
        torch.onnx.export(model, make_masked_inputs(10), file, input_names=names, dynamic_axes=axes, dynamo=False)
    inputs = make_masked_inputs(20)
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    results = onnxruntime.InferenceSession(file.getvalue()).run(None, feed)
    assert_same([*map(torch.from_numpy, results)], model(*inputs))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_an_export_with_lengths_refuses_a_dynamic_length():
    model, inputs = MaskedModel(fastrnn.torch.GRU(3, 5)), make_masked_inputs(10)
    assert_same(torch.export.export(model, inputs, strict=False).module()(*inputs), model(*inputs))
    steps = {0: torch.export.Dim("T", min=4)}
    with pytest.raises(RuntimeError, match="the number of steps is dynamic"):
        torch.export.export(model, inputs, dynamic_shapes=(steps, None, steps, steps), strict=False)
