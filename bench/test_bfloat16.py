"""Opt-in bfloat16 products: their speed on large layers, and their effect on the training loss."""

from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest

from bench.implementations import make_installed_peers, on_fastrnn
from bench.runner import Implementation, vary_thread_count
from bench.workloads import Problem
from fastrnn.codegen.target import HAS_BFLOAT16
from fastrnn.layers import TimeAffine, TimeEmbedding, TimeLSTM, TimeSoftmaxWithLoss
from fastrnn.optimizers import Adam

pytestmark = pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16 products")
TOLERANCE = 2e-2  # five roundings of 2^-8
LARGE_WORKLOADS = [f"{shape}-{cell}" for shape in ("words", "wide") for cell in ("lstm", "gru", "rnn")]


def make_bfloat16_implementations(problem):
    return [
        on_fastrnn.make_training(variant, bfloat16=True, tolerance=TOLERANCE) for variant in problem.list_variants()
    ]


@pytest.mark.parametrize("workload", LARGE_WORKLOADS)
def test_bfloat16_against_float32_peers(run_benchmark, workload):
    problem = Problem.from_workload(workload)
    run_benchmark(
        "bfloat16",
        workload,
        make_bfloat16_implementations(problem),
        make_installed_peers("make_training", problem, "on_torch", "on_jax", "on_numpy"),
    )


@pytest.mark.parametrize("workload", ["words-lstm", "wide-lstm"])
def test_bfloat16_against_pytorchs(run_benchmark, workload):
    torch = pytest.importorskip("torch")
    from bench.implementations import on_torch

    problem = Problem.from_workload(workload)
    # It keeps its state in bfloat16 too, so it is less accurate.
    peer = on_torch.make_module_pass(problem, torch.nn, 5 * TOLERANCE, torch.bfloat16)
    run_benchmark(
        "bfloat16-torch",
        workload,
        make_bfloat16_implementations(problem),
        vary_thread_count(replace(peer, name="torch.nn, bfloat16")),
    )


def train_language_model(bfloat16, steps=600, N=32, T=50, D=64, H=256):
    """The mean loss of the last 100 steps, predicting the next character of Python's reference manual."""
    symbols, text = np.unique(np.frombuffer("".join(topics.values()).encode(), np.uint8), return_inverse=True)
    rng = np.random.default_rng(0)

    def draw_weights(rows, columns):
        return rng.standard_normal((rows, columns), np.float32) / np.float32(np.sqrt(rows))

    layers = [
        TimeEmbedding(draw_weights(len(symbols), D)),
        TimeLSTM(draw_weights(D, 4 * H), draw_weights(H, 4 * H), np.zeros(4 * H, np.float32), bfloat16=bfloat16),
        TimeAffine(draw_weights(H, len(symbols)), np.zeros(len(symbols), np.float32)),
    ]
    loss, optimizer, losses = TimeSoftmaxWithLoss(), Adam(0.003), []
    for _ in range(steps):
        windows = text[rng.integers(len(text) - T, size=(N, 1)) + np.arange(T + 1)]
        values = windows[:, :-1]
        for layer in layers:
            values = layer.forward(values)
        losses.append(loss.forward(values, windows[:, 1:]))
        gradient = loss.backward()
        for layer in reversed(layers):
            gradient = layer.backward(gradient)
        optimizer.update([p for layer in layers for p in layer.params], [g for layer in layers for g in layer.grads])
    return float(np.mean(losses[-100:]))


def test_bfloat16_trains_to_the_same_loss(run_benchmark):
    float32_loss, bfloat16_loss = train_language_model(False), train_language_model(True)
    assert bfloat16_loss == pytest.approx(float32_loss, rel=0.02)

    def make_implementation(name, bfloat16):
        return Implementation(
            name, lambda: train_language_model(bfloat16, steps=50), np.isfinite, on_fastrnn.limit_threads
        )

    note = f"After 600 steps the loss is {float32_loss:.4f} in float32 and {bfloat16_loss:.4f} in bfloat16."
    run_benchmark(
        "bfloat16-training",
        "50 steps",
        [make_implementation("bfloat16", True)],
        [make_implementation("float32", False)],
        note=note,
    )
