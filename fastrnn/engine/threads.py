"""The thread count, and the thread pool that kernels receive. `kernels/thread_pool.py` describes the threads."""

import ctypes
import functools
import operator
import os
import time
from importlib import metadata

import numpy as np
import threadpoolctl

from fastrnn.codegen.record import StoredRecord
from fastrnn.codegen.team import MAX_THREADS, ThreadPool
from fastrnn.engine import host
from fastrnn.engine.topology import get_openmp_cpus, get_topology
from fastrnn.kernels import thread_pool

SPIN_SECONDS = 1e-3  # longer than the gaps between the kernels of a training step
PASSIVE_SPIN_SECONDS = 2e-6
MIN_ELEMENTS_PER_TASK = 32_768  # of a pass over memory: fewer do not pay for another thread

_FLOAT32 = np.dtype(np.float32)  # the pool's kernels serve both float types
_MAILBOXES_BYTES = MAX_THREADS * thread_pool.MAILBOX_BYTES
# | padding to a mailbox boundary | state | the workers' mailboxes | the OpenMP team's mailboxes |
_memory = host.make_permanent(
    ctypes.create_string_buffer(thread_pool.MAILBOX_BYTES + thread_pool.STATE_BYTES + 2 * _MAILBOXES_BYTES)
)
_state_address = ctypes.addressof(_memory) + -ctypes.addressof(_memory) % thread_pool.MAILBOX_BYTES
pool_state = (ctypes.c_int64 * (thread_pool.STATE_BYTES // 8)).from_address(_state_address)


def _get_default_thread_count() -> int:
    """Physical cores, unless a process pool or a job launcher has set a limit through OMP_NUM_THREADS."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(get_topology().cpu_count, int(limit)) if limit.isdecimal() and int(limit) else get_topology().core_count


_thread_count = _get_default_thread_count()


def get_num_threads() -> int:
    """The most threads that one call will use."""
    return _thread_count


def set_num_threads(count: int) -> None:
    """Use up to `count` threads, and never more than the CPUs that this process may use.

    Results repeat bit for bit at one thread count, and differ by rounding between counts.
    """
    global _thread_count
    if operator.index(count) < 1:
        raise ValueError(f"count is {count}; expected at least 1")
    _thread_count = min(operator.index(count), get_topology().cpu_count)


def _measure_tick_rate() -> int:
    """Ticks per second. Each reading is the most tightly bracketed of several, since a thread can be preempted."""
    read_ticks = thread_pool.read_ticks[_FLOAT32]

    def read_both_clocks() -> tuple[int, float]:
        samples = [(read_ticks(), time.perf_counter(), read_ticks()) for _ in range(5)]
        return min(samples, key=lambda sample: sample[2] - sample[0])[:2]

    first_tick, start = read_both_clocks()
    time.sleep(2e-4)
    last_tick, end = read_both_clocks()
    return round((last_tick - first_tick) / (end - start))


@functools.cache
def _describe_pool() -> ThreadPool:
    tick_rate, openmp_cpus = _measure_tick_rate(), get_openmp_cpus()
    is_passive = os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive"
    affinity, affinity_bytes = host.make_affinity_mask(openmp_cpus) if openmp_cpus else (0, 0)
    mailboxes = _state_address + thread_pool.STATE_BYTES
    pool = ThreadPool(
        dispatch=thread_pool.dispatch[_FLOAT32],
        run_worker=thread_pool.run_worker[_FLOAT32],
        run_openmp_member=0,
        host=host.get_host_functions(),
        state=(_state_address, 8),  # type: ignore[arg-type]
        mailboxes=mailboxes,
        openmp_mailboxes=mailboxes + _MAILBOXES_BYTES,
        openmp_parallel=0,
        openmp_thread_index=0,
        ticks_per_second=tick_rate,
        spin_ticks=round(tick_rate * (PASSIVE_SPIN_SECONDS if is_passive else SPIN_SECONDS)),
        blocked_signals=host.make_signal_mask(),
        affinity=affinity,
        affinity_bytes=affinity_bytes,
    )
    if hasattr(os, "register_at_fork"):
        # Python warns of a fork in a process that has threads. Neither handler runs Python code, which loses Ctrl-C.
        os.register_at_fork(
            before=functools.partial(
                thread_pool.stop_workers[_FLOAT32], host.make_permanent(StoredRecord(pool)).address
            ),
            after_in_child=functools.partial(ctypes.memset, _memory, 0, len(_memory)),
        )
    return pool


def _find_openmp(library_path: str | None) -> tuple[int, int] | None:
    """The addresses of GOMP_parallel and omp_get_thread_num, if the library has them and they are safe to call."""
    if library_path is None or not host.is_openmp_safe():
        return None
    # In the dynamic linker's order, so that a preloaded runtime, which the library then uses, comes first.
    for library in ctypes.CDLL(None), ctypes.CDLL(library_path):
        parallel, index = (host.get_function_address(library, name) for name in ("GOMP_parallel", "omp_get_thread_num"))
        if parallel and index:
            return parallel, index
    return None


@functools.cache
def _store_pool(openmp_library: str | None) -> int:
    pool = _describe_pool()
    if functions := _find_openmp(openmp_library):
        member = thread_pool.run_openmp_member[_FLOAT32]
        pool = pool._replace(run_openmp_member=member, openmp_parallel=functions[0], openmp_thread_index=functions[1])
        pool_state[thread_pool.OPENMP_IS_SAFE] = True
    return host.make_permanent(StoredRecord(pool)).address


def get_pool(thread_count: int, openmp_library: str | None = None) -> int:
    """The `Team` argument of an entry that uses `thread_count` threads. They are created when a loop needs them.

    With `openmp_library`, loops run on that library's OpenMP team, whose spinning threads would compete with ours.
    """
    return _store_pool(openmp_library) if thread_count > 1 else 0


def choose_task_count(element_count: int) -> int:
    """For a kernel outside the time loop."""
    return max(1, min(_thread_count, element_count // MIN_ELEMENTS_PER_TASK))


class _ThreadpoolctlController(threadpoolctl.LibController):
    """threadpoolctl finds pools by their shared library. Ours is generated code, which llvmlite's library loads."""

    user_api = internal_api = "fastrnn"
    filename_prefixes = ("libllvmlite", "llvmlite")

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(max(1, num_threads))

    def get_version(self) -> str | None:
        return next((found.version for found in metadata.distributions(name="fastrnn")), None)


threadpoolctl.register(_ThreadpoolctlController)
