"""The C functions that kernels call for threads and thread-local memory, and what the process has loaded."""

import ctypes
import functools
import signal
import sys
from pathlib import Path
from typing import Any

from fastrnn.codegen.team import HostFunctions
from fastrnn.kernels.parallel import ThreadStorage
from fastrnn.kernels.thread_pool import SIGNAL_SET_BYTES

if sys.platform == "win32":
    _libc, _threads = ctypes.CDLL("msvcrt"), ctypes.WinDLL("kernel32")
else:
    _libc = _threads = ctypes.CDLL(None)

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def get_function_address(library: ctypes.CDLL, name: str) -> int:
    """0 if neither the library nor its dependencies define it."""
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0


def make_permanent(value: Any) -> Any:
    """Keep an object for ever: a worker may still read its memory while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def get_host_functions() -> HostFunctions:
    locks = (f"PyThread_{operation}_lock" for operation in ("allocate", "acquire", "release"))
    is_windows = sys.platform == "win32"
    create_thread, yield_cpu = ("CreateThread", "SwitchToThread") if is_windows else ("pthread_create", "sched_yield")
    others = create_thread, "pthread_join", "pthread_sigmask", "sched_setaffinity", yield_cpu
    return HostFunctions(
        *(get_function_address(ctypes.pythonapi, name) for name in locks),
        *(get_function_address(_threads, name) for name in others),
    )


@functools.cache
def get_thread_storage() -> ThreadStorage:
    if sys.platform == "win32":
        get_name, set_name = "FlsGetValue", "FlsSetValue"
        key = _threads.FlsAlloc(_libc.free)
    else:
        get_name, set_name = "pthread_getspecific", "pthread_setspecific"
        result = ctypes.c_ulong() if sys.platform == "darwin" else ctypes.c_uint()
        key = -1 if _threads.pthread_key_create(ctypes.byref(result), _libc.free) else result.value
    if key == -1:
        raise OSError("the process has no free thread-local storage key; fastrnn needs one")
    get_value, set_value = get_function_address(_threads, get_name), get_function_address(_threads, set_name)
    return ThreadStorage(key, get_value, set_value, get_function_address(_libc, "malloc"))


def make_signal_mask() -> int:
    """The address of a sigset_t of all signals but those that a fault raises on the faulting thread."""
    mask = make_permanent(ctypes.create_string_buffer(SIGNAL_SET_BYTES))
    if sys.platform != "win32":
        _libc.sigfillset(mask)
        for number in signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE:
            _libc.sigdelset(mask, number)
    return ctypes.addressof(mask)


def make_affinity_mask(cpus: frozenset[int]) -> tuple[int, int]:
    """The address of a cpu_set_t, and its size in bytes."""
    size = (max(cpus) // 64 + 1) * 8
    mask = ctypes.create_string_buffer(sum(1 << cpu for cpu in cpus).to_bytes(size, "little"), size)
    return ctypes.addressof(make_permanent(mask)), size


def is_openmp_safe() -> bool:
    """Whether Linux shows that the process is no forked child, where libgomp waits for the parent's threads for ever.

    A fork handler would miss a fork that came before this package was imported.
    """
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        return False
    return flags != 0 and not flags & _FORKED_WITHOUT_EXEC  # some sandboxes report no flags at all
