"""From a step function and the shapes of its arguments to a compiled step."""

import functools
import hashlib
import inspect
import math
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from fastrnn.graph import ir
from fastrnn.graph.ir import BATCH, Node, Shape, StepGraph
from fastrnn.graph.options import add_mask, keep_last_outputs
from fastrnn.graph.pipeline import MAX_OPERATION_COUNT, CompiledStep
from fastrnn.numpy import primitives, trees
from fastrnn.numpy.guards import Guard, GuardBuilder
from fastrnn.numpy.primitives import Trace, UnsupportedStepError
from fastrnn.numpy.purity import StateSnapshot
from fastrnn.numpy.tracer import Tracer

Step = Callable[[Any, Any, Any], tuple[Any, Any]]
_LIBRARIES = ("fastrnn", "numpy", "torch")
MAX_GUARD_COUNT = 8  # for one step name and signature
GUARD_RETRY_INTERVAL = 64  # in calls, once MAX_GUARD_COUNT calls in a row were traced: building a guard is slow


class Signature(NamedTuple):
    """The shapes are those that the step sees. A parameter that is no float array or float has None."""

    dtype: np.dtype
    row_count: int | None
    params: tuple[Shape | None, ...]
    carry: tuple[Shape, ...]
    inputs: tuple[tuple[Shape, bool], ...]  # with whether each is boolean
    has_mask: bool
    last_only: bool


class TracedStep:
    """The compiled graph has the mask as one more input, and with `last_only` the outputs as more of the carry.

    `graph` is the step without those. The parameters of both end with the trainable captured values.
    """

    def __init__(self, graph: StepGraph, compiled: CompiledStep, output_shapes: list[Shape]) -> None:
        self.graph, self.compiled, self.output_shapes = graph, compiled, output_shapes
        self.verified_digest = b""  # of captured values that two traces in a row have agreed on


class TraceResult(NamedTuple):
    """`captured` has the values of the captured leaves. `trainable_values` are the sources of those with a gradient."""

    traced: TracedStep
    y_structure: Any
    captured: dict[Node, np.ndarray]
    trainable_values: list[Any]


