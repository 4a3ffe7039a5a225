"""One run through a layer or a stack, forward and then back."""

from typing import Any, cast

import numpy as np

from fastrnn.engine import checks, memory
from fastrnn.engine.execution_plan import ExecutionPlan, Gradients
from fastrnn.engine.layer import Array, DirectedExecutor, KernelCalls


class Pass:
    """Holds the tape of its latest `forward`, until the next one or until it is dropped.

    It refers to the weights and, without `Options.keep_input`, to the input. These must not change between `forward`
    and `backward`. Results are new arrays of the weights' type, or None where the cell or the options have no use for
    them. Bad arguments raise TypeError or ValueError, and a run that cannot fit raises MemoryError; the last tape is
    then still there.
    """

    plan: ExecutionPlan
    x: np.ndarray
    tape: Any = None

    def forward(self, plan: ExecutionPlan, x: np.ndarray, h0: Array, c0: Array) -> tuple[Array, np.ndarray, Array]:
        """From an x that the plan `is_valid_for`, and h0 and c0, None for zero, return y, h and c."""
        weights, xs, initial, ys, final = self._prepare_forward(plan, x, h0, c0)
        self.tape = plan.executor.forward(weights, xs, initial, ys, final)
        return ys + final

    def iterate_forward(self, plan: ExecutionPlan, x: np.ndarray, h0: Array, c0: Array) -> KernelCalls:
        """`forward` through a single layer, for `calls.run_calls`."""
        arrays = self._prepare_forward(plan, x, h0, c0)
        self.tape = yield from cast(DirectedExecutor, plan.executor).iterate_forward(*arrays)
        return arrays[3] + arrays[4]

    def _prepare_forward(self, plan: ExecutionPlan, x: np.ndarray, h0: Array, c0: Array) -> Any:
        """Check the arguments, and return those of `SequenceExecutor.forward`."""
        if h0 is not None:
            h0 = checks.validate_state("h", h0, plan.h_shape, plan.dtype)
        if c0 is not None:
            c0 = checks.validate_state("c", c0, plan.c_shape, plan.dtype)
        if not plan.is_small:
            memory.check_available_memory(plan.forward_bytes, memory.FORWARD_ADVICE)

        y, h, c = plan.allocate_y(), plan.allocate_h(), plan.allocate_c()
        self.tape = None  # not sooner, or a large one would push y's memory out of the pool
        self.plan = plan
        self.x = x = x[...]  # a view of our own, whose shape the caller cannot assign
        return plan.flat_weights, (x,), (h0, c0), (y,), (h, c)

    def backward(
        self,
        dy: Array,
        dh: Array,
        dc: Array,
        gradients: Gradients,
        need_dx: bool = True,
        need_state: bool = True,
        are_checked: bool = False,
    ) -> tuple[Array, Array, Array]:
        """From the gradients of the results, None for zero, overwrite `gradients` and return dx, dh0 and dc0.

        It may be repeated. Whatever is not needed is not computed. Gradients that are `are_checked` have passed
        `checks.validate_gradients` for these weights, and are views that nobody else can reshape.
        """
        arguments = self._prepare_backward(dy, dh, dc, gradients, need_dx, need_state, are_checked)
        self.plan.executor.backward(*arguments)
        return arguments[5] + arguments[6]

    def iterate_backward(self, dy: Array, gradients: Gradients, need_dx: bool) -> KernelCalls:
        """`backward` through a single layer with checked gradients, for `calls.run_calls`."""
        arguments = self._prepare_backward(dy, None, None, gradients, need_dx, True, True)
        yield from cast(DirectedExecutor, self.plan.executor).iterate_backward(*arguments)
        return arguments[5] + arguments[6]

    def _prepare_backward(
        self, dy: Array, dh: Array, dc: Array, gradients: Gradients, need_dx: bool, need_state: bool, are_checked: bool
    ) -> Any:
        """Check the arguments, and return those of `SequenceExecutor.backward`."""
        tape = self.tape
        if tape is None:
            raise RuntimeError(checks.NO_TAPE)
        plan = self.plan
        if dy is not None and (type(dy) is not np.ndarray or dy.dtype is not plan.dtype or dy.shape != plan.y_shape):
            dy = checks.validate_shape("dhs", dy, plan.y_shape)
        if dh is not None:
            dh = checks.validate_state("dh", dh, plan.h_shape, plan.dtype)
        if dc is not None:
            dc = checks.validate_state("dc", dc, plan.c_shape, plan.dtype)
        if not are_checked:
            plan.validate_gradients(gradients)
        if not plan.is_small:
            memory.check_available_memory(plan.count_backward_bytes(need_dx), memory.BACKWARD_ADVICE)

        dx = plan.allocate_dx() if need_dx else None
        dh0, dc0 = (plan.allocate_h(), plan.allocate_c()) if need_state else (None, None)
        return tape, plan.flat_weights, (self.x,), (dy,), (dh, dc), (dx,), (dh0, dc0), gradients, False
