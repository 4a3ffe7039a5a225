"""Training loops for any model with `params`, `grads`, `forward(x, t)` and `backward()`."""

from fastrnn.trainers.language import RnnlmTrainer, Trainer

__all__ = ["RnnlmTrainer", "Trainer"]
