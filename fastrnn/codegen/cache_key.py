"""The cache key of a kernel: a digest of everything that can change its machine code.

Numba compiles a function's bytecode and freezes the globals and closure variables that it reads. So the key follows
those references from the kernel, wherever they are defined, and includes their values. It stops at this package, which
defines the primitives, operators, types and compiler options: its source is part of every key, with the library
versions and the constants of `target.py`. A machine-dependent value that a primitive emits must be one of those.
"""

import functools
import hashlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any, get_args, get_origin

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np

from fastrnn import codegen
from fastrnn.codegen import compat, target

# Their functions and classes are identified by name and version.
_LIBRARIES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy"}
_VALUE_TYPES = (NoneType, int, float, complex, str, bytes, range, slice, Enum, np.generic, np.dtype, compat.types.Type)


def _is_from_library(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES


def _is_from_compiler(value: Any) -> bool:
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else getattr(value, "__module__", "")
    return str(module).startswith(f"{codegen.__name__}.")


def _list_names(code: CodeType) -> Iterator[str]:
    """The global and attribute names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _list_named_values(namespace: dict[str, Any], names: list[str], visited: set[int]) -> Iterator[Any]:
    """The values of `names` in `namespace`, and in the modules among them, for references such as `target.L2_BYTES`."""
    visited.add(id(namespace))
    for name in names:
        if name in namespace:
            yield (value := namespace[name])
            is_own_module = isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _LIBRARIES
            if is_own_module and id(vars(value)) not in visited:
                yield from _list_named_values(vars(value), names, visited)


def _describe_value(value: Any) -> tuple[Any, Iterable[Any]]:
    """A label that is the same in every process, and the values that `value` refers to."""
    if isinstance(value, _VALUE_TYPES):
        return value, ()
    if isinstance(value, CodeType):
        layout = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames, value.co_freevars
        return (value.co_code, value.co_exceptiontable, value.co_names, layout), value.co_consts
    if isinstance(value, tuple | list):
        return "sequence", (type(value), *value)
    if isinstance(value, set | frozenset):
        return "set", sorted(value, key=repr)
    if type(value) is dict:
        return "dict", (*value, *value.values())
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes()), ()
    if isinstance(value, ModuleType):
        return value.__name__, ()
    if isinstance(value, functools.partial):
        return "partial", (value.func, value.args, value.keywords)
    if isinstance(value, property):
        return "property", (value.fget,)
    if get_origin(value) is not None:  # an annotation such as tuple[int, int]
        return "generic", (get_origin(value), *get_args(value))
    if isinstance(value, FunctionType) and not _is_from_library(value):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_from_compiler(value):
            return (value.__module__, value.__qualname__, value.__code__.co_firstlineno), closure
        names = list(dict.fromkeys(_list_names(value.__code__)))
        signature = value.__defaults__, value.__kwdefaults__, value.__annotations__
        return "function", (value.__code__, *signature, *closure, *_list_named_values(value.__globals__, names, set()))
    if hasattr(value, "__wrapped__") and not isinstance(value, type):
        return "wrapper", (value.__wrapped__,)
    if isinstance(value, type) and not _is_from_library(value) and not _is_from_compiler(value):
        members = {name: member for name, member in vars(value).items() if not name.startswith("__")}
        return value.__qualname__, (value.__bases__, getattr(value, "__annotations__", None), members)
    if isinstance(name := getattr(value, "__name__", None), str):
        return (getattr(value, "__module__", None), name), ()
    is_opaque = _is_from_library(type(value)) or _is_from_compiler(type(value))
    return "instance", (type(value), None if is_opaque else getattr(value, "__dict__", None))


def _digest_values(*roots: Any) -> str:
    """A digest of `roots` and of all values that they refer to."""
    labels, stack = [], list(roots)
    visited: dict[int, tuple[int, Any]] = {}  # by id; holding the value keeps its id unique
    while stack:
        value = stack.pop()
        if isinstance(value, (FunctionType, type, list, dict)):  # these can be part of a reference cycle
            if id(value) in visited:
                labels.append(("visited", visited[id(value)][0]))
                continue
            visited[id(value)] = len(visited), value
        label, references = _describe_value(value)
        previous_size = len(stack)
        stack += references
        labels.append((label, len(stack) - previous_size))
    return hashlib.sha256(repr(labels).encode()).hexdigest()


def _read_package_sources() -> Iterator[str | CodeType]:
    """Through the import system, which also reads a zip file or a directory without sources."""
    for name in sorted(module.name for module in pkgutil.walk_packages(codegen.__path__, f"{codegen.__name__}.")):
        spec: Any = importlib.util.find_spec(name)
        yield spec.loader.get_source(name) or spec.loader.get_code(name)


# Computed at import, so that an upgrade under a running process cannot store old code under the new key.
_COMPILER_DIGEST = _digest_values(
    (sys.implementation.cache_tag, getattr(sys, "abiflags", ""), object.__basicsize__, np.__version__.split(".")[0]),
    (numba.__version__, llvmlite.__version__, llvm.llvm_version_info),
    [repr(compat.get_setting(name)) for name in ("BOUNDSCHECK", "DEBUGINFO_DEFAULT", "OPT")],
    *_read_package_sources(),
)


def compute_cache_key(*inputs: Any) -> str:
    """The key of the code that this process generates from `inputs`: functions, types and plain values."""
    constants = {name: value for name, value in vars(target).items() if name.isupper()}
    return _digest_values(_COMPILER_DIGEST, constants, *inputs)
