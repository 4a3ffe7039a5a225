"""PyTorch's recurrent modules on fastrnn's engine.

>>> import torch
>>> import fastrnn.torch
>>> y, (h, c) = fastrnn.torch.LSTM(3, 8)(torch.randn(20, 4, 3))
>>> y.shape
torch.Size([20, 4, 8])
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("fastrnn.torch needs PyTorch: pip install 'fastrnn[torch]'", name="torch")

from fastrnn.torch.modules import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from fastrnn.torch.patching import patch, unpatch
from fastrnn.torch.routing import call_counts
from fastrnn.torch.scan_function import scan

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "call_counts", "patch", "scan", "unpatch"]
