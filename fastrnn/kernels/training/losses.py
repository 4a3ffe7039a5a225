"""Losses, each computed together with its gradient while the scores are in cache."""

import math
from typing import NamedTuple

from fastrnn.codegen.activations import exp
from fastrnn.codegen.jit import inline_function, native_function, python_entry_point
from fastrnn.codegen.target import TILE
from fastrnn.codegen.team import Team
from fastrnn.codegen.values import Integers, Matrix, Row
from fastrnn.codegen.vector import get_vector_width, sum_lanes, where
from fastrnn.codegen.view import allocate_on_stack, broadcast, get_lane_mask, lanes, prefetch
from fastrnn.kernels.parallel import parallel_for
from fastrnn.kernels.rows import clear_dense, partition_range
from fastrnn.kernels.training.update import SUM_CHUNK_SIZE, scale_dense

VECTOR_BYTES = TILE.vector_bytes


class SoftmaxArguments(NamedTuple):
    """M dense rows of V scores. `losses` (M,) and `dxs` are overwritten, with zeros in rows of `ignored_label`."""

    M: int
    V: int
    xs: Matrix
    labels: Integers
    ignored_label: int
    weight: float  # of each row in the result
    losses: Row
    dxs: Matrix
    checksum_weights: Row  # (V,)
    checksums: Row  # (M,): receives probabilities @ checksum_weights for each row that is not ignored
    task_count: int


@python_entry_point
def count_labels(M: int, V: int, labels: Integers, ignored_label: int) -> int:
    """The count of labels other than `ignored_label`, or -1 - k if label k is out of range."""
    count = 0
    for k in range(M):
        if labels[k] != ignored_label:
            if not 0 <= labels[k] < V:
                return -1 - k
            count += 1
    return count


@inline_function
def _find_maximum(V: int, x: Row) -> float:
    width, start = get_vector_width(x), 0
    lane_maxima = broadcast(x, -math.inf)
    while start + width <= V:
        values = x[lanes(start, width)]
        lane_maxima = where(values > lane_maxima, values, lane_maxima)
        start += width
    tail_lanes = lanes(start, V - start)
    spilled = allocate_on_stack(x, VECTOR_BYTES)
    spilled[lanes(0, width)] = where(
        get_lane_mask(x, tail_lanes), where(x[tail_lanes] > lane_maxima, x[tail_lanes], lane_maxima), lane_maxima
    )
    maximum = spilled[0]
    for lane in range(1, width):
        maximum = spilled[lane] if spilled[lane] > maximum else maximum
    return maximum


@inline_function
def _exponentiate_row(V: int, y: Row, x: Row, shift: float, next_x: Row, weights: Row) -> tuple[float, float]:
    """y = exp(x - shift). Returns sum(y) and sum(weights y). Prefetches `next_x`, since this loop is compute-bound."""
    width, start, total, weighted = get_vector_width(x), 0, 0.0, broadcast(x, 0.0)
    while start + width <= V:
        sums, stop = broadcast(x, 0.0), min(V, start + SUM_CHUNK_SIZE)
        while start + width <= stop:
            prefetch(next_x[start:])
            y[lanes(start, width)] = values = exp(x[lanes(start, width)] - shift)
            sums += values
            weighted += values * weights[lanes(start, width)]
            start += width
        total += sum_lanes(sums)
    tail_lanes = lanes(start, V - start)
    y[tail_lanes] = values = where(get_lane_mask(x, tail_lanes), exp(x[tail_lanes] - shift), 0.0)
    return total + sum_lanes(values), sum_lanes(weighted + values * weights[tail_lanes])


@native_function
def run_softmax_task(arguments: SoftmaxArguments, task_index: int) -> None:
    first, stop = partition_range(arguments.M, arguments.task_count, task_index)
    for k in range(first, stop):
        x, dx, label = arguments.xs[k], arguments.dxs[k], arguments.labels[k]
        if label == arguments.ignored_label:
            arguments.losses[k] = 0.0
            clear_dense(arguments.V, dx)
        else:
            maximum = _find_maximum(arguments.V, x)
            total, weighted_total = _exponentiate_row(
                arguments.V, dx, x, maximum, arguments.xs[k + 1], arguments.checksum_weights
            )
            arguments.checksums[k] = weighted_total / total
            arguments.losses[k] = math.log(total) - (x[label] - maximum)
            label_gradient = (dx[label] / total - 1) * arguments.weight
            scale_dense(arguments.V, dx, arguments.weight / total)
            dx[label] = label_gradient


@python_entry_point
def compute_softmax_loss(arguments: SoftmaxArguments, team: Team, task: int) -> float:
    """The weighted sum of the rows' cross-entropies."""
    parallel_for(team, task, arguments, arguments.task_count, 1)
    total = 0.0
    for k in range(arguments.M):
        total += arguments.losses[k]
    return total * arguments.weight


@python_entry_point
def compute_distance_loss(count: int, xs: Row, ts: Row, mask: Row, squared: bool, weight: float, dxs: Row) -> float:
    """weight times the sum of (x - t)^2 / 2, or of |x - t|, where the mask is absent or positive. Rows are dense."""
    total, start = 0.0, 0
    while start < count:
        j = lanes(start, min(count - start, get_vector_width(xs)))
        error = xs[j] - ts[j]
        if mask.is_present:
            error = where(mask[j] > 0.0, error, 0.0)
        if squared:
            total += sum_lanes(0.5 * error * error)
            dxs[j] = weight * error
        else:
            total += sum_lanes(abs(error))
            dxs[j] = where(error > 0.0, weight, where(error < 0.0, -weight, error))
        start += get_vector_width(xs)
    return total * weight
