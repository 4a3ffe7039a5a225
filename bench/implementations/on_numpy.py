"""The reference as an implementation."""

from contextlib import AbstractContextManager
from functools import partial

from threadpoolctl import ThreadpoolController

from bench.runner import Implementation, vary_thread_count
from bench.workloads import PEER_TOLERANCE, Problem

_BLAS = ThreadpoolController().select(user_api="blas")


def limit_threads(threads: int) -> AbstractContextManager:
    return _BLAS.limit(limits=threads)


def make_training(problem: Problem) -> list[Implementation]:
    call = partial(problem.solve, problem.weights, problem.x)
    return vary_thread_count(Implementation("NumPy", call, problem.make_check(dict, PEER_TOLERANCE), limit_threads))
