"""A loop in PyTorch, eagerly and through `fastrnn.torch.scan`. Both get PyTorch's native activations and norm."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

import fastrnn.torch
from bench.implementations.on_torch import limit_threads
from bench.loops.problems import LoopProblem, map_leaves
from bench.loops.steps import load_step
from bench.runner import Implementation, vary_thread_count
from bench.workloads import PEER_TOLERANCE
from fastrnn.numpy.trees import flatten

MAX_EAGER_SECONDS = 0.3  # for each thread count; a call on the stream shape lasts seconds
_LIBRARY = SimpleNamespace(
    tanh=torch.tanh,
    where=torch.where,
    split=lambda a, count, axis: a.chunk(count, axis),
    concatenate=lambda parts, axis: torch.cat(parts, axis),
)
run_fused_loop = partial(fastrnn.torch.scan, strict=True)


def _normalize(a: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.layer_norm(a, a.shape[-1:])


def run_eager_loop(step: Callable[..., Any], carry: Any, xs: Any, length: int | None, reverse: bool) -> Any:
    inputs = [None] * length if length else list(zip(*xs, strict=True) if isinstance(xs, tuple) else xs)
    outputs = []
    for x in reversed(inputs) if reverse else inputs:
        carry, y = step(carry, x)
        outputs.append(y)
    return carry, torch.stack(outputs[::-1] if reverse else outputs)


def make_pass(problem: LoopProblem, run_loop: Callable[..., Any]) -> Callable[[], list[torch.Tensor]]:
    params, carry, xs, dys = map_leaves(torch.from_numpy, problem.arguments)
    leaves = [leaf.requires_grad_() for leaf in flatten((params, carry, xs))[0] if leaf.is_floating_point()]
    step = partial(
        load_step(problem.name, _LIBRARY, sigmoid=torch.sigmoid, relu=torch.relu, normalize=_normalize), params
    )
    options = problem.options

    def run_pass() -> list[torch.Tensor]:
        _, ys = run_loop(step, carry, xs, **options)
        return [ys.detach(), *torch.autograd.grad(ys, leaves, dys)]

    return run_pass


def make_fused_implementation(problem: LoopProblem) -> Implementation:
    return Implementation("fastrnn.torch.scan", make_pass(problem, run_fused_loop), problem.check, limit_threads)


def make_peers(problem: LoopProblem) -> list[Implementation]:
    call, check = make_pass(problem, run_eager_loop), partial(problem.check, tolerance=PEER_TOLERANCE)
    return vary_thread_count(
        Implementation("eager loop", call, check, limit_threads, max_sampled_seconds=MAX_EAGER_SECONDS)
    )
