"""A traced step on the engine: between the caller's trees of arrays and the executor's flat rows."""

import functools
import math
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np

from fastrnn.engine import Options, Owner, checks, memory, threads
from fastrnn.engine.batch import Batch
from fastrnn.engine.checkpointing import CheckpointedExecutor, make_executor
from fastrnn.engine.layer import DirectedExecutor, Layer
from fastrnn.engine.reports import FusedLoop, get_step_name, report_loop
from fastrnn.graph.ir import Node, Shape
from fastrnn.numpy import trees
from fastrnn.numpy.arguments import ArgumentLayout, ScanArguments
from fastrnn.numpy.param_gradients import allocate_gradient, get_param_gradients
from fastrnn.numpy.primitives import UnsupportedStepError, check_exact_conversion
from fastrnn.numpy.tracing import NumpyTrace, Step, StepCache, TracedStep

Transform = Callable[[np.ndarray], np.ndarray]
ResultAllocator = Callable[[], tuple[Any, Any]]  # returns a result of the front end's type, and the executor's view

_get_owner = functools.lru_cache(maxsize=256)(Owner)
# By the step's name and `keeps_tape` too. In PyTorch that is the grad mode, which a trace depends on.
_get_step_cache: Any = functools.lru_cache(maxsize=256)(lambda name, keeps_tape, *arguments: StepCache(*arguments))


@functools.lru_cache(maxsize=1024)
def _get_transform(shape: Shape, flat_shape: Shape, swaps_axes: bool = False) -> Transform:
    if not swaps_axes:
        return np.asarray if shape == flat_shape else methodcaller("reshape", flat_shape)
    return methodcaller("swapaxes", 0, 1) if shape == flat_shape else lambda a: a.reshape(flat_shape).swapaxes(0, 1)


class ScanPlan:
    """All that calls with the same traced step and layout share, from any thread. It holds no array of a caller.

    A format is an argument's or result's shape, and its transform to the executor's (N, width) or (N, T, width).
    """

    def __init__(
        self, front_end: type["CompiledScan"], traced: TracedStep, layout: ArgumentLayout, keeps_tape: bool,
        owner: Owner, thread_count: int, budget: int,
    ) -> None:  # fmt: skip
        self.step, self.layout, self._budget = traced.compiled, layout, budget
        signature, options, dtype, loop = layout.signature, layout.options, layout.dtype, traced.compiled.loop
        self.N = N = 1 if layout.row_count is None else layout.row_count
        self.options = Options(
            keeps_tape, reverse=bool(options.reverse), threads=thread_count, bfloat16=bool(options.bfloat16),
            owner=owner, keep_input=True, openmp_library=front_end.openmp_library,
        )  # fmt: skip
        has_flags = options.lengths is not None or options.resets is not None or options.mask is not None
        self.shared_pass = None if has_flags else self.make_pass(self.options)
        self.param_indices = [index for index, shape in enumerate(signature.params) if shape is not None]
        self.weight_count = len(self.step.weights.roots) - len(loop.per_row)

        state_shapes = [*signature.carry, *traced.output_shapes * signature.last_only]
        self.state_formats = [(shape, _get_transform(shape, (N, self._get_width(shape)))) for shape in state_shapes]
        self.x_formats = [self._get_sequence_format(shape) for shape, _ in signature.inputs]
        self.y_formats = [] if signature.last_only else [*map(self._get_sequence_format, traced.output_shapes)]
        self.state_allocators, self.y_allocators, x_allocators = (
            [front_end.make_allocator(shape, dtype, transform) for shape, transform in formats]
            for formats in (self.state_formats, self.y_formats, self.x_formats)
        )
        self.dx_allocators = [a if x.kind == "f" else None for a, x in zip(x_allocators, layout.x_dtypes, strict=True)]
        self.internal_allocators = [memory.make_output_allocator((N, leaf.width), dtype) for leaf in loop.carry]
        self.y_bytes, self.dx_bytes = (
            dtype.itemsize * sum([math.prod(shape) for shape, _ in formats])
            for formats in (self.y_formats, self.x_formats)
        )

    def _get_width(self, step_shape: Shape) -> int:
        return math.prod(step_shape[self.layout.row_count is not None :])

    def _get_sequence_format(self, step_shape: Shape) -> tuple[Shape, Transform]:
        N, T, width = self.N, self.layout.T, self._get_width(step_shape)
        if self.layout.options.batch_first:
            return (shape := (N, T, *step_shape[1:])), _get_transform(shape, (N, T, width))
        return (shape := (T, *step_shape)), _get_transform(shape, (T, N, width), True)

    def make_pass(self, options: Options) -> tuple[DirectedExecutor, FusedLoop]:
        layer = Layer(self.step, self.layout.dtype, Batch(np.empty((self.N, self.layout.T, 0)), options), options)
        executor = make_executor([layer], self._budget)
        recomputes = isinstance(executor, CheckpointedExecutor) and executor.interval > 0
        return executor, FusedLoop(layer, executor.kept_bytes, recomputes)


