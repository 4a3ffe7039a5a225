"""Dropout between layers, with the masks that `torch.nn` draws from the same state of the generator."""

import numpy as np
import torch

from fastrnn.engine import Options, memory

DRAW_BYTES = 4  # for each element of a mask while it is drawn: MKL generates 32-bit integers


def add_dropout(options: Options, ratio: float, mask_count: int, row_count: int, width: int) -> Options:
    """Return `options` with dropout on `mask_count` sequences of `row_count` steps in all, each `width` wide.

    Masks that do not fit the memory budget are replaced by one seed, from which the engine draws its own.
    """
    element_count = mask_count * row_count * width
    if ratio == 1 or not element_count:  # PyTorch draws nothing
        return options._replace(dropout=ratio)
    if DRAW_BYTES * element_count > memory.get_memory_budget():
        return options._replace(dropout=ratio, seed=int(torch.randint(1 << 62, (), device="cpu")))
    masks = tuple(memory.allocate_output((row_count, width), np.dtype(bool)) for _ in range(mask_count))
    for mask in masks:
        torch.from_numpy(mask).bernoulli_(1 - ratio)  # the values drawn do not depend on the dtype
    return options._replace(dropout=ratio, dropout_masks=masks)
