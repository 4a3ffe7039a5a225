"""What the new processes of the first-call benchmark run."""

import time

import numpy as np

from bench.loops.problems import LoopProblem


def cache_shared_kernels(workloads: list[str]) -> None:
    """Run a step that no workload has, at the sizes and in the dtype of each workload."""

    def step(params, h, x):
        h = np.expm1(-np.square(x @ params[0] + h @ params[1] + params[2]))
        return h, h

    for workload in workloads:
        problem = LoopProblem.from_workload(workload)
        T, N = problem.dys.shape[:2]
        D = len(problem.params[0]) if problem.params else 1
        LoopProblem.draw("ctrnn", N, T, D, problem.hidden_size).astype(problem.dys.dtype).make_pass(step)()


def measure_first_call(workload: str, library: str) -> float:
    """The seconds of the first pass, with tracing and compilation but without imports."""
    problem = LoopProblem.from_workload(workload)
    if library == "fastrnn":
        call, tolerance = problem.make_pass(), None
        start = time.perf_counter()
        results = call()
    else:
        from bench.loops import on_jax

        on_jax.get_device(1)
        tolerance, start = on_jax.PEER_TOLERANCE, time.perf_counter()
        results = on_jax.compile_pass(problem, on_jax.Variant(threads=1))()
    seconds = time.perf_counter() - start
    problem.check(results, tolerance)
    return seconds
