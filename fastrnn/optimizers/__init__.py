"""Optimisers that update lists of NumPy arrays in place, and gradient clipping."""

from fastrnn.optimizers.clipping import clip_grads
from fastrnn.optimizers.rules import SGD, AdaGrad, Adam, Momentum, Nesterov, RMSprop

__all__ = ["SGD", "AdaGrad", "Adam", "Momentum", "Nesterov", "RMSprop", "clip_grads"]
