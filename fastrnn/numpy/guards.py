"""Proving that a step would be traced exactly as before, so that the trace can be skipped.

A guard is a flat list of reads that start at the step. It holds none of the objects that it reads through, so it keeps
nothing alive, and it also accepts a new closure over equal values.
"""

import builtins
import dis
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, itemgetter
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from fastrnn.numpy import trees
from fastrnn.numpy.purity import LIBRARIES, MAX_COPIED_BYTES, MAX_FOLLOWED_ITEMS, list_nested_code
from fastrnn.numpy.tracer import ARRAY_FUNCTIONS

ALL_VALUES = slice(None)  # as the source of a read
_UNCHECKED = object()
_PURE_FUNCTIONS: list[Any] = [
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, iter, len, list, map, max, min, pow),
    *(range, reversed, round, slice, sum, tuple, zip, Ellipsis, trees.flatten, trees.unflatten, *ARRAY_FUNCTIONS),
    *(np.arange, np.array, np.asarray, np.astype, np.dtype, np.eye, np.float32, np.float64, np.size, np.zeros),
    np.full,
    np.ones,
    *(value for value in vars(np).values() if type(value) is np.ufunc),
    *(value for value in vars(math).values() if type(value) is type(math.exp)),
    *(value for value in vars(builtins).values() if isinstance(value, type) and issubclass(value, Exception)),
]
_PURE_FUNCTION_IDS = frozenset(map(id, _PURE_FUNCTIONS))
# They have effects, catch the error of a missing attribute, or read names that the code does not list.
_OPAQUE_OPCODES = frozenset(
    ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME", "PUSH_EXC_INFO", "MATCH_CLASS")
) | {"LOAD_BUILD_CLASS"}
_ARRAY_MEMORY_ATTRIBUTES = frozenset(("base", "ctypes", "dump", "flags", "strides", "tofile"))


class UnguardableError(Exception):
    """The step can reach a value whose changes a guard would not see."""


