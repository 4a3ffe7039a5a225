"""Run independent tasks on the active joblib backend."""

from collections.abc import Callable, Iterator
from typing import Any

import joblib
from joblib.parallel import ThreadingBackend, get_active_backend

from fastrnn.engine.threads import get_num_threads


def run_in_parallel(tasks: list[Any], advance: Callable[[], None]) -> Iterator[Any]:
    """Yield the results of `joblib.delayed` tasks in order, calling `advance` for each. Nested calls run serially."""
    backend, n_jobs = get_active_backend(prefer="threads")  # kernels release the GIL
    if isinstance(backend, ThreadingBackend) and n_jobs in (None, 1):
        n_jobs = get_num_threads()
    n_jobs = 1 if backend.nesting_level or len(tasks) == 1 else n_jobs
    return_as = "generator" if backend.supports_return_generator else "list"
    for result in joblib.Parallel(n_jobs, prefer="threads", return_as=return_as)(tasks):
        advance()
        yield result
