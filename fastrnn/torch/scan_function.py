"""`fastrnn.torch.scan`: a step in plain PyTorch as one node of the autograd graph."""

import copy
import functools
import operator
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrnn.engine.reports import report_loop
from fastrnn.graph.ir import Shape, sort_topologically
from fastrnn.numpy import trees
from fastrnn.numpy.arguments import ScanArguments, ScanOptions
from fastrnn.numpy.compiled_loop import CompiledScan, ResultAllocator, Transform
from fastrnn.numpy.param_gradients import is_transposed
from fastrnn.numpy.primitives import UnsupportedStepError
from fastrnn.numpy.tracing import TracedStep
from fastrnn.torch import compat, routing
from fastrnn.torch.gradients import compute_gradients, validate_unchanged
from fastrnn.torch.scan_loop import TorchStep, make_graph_step, run_plain_loop
from fastrnn.torch.scan_tracer import TORCH_DTYPES, TorchTrace, read_tensor
from fastrnn.torch.tensors import get_format, view_tensor


class _TorchScan(CompiledScan):
    trace_type, get_num_threads = TorchTrace, staticmethod(torch.get_num_threads)
    openmp_library = compat.EXTENSION_PATH

    @staticmethod
    def make_allocator(shape: Shape, dtype: np.dtype, transform: Transform) -> ResultAllocator:
        return get_format(shape, TORCH_DTYPES[dtype], transform, False).allocate

    def compute_gradients(self, doutputs: list[Any], need_dx: bool) -> list[Any]:
        """Tensors for the carry, xs and the graph's parameters. Each of the last has its weight's memory order."""
        dtype, dweights, targets = TORCH_DTYPES[self.signature.dtype], [], []
        for leaf in self.traced.graph.params:
            dweight, target = get_format(leaf.shape, dtype, np.asarray, is_transposed(self.values[leaf])).allocate()
            dweights.append(dweight)
            targets.append(target)
        dcarry, dxs = self.backpropagate(doutputs, need_dx, targets)
        return dcarry + dxs + dweights


