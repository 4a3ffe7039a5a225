"""Every private Numba and llvmlite name that fastrnn uses. No other module imports from `numba.core`.

Importing this module does not fail when a release removes one. An optional name has a fallback that gives the same
results. A required name is listed in `MISSING_NAMES`, and `check_required_names` raises before a kernel is compiled.
"""

import pkgutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types as types

MISSING_NAMES: list[str] = []


class _Placeholder:
    """Replaces a missing class or decorator while the modules that register types and operations are imported."""

    def __init__(self, *arguments: Any) -> None:
        pass


def _resolve_optional(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def _resolve_required(name: str, placeholder: Any = _Placeholder) -> Any:
    value = _resolve_optional(name, placeholder)
    if value is placeholder:
        MISSING_NAMES.append(name.replace(":", ".").rstrip("."))
    return value


def check_required_names() -> None:
    """Raise RuntimeError if this Numba cannot compile fastrnn's kernels."""
    if MISSING_NAMES:
        raise RuntimeError(
            f"fastrnn cannot compile its kernels with Numba {numba.__version__}, which has no "
            f"{', '.join(MISSING_NAMES)}; upgrade fastrnn, or install a Numba release from 0.62 to 0.68"
        )


cgutils: Any = _resolve_required("numba.core.cgutils:")
AbstractTemplate: Any = _resolve_required("numba.core.typing.templates:AbstractTemplate")
AttributeTemplate: Any = _resolve_required("numba.core.typing.templates:AttributeTemplate")
infer_getattr: Any = _resolve_required("numba.core.typing.templates:infer_getattr")
infer_global: Any = _resolve_required("numba.core.typing.templates:infer_global")
CompilerFlags: Any = _resolve_required("numba.core.compiler:Flags")
compile_extra: Any = _resolve_required("numba.core.compiler:compile_extra")
cpu_target: Any = _resolve_required("numba.core.registry:cpu_target")
compiler_lock: Any = _resolve_required("numba.core.compiler_lock:global_compiler_lock", threading.RLock())

# `object` if it is missing: Numba then optimises every function separately, which is slower.
CodeLibrary: Any = _resolve_optional("numba.core.codegen:CodeLibrary", object)
# llvmlite holds this during each call into LLVM, also in finalisers, which run outside `compiler_lock`.
llvm_lock: Any = _resolve_optional("llvmlite.binding.ffi:lib._lock._lock", threading.RLock())
get_host_cpu_features: Any = _resolve_optional(
    "numba.core.codegen:get_host_cpu_features", lambda: llvm.get_host_cpu_features().flatten()
)


def get_setting(name: str) -> Any:
    """The value of the environment variable NUMBA_`name` as Numba parsed it, or None."""
    return getattr(numba.config, name, None)


def get_linkable_ir(library: Any) -> str:
    """The optimised IR of one of Numba's own code libraries, with the libraries that it calls linked in."""
    if hasattr(library, "_get_module_for_linking"):
        return str(library._get_module_for_linking())
    with suppress(RuntimeError):  # raised if it is finalised already
        library.finalize()
    module = llvm.parse_assembly(library.get_llvm_str())
    for function in module.functions:
        if not function.is_declaration and function.linkage == llvm.Linkage.external:
            function.linkage = "weak_odr"  # several libraries may define it
    return str(module)


@contextmanager
def enable_jit() -> Iterator[None]:
    """Override NUMBA_DISABLE_JIT: kernels have no interpreted form, and Numba compiles `min` and `max` with `jit`."""
    previous, numba.config.DISABLE_JIT = get_setting("DISABLE_JIT"), False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = previous
