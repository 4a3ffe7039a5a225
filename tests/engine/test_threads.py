"""The thread runtime: determinism, forks, thread limits, and the absence of side effects on the process."""

import os
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import threadpoolctl

import fastrnn
from fastrnn.codegen.atomics import atomic_add
from fastrnn.codegen.jit import native_function, python_entry_point
from fastrnn.codegen.record import record
from fastrnn.codegen.team import Team
from fastrnn.codegen.values import Integers
from fastrnn.engine import memory, threads
from fastrnn.engine.layer import Layer
from fastrnn.engine.topology import get_topology
from fastrnn.kernels import thread_pool
from fastrnn.kernels.parallel import parallel_for
from fastrnn.layers import TimeBiLSTM, TimeLSTM
from tests import processes
from tests.models import LAYERS, make_random_layer, run_training_pass
from tests.soak import run_soak_test

FLOAT32 = np.dtype(np.float32)
needs_two_cpus = pytest.mark.skipif(get_topology().cpu_count < 2, reason="needs two CPUs")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform has no fork")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
    import os, signal, sys, numpy as np

    def run_pass():
        import fastrnn
        from tests.models import make_random_layer, run_training_pass
        fastrnn.set_num_threads(2)
        return run_training_pass(make_random_layer("lstm", 8, 128), 16, 40)

    def count_workers():
        from fastrnn.engine.threads import pool_state
        from fastrnn.kernels.thread_pool import CREATED_WORKERS
        return pool_state[CREATED_WORKERS]

    def check_in_child(predicate):
        if (child := os.fork()) == 0:
            signal.alarm(300)
            os._exit(0 if predicate() else 1)
        assert os.waitpid(child, 0)[1] == 0
"""
NUMBA_PRELUDE = """
    import numba

    @numba.njit(parallel=True, nogil=True)
    def add_in_parallel(count):
        total = 0
        for k in numba.prange(count):
            total += k % 2
        return total
"""


@pytest.fixture
def two_threads():
    previous_count = fastrnn.get_num_threads()
    fastrnn.set_num_threads(2)
    yield
    fastrnn.set_num_threads(previous_count)


class CountingJob(NamedTuple):
    counts: Integers
    inner_function: int
    width: int


@native_function
def count_inner_task(job: CountingJob, index: int) -> None:
    atomic_add(job.counts[index:], 1)


@native_function
def count_outer_task(job: CountingJob, index: int, team: Team) -> None:
    for _ in range(10):
        inner_job = record(CountingJob(job.counts[index * job.width :], 0, 0))
        parallel_for(team, job.inner_function, inner_job, job.width, 1)


@python_entry_point
def count_tasks(team: Team, job: CountingJob, outer_function: int, task_count: int) -> None:
    parallel_for(team, outer_function, job, task_count, job.width)


@pytest.mark.parametrize(("task_count", "width"), [(1, 1), (2, 1), (1, 2), (3, 5), (64, 1), (8, 8), (200, 2)])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_nested_loops_run_every_task_once(task_count, width, thread_count):
    counts = np.zeros(task_count * width, np.int64)
    job = counts, count_inner_task[FLOAT32], width
    for _ in range(20):
        count_tasks[FLOAT32](threads.get_pool(thread_count), job, count_outer_task[FLOAT32], task_count)
    assert counts.tolist() == [200] * len(counts)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("N", "T", "H"), [(16, 40, 64), (200, 40, 64), (1, 60, 400), (1, 1500, 48)])
def test_results_are_bitwise_equal_with_or_without_workers(kind, N, T, H, two_threads):
    layer = make_random_layer(kind, 8, H)
    first, second = run_training_pass(layer, N, T), run_training_pass(layer, N, T)
    threads.pool_state[thread_pool.BUSY] = True
    try:
        serial = run_training_pass(layer, N, T)
    finally:
        threads.pool_state[thread_pool.BUSY] = False
    for results in zip(first, second, serial, strict=True):
        assert len({result.tobytes() for result in results}) == 1


@needs_two_cpus
@pytest.mark.parametrize(
    ("T", "budget"), [(300, memory.DEFAULT_BUDGET), (30_000, memory.DEFAULT_BUDGET), (30_000, 10**6)]
)
def test_concurrent_directions_are_bitwise_equal_to_one_thread(T, budget, two_threads, monkeypatch):
    monkeypatch.setattr(memory, "_budget", budget)
    weights = [make_random_layer("lstm", 3, 32, seed=seed).params for seed in range(2)]
    rng = np.random.default_rng(0)
    xs, dhs = rng.standard_normal((1, T, 3), np.float32), rng.standard_normal((1, T, 64), np.float32)

    def run_pass():
        layer = TimeBiLSTM(*weights[0], *weights[1])
        return [layer.forward(xs), layer.backward(dhs), *layer.grads, layer.backward_lstm.c, layer.backward_lstm.dh]

    with mock.patch.object(Layer, "run_call", side_effect=AssertionError("a direction ran alone")):
        actual = run_pass()
    fastrnn.set_num_threads(1)
    assert all(map(np.array_equal, actual, run_pass()))


def test_four_python_threads_get_the_serial_results_with_bounded_resources():
    halfway, end = run_soak_test(calls=2000)
    assert (end.kernels, end.threads) == (halfway.kernels, halfway.threads)
    assert end.megabytes < halfway.megabytes + 50


@needs_fork
@needs_two_cpus
def test_a_forked_child_has_threads_and_the_same_bits():
    script = """
    expected = run_pass()
    is_unchanged = lambda: all(map(np.array_equal, run_pass(), expected)) and count_workers() == 1
    for _ in range(3):
        check_in_child(is_unchanged)
        assert count_workers() == 0  # from 3.12 on, Python warns of a fork in a process with threads
        assert is_unchanged()
    """
    processes.run(PRELUDE + script)


@needs_fork
@needs_two_cpus
def test_a_fork_during_a_pass_on_another_thread_leaves_a_working_child():
    script = """
    import threading
    expected, stop = run_pass(), threading.Event()
    def run_until_stopped():
        while not stop.is_set():
            run_pass()
    thread = threading.Thread(target=run_until_stopped, daemon=True)
    thread.start()
    for _ in range(20):
        check_in_child(lambda: all(map(np.array_equal, run_pass(), expected)) and count_workers() == 1)
    stop.set()
    thread.join()
    """
    processes.run(PRELUDE + script)


@needs_fork
def test_a_fork_during_planning_on_another_thread_leaves_a_working_child():
    script = """
    import threading
    from fastrnn.engine import plan
    link_program, entered, forked = plan.link_program, threading.Event(), threading.Event()
    def link_after_fork(*arguments):
        plan.link_program = link_program
        entered.set()
        forked.wait()
        return link_program(*arguments)
    plan.link_program = link_after_fork
    thread = threading.Thread(target=run_pass, daemon=True)
    thread.start()
    entered.wait()
    check_in_child(lambda: all(map(np.array_equal, run_pass(), run_pass())))
    forked.set()
    thread.join()
    """
    processes.run(PRELUDE + script)


@needs_fork
@needs_two_cpus
def test_forkserver_workers_have_threads(tmp_path):
    (tmp_path / "program.py").write_text(
        "if True:"
        + PRELUDE
        + """
    def run_in_worker():
        run_pass()
        return count_workers()

    if __name__ == "__main__":
        import multiprocessing
        run_pass()
        multiprocessing.set_start_method("forkserver")  # raises if a library has fixed the start method
        multiprocessing.set_forkserver_preload(["fastrnn.layers"])
        with multiprocessing.Pool(1) as pool:
            print(pool.apply(run_in_worker))
    """
    )
    script = f"import subprocess, sys; subprocess.run([sys.executable, {str(tmp_path / 'program.py')!r}], check=True)"
    assert processes.run(script) == "1\n"


@needs_fork
def test_the_programs_own_numba_code_runs_in_a_forked_child():
    processes.run(PRELUDE + NUMBA_PRELUDE + "    run_pass(); check_in_child(lambda: add_in_parallel(1000) == 500)")


@needs_two_cpus
def test_the_programs_own_numba_code_runs_on_another_thread():
    """Numba's workqueue layer aborts the process when two threads enter it."""
    script = """
    from concurrent.futures import ThreadPoolExecutor
    add_in_parallel(1), run_pass()
    with ThreadPoolExecutor(1) as pool:
        totals = pool.submit(lambda: {add_in_parallel(10**7) for _ in range(200)})
        while not totals.done():
            run_pass()
    assert totals.result() == {10**7 // 2} and count_workers() == 1
    """
    processes.run(PRELUDE + NUMBA_PRELUDE + script, NUMBA_THREADING_LAYER="workqueue")


