import copy
import functools
import io
import itertools
import sys

import numpy as np
import pytest

import reference.layers
import reference.many_to_one
import reference.models
import reference.optimizers
import reference.trainers
from fastrnn import layers, many_to_one, optimizers, trainers
from fastrnn.trainers.step import TrainingStep
from tests.compare import assert_close

FASTRNN_MODULES = layers, optimizers, trainers
REFERENCE_MODULES = reference.layers, reference.optimizers, reference.trainers
WORDS = np.random.default_rng(0).integers(0, 7, 125)
SERIES = np.sin(np.arange(130) / 3)
WINDOWS = np.lib.stride_tricks.sliding_window_view(SERIES, 5)[:-1]


def assert_same_training(trainer, reference_trainer, history):
    assert trainer.optimizer.iter == reference_trainer.optimizer.iter >= 200
    assert_close(getattr(trainer, history), getattr(reference_trainer, history), history, 1e-9)
    for param, expected in zip(trainer.model.params, reference_trainer.model.params, strict=True):
        assert_close(param, expected, "weights", 1e-9)


def make_tied_language_model(module, cell):
    W, columns = np.random.randn(7, 5) / 2, 5 * {"TimeRNN": 1, "TimeGRU": 3, "TimeLSTM": 4}[cell]
    recurrent = getattr(module, cell)(*np.random.randn(2, 5, columns) / 3, np.zeros(columns), stateful=True)
    model_layers = [module.TimeEmbedding(W), module.TimeDropout(0.2), recurrent, module.TimeAffine(W.T, np.zeros(7))]
    return reference.models.Sequential(model_layers, module.TimeSoftmaxWithLoss())


@pytest.mark.parametrize("optimizer", optimizers.__all__[:-1])
@pytest.mark.parametrize("cell", ["TimeRNN", "TimeGRU", "TimeLSTM"])
def test_200_steps_of_a_tied_language_model_match_the_reference(cell, optimizer):
    def train(layers, optimizers, trainers):
        np.random.seed(0)
        trainer = trainers.RnnlmTrainer(make_tied_language_model(layers, cell), getattr(optimizers, optimizer)())
        for _ in range(2):
            trainer.fit(WORDS[:-1], WORDS[1:], 10, 3, 4, max_grad=0.3, eval_interval=3)
        return trainer

    assert_same_training(train(*FASTRNN_MODULES), train(*REFERENCE_MODULES), "ppl_list")


@pytest.mark.parametrize("optimizers", [optimizers, reference.optimizers], ids=["fastrnn", "third-party"])
def test_200_steps_of_seq2seq_match_the_reference(optimizers):
    def train(layers, optimizers, trainers):
        np.random.seed(0)
        trainer = trainers.Trainer(reference.models.Seq2seq(7, 3, 5, layers=layers, dtype=float), optimizers.Adam())
        for _ in range(2):
            trainer.fit(WORDS.reshape(25, 5)[:, :2], WORDS.reshape(25, 5)[:, 2:], 17, 4, 5.0, 4)
        return trainer

    assert_same_training(train(layers, optimizers, trainers), train(*REFERENCE_MODULES), "loss_list")


@pytest.mark.parametrize("model", ["SimpleRnn", "RnnLSTM"])
@pytest.mark.parametrize(
    ("trainer", "arguments"),
    [("Trainer", (WINDOWS, SERIES[5:], 5, 17, 10)), ("RnnlmTrainer", (SERIES[:-1], SERIES[1:], 25, 3, 5))],
)
def test_200_steps_of_the_last_step_models_match_the_reference(model, trainer, arguments):
    def train(module, optimizer):
        np.random.seed(0)
        result = getattr(module, trainer)(getattr(module, model)(1, 6, 1, dtype=float), optimizer)
        result.fit(*arguments)
        return result

    actual, expected = train(many_to_one, optimizers.SGD()), train(reference.many_to_one, reference.optimizers.SGD())
    assert_same_training(actual, expected, "loss_list")


class Linear:
    """The loss is the sum of the weights times the batch's sum, and it keeps every batch."""

    def __init__(self, *params):
        self.params, self.batches = list(params), []

    def forward(self, x, t):
        self.batches.append(x.tolist())
        self.grads = [np.full_like(param, x.sum()) for param in self.params]
        return t.sum()

    def backward(self):
        pass


def test_consecutive_batches_wrap_around():
    trainer = trainers.RnnlmTrainer(Linear(), optimizers.SGD())
    trainer.fit(np.arange(7), np.arange(7), 2, 2, 3, eval_interval=None)
    assert trainer.model.batches == [[[0, 1, 2], [3, 4, 5]], [[3, 4, 5], [6, 0, 1]]]
    assert (trainer.ppl_list, trainer.time_idx, trainer.current_epoch) == ([], 6, 2)