class Scan(torch.autograd.Function):
    """Takes the leaves of the carry and of xs, and the trainable tensors. Gives those of the last carry and of ys."""

    @staticmethod
    def forward(ctx: Any, compiled: _TorchScan, arguments: ScanArguments, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        # The tape has copies of all these. Only a second derivative reads them, and a pass that recomputes reads xs.
        ctx.call = compiled, arguments, tensors, [*map(compat.get_version or id, tensors)]
        xs = tensors[len(arguments.carry) :][: len(arguments.xs)] if compiled.recomputes else ()
        ctx.storages = [(x.untyped_storage(), x.untyped_storage().data_ptr()) for x in xs]
        return tuple(compiled.propagate(arguments))

    @staticmethod
    @compat.exclude_from_compilation
    def backward(ctx: Any, *doutputs: Tensor | None) -> Any:
        if ctx.call is None:
            raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True")
        (compiled, arguments, tensors, versions), storages = ctx.call, ctx.storages
        if not compat.is_graph_retained():
            ctx.call = ctx.storages = None  # the node itself lives as long as any result does
        count, needed = len(arguments.carry), ctx.needs_input_grad[2:]
        holds_carry = arguments.lengths is not None or arguments.mask is not None
        is_given = tuple([doutput is not None for doutput in doutputs])
        reached = _find_reached_inputs(compiled.traced, arguments.T, holds_carry, is_given)
        needed = [*map(operator.and_, needed, reached)]
        inputs = slice(count, count + len(arguments.xs))
        has_moved_xs = True in [storage.data_ptr() != address for storage, address in storages]
        if reason := routing.get_backward_fallback_reason(doutputs):
            routing.count_call(reason)
            if versions != [*map(compat.get_version or id, tensors)]:
                raise RuntimeError("a tensor needed for this gradient has been modified by an inplace operation")
            if reason == routing.SECOND_DERIVATIVE and not has_moved_xs and not compat.is_functorch_active():
                _validate_values(compiled, arguments, tensors)
            return None, None, *_differentiate_in_pytorch(compiled, arguments, tensors, needed, doutputs)

        if has_moved_xs:
            raise RuntimeError(
                "the storage of xs moved after forward, and a pass past the memory budget reads it again"
            )
        views = [None if doutput is None else view_tensor(doutput) for doutput in doutputs]
        gradients = compiled.compute_gradients(views, any(needed[inputs]))
        # The graph has a scalar weight as a vector, whose gradient autograd sums to the weight's shape.
        return None, None, *[gradient if needed[index] else None for index, gradient in enumerate(gradients)]


_apply_scan = compat.get_direct_apply(Scan)


def _validate_values(compiled: _TorchScan, arguments: ScanArguments, tensors: Sequence[Tensor]) -> None:
    """Raise RuntimeError unless the weights are those of the forward pass, and the inputs give the tape's gradients."""
    arrays, count = [*map(read_tensor, tensors)], len(arguments.carry)
    first_weight = count + len(arguments.xs)
    weights = zip(arrays[first_weight:], compiled.traced.graph.params, strict=True)
    originals = [(array.astype(arguments.dtype), compiled.values[leaf]) for array, leaf in weights]
    validate_unchanged([(array.ravel(), original.ravel()) for array, original in originals])

    repeated, inputs = copy.copy(compiled), (arrays[:count], arrays[count:first_weight])
    results = repeated.propagate(ScanArguments([], *inputs, arguments.options, arguments.structures))
    ones = [np.ones(result.shape, arguments.dtype) for result in results]

    def list_gradients(scan: _TorchScan) -> list[np.ndarray]:
        return [view_tensor(g).copy() for g in scan.compute_gradients(ones, need_dx=True) if g is not None]

    validate_unchanged([*zip(list_gradients(repeated), list_gradients(compiled), strict=True)])


@functools.lru_cache(maxsize=256)
def _find_reached_inputs(traced: TracedStep, T: int, holds_carry: bool, is_given: tuple[bool, ...]) -> list[bool]:
    """Whether the given gradients reach each input of `Scan`. Others get None, which optimisers treat unlike zeros."""
    graph = traced.graph
    is_live, outputs = [*is_given[: len(graph.carry)]], [*compress(graph.outputs, is_given[len(graph.carry) :])]
    reached, previous = set(), None
    for _ in range(T):
        if is_live == previous:
            break
        nodes = set(sort_topologically([*compress(graph.next_carry, is_live), *outputs]))
        previous, is_live = is_live, [leaf in nodes for leaf in graph.carry]
        if holds_carry:  # in a row that is masked or past its length
            is_live = [*map(operator.or_, is_live, previous)]
        reached |= nodes
    return is_live + [leaf in reached for leaf in graph.inputs + graph.params]


def _differentiate_in_pytorch(
    compiled: _TorchScan,
    arguments: ScanArguments,
    tensors: Sequence[Tensor],
    needed: Sequence[bool],
    doutputs: Sequence[Any],
) -> list[Tensor | None]:
    """Run the traced graph again in PyTorch's operations, whose gradients can be differentiated or batched."""
    graph, count = compiled.traced.graph, len(arguments.carry)
    first_weight, row_count = count + len(arguments.xs), 1 if arguments.row_count is None else arguments.row_count
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Fresh aliases keep the derivatives partial where one input was computed from another, or is the same tensor.
        inputs = [tensor.view_as(tensor) for tensor in tensors]
        constants = {leaf: torch.from_numpy(compiled.values[leaf]) for leaf in graph.captured}
        constants |= {leaf: w.reshape(leaf.shape) for leaf, w in zip(graph.params, inputs[first_weight:], strict=True)}
        step = make_graph_step(compiled.traced, constants, row_count, TORCH_DTYPES[arguments.dtype])
        results = run_plain_loop(step, inputs[:count], inputs[count:first_weight], arguments.options)
    return compute_gradients(trees.flatten(results)[0], doutputs, inputs, needed)


def _get_fallback_reason(tensors: list[Tensor]) -> str | None:
    """Why no step could run on the engine with these tensors, here."""
    if reason := routing.get_context_fallback_reason():
        return reason
    if torch.is_autocast_enabled("cpu") or compat.get_saved_tensor_hooks():
        return "autocast or saved-tensor hooks"
    floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    if not floats:
        return "no float tensor"
    if len(floats) == len(tensors):
        return routing.get_tensor_fallback_reason(floats)
    reasons = [
        routing.get_tensor_fallback_reason(floats),
        *[routing.get_tensor_fallback_reason([floats[0], t], t.dtype) for t in tensors if not t.is_floating_point()],
    ]
    return next(filter(None, reasons), None)


def _copy_flags(value: Any) -> Any:
    return read_tensor(value).copy() if isinstance(value, Tensor) else None if value is None else np.array(value)


def _run_compiled(
    step: Any, states: list[Tensor], sequences: list[Tensor], structures: Any, options: ScanOptions
) -> tuple[Any, Any]:
    if options.lengths is not None or options.resets is not None or options.mask is not None:
        options = options._replace(
            **{name: _copy_flags(getattr(options, name)) for name in ("lengths", "resets", "mask")}
        )
    arguments = ScanArguments([], [*map(read_tensor, states)], [*map(read_tensor, sequences)], options, structures)
    compiled = _TorchScan(step, arguments, keeps_tape=torch.is_grad_enabled())
    weights, compiled.trainable_values = compiled.trainable_values, []
    routing.count_call(routing.ENGINE)
    return compiled.unflatten_results(_apply_scan(compiled, arguments, *states, *sequences, *weights))


@compat.exclude_from_compilation
def scan(step: TorchStep, carry: Any, xs: Any = None, *, strict: bool = False, **keywords: Any) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each x along the first axis of `xs`, under autograd, and return (carry, ys).

    The step is any callable, and gets its weights from modules or closures. The carry, x and y may each be a tensor,
    None, or nested tuples, lists and dicts of them. The keywords are those of `fastrnn.scan`.

    A step that cannot be compiled runs as a plain loop, with a RuntimeWarning that gives the reason and the line, or
    raises `fastrnn.UnsupportedStepError` if `strict`. On other devices and under transforms it is a plain loop too.

    >>> linear = torch.nn.Linear(3, 8)
    >>> h, ys = scan(lambda h, x: (torch.tanh(h + linear(x)),) * 2, torch.zeros(4, 8), torch.randn(20, 4, 3))
    >>> ys.sum().backward()
    >>> ys.shape, linear.weight.grad.shape
    (torch.Size([20, 4, 8]), torch.Size([8, 3]))
    """
    (states, carry_structure), (sequences, x_structure) = trees.flatten(carry), trees.flatten(xs)
    options, tensors = ScanOptions(**keywords), states + sequences
    if others := [type(leaf).__name__ for leaf in tensors if not isinstance(leaf, Tensor)]:
        raise TypeError(f"carry or xs holds a {others[0]}; expected tensors")
    if reason := _get_fallback_reason(tensors):
        routing.count_call(reason)
        report_loop(step, reason)
        return run_plain_loop(step, carry, xs, options)
    try:
        return _run_compiled(step, states, sequences, (None, carry_structure, x_structure), options)
    except UnsupportedStepError as error:
        if strict:
            raise
        reason = str(error)
    routing.count_call("unsupported step")
    results = run_plain_loop(step, carry, xs, options)
    warnings.warn(f"the step ran as a plain loop: {reason}", RuntimeWarning, stacklevel=2)
    return results
