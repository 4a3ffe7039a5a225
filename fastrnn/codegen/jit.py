"""How kernels are compiled. This module and `translate.py` own every Numba and LLVM option.

    @inline_function     is inlined into its callers.
    @native_function     is compiled once per float type and called by address, so the matrix product and the time loop
                         compile separately and are shared. It takes a record, and optionally its task index and `Team`.
    @python_entry_point  is called from Python: `kernel[dtype](*arguments)`.

Annotations give the argument types of the last two (see `record.get_numba_type`). Numba turns the function into LLVM
IR; that is linked with its wrappers into an object file, which is cached and loaded without starting Numba's compiler.
Kernels cannot allocate or raise.
"""

import time
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, get_type_hints

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir

from fastrnn.codegen import cache, compat, wrappers
from fastrnn.codegen.cache_key import compute_cache_key
from fastrnn.codegen.exclusive import run_exclusively
from fastrnn.codegen.record import get_numba_type
from fastrnn.codegen.target import TARGET, Target
from fastrnn.codegen.translate import make_callable, translate
from fastrnn.progress import DelayedNotice

Function = TypeVar("Function", bound=Callable[..., Any])
Loaded = TypeVar("Loaded")

# Each is told the name of a kernel that was just compiled or loaded, and the start and end on time.perf_counter().
build_listeners: list[Callable[[str, float, float], None]] = []
_compile_notice = DelayedNotice("fastrnn: compiling kernels for this CPU, which takes some seconds the first time", 1.0)


def inline_function(function: Function) -> Function:
    """A function that is inlined into the kernels that call it. Python can still call it if it is plain arithmetic."""
    make_callable(function, inline=True)
    return function


def outlined_function(function: Function) -> Function:
    """A function with a loop and many callers, which would take long to compile if each got a copy."""
    make_callable(function, inline=False)
    return function


def _create_target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, reloc="static" if target.is_x86 else "default", jit=True
    )


class _Kernel(dict[np.dtype, Loaded]):
    """A function's compiled forms by float type, each built when it is first looked up."""

    exports: ClassVar[tuple[str, ...]]
    emit_wrappers: Callable[..., None]

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.__doc__ = function, function.__doc__
        self.name = f"{function.__module__}.{function.__name__}".removeprefix("fastrnn.kernels.")

    def _from_addresses(self, *addresses: int) -> Loaded:
        raise NotImplementedError

    def __missing__(self, dtype: np.dtype) -> Loaded:
        start = time.perf_counter()
        run_exclusively(lambda: self._build(dtype))
        for listener in build_listeners:
            listener(self.name, start, time.perf_counter())
        return self[dtype]

    def _build(self, dtype: np.dtype) -> None:
        if dtype not in self:  # another thread may have built it meanwhile
            self[dtype] = self._from_addresses(*self._load(np.dtype(dtype)))

    def _compute_key(self, dtype: np.dtype) -> str:
        return compute_cache_key(self.function, self.exports, dtype)

    def _load(self, dtype: np.dtype) -> list[int]:
        key = self._compute_key(dtype)
        code = cache.read(key)
        if code is None:
            with _compile_notice.measure():
                code = _create_target_machine(TARGET).emit_object(self.build_optimized_module(dtype, TARGET))
            cache.write(key, code)
        wrappers.register_symbols()
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(TARGET))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses = [engine.get_function_address(symbol) for symbol in self.exports]
        engine.detach()  # never free the code: a thread may still run it during interpreter shutdown
        return addresses

    def emit_assembly(self, dtype: np.dtype, target: Target = TARGET) -> str:
        """The kernel's assembly listing, for this CPU or another."""
        return _create_target_machine(target).emit_assembly(self.build_optimized_module(dtype, target))

    def _emit_sources(self, dtype: np.dtype, target: Target) -> tuple[str, ...]:
        """The LLVM modules to link."""
        compat.check_required_names()
        real = numba.from_dtype(np.dtype(dtype))
        fields = {name: get_numba_type(hint, real) for name, hint in get_type_hints(self.function).items()}
        result, parameters = fields.pop("return"), tuple(fields.values())
        with compat.compiler_lock, compat.enable_jit():
            body = translate(self.function, parameters, result)
            wrapper_module = ir.Module()
            type(self).emit_wrappers(wrapper_module, target, body.call, fields, result)
            return str(wrapper_module), *body.modules()

    def build_optimized_module(self, dtype: np.dtype, target: Target) -> llvm.ModuleRef:
        machine = _create_target_machine(target)
        module, *others = map(llvm.parse_assembly, self._emit_sources(dtype, target))
        for part in module, *others:
            part.triple, part.data_layout = target.triple, str(machine.target_data)
        for part in others:
            module.link_in(part)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name not in self.exports:
                value.linkage = "internal"
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return module


class native_function(_Kernel[int]):
    """A kernel that other kernels call by its address."""

    exports = ("routine",)
    emit_wrappers = wrappers.emit_routine

    def _from_addresses(self, *addresses: int) -> int:
        return addresses[0]


class GeneratedFunction(native_function):
    """A function whose LLVM module `emit_module(dtype)` builds. `key` has all its inputs from outside this package."""

    def __init__(self, name: str, emit_module: Callable[[np.dtype], ir.Module], key: Any) -> None:
        self.name, self._emit_module, self._key = name, emit_module, key

    def _compute_key(self, dtype: np.dtype) -> str:
        return compute_cache_key(self._key, dtype)

    def _emit_sources(self, dtype: np.dtype, target: Target) -> tuple[str, ...]:
        return (str(self._emit_module(dtype)),)


class python_entry_point(_Kernel[Callable[..., Any]]):
    """A kernel that Python calls. It returns None, an int or a float."""

    exports = ("entry",)
    emit_wrappers = wrappers.emit_entry

    def _from_addresses(self, *addresses: int) -> Callable[..., Any]:
        return wrappers.make_builtin_function(self.name, *addresses)
