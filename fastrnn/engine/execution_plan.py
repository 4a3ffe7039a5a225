"""Checking and planning a pass, once for all those that have the same weights, options and sizes."""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import numpy as np

from fastrnn.engine import checks, memory, threads
from fastrnn.engine.batch import Batch
from fastrnn.engine.cell_graphs import CellSignature, compile_cell
from fastrnn.engine.checkpointing import make_executor
from fastrnn.engine.description import Cell, Options, Weights
from fastrnn.engine.layer import Array, Layer, SequenceExecutor
from fastrnn.engine.stack import Stack
from fastrnn.graph.pipeline import CompiledStep

Nested = Sequence[Sequence[Weights]]  # [layer][direction]
AllWeights = Weights | Nested
Gradients = Weights | Sequence[Weights]


def _count_directions(weights: Nested, options: Options) -> int:
    counts = [len(layer) for layer in weights]
    if set(counts) not in ({1}, {2}):
        raise ValueError(f"the layers have {counts} directions; expected all 1 or all 2")
    if not 0 <= options.dropout <= 1:
        raise ValueError(f"dropout is {options.dropout}; expected 0 to 1")
    return counts[0]


def _validate_dropout_masks(options: Options, batch: Batch, layer_count: int, width: int) -> int:
    """Return the bytes that they take."""
    if options.dropout_masks is None:
        return 0
    N, T, _ = batch.get_shape(batch.steps, width)
    shapes, expected = [mask.shape for mask in options.dropout_masks], [(N * T, width)] * (layer_count - 1)
    if shapes != expected or False in [mask.flags.c_contiguous for mask in options.dropout_masks]:
        raise ValueError(f"dropout_masks have shapes {shapes}; expected contiguous arrays of shapes {expected}")
    return N * T * width * (layer_count - 1)


def compile_layer(cell: Cell, weights: Weights, options: Options) -> CompiledStep:
    shapes = tuple([None if array is None else array.shape for array in weights])
    flags = options.recurrent_masks is not None, options.mask is not None, options.has_probes
    return compile_cell(CellSignature(cell, shapes, *flags))


def _stack_layers(
    cell: Cell, weights: Nested, first: checks.Sizes, batch: Batch, options: Options, masks: Array
) -> list[Layer]:
    layers: list[Layer] = []
    options = options._replace(is_paired=len(weights[0]) == 2)
    for k, directions in enumerate(weights):
        expected = first._replace(D=len(directions) * first.P) if k else first
        for direction, arrays in enumerate(directions):
            if (sizes := checks.validate_weights(cell, arrays)) != expected:
                raise ValueError(f"the weights of layer {k} have {sizes}; expected {expected}")
            step, slot, slots = compile_layer(cell, arrays, options), len(layers), len(weights) * len(directions)
            mask = None if masks is None else masks[slot]
            layers.append(Layer(step, sizes.dtype, batch, options, slot, direction == 1, mask, slots))
    return layers


class ExecutionPlan:
    """The layers for an input x (N, T, D), their `executor`, and the allocators of the results.

    For one layer, y is (N, T, P), h is (N, P) and c is (N, H). For a stack, the weights are nested as
    [layer][direction], and y is (N, T, directions P). Its states, recurrent masks and weight gradients have one item
    for each layer and direction, as PyTorch orders them. The weights must be views that nobody else can reshape.

    Making one can take longer than a small pass, so passes may share it, from any thread. The executor
    takes `flat_weights`, or others of the same shapes.
    """

    def __init__(self, cell: Cell, weights: AllWeights, x: np.ndarray, options: Options) -> None:
        nested: Nested = [[weights]] if isinstance(weights, Weights) else weights
        is_stack = nested is weights
        directions = _count_directions(nested, options) if is_stack else 1
        dtype, D, H, P = sizes = checks.validate_weights(cell, nested[0][0])
        self.weights, self.options, self.dtype = weights, options, dtype
        self.batch = batch = Batch(checks.validate_sequence("xs", x, D), options)
        rows = (len(nested) * directions, batch.N) if is_stack else (batch.N,)
        self.h_shape, self.c_shape = (*rows, P), (*rows, H)
        self._x_dtype = x.dtype
        self.x_shape, self.y_shape = x.shape, batch.get_shape(batch.steps, directions * P)
        masks = (
            None
            if options.recurrent_masks is None
            else checks.validate_masks(options.recurrent_masks, self.h_shape, dtype)
        )

        self.budget = memory.get_memory_budget()
        if is_stack:
            self.layers = _stack_layers(cell, nested, sizes, batch, options, masks)
            mask_bytes = _validate_dropout_masks(options, batch, len(nested), directions * P)
            stack = Stack(self.layers, directions, self.budget - mask_bytes)
            self.executor: SequenceExecutor = stack
            self.flat_weights: Any = [arrays for layer in nested for arrays in layer]
            self._intermediate_count = stack.intermediate_count
        else:
            self.layers = [
                Layer(compile_layer(cell, nested[0][0], options), dtype, batch, options, recurrent_mask=masks)
            ]
            self.flat_weights = weights
            self.executor, self._intermediate_count = make_executor(self.layers, self.budget), 0
        first = self.layers[0]
        # None if the options have a count of their own.
        self._thread_count = None if options.threads else first.thread_count

        outputs = self._intermediate_count + (not options.last_only)
        self.forward_bytes = self.executor.kept_bytes + batch.count_sequence_bytes(outputs * directions * P, dtype)
        self.is_one_span = False not in [layer.is_one_call for layer in self.layers]
        self.is_small = self.forward_bytes < memory.MIN_CHECKED_BYTES and self.is_one_span
        self.allocate_h = memory.make_output_allocator(self.h_shape, dtype)
        self.has_c = cell.has_c
        self.allocate_c: Callable[[], Array] = (
            memory.make_output_allocator(self.c_shape, dtype) if self.has_c else NoneType
        )
        self.allocate_y: Callable[[], Array] = (
            NoneType if options.last_only else batch.make_allocator(batch.steps, directions * P, dtype)
        )
        self.allocate_dx = batch.make_allocator(batch.steps, D, dtype)

    def is_valid_for(self, weights: AllWeights, x: Any, options: Options) -> bool:
        """Whether the checks and the plan hold for another pass."""
        return (
            self.weights is weights
            and self.options is options
            and type(x) is np.ndarray
            and x.shape == self.x_shape
            and x.dtype == self._x_dtype
            and (self._thread_count is None or self._thread_count == threads.get_num_threads())
            and (self.is_small or self.budget == memory.get_memory_budget())
        )

    def validate_gradients(self, gradients: Gradients) -> None:
        pairs: Any = [(self.weights, gradients)]
        for weights, targets in (
            pairs if self.flat_weights is self.weights else zip(self.flat_weights, gradients, strict=True)
        ):
            checks.validate_gradients(weights, targets)

    def count_backward_bytes(self, need_dx: bool) -> int:
        copies = 1 + self.layers[0].is_concurrent  # each direction then has a dx of its own
        width = need_dx * copies * self.x_shape[2] + min(1 + copies, self._intermediate_count) * self.y_shape[2]
        return self.batch.count_sequence_bytes(width, self.dtype)