@functools.lru_cache(maxsize=1024)
def _list_loaded_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes, including those of nested functions."""
    instructions = [item for nested in list_nested_code(code) for item in dis.get_instructions(nested)]
    global_names = frozenset(item.argval for item in instructions if item.opname == "LOAD_GLOBAL")
    attributes = frozenset(item.argval for item in instructions if item.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    has_opaque_name = any(name.startswith(("__", "format")) for name in attributes)
    if has_opaque_name or not _OPAQUE_OPCODES.isdisjoint(item.opname for item in instructions):
        raise UnguardableError
    return global_names, attributes


class Guard:
    """Each read has the index of an earlier value, a function of that value, and the expected result."""

    def __init__(self, reads: list[tuple[Any, Callable[[Any], Any], Any]]) -> None:
        self._reads = reads

    def read_values(self, roots: tuple[Any, ...]) -> list[Any] | None:
        """`roots` and the result of each read, or None if one is not as expected."""
        values = [roots]
        try:
            for source, read, expected in self._reads:
                values.append(value := read(values[source]))
                if value is expected or expected is _UNCHECKED:
                    continue
                if type(value) is not type(expected) or value != expected:
                    return None
        except Exception:  # such as a deleted attribute, which the next trace reports
            return None
        return values


class GuardBuilder:
    """Records one trace, and then follows all that the functions which ran can reach. It rejects anything unknown."""

    immutable_types: ClassVar[tuple[type, ...]] = (int, float, bool, str, bytes, NoneType, range)
    transparent_classes: ClassVar[tuple[type, ...]] = (object,)  # a subclass of the builder guards what they read
    lazy_modules: ClassVar[tuple[Any, ...]] = (np,)  # their `__getattr__` only finds submodules and functions

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.values: list[Any] = [roots]
        self.indices: dict[int, int] = {}  # of the mutable objects in `values`, by id
        self.names: set[str] = set()  # of attributes
        self._reads: list[tuple[Any, Callable[[Any], Any], Any]] = []
        self._aliases: list[tuple[int, int]] = []
        self._owners: dict[int, set[str]] = {}  # by index, with the names that have been followed
        self._executed: dict[int, Any] = {}  # the module name of each code object that ran, by id
        self._guarded_code_ids: set[int] = set()

    @contextmanager
    def record_trace(self, trace: Any) -> Iterator[None]:
        """No profiler may be active."""
        try:
            sys.setprofile(
                lambda frame, *_: self._executed.setdefault(id(frame.f_code), frame.f_globals.get("__name__"))
            )
            yield
        finally:
            sys.setprofile(None)

    def build_guard(self) -> Guard:
        """Raises UnguardableError."""
        for add_reads in partial(self._visit_items, 0), self.add_final_reads:
            add_reads()
            while pending := [(index, names) for index, names in self._owners.items() if names != self.names]:
                for index, followed in pending:
                    new_names, self._owners[index] = self.names - followed, set(self.names)
                    self._follow_attributes(index, new_names)
        # A debugger's prompt gets no profile events. A library may call user code by a name that no function lists.
        modules = [name for code_id, name in self._executed.items() if name and code_id not in self._guarded_code_ids]
        packages = {name.partition(".")[0] for name in modules if not name.startswith("namedtuple_")}
        if not self._executed or not packages <= LIBRARIES:
            raise UnguardableError
        # Objects that were identical stay so, and so do those that were distinct.
        select_objects, aliases = itemgetter(0, 0, *self.indices.values()), self._aliases
        self.expect(ALL_VALUES, lambda values: len({*map(id, select_objects(values))}))
        self.expect(ALL_VALUES, lambda values: [pair for pair in aliases if values[pair[0]] is not values[pair[1]]])
        return Guard(self._reads)

    def add_final_reads(self) -> None:
        """For reads that have to wait until all others have passed."""

    def get_captured_index(self, value: Any) -> int | None:
        """The index of a captured leaf's source in the guard's values, or None if the guard checks its contents."""
        return None

    def add_read(self, source: Any, read: Callable[[Any], Any], value: Any = _UNCHECKED) -> int:
        self.values.append(read(self.values[source]) if value is _UNCHECKED else value)
        self._reads.append((source, read, _UNCHECKED))
        return len(self._reads)

    def expect(self, source: Any, read: Callable[[Any], Any]) -> None:
        self._expect_value(self.add_read(source, read))

    def _expect_value(self, index: int) -> None:
        self._reads[index - 1] = *self._reads[index - 1][:2], self.values[index]

    def is_pure_function(self, value: Any) -> bool:
        is_expit = type(value) is np.ufunc and value.__name__ == "expit"
        return is_expit or id(value) in _PURE_FUNCTION_IDS

    def _was_executed(self, function: Any) -> bool:
        return id(function.__code__) in self._executed

    def follow(self, source: Any, read: Callable[[Any], Any]) -> None:
        self.visit(self.add_read(source, read))

    def visit(self, index: int) -> None:
        value = self.values[index]
        is_numpy_scalar = isinstance(value, np.number | np.bool_ | np.dtype) and not hasattr(value, "__dict__")
        if is_numpy_scalar or type(value) in self.immutable_types or self.is_pure_function(value):
            self._expect_value(index)
            if isinstance(value, float | np.floating) and not value:
                self.expect(index, repr)  # the sign of a zero
        elif type(value) is not tuple and self.indices.setdefault(id(value), index) != index:
            self._aliases.append((index, self.indices[id(value)]))
        elif isinstance(value, ModuleType | type):
            self.expect(index, weakref.ref)
            self._add_owner(index)
        else:
            is_static = type(value).__module__.partition(".")[0] in ("builtins", "functools", "numpy", "torch")
            self.expect(index, type if is_static else lambda value: weakref.ref(type(value)))  # a class may hold arrays
            self.visit_object(index, value)

    def _visit_items(self, index: int) -> None:
        container = self.values[index]
        is_dict = type(container) is dict
        if len(container) > MAX_FOLLOWED_ITEMS or (is_dict and not {*map(type, container)} <= {str}):
            raise UnguardableError
        self.expect(index, tuple if is_dict else len)
        for key in container if is_dict else range(len(container)):
            self.follow(index, itemgetter(key))

    def visit_object(self, index: int, value: Any) -> None:
        kind = type(value)
        if kind in (tuple, list, dict):
            self._visit_items(index)
        elif isinstance(value, tuple):
            self.follow(index, type)
            self._visit_items(index)
        elif kind is SimpleNamespace:
            self.follow(index, vars)
        elif kind is np.ndarray and value.nbytes <= MAX_COPIED_BYTES and value.dtype.kind in "fiub":
            self.expect(index, attrgetter("shape", "dtype"))
            self.expect(index, np.ndarray.tobytes)
            self._owners[index] = set()
        elif kind is FunctionType:
            self._visit_function(index, value)
        elif kind is MethodType or kind is partial:
            for name in ("func", "args", "keywords") if kind is partial else ("__func__", "__self__"):
                self.follow(index, attrgetter(name))
            self._owners[index] = set()
        else:
            self._add_owner(index)

    def _visit_function(self, index: int, function: FunctionType) -> None:
        self.expect(index, attrgetter("__code__"))
        self._owners[index] = set()
        if self._was_executed(function):
            global_names, attributes = _list_loaded_names(function.__code__)
            self.names |= attributes
            self._guarded_code_ids.update(map(id, list_nested_code(function.__code__)))
            for name in filter(partial(getattr, function), ("__defaults__", "__kwdefaults__")):
                self.follow(index, attrgetter(name))
            for position in range(len(function.__closure__ or ())):
                self.follow(index, lambda function, k=position: function.__closure__[k].cell_contents)  # type: ignore[misc]
            for name in global_names:
                if name in function.__globals__:
                    self.follow(index, lambda function, name=name: function.__globals__[name])  # type: ignore[misc]
                else:
                    self.follow(index, lambda f, name=name: f.__globals__.get(name, f.__builtins__[name]))  # type: ignore[misc]

    def _add_owner(self, index: int) -> None:
        """Of attributes. Its special methods can run without being named. The only class allowed is a named tuple."""
        owner, self._owners[index] = self.values[index], set()
        if isinstance(owner, ModuleType):
            if owner not in self.lazy_modules and (type(owner) is not ModuleType or "__getattr__" in vars(owner)):
                raise UnguardableError
            return
        is_class = isinstance(owner, type)
        if is_class and not (owner.__bases__ == (tuple,) and "_fields" in vars(owner)):
            raise UnguardableError
        for kind in [owner] if is_class else type(owner).__mro__:
            for name, member in () if kind in self.transparent_classes else vars(kind).items():
                is_special = name.startswith("__") and name not in ("__dict__", "__weakref__", "__new__")
                if is_special and (callable(member) or hasattr(member, "__get__")):
                    if type(member) is not FunctionType or name in ("__getattr__", "__getattribute__"):
                        raise UnguardableError
                    if self._was_executed(member):
                        self.follow(index if is_class else self.add_read(index, type), attrgetter(name))

    def _follow_attributes(self, index: int, names: Set[str]) -> None:
        """A missing attribute needs no read, since the trace would have raised if it had loaded it."""
        owner = self.values[index]
        if type(owner) is np.ndarray:
            if not names.isdisjoint(_ARRAY_MEMORY_ATTRIBUTES):
                raise UnguardableError
            return
        is_class, is_module = isinstance(owner, type), isinstance(owner, ModuleType)
        classes = (owner if is_class else type(owner)).__mro__
        for name in sorted(
            names & vars(owner).keys() if is_module else names - {*owner._fields} if is_class else names
        ):
            member = next((vars(kind)[name] for kind in classes if name in vars(kind)), None)
            if type(member) is property and type(member.fget) is FunctionType and not self._was_executed(member.fget):
                continue
            if hasattr(member, "__get__") and type(member) not in (FunctionType, staticmethod, MemberDescriptorType):
                raise UnguardableError
            if hasattr(owner, name):
                self.follow(index, attrgetter(name))
