"""Inputs that make other engines slow, each against a baseline that should take as long."""

from dataclasses import replace

import numpy as np
import pytest

from bench.implementations import on_fastrnn
from bench.runner import MAX_THREAD_COUNT
from bench.workloads import Problem


def label_pair(case, baseline):
    return [replace(case, name="case")], [replace(baseline, name="baseline")]


def test_time_is_linear_in_unequal_lengths(run_benchmark):
    def make_variable_length_pass(T):
        lengths = np.array([T, T - 1, T // 2, 1])
        return on_fastrnn.make_training(replace(Problem.draw("lstm", 4, T, 32, 64), lengths=lengths))

    short = make_variable_length_pass(500)

    def run_eight_short_passes():
        for _ in range(7):
            short.call()
        return short.call()

    run_benchmark(
        "pitfalls",
        "unequal lengths",
        *label_pair(make_variable_length_pass(4000), replace(short, call=run_eight_short_passes)),
    )


@pytest.mark.parametrize("vanishing", ["state", "gradient"])
def test_subnormals_cost_no_time(run_benchmark, vanishing):
    N, H = 8, 64
    baseline_problem = Problem.draw("rnn_tanh", N, 2000, 8, H)
    # Multiplying by 0.9 never rounds the smallest subnormals to zero, so without flushing they persist indefinitely.
    weights = baseline_problem.weights._replace(
        Wh=np.float32(0.9) * np.eye(H, dtype=np.float32), bx=np.zeros(H, np.float32)
    )
    baseline_problem = replace(baseline_problem, weights=weights, h0=np.full((N, H), 0.5, np.float32))
    if vanishing == "state":
        problem = replace(baseline_problem, x=np.zeros_like(baseline_problem.x), h0=np.full((N, H), 1e-36, np.float32))
        # Flushing changes y by up to 1e-38, a hundredth of its largest element. dx is of ordinary size.
        case = replace(on_fastrnn.make_training(problem), check=problem.make_check(lambda result: {"dx": result[1]}))
    else:
        dy = np.zeros_like(baseline_problem.dy)
        dy[:, -1] = baseline_problem.dy[:, -1]
        case = on_fastrnn.make_training(replace(baseline_problem, dy=dy))
    run_benchmark("pitfalls", f"subnormal {vanishing}", *label_pair(case, on_fastrnn.make_training(baseline_problem)))


def test_oversubscription_is_no_slower_than_serial(run_benchmark):
    agent = on_fastrnn.make_training(Problem.from_workload("agent-lstm"))
    run_benchmark(
        "pitfalls",
        "8 threads per core",
        *label_pair(replace(agent, threads=8 * MAX_THREAD_COUNT), replace(agent, threads=1)),
    )
