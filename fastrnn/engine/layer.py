"""One direction of one layer, bound to a batch: the only caller of the time loop."""

from collections.abc import Generator
from functools import partial
from types import NoneType
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastrnn.engine import memory, threads
from fastrnn.engine.batch import Batch
from fastrnn.engine.description import Options
from fastrnn.engine.observers import Kind, observers, run_observed
from fastrnn.engine.plan import PlanKey, get_layer_plan, make_workload
from fastrnn.engine.schedule import runs_directions_concurrently
from fastrnn.engine.topology import get_topology
from fastrnn.graph.pipeline import CompiledStep
from fastrnn.kernels.scan.loop import scan

Array = np.ndarray | None
Arrays = tuple[Any, ...]  # each an array or None
Fields = tuple[Any, ...]


class KernelCall(NamedTuple):
    """`job` has the fields of `kernels.scan.layout.Job`, and then the `ProgramPlan` that owns the first."""

    layer: "Layer"
    kind: Kind
    job: Fields


# Its consumer runs each call before it asks for the next; see `calls.py`. A forward pass returns its tape.
KernelCalls = Generator[KernelCall, None, Any]


class SequenceExecutor(Protocol):
    """Runs all the steps of some layers. Its methods trust their arguments, and passes may share it from any thread.

    Sequences are (N, T, width), and the inputs among them may have any real type. A state that is read is zero where it
    is None. With several layers, the weights and gradients are sequences of each one's, and states have a first axis.
    """

    kept_bytes: int  # by a forward pass

    def forward(self, weights: Any, xs: Arrays, initial: Arrays, ys: Arrays, final: Arrays) -> Any:
        """Fill those of `ys` and `final` that are given, and return the tape, or None if the options keep none."""

    def backward(self, tape: Any, *arguments: Any) -> None:
        """From the weights, xs, dys and dfinal, fill those of dxs, dinitial and the gradients that are given.

        Then comes `adds_dxs`. If the first of `dinitial` is None, the others must be too.
        """


class DirectedExecutor(SequenceExecutor, Protocol):
    """An executor of one direction. A caller can pair its kernel calls with another's."""

    def iterate_forward(self, weights: Any, xs: Arrays, initial: Arrays, ys: Arrays, final: Arrays) -> KernelCalls: ...
    def iterate_backward(self, tape: Any, *arguments: Any) -> KernelCalls: ...