@needs_two_cpus
def test_numbas_threading_layer_is_never_started():
    script = """
    import numba, pytest
    run_pass()
    assert count_workers() == 1
    with pytest.raises(ValueError, match="not initialized"):
        numba.threading_layer()
    """
    processes.run(PRELUDE + script, NUMBA_THREADING_LAYER="safe")


@needs_linux
@needs_two_cpus
def test_workers_block_signals():
    script = """
    run_pass()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    os.kill(os.getpid(), signal.SIGUSR1)  # on any thread that does not block it, it ends the process
    assert signal.sigwait({signal.SIGUSR1}) == signal.SIGUSR1 and count_workers() == 1
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == {signal.SIGUSR1}
    """
    processes.run(PRELUDE + script, OPENBLAS_NUM_THREADS=1)


def test_a_wide_pass_runs_on_a_small_stack():
    stack_bytes = max(64 * 1024, os.sysconf("SC_THREAD_STACK_MIN") if os.name == "posix" else 0)
    script = f"""
    import threading
    from concurrent.futures import ThreadPoolExecutor
    from tests.models import make_random_layer, run_training_pass
    run = lambda: run_training_pass(make_random_layer("lstm", 300, 256), 40, 9)
    expected = run()
    threading.stack_size({stack_bytes})
    with ThreadPoolExecutor(1) as pool:
        assert all(map(np.array_equal, pool.submit(run).result(), expected))
    """
    processes.run(PRELUDE + script)


@needs_two_cpus
def test_threadpoolctl_lists_and_limits_the_pool(two_threads):
    (pool,) = threadpoolctl.ThreadpoolController().select(user_api="fastrnn").info()
    assert pool["num_threads"] == 2
    with threadpoolctl.threadpool_limits(1):
        assert fastrnn.get_num_threads() == 1
    assert fastrnn.get_num_threads() == 2


def test_the_count_is_capped_by_the_cpus(two_threads):
    fastrnn.set_num_threads(np.int64(1000))
    assert fastrnn.get_num_threads() == get_topology().cpu_count
    with pytest.raises(ValueError, match="count is 0; expected at least 1"):
        fastrnn.set_num_threads(0)
    with pytest.raises(TypeError):
        fastrnn.set_num_threads(1.5)


def test_a_layers_thread_count_overrides_the_global_one(two_threads):
    weights = make_random_layer("lstm", 8, 64).params
    actual = run_training_pass(TimeLSTM(*weights, threads=1), 16, 40)
    fastrnn.set_num_threads(1)
    assert all(map(np.array_equal, actual, run_training_pass(TimeLSTM(*weights), 16, 40)))
    with pytest.raises(ValueError, match="threads is 0; expected None or at least 1"):
        TimeLSTM(*weights, threads=0)
