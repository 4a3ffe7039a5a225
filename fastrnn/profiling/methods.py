"""Timing the methods of layers, optimisers and passes, to separate fastrnn's time from the caller's.

The methods are wrapped only while a profile is open, so there is no overhead at other times.
"""

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Protocol

from fastrnn.engine import ExecutionPlan, Pass, Stream
from fastrnn.layers.recurrent import Recurrent
from fastrnn.layers.scan import ScanStream, TimeScan
from fastrnn.numpy.arguments import ScanArguments
from fastrnn.numpy.compiled_loop import CompiledScan

PACKAGES = ("fastrnn.layers", "fastrnn.many_to_one", "fastrnn.optimizers")
METHODS = ("forward", "backward", "infer", "step", "update")
OVERHEAD_CATEGORY = "checks and allocation"
_KERNEL_CALLERS = ExecutionPlan, Pass, Stream, Recurrent, ScanArguments, CompiledScan, TimeScan, ScanStream


class Listener(Protocol):
    def get_recorded_seconds(self) -> float: ...

    def on_method(self, category: str, name: str, start: float, end: float, recorded_at_start: float) -> None: ...


_listeners: list[Listener] = []
_originals: dict[tuple[type, str], Callable[..., Any]] = {}
_lock = threading.Lock()


def _iterate_methods() -> Iterator[tuple[type, str]]:
    classes: list[type] = [Pass, Stream, CompiledScan]
    for name, module in sys.modules.copy().items():
        if name.startswith(PACKAGES):
            classes += [item for item in vars(module).values() if isinstance(item, type) and item.__module__ == name]
    yield from ((cls, name) for cls in classes for name in METHODS if isinstance(vars(cls).get(name), FunctionType))
    yield from ((cls, "__init__") for cls in (ExecutionPlan, ScanArguments, CompiledScan))
    yield from ((CompiledScan, name) for name in ("propagate", "backpropagate"))


def _wrap_with_timer(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def timed(self: object, *arguments: Any, **keywords: Any) -> Any:
        baselines = [(listener, listener.get_recorded_seconds()) for listener in tuple(_listeners)]
        start = time.perf_counter()
        try:
            return method(self, *arguments, **keywords)
        finally:
            end, class_name = time.perf_counter(), type(self).__name__
            category = OVERHEAD_CATEGORY if isinstance(self, _KERNEL_CALLERS) else class_name
            for listener, baseline in baselines:
                listener.on_method(category, f"{class_name}.{method.__name__}", start, end, baseline)

    return timed


def add_listener(listener: Listener) -> None:
    with _lock:
        _listeners.append(listener)
        for cls, name in _iterate_methods():
            if (cls, name) not in _originals:
                _originals[cls, name] = method = vars(cls)[name]
                setattr(cls, name, _wrap_with_timer(method))


def remove_listener(listener: Listener) -> None:
    with _lock:
        _listeners.remove(listener)
        while _originals and not _listeners:
            (cls, name), method = _originals.popitem()
            setattr(cls, name, method)
