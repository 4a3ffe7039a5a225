"""Trainers for models with an `input_size` and an `output_size`, and one target per row."""

import math
from collections.abc import Container

import numpy as np

from fastrnn.trainers.loop import (
    BaseTrainer,
    SequenceTrainer,
    count_steps_per_epoch,
    generate_shuffled_batches,
    validate_integer,
)


class _EpochLossTrainer(BaseTrainer):
    """`loss_list` gets each epoch's mean loss, rounded to five decimals. `eval_interval` has no effect."""

    def _get_recorded_steps(self, step_count: int) -> Container[int]:
        return (step_count - 1,)

    def _record_loss(self, mean_loss: float) -> None:
        self.loss_list.append(round(mean_loss, 5))

    def _get_history(self) -> tuple[list[float], str, str]:
        return self.loss_list, "epochs", "loss"


def _reshape_samples(name: str, value: np.ndarray, *shape: int) -> np.ndarray:
    """`value` reshaped to (len(value), *shape)."""
    array = np.asarray(value)
    if math.prod(array.shape[1:]) != math.prod(shape):
        raise ValueError(f"{name} has shape {array.shape}; expected {(len(array), *shape)}")
    if array.dtype == object:  # a column of a pandas frame that also holds dates
        array = array.astype(float)
    return array.reshape(len(array), *shape)


class Trainer(_EpochLossTrainer):
    """Shuffled batches of windows. `loss_list` gets each epoch's mean loss."""

    def fit(
        self,
        x: np.ndarray,
        t: np.ndarray,
        time_size: int = 1,
        max_epoch: int = 10,
        batch_size: int = 32,
        max_grad: float | None = None,
        eval_interval: int | None = 10,
    ) -> None:
        """x is reshaped to (L, time_size, input_size) and t to (L, output_size)."""
        step_count = count_steps_per_epoch(x, t, batch_size)
        x = _reshape_samples("x", x, validate_integer(1, "time_size", time_size), self.model.input_size)
        self.eval_interval = eval_interval
        self._run_epochs(
            generate_shuffled_batches(x, _reshape_samples("t", t, self.model.output_size), batch_size),
            step_count,
            max_epoch,
            max_grad,
        )


class RnnlmTrainer(_EpochLossTrainer, SequenceTrainer):
    """Consecutive segments of one series, each with the target of its last step. `loss_list` gets each epoch's mean."""

    def _prepare_data(self, xs: np.ndarray, ts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super()._prepare_data(
            _reshape_samples("xs", xs, self.model.input_size), _reshape_samples("ts", ts, self.model.output_size)
        )

    def get_batch(self, x: np.ndarray, t: np.ndarray, batch_size: int, time_size: int) -> tuple[np.ndarray, np.ndarray]:
        """The next inputs (N, T, D) and targets (N, O)."""
        inputs, targets = super().get_batch(x, t, batch_size, time_size)
        return inputs.reshape(batch_size, time_size, -1), targets[:, -1].reshape(batch_size, -1)
