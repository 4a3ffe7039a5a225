"""Whole training steps of the from-scratch programs, with batching, loss and update, against plain NumPy."""

from functools import partial

import numpy as np
import pytest

import reference.layers
import reference.many_to_one
import reference.models
import reference.optimizers
import reference.trainers
from bench.implementations import on_fastrnn, on_numpy
from bench.runner import Implementation, list_thread_counts
from fastrnn import layers, many_to_one, optimizers, trainers
from tests.compare import assert_close

TOLERANCE = 1e-4  # of float32 losses, some tens of steps into training


def benchmark_programs(run_benchmark, row, build_fastrnn, build_reference):
    """Each builder creates a program and returns its call. They start from the same seed, and must agree."""

    def build_with_seed(build):
        np.random.seed(0)
        call, state = build(), np.random.get_state()
        pending = [state]

        def call_with_initial_random_state():
            if pending:
                np.random.set_state(pending.pop())
            return call()

        return call_with_initial_random_state

    expected = build_with_seed(build_reference)()

    def make_implementations(name, build, limit_threads):
        def check(result):
            assert_close(result, expected, name, TOLERANCE)

        return [
            Implementation(name, build_with_seed(build), check, limit_threads, threads)
            for threads in list_thread_counts()
        ]

    subjects = make_implementations("fastrnn", build_fastrnn, on_fastrnn.limit_threads)[-1:]  # at its default
    run_benchmark("programs", row, subjects, make_implementations("NumPy", build_reference, on_numpy.limit_threads))


def make_fit_call(trainer, history, *arguments):
    def call():
        trainer.quiet = True
        trainer.fit(*arguments)
        return getattr(trainer, history)[-1]

    return call


def test_sine(run_benchmark):
    series = np.float32(np.sin(2 * np.pi * np.arange(200) / 100) + np.random.default_rng(0).uniform(-0.05, 0.05, 200))
    x, t = np.lib.stride_tricks.sliding_window_view(series, 25)[:174].copy(), series[25:199]

    def make_builder(models, trainer, optimizer):
        return lambda: make_fit_call(trainer(models.RnnLSTM(1, 20, 1), optimizer(0.01)), "loss_list", x, t, 25, 4, 10)

    build_fastrnn = make_builder(many_to_one, many_to_one.Trainer, optimizers.SGD)
    build_reference = make_builder(reference.many_to_one, reference.many_to_one.Trainer, reference.optimizers.SGD)
    benchmark_programs(run_benchmark, "sine, LSTM, 68 steps", build_fastrnn, build_reference)


@pytest.mark.parametrize(("cell", "model"), [("RNN", "SimpleRnn"), ("LSTM", "RnnLSTM")])
def test_temperature(run_benchmark, cell, model):
    """A seasonal series of the real one's length and range."""
    series = np.float32(
        0.5 + 0.4 * np.sin(np.pi * np.arange(1280) / 6) + np.random.default_rng(0).normal(0, 0.04, 1280)
    )

    def make_builder(models, optimizer):
        def build():
            trainer = models.RnnlmTrainer(getattr(models, model)(1, 100, 1), optimizer(0.01))
            return make_fit_call(trainer, "loss_list", series[:-1], series[1:], 10, 20, 25)

        return build

    build_fastrnn, build_reference = (
        make_builder(many_to_one, optimizers.SGD),
        make_builder(reference.many_to_one, reference.optimizers.SGD),
    )
    benchmark_programs(run_benchmark, f"temperature, {cell}, 20 steps", build_fastrnn, build_reference)


FASTRNN_MODULES = layers, optimizers, trainers
REFERENCE_MODULES = reference.layers, reference.optimizers, reference.trainers


def test_rnnlm(run_benchmark):
    words = np.random.default_rng(0).integers(0, 10_000, 2 * 20 * 35 + 1, np.int32)

    def make_builder(layers, optimizers, trainers):
        def build():
            trainer = trainers.RnnlmTrainer(reference.models.Rnnlm(layers=layers), optimizers.SGD(20.0))
            return make_fit_call(trainer, "ppl_list", words[:-1], words[1:], 1, 20, 35, 0.25, 1)

        return build

    benchmark_programs(
        run_benchmark, "Rnnlm, 2 steps", make_builder(*FASTRNN_MODULES), make_builder(*REFERENCE_MODULES)
    )


def test_seq2seq(run_benchmark):
    symbols = np.random.default_rng(0).integers(0, 13, (5 * 128, 7 + 5), np.int32)

    def make_builder(layers, optimizers, trainers):
        def build():
            trainer = trainers.Trainer(reference.models.Seq2seq(13, 16, 128, layers=layers), optimizers.Adam())
            return make_fit_call(trainer, "loss_list", symbols[:, :7], symbols[:, 7:], 1, 128, 5.0, 1)

        return build

    benchmark_programs(
        run_benchmark, "Seq2seq, 5 steps", make_builder(*FASTRNN_MODULES), make_builder(*REFERENCE_MODULES)
    )


@pytest.mark.parametrize("H", [20, 100])
@pytest.mark.parametrize(("cell", "model"), [("RNN", "SimpleRnn"), ("LSTM", "RnnLSTM")])
def test_predict(run_benchmark, cell, model, H):
    """A program's own loop over `predict`, which reads the weights on every call."""

    def make_builder(models):
        def build():
            predict = getattr(models, model)(1, H, 1).predict

            def call():
                x = np.ones((1, 1, 1), np.float32)
                return [x := predict(x)[:, None] for _ in range(20)]

            return call

        return build

    benchmark_programs(
        run_benchmark,
        f"predict, {cell}, H = {H}, 20 steps",
        make_builder(many_to_one),
        make_builder(reference.many_to_one),
    )


@pytest.mark.parametrize("H", [20, 100])
@pytest.mark.parametrize(("cell", "model"), [("RNN", "SimpleRnngen"), ("LSTM", "RnnLSTMgen")])
def test_generate(run_benchmark, cell, model, H):
    def make_builder(models):
        return lambda: partial(getattr(models, model)(1, H, 1).generate, np.ones((1, 1, 1), np.float32), np.ones(100))

    benchmark_programs(
        run_benchmark,
        f"generate, {cell}, H = {H}, 100 steps",
        make_builder(many_to_one),
        make_builder(reference.many_to_one),
    )
