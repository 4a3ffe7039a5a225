"""The fresh process of `sweep.measure`. It takes a case as JSON and a number of seconds, and prints JSON."""

import json
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from fastrnn.cells import TORCH_CELLS
from fastrnn.engine import ExecutionPlan, Options, Pass, Weights, memory, threads
from fastrnn.profiling.sweep import CELLS, Case
from fastrnn.profiling.timing import PHASES, profile

WARM_UP_STEPS = 8
SAMPLE_SECONDS = 0.002
PROFILED_PASSES = 9
# PyTorch 2.13 held up to this much for each step of a layer: values per row and unit, and bytes of autograd nodes.
TORCH_VALUES, TORCH_NODE_BYTES = 17, 20_000

Layers = list[tuple[np.ndarray, ...]]  # Wx, Wh, bx and bh of each
# From time-first x and the gradient of the output, to the output and dx.
Run = Callable[[np.ndarray, np.ndarray], tuple[Any, np.ndarray]]


def draw_weights(case: Case, rng: np.random.Generator) -> Layers:
    """Gated cells get a long memory. Ordinary weights would let the gradient underflow within a few hundred steps."""
    gates, H = TORCH_CELLS[CELLS[case.cell]].gates, case.H
    columns = len(gates) * H
    layers: Layers = []
    for D in [case.D] + [H] * (case.layers - 1):
        shapes = (D, columns), (H, columns), (columns,), (columns,)
        Wx, Wh, bx, bh = ((rng.uniform(-1, 1, shape) / np.sqrt(H)).astype(case.dtype) for shape in shapes)
        bx += np.repeat([{"f": 12, "i": -12, "z": 12}.get(gate, 0) for gate in gates], H)
        layers.append((Wx, Wh, bx, bh))
    return layers


def draw_data(case: Case, rng: np.random.Generator) -> list[np.ndarray]:
    """x and the output's gradient. Drawn as float32 in either type, so that a float64 run can check a float32 one."""
    shapes = (case.T, case.N, case.D), (1 if case.last_only else case.T, case.N, case.H)
    return [rng.standard_normal(shape, np.float32).astype(case.dtype, copy=False) for shape in shapes]


def make_fastrnn_pass(case: Case, weights: Layers) -> Run:
    threads.set_num_threads(case.threads)
    memory.set_memory_budget(case.budget)
    cell, options = TORCH_CELLS[CELLS[case.cell]], Options(last_only=case.last_only, time_first=True)
    stack = [[Weights(*layer)] for layer in weights]
    gradients = [Weights(*map(np.empty_like, layer)) for layer in weights]
    # A pass that recomputes also runs the code for inference, whose compilation must not count as its memory.
    example = np.zeros((1, WARM_UP_STEPS, case.D), case.dtype)
    Pass().forward(ExecutionPlan(cell, stack, example, options._replace(keep_tape=False)), example, None, None)

    def run(x: np.ndarray, dy: np.ndarray) -> tuple[Any, np.ndarray]:
        tape, x = Pass(), x.swapaxes(0, 1)
        y, h, _ = tape.forward(ExecutionPlan(cell, stack, x, options), x, None, None)
        dh = np.zeros_like(h)
        dh[-1] = dy[-1] * case.last_only
        dx, _, _ = tape.backward(None if y is None else dy.swapaxes(0, 1), dh, None, gradients)
        assert dx is not None
        return (y, tape), dx.swapaxes(0, 1)

    return run


def make_pytorch_pass(case: Case, weights: Layers) -> Run:
    import torch

    torch.set_num_threads(case.threads)
    module = getattr(torch.nn, case.cell.upper())(case.D, case.H, case.layers, dtype=getattr(torch, case.dtype))
    for parameter, array in zip(module.parameters(), (array for layer in weights for array in layer), strict=True):
        parameter.detach().numpy()[...] = array.T

    def run(x: np.ndarray, dy: np.ndarray) -> tuple[Any, np.ndarray]:
        leaf = torch.from_numpy(x).requires_grad_()
        y, _ = module(leaf)
        dx, *_ = torch.autograd.grad(y[-len(dy) :], (leaf, *module.parameters()), torch.from_numpy(dy))
        return y, dx.numpy()

    return run


