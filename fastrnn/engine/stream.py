"""Streaming inference on a snapshot of the weights, which are packed once instead of on every call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastrnn.engine import checks
from fastrnn.engine.batch import Batch
from fastrnn.engine.description import Cell, Options, Weights
from fastrnn.engine.execution_plan import ExecutionPlan, compile_layer
from fastrnn.engine.layer import Array, Arrays, Layer
from fastrnn.engine.observers import observers
from fastrnn.engine.passes import Pass
from fastrnn.graph.pipeline import CompiledStep
from fastrnn.kernels.scan.layout import Job
from fastrnn.kernels.scan.loop import scan


class BoundStep(NamedTuple):
    """`run` is the kernel with all its arguments. It reads `xs`, writes `ys` and updates `state`, each (N, width)."""

    run: Callable[[], None]
    xs: Arrays
    ys: Arrays
    state: Arrays


def run_first_step(
    step: CompiledStep, dtype: np.dtype, N: int, options: Options, weights: Arrays, xs: Arrays, initial: Arrays
) -> BoundStep:
    """Take a step from copies of `xs`, and bind the kernel's arguments for the following ones."""
    layer = Layer(step, dtype, Batch(np.empty((N, 1, 0)), options), options, is_frozen=True)
    xs, state = tuple([x.astype(dtype, order="C")[:, None] for x in xs]), layer.allocate_state()
    ys = tuple([None if options.last_only else np.empty((N, 1, node.width), dtype) for node in step.loop.outputs])
    job = layer.make_forward_job(range(1), None, None, weights, xs, initial, ys, state)
    if N:
        layer.run_call("forward", job)
    fields: Any = Job._make(job[:-1])
    run: Any = partial(scan[dtype], layer.pool, (*fields._replace(initial=state, packs=False), job[-1])) if N else tuple
    return BoundStep(run, tuple([x[:, 0] for x in xs]), tuple([y[:, 0] for y in ys if y is not None]), state)


def validate_forward_direction(reverse: bool) -> None:
    if reverse:
        raise ValueError("the layer has reverse=True; expected False, since a stream has no later steps to read")


class Stream:
    """A layer's weights as they were, and a state that carries over from call to call. Use one per thread."""

    def __init__(self, cell: Cell, weights: Weights, options: Options) -> None:
        validate_forward_direction(options.reverse)
        self._cell, self._sizes = cell, checks.validate_weights(cell, weights)
        self._weights = Weights._make(None if array is None else array.copy() for array in weights)
        self._options = options._replace(keep_tape=False, last_only=False)
        self.reset_state()

    def __getstate__(self) -> dict[str, object]:
        """A bound step holds addresses in this process, and arrays that a copy must not share."""
        return self.__dict__ | {"_bound": None, "_h": self.h, "_c": self.c}

    @property
    def h(self) -> Array:
        """A copy of the hidden state, or None before the first step."""
        return None if self._h is None else self._h.copy()

    @property
    def c(self) -> Array:
        """A copy of an LSTM's cell state, or None."""
        return None if self._c is None else self._c.copy()

    def reset_state(self) -> None:
        """Start again from zeros, with any batch size."""
        self.set_state(None)

    def set_state(self, h: Array, c: Array = None) -> None:
        """Continue from copies of h and c, each (N, H), or None for zeros."""
        self._h, self._c = (
            None if a is None else checks.as_real_array(name, a).copy() for name, a in (("h", h), ("c", c))
        )
        self._bound: BoundStep | None = None

    def step(self, x: np.ndarray) -> np.ndarray:
        """Advance by one input (N, D), and return the new hidden state (N, H)."""
        x, bound = checks.as_real_array("x", x), self._bound
        if bound is None or x.shape != bound.xs[0].shape or observers:
            return self._bind_step(x).state[0].copy()
        bound.xs[0][...] = x
        bound.run()
        return bound.state[0].copy()

    def infer(self, xs: np.ndarray) -> np.ndarray:
        """Advance by a sequence (N, T, D), and return the hidden state at each step (N, T, H)."""
        xs = checks.as_real_array("xs", xs)
        y, h, c = Pass().forward(ExecutionPlan(self._cell, self._weights, xs, self._options), xs, self._h, self._c)
        assert y is not None
        self.set_state(h, c)
        return y

    def _bind_step(self, x: np.ndarray) -> BoundStep:
        dtype, D, H, P = self._sizes
        if x.ndim != 2 or x.shape[1] != D:
            raise ValueError(f"x has shape {x.shape}; expected (N, {D})")
        N, options = len(x), self._options._replace(last_only=True)
        initial = checks.validate_state("h", self._h, (N, P), dtype), checks.validate_state("c", self._c, (N, H), dtype)
        step = compile_layer(self._cell, self._weights, options)
        self._bound = bound = run_first_step(step, dtype, N, options, self._weights, (x,), initial)
        self._h, self._c = (*bound.state, None)[:2]
        return bound
