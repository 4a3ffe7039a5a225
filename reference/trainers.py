"""The reference for `fastrnn.trainers`: batch order, tied weights and history, without progress or error handling."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from reference.cells import Array
from reference.optimizers import clip_grads


def generate_shuffled_epochs(x: Array, t: Array, epochs: int, N: int) -> Iterator[list[tuple[Array, Array]]]:
    for _ in range(epochs):
        order = np.random.permutation(len(x))
        x, t = x[order], t[order]
        yield [(x[k * N : (k + 1) * N], t[k * N : (k + 1) * N]) for k in range(len(x) // N)]


def generate_consecutive_epochs(x: Array, t: Array, epochs: int, N: int, T: int) -> Iterator[list[tuple[Array, Array]]]:
    L, step_count = len(x), len(x) // (N * T)
    first = np.arange(N)[:, None] * (L // N) + np.arange(T)
    for epoch in range(epochs):
        batch_indices = [(first + (epoch * step_count + k) * T) % L for k in range(step_count)]
        yield [(x[index], t[index]) for index in batch_indices]


class BaseTrainer:
    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model, self.optimizer = model, optimizer
        self.loss_list: list[float] = []

    def run_step(self, x: Array, t: Array, max_grad: float | None) -> float:
        loss = self.model.forward(x, t)
        self.model.backward()
        params: list[Array] = []
        grads: list[Array] = []
        for param, grad in zip(self.model.params, self.model.grads, strict=True):
            for earlier, total in zip(params, grads, strict=True):
                if param is earlier or param.base is earlier or earlier.base is param:  # Tied, or tied transposed.
                    total += grad if param is earlier else grad.T
                    break
            else:
                params.append(param)
                grads.append(grad)
        if max_grad is not None:
            clip_grads(grads, max_grad)
        self.optimizer.update(params, grads)
        return float(loss)

    def run_epochs(self, epochs: Iterator[list[Any]], max_grad: float | None, interval: int | None) -> list[float]:
        means, losses = [], []
        for batches in epochs:
            for k, (x, t) in enumerate(batches):
                losses.append(self.run_step(x, t, max_grad))
                if interval is not None and k % interval == 0:
                    means.append(sum(losses) / len(losses))
                    losses = []
        return means


class Trainer(BaseTrainer):
    def fit(
        self,
        x: Array,
        t: Array,
        max_epoch: int = 10,
        batch_size: int = 32,
        max_grad: float | None = None,
        eval_interval: int | None = 20,
    ) -> None:
        self.loss_list += self.run_epochs(
            generate_shuffled_epochs(x, t, max_epoch, batch_size), max_grad, eval_interval
        )


class RnnlmTrainer(BaseTrainer):
    def fit(
        self,
        xs: Array,
        ts: Array,
        max_epoch: int = 10,
        batch_size: int = 20,
        time_size: int = 35,
        max_grad: float | None = None,
        eval_interval: int | None = 20,
    ) -> None:
        epochs = generate_consecutive_epochs(xs, ts, max_epoch, batch_size, time_size)
        self.ppl_list = np.exp(self.run_epochs(epochs, max_grad, eval_interval)).tolist()