class Layer:
    """If it `is_one_call` it is a `DirectedExecutor`. Otherwise it gets a span at a time, and sequences cut to match.

    The step's last inputs are the `recurrent_mask` (N, P) and the batch's mask, where there are any.
    """

    def __init__(
        self,
        step: CompiledStep,
        dtype: np.dtype,
        batch: Batch,
        options: Options,
        slot: int = 0,
        is_second_direction: bool = False,
        recurrent_mask: Array = None,
        slots: int = 1,
        is_frozen: bool = False,
    ) -> None:
        self.step, self.dtype, self.batch, self.options, self.slot = step, dtype, batch, options, slot
        self.reverse, self._recurrent_mask = options.reverse != is_second_direction, recurrent_mask
        self.thread_count = options.threads or threads.get_num_threads()
        N, T, thread_limit = batch.N or 1, batch.T or 1, min(self.thread_count, get_topology().cpu_count)
        self.is_concurrent = options.is_paired and runs_directions_concurrently(
            make_workload(step, dtype, N, T), get_topology(), thread_limit
        )
        # The first slot reads the caller's x, and so does the second if it is the other direction.
        self.keeps_inputs = options.keep_input and options.keep_tape and slot == is_second_direction
        self.plan = plan = get_layer_plan(
            PlanKey(
                step,
                dtype,
                N,
                T,
                slots,
                thread_limit // 2 if self.is_concurrent else thread_limit,
                options.bfloat16,
                batch.lengths is None and batch.resets is None,
                is_frozen,
                self.keeps_inputs,
                options.has_probes,
            )
        )
        self.pool = threads.get_pool(plan.schedule.thread_count + self.is_concurrent, options.openmp_library)
        self.is_one_call = plan.is_short and batch.N > 0 and batch.T > 0
        tape_size = plan.tape.get_size(N, T) if options.keep_tape and self.is_one_call else 0
        self.kept_bytes = tape_size * dtype.itemsize  # a `CheckpointedExecutor` sets its own figure
        self._allocate_tape = memory.make_scratch_allocator(tape_size, dtype) if tape_size else NoneType
        self._mask_count = (recurrent_mask is not None) + (batch.mask is not None)
        self._rows = self.reverse, batch.lengths, batch.order, batch.offsets, batch.resets
        self._whole_span = 0, batch.T, *self._rows

    def allocate_state(self) -> Arrays:
        return tuple([memory.allocate_output((self.batch.N, leaf.width), self.dtype) for leaf in self.step.loop.carry])

    def forward(self, weights: Arrays, xs: Arrays, initial: Arrays, ys: Arrays, final: Arrays) -> Array:
        tape = self._allocate_tape()
        self.run_call("forward", self.make_forward_job(self.batch.steps, None, tape, weights, xs, initial, ys, final))
        return tape

    def backward(self, *arguments: Any) -> None:
        self.run_call("backward", self.make_backward_job(self.batch.steps, None, arguments))

    def iterate_forward(self, *arguments: Any) -> KernelCalls:
        tape = self._allocate_tape()
        yield KernelCall(self, "forward", self.make_forward_job(self.batch.steps, None, tape, *arguments))
        return tape

    def iterate_backward(self, *arguments: Any) -> KernelCalls:
        yield KernelCall(self, "backward", self.make_backward_job(self.batch.steps, None, arguments))

    def _convert(self, sequences: Arrays) -> Arrays:
        for sequence in sequences:
            if sequence is not None and sequence.dtype is not self.dtype:
                return tuple([None if item is None else item.astype(self.dtype, copy=False) for item in sequences])
        return sequences

    def _list_masks(self, steps: range) -> list[Array]:
        batch = self.batch
        masks = [] if self._recurrent_mask is None else [batch.repeat_over_steps(self._recurrent_mask, steps)]
        return masks + ([] if batch.mask is None else [batch.slice_steps(batch.mask[..., None], steps)])

    def make_forward_job(
        self,
        steps: range,
        workspace: Array,
        tape: Array,
        weights: Arrays,
        xs: Arrays,
        initial: Arrays,
        ys: Arrays,
        final: Arrays,
    ) -> Fields:
        """A `workspace` that is given must be that of an earlier job for the same program, whose weights it reuses."""
        has_tape, packs = tape is not None, workspace is None
        program = self.plan.forward.get(has_tape) or self.plan.plan_forward(has_tape)
        xs = self._convert((*xs, *self._list_masks(steps)) if self._mask_count else xs)
        span = self._whole_span if steps is self.batch.steps else (steps.start, len(steps), *self._rows)
        workspace = program.allocate_workspace() if packs else workspace
        return (
            program.address,
            span,
            workspace,
            packs,
            tape,
            weights,
            xs,
            initial,
            ys,
            final,
            (),
            (),
            0,
            0,
            None,
            program,
        )

    def make_backward_job(
        self, steps: range, workspace: Array, arguments: Fields, adds_gradients: bool = False
    ) -> Fields:
        """`arguments` are those of `SequenceExecutor.backward`."""
        tape, weights, xs, dys, dfinal, dxs, dinitial, gradients, adds_dxs = arguments
        if self._mask_count:
            xs, dxs = (*xs, *self._list_masks(steps)), dxs + (None,) * self._mask_count
        types, packs = (*map(type, (*dys, *dxs, *gradients, *dinitial)),), workspace is None
        program = self.plan.backward.get(types) or self.plan.plan_backward(types, len(dys), len(gradients))
        for position in program.unreached_gradients:
            gradients[position][...] = 0
        span = self._whole_span if steps is self.batch.steps else (steps.start, len(steps), *self._rows)
        workspace = program.allocate_workspace() if packs else workspace
        xs = () if self.keeps_inputs else self._convert(xs)
        return (
            program.address, span, workspace, packs, tape, weights, xs, dfinal, dxs, dinitial,
            self._convert(dys), gradients, adds_dxs, adds_gradients, None, program,
        )  # fmt: skip

    def run_call(self, kind: Kind, job: Fields) -> None:
        if observers or self.options.has_probes:
            run_observed(partial(scan[self.dtype], self.pool), KernelCall(self, kind, job))
        else:
            scan[self.dtype](self.pool, job)
