"""How a pass is divided among threads: a pure function of its sizes, the CPU topology and the thread limit.

Every division within the limit is rated by a cost model, and the one with the fewest predicted cycles is chosen. The
model does not know the limit, so a higher one never predicts a longer time. docs/threads.md states its assumptions.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from fastrnn.codegen.target import CACHE_LINE
from fastrnn.engine.topology import Topology
from fastrnn.kernels.gemm.blocking import KC
from fastrnn.kernels.gemm.product import MR, PANEL_VECTORS
from fastrnn.kernels.rows import ceil_div

FMAS_PER_CYCLE = 2  # whole vectors
STAGE_CYCLES, SHARED_STAGE_CYCLES = 60, 200  # of the calls in one stage of a step
L2_BYTES_PER_CYCLE, L3_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 32, 12, 4  # for one core
MEMORY_SATURATING_THREADS = 8
TRANSFER_BYTES_PER_CYCLE = 3  # from another core's cache
JOIN_CYCLES, JOIN_CYCLES_PER_TASK = 3000, 150  # of one parallel loop
PASS_CYCLES, PASS_CYCLES_PER_THREAD = 20_000, 1500  # of using threads at all: their first cache misses

MIN_BYTES_PER_TASK = 100_000  # of packing or of the gradient reduction
PARTITIONS_PER_GROUP = 4  # at most, so that fast cores can take more of them
MAX_TOTALS_SHARE = 0.005  # of a group's time, for the totals of those partitions


class Workload(NamedTuple):
    """One direction of one layer, for N >= 1 rows and T >= 1 steps, as a cell with gates of H units.

    Their weights have D rows that are multiplied once per chunk, and P rows that are multiplied at each step.
    """

    N: int
    T: int
    D: int
    H: int
    P: int
    gate_count: int
    stage_count: int
    itemsize: int
    lanes: int
    region_fmas: int  # the time of the elementwise work on one vector of units
    serial_fmas: int = 0  # likewise for one row's reductions, which unit partitions cannot share
    is_frozen: bool = False  # forward only, on weights that are packed already

    def get_weight_bytes(self, rows: int, units: int) -> int:
        return rows * self.gate_count * units * self.itemsize

    def get_partition_units(self, unit_partitions: int) -> int:
        """Those of the widest partition. Partitions are whole cache lines, so that threads write to different ones."""
        line = CACHE_LINE // self.itemsize
        return min(self.H, ceil_div(ceil_div(self.H, line), unit_partitions) * line)

    def divides_gates(self, unit_partitions: int) -> bool:
        """Whether each thread multiplies the columns of its own units, rather than one range across the gates."""
        return self.H % self.lanes == 0 and unit_partitions * PANEL_VECTORS * self.lanes <= self.H

    def count_region_fmas(self, units: int) -> int:
        return self.region_fmas * max(1, ceil_div(units, self.lanes)) + self.serial_fmas

    def count_row_fmas(self, units: int) -> int:
        """The vector FMAs of one forward step of one row, for some of the hidden units."""
        return (self.D + self.P) * ceil_div(self.gate_count * units, self.lanes) + self.count_region_fmas(units)


class Schedule(NamedTuple):
    """`kernels/scan/layout.py` explains groups, partitions, blocks and chunks."""

    groups: int
    row_partitions: int  # at least one for each group
    unit_partitions: int
    overlaps: bool  # a second thread follows the backward pass with the gradients of the weights and x
    packing_tasks: int
    reduction_tasks: int
    blocks: int
    chunk: int
    packs_chunk_weights: bool
    packs_step_weights: bool
    own_weights: bool  # each group packs its own copy, to avoid transfers from another core's cache
    keeps_totals: bool  # weight gradients add up in the workspace rather than in the caller's arrays

    @property
    def group_size(self) -> int:
        return self.unit_partitions + self.overlaps

    @property
    def thread_count(self) -> int:
        return max(self.groups * self.group_size, self.packing_tasks, self.reduction_tasks)


class Division(NamedTuple):
    """The choices that the cost model makes. The rest of a schedule follows from them."""

    groups: int = 1
    unit_partitions: int = 1
    overlaps: bool = False


def make_schedule(workload: Workload, topology: Topology, division: Division) -> Schedule:
    N, T, D, H, P = workload[:5]
    groups, unit_partitions, overlaps = division
    units, thread_count = workload.get_partition_units(unit_partitions), groups * unit_partitions
    weight_bytes, thread_weight_bytes = workload.get_weight_bytes(D + P, H), workload.get_weight_bytes(D + P, units)

    if thread_weight_bytes > topology.l2_bytes // 2:  # weights stream in from outside L2, so use them on many rows
        chunk_rows = block_rows = KC
    else:
        chunk_rows = max(8 * MR, min(KC, topology.l2_bytes // 8 // max(1, workload.get_weight_bytes(1, units))))
        block_rows = 8 * MR
    blocks_per_group = ceil_div(N, groups * block_rows)
    if topology.is_hybrid and groups > 1:  # smaller blocks, as long as they fill two tiles
        blocks_per_group = max(blocks_per_group, min(PARTITIONS_PER_GROUP, N // (groups * 2 * MR)))
    blocks = groups * blocks_per_group
    rows = ceil_div(N, blocks)
    # A product adds up KC rows at once, so such a chunk writes each gradient just once: 5% on two Zen 5 cores.
    chunks = 1 if rows * T <= KC else ceil_div(T, max(1, chunk_rows // rows))

    group_cycles = 3 * ceil_div(N, groups) * T * workload.count_row_fmas(units) / FMAS_PER_CYCLE
    extra_totals = int(MAX_TOTALS_SHARE * group_cycles * TRANSFER_BYTES_PER_CYCLE / max(1, thread_weight_bytes))
    row_partitions = groups * (min(blocks_per_group, PARTITIONS_PER_GROUP, 1 + extra_totals) if groups > 1 else 1)
    reduction_tasks = min(thread_count, row_partitions * weight_bytes // MIN_BYTES_PER_TASK)

    # Where rows end inside a vector, using the caller's Wx or dW in place means copying part of all N T rows of sums.
    # Packing Wx and keeping totals copies D + P rows instead.
    copies_rows = N * T > D + P and H % workload.lanes > 0
    return Schedule(
        groups,
        row_partitions,
        unit_partitions,
        overlaps,
        packing_tasks=max(1, min(thread_count, weight_bytes // MIN_BYTES_PER_TASK)),
        reduction_tasks=max(1, reduction_tasks),
        blocks=blocks,
        chunk=ceil_div(T, chunks),
        packs_chunk_weights=workload.is_frozen or chunks * blocks > groups or copies_rows,
        packs_step_weights=workload.is_frozen or T * blocks > groups,
        own_weights=unit_partitions > 1 or (groups > 1 and weight_bytes <= 2 * topology.l2_bytes),
        keeps_totals=chunks * blocks > 1 or copies_rows,
    )


def _predict_join_cycles(task_count: int) -> float:
    return JOIN_CYCLES + JOIN_CYCLES_PER_TASK * task_count if task_count > 1 else 0


def _predict_start_cycles(thread_count: int) -> float:
    return PASS_CYCLES + PASS_CYCLES_PER_THREAD * thread_count if thread_count > 1 else 0


def _get_bandwidth(topology: Topology, thread_bytes: float, total_bytes: float, thread_count: int) -> float:
    """Bytes per cycle for one thread that reads the same data again and again."""
    if thread_bytes <= topology.l2_bytes * 3 // 4:
        return L2_BYTES_PER_CYCLE
    if total_bytes <= topology.l3_bytes * 3 // 4:
        return L3_BYTES_PER_CYCLE
    return MEMORY_BYTES_PER_CYCLE * min(1, MEMORY_SATURATING_THREADS / thread_count)


def predict_cycles(workload: Workload, topology: Topology, schedule: Schedule) -> float:
    """The cost model: the cycles of the busiest thread in a forward and a backward pass."""
    N, T, D, H, P, gate_count, stage_count, itemsize, lanes = workload[:9]
    groups, unit_partitions, thread_count = schedule.groups, schedule.unit_partitions, schedule.thread_count
    units, rows = workload.get_partition_units(unit_partitions), ceil_div(N, schedule.blocks)
    vectors, chunk_rows = ceil_div(gate_count * units, lanes), rows * schedule.chunk
    weight_bytes = workload.get_weight_bytes(D + P, H)
    total_bytes = weight_bytes * (groups if schedule.own_weights else 1)

    def predict_product(M: int, K: int) -> float:
        """M rows with K rows of the thread's weights. Loads and arithmetic overlap, but not completely."""
        thread_bytes = workload.get_weight_bytes(K, units)
        loads = thread_bytes / _get_bandwidth(topology, thread_bytes, total_bytes, thread_count)
        arithmetic = M * K * vectors / FMAS_PER_CYCLE
        return max(arithmetic, loads) + min(arithmetic, loads) / 2

    regions = rows * workload.count_region_fmas(units) / FMAS_PER_CYCLE
    exchange = rows * itemsize * (1 - 1 / unit_partitions) / TRANSFER_BYTES_PER_CYCLE  # for each column
    join = _predict_join_cycles(unit_partitions)
    calls = STAGE_CYCLES if unit_partitions == 1 else SHARED_STAGE_CYCLES
    # Each thread reads all of h forward, and the cotangents of all gates backward.
    step = predict_product(rows, P) + regions + stage_count * (calls + join) + exchange * (P + gate_count * H) / 2
    if gate_count > 1 and not workload.divides_gates(unit_partitions):
        step += (join + exchange * gate_count * units) / 2
    recurrence, inputs = schedule.chunk * step, predict_product(chunk_rows, D) + join
    gradients = 2 * inputs + predict_product(chunk_rows, P) + exchange * schedule.chunk * (2 * D + P)
    chunks = T / schedule.chunk * schedule.blocks / groups
    if workload.is_frozen:
        cycles = chunks * (inputs + recurrence)
    else:
        if schedule.overlaps:
            pipeline = max(recurrence, gradients + chunk_rows * vectors * lanes * itemsize / TRANSFER_BYTES_PER_CYCLE)
            backward = chunks * (pipeline + _predict_join_cycles(2)) + min(recurrence, gradients)
        else:
            backward = chunks * (recurrence + gradients)
        copies = schedule.packs_step_weights * P + schedule.packs_chunk_weights * D  # rows, in each direction
        packing = 2 * workload.get_weight_bytes(copies, units) / L3_BYTES_PER_CYCLE
        packing /= 1 if schedule.own_weights else schedule.packing_tasks
        totals_bytes = schedule.keeps_totals * weight_bytes / schedule.reduction_tasks
        reduction = totals_bytes * (1 / L3_BYTES_PER_CYCLE + (schedule.row_partitions - 1) / TRANSFER_BYTES_PER_CYCLE)
        cycles = chunks * (inputs + recurrence) + backward + packing + reduction
    return cycles + _predict_start_cycles(thread_count)


