"""Mixed shapes from four Python threads, checked bit for bit against a serial run.

`python -m tests.run_soak_test SECONDS` repeats that, and fails if memory grows.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from zlib import crc32

import numpy as np
import psutil

from fastrnn.codegen import jit
from tests.models import LAYERS, make_random_layer, run_training_pass

SHAPE_COUNT = 100


class Usage(NamedTuple):
    calls: int
    megabytes: int
    threads: int
    kernels: int


def compute_checksums(seed):
    rng = np.random.default_rng(seed)
    N, T, D, H = (int(rng.integers(low, high)) for low, high in ((1, 13), (5, 301), (1, 20), (1, 70)))
    layer = make_random_layer(list(LAYERS)[seed % len(LAYERS)], D, H, seed=seed)
    return [crc32(result.tobytes()) for result in run_training_pass(layer, N, T, seed)]


def run_soak_test(calls=0, seconds=0):
    """Run for at least `calls` passes and `seconds`. Return the usage halfway and at the end."""
    builds = []
    jit.build_listeners.append(lambda *build: builds.append(build))
    expected = [compute_checksums(seed) for seed in range(SHAPE_COUNT)]
    rng, process, usages, deadline = np.random.default_rng(0), psutil.Process(), [], time.monotonic() + seconds
    with ThreadPoolExecutor(4) as pool:
        while len(usages) * SHAPE_COUNT < calls or time.monotonic() < deadline:
            seeds = rng.permutation(SHAPE_COUNT).tolist()
            assert list(pool.map(compute_checksums, seeds)) == [expected[seed] for seed in seeds]
            call_count = (len(usages) + 1) * SHAPE_COUNT
            usages.append(Usage(call_count, process.memory_info().rss // 10**6, process.num_threads(), len(builds)))
    jit.build_listeners.pop()
    return usages[len(usages) // 2], usages[-1]


if __name__ == "__main__":
    halfway, end = run_soak_test(seconds=float(sys.argv[1]))
    print(f"halfway: {halfway}\nend:     {end}")
    sys.exit(end.megabytes > halfway.megabytes * 1.05 or end.kernels != halfway.kernels)
