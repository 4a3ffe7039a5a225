"""Exclusive use of Numba and LLVM, which are not thread-safe, not fork-safe, and need a large stack."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from fastrnn.codegen.compat import compiler_lock, llvm_lock

STACK_BYTES = 16 << 20

# A fork waits for a kernel that another thread is building. Otherwise the child would inherit held locks, LLVM in the
# middle of an operation, and Numba's lazy imports half done. `before` handlers run last to first, as the locks nest.
if hasattr(os, "register_at_fork"):
    for _lock in llvm_lock, compiler_lock:
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _CompilerThread(threading.Thread):
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__(name="fastrnn-compiler")
        self.function = function
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            with compiler_lock:
                self.function()
        except BaseException as error:
            self.error = error


def _start_compiler_thread(function: Callable[[], None]) -> _CompilerThread | None:
    """None if no thread can start, as during interpreter shutdown."""
    thread = _CompilerThread(function)
    with compiler_lock, suppress(RuntimeError):  # the lock also guards the process-wide stack size
        previous_size = threading.stack_size(STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(previous_size)
        return thread
    return None


def run_exclusively(function: Callable[[], None]) -> None:
    """Call `function` under Numba's compiler lock.

    After `threading.stack_size`, a thread's stack can be too small for LLVM. So threads other than the main thread
    delegate the call to a temporary thread with STACK_BYTES.
    """
    caller = threading.current_thread()
    has_large_stack = caller is threading.main_thread() or isinstance(caller, _CompilerThread)
    if has_large_stack or (thread := _start_compiler_thread(function)) is None:
        with compiler_lock:
            function()
        return
    thread.join()
    if thread.error is not None:
        raise thread.error
