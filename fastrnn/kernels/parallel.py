"""The parallel loop, and memory that belongs to a thread. `thread_pool.py` implements the threads."""

from typing import Any, NamedTuple

from fastrnn.codegen.jit import inline_function
from fastrnn.codegen.record import call_address, get_address, record
from fastrnn.codegen.team import Team
from fastrnn.codegen.values import Matrix, Row
from fastrnn.codegen.view import align_view, get_row_at_address


class Loop(NamedTuple):
    """The arguments of `parallel_for`."""

    team: Team
    routine: int
    job: int
    task_count: int
    threads_per_task: int


@inline_function
def parallel_for(team: Team, routine: int, job: Any, task_count: int, threads_per_task: int) -> None:
    """Call `routine(job, index, subteam)` for each index below `task_count`, and wait for all of them.

    Each task has a subteam of `threads_per_task` threads for loops of its own. Task k is offered to the same thread in
    every such loop, so its data stays in that core's cache. The caller runs task 0, and then any task whose thread has
    not started it. So tasks must not wait for each other, and results must not depend on which thread runs them.
    """
    thread_count = task_count * threads_per_task
    if thread_count > team.size or thread_count == 1 or (task_count == 1 and team.mailbox):
        for index in range(task_count):
            call_address(routine, get_address(job), index, get_address(team))
    else:
        loop = record(Loop(team, routine, get_address(job), task_count, threads_per_task))
        call_address(team.pool.dispatch, get_address(loop))


class ThreadStorage(NamedTuple):
    """A thread-local storage key whose destructor is `free`, and the addresses of the C functions for it."""

    key: int
    get_value: int
    set_value: int
    malloc: int


@inline_function
def get_thread_buffer(storage: ThreadStorage, like: Matrix, size_bytes: int) -> Row:
    """This thread's uninitialised buffer, from its first cache line on. Every caller must pass the same size."""
    address = call_address(storage.get_value, storage.key)
    if not address:
        address = call_address(storage.malloc, size_bytes)
        call_address(storage.set_value, storage.key, address)
    return align_view(get_row_at_address(like, address))
