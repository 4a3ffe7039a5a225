"""Subclasses of `torch.nn`'s recurrent modules. They inherit everything but `forward` and two keywords."""

import numbers
from typing import Any

from torch import nn

from fastrnn.torch.backend import ModuleSettings
from fastrnn.torch.forward import make_forward
from fastrnn.torch.scripting import renumber_wrapped_forward


class _Module(ModuleSettings, nn.Module):
    def _configure(self, bfloat16: bool, recurrent_dropout: float = 0.0) -> None:
        if not isinstance(bfloat16, bool):
            raise TypeError(f"bfloat16 is {bfloat16!r}; expected True or False")
        is_number = isinstance(recurrent_dropout, numbers.Real) and not isinstance(recurrent_dropout, bool)
        if not (is_number and 0 <= recurrent_dropout <= 1):
            raise ValueError(f"recurrent_dropout is {recurrent_dropout!r}; expected a number from 0 to 1")
        self.bfloat16_products = bfloat16  # `bfloat16` is a method of every module
        self.recurrent_dropout = float(recurrent_dropout)
        if type(self).__module__ == __name__:
            # torch.fx reads this from the instance, and keeps a module of `torch.nn` as one node of its graph.
            self.__module__ = nn.RNNBase.__module__

    def extra_repr(self) -> str:
        settings = {"recurrent_dropout": self.recurrent_dropout, "bfloat16": self.bfloat16_products}
        return super().extra_repr() + "".join(f", {name}={value}" for name, value in settings.items() if value)


class _SequenceModule(_Module):
    def __init__(self, *args: Any, recurrent_dropout: float = 0.0, bfloat16: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._configure(bfloat16, recurrent_dropout)

    def __prepare_scriptable__(self) -> nn.Module:
        if self.recurrent_dropout:
            raise RuntimeError(f"recurrent_dropout is {self.recurrent_dropout}; expected 0 for torch.jit.script")
        if type(self) in (RNN, LSTM, GRU):
            renumber_wrapped_forward(type(self))
        return self


class _CellModule(_Module):
    def __init__(self, *args: Any, bfloat16: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._configure(bfloat16)


class LSTM(_SequenceModule, nn.LSTM):
    """`torch.nn.LSTM` on the engine, with the same arguments, shapes, parameters and errors.

    Two more keywords for the constructor:
        recurrent_dropout: in training, drop this fraction of h where it enters the recurrent product, with one mask for
            all steps of a call.
        bfloat16: round the operands of matrix products to bfloat16. Everything else stays float32.

    Four more for a call:
        lengths: (N,) integers. Past its length a row is not read, outputs zeros and keeps its state.
        resets: flags shaped like the input without its last axis. The state is cleared before each marked step.
        mask: flags shaped like `resets`. Where one is false, the row is not read, outputs zeros and keeps its state.
        last_only: return None in place of the output sequence, which is then never stored.

    >>> import torch
    >>> y, (h, c) = LSTM(3, 8, batch_first=True)(torch.randn(2, 5, 3), lengths=[5, 2])
    >>> torch.equal(h[0, 1], y[1, 1])
    True
    """

    forward = make_forward(nn.LSTM)


class GRU(_SequenceModule, nn.GRU):
    """`torch.nn.GRU` on the engine, with the further keywords of `fastrnn.torch.LSTM`."""

    forward = make_forward(nn.GRU)


class RNN(_SequenceModule, nn.RNN):
    """`torch.nn.RNN` on the engine, with the further keywords of `fastrnn.torch.LSTM`."""

    forward = make_forward(nn.RNN)


class LSTMCell(_CellModule, nn.LSTMCell):
    """`torch.nn.LSTMCell` on the engine, with the `bfloat16` keyword of `fastrnn.torch.LSTM`."""

    forward = make_forward(nn.LSTMCell)


class GRUCell(_CellModule, nn.GRUCell):
    """`torch.nn.GRUCell` on the engine, with the `bfloat16` keyword of `fastrnn.torch.LSTM`."""

    forward = make_forward(nn.GRUCell)


class RNNCell(_CellModule, nn.RNNCell):
    """`torch.nn.RNNCell` on the engine, with the `bfloat16` keyword of `fastrnn.torch.LSTM`."""

    forward = make_forward(nn.RNNCell)
