"""`fastrnn.scan` and `fastrnn.scan_vjp`."""

import warnings
from collections.abc import Callable
from typing import Any

from fastrnn.engine import Owner
from fastrnn.numpy import trees
from fastrnn.numpy.arguments import ScanArguments, ScanOptions
from fastrnn.numpy.compiled_loop import CompiledScan
from fastrnn.numpy.plain_loop import run_plain_loop
from fastrnn.numpy.primitives import UnsupportedStepError
from fastrnn.numpy.tracing import Step


def scan(
    step: Step, params: Any, carry: Any, xs: Any = None, *, strict: bool = False, **options: Any
) -> tuple[Any, Any]:
    """Run `carry, y = step(params, carry, x)` for each x along the first axis of `xs`, and return (carry, ys).

    Each argument may be an array, None, or nested tuples, lists and dicts of them. The carry, x and y have the batch as
    their first axis, or all have none. The pass computes in float32, or in float64 if any of the arrays is float64.

    A step that cannot be compiled runs as a plain loop, with a RuntimeWarning that gives the reason and the line.

    Args:
        strict: raise `UnsupportedStepError` instead.
        length: the number of steps, if there are no `xs`. The step then gets None for x.
        reverse: run from the last step to the first. The outputs stay in the order of `xs`.
        batch_first: `xs`, `resets`, `mask` and ys are (N, T, ...).
        lengths: (N,) integers. Past its length a row is not read, outputs zeros and keeps its carry.
        resets: (T, N) flags. The carry is zeroed between a marked step and the one before it.
        mask: (T, N) flags. Where it is false, a row is not read, outputs zeros and keeps its carry.
        last_only: return only each row's last y, without a time axis. The others are never stored.
        bfloat16: round the operands of matrix products to bfloat16, where the CPU has instructions for that.
        threads: the most threads to use, in place of `fastrnn.set_num_threads`.

    >>> import numpy as np
    >>> scan(lambda decay, h, x: (decay * h + x,) * 2, 0.5, np.zeros(1), np.ones((3, 1)))[1].ravel()
    array([1.  , 1.5 , 1.75])
    """
    return run_scan(step, ScanArguments(params, carry, xs, ScanOptions(**options)), strict)


def run_scan(step: Step, arguments: ScanArguments, strict: bool = False, owner: Owner | None = None) -> tuple[Any, Any]:
    try:
        return CompiledScan(step, arguments, False, owner).forward(arguments)
    except UnsupportedStepError as error:
        if strict:
            raise
        reason = str(error)
    results = run_plain_loop(step, trees.unflatten(arguments.structures[0], arguments.params), arguments)
    warnings.warn(f"the step ran as a plain loop: {reason}", RuntimeWarning, stacklevel=3)
    return results


def scan_vjp(
    step: Step, params: Any, carry: Any, xs: Any = None, **options: Any
) -> tuple[tuple[Any, Any], Callable[..., tuple[Any, Any, Any]]]:
    """As `scan`, and return ((carry, ys), vjp). It raises `UnsupportedStepError` if the step cannot be compiled.

    `vjp(dcarry, dys)` takes the gradients of the results, where None stands for zeros, and returns (dparams, dcarry,
    dxs). It may be repeated. A leaf that holds no floats gets None, and so do all of `xs` with `need_dx=False`.
    It reads `params` again, so update them only afterwards.

    >>> import numpy as np
    >>> (total, _), vjp = scan_vjp(lambda w, h, x: (h + w * x, None), 2.0, 0.0, np.array([1.0, 2.0, 4.0]))
    >>> float(total), float(vjp(1.0, None)[0])
    (14.0, 7.0)
    """
    arguments = ScanArguments(params, carry, xs, ScanOptions(**options))
    compiled = CompiledScan(step, arguments, keeps_tape=True)
    return compiled.forward(arguments), compiled.backward
