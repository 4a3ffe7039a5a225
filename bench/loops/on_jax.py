"""A loop under a jitted `jax.lax.scan`: as written, and in its fastest variant."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from bench.implementations.on_jax import get_device
from bench.loops.problems import LoopProblem
from bench.loops.steps import load_step
from bench.runner import MAX_THREAD_COUNT, Implementation, list_thread_counts, measure_seconds
from bench.workloads import PEER_TOLERANCE

PLAIN_NAME = "plain lax.scan"
UNROLL_FACTORS = (2, 4, 8)
TRIAL_COUNT = 2
_enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64  # for JAX 0.4.31


class Variant(NamedTuple):
    threads: int
    is_hoisted: bool = False
    unroll: int = 1


class _HoistedWeight:
    """Replaces W in a step whose x has width 0, so that `x @ W` and `concatenate([x, h]) @ W` use `product`."""

    def __init__(self, product: jax.Array, recurrent_rows: jax.Array) -> None:
        self.product, self.recurrent_rows = product, recurrent_rows

    def __rmatmul__(self, h: jax.Array) -> jax.Array:
        return self.product + h @ self.recurrent_rows if h.shape[-1] else self.product


def enable_compilation_cache(directory: Path) -> None:
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _compute_outputs(problem: LoopProblem, variant: Variant, params: Any, carry: Any, xs: Any) -> jax.Array:
    step = load_step(problem.name, jnp, sigmoid=jax.nn.sigmoid, relu=jax.nn.relu)
    scan = partial(jax.lax.scan, unroll=variant.unroll, **problem.options)
    if not variant.is_hoisted:
        return scan(partial(step, params), carry, xs)[1]

    x, *masks = xs if isinstance(xs, tuple) else (xs,)
    _, N, D = x.shape
    recurrent_rows = {index: params[index][D:] for index in problem.input_weight_indices}

    def run_hoisted_step(carry: Any, inputs: Any) -> Any:
        (products, masks), empty_x = inputs, jnp.zeros((N, 0), x.dtype)
        weights = list(params)
        for index, product in products.items():
            weights[index] = _HoistedWeight(product, recurrent_rows[index])
        return step(weights, carry, (empty_x, *masks) if masks else empty_x)

    return scan(run_hoisted_step, carry, ({index: x @ params[index][:D] for index in recurrent_rows}, masks))[1]


def compile_pass(problem: LoopProblem, variant: Variant) -> Callable[[], Any]:
    def run_pass(params: Any, carry: Any, xs: Any, dys: jax.Array) -> list[jax.Array]:
        ys, vjp = jax.vjp(partial(_compute_outputs, problem, variant), params, carry, xs)
        return [ys, *(leaf for leaf in jax.tree.leaves(vjp(dys)) if leaf.dtype != jax.dtypes.float0)]

    # XLA partitions loops for its client's thread count. The cache key has the function's name but not that count.
    run_pass.__name__ += f"_{variant.threads}"
    with _enable_x64(problem.dys.dtype == np.float64):
        arguments = jax.device_put(problem.arguments, get_device(variant.threads))
        compiled = jax.jit(run_pass).lower(*arguments).compile()

    def call() -> list[jax.Array]:
        results = compiled(*arguments)
        results[0].block_until_ready()  # One program's outputs are ready together.
        return results

    return _enable_x64(True)(call) if problem.dys.dtype == np.float64 else call


def make_peers(problem: LoopProblem) -> list[Implementation]:
    """The plain scan and the fastest variant. Trials choose hoisting and threads first, then `unroll`."""
    calls: dict[Variant, Callable[[], Any]] = {}
    seconds: dict[Variant, float] = {}

    def run_trials(variants: list[Variant]) -> None:
        with ThreadPoolExecutor(MAX_THREAD_COUNT) as pool:
            calls.update(zip(variants, pool.map(partial(compile_pass, problem), variants), strict=True))
        for variant in variants * TRIAL_COUNT:
            seconds[variant] = min(seconds.get(variant, np.inf), measure_seconds(calls[variant]))

    def select_fastest(name: str, variants: Iterable[Variant]) -> Implementation:
        variant = min(variants, key=seconds.__getitem__)
        return Implementation(
            name, calls[variant], partial(problem.check, tolerance=PEER_TOLERANCE), threads=variant.threads
        )

    plain_variants = [Variant(threads) for threads in list_thread_counts()]
    for variant in plain_variants:
        get_device(variant.threads)  # It sets environment variables, so it cannot run in the pool.
    hoisted_variants = [variant._replace(is_hoisted=True) for variant in plain_variants if problem.input_weight_indices]
    run_trials(plain_variants + hoisted_variants)
    fastest = min(seconds, key=seconds.__getitem__)
    run_trials([fastest._replace(unroll=unroll) for unroll in UNROLL_FACTORS])
    return [select_fastest("best lax.scan", seconds), select_fastest(PLAIN_NAME, plain_variants)]
