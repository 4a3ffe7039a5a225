"""Support for TorchScript to compile a subclass of `nn.RNN`, `nn.LSTM` or `nn.GRU` from PyTorch's own `forward`.

TorchScript uses the overloads of `forward` only if the method's line number lies within the source of the module's
class. Passing it a `torch.nn` module instead would put that module into the user's model, so the source is renumbered.
"""

import inspect
import linecache
from types import FunctionType
from typing import Any


def renumber_wrapped_forward(module_class: Any) -> None:
    """Make the method that `module_class.forward` wraps appear to start on the first line of `module_class`."""
    original = inspect.unwrap(module_class.forward)
    line_number = inspect.getsourcelines(module_class)[1]
    filename = f"<torch.nn.{module_class.__name__}.forward>"
    lines = ["\n"] * (line_number - 1) + inspect.getsourcelines(original)[0]
    linecache.cache[filename] = sum(map(len, lines)), None, lines, filename
    code = original.__code__.replace(co_filename=filename, co_firstlineno=line_number)
    module_class.forward.__wrapped__ = FunctionType(code, original.__globals__, argdefs=original.__defaults__)
