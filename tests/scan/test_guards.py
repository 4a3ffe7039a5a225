"""A repeated call skips the trace only if nothing that the step reads has changed."""

import contextlib
import dataclasses
import functools
import gc
import os
import sys
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import fastrnn
from fastrnn.numpy import compiled_loop
from fastrnn.numpy.tracing import NumpyTrace

SCALE = 3.0
Pair = namedtuple("Pair", "first second")


@contextlib.contextmanager
def count_traces():
    """Start from an empty cache, with a mock that is called for each trace."""
    compiled_loop._get_step_cache.cache_clear()
    gc.disable()  # a trace records no guard if another package's finaliser or collector callback ran during it
    try:
        with mock.patch.object(NumpyTrace, "run_step", autospec=True, side_effect=NumpyTrace.run_step) as run_step:
            yield run_step
    finally:
        gc.enable()


def run_scan(get_scale):
    """The value of `get_scale()` that the compiled step has used."""
    return fastrnn.scan(lambda _, h, x: (h * get_scale(), None), None, np.ones(1), length=1, strict=True)[0].item()


def make_cases(patch):
    """By name: whether a guard is possible, a function that returns a number, and one that changes that number."""

    @dataclasses.dataclass
    class Settings:
        scale: float = 3.0
        factor = 3.0

        def get_scale(self):
            return self.scale

        def __call__(self):
            return self.scale

        doubled = property(lambda self: 2 * self.scale)

    class Slotted:
        __slots__ = ("scale",)

    class Dynamic:
        def __getattr__(self, name):
            return items[0] if name == "scale" else object.__getattribute__(self, name)

    class MutableScalar(np.float64):
        scale = 3.0

    class MutableInteger(int):
        scale = 3.0

    class Reducible:
        def max(self, **keywords):
            return variable

    def get_default(scale=3.0, *, factor=1.0):
        return scale * factor

    def get_optional():
        try:
            return settings.missing
        except AttributeError:
            return 3.0

    def assign_variables():
        nonlocal variable, zero, alias
        variable, zero, alias = 5.0, -0.0, [3.0]

    variable, zero, items, table, array = 3.0, 0.0, [3.0], {"scale": 3.0}, np.full(2, 3.0)
    settings, slotted, dynamic, namespace = Settings(), Slotted(), Dynamic(), SimpleNamespace(scale=3.0)
    module, pair, alias, bound = ModuleType("settings"), Pair(items, 0), items, functools.partial(get_default, scale=3)
    scalar, integer, reducible = MutableScalar(1), MutableInteger(1), Reducible()
    slotted.scale = module.scale = get_default.scale = 3.0
    patch.setenv("SCAN_SCALE", "3")

    def change(owner, name="scale", value=5.0):
        return lambda: patch.setattr(owner, name, value, raising=False)

    return {
        "closure": (True, lambda: variable, assign_variables),
        "sign of zero": (True, lambda: np.copysign(3.0, zero), assign_variables),
        "identity": (True, lambda: 3.0 if alias is items else 5.0, assign_variables),
        "global": (True, lambda: SCALE, lambda: patch.setitem(globals(), "SCALE", 5.0)),
        "shadowed builtin": (True, lambda: abs(-3.0), lambda: patch.setitem(globals(), "abs", float)),
        "list item": (True, lambda: items[0], lambda: items.__setitem__(0, 5.0)),
        "list length": (True, lambda: sum(items), lambda: items.append(2.0)),
        "named tuple": (True, lambda: pair.first[0], lambda: items.__setitem__(0, 5.0)),
        "dict value": (True, lambda: table["scale"], lambda: table.update(scale=5.0)),
        "dict key": (True, lambda: table.get("other", 3.0), lambda: table.update(other=5.0)),
        "array": (True, lambda: array[:1], lambda: array.fill(5)),
        "branch on an array": (True, lambda: 1 if array.sum() > 7 else -1, lambda: array.fill(5)),
        "attribute": (True, lambda: settings.scale, change(settings)),
        "class attribute": (True, lambda: settings.factor, change(Settings, "factor")),
        "shadowed class attribute": (True, lambda: settings.factor, change(settings, "factor")),
        "bound method": (True, settings.get_scale, change(settings)),
        "replaced method": (True, lambda: settings.get_scale(), change(Settings, "get_scale", lambda self: 5.0)),
        "callable object": (True, settings, change(settings)),
        "replaced special method": (True, settings, change(Settings, "__call__", lambda self: 5.0)),
        "slot": (True, lambda: slotted.scale, change(slotted)),
        "namespace": (True, lambda: namespace.scale, change(namespace)),
        "module attribute": (True, lambda: module.scale, change(module)),
        "library function": (True, lambda: np.cbrt(27.0), change(np, "cbrt", np.sqrt)),
        "function attribute": (True, lambda: get_default.scale, change(get_default)),
        "default": (True, get_default, change(get_default, "__defaults__", (5.0,))),
        "keyword default": (True, get_default, lambda: get_default.__kwdefaults__.update(factor=2)),
        "code": (True, get_default, change(get_default, "__code__", (lambda scale, *, factor: 5.0).__code__)),
        "partial": (True, bound, lambda: bound.keywords.update(scale=5)),
        "property": (False, lambda: settings.doubled, change(settings)),
        "computed name": (False, lambda: getattr(settings, "SCALE".lower()), change(settings)),
        "__dict__": (False, lambda: settings.__dict__["scale"], change(settings)),
        "__getattr__": (False, lambda: dynamic.scale, lambda: items.insert(0, 5.0)),
        "caught error": (False, get_optional, change(settings, "missing")),
        "class": (False, lambda: Settings.factor, change(Settings, "factor")),
        "subclass of a NumPy scalar": (False, lambda: scalar.scale, change(scalar)),
        "subclass of int": (False, lambda: integer.scale, change(integer)),
        "method that only NumPy names": (False, lambda: np.amax(reducible), assign_variables),
        "environment": (False, lambda: float(os.environ["SCAN_SCALE"]), lambda: patch.setenv("SCAN_SCALE", "5")),
    }


