"""The executor of layers on top of one another, in one direction or both.

A long one-way stack goes through time as a whole. A bidirectional layer needs all of the layer below, so each of its
directions has its own executor, and whole sequences lie between the layers. So they do in a stack of one span.
"""

from typing import Any, NamedTuple

import numpy as np

from fastrnn.engine.calls import run_calls
from fastrnn.engine.checkpointing import make_executor
from fastrnn.engine.dropout import apply_dropout
from fastrnn.engine.layer import Arrays, DirectedExecutor, Layer


class _Branch(NamedTuple):
    """An executor, with its index in the states and in the output of its level."""

    executor: DirectedExecutor
    is_concurrent: bool
    slots: int | slice
    columns: Any


# For each level, its input and the tapes of its branches.
StackTape = list[tuple[np.ndarray, list[Any]]]


def _select_slots(state: Arrays, slots: int | slice) -> Arrays:
    h, c = state
    return None if h is None else h[slots], None if c is None else c[slots]


class Stack:
    """A `SequenceExecutor` for one input, one output and the state (h, c). A level's branches share an input."""

    def __init__(self, layers: list[Layer], directions: int, budget: int) -> None:
        first = layers[0]
        self.batch, self.options, P = first.batch, first.options, first.step.loop.outputs[0].width
        if directions == 1 and len(layers) > 1 and False in [layer.is_one_call for layer in layers]:
            branches = [_Branch(make_executor(layers, budget), False, slice(None), ...)]
        else:
            halves = (np.s_[..., :P], np.s_[..., P:]) if directions == 2 else (...,)
            branches = [
                _Branch(
                    make_executor([layer], budget // len(layers)), layer.is_concurrent, slot, halves[slot % directions]
                )
                for slot, layer in enumerate(layers)
            ]
        self.levels = [branches[k : k + directions] for k in range(0, len(branches), directions)]
        self.kept_bytes = sum([branch.executor.kept_bytes for branch in branches])
        self.intermediate_count = len(self.levels) - 1
        self._allocate_intermediate = self.batch.make_allocator(self.batch.steps, directions * P, first.dtype)

    def forward(self, weights: Any, xs: Arrays, initial: Arrays, ys: Arrays, final: Arrays) -> StackTape | None:
        tape: StackTape | None = [] if self.options.keep_tape else None
        (x,), (y,) = xs, ys
        for k, level in enumerate(self.levels):
            output, is_concurrent = (
                self._allocate_intermediate() if k < self.intermediate_count else y,
                level[0].is_concurrent,
            )
            tapes = [
                (executor.iterate_forward if is_concurrent else executor.forward)(
                    weights[slots],
                    (x,),
                    _select_slots(initial, slots),
                    (None if output is None else output[columns],),
                    _select_slots(final, slots),
                )
                for executor, _, slots, columns in level
            ]
            if is_concurrent:
                tapes = run_calls(*tapes)
            if tape is not None:
                tape.append((x, tapes))
            if output is not y:
                x = output
                apply_dropout(x, self.batch, 0, k + 1, self.options)
        return tape

    def backward(self, tape: StackTape, *arguments: Any) -> None:
        weights, (x,), (dy,), dfinal, (dx,), dinitial, gradients, adds_dx = arguments
        for k in range(self.intermediate_count, -1, -1):
            (level_input, tapes), dinput = tape[k], self._allocate_intermediate() if k else dx
            is_concurrent, dinputs = self.levels[k][0].is_concurrent, [dinput, dinput]
            if is_concurrent and dinput is not None:
                dinputs[1] = self.batch.make_allocator(self.batch.steps, dinput.shape[2], dinput.dtype)()
            sources: list[Any] = [
                (executor.iterate_backward if is_concurrent else executor.backward)(
                    tapes[direction],
                    weights[slots],
                    (level_input if k else x,),
                    (None if dy is None else dy[columns],),
                    _select_slots(dfinal, slots),
                    (dinputs[direction],),
                    _select_slots(dinitial, slots),
                    gradients[slots],
                    not is_concurrent if direction else adds_dx and not k,
                )
                for direction, (executor, _, slots, columns) in enumerate(self.levels[k])
            ]
            if is_concurrent:
                run_calls(*sources)
                if dinput is not None:
                    with np.errstate(all="ignore"):  # as in a kernel
                        dinput += dinputs[1]
            if k and dinput is not None:
                apply_dropout(dinput, self.batch, 0, k, self.options)
            dy = dinput
