"""One side of `bench.compare`. It uses only fastrnn's public API, so it runs against any commit."""

import copy
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import fastrnn
from bench.runner import LONG_CALL_SECONDS, Implementation, measure_seconds, wait_until_idle
from bench.workloads import Problem


def import_front_end(front_end: str) -> Callable[[Problem], Implementation]:
    """Only that one, so that the NumPy layers are timed in a process without PyTorch."""
    if front_end == "torch":
        from bench.implementations import on_torch

        return partial(on_torch.make_module_pass, nn=fastrnn.torch)
    from bench.implementations import on_fastrnn

    return on_fastrnn.make_training


def restore_dtypes(problem: Problem) -> Problem:
    """An unpickled array has its own copy of the dtype, for which version 0.1.0 plans every call again."""
    arrays = [
        None if array is None else array.view(array.dtype.name) for array in (*problem.weights, problem.x, problem.dy)
    ]
    restored = copy.copy(problem)  # with its expected results
    vars(restored).update(weights=problem.weights._make(arrays[:-2]), x=arrays[-2], dy=arrays[-1])
    return restored


def serve_requests(front_end: str, threads: int) -> None:
    """A `Problem` request is built and checked. A None request takes one sample of it. `threads` = 0 sets no limit."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # so that a stray print cannot corrupt a reply

    def send_reply(value: Any) -> None:
        wait_until_idle()
        replies.write(pickle.dumps(value))

    build_implementation = import_front_end(front_end)
    send_reply(None)
    while True:
        problem = pickle.load(sys.stdin.buffer)
        if problem is not None:
            implementation = build_implementation(restore_dtypes(problem))
        with implementation.limit_threads(threads) if threads else nullcontext():
            if problem is not None:
                implementation.check(implementation.call())
            # The first sample refills the caches and wakes the threads, which is negligible in a long call.
            if (seconds := measure_seconds(implementation.call)) < LONG_CALL_SECONDS:
                seconds = measure_seconds(implementation.call)
        send_reply(seconds)


def main(package_root: str, front_end: str, threads: str) -> None:
    if Path(fastrnn.__file__).resolve().parent.parent != Path(package_root):
        sys.exit(f"fastrnn was imported from {fastrnn.__file__}; expected it in {package_root}")
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):  # the parent has exited, or will
        serve_requests(front_end, int(threads))


if __name__ == "__main__":
    main(*sys.argv[1:])
