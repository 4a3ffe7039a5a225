"""Numba's front end alone: from a Python function to unoptimised LLVM IR.

`numba.njit` would optimise each helper and emit machine code for it, and again for every caller that inlines it.
Collecting the IR and optimising it once, in `jit.py`, compiles the time loops three times sooner.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from fastrnn.codegen import compat
from fastrnn.codegen.compat import CodeLibrary, cpu_target, types
from fastrnn.codegen.lowering import implement


class _IrLibrary(CodeLibrary):
    """Keeps a function's IR, and the libraries that it calls, without compiling them."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.modules: list[str] = []
        self.callees: list[CodeLibrary] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(str(module))

    def add_linking_library(self, library: CodeLibrary) -> None:
        self.callees.append(library)

    def _not_compiled(self, *_: Any) -> Any:
        raise NotImplementedError("this library only holds IR")

    finalize = get_function = get_llvm_str = get_asm_str = _not_compiled


class Translation(NamedTuple):
    """One function for one set of argument types."""

    compiled: Any  # Numba's CompileResult

    def call(self, builder: ir.IRBuilder, arguments: list[ir.Value]) -> ir.Value:
        context, description, signature = self.compiled.target_context, self.compiled.fndesc, self.compiled.signature
        return context.call_internal_no_propagate(builder, description, signature, arguments)[1]

    def modules(self) -> Iterator[str]:
        """The IR of the function and of all that it calls."""
        libraries = [self.compiled.library]
        for library in libraries:
            if isinstance(library, _IrLibrary):
                yield from library.modules
                libraries += [callee for callee in dict.fromkeys(library.callees) if callee not in libraries]
            else:  # one of Numba's own, such as min or max
                yield compat.get_linkable_ir(library)


@functools.cache
def translate(
    function: Callable[..., Any],
    parameters: tuple[types.Type, ...],
    result: types.Type | None = None,
    inline: bool = True,
) -> Translation:
    """The caller holds Numba's compiler lock. The result's type is inferred unless it is given."""
    flags = compat.CompilerFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline, flags.error_model = inline, "numpy"
    flags.nrt = False  # kernels do not allocate
    flags.fastmath = False  # it would fold away the handling of NaN
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = None if CodeLibrary is object else _IrLibrary(function.__qualname__)
    return Translation(compat.compile_extra(*contexts, function, parameters, result, flags, {}, library))


def make_callable(function: Callable[..., Any], inline: bool) -> None:
    """Let compiled code call `function`, with positional arguments."""
    code = function.__code__
    named, takes_rest = code.co_argcount, bool(code.co_flags & inspect.CO_VARARGS)

    def rule(*arguments: types.Type) -> Any:
        parameters = [types.unliteral(argument) for argument in arguments]
        if takes_rest:
            parameters[named:] = [types.StarArgTuple.from_types(parameters[named:])]
        translation = translate(function, tuple(parameters), inline=inline)

        def emit(context: Any, builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
            passed = [
                context.cast(builder, v, kind, types.unliteral(kind)) for v, kind in zip(values, arguments, strict=True)
            ]
            if takes_rest:
                passed[named:] = [context.make_tuple(builder, parameters[-1], passed[named:])]
            context.add_linking_libs([translation.compiled.library])
            return translation.call(builder, passed)

        return translation.compiled.signature.return_type, emit

    implement(function, rule, (types.VarArg(types.Any),))
