"""Drop-in layers for from-scratch NumPy programs: `from fastrnn.layers import *`."""

from fastrnn.layers.affine import TimeAffine
from fastrnn.layers.bidirectional import TimeBiLSTM
from fastrnn.layers.dropout import TimeDropout
from fastrnn.layers.embedding import TimeEmbedding
from fastrnn.layers.losses import TimeSigmoidWithLoss, TimeSoftmaxWithLoss
from fastrnn.layers.recurrent import TimeGRU, TimeLSTM, TimeRNN
from fastrnn.layers.scan import TimeScan
from fastrnn.layers.steps import GRU, LSTM, RNN

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "TimeAffine",
    "TimeBiLSTM",
    "TimeDropout",
    "TimeEmbedding",
    "TimeGRU",
    "TimeLSTM",
    "TimeRNN",
    "TimeScan",
    "TimeSigmoidWithLoss",
    "TimeSoftmaxWithLoss",
]
