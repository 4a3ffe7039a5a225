"""The loop over epochs that every trainer runs, and shuffled and sequential batching."""

import functools
import itertools
import operator
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from fastrnn.progress import Progress
from fastrnn.trainers.step import TrainingStep

Batches = Iterator[tuple[np.ndarray, np.ndarray]]
GATHERED_BYTES = 1 << 18  # small batches are gathered together, since each gather costs a few microseconds


def validate_integer(minimum: int, name: str, value: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if count < minimum:
        raise ValueError(f"{name} is {count}; expected at least {minimum}")
    return count


def count_steps_per_epoch(x: np.ndarray, t: np.ndarray, batch_size: int, time_size: int = 1) -> int:
    required_length = validate_integer(1, "batch_size", batch_size) * validate_integer(1, "time_size", time_size)
    if len(t) != len(x):
        raise ValueError(f"there are {len(t)} targets; expected {len(x)}, one for each input")
    if len(x) < required_length:
        raise ValueError(f"the data's length is {len(x)}; expected at least one batch, which takes {required_length}")
    return len(x) // required_length


def generate_shuffled_batches(x: np.ndarray, t: np.ndarray, batch_size: int) -> Batches:
    """An infinite iterator. Each epoch draws one global permutation, and applies it to the previous order."""
    order, step_count = np.arange(len(x)), len(x) // batch_size
    batches_per_gather = max(1, GATHERED_BYTES // max(1, x[:batch_size].nbytes + t[:batch_size].nbytes))
    while True:
        order = order[np.random.permutation(len(x))]
        rows = order[: step_count * batch_size].reshape(step_count, batch_size)
        for start in range(0, step_count, batches_per_gather):
            gathered_rows = rows[start : start + batches_per_gather]
            yield from zip(x[gathered_rows], t[gathered_rows], strict=True)


@functools.lru_cache(maxsize=8)
def _make_first_indices(length: int, batch_size: int, time_size: int) -> np.ndarray:
    return np.arange(batch_size)[:, None] * (length // batch_size) + np.arange(time_size)


class BaseTrainer:
    """Progress goes to stderr under `title`, unless `quiet` is set.

    Training that diverges raises FloatingPointError, with the last finite weights in place and the state reset.
    """

    def __init__(self, model: Any, optimizer: Any, *, title: str | None = None, quiet: bool = False) -> None:
        self.model, self.optimizer = model, optimizer
        self.title, self.quiet = title or type(model).__name__, quiet
        self.loss_list: list[float] = []
        self.eval_interval: int | None = None
        self.current_epoch = 0

    def _record_loss(self, mean_loss: float) -> None:
        self.loss_list.append(mean_loss)

    def _get_recorded_steps(self, step_count: int) -> Container[int]:
        """The steps of an epoch after which the mean loss since the last record is recorded."""
        return (
            ()
            if self.eval_interval is None
            else range(0, step_count, validate_integer(1, "eval_interval", self.eval_interval))
        )

    def _run_epochs(self, batches: Batches, step_count: int, max_epoch: int, max_grad: float | None) -> None:
        if max_grad is not None and not max_grad >= 0:
            raise ValueError(f"max_grad is {max_grad}; expected None, or 0 or more")
        run_step = TrainingStep(self.model, self.optimizer, max_grad).run
        recorded_steps = self._get_recorded_steps(step_count)
        total, count = 0.0, 0
        total_step_count = validate_integer(0, "max_epoch", max_epoch) * step_count
        with Progress(self.title, total_step_count, "epoch {:,}  loss {:.4g}", self.quiet) as progress:
            for _ in range(max_epoch):
                epoch, epoch_total = self.current_epoch + 1, 0.0
                for batch_index, (x, t) in zip(range(step_count), batches, strict=False):
                    try:
                        loss = run_step(x, t)
                    except FloatingPointError as error:
                        if hasattr(self.model, "reset_state"):  # it may hold NaN
                            self.model.reset_state()
                        raise FloatingPointError(
                            f"training diverged at step {progress.completed + 1} "
                            f"(epoch {epoch}, batch {batch_index + 1}): {error}. "
                            "The model keeps its last finite weights. Check the data for NaN, lower lr or set max_grad"
                        ) from None
                    total, count, epoch_total = total + loss, count + 1, epoch_total + loss
                    if batch_index in recorded_steps:
                        self._record_loss(total / count)
                        total, count = 0.0, 0
                    progress.advance(epoch, epoch_total / (batch_index + 1))
                self.current_epoch = epoch

    def _get_history(self) -> tuple[list[float], str, str]:
        """The history, and the labels of its two axes."""
        return self.loss_list, f"steps (x{self.eval_interval})", "loss"

    def plot(self, ylim: tuple[float, float] | None = None) -> None:
        """Draw the history on pyplot's current axes, and show it."""
        from matplotlib import pyplot

        history, xlabel, ylabel = self._get_history()
        pyplot.plot(history, label="train")
        pyplot.gca().set(xlabel=xlabel, ylabel=ylabel)
        if ylim is not None:
            pyplot.ylim(*ylim)
        pyplot.show()


class SequenceTrainer(BaseTrainer):
    """Reads one long sequence from `batch_size` evenly spaced offsets, and never resets the model's state."""

    time_idx = 0

    def get_batch(self, x: np.ndarray, t: np.ndarray, batch_size: int, time_size: int) -> tuple[np.ndarray, np.ndarray]:
        """The next inputs and targets. Row n, step s is index (n (L // N) + time_idx + s) mod L."""
        indices = _make_first_indices(len(x), batch_size, time_size) + self.time_idx % len(x)
        self.time_idx += time_size
        return np.asarray(x).take(indices, 0, mode="wrap"), np.asarray(t).take(indices, 0, mode="wrap")

    def _prepare_data(self, xs: np.ndarray, ts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Contiguous arrays, since `take` would copy a strided array for every batch."""
        return np.ascontiguousarray(xs), np.ascontiguousarray(ts)

    def fit(
        self,
        xs: np.ndarray,
        ts: np.ndarray,
        max_epoch: int = 10,
        batch_size: int = 20,
        time_size: int = 35,
        max_grad: float | None = None,
        eval_interval: int | None = 20,
    ) -> None:
        """Take L // (batch_size time_size) steps per epoch, from the start of the data."""
        step_count = count_steps_per_epoch(xs, ts, batch_size, time_size)
        xs, ts = self._prepare_data(xs, ts)
        self.time_idx, self.eval_interval = 0, eval_interval
        batches = (self.get_batch(xs, ts, batch_size, time_size) for _ in itertools.count())
        self._run_epochs(batches, step_count, max_epoch, max_grad)
