"""The reference for `fastrnn.optimizers`. Updates are in place, and state is matched to parameters by position."""

import math
from collections.abc import Sequence

import numpy as np

from reference.cells import Array

EPSILON = 1e-7


class _Optimizer:
    moment_count = 1  # State arrays per parameter.

    def __init__(self, lr: float = 0.01) -> None:
        self.lr = lr
        self.iter = 0
        self._state: list[list[Array]] = []

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        if self.iter == 0:
            self._state = [[np.zeros_like(p) for _ in range(self.moment_count)] for p in params]
        self.iter += 1
        for p, g, state in zip(params, grads, self._state, strict=True):
            p += self._compute_update(g, state)

    def _compute_update(self, g: Array, state: list[Array]) -> Array:
        """Advance the state in place, and return what to add to the parameter."""
        raise NotImplementedError


class SGD(_Optimizer):
    moment_count = 0

    def _compute_update(self, g: Array, state: list[Array]) -> Array:
        return -self.lr * g


class Momentum(_Optimizer):
    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__(lr)
        self.momentum = momentum

    def _compute_update(self, g: Array, state: list[Array]) -> Array:
        (v,) = state
        v *= self.momentum
        v -= self.lr * g
        return v


class Nesterov(Momentum):
    def _compute_update(self, g: Array, state: list[Array]) -> Array:
        v = super()._compute_update(g, state)
        return self.momentum**2 * v - (1 + self.momentum) * self.lr * g


class AdaGrad(_Optimizer):
    def _compute_update(self, g: Array, state: list[Array]) -> Array:
        (h,) = state
        h += g * g
        return -self.lr * g / (np.sqrt(h) + EPSILON)


class RMSprop(_Optimizer):
    def __init__(self, lr: float = 0.01, decay_rate: float = 0.99) -> None:
        super().__init__(lr)
        self.decay_rate = decay_rate

    def _compute_update(self, g: Array, state: list[Array]) -> Array:
        (h,) = state
        h *= self.decay_rate
        h += (1 - self.decay_rate) * g * g
        return -self.lr * g / (np.sqrt(h) + EPSILON)


class Adam(_Optimizer):
    moment_count = 2

    def __init__(self, lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, weight_decay: float = 0) -> None:
        super().__init__(lr)
        self.beta1, self.beta2, self.weight_decay = beta1, beta2, weight_decay

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        if self.weight_decay:
            for p in params:
                p *= 1 - self.lr * self.weight_decay
        super().update(params, grads)

    def _compute_update(self, g: Array, state: list[Array]) -> Array:
        m, v = state
        m += (1 - self.beta1) * (g - m)
        v += (1 - self.beta2) * (g * g - v)
        rate = self.lr * math.sqrt(1 - self.beta2**self.iter) / (1 - self.beta1**self.iter)
        return -rate * m / (np.sqrt(v) + EPSILON)


def clip_grads(grads: Sequence[Array], max_norm: float) -> None:
    """Scale all the gradients in place so that their joint L2 norm is at most `max_norm`."""
    rate = max_norm / (math.sqrt(sum(np.sum(g**2) for g in grads)) + 1e-6)
    if rate < 1:
        for g in grads:
            g *= rate
