"""JAX as an implementation: a jitted scan over time-first inputs, with the input product hoisted out of it."""

import os
from functools import cache, partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from jaxlib import xla_client

from bench.runner import Implementation, list_thread_counts
from bench.workloads import PEER_TOLERANCE, Problem, Results, make_results
from reference.cells import Weights

State = tuple[jax.Array, ...]


@cache
def get_device(threads: int) -> Any:
    """XLA sizes its thread pool once per client, from PJRT_NPROC (formerly NPROC), so each thread count gets a client.

    It is synchronous because handing each call to another thread only adds latency when the caller waits anyway.
    """
    with mock.patch.dict(os.environ, PJRT_NPROC=str(threads), NPROC=str(threads)):
        client: Any = xla_client.make_cpu_client(asynchronous=False)
    return client.devices()[0]


def _lstm(w: Any, state: State, ax: jax.Array) -> State:
    h, c = state
    f, g, i, o = jnp.split(ax + h @ w.Wh, 4, axis=1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def _gru(w: Any, state: State, ax: jax.Array) -> State:
    (h,) = state
    xz, xr, xn = jnp.split(ax, 3, axis=1)
    hz, hr, hn = jnp.split(h @ w.Wh + w.bh, 3, axis=1)
    z = sigmoid(xz + hz)
    return ((1 - z) * jnp.tanh(xn + sigmoid(xr + hr) * hn) + z * h,)


def _rnn(w: Any, state: State, ax: jax.Array) -> State:
    return (jnp.tanh(ax + state[0] @ w.Wh),)


STEPS = {"lstm": _lstm, "gru_reset_after": _gru, "rnn_tanh": _rnn}


def _forward(cell: str, w: Any, x: jax.Array) -> jax.Array:
    def step(state: State, ax: jax.Array) -> tuple[State, jax.Array]:
        state = STEPS[cell](w, state, ax)
        return state, state[0]

    zeros = jnp.zeros((x.shape[1], len(w.Wh)), x.dtype)
    start: State = (zeros, zeros) if cell == "lstm" else (zeros,)
    return jax.lax.scan(step, start, x @ w.Wx + w.bx)[1]


def _run_pass(cell: str, w: Weights, x: jax.Array, dy: jax.Array) -> tuple[Any, ...]:
    y, backward = jax.vjp(partial(_forward, cell), w, x)
    return y, *backward(dy)


def _read_results(result: tuple[Any, ...]) -> Results:
    y, dweights, dx = jax.tree.map(np.asarray, result)
    return make_results(y.swapaxes(0, 1), dx.swapaxes(0, 1), dweights)


def make_training(problem: Problem) -> list[Implementation]:
    def make_implementation(threads: int) -> Implementation:
        compiled = jax.jit(partial(_run_pass, problem.cell))
        on_host = (problem.weights, problem.x.swapaxes(0, 1).copy(), problem.dy.swapaxes(0, 1).copy())
        arguments = jax.device_put(on_host, get_device(threads))

        def call() -> tuple[Any, ...]:
            result = compiled(*arguments)
            result[0].block_until_ready()  # One program's outputs are ready together.
            return result

        return Implementation("JAX", call, problem.make_check(_read_results, PEER_TOLERANCE), threads=threads)

    return [make_implementation(threads) for threads in list_thread_counts()]
