"""This machine's peak rate of multiply-adds, as a yardstick."""

import time

import numpy as np
from numpy.typing import DTypeLike

from fastrnn.codegen.target import TILE
from fastrnn.codegen.tile import PEAK_ACCUMULATORS
from fastrnn.engine.threads import get_pool
from fastrnn.engine.topology import get_topology
from fastrnn.kernels.peak import run_peak, run_peak_task

ROUNDS = 1_000_000  # about two milliseconds


def measure_peak(dtype: DTypeLike = np.float32, threads: int = 1, seconds: float = 0.2) -> float:
    """GFLOP/s of FMAs between registers, in total over the threads: the best of the short runs that fit `seconds`."""
    dtype, threads = np.dtype(dtype), min(threads, get_topology().cpu_count)
    lanes = TILE.vector_bytes // dtype.itemsize
    kernel, arguments = (
        run_peak[dtype],
        (
            (ROUNDS, np.ones((threads, PEAK_ACCUMULATORS, lanes), dtype)),
            get_pool(threads),
            run_peak_task[dtype],
            threads,
        ),
    )
    best, deadline = np.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or best == np.inf:
        kernel(*arguments)
        best = min(best, time.perf_counter() - start)
    return 2 * lanes * PEAK_ACCUMULATORS * ROUNDS * threads / best / 1e9
