"""Layers, models and trainers that map a sequence to one output, at its last step."""

from fastrnn.layers import TimeAffine
from fastrnn.layers.losses import TimeIdentifyWithLoss
from fastrnn.many_to_one.layers import TimeGRU, TimeLSTM, TimeRNN
from fastrnn.many_to_one.models import RnnLSTM, RnnLSTMgen, SimpleRnn, SimpleRnngen
from fastrnn.many_to_one.trainers import RnnlmTrainer, Trainer
from fastrnn.optimizers import SGD

__all__ = [
    "SGD",
    "RnnLSTM",
    "RnnLSTMgen",
    "RnnlmTrainer",
    "SimpleRnn",
    "SimpleRnngen",
    "TimeAffine",
    "TimeGRU",
    "TimeIdentifyWithLoss",
    "TimeLSTM",
    "TimeRNN",
    "Trainer",
]
