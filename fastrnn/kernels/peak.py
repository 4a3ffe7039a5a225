"""A loop of nothing but independent FMAs."""

from typing import NamedTuple

from fastrnn.codegen.jit import native_function, python_entry_point
from fastrnn.codegen.team import Team
from fastrnn.codegen.tile import run_register_fmas
from fastrnn.codegen.values import View3D
from fastrnn.kernels.parallel import parallel_for


class PeakJob(NamedTuple):
    rounds: int
    values: View3D  # [task, accumulator, lane], read and written so that the loop cannot be optimised away


@native_function
def run_peak_task(job: PeakJob, task_index: int) -> None:
    run_register_fmas(job.rounds, job.values[task_index])


@python_entry_point
def run_peak(job: PeakJob, team: Team, task: int, task_count: int) -> None:
    parallel_for(team, task, job, task_count, 1)
