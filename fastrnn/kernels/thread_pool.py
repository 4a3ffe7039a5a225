"""The threads behind `parallel_for`: a pool of workers that spin and then sleep, or the caller's OpenMP team.

Every thread but the caller serves one mailbox. Its owner, the thread that runs the loop, posts a task there:

    IDLE --owner--> POSTED --worker--> RUNNING --worker--> IDLE
                    POSTED --owner, who then runs the task itself--> IDLE

So an owner waits only for tasks that have begun. A worker that sleeps, has lost its core or could not be created
delays nothing, and a loop completes with any number of threads.
"""

import os
import signal
from typing import NamedTuple

from numpy import int32

from fastrnn.codegen.atomics import atomic_add, atomic_exchange, atomic_load, compare_exchange
from fastrnn.codegen.control import flush_subnormals, hint_spin_wait, set_float_mode
from fastrnn.codegen.jit import inline_function, native_function, outlined_function, python_entry_point
from fastrnn.codegen.record import call_address, get_address, read_tick_counter, record
from fastrnn.codegen.team import Team, ThreadPool
from fastrnn.codegen.values import Integers
from fastrnn.codegen.view import allocate_on_stack, get_integers_at_address
from fastrnn.kernels.parallel import Loop

IS_WINDOWS = os.name == "nt"
SIG_SETMASK = int(getattr(signal, "SIG_SETMASK", 0))
SIGNAL_SET_BYTES = 128

# The words of `ThreadPool.state`. All zeros is the state of a new process, and of a forked child.
BUSY, CREATED_WORKERS, STARTED_WORKERS, OPENMP_IS_SAFE, OPENMP_RESUME_TICK = range(5)
STATE_BYTES = 128

# The words of a mailbox. SLEEPING and LOCK are each followed by the owner's copy.
STATUS, ROUTINE, JOB, INDEX, TEAM_SIZE, SLEEPING, _, LOCK, _, THREAD_HANDLE = range(10)
MAILBOX_BYTES = 128  # two cache lines, which x86 fetches together
WORKER, OWNER = range(2)
IDLE, POSTED, RUNNING, CLOSED = range(4)

EXCLUSIVE_SPIN_SHIFT = 6  # the first 64th of a spin keeps the core, which covers the wait between two steps

# An OpenMP region cannot end before all its threads have had a core. A wait of a millisecond means that one had none.
OPENMP_STALLS_PER_SECOND = 1000
OPENMP_BACKOFF_FACTOR = 8  # so that trying again loses at most a ninth of the time


@inline_function
def _get_mailbox(first: int, index: int) -> Integers:
    return get_integers_at_address(first + index * MAILBOX_BYTES)


@outlined_function
def _wait_while(pool: ThreadPool, mailbox: Integers, status: int, side: int) -> None:
    """Spin, and then sleep, until the mailbox has another status."""
    host, start = pool.host, read_tick_counter()
    while atomic_load(mailbox[STATUS:]) == status:
        elapsed = read_tick_counter() - start
        if 0 <= elapsed < pool.spin_ticks:
            if elapsed < pool.spin_ticks >> EXCLUSIVE_SPIN_SHIFT:
                hint_spin_wait()
            else:  # beside another library's spinning threads, two of ours often share a core
                call_address(host.yield_cpu)
            continue
        if not mailbox[LOCK + side]:
            mailbox[LOCK + side] = call_address(host.allocate_lock)
            call_address(host.acquire_lock, mailbox[LOCK + side], 1)
        atomic_exchange(mailbox[SLEEPING + side :], 1)
        # Whoever clears the flag for us also releases the lock, and that release must be consumed.
        if atomic_load(mailbox[STATUS:]) == status or not atomic_exchange(mailbox[SLEEPING + side :], 0):
            call_address(host.acquire_lock, mailbox[LOCK + side], 1)
        start = read_tick_counter()


@inline_function
def _set_status(pool: ThreadPool, mailbox: Integers, status: int, waiting_side: int) -> None:
    atomic_exchange(mailbox[STATUS:], status)
    if atomic_load(mailbox[SLEEPING + waiting_side :]) and atomic_exchange(mailbox[SLEEPING + waiting_side :], 0):
        call_address(pool.host.release_lock, mailbox[LOCK + waiting_side])


@inline_function
def _run_task(pool: ThreadPool, mailbox: Integers, routine: int, job: int, index: int, team_size: int) -> None:
    call_address(routine, job, index, get_address(record(Team(pool, get_address(mailbox), team_size, 0))))


@inline_function
def _serve_mailbox(pool: ThreadPool, mailbox: Integers) -> None:
    """Run its tasks until it is closed."""
    while atomic_load(mailbox[STATUS:]) != CLOSED:
        _wait_while(pool, mailbox, IDLE, WORKER)
        if compare_exchange(mailbox[STATUS:], POSTED, RUNNING):
            _run_task(pool, mailbox, mailbox[ROUTINE], mailbox[JOB], mailbox[INDEX], mailbox[TEAM_SIZE])
            _set_status(pool, mailbox, IDLE, OWNER)


@outlined_function
def _run_loop(loop: Loop, first_mailbox: int) -> None:
    pool, width = loop.team.pool, loop.threads_per_task
    for index in range(1, loop.task_count):
        mailbox = _get_mailbox(first_mailbox, index * width)
        mailbox[ROUTINE], mailbox[JOB], mailbox[INDEX], mailbox[TEAM_SIZE] = loop.routine, loop.job, index, width
        _set_status(pool, mailbox, POSTED, WORKER)
    for index in range(loop.task_count):
        mailbox = _get_mailbox(first_mailbox, index * width)
        if index == 0 or (atomic_load(mailbox[STATUS:]) == POSTED and compare_exchange(mailbox[STATUS:], POSTED, IDLE)):
            _run_task(pool, mailbox, loop.routine, loop.job, index, width)
    for index in range(1, loop.task_count):
        _wait_while(pool, _get_mailbox(first_mailbox, index * width), RUNNING, OWNER)


