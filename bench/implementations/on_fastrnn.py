"""fastrnn's NumPy layers as implementations. They read their weights on every call, as a training step needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import fastrnn
from bench.runner import Implementation
from bench.workloads import Problem, Results, make_results
from fastrnn import layers
from reference.cells import Array, Weights


@contextmanager
def limit_threads(threads: int) -> Iterator[None]:
    before = fastrnn.get_num_threads()
    fastrnn.set_num_threads(threads)
    try:
        yield
    finally:
        fastrnn.set_num_threads(before)


def build_layer(problem: Problem, bfloat16: bool = False) -> Any:
    Wx, Wh, bx, bh, _ = problem.weights
    if problem.cell == "gru_reset_after":
        return layers.TimeGRU(Wx, Wh, np.array([bx, bh]), reset_after=True, bfloat16=bfloat16)
    layer_types: dict[str, Any] = {"lstm": layers.TimeLSTM, "gru": layers.TimeGRU, "rnn_tanh": layers.TimeRNN}
    return layer_types[problem.cell](Wx, Wh, bx, bfloat16=bfloat16)


def _get_label(problem: Problem) -> str:
    return "reset before" if problem.cell == "gru" else "fastrnn"


def make_training(problem: Problem, bfloat16: bool = False, tolerance: float | None = None) -> Implementation:
    layer = build_layer(problem, bfloat16)
    layer.stateful = problem.h0 is not None
    options = {} if problem.lengths is None else {"lengths": problem.lengths}

    def call() -> tuple[Array, Array]:
        if layer.stateful:
            layer.set_state(problem.h0)
        return layer.forward(problem.x, **options), layer.backward(problem.dy)

    def read(result: tuple[Array, Array]) -> Results:
        dWx, dWh, db = layer.grads
        return make_results(*result, Weights(dWx, dWh, *np.atleast_2d(db)))

    return Implementation(_get_label(problem), call, problem.make_check(read, tolerance), limit_threads)


def make_inference(problem: Problem) -> Implementation:
    call = partial(build_layer(problem).infer, problem.x)
    return Implementation(_get_label(problem), call, problem.make_check(lambda y: {"y": y}), limit_threads)


def make_streaming(problem: Problem) -> Implementation:
    """One call per step. Only the first sweep starts from zeros, and that is the one checked."""
    step = build_layer(problem).frozen().step
    xs = list(problem.x.swapaxes(0, 1).copy())
    check = problem.make_check(lambda ys: {"y": np.stack(ys, axis=1)})
    return Implementation(_get_label(problem), lambda: [step(x) for x in xs], check, limit_threads)
