"""Forward passes without a tape: whole sequences, and one step per call."""

import pytest

from bench.implementations import make_installed_peers, on_fastrnn
from bench.workloads import PEER_CELLS, WORKLOADS, Problem


def make_implementations(factory_name, problem):
    peers = make_installed_peers(factory_name, problem, "on_onnx", "on_torch")
    if not peers:
        pytest.skip("needs ONNX Runtime or PyTorch")
    return [getattr(on_fastrnn, factory_name)(variant) for variant in problem.list_variants()], peers


@pytest.mark.parametrize("workload", WORKLOADS)
def test_inference(run_benchmark, workload):
    problem = Problem.from_workload(workload)
    run_benchmark("inference", workload, *make_implementations("make_inference", problem), flops=problem.forward_flops)


@pytest.mark.parametrize("cell", PEER_CELLS)
def test_streaming(run_benchmark, cell):
    problem = Problem.draw(PEER_CELLS[cell], N=1, T=1000, D=8, H=64)
    run_benchmark(
        "streaming",
        cell,
        *make_implementations("make_streaming", problem),
        note="Times are for 1,000 steps, so also µs per step.",
    )
