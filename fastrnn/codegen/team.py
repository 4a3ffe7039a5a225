"""The records that describe worker threads to a kernel. `kernels/parallel.py` uses them."""

from typing import NamedTuple

from fastrnn.codegen.values import Integers

MAX_THREADS = 256


class HostFunctions(NamedTuple):
    """Addresses of C functions, or 0 where the platform has none. The locks are CPython's, used as semaphores."""

    allocate_lock: int
    acquire_lock: int
    release_lock: int
    create_thread: int
    join_thread: int
    set_signal_mask: int
    set_affinity: int
    yield_cpu: int


class ThreadPool(NamedTuple):
    """fastrnn's own workers and, if `openmp_parallel` is not 0, the OpenMP team that is preferred to them."""

    dispatch: int  # the addresses of the routines in `kernels/thread_pool.py`
    run_worker: int
    run_openmp_member: int
    host: HostFunctions
    state: Integers  # shared by all pools of the process
    mailboxes: int  # the address of MAX_THREADS of them
    openmp_mailboxes: int
    openmp_parallel: int  # GOMP_parallel
    openmp_thread_index: int  # omp_get_thread_num
    ticks_per_second: int
    spin_ticks: int  # before a waiting thread sleeps
    blocked_signals: int  # the address of a sigset_t
    affinity: int  # the address of the workers' cpu_set_t, or 0 if they inherit the caller's
    affinity_bytes: int


class Team(NamedTuple):
    """The threads that a task may use: its own, and those of the `size` - 1 mailboxes that follow its own.

    An entry receives a root team, which has no mailbox. Python passes the address of a `ThreadPool` for it, or 0.
    """

    pool: ThreadPool
    mailbox: int
    size: int
    caller_float_mode: int  # of a root team
