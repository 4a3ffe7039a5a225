"""The documented cells against PyTorch, and the compiled programs of equivalent forms of the LSTM."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fastrnn
from fastrnn.codegen.jit import build_listeners
from fastrnn.codegen.target import HAS_BFLOAT16
from fastrnn.engine import memory
from fastrnn.graph.program import Product
from fastrnn.layers import TimeLSTM, TimeScan
from fastrnn.numpy.trees import flatten
from tests.compare import assert_close
from tests.scan.cells import CELL_NAMES, draw_arguments, load_cells

CELLS = load_cells()
TORCH_NAMES = ("exp", "sqrt", "tanh", "log1p", "maximum", "mean", "concatenate")
TORCH_CELLS = load_cells(
    SimpleNamespace(**{name: getattr(torch, name) for name in TORCH_NAMES}, split=lambda a, k, axis: a.chunk(k, axis))
)


@pytest.mark.parametrize("name", CELL_NAMES)
@pytest.mark.parametrize(("N", "T", "D", "H"), [(7, 9, 3, 21), (50, 12, 20, 40)])
def test_a_documented_cell_has_pytorchs_gradients(name, N, T, D, H):
    *arguments, dys = draw_arguments(name, N, T, D, H, np.float32)
    (_, ys), vjp = fastrnn.scan_vjp(getattr(CELLS, name), *arguments)

    params, states, (xs,) = (
        [torch.tensor(leaf, dtype=torch.float64, requires_grad=True) for leaf in flatten(tree)[0]] for tree in arguments
    )
    carry, outputs = states if len(states) > 1 else states[0], []
    for x in xs:
        carry, y = getattr(TORCH_CELLS, name)(params, carry, x)
        outputs.append(y)
    gradients = torch.autograd.grad(torch.stack(outputs), [*params, *states, xs], torch.tensor(dys, dtype=xs.dtype))
    assert_close(ys, torch.stack(outputs).detach())
    for index, pair in enumerate(zip(flatten(vjp(None, dys))[0], gradients, strict=True)):
        assert_close(*pair, f"gradient {index}")


def lstm_with_concatenation(params, carry, x):
    (Wx, Wh, b), (h, c), H = params, carry, carry[0].shape[1]
    gates = np.hstack((x, h)).dot(np.concatenate([Wx, Wh])) + b
    f, (i, o) = CELLS.sigmoid(gates[:, :H]), np.hsplit(CELLS.sigmoid(gates[:, 2 * H :]), 2)
    c = f * c + i * np.tanh(gates[:, H : 2 * H])
    return (o * np.tanh(c), c), o * np.tanh(c)


def lstm_gate_by_gate(params, carry, x):
    h, c = carry
    f, g, i, o = (x @ Wx + h @ Wh + b for Wx, Wh, b in zip(*(np.split(p, 4, -1) for p in params), strict=True))
    c *= CELLS.sigmoid(f)
    c += CELLS.sigmoid(i) * np.tanh(g)
    h = CELLS.sigmoid(o) * np.tanh(c)
    return (h, c), h


@pytest.mark.parametrize("step", [CELLS.lstm, lstm_with_concatenation, lstm_gate_by_gate])
def test_every_form_of_the_lstm_compiles_to_the_built_in_schedule(step):
    params, (h, _), xs, dys = draw_arguments("lstm", 6, 11, 5, 24, np.float32)
    xs, dys, options = xs.swapaxes(0, 1), dys.swapaxes(0, 1), {"lengths": [11, 0, 3, 7, 11, 1]}
    layer, built_in = TimeScan(step, params, (0 * h[0], 0 * h[0])), TimeLSTM(*params)
    ys, (report,) = fastrnn.explain(layer.forward, xs, **options)
    assert_close(ys, built_in.forward(xs, **options))
    actual, expected = ([model.backward(dys), *model.grads] for model in (layer, built_in))
    for pair in zip([*actual, *layer.dstate], [*expected, built_in.dh, built_in.dc], strict=True):
        assert_close(*pair)

    phases = [commands for program in report.list_programs().values() for commands in program.phases]
    kinds = ["".join("P" if isinstance(command, Product) else "L" for command in commands) for commands in phases]
    assert kinds == ["P", "PLL", "", "", "LP", "P"]  # products and loops: before, in and after the steps
    tape = report.fused.layer.step.lay_out_tape(report.fused.layer.plan.tape.format)
    assert sorted(node.op for node in tape.locations) == ["carry", "carry", "sigmoid", "sigmoid", "sigmoid", "tanh"]


def test_new_sizes_and_constants_compile_nothing():
    def run_pass(N, T, H, scale):
        params, h, xs, dys = draw_arguments("ctrnn", N, T, 3, H, np.float32)
        _, vjp = fastrnn.scan_vjp(lambda params, h, x: CELLS.ctrnn(params, h, x * scale), params, h, xs, threads=1)
        vjp(None, dys)

    run_pass(3, 5, 20, 0.3)
    builds = []
    build_listeners.append(lambda name, *_: builds.append(name))
    try:
        run_pass(11, 40, 50, 0.7)
    finally:
        build_listeners.pop()
    assert builds == []


def test_a_long_pass_stays_within_the_budget_with_the_same_bits(monkeypatch):
    params, carry, xs, dys = draw_arguments("layer_norm_lstm", 2, 60_000, 2, 16, np.float32)

    def run_pass():
        (results, vjp), (report,) = fastrnn.explain(fastrnn.scan_vjp, CELLS.layer_norm_lstm, params, carry, xs)
        return report.fused.kept_bytes, flatten((results, vjp(None, dys)))[0]

    full_tape_bytes, expected = run_pass()
    monkeypatch.setattr(memory, "_budget", 20_000_000)
    kept_bytes, actual = run_pass()
    assert kept_bytes < 20_000_000 < full_tape_bytes
    assert all(map(np.array_equal, actual, expected))


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16 products")
def test_bfloat16_is_close_to_float32_but_not_equal():
    *arguments, _ = draw_arguments("lem", 9, 12, 35, 67, np.float32)
    rounded, exact = (fastrnn.scan(CELLS.lem, *arguments, bfloat16=flag)[1] for flag in (True, False))
    assert_close(rounded, exact, tolerance=2e-2)
    assert not np.array_equal(rounded, exact)
