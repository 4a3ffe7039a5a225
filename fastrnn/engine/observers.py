"""Watching the engine work. With no observer in the list, a call pays for one test of it."""

import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from fastrnn.engine.description import Owner
from fastrnn.graph.pipeline import CompiledStep
from fastrnn.graph.program import Role
from fastrnn.kernels.scan.clock import PHASES
from fastrnn.kernels.scan.layout import Job

Kind = Literal["forward", "recomputation", "backward"]


class Call(NamedTuple):
    """One kernel call: one direction of one layer, over one span."""

    kind: Kind
    owner: Owner | None  # from the pass's options
    slot: int  # layer * directions + direction
    step: CompiledStep
    dtype: np.dtype
    N: int
    T: int
    steps: range
    reverse: bool
    threads: int
    flops: int  # in matrix products
    held_bytes: int  # the tape, checkpoints and workspace of this layer in this pass
    start: float  # on time.perf_counter(); two directions that ran side by side get half of the interval each
    end: float
    phases: dict[str, float]  # seconds in each of `kernels.scan.clock.PHASES`, as the calling thread saw them
    # With `Options.has_probes`, sequences over `steps`. Forward: the activations. Backward: the states' gradients.
    probes: list[np.ndarray]


observers: list[Callable[[Call], None]] = []


def _get_steps(job: Job) -> range:
    return range(job.span[0], job.span[0] + job.span[1])


def _allocate_probes(layer: Any, program: Any, job: Job) -> list[np.ndarray]:
    """The results after those that the job has."""
    sequences = program.linked.program.sequences
    widths = [width for role, position, width in sequences if role == Role.RESULT and position >= len(job.results)]
    return [np.zeros(layer.batch.get_shape(_get_steps(job), width), layer.dtype) for width in widths]


def _describe_call(layer: Any, kind: Kind, program: Any, job: Any, start: float, end: float, probes: Any) -> Call:
    batch, schedule, steps, ticks = layer.batch, layer.plan.schedule, _get_steps(job), job.clock[:-1].tolist()
    phases = {phase: (end - start) * count / max(1, sum(ticks)) for phase, count in zip(PHASES, ticks, strict=True)}
    rows = batch.N * len(steps) if batch.lengths is None else np.clip(batch.lengths - steps.start, 0, len(steps)).sum()
    held_bytes = job.workspace.nbytes + max(layer.kept_bytes, 0 if job.tape is None else job.tape.nbytes)
    thread_count = schedule.groups * schedule.group_size * (1 + layer.is_concurrent)
    return Call(
        kind, layer.options.owner, layer.slot, layer.step, layer.dtype, batch.N, batch.T, steps, layer.reverse,
        thread_count, int(rows) * program.linked.row_flops, held_bytes, start, end, phases, probes,
    )  # fmt: skip


def run_observed(kernel: Callable[..., None], *calls: tuple[Any, Kind, tuple[Any, ...]]) -> None:
    """Run `kernel` on the jobs of some `layer.KernelCall`s, with clocks and probes, and tell the observers."""
    jobs: list[Any] = [Job._make(job[:-1]) for _, _, job in calls]
    probes = [_allocate_probes(layer, fields[-1], job) for (layer, _, fields), job in zip(calls, jobs, strict=True)]
    for k, job in enumerate(jobs):
        jobs[k] = job._replace(results=(*job.results, *probes[k]), clock=np.zeros(len(PHASES) + 1, np.int64))
    start = time.perf_counter()
    kernel(*jobs)
    duration = (time.perf_counter() - start) / len(calls)
    for k, (layer, kind, (*_, program)) in enumerate(calls):
        call = _describe_call(
            layer, kind, program, jobs[k], start + k * duration, start + (k + 1) * duration, probes[k]
        )
        for observer in tuple(observers):
            observer(call)
