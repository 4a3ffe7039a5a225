"""Replacing `forward` in `torch.nn`'s recurrent classes, and so in every instance and subclass of them."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import nn

from fastrnn.torch.forward import Forward, make_forward

_CLASSES = (nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell)
_originals: dict[Any, Forward] = {}


def patch() -> AbstractContextManager[Any]:
    """Run `torch.nn`'s recurrent modules on the engine, in all threads, existing instances included.

    As a context manager it calls `unpatch` on exit, unless the patch was already installed.

    >>> import torch
    >>> with patch():
    ...     y, h = torch.nn.GRU(3, 8)(torch.randn(20, 4, 3))
    """
    exit_stack = ExitStack()
    if not _originals:
        for module_class in _CLASSES:
            _originals[module_class] = module_class.forward
            module_class.forward = make_forward(module_class)  # type: ignore[method-assign]
        exit_stack.callback(unpatch)
    return exit_stack


def unpatch() -> None:
    """Restore `torch.nn`'s original methods. Graphs recorded under the patch can still be differentiated."""
    while _originals:
        module_class, original = _originals.popitem()
        module_class.forward = original
