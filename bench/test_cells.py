"""Training passes of users' own step functions."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from bench.implementations import on_fastrnn
from bench.loops import steps
from bench.loops.problems import LOOP_SIZES, LOOP_WORKLOADS, LoopProblem
from bench.runner import MAX_THREAD_COUNT, Implementation, Timing
from bench.workloads import SHAPES, Problem, make_results
from fastrnn.layers import TimeScan
from reference.cells import Weights
from tests import processes

FIRST_CALL_WORKLOADS = [f"{name}-{next(iter(sizes))}" for name, sizes in LOOP_SIZES.items()]


@pytest.fixture
def on_jax(pytestconfig):
    """The module `bench.loops.on_jax`, with JAX's compilation cache enabled."""
    module = pytest.importorskip("bench.loops.on_jax", exc_type=ImportError)
    module.enable_compilation_cache(pytestconfig.cache.mkdir("jax"))
    return module


@pytest.mark.parametrize("workload", LOOP_WORKLOADS)
def test_numpy_scan(run_benchmark, on_jax, workload):
    problem = LoopProblem.from_workload(workload)
    subject = Implementation("scan_vjp", problem.make_pass(), problem.check, on_fastrnn.limit_threads)
    table = "cells" if on_jax.jax.__version_info__ > (0, 4, 31) else "cells-jax-0.4.31"
    peers = on_jax.make_peers(problem)
    run_benchmark(table, workload, [subject], peers, hidden_size=problem.hidden_size, baseline=on_jax.PLAIN_NAME)


@pytest.mark.parametrize("workload", LOOP_WORKLOADS)
def test_torch_scan(run_benchmark, workload):
    on_torch = pytest.importorskip("bench.loops.on_torch", exc_type=ImportError)
    problem = LoopProblem.from_workload(workload)
    subject, peers = on_torch.make_fused_implementation(problem), on_torch.make_peers(problem)
    run_benchmark("cells-torch", workload, [subject], peers, hidden_size=problem.hidden_size)


def make_user_lstm(name, problem, step, params, join_gradients):
    """`join_gradients` converts the layer's `grads` to (dWx, dWh, db)."""
    zeros = np.zeros(len(problem.weights.Wh), np.float32)
    layer = TimeScan(step, params, (zeros, zeros))
    check = problem.make_check(lambda outputs: make_results(*outputs, Weights(*join_gradients(layer.grads))))
    return Implementation(
        name, lambda: (layer.forward(problem.x), layer.backward(problem.dy)), check, on_fastrnn.limit_threads
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_user_lstm(run_benchmark, shape):
    problem, (_, _, D, H) = Problem.from_workload(f"{shape}-lstm"), SHAPES[shape]
    Wx, Wh, b = problem.weights[:3]
    gate_by_gate = make_user_lstm(
        "gate by gate",
        problem,
        steps.lstm_gate_by_gate,
        [gate.copy() for weight in (Wx, Wh, b) for gate in np.split(weight, 4, axis=-1)],
        lambda grads: [np.hstack(grads[start : start + 4]) for start in (0, 4, 8)],
    )
    concatenated = make_user_lstm(
        "concatenated",
        problem,
        steps.lstm_with_concatenation,
        [np.vstack([Wx, Wh]), b],
        lambda grads: [grads[0][:D], grads[0][D:], grads[1]],
    )
    built_in = replace(on_fastrnn.make_training(problem), name="TimeLSTM")
    run_benchmark("user-lstm", shape, [gate_by_gate, concatenated], [built_in], hidden_size=H)


@pytest.fixture(scope="module")
def shared_kernel_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shared-kernels")
    script = f"from bench.loops.first_call import *; cache_shared_kernels({FIRST_CALL_WORKLOADS})"
    processes.run(script, FASTRNN_CACHE_DIR=directory)
    return directory


@pytest.mark.parametrize("workload", FIRST_CALL_WORKLOADS)
def test_first_call(record, on_jax, shared_kernel_directory, tmp_path, workload):
    cache_directory = shutil.copytree(shared_kernel_directory, tmp_path / "cache")

    def measure(library, threads):
        script = f"from bench.loops.first_call import *; print(measure_first_call({workload!r}, {library!r}))"
        seconds = float(processes.run(script, FASTRNN_CACHE_DIR=cache_directory))
        return Timing(library, threads, library == "fastrnn", seconds, [seconds])

    timings = [measure("fastrnn", MAX_THREAD_COUNT), measure(on_jax.PLAIN_NAME, 1)]
    record("first-call", workload, timings, hidden_size=LoopProblem.from_workload(workload).hidden_size)
