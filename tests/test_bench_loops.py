"""The loops of the benchmark for users' cells."""

import numpy as np
import pytest

from bench.loops import on_torch
from bench.loops.problems import LOOP_SIZES, LoopProblem


@pytest.mark.parametrize("name", LOOP_SIZES)
def test_loop_is_fused_in_both_front_ends_and_matches_autograd(name):
    """`check` compares with `scan_vjp`. That and `run_fused_loop` raise for a step that is not fused."""
    problem = LoopProblem.draw(name, N=7, T=9, D=3, H=21).astype(np.float64)
    for run_loop in on_torch.run_eager_loop, on_torch.run_fused_loop:
        problem.check(on_torch.make_pass(problem, run_loop)())
