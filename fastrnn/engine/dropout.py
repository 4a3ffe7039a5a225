"""Dropout between the layers of a stack."""

import numpy as np

from fastrnn.engine.batch import Batch
from fastrnn.engine.description import Options
from fastrnn.kernels.dropout import apply_dropout_mask, apply_hashed_dropout

MAX_CALL_ELEMENTS = 1 << 24  # Ctrl-C must not wait for a whole sequence between bidirectional layers


def apply_dropout(values: np.ndarray, batch: Batch, start: int, layer: int, options: Options) -> None:
    """Apply it in place to a layer's input from step `start` on, or to the gradient of that input."""
    if options.dropout:
        step_count = max(1, MAX_CALL_ELEMENTS // max(1, len(values) * values.shape[2]))
        for first in range(0, values.shape[1], step_count):
            steps, position = values[:, first : first + step_count], batch.get_position(start) + first
            if (masks := options.dropout_masks) is None:
                apply_hashed_dropout[values.dtype](steps, *steps.shape, position, options.seed, layer, options.dropout)
            else:
                apply_dropout_mask[values.dtype](steps, *steps.shape, position, masks[layer - 1], options.dropout)
