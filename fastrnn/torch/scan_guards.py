"""Guards for steps in PyTorch. A tensor's contents are not checked: each call repeats the step's operations on it."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, get_overridable_functions

from fastrnn.numpy.guards import ALL_VALUES, GuardBuilder, UnguardableError
from fastrnn.numpy.primitives import TracerBase
from fastrnn.torch import compat

_MODULE_WITHOUT_HOOKS = SimpleNamespace()


@functools.cache
def _get_observable_functions() -> dict[int, Any]:
    """Those whose calls a function mode sees, and some immutable classes, by id."""
    functions = [function for group in get_overridable_functions().values() for function in group]
    functions += torch.arange, torch.eye, torch.full, torch.ones, torch.tensor, torch.zeros, torch.dtype, torch.device
    return {id(f): f for f in functions if str(getattr(f, "__module__", "")).partition(".")[0] == "torch"}


class _OperationRecorder(TorchFunctionMode):
    """Lists the step's calls that involve no tracer, such as `weight * mask`, with their arguments and results."""

    def __init__(self, trace: Any) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        if not (self._trace.is_reading or any(issubclass(kind, TracerBase) for kind in types)):
            self.calls.append((function, arguments, keywords or {}, result))
        return result


class TensorGuardBuilder(GuardBuilder):
    immutable_types = (*GuardBuilder.immutable_types, torch.dtype, torch.device, torch.Size)
    transparent_classes = object, nn.Module, nn.Sequential, nn.ModuleList
    lazy_modules = *GuardBuilder.lazy_modules, torch, compat.VF

    @contextmanager
    def record_trace(self, trace: Any) -> Iterator[None]:
        self._recorder = _OperationRecorder(trace)
        with self._recorder, super().record_trace(trace):
            yield

    def is_pure_function(self, value: Any) -> bool:
        return super().is_pure_function(value) or id(value) in _get_observable_functions()

    def visit_object(self, index: int, value: Any) -> None:
        if type(value) is Tensor or type(value) is nn.Parameter:
            self.expect(index, attrgetter("shape", "dtype", "requires_grad", "is_cpu", "layout"))
            self.expect(index, Tensor.is_neg)
            if vars(value):
                self.follow(index, vars)
            return
        if isinstance(value, nn.Module):
            self.names.add("forward")
            # The tables of hooks are among the empty dicts.
            select_tables = itemgetter(
                *[name for name, item in vars(value).items() if isinstance(item, dict) and not item]
            )
            self.expect(index, lambda m: (any(select_tables(vars(m))), type(m).__call__ is nn.Module.__call__))
            if isinstance(value, nn.Sequential | nn.ModuleList):
                self.follow(index, tuple)
        super().visit_object(index, value)

    def _make_reader(self, argument: Any) -> Any:
        """A function that rebuilds an argument from the guard's values."""
        if isinstance(argument, Tensor):
            return itemgetter(self.indices[id(argument)])
        if (kind := type(argument)) in (tuple, list):
            readers = [*map(self._make_reader, argument)]
            return lambda values: kind([read(values) for read in readers])
        parts = (argument.start, argument.stop, argument.step) if kind is slice else (argument,)
        if not all(part is ... or type(part) in self.immutable_types for part in parts):
            raise UnguardableError
        return lambda values: argument

    def _repeat_call(self, function: Any, arguments: Any, keywords: dict[str, Any], result: Any) -> None:
        names = [*keywords]
        # An operation in place returns None or one of its arguments.
        if result is None or (isinstance(result, Tensor) and id(result) in self.indices):
            raise UnguardableError
        read_arguments, read_keywords = self._make_reader([*arguments]), self._make_reader([*keywords.values()])

        def call_function(values: list[Any]) -> Any:
            return function(
                *read_arguments(values), **dict(zip(names, read_keywords(values), strict=True)) if names else {}
            )

        self.visit(self.add_read(ALL_VALUES, call_function, result))

    def add_final_reads(self) -> None:
        if "forward" in self.names:
            self.expect(0, lambda roots: compat.has_call_hooks(_MODULE_WITHOUT_HOOKS))  # the global hooks
        for call in self._recorder.calls:
            self._repeat_call(*call)

    def get_captured_index(self, value: Any) -> int | None:
        return self.indices[id(value)] if isinstance(value, Tensor) else None
