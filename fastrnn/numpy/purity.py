"""Detecting a step that has side effects, and undoing those of its trace.

A compiled step runs its Python code once rather than at every step. That is only right if the code changes nothing.
"""

import dis
import functools
import os
import random
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Set
from functools import partial
from operator import is_
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

MAX_FOLLOWED_ITEMS = 256  # of one container
MAX_COPIED_BYTES = 1 << 22  # of one array
LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy", "torch", "fastrnn"}
_IMMUTABLE_TYPES = frozenset((int, float, bool, complex, str, bytes, NoneType, range, np.ufunc, type(np.sum)))
# Their results differ between calls, and they have no state to compare.
_ENTROPY_SOURCES = (
    np.random.default_rng,
    np.random.RandomState,
    random.Random,
    random.SystemRandom,
    os.urandom,
    time.time,
)
_ENTROPY_IDENTITIES = {id(source) for source in _ENTROPY_SOURCES}
# A tracer is no array, so it would take the other branch.
_TYPE_TESTS = {"isinstance", "ndarray"}, {"isinstance", "Tensor"}, {"is_tensor"}
# Code that can change an array has an augmented or indexed assignment, or one of these names.
_IN_PLACE_NAME = re.compile(r"data|detach|no_grad|\w*[^_]_|out|at|fill\w*|copyto|put\w*|place|sort|shuffle|__[is]\w+")
_MISSING = object()


def list_nested_code(code: CodeType) -> list[CodeType]:
    """`code`, and that of the functions and comprehensions inside it."""
    return [code, *(item for child in code.co_consts if type(child) is CodeType for item in list_nested_code(child))]


