"""The gradients of a pass that a backward call has repeated in PyTorch's operations."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor


def validate_unchanged(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    """Raise RuntimeError unless each value from the current tensors equals its counterpart from the forward pass.

    Version counters do not see a change through `.data` or NumPy.
    """
    if False in [np.array_equal(*pair, equal_nan=True) for pair in pairs]:
        raise RuntimeError(
            "an input or a weight has been modified through `.data` or NumPy since forward; "
            "create_graph=True needs their original values"
        )


def compute_gradients(
    outputs: Sequence[Any], doutputs: Sequence[Any], inputs: Sequence[Any], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Return the gradient of each `needed` input, and None for the others. In grad mode they can be differentiated."""
    used = [k for k, doutput in enumerate(doutputs) if doutput is not None and outputs[k].requires_grad]
    if not used or not any(needed):
        return [None] * len(needed)
    cotangents = [doutputs[k].to_dense() if doutputs[k].is_sparse else doutputs[k] for k in used]
    gradients = iter(
        torch.autograd.grad(
            [outputs[k] for k in used],
            [*compress(inputs, needed)],
            cotangents,
            create_graph=torch.is_grad_enabled(),
            materialize_grads=True,
        )
    )
    return [next(gradients) if is_needed else None for is_needed in needed]
