"""A forward and backward pass on the 30 workloads."""

from dataclasses import replace

import numpy as np
import pytest

from bench.implementations import make_installed_peers, on_fastrnn
from bench.runner import MAX_THREAD_COUNT
from bench.workloads import WORKLOADS, Problem
from fastrnn.codegen.target import TILE

pytestmark = pytest.mark.parametrize("workload", WORKLOADS)


def test_workloads(run_benchmark, workload):
    problem = Problem.from_workload(workload)
    subjects = [on_fastrnn.make_training(variant) for variant in problem.list_variants()]
    peers = make_installed_peers("make_training", problem, "on_torch", "on_jax", "on_numpy")
    run_benchmark("workloads", workload, subjects, peers, flops=problem.flops)


def test_modules(run_benchmark, workload):
    nn = pytest.importorskip("fastrnn.torch", exc_type=ImportError)
    from bench.implementations import on_torch

    problem = Problem.from_workload(workload)
    table = "modules" if TILE.name != "avx2" else "modules-avx2"
    run_benchmark(
        table, workload, [on_torch.make_module_pass(problem, nn)], on_torch.make_training(problem), flops=problem.flops
    )


def test_float64(run_benchmark, workload):
    problem = Problem.from_workload(workload, np.float64)
    double = replace(on_fastrnn.make_training(problem), name="float64")
    single = replace(on_fastrnn.make_training(Problem.from_workload(workload)), name="float32")
    run_benchmark("float64", workload, [double], [single], flops=problem.flops, dtype=np.float64)


@pytest.mark.skipif(MAX_THREAD_COUNT < 2, reason="needs two cores")
def test_threads(run_benchmark, workload):
    implementation = on_fastrnn.make_training(Problem.from_workload(workload))
    two_threads, one_thread = (
        replace(implementation, name="two threads", threads=2),
        replace(implementation, name="one thread", threads=1),
    )
    run_benchmark("threads", workload, [two_threads], [one_thread])
