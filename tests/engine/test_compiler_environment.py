"""Kernels compile with a cold cache in unusual processes, and with a Numba that lacks a private name."""

import os

import pytest

from tests import processes

# `min` is one of Numba's own compiled functions, and `ceil_div` is an inlined helper.
DEFINE_KERNELS = """
    import os, threading
    import numpy as np
    from fastrnn.kernels.rows import ceil_div
    from fastrnn.codegen import jit

    FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

    @jit.inline_function
    def clamp(count):
        return min(ceil_div(count, 1), 100)

    @jit.python_entry_point
    def halve(count: int) -> int:
        return min(ceil_div(clamp(count), 2), 10)
"""
CALL_KERNEL = DEFINE_KERNELS + "    print(halve[FLOAT32](7))\n"


@pytest.fixture(autouse=True)
def use_cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path))


def test_kernels_compile_with_numba_disable_jit():
    script = CALL_KERNEL + "    import numba; print(numba.njit(halve.function) is halve.function)"
    assert processes.run(script, NUMBA_DISABLE_JIT=1).split() == ["4", "True"]


def test_kernels_compile_on_a_thread_with_a_small_stack():
    script = """
    size = max(64 * 1024, os.sysconf("SC_THREAD_STACK_MIN") if os.name == "posix" else 0)
    threading.stack_size(size)
    thread = threading.Thread(target=lambda: print(halve[FLOAT32](7)))
    thread.start()
    thread.join()
    print(threading.stack_size() == size)
    """
    assert processes.run(DEFINE_KERNELS + script).split() == ["4", "True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "task",
    [
        "jit.translate = block_until_fork(jit.translate)",
        "jit.cache.read = block_until_fork(jit.cache.read)",
        "task = hold_llvm_lock",
    ],
    ids=["compiling", "loading", "inside llvmlite"],
)
def test_a_child_forked_while_another_thread_builds_a_kernel_runs(task):
    script = f"""
    import signal, time
    import llvmlite.binding

    entered, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)  # runs before fastrnn's handlers, which were registered earlier

    def block_until_fork(function):
        def wrapper(*arguments):
            entered.set()
            forking.wait()
            time.sleep(0.05)
            return function(*arguments)
        return wrapper

    def task():
        halve[FLOAT32]

    def hold_llvm_lock():
        with llvmlite.binding.ffi.lib._lock:
            block_until_fork(int)()

    {task}
    threading.Thread(target=task).start()
    entered.wait()
    if os.fork() == 0:
        signal.alarm(300)
        thread = threading.Thread(target=lambda: print(halve[FLOAT32](7), halve[FLOAT64](9), flush=True))
        thread.start()
        thread.join()
        os._exit(0)
    print(os.wait()[1], halve[FLOAT64](11))
    """
    assert processes.run(DEFINE_KERNELS + script).split() == ["4", "5", "0", "6"]


def hide_names(*suffixes):
    """Script lines that make fastrnn's lookup of these private names fail. Numba itself still uses them."""
    return f"""
    import pkgutil
    resolve_name = pkgutil.resolve_name
    pkgutil.resolve_name = lambda name: resolve_name("numba:absent" if name.endswith({suffixes!r}) else name)
    """


def test_optional_private_names_have_fallbacks():
    hide_method = """
    from types import SimpleNamespace
    from fastrnn.codegen import compat
    get_linkable_ir = compat.get_linkable_ir
    compat.get_linkable_ir = lambda library: get_linkable_ir(
        SimpleNamespace(finalize=library.finalize, get_llvm_str=library.get_llvm_str)
    )
    """
    script = hide_names("CodeLibrary", "_lock._lock", "get_host_cpu_features") + hide_method + CALL_KERNEL
    assert processes.run(script + "    print(jit.compat.CodeLibrary is object)").split() == ["4", "True"]


def test_a_missing_required_name_is_reported_when_a_kernel_is_compiled():
    script = """
    import fastrnn.layers
    try:
        halve[FLOAT32]
    except RuntimeError as error:
        print(error)
    """
    names = "cgutils:", "Template", "infer_getattr", "infer_global", "Flags", "compile_extra", "cpu_target", "_lock"
    message = processes.run(hide_names(*names) + DEFINE_KERNELS + script)
    assert "has no numba.core.cgutils, " in message and "global_compiler_lock; upgrade fastrnn" in message