@native_function
def run_worker(pool: ThreadPool) -> None:
    """The start routine of a worker thread."""
    if pool.affinity:
        call_address(pool.host.set_affinity, 0, pool.affinity_bytes, pool.affinity)
    flush_subnormals()
    _serve_mailbox(pool, _get_mailbox(pool.mailboxes, 1 + atomic_add(pool.state[STARTED_WORKERS:], 1)))


@inline_function
def _create_workers(pool: ThreadPool, worker_count: int) -> None:
    """As many as the system allows. They inherit a signal mask that leaves every signal to the host's threads."""
    host, state, argument = pool.host, pool.state, get_address(pool)
    caller_signals = get_address(allocate_on_stack(state, SIGNAL_SET_BYTES))
    if not IS_WINDOWS:
        call_address(host.set_signal_mask, SIG_SETMASK, pool.blocked_signals, caller_signals)
    while state[CREATED_WORKERS] < worker_count:
        handle = _get_mailbox(pool.mailboxes, 1 + state[CREATED_WORKERS])[THREAD_HANDLE:]
        if IS_WINDOWS:
            has_failed = call_address(host.create_thread, 0, 0, pool.run_worker, argument, 0, 0) == 0
        else:
            has_failed = int32(call_address(host.create_thread, get_address(handle), 0, pool.run_worker, argument)) != 0
        if has_failed:
            break
        state[CREATED_WORKERS] += 1
    if not IS_WINDOWS:
        call_address(host.set_signal_mask, SIG_SETMASK, caller_signals, 0)


@inline_function
def _set_all_statuses(pool: ThreadPool, first_mailbox: int, thread_count: int, status: int) -> None:
    for index in range(1, thread_count):
        _set_status(pool, _get_mailbox(first_mailbox, index), status, WORKER)


class OpenMPRegion(NamedTuple):
    loop: Loop
    loop_ticks: Integers  # receives the duration of the loop itself


@native_function
def run_openmp_member(region: OpenMPRegion) -> None:
    """The body of the parallel region. Its size never changes, or libgomp would destroy and create threads."""
    loop, pool = region.loop, region.loop.team.pool
    index = int(int32(call_address(pool.openmp_thread_index)))
    thread_count = loop.task_count * loop.threads_per_task
    host_mode = flush_subnormals()
    if index == 0:
        start = read_tick_counter()
        _run_loop(loop, pool.openmp_mailboxes)
        _set_all_statuses(pool, pool.openmp_mailboxes, thread_count, CLOSED)
        region.loop_ticks[0] = read_tick_counter() - start
    elif index < thread_count:
        _serve_mailbox(pool, _get_mailbox(pool.openmp_mailboxes, index))
    set_float_mode(host_mode)


@inline_function
def _run_on_openmp(loop: Loop) -> None:
    """If the team stalls, as when other processes hold its cores, use the pool's own workers for at most a second."""
    pool, start = loop.team.pool, read_tick_counter()
    region = record(OpenMPRegion(loop, allocate_on_stack(pool.state, 8)))
    set_float_mode(loop.team.caller_float_mode)  # threads that OpenMP creates now inherit it
    call_address(pool.openmp_parallel, pool.run_openmp_member, get_address(region), 0, 0)
    flush_subnormals()
    _set_all_statuses(pool, pool.openmp_mailboxes, loop.task_count * loop.threads_per_task, IDLE)
    end = read_tick_counter()
    stall = end - start - region.loop_ticks[0]
    if stall * OPENMP_STALLS_PER_SECOND > pool.ticks_per_second:
        pool.state[OPENMP_RESUME_TICK] = end + min(stall * OPENMP_BACKOFF_FACTOR, pool.ticks_per_second)


@native_function
def dispatch(loop: Loop) -> None:
    """Run a loop. One root team at a time has the threads, and the others run their tasks serially."""
    team, pool = loop.team, loop.team.pool
    if team.mailbox:
        _run_loop(loop, team.mailbox)
    elif compare_exchange(pool.state[BUSY:], 0, 1):
        if (
            pool.openmp_parallel
            and pool.state[OPENMP_IS_SAFE]
            and read_tick_counter() >= pool.state[OPENMP_RESUME_TICK]
        ):
            _run_on_openmp(loop)
        else:
            if pool.state[CREATED_WORKERS] < loop.task_count * loop.threads_per_task - 1:
                _create_workers(pool, loop.task_count * loop.threads_per_task - 1)
            _run_loop(loop, pool.mailboxes)
        atomic_exchange(pool.state[BUSY:], 0)
    else:
        for index in range(loop.task_count):
            _run_task(pool, get_integers_at_address(0), loop.routine, loop.job, index, 1)


@python_entry_point
def stop_workers(pool: ThreadPool) -> None:
    """End the pool's threads, unless a loop is using them. The next loop creates them again."""
    state = pool.state
    if compare_exchange(state[BUSY:], 0, 1):
        thread_count = 1 + state[CREATED_WORKERS]
        _set_all_statuses(pool, pool.mailboxes, thread_count, CLOSED)
        for index in range(1, thread_count):
            call_address(pool.host.join_thread, _get_mailbox(pool.mailboxes, index)[THREAD_HANDLE], 0)
        _set_all_statuses(pool, pool.mailboxes, thread_count, IDLE)
        state[CREATED_WORKERS] = state[STARTED_WORKERS] = 0
        atomic_exchange(state[BUSY:], 0)


@python_entry_point
def read_ticks() -> int:
    return read_tick_counter()
