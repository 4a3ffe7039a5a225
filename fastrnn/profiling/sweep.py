"""Measuring one forward and backward pass in a fresh process, where it cannot reuse previously freed memory."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fastrnn.engine.memory import DEFAULT_BUDGET
from fastrnn.profiling.text import format_duration, format_size, format_table
from fastrnn.profiling.timing import format_phase_table, get_peak_gflops

CELLS = {
    "lstm": "LSTM",
    "gru": "GRU",
    "rnn": "RNN_TANH",
}  # PyTorch's forms, so that both libraries compute the same function


@dataclass(frozen=True)
class Case:
    """A pass that computes the gradients of the input and all weights. `library` is "fastrnn" or "PyTorch"."""

    cell: str
    N: int
    T: int
    D: int
    H: int
    layers: int = 1
    last_only: bool = False
    dtype: str = "float32"
    threads: int = 1
    budget: int = DEFAULT_BUDGET
    library: str = "fastrnn"

    @property
    def title(self) -> str:
        """A description of every field except T, the budget and the library."""
        stack = f"{self.layers} layers of " if self.layers > 1 else ""
        output = "last-step output" if self.last_only else "output at every step"
        sizes = f"N {self.N}, D {self.D}, H {self.H}"
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{stack}{self.cell.upper()}, {sizes}, {self.dtype}, {output}, {threads}"


@dataclass(frozen=True)
class Measurement:
    case: Case
    seconds: float  # the median of the passes
    peak_bytes: int  # growth of the resident set during the first pass, output and input gradient included
    flops: int  # in matrix products, without recomputation
    machine_gflops: float
    phases: dict[str, float]  # seconds in one pass; empty for PyTorch
    first_dx: list[float]  # the gradient of the first row's first input, to check one run against another

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9

    def as_json(self) -> dict[str, Any]:
        derived = {"seconds_per_step": self.seconds / self.case.T, "gflops": self.gflops}
        return asdict(self) | derived | {"share_of_peak": self.gflops / self.machine_gflops}


def measure(case: Case, seconds: float = 0.5) -> Measurement:
    """Repeat the pass for about `seconds`, and at least once. Raise MemoryError if it does not fit."""
    command = [sys.executable, "-P", "-m", "fastrnn.profiling.worker", json.dumps(asdict(case)), str(seconds)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    read_end, write_end = os.pipe()  # the worker exits when `write_end` closes, even if this process is killed
    with open(read_end, "rb") as stdin, open(write_end, "wb"):
        child = subprocess.run(command, env=environment, stdin=stdin, capture_output=True, text=True, errors="replace")
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or "perhaps the system ran out of memory"
        raise ChildProcessError(f"{case.library} ended with status {child.returncode} at T = {case.T:,}: {reason}")
    result = json.loads(child.stdout.splitlines()[-1])
    if "memory_error" in result:
        raise MemoryError(result["memory_error"])
    return Measurement(case, machine_gflops=get_peak_gflops(np.dtype(case.dtype), case.threads), **result)


def describe(measurements: Sequence[Measurement]) -> str:
    """A title, the table of speed and memory, and that of fastrnn's phases."""
    rows = [
        [
            measurement.case.library,
            f"{measurement.case.T:,}",
            format_duration(measurement.seconds),
            format_duration(measurement.seconds / measurement.case.T),
            f"{measurement.gflops:.1f}",
            f"{measurement.gflops / measurement.machine_gflops:.0%}",
            format_size(measurement.peak_bytes),
        ]
        for measurement in measurements
    ]
    first = measurements[0]
    return "\n\n".join(
        [
            f"{first.case.title}. This machine's peak is {first.machine_gflops:.0f} GFLOP/s.",
            format_table(["library", "T", "time", "per step", "GFLOP/s", "of peak", "peak memory"], rows),
            format_phase_table(
                "T",
                [(f"{measurement.case.T:,}", measurement.phases) for measurement in measurements if measurement.phases],
            ),
        ]
    )
