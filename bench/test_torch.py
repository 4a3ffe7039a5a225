"""`fastrnn.torch` against `torch.nn` in the forms that real models use, beyond the plain float32 pass."""

from dataclasses import replace

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn.torch
from bench.implementations.on_torch import limit_threads
from bench.runner import Implementation, list_thread_counts
from bench.workloads import PEER_TOLERANCE, SHAPES
from tests.torch.module_pairs import assert_same

TABLE = "pytorch"
parametrize_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


def make_implementation(build, library, dtype):
    """`build(library, dtype)` returns the call to time. Its first result must match `torch.nn`'s in float64."""

    def build_with_seed(library, dtype):
        torch.manual_seed(0)
        return build(library, dtype)

    expected, tolerance = build_with_seed(nn, torch.float64)(), PEER_TOLERANCE if library is nn else None

    def check(result):
        assert_same(result, expected, tolerance)
        assert set(fastrnn.torch.call_counts(reset=True)) <= {"engine"}

    return Implementation(library.__name__, build_with_seed(library, dtype), check, limit_threads)


def make_peers(build, dtype=torch.float32):
    """A model for each thread count, since a call that trains changes what the next one returns."""
    return [replace(make_implementation(build, nn, dtype), threads=count) for count in list_thread_counts()]


def make_subjects_and_peers(build, dtype=torch.float32):
    return [make_implementation(build, fastrnn.torch, dtype)], make_peers(build, dtype)


def draw(dtype, *shape):
    """The same values in either dtype."""
    return torch.randn(shape).to(dtype)


def make_training_call(run, module, x, dy):
    leaves = (x.requires_grad_(), *module.parameters())

    def call():
        y = run()
        return y, torch.autograd.grad(y, leaves, dy)

    return call


def make_packed_builder(kind, T):
    def build(library, dtype):
        module = getattr(library, kind)(32, 64).to(dtype)
        x = pack_padded_sequence(draw(dtype, T, 32, 32), torch.linspace(T, T // 4, 32).long())
        return make_training_call(lambda: module(x)[0].data, module, x.data, draw(dtype, len(x.data), 64))

    return build


@parametrize_kind
def test_packed(run_benchmark, kind):
    run_benchmark(TABLE, f"packed {kind}", *make_subjects_and_peers(make_packed_builder(kind, 512)))


def test_pitfalls_of_packing(run_benchmark):
    long, short = (make_implementation(make_packed_builder("LSTM", T), fastrnn.torch, torch.float32) for T in (512, 64))
    eight_short = replace(short, name="baseline", call=lambda: [short.call() for _ in range(8)][-1])
    run_benchmark("pitfalls", "packed, T = 512 against 8 of 64", [replace(long, name="case")], [eight_short])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "row, dtype, proj_size", [("float64 LSTM", torch.float64, 0), ("projected LSTM", torch.float32, 32)]
)
def test_unfused_lstm(run_benchmark, row, dtype, proj_size):
    N, T, D, H = SHAPES["activity"]

    def build(library, dtype):
        module, x = library.LSTM(D, H, proj_size=proj_size).to(dtype), draw(dtype, T, N, D)
        return make_training_call(lambda: module(x)[0], module, x, draw(dtype, T, N, proj_size or H))

    run_benchmark(TABLE, row, *make_subjects_and_peers(build, dtype))


def run_stepwise(module, x, state_mask=None):
    """One call per step, as in reinforcement learning. `state_mask` (T, N, 1) is 0 where an episode starts."""
    is_cell, state, ys = isinstance(module, nn.RNNCellBase), None, []
    for t, step in enumerate(x.unbind() if is_cell else x.split(1)):
        if state_mask is not None and state is not None:
            state = tuple(part * state_mask[t] for part in state) if isinstance(state, tuple) else state * state_mask[t]
        if is_cell:
            state = module(step, state)
            ys.append(state[0] if isinstance(state, tuple) else state)
        else:
            y, state = module(step, state)
            ys.append(y)
    return torch.stack(ys) if is_cell else torch.cat(ys)


@parametrize_kind
def test_resets(run_benchmark, kind):
    """The peer is the faster of a loop over the module and a loop over its cell."""
    N, T, D, H = SHAPES["agent"]

    def make_builder(peer_kind):
        def build(library, dtype):
            module = getattr(library, peer_kind if library is nn else kind)(D, H).to(dtype)
            x, resets = draw(dtype, T, N, D), torch.rand(T, N) < 0.03
            state_mask = (~resets[..., None]).to(dtype)

            def run():
                return run_stepwise(module, x, state_mask) if library is nn else module(x, resets=resets)[0]

            return make_training_call(run, module, x, draw(dtype, T, N, H))

        return build

    subjects, peers = make_subjects_and_peers(make_builder(kind))
    peers += make_peers(make_builder(f"{kind}Cell"))
    run_benchmark(TABLE, f"3% resets, {kind}", subjects, peers)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
@pytest.mark.parametrize("work", ["training", "inference"])
def test_one_call_per_step(run_benchmark, kind, work):
    N, T, D, H = SHAPES["agent"]

    def build(library, dtype):
        module, x = getattr(library, kind)(D, H).to(dtype), draw(dtype, T, N, D)
        if work == "inference":
            return torch.no_grad()(lambda: run_stepwise(module, x))
        return make_training_call(lambda: run_stepwise(module, x), module, x, draw(dtype, T, N, H))

    run_benchmark(TABLE, f"call per step, {kind}, {work}", *make_subjects_and_peers(build))


def test_whole_model(run_benchmark):
    """A training step of a classifier, so that the engine runs between PyTorch's own threaded operations."""
    N, T, D, H = SHAPES["activity"]

    def build(library, dtype):
        before, gru, after = nn.Linear(D, H), library.GRU(H, H, 2, batch_first=True), nn.Linear(H, 6)
        parameters = list(nn.ModuleList([before, gru, after]).to(dtype).parameters())
        optimizer, x, labels = torch.optim.Adam(parameters), draw(dtype, N, T, D), torch.randint(6, (N,))

        def call():
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(after(gru(before(x))[0][:, -1]), labels)
            loss.backward()
            optimizer.step()
            return loss, [parameter.grad for parameter in parameters]

        return call

    run_benchmark(TABLE, "whole model", *make_subjects_and_peers(build))