_get_cached_pass: Any = functools.lru_cache(maxsize=256)(ScanPlan)


def _allocate_results(allocators: Sequence[ResultAllocator | None]) -> tuple[list[Any], list[Any]]:
    results, views = [], []
    for allocate in allocators:
        result, view = (None, None) if allocate is None else allocate()
        results.append(result)
        views.append(view)
    return results, views


class CompiledScan:
    """One pass. It keeps none of the caller's arrays but the parameters, and the inputs of a pass that recomputes."""

    trace_type: ClassVar[type[NumpyTrace]] = NumpyTrace
    openmp_library: ClassVar[str | None] = None
    get_num_threads = staticmethod(threads.get_num_threads)
    _tape: Any = None
    _xs: tuple[np.ndarray, ...] = ()

    def __init__(self, step: Step, arguments: ScanArguments, keeps_tape: bool, owner: Owner | None = None) -> None:
        """Raises UnsupportedStepError. Without an `owner`, a profile lists the pass under the step's name."""
        layout, params, name = arguments.layout, arguments.params, get_step_name(step)
        self.signature, dtype = layout.signature, layout.dtype
        try:
            for state_dtype in layout.carry_dtypes:
                if state_dtype.kind != "f":
                    raise UnsupportedStepError(
                        f"carry has the dtypes {[*map(str, layout.carry_dtypes)]}; expected floats"
                    )
            for x in arguments.xs:
                check_exact_conversion(x, dtype)
            cache = _get_step_cache(name, keeps_tape, self.trace_type, layout.signature, layout.structures)
            self.traced, self.y_structure, captured, self.trainable_values = cache.trace_step(step, params)
        except UnsupportedStepError as error:
            report_loop(step, str(error))
            raise
        thread_count, budget = layout.options.threads or self.get_num_threads(), memory.get_memory_budget()
        self.plan: ScanPlan = _get_cached_pass(
            type(self), self.traced, layout, keeps_tape, owner or _get_owner(name), thread_count, budget
        )
        plan = self.plan
        self._executor, loop = plan.shared_pass or plan.make_pass(
            plan.options._replace(lengths=arguments.lengths, resets=arguments.resets, mask=arguments.mask)
        )
        self.recomputes = loop.recomputes
        report_loop(step, loop)

        self.values: dict[Node, np.ndarray] = dict(captured)
        for leaf, index in zip(plan.step.graph.params, plan.param_indices):  # noqa: B905  # the others are captured
            self.values[leaf] = np.asarray(params[index], dtype)[...]
        weights = tuple(plan.step.weights.evaluate(self.values, dtype))
        self.weights, self.per_row = weights[: plan.weight_count], weights[plan.weight_count :]

    @staticmethod
    def make_allocator(shape: Shape, dtype: np.dtype, transform: Transform) -> ResultAllocator:
        """Its results are uninitialised and contiguous."""
        allocate = memory.make_output_allocator(shape, dtype)
        return lambda: ((array := allocate()), transform(array))

    def convert_inputs(self, arguments: ScanArguments) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The executor's xs and initial state."""
        plan, dtype = self.plan, arguments.dtype
        initial: list[Any] = [None] * len(plan.state_formats)
        for index, state in enumerate(arguments.carry):
            initial[index] = plan.state_formats[index][1](np.asarray(state, dtype))
        return tuple([plan.x_formats[k][1](x) for k, x in enumerate(arguments.xs)]), (*initial, *self.per_row)

    def propagate(self, arguments: ScanArguments) -> list[Any]:
        """Return the leaves of the last carry and then those of ys."""
        plan = self.plan
        memory.check_available_memory(self._executor.kept_bytes + plan.y_bytes, memory.FORWARD_ADVICE)
        xs, initial = self.convert_inputs(arguments)
        if self.recomputes:
            self._xs = tuple([x[...] for x in xs])  # views of our own, whose shapes the caller cannot assign
        (ys, y_views), (states, final) = _allocate_results(plan.y_allocators), _allocate_results(plan.state_allocators)
        for allocate in plan.internal_allocators[len(final) :]:
            final.append(allocate())
        self._tape = self._executor.forward(self.weights, xs, initial, tuple(y_views), tuple(final))
        return states + ys

    def unflatten_results(self, leaves: Sequence[Any]) -> tuple[Any, Any]:
        remaining = iter(leaves)
        return trees.unflatten(self.plan.layout.structures[1], remaining), trees.unflatten(self.y_structure, remaining)

    def forward(self, arguments: ScanArguments) -> tuple[Any, Any]:
        """Return (carry, ys)."""
        return self.unflatten_results(self.propagate(arguments))

    def backward(
        self, dcarry: Any = None, dys: Any = None, *, need_dx: bool = True, out: list[np.ndarray] | None = None
    ) -> tuple[Any, Any, Any]:
        """From the gradients of the results, None for zeros, return those of params, carry and xs as new arrays.

        With `out`, those of params overwrite its arrays instead, and None is returned for them.
        """
        plan, dparams = self.plan, None
        param_structure, carry_structure, x_structure = plan.layout.structures
        count = len(self.signature.carry)
        dcarry = [None] * count if dcarry is None else trees.flatten_like("dcarry", dcarry, carry_structure)
        if out is None:
            out = [*map(allocate_gradient, map(self.values.__getitem__, plan.step.graph.params))]
            leaves = dict(zip(plan.param_indices, out, strict=True))
            dparams = trees.unflatten(param_structure, map(leaves.get, range(len(self.signature.params))))
        dcarry, dxs = self.backpropagate(dcarry + trees.flatten_like("dys", dys, self.y_structure), need_dx, out)
        return dparams, trees.unflatten(carry_structure, dcarry), trees.unflatten(x_structure, dxs)

    def backpropagate(
        self, dresults: list[Any], need_dx: bool, dparams: list[np.ndarray]
    ) -> tuple[list[Any], list[Any]]:
        """From a gradient or None for each result of `propagate`, overwrite `dparams` and return dcarry and dxs."""
        plan, count, dtype = self.plan, len(self.signature.carry), self.signature.dtype
        state_count, views = len(plan.state_formats), list[Any]([None] * len(dresults))
        for index, (shape, transform) in enumerate(plan.state_formats + plan.y_formats):
            if dresults[index] is not None:
                array = checks.validate_shape("dcarry" if index < count else "dys", dresults[index], shape)
                views[index] = transform(np.asarray(array, dtype) if index < state_count else array)
        memory.check_available_memory(plan.dx_bytes * need_dx, memory.BACKWARD_ADVICE)

        dxs, dx_views = _allocate_results(plan.dx_allocators if need_dx else [None] * len(plan.dx_allocators))
        dcarry, dinitial = _allocate_results(plan.state_allocators[:count])
        for allocate in plan.internal_allocators[count:]:
            dinitial.append(allocate())
        param_gradients = get_param_gradients(plan.step)
        gradients = param_gradients.list_targets(self.weights, dparams)
        dfinal, dys = (*views[:state_count], *[None] * len(self.per_row)), tuple(views[state_count:])
        self._executor.backward(
            self._tape, self.weights, self._xs, dys, dfinal, tuple(dx_views), tuple(dinitial), tuple(gradients), False
        )
        param_gradients.complete(self.values, gradients + dinitial[state_count:], dparams, dtype)
        return dcarry, dxs