def check_case_memory(case: Case) -> None:
    """Raise MemoryError before the data are allocated. PyTorch has no such check, and the system would kill it."""
    itemsize = np.dtype(case.dtype).itemsize
    step_bytes = 2 * case.N * (case.D + (not case.last_only) * case.H) * itemsize
    if case.library == "PyTorch":
        fused = (case.cell, case.dtype) == ("lstm", "float32")
        step_bytes += case.layers * (TORCH_VALUES * case.N * case.H * itemsize + (not fused) * TORCH_NODE_BYTES)
    weight_bytes = 4 * 4 * case.H * (case.D + 2 * case.H * case.layers) * itemsize  # with gradients and packed copies
    memory.check_available_memory(case.T * step_bytes + weight_bytes, "use fewer rows, steps or units")


def measure_time_and_memory(call: Callable[[], Any]) -> tuple[Any, float, int]:
    """Return the call's result, its duration in seconds, and the peak growth of the resident set in bytes."""
    if hasattr(psutil, "heap_trim"):  # absent on Linux without glibc
        psutil.heap_trim()  # or the call would reuse, unmeasured, memory that imports and compilation freed
    process, done = psutil.Process(), threading.Event()
    peak = before = process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not done.wait(SAMPLE_SECONDS):
            peak = max(peak, process.memory_info().rss)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    done.set()
    sampler.join()
    return result, seconds, max(peak, process.memory_info().rss) - before


def measure_phase_seconds(call: Callable[[], Any], passes: int) -> dict[str, float]:
    """Medians, because in a short pass a single wait for a core would exceed every phase."""
    profiles = []
    for _ in range(passes):
        with profile() as p:
            call()
        profiles.append(p.layers)
    return {
        phase: statistics.median(sum(layer.phases[phase] for layer in layers) for layers in profiles)
        for phase in PHASES
    }


def measure(case: Case, seconds: float) -> dict[str, Any]:
    check_case_memory(case)
    rng = np.random.default_rng(0)
    weights = draw_weights(case, rng)
    run = (make_pytorch_pass if case.library == "PyTorch" else make_fastrnn_pass)(case, weights)
    x, dy = draw_data(case, rng)
    run(x[:WARM_UP_STEPS, :1], dy[:WARM_UP_STEPS, :1])  # loads the code, and frees almost no memory for reuse
    if case.threads > 1 and case.library == "fastrnn":
        threads.get_pool(threads.get_num_threads())

    (y, dx), first, peak_bytes = measure_time_and_memory(lambda: run(x, dy))
    first_dx = dx[0, 0].tolist()
    del y, dx
    # The sampler shares the cores with the first pass, so its time is used only if a repeat would take too long.
    samples: list[float] = []
    while first < 20 * seconds and sum(samples) < seconds:
        start = time.perf_counter()
        run(x, dy)
        samples.append(time.perf_counter() - start)

    passes = min(max(len(samples) // 2, 1), PROFILED_PASSES)
    phases = measure_phase_seconds(lambda: run(x, dy), passes) if case.library == "fastrnn" else {}
    return {
        "seconds": statistics.median(samples or [first]),
        "peak_bytes": peak_bytes,
        "flops": 6 * case.N * case.T * sum(matrix.size for layer in weights for matrix in layer[:2]),
        "phases": phases,
        "first_dx": first_dx,
    }


def exit_when_stdin_closes() -> None:
    """The parent holds the other end of stdin, which the system closes however the parent ends."""
    pipe = os.dup(0)
    with open(os.devnull) as null:  # on Windows, a pending read on stdin itself blocks the loading of libraries
        os.dup2(null.fileno(), 0)

    def wait_and_exit() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def main(case: str, seconds: str) -> None:
    exit_when_stdin_closes()
    try:
        result = measure(Case(**json.loads(case)), float(seconds))
    except MemoryError as error:
        result = {"memory_error": str(error)}
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
