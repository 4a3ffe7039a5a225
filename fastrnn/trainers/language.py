"""The trainers of *Deep Learning from Scratch 2*."""

import numpy as np

from fastrnn.trainers.loop import BaseTrainer, SequenceTrainer, count_steps_per_epoch, generate_shuffled_batches


class Trainer(BaseTrainer):
    """Shuffled batches. `loss_list` gets the mean loss at every `eval_interval`-th step of an epoch, across fits."""

    def fit(
        self,
        x: np.ndarray,
        t: np.ndarray,
        max_epoch: int = 10,
        batch_size: int = 32,
        max_grad: float | None = None,
        eval_interval: int | None = 20,
    ) -> None:
        """Take len(x) // batch_size steps per epoch, with the gradients' norm clipped to `max_grad`."""
        step_count = count_steps_per_epoch(x, t, batch_size)
        self.eval_interval = eval_interval
        self._run_epochs(
            generate_shuffled_batches(np.asarray(x), np.asarray(t), batch_size), step_count, max_epoch, max_grad
        )


class RnnlmTrainer(SequenceTrainer):
    """Truncated backpropagation through time. `ppl_list` holds the perplexities of the last `fit`."""

    ppl_list: list[float] | None = None

    def _prepare_data(self, xs: np.ndarray, ts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.ppl_list = []
        return super()._prepare_data(xs, ts)

    def _record_loss(self, mean_loss: float) -> None:
        assert self.ppl_list is not None
        with np.errstate(over="ignore"):
            self.ppl_list.append(float(np.exp(mean_loss)))

    def _get_history(self) -> tuple[list[float], str, str]:
        return self.ppl_list or [], super()._get_history()[1], "perplexity"