def _list_useful_counts(total: int, limit: int) -> list[int]:
    """The numbers of partitions up to `limit` at which the largest partition of `total` items gets smaller."""
    return [k for k in range(1, min(total, limit) + 1) if k == 1 or ceil_div(total, k) < ceil_div(total, k - 1)]


def list_divisions(workload: Workload, thread_limit: int) -> Iterator[Division]:
    """Those for a lower limit are a subset."""
    unit_counts = _list_useful_counts(max(1, workload.H // (CACHE_LINE // workload.itemsize)), thread_limit)
    for groups in _list_useful_counts(workload.N, thread_limit):
        yield from (Division(groups, count) for count in unit_counts if groups * count <= thread_limit)
    if thread_limit > 1:
        yield Division(overlaps=True)


@functools.lru_cache(maxsize=1024)
def choose_schedule(workload: Workload, topology: Topology, thread_limit: int) -> Schedule:
    schedules = (make_schedule(workload, topology, division) for division in list_divisions(workload, thread_limit))
    return min(schedules, key=functools.partial(predict_cycles, workload, topology))


def predict_bidirectional_cycles(
    workload: Workload, topology: Topology, thread_limit: int, is_concurrent: bool
) -> float:
    """Side by side, each direction starts half of the threads and has its own dx, and one thread adds up the two."""
    schedule = choose_schedule(workload, topology, thread_limit // 2 if is_concurrent else thread_limit)
    cycles = predict_cycles(workload, topology, schedule)
    if not is_concurrent:
        return 2 * cycles
    dx_bytes = workload.N * workload.T * workload.D * workload.itemsize
    return _predict_start_cycles(2) + cycles + dx_bytes / TRANSFER_BYTES_PER_CYCLE


@functools.lru_cache(maxsize=1024)
def runs_directions_concurrently(workload: Workload, topology: Topology, thread_limit: int) -> bool:
    predict = functools.partial(predict_bidirectional_cycles, workload, topology, thread_limit)
    return thread_limit > 1 and predict(True) < predict(False)
