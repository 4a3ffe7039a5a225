"""torch.nn, or anything with its interface. Inputs are time-first, which is PyTorch's own layout."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from bench.runner import Implementation, vary_thread_count
from bench.workloads import PEER_TOLERANCE, Problem, Results, make_results, reorder_gates
from reference.cells import Array, Weights

CLASSES = {"lstm": "LSTM", "gru_reset_after": "GRU", "rnn_tanh": "RNN"}
# The reference's gates in PyTorch's order.
GATE_ORDER = {"lstm": (2, 0, 1, 3), "gru_reset_after": (1, 0, 2), "rnn_tanh": (0,)}


@contextmanager
def limit_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def build_module(problem: Problem, nn: ModuleType = torch.nn, suffix: str = "") -> Any:
    """The problem's weights in nn.LSTM and the like, or with suffix "Cell" in nn.LSTMCell."""
    Wx, Wh = problem.weights[:2]
    module = getattr(nn, CLASSES[problem.cell] + suffix)(len(Wx), len(Wh), dtype=torch.from_numpy(Wx).dtype)
    for parameter, array in zip(module.parameters(), problem.weights, strict=False):
        parameter.detach().numpy()[...] = 0 if array is None else reorder_gates(array, GATE_ORDER[problem.cell]).T
    return module


def _to_time_first(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.swapaxes(0, 1).copy())


def _to_batch_first(tensor: torch.Tensor) -> Array:
    return tensor.detach().numpy().swapaxes(0, 1)


def make_module_pass(
    problem: Problem, nn: ModuleType, tolerance: float | None = None, dtype: torch.dtype = torch.float32
) -> Implementation:
    """A forward and backward pass of a module from `nn`, named after it."""
    module = build_module(problem, nn).to(dtype)
    x, dy = _to_time_first(problem.x).to(dtype).requires_grad_(), _to_time_first(problem.dy).to(dtype)
    leaves = (x, *module.parameters())

    def call() -> tuple[torch.Tensor, ...]:
        y, _ = module(x)
        return y, *torch.autograd.grad(y, leaves, dy)

    def read(result: Sequence[torch.Tensor]) -> Results:
        y, dx, *gradients = (tensor.float() for tensor in result)
        gate_order = tuple(np.argsort(GATE_ORDER[problem.cell]))
        pairs = zip(gradients, problem.weights, strict=False)
        dweights = Weights(*(reorder_gates(gradient.numpy().T, gate_order) for gradient, w in pairs if w is not None))
        return make_results(_to_batch_first(y), _to_batch_first(dx), dweights)

    return Implementation(nn.__name__, call, problem.make_check(read, tolerance), limit_threads)


def make_training(problem: Problem) -> list[Implementation]:
    return vary_thread_count(make_module_pass(problem, torch.nn, PEER_TOLERANCE))


def make_inference(problem: Problem) -> list[Implementation]:
    module, x = build_module(problem).eval(), _to_time_first(problem.x)
    return _make_no_grad_implementations(problem, lambda: module(x)[0], _to_batch_first)


def make_streaming(problem: Problem) -> list[Implementation]:
    cell, xs = build_module(problem, suffix="Cell").eval(), list(_to_time_first(problem.x))

    def call() -> list[torch.Tensor]:
        state, ys = None, []
        for x in xs:
            state = cell(x, state)
            ys.append(state[0] if isinstance(state, tuple) else state)
        return ys

    return _make_no_grad_implementations(problem, call, lambda ys: np.stack([y.numpy() for y in ys], axis=1))


def _make_no_grad_implementations(
    problem: Problem, call: Callable[[], Any], read: Callable[[Any], Array]
) -> list[Implementation]:
    @contextmanager
    def configure_inference(threads: int) -> Iterator[None]:
        with limit_threads(threads), torch.inference_mode():
            yield

    check = problem.make_check(lambda result: {"y": read(result)}, PEER_TOLERANCE)
    return vary_thread_count(Implementation("torch.nn", call, check, configure_inference))