def test_only_shared_memory_ties_weights():
    shared, a, b = np.zeros((2, 2)), np.zeros((2, 2)), np.zeros((2, 2))
    trainers.Trainer(Linear(shared, a, shared.T, b, shared), optimizers.AdaGrad(1)).fit(np.ones(1), np.ones(1), 1, 1)
    for param in shared, a, b:  # AdaGrad's first step is lr, however large the gradient
        assert_close(param, np.full((2, 2), -1), tolerance=1e-6)


@pytest.mark.parametrize("module", [optimizers, reference.optimizers], ids=["fastrnn", "third-party"])
@pytest.mark.parametrize(
    ("x", "t", "cause"), [(1, np.nan, "loss is nan"), (np.inf, 0, r"grads\[0\]"), (3e38, 0, r"params\[1\] .*overflow")]
)
def test_divergence_names_the_step_and_keeps_the_last_weights(module, x, t, cause):
    model = Linear(np.zeros(2), np.zeros(2, np.float32))
    with pytest.raises(FloatingPointError, match=rf"step 3 \(epoch 1, batch 3\): .*{cause}"):
        trainers.RnnlmTrainer(model, module.SGD(2)).fit(np.array([1, 1, x]), np.array([0, 0, t]), 1, 1, 1)
    np.testing.assert_equal(model.params, [[-4, -4]] * 2)


def test_a_diverged_model_still_predicts():
    model, series = many_to_one.RnnLSTM(1, 4, 1), np.append(SERIES[:19], np.nan)
    with pytest.raises(FloatingPointError, match="step 4"):
        many_to_one.RnnlmTrainer(model, optimizers.SGD()).fit(series, SERIES[:20], 1, 1, 5)
    assert np.isfinite(model.predict(np.ones((1, 3, 1)))).all()


def interrupt_at_each_call(call):
    """Run `call` repeatedly, raising KeyboardInterrupt at each successive signal check, and yield after each run."""
    for interrupt_index in itertools.count():
        counter = itertools.count(-interrupt_index)

        def interrupt(frame, event, _, counter=counter):
            if event in ("call", "c_return") and frame.f_code.co_name != "interrupt_at_each_call" and not next(counter):
                raise KeyboardInterrupt

        with np.errstate():  # an interrupt can skip the end of an inner one
            sys.setprofile(interrupt)
            try:
                return call()
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
        yield


@pytest.mark.parametrize("module", [optimizers, reference.optimizers], ids=["fastrnn", "third-party"])
def test_keyboard_interrupt_never_leaves_a_partial_update(module):
    """Two float types and strided views make the update several calls long."""
    model = Linear(np.zeros(9), np.zeros(9, np.float32), *np.zeros((2, 18))[:, ::2])
    step = functools.partial(TrainingStep(model, optimizer := module.SGD(1), None).run, np.ones(1), np.ones(1))
    step()
    for _ in interrupt_at_each_call(step):
        assert len(set(np.concatenate(model.params))) == 1
        assert module is not optimizers or model.params[0][0] == -optimizer.iter


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 200}, "length is 125; expected at least one batch"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"max_epoch": 1.5}, "max_epoch is 1.5"),
        ({"max_grad": -1}, "max_grad is -1"),
        ({"time_size": 4}, r"x has shape \(125, 5\); expected \(125, 4, 1\)"),
        ({"t": SERIES}, "130 targets; expected 125"),
    ],
)
def test_invalid_arguments_are_rejected(settings, message):
    model = many_to_one.SimpleRnn(1, 3, 1)
    before = copy.deepcopy(model.params)
    with pytest.raises((TypeError, ValueError), match=message):
        many_to_one.Trainer(model, optimizers.SGD()).fit(**{"x": WINDOWS, "t": SERIES[5:], "time_size": 5} | settings)
    np.testing.assert_equal(model.params, before)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_the_title_epoch_and_loss(terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    stderr.isatty = lambda: terminal
    trainers.Trainer(Linear(), optimizers.SGD(), title="[b]").fit(np.ones(50), np.full(50, 0.25), 4, 1)
    output = stderr.getvalue()
    assert "[b]" in output and "epoch 4  loss 0.25" in output
    assert "100%" in output if terminal else "\x1b" not in output and output.count("\n") <= 6


def test_plot_draws_the_history(monkeypatch):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    monkeypatch.setattr(pyplot, "show", lambda: None)
    trainer = trainers.RnnlmTrainer(Linear(), optimizers.SGD())
    trainer.fit(np.ones(2), np.zeros(2), 1, 1, 1, eval_interval=1)
    trainer.plot(ylim=(0, 5))
    axes = pyplot.gca()
    pyplot.close()
    assert (axes.get_ylabel(), axes.get_ylim(), list(axes.lines[0].get_ydata())) == ("perplexity", (0, 5), [1, 1])