class NumpyTrace(Trace):
    guard_builder_type: ClassVar[type[GuardBuilder]] = GuardBuilder
    tracer_type: ClassVar[type] = Tracer
    snapshot_type: ClassVar[type[StateSnapshot]] = StateSnapshot

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature.dtype, signature.row_count)
        self.signature = signature
        self.params = [
            None if shape is None else self.make_tracer(ir.make_leaf("param", index, shape), shape)
            for index, shape in enumerate(signature.params)
        ]
        self.carry = [self._make_batched("carry", index, shape) for index, shape in enumerate(signature.carry)]
        self.inputs = [self._make_batched("input", index, *facts) for index, facts in enumerate(signature.inputs)]

    def _make_batched(self, kind: str, index: int, shape: Shape, is_bool: bool = False) -> Tracer:
        width = math.prod(shape[self.batch_axes :])
        if not width or (self.batch_axes and shape[:1] != (self.row_count,)):
            expected = f"a batch axis of size {self.row_count}" if width else "at least one element"
            raise UnsupportedStepError(f"{kind} array {index} has shape {shape} at each step; expected {expected}")
        return self.make_tracer(ir.make_leaf(kind, index, (BATCH, width)), shape, is_bool)

    def call_step(self, step: Any, params: Any, carry: Any, x: Any) -> Any:
        return step(params, carry, x)

    @staticmethod
    def read_source(value: Any, /) -> np.ndarray:
        """The current contents of a captured value that a guard does not check."""
        raise NotImplementedError

    def run_step(self, step: Step, params: list[Any], structures: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
        """The tracers of the next carry and the outputs, and the structure of the outputs."""
        self.begin()
        leaves = [value if tracer is None else tracer for value, tracer in zip(params, self.params, strict=True)]
        arguments = [*map(trees.unflatten, structures, (leaves, self.carry, self.inputs))]
        carry, outputs = unpack_step_result(self.call_step(step, *arguments))
        if self.error:
            raise self.error
        if [*map(id, trees.flatten(arguments[0])[0])] != [*map(id, leaves)]:
            raise self.reject("it changes params")
        output_leaves, output_structure = trees.flatten(outputs)
        results = *trees.flatten_like("the step's carry", carry, structures[1]), *output_leaves
        return tuple([primitives.as_batched(self.wrap(result)) for result in results]), output_structure

    def digest_constants(self) -> bytes:
        arrays = [array.tobytes() for leaf, array in self.captured.items() if leaf not in self.trainable]
        return hashlib.sha256(b"".join(arrays)).digest() if arrays else b""

    def compile(self, results: tuple[Tracer, ...]) -> TracedStep:
        count, signature = len(self.carry), self.signature
        for index, (new, old) in enumerate(zip(results, self.carry, strict=False)):
            if new.shape != old.shape:
                raise self.reject(f"carry array {index} goes from shape {old.shape} to {new.shape}")
        if True in [result.is_bool for result in results]:
            raise self.reject("it returns a boolean array; convert it with astype")
        params = *(tracer.node for tracer in self.params if tracer is not None), *self.trainable
        captured = tuple(leaf for leaf in self.captured if leaf not in self.trainable)
        carry, inputs, nodes = (tuple(tracer.node for tracer in group) for group in (self.carry, self.inputs, results))
        graph = StepGraph(params, captured, carry, inputs, nodes[:count], nodes[count:])
        compiled = _compile_graph(graph, signature.has_mask, signature.last_only)
        return TracedStep(graph, compiled, [result.shape for result in results[count:]])


def unpack_step_result(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        found = f"{len(result)} items" if isinstance(result, tuple | list) else "one value"
        raise ValueError(f"the step returned {found}; expected (carry, y)")
    return result[0], result[1]


@functools.lru_cache(maxsize=256)
def _compile_graph(graph: StepGraph, has_mask: bool, last_only: bool) -> CompiledStep:
    rewritten = keep_last_outputs(graph) if last_only else graph
    return CompiledStep(add_mask(rewritten) if has_mask else rewritten, len(graph.carry))


@functools.lru_cache(maxsize=128)
def _get_trace(trace_type: type[NumpyTrace], signature: Signature, thread_id: int) -> NumpyTrace:
    return trace_type(signature)


def _locate_error(error: Exception, step: Step) -> str:
    """The innermost line of the user's code, or else where the step is defined."""
    lines = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
    ]
    if lines:
        return lines[-1]
    step = inspect.unwrap(step)
    code = getattr(step, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(step).__qualname__


def _trace_pure_step(
    trace: NumpyTrace, step: Step, params: list[Any], structures: tuple[Any, ...], builder: GuardBuilder | None
) -> TraceResult:
    with builder.record_trace(trace) if builder else nullcontext():
        results, output_structure = trace.run_step(step, params, structures)
    captured, sources = trace.captured, trace.sources
    key = _trace_pure_step, results, *trace.captured
    traced = trace.memo.get(key) or trace.memo.setdefault(key, trace.compile(results))
    digest = trace.digest_constants()
    if digest != traced.verified_digest:  # they may come from a source that the snapshot missed
        repeated_results, _ = trace.run_step(step, params, structures)
        if [*map(id, repeated_results)] != [*map(id, results)] or digest != trace.digest_constants():
            raise trace.reject("two calls with the same arguments compute different values")
        traced.verified_digest = digest
    trace.sources = sources  # those that the builder has seen
    return TraceResult(traced, output_structure, captured, [sources[leaf] for leaf in trace.trainable])


class _GuardedTrace(NamedTuple):
    """`result` lacks the leaves in `source_indices`, which each call reads from the guard's values."""

    guard: Guard
    result: TraceResult
    source_indices: dict[Node, int]
    trainable_indices: list[int]


def _guard_trace(builder: GuardBuilder, trace: NumpyTrace, result: TraceResult) -> _GuardedTrace | None:
    with suppress(Exception):  # UnguardableError, or a read that fails, as that of an unbound variable does
        guard = builder.build_guard()
        pairs = [(leaf, builder.get_captured_index(value)) for leaf, value in trace.sources.items()]
        indices = {leaf: index for leaf, index in pairs if index is not None}
        constants = {leaf: array for leaf, array in result.captured.items() if leaf not in indices}
        result = result._replace(captured=constants, trainable_values=[])
        return _GuardedTrace(guard, result, indices, [indices[leaf] for leaf in trace.trainable])
    return None


class StepCache:
    """The guarded traces of the steps that share a name, a signature and the structures of their arguments."""

    def __init__(self, trace_type: type[NumpyTrace], signature: Signature, structures: tuple[Any, ...]) -> None:
        self._trace_type, self._signature, self._structures = trace_type, signature, structures
        self._static_indices = [index for index, shape in enumerate(signature.params) if shape is None]
        self._classes = trees.list_subclasses((tuple, None, structures))  # a step may use their attributes
        self._entries: deque[_GuardedTrace] = deque(maxlen=MAX_GUARD_COUNT)
        self._miss_count = 0

    def trace_step(self, step: Step, params: list[Any]) -> TraceResult:
        """Raises UnsupportedStepError, after undoing what the step has changed."""
        roots = (step, *self._classes, *map(params.__getitem__, self._static_indices))
        for guard, result, source_indices, trainable_indices in tuple(self._entries):
            if values := guard.read_values(roots):
                self._miss_count = 0
                if not source_indices:
                    return result
                captured, dtype = dict(result.captured), self._signature.dtype
                for leaf, index in source_indices.items():
                    primitives.check_exact_conversion(array := self._trace_type.read_source(values[index]), dtype)
                    captured[leaf] = np.array(array, dtype, ndmin=1)
                return TraceResult(*result[:2], captured, [values[index] for index in trainable_indices])
        self._miss_count += 1
        builds_guard = self._miss_count <= MAX_GUARD_COUNT or not self._miss_count % GUARD_RETRY_INTERVAL
        return self._run_trace(roots, params, builds_guard and sys.getprofile() is None)

    def _run_trace(self, roots: tuple[Any, ...], params: list[Any], builds_guard: bool) -> TraceResult:
        step, trace = roots[0], _get_trace(cast(Any, self._trace_type), self._signature, threading.get_ident())
        if trace.is_active:
            raise UnsupportedStepError("it runs inside another step with the same shapes")
        if len(trace.memo) > 16 * MAX_OPERATION_COUNT:
            trace.memo.clear()
        snapshot, builder = trace.snapshot_type(*roots), trace.guard_builder_type(roots) if builds_guard else None
        try:
            trace.is_active = True
            if snapshot.obstacle:
                raise UnsupportedStepError(f"it {snapshot.obstacle}")
            result = _trace_pure_step(trace, step, params, self._structures, builder)
            entry = builder and _guard_trace(builder, trace, result)
            if side_effect := snapshot.restore():
                raise UnsupportedStepError(f"it {side_effect}")
        except Exception as error:  # if the step itself is at fault, the plain loop raises its error again
            side_effect = snapshot.restore()
            reason = f"it {side_effect}" if side_effect else error
            if not side_effect and not isinstance(error, UnsupportedStepError):
                reason = f"tracing it raised {type(error).__name__}: {error}"
            raise UnsupportedStepError(f"{_locate_error(error, step)}: {reason}") from error
        else:
            self._entries.extendleft([entry] if entry else [])
            return result
        finally:
            trace.is_active = False
            trace.begin()  # so that the cache holds none of the caller's values
