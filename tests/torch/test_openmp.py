"""Sharing PyTorch's OpenMP team without changing it. Each test needs a process whose threads have not started."""

import os
import sys

import pytest

from fastrnn.engine.topology import get_topology
from tests import processes

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or get_topology().cpu_count < 2, reason="needs Linux and two CPUs"
)

PRELUDE = """
    import os, signal, psutil, torch

    def run_module(N=32, H=64):
        import fastrnn.torch
        torch.manual_seed(0)
        module, x = fastrnn.torch.GRU(32, H), torch.randn(20, N, 32)
        y, _ = module(x)
        return y, *torch.autograd.grad(y, list(module.parameters()), y.detach())

    def get_pool_state(name):
        from fastrnn.engine.threads import pool_state
        from fastrnn.kernels import thread_pool
        return pool_state[getattr(thread_pool, name)]

    def record_thread_counts():
        from fastrnn.engine.observers import observers
        counts = set()
        observer = lambda call: counts.add(call.threads)
        observers.append(observer)
        return counts

    def check_in_child(function):
        if (child := os.fork()) == 0:
            signal.alarm(300)
            os._exit(0 if function() else 1)
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("flushes", [False, True])
def test_the_team_is_created_with_the_callers_floating_point_mode(flushes):
    script = f"""
    import fastrnn.torch
    torch.set_flush_denormal({flushes})
    with torch.no_grad():  # nothing before the engine's call is large enough for PyTorch to use its team
        module, x = fastrnn.torch.GRU(8, 64), torch.ones(100, 32, 8)
        thread_ids = {{thread.id for thread in psutil.Process().threads()}}
        module(x)
    assert {{thread.id for thread in psutil.Process().threads()}} - thread_ids
    assert get_pool_state("CREATED_WORKERS") == 0
    print(int((torch.full((10**6,), 1e-20) * 1e-20).view(torch.int32).count_nonzero()))
    """
    assert int(processes.run(PRELUDE + script, OMP_NUM_THREADS=2)) == (0 if flushes else 10**6)


def test_the_team_keeps_its_threads_when_a_pass_needs_fewer():
    script = """
    torch.set_num_threads(6)
    torch.ones(10**6).sum()
    thread_ids = {thread.id for thread in psutil.Process().threads()}
    for N in 2, 32, 4, 64:
        run_module(N)
        torch.ones(10**6).sum()
    assert thread_ids <= {thread.id for thread in psutil.Process().threads()}
    assert torch.get_num_threads() == 6
    """
    processes.run(PRELUDE + script)


@pytest.mark.parametrize("imports_first", [False, True])
def test_a_child_forked_after_openmp_was_used_runs_on_the_internal_pool(imports_first):
    script = f"""
    torch.ones(10**6).sum()
    if {imports_first}:
        run_module()

    def run_both_front_ends():
        import fastrnn.torch
        from tests.models import make_random_layer, run_training_pass
        run_training_pass(make_random_layer("lstm", 8, 128), 16, 40)
        with torch.no_grad():  # small enough that PyTorch's own operations do not wait for the parent's threads
            fastrnn.torch.GRU(8, 64)(torch.ones(100, 32, 8))
        return get_pool_state("CREATED_WORKERS") == 1 and not get_pool_state("OPENMP_IS_SAFE")

    check_in_child(run_both_front_ends)
    """
    processes.run(PRELUDE + script, OMP_NUM_THREADS=2)


@pytest.mark.parametrize("variable", ["OMP_PROC_BIND", "GOMP_CPU_AFFINITY"])
def test_binding_the_main_thread_does_not_lower_the_thread_count(variable):
    cpus = sorted(os.sched_getaffinity(0))
    script = f"""
    assert len(os.sched_getaffinity(0)) == 1
    torch.set_num_threads(2)
    counts = record_thread_counts()
    run_module()
    import fastrnn
    from tests.models import make_random_layer, run_training_pass
    assert fastrnn.get_num_threads() == 2
    while not get_pool_state("STARTED_WORKERS"):
        run_training_pass(make_random_layer("lstm", 8, 128), 16, 40)
    assert counts == {{2}}
    assert {set(cpus)} in [os.sched_getaffinity(thread.id) for thread in psutil.Process().threads()]
    """
    value = "close" if variable == "OMP_PROC_BIND" else " ".join(map(str, cpus))
    processes.run(PRELUDE + script, OMP_NUM_THREADS=2, **{variable: value})


def test_a_team_smaller_than_the_schedule_gives_identical_results():
    script = PRELUDE + "    torch.set_num_threads(2); print([float(result.detach().sum()) for result in run_module(8)])"
    assert processes.run(script, OMP_THREAD_LIMIT=1) == processes.run(script)


def test_a_stalled_team_is_avoided_for_at_most_a_second():
    script = """
    import ctypes, time, numpy as np
    from fastrnn.engine import threads
    from fastrnn.kernels import thread_pool
    from fastrnn.codegen.record import StoredRecord
    from tests.engine.test_threads import FLOAT32, count_inner_task, count_outer_task, count_tasks
    regions = []

    @ctypes.CFUNCTYPE(None, ctypes.CFUNCTYPE(None, ctypes.c_void_p), ctypes.c_void_p)
    def run_late_region(member, argument):
        regions.append(time.sleep(0.2))
        member(argument)

    get_index = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in (run_late_region, get_index))
    pool = threads._describe_pool()._replace(
        run_openmp_member=thread_pool.run_openmp_member[FLOAT32],
        **dict(zip(("openmp_parallel", "openmp_thread_index"), addresses)),
    )
    stored, counts = StoredRecord(pool), np.zeros(2, np.int64)
    threads.pool_state[thread_pool.OPENMP_IS_SAFE] = True
    job = counts, count_inner_task[FLOAT32], 1
    run = lambda: count_tasks[FLOAT32](stored.address, job, count_outer_task[FLOAT32], 2)

    read_ticks = thread_pool.read_ticks[FLOAT32]
    start = read_ticks()
    run()
    assert start + pool.ticks_per_second < get_pool_state("OPENMP_RESUME_TICK") <= read_ticks() + pool.ticks_per_second
    threads.pool_state[thread_pool.OPENMP_RESUME_TICK] = 1 << 62  # however slowly this test runs
    run()
    assert (len(regions), get_pool_state("CREATED_WORKERS")) == (1, 1)
    threads.pool_state[thread_pool.OPENMP_RESUME_TICK] = 0
    run()
    assert len(regions) == 2 and counts.tolist() == [30, 30]
    """
    processes.run(PRELUDE + script)