with pytest.MonkeyPatch.context() as _patch:
    CASE_NAMES = [*make_cases(_patch)]


@pytest.mark.parametrize("name", CASE_NAMES)
def test_a_changed_value_takes_effect_in_the_next_call(name, monkeypatch):
    has_guard, get_scale, change_scale = make_cases(monkeypatch)[name]
    with count_traces() as trace:
        first = run_scan(get_scale)
        trace.reset_mock()
        assert run_scan(get_scale) == first == get_scale()
    assert trace.called != has_guard
    change_scale()
    assert run_scan(get_scale) == get_scale() != first


def test_a_changed_parameter_that_is_no_array_takes_effect():
    def step(count, h, x):
        return h * count, None

    assert [fastrnn.scan(step, count, 1.0, length=1, strict=True)[0] for count in (3, 5, 3)] == [3, 5, 3]


@pytest.mark.parametrize("step", [lambda p, h, x: (h * p.scale, None), lambda p, h, x: (p.multiply(h), None)])
def test_a_changed_class_of_an_argument_takes_effect(step):
    class Params(NamedTuple):
        weight: float
        scale = 3.0

        def multiply(self, h):
            return h * self.scale

    with count_traces() as trace:
        for scale, is_traced in (3.0, True), (3.0, False), (5.0, True):
            Params.scale = scale
            trace.reset_mock()
            assert fastrnn.scan(step, Params(1.0), np.ones(1), length=1, strict=True)[0] == scale
            assert trace.called == is_traced


def test_a_call_from_a_debugger_prompt_leaves_no_stale_graph():
    """The prompt runs inside a trace function, where Python sends no events to a profiler."""
    scales, results, previous = [3.0], [], sys.gettrace()
    compiled_loop._get_step_cache.cache_clear()
    sys.settrace(lambda *_: results.append(run_scan(lambda: scales[0])))
    (lambda: None)()
    sys.settrace(previous)
    assert [*results, run_scan(lambda: 5.0)] == [3.0, 5.0]


def test_threads_with_different_values_share_the_cache():
    with ThreadPoolExecutor(4) as executor:
        scales = [3.0 + index % 11 for index in range(200)]
        assert [*executor.map(lambda scale: run_scan(lambda: scale), scales)] == scales


def test_the_cache_keeps_no_array_or_step_alive():
    def run_twice():
        offset, weight, xs = np.ones(1), np.ones(1), np.ones((2, 1))

        def step(weight, h, x):
            return h * weight + x * offset, None

        for _ in range(2):
            fastrnn.scan_vjp(step, weight, np.ones(1), xs)[1](np.ones(1))
        return [*map(weakref.ref, (offset, weight, xs, step))]

    assert [reference() for reference in run_twice()] == [None] * 4
