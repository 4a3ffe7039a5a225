"""Stacked layers, each in one or two directions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reference import sequence
from reference.cells import Array, Weights


class Tape(NamedTuple):
    layers: list[list[sequence.Tape]]
    dropout_masks: Sequence[Array] | None


class Gradients(NamedTuple):
    dx: Array
    dweights: list[list[Weights]]
    dh0: Array
    dc0: Array | None


def forward(
    cell: str,
    layers: Sequence[Sequence[Weights]],
    x: Array,
    h0: Array | None = None,
    c0: Array | None = None,
    *,
    reverse: bool = False,
    lengths: Array | None = None,
    resets: Array | None = None,
    mask: Array | None = None,
    dropout_masks: Sequence[Array] | None = None,
    recurrent_masks: Sequence[Array] | Array | None = None,
) -> tuple[Array, Array, Array | None, Tape]:
    """Run over x (N, T, D). Return y (N, T, directions * P), the final h and c, and the tape.

    layers[k] is [forward weights] or [forward weights, reverse weights]; `reverse` reverses each direction.
    States and recurrent_masks are (layers * directions, N, width), as PyTorch orders them.
    dropout_masks[k], already scaled, multiplies the output of layer k on its way to layer k + 1.
    """
    tapes, hs, cs = [], [], []
    for k, directions in enumerate(layers):
        if k > 0 and dropout_masks is not None:
            x = x * dropout_masks[k - 1]
        ys, layer_tapes = [], []
        for direction, weights in enumerate(directions):
            slot = k * len(directions) + direction
            y, h, c, tape = sequence.forward(
                cell,
                weights,
                x,
                _get_item(h0, slot),
                _get_item(c0, slot),
                reverse=reverse != (direction == 1),
                lengths=lengths,
                resets=resets,
                mask=mask,
                recurrent_mask=_get_item(recurrent_masks, slot),
            )
            ys.append(y)
            hs.append(h)
            cs.append(c)
            layer_tapes.append(tape)
        x = np.concatenate(ys, axis=2)
        tapes.append(layer_tapes)
    return x, np.stack(hs), _stack_cell_states(cs), Tape(tapes, dropout_masks)


def backward(tape: Tape, dy: Array | None = None, dh: Array | None = None, dc: Array | None = None) -> Gradients:
    """Backpropagate the gradients of y and of the final states; None is zero. dweights is nested as `layers` is."""
    results: list[list[sequence.Gradients]] = []
    for k, directions in reversed(list(enumerate(tape.layers))):
        count = len(directions)
        dys = None if dy is None else np.split(dy, count, axis=2)
        layer = [
            sequence.backward(direction, _get_item(dys, d), _get_item(dh, k * count + d), _get_item(dc, k * count + d))
            for d, direction in enumerate(directions)
        ]
        results.insert(0, layer)
        dx = np.sum([direction.dx for direction in layer], axis=0)
        if k > 0:
            dy = dx if tape.dropout_masks is None else dx * tape.dropout_masks[k - 1]
    slots = [direction for layer in results for direction in layer]
    dweights = [[direction.dweights for direction in layer] for layer in results]
    return Gradients(
        dx,
        dweights,
        np.stack([direction.dh0 for direction in slots]),
        _stack_cell_states([direction.dc0 for direction in slots]),
    )


def _get_item(arrays: Sequence[Array] | Array | None, index: int) -> Array | None:
    return None if arrays is None else arrays[index]


def _stack_cell_states(cs: list[Array | None]) -> Array | None:
    present = [c for c in cs if c is not None]
    return np.stack(present) if present else None