@functools.lru_cache(maxsize=1024)
def _list_names(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code names, also in strings, as for `setattr`."""
    names = [name for nested in list_nested_code(code) for name in nested.co_names + nested.co_consts]
    return frozenset(name for name in names if isinstance(name, str) and name.isidentifier())


@functools.lru_cache(maxsize=1024)
def _may_write_arrays(code: CodeType) -> bool:
    instructions = [item for nested in list_nested_code(code) for item in dis.get_instructions(nested)]
    has_assignment = any(
        item.opname in ("STORE_SUBSCR", "STORE_SLICE") or (item.opname == "BINARY_OP" and item.argrepr.endswith("="))
        for item in instructions
    )
    keywords = [
        name for item in list_nested_code(code) for value in item.co_consts if type(value) is tuple for name in value
    ]
    return has_assignment or "out" in keywords or any(map(_IN_PLACE_NAME.fullmatch, _list_names(code)))


def _is_from_library(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in LIBRARIES


def _read_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _list_items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore_container(container: Any, copy: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(copy)


def _read_attribute(owner: Any, name: str) -> Any:
    """Without running a property or `__getattr__`. The owner may be a dict of globals or of attributes."""
    if type(owner) is dict:
        return owner.get(name, _MISSING)
    return vars(owner).get(name, _MISSING) if isinstance(owner, type) else getattr(owner, name, _MISSING)


def _write_attribute(owner: Any, name: str, value: Any) -> None:
    if type(owner) is dict:
        owner.pop(name) if value is _MISSING else owner.__setitem__(name, value)
    else:
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)


class StateSnapshot:
    """The state that some callables can reach through closures, and through the globals and attributes that they name.

    That covers variables, objects, classes, containers, arrays, and the random generators of Python and NumPy.
    """

    def __init__(self, *roots: Any) -> None:
        self.obstacle: str | None = None  # why the callables must not be traced at all
        self._watches: list[tuple[str, Callable[[], bool], Callable[[], Any]]] = []  # what, has changed, restore
        self._attributes: list[tuple[Any, str, Any]] = []  # owner, name, value
        self._names = {"__call__"}
        self._owners: dict[int, tuple[Any, bool]] = {}  # by id, with whether each is watched
        self._arrays: list[np.ndarray] = []
        self._may_write_arrays = False  # otherwise large ones are not copied, which would be slow
        self._pending, visited = list(roots), {id(_MISSING): _MISSING}
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _IMMUTABLE_TYPES and id(value) not in visited:
                visited[id(value)] = value
                self._visit(value)
        for array in self._arrays:
            if self._may_write_arrays or array.nbytes <= MAX_COPIED_BYTES:
                self._watch_value("changes an array in place", array.copy, partial(np.copyto, array))

    def restore(self) -> str | None:
        """Undo all changes, and describe the first, or return None if there are none."""
        changed = [(description, restore) for description, has_changed, restore in self._watches if has_changed()]
        for owner, name, value in self._attributes:
            if _read_attribute(owner, name) is not value:
                changed.append((f"assigns to {name}", partial(_write_attribute, owner, name, value)))
        for _, restore in changed:
            restore()
        return changed[0][0] if changed else None

    def _follow_attributes(self, owner: Any, is_watched: bool, names: Set[str]) -> None:
        values = [(owner, name, _read_attribute(owner, name)) for name in names]
        self._pending += [value for _, _, value in values]
        self._attributes += values if is_watched else []

    def _add_owner(self, owner: Any, is_watched: bool = True) -> None:
        if id(owner) not in self._owners:
            self._owners[id(owner)] = owner, is_watched
            self._follow_attributes(owner, is_watched, self._names)

    def _add_names(self, names: Set[str]) -> None:
        if new_names := names - self._names:
            self._names |= new_names
            for owner, is_watched in self._owners.values():
                self._follow_attributes(owner, is_watched, new_names)

    def _watch_container(self, container: Any) -> None:
        items, copy = _list_items(container), dict(container) if isinstance(container, dict) else list(container)

        def has_changed() -> bool:
            return len(current := _list_items(container)) != len(items) or not all(map(is_, current, items))

        restore = partial(_restore_container, container, copy)
        self._watches.append((f"changes a {type(container).__name__}", has_changed, restore))

    def _watch_value(self, description: str, get_value: Callable[[], Any], set_value: Callable[[Any], Any]) -> None:
        """`get_value` returns a copy: an array, or a random generator's state."""

        def serialize(value: Any) -> Any:
            if isinstance(value, dict):
                return [*map(serialize, value.values())]
            return value.tobytes() if isinstance(value, np.ndarray) else value

        value = get_value()
        self._watches.append(
            (description, lambda: serialize(get_value()) != serialize(value), partial(set_value, value))
        )

    def _visit_function(self, function: FunctionType) -> None:
        names = _list_names(function.__code__)
        if any(map(names.issuperset, _TYPE_TESTS)):
            self.obstacle = f"tests whether a value is an array, in {function.__name__}"
        self._may_write_arrays |= _may_write_arrays(function.__code__)
        self._add_names(names)
        self._add_owner(function.__globals__)
        self._add_owner(vars(function))
        self._pending += function.__defaults__, function.__kwdefaults__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._pending.append(value := _read_cell(cell))
            has_changed = partial(lambda cell, value: _read_cell(cell) is not value, cell, value)
            self._watches.append((f"assigns to {name}", has_changed, partial(setattr, cell, "cell_contents", value)))

    def _visit(self, value: Any) -> None:
        if id(value) in _ENTROPY_IDENTITIES:
            self.obstacle = f"calls {value.__name__}, whose results differ from step to step"
        elif isinstance(value, FunctionType) and not _is_from_library(value):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            self._add_owner(vars(value), is_watched=value.__name__.partition(".")[0] not in LIBRARIES)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not value.dtype.hasobject:
                self._arrays.append(value)
        elif isinstance(value, (tuple, list, dict, set, deque)):
            if not isinstance(value, tuple):
                self._watch_container(value)
            self._pending += _list_items(value) if len(value) <= MAX_FOLLOWED_ITEMS else []
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._watch_value("draws random numbers", lambda: bits.state, partial(setattr, bits, "state"))
        elif isinstance(value, np.random.RandomState):
            self._watch_value("draws random numbers", partial(value.get_state, legacy=False), value.set_state)
        elif type(value) is random.Random:
            self._watch_value("draws random numbers", value.getstate, value.setstate)
        elif isinstance(value, Iterator) and not hasattr(value, "write"):
            self.obstacle = "refers to an iterator"  # whose position cannot be saved
        elif isinstance(value, type):
            for kind in value.__mro__:
                if not _is_from_library(kind):
                    self._add_owner(kind)
        elif isinstance(value, partial):
            self._pending += value.func, value.args, value.keywords
        else:
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        self._pending.append(type(value))
        if callable(value) or isinstance(value, property | classmethod):
            self._pending += [getattr(value, name, None) for name in ("__self__", "__func__", "__wrapped__", "fget")]
        if not _is_from_library(type(value)):
            slots = {name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())}
            self._follow_attributes(value, True, slots)
        if type(attributes := getattr(value, "__dict__", None)) is dict:
            self._add_owner(attributes)
