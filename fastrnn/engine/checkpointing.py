"""Layers that run in the same direction, taken through time a span at a time, and back.

Each span goes through all the layers before the next begins, so nothing between them is longer than a span, and
Python regains control often enough for Ctrl-C. If the tapes of all spans would exceed the memory budget, the forward
pass keeps only the state at intervals, and the backward pass runs each interval forward again.
"""

import math
from collections.abc import Generator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from fastrnn.engine import memory
from fastrnn.engine.calls import run_calls
from fastrnn.engine.dropout import apply_dropout
from fastrnn.engine.layer import Array, Arrays, DirectedExecutor, KernelCall, KernelCalls, Layer
from fastrnn.engine.observers import Kind
from fastrnn.engine.snapshot import InputSnapshot
from fastrnn.kernels.scan.layout import Job

HUGE_PAGE_BYTES = 1 << 21
PAGES_PER_TOUCH = 32
_WORKSPACE = Job._fields.index("workspace")

# For one span, each layer's tape, and its inputs if the layer below made them.
SpanTapes = list[tuple[np.ndarray, Arrays]]


def _fault_in(span: Array) -> Array:
    """Touch a span of an uninitialised sequence a few rows at a time, so that Ctrl-C can come between them.

    Each row of a long batch-first array has a huge page to itself. Clearing 256 of those took a second on a Zen 5 VM.
    """
    if span is not None and len(span) > PAGES_PER_TOUCH:
        rows = PAGES_PER_TOUCH * max(1, HUGE_PAGE_BYTES // max(1, span.strides[0]))
        for first in range(0, len(span), rows) if rows < len(span) else ():
            span[first : first + rows, :1, :1] = span[first : first + rows, -1:, -1:] = 0
    return span


def _copy_or_clear(targets: Arrays, sources: Arrays) -> None:
    for target, source in zip_longest(targets, sources):
        if target is not None:
            target[...] = 0 if source is None else source


def make_executor(layers: Sequence[Layer], budget: int) -> DirectedExecutor:
    return layers[0] if len(layers) == 1 and layers[0].is_one_call else CheckpointedExecutor(layers, budget)


class CheckpointedTape(NamedTuple):
    """Either the tapes of every span, or each layer's state before every interval."""

    spans: list[SpanTapes]
    checkpoints: list[list[Arrays]]
    snapshots: list[InputSnapshot]  # with checkpoints, if the options keep the inputs


class CheckpointedExecutor:
    """A `DirectedExecutor`. A layer above the first has one input, which is the first output of the layer below."""

    def __init__(self, layers: Sequence[Layer], budget: int) -> None:
        self.layers, self.options, self.batch = layers, layers[0].options, layers[0].batch
        self.dtype, batch = layers[0].dtype, self.batch
        self.span = min([layer.plan.span for layer in layers])
        self.span_count = -(-batch.T // self.span) if batch.N else 0
        self.interval = 0  # spans between checkpoints, or 0 for none

        # By layer: one step's inputs, its tape with the input that the layer below made for it, and one state.
        column_bytes = batch.N * self.dtype.itemsize
        tape_sizes = [layer.plan.tape.get_size(batch.N, self.span) for layer in layers]
        inputs = [column_bytes * sum([leaf.width for leaf in layer.step.loop.inputs]) for layer in layers]
        steps = [size * self.dtype.itemsize // self.span + inputs[k] * bool(k) for k, size in enumerate(tape_sizes)]
        states = [column_bytes * sum([leaf.width for leaf in layer.step.loop.carry]) for layer in layers]
        kept_steps, kept_states = batch.T if self.options.keep_tape else 0, 0
        if self.span_count > 1 and kept_steps * sum(steps) > budget:
            # This minimises the checkpoints plus one interval's tapes. Both grow as the root of T.
            self.interval = max(1, round(math.sqrt(self.span_count * sum(states) / (self.span * sum(steps)))))
            kept_steps, kept_states = self.interval * self.span, -(-self.span_count // self.interval)
        # Every pass also holds its final state, and one span of each layer's input.
        self.kept_bytes = sum(states) + self.span * sum(inputs)
        for layer, step_bytes, state_bytes in zip(layers, steps, states, strict=True):
            layer.kept_bytes = kept_steps * step_bytes + kept_states * state_bytes
            self.kept_bytes += layer.kept_bytes
        self._spare_bytes = budget - self.kept_bytes
        self._tape_allocators = [memory.make_scratch_allocator(size, self.dtype) for size in tape_sizes]

    def _get_steps(self, span_index: int) -> range:
        """The span that runs after `span_index` others. Only the last is short, so chunks fall alike at any length."""
        T = self.batch.T
        first, stop = span_index * self.span, min(T, (span_index + 1) * self.span)
        return range(T - stop, T - first) if self.layers[0].reverse else range(first, stop)

    def _slice_steps(self, sequences: Arrays, steps: range) -> Arrays:
        return tuple([self.batch.slice_steps(sequence, steps) for sequence in sequences])

    def _allocate_between(self, layer_index: int, steps: range) -> np.ndarray:
        return self.batch.make_allocator(steps, self.layers[layer_index].step.loop.inputs[0].width, self.dtype)()

    def _split_by_layer(self, states: Arrays) -> list[Arrays]:
        if len(self.layers) == 1:
            return [states]
        return [tuple([None if state is None else state[k] for state in states]) for k in range(len(self.layers))]

    def _list_by_layer(self, weights: Any) -> Sequence[Arrays]:
        return [weights] if len(self.layers) == 1 else weights

    def _iterate_span(
        self,
        span_index: int,
        workspaces: list[Array],
        kind: Kind,
        weights: Sequence[Arrays],
        xs: Arrays,
        initial: Sequence[Arrays],
        ys: Arrays,
        final: Sequence[Arrays],
    ) -> Generator[KernelCall, None, SpanTapes]:
        """`workspaces` hold None for the first span, which fills them."""
        steps, tapes = self._get_steps(span_index), []
        keeps_tape = kind == "recomputation" or (self.options.keep_tape and not self.interval)
        xs = self._slice_steps(xs, steps)
        for k, layer in enumerate(self.layers):
            if k:
                apply_dropout(xs[0], self.batch, steps.start, k, self.options)
            is_top, tape = layer is self.layers[-1], self._tape_allocators[k]() if keeps_tape else None
            outputs: Arrays = (
                tuple(map(_fault_in, self._slice_steps(ys, steps)))
                if is_top
                else (self._allocate_between(k + 1, steps),)
            )
            job = layer.make_forward_job(steps, workspaces[k], tape, weights[k], xs, initial[k], outputs, final[k])
            workspaces[k] = job[_WORKSPACE]
            yield KernelCall(layer, kind, job)
            if tape is not None:
                tapes.append((tape, xs if k else ()))
            xs = outputs
        return tapes

    def forward(self, *arguments: Any) -> CheckpointedTape | None:
        return run_calls(self.iterate_forward(*arguments))[0]

    def backward(self, tape: CheckpointedTape, *arguments: Any) -> None:
        run_calls(self.iterate_backward(tape, *arguments))

    def iterate_forward(self, weights: Any, xs: Arrays, initial: Arrays, ys: Arrays, final: Arrays) -> KernelCalls:
        tape, workspaces = CheckpointedTape([], [], []), list[Array]([None] * len(self.layers))
        if self.interval and self.options.keep_input:
            spans = [*map(self._get_steps, range(self.span_count))]
            tape.snapshots.extend(InputSnapshot(x, self.batch, spans, self._spare_bytes // len(xs)) for x in xs)
        if not self.span_count:
            _copy_or_clear(final, initial)
        weights, states, results = self._list_by_layer(weights), *map(self._split_by_layer, (initial, final))
        for index in range(self.span_count):
            if self.interval and index % self.interval == 0:
                tape.checkpoints.append([tuple([None if a is None else a.copy() for a in state]) for state in states])
            if tapes := (yield from self._iterate_span(index, workspaces, "forward", weights, xs, states, ys, results)):
                tape.spans.append(tapes)
            states = results
        return tape if self.options.keep_tape else None

    def _recompute_interval(
        self,
        tape: CheckpointedTape,
        last_span: int,
        workspaces: list[Array],
        weights: Sequence[Arrays],
        xs: Arrays,
        ys: Arrays,
    ) -> Generator[KernelCall, None, list[SpanTapes]]:
        states, results = (
            tape.checkpoints[last_span // self.interval],
            [layer.allocate_state() for layer in self.layers],
        )
        spans = []
        for index in range(last_span - last_span % self.interval, last_span + 1):
            calls = self._iterate_span(index, workspaces, "recomputation", weights, xs, states, ys, results)
            spans.append((yield from calls))
            states = results
        return spans

    def iterate_backward(self, tape: CheckpointedTape, *arguments: Any) -> KernelCalls:
        weights, xs, dys, dfinal, dxs, dinitial, gradients, adds_dxs = arguments
        if tape.snapshots:
            xs = tuple([snapshot.restore(x) for snapshot, x in zip(tape.snapshots, xs, strict=True)])
        weights, gradients, last = self._list_by_layer(weights), self._list_by_layer(gradients), self.span_count - 1
        if last < 0:
            _copy_or_clear(dinitial, dfinal)
            _copy_or_clear(tuple([gradient for layer in gradients for gradient in layer]), ())
        dstates, dresults = self._split_by_layer(dfinal), self._split_by_layer(dinitial)
        if last > 0 and not (dinitial and dinitial[0] is not None):
            dresults = [layer.allocate_state() for layer in self.layers]
        workspaces, forward_workspaces = (list[Array]([None] * len(self.layers)) for _ in range(2))
        spans = list(tape.spans)
        for index in range(last, -1, -1):
            if not spans:
                spans = yield from self._recompute_interval(
                    tape, index, forward_workspaces, weights, xs, (None,) * len(dys)
                )
            tapes, steps = spans.pop(), self._get_steps(index)
            doutputs = self._slice_steps(dys, steps)
            for k in reversed(range(len(self.layers))):
                (layer_tape, inputs), adds = tapes[k], adds_dxs and not k
                dinputs = (self._allocate_between(k, steps),) if k else self._slice_steps(dxs, steps)
                inputs, dinputs = (
                    inputs if k else self._slice_steps(xs, steps),
                    dinputs if adds else tuple(map(_fault_in, dinputs)),
                )
                arrays = layer_tape, weights[k], inputs, doutputs, dstates[k], dinputs, dresults[k], gradients[k], adds
                job = self.layers[k].make_backward_job(steps, workspaces[k], arrays, index < last)
                workspaces[k] = job[_WORKSPACE]
                yield KernelCall(self.layers[k], "backward", job)
                if k:
                    apply_dropout(dinputs[0], self.batch, steps.start, k, self.options)
                doutputs = dinputs
            dstates = dresults
            del tapes, layer_tape, inputs, arrays, job  # so that the next recomputation reuses this memory from cache
