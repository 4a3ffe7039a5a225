"""A scan as a Python loop, for a step that cannot be compiled."""

from typing import Any

import numpy as np

from fastrnn.numpy import trees
from fastrnn.numpy.arguments import ScanArguments, is_float
from fastrnn.numpy.tracing import Step, unpack_step_result


def _select_rows(flags: np.ndarray, chosen: Any, other: np.ndarray, row_count: int | None) -> np.ndarray:
    """An array without a batch axis, such as a step counter, takes `chosen` only if all rows do."""
    if row_count is None or other.shape[:1] != (row_count,):
        return np.where(flags.all(), chosen, other)
    return np.where(flags.reshape(-1, *[1] * (other.ndim - 1)), chosen, other)


def run_plain_loop(step: Step, params: Any, arguments: ScanArguments) -> tuple[Any, Any]:
    """It has the results of the compiled loop. If there are no steps, the outputs are None."""
    options, (_, carry_structure, x_structure), N = arguments.options, arguments.structures, arguments.row_count

    def copy_result(value: Any) -> np.ndarray:
        return np.array(value, arguments.dtype if is_float(value) else None)

    carry, ys, y_structure = [*map(copy_result, arguments.carry)], None, None
    cleared, xs = arguments.find_cleared_steps(), [x.swapaxes(0, int(options.batch_first)) for x in arguments.xs]
    for t in reversed(range(arguments.T)) if options.reverse else range(arguments.T):
        is_idle = None if arguments.lengths is None else t >= arguments.lengths
        if arguments.mask is not None:
            is_idle = ~arguments.mask[:, t] if is_idle is None else is_idle | ~arguments.mask[:, t]
        if cleared is not None:
            carry = [_select_rows(cleared[t], old.dtype.type(0), old, N) for old in carry]
        previous = carry
        x = [x[t] if is_idle is None else _select_rows(is_idle, x.dtype.type(0), x[t], N) for x in xs]
        new_carry, y = unpack_step_result(
            step(params, trees.unflatten(carry_structure, map(np.copy, carry)), trees.unflatten(x_structure, x))
        )
        carry = [*map(copy_result, trees.flatten_like("the step's carry", new_carry, carry_structure))]
        if ys is None:
            leaves, y_structure = trees.flatten(y)
            steps = () if options.last_only else (arguments.T,)
            ys = [np.zeros(steps + leaf.shape, leaf.dtype) for leaf in map(copy_result, leaves)]
        for stored, leaf in zip(ys, map(copy_result, trees.flatten_like("the step's y", y, y_structure)), strict=True):
            target = stored if options.last_only else stored[t, ...]
            np.copyto(target, leaf if is_idle is None else _select_rows(is_idle, target, leaf, N))
        if is_idle is not None:
            carry = [_select_rows(is_idle, old, new, N) for old, new in zip(previous, carry, strict=True)]
    if ys and options.batch_first and not options.last_only:
        ys = [y.swapaxes(0, 1) for y in ys]
    return trees.unflatten(carry_structure, carry), trees.unflatten(y_structure, ys or ())
