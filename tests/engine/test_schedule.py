"""Schedules for 4 to 64 threads: their predicted times, and their results on this machine's fewer cores."""

import contextlib
import dataclasses
import itertools
from unittest import mock

import numpy as np
import pytest

from fastrnn.engine import Options, Stream, plan
from fastrnn.engine.observers import observers
from fastrnn.engine.schedule import (
    MIN_BYTES_PER_TASK,
    Division,
    Workload,
    choose_schedule,
    make_schedule,
    predict_bidirectional_cycles,
    predict_cycles,
    runs_directions_concurrently,
)
from fastrnn.engine.topology import Topology
from tests import processes
from tests.configurations import (
    CELLS,
    DTYPES,
    Configuration,
    check_configuration,
    clear_plans,
    draw_configuration,
    draw_weights,
    run_configuration,
)

MIB = 1 << 20
SERVER = Topology(cpu_count=64, core_count=64, l2_bytes=MIB, l3_bytes=64 * MIB, is_hybrid=False)
TOPOLOGIES = SERVER, SERVER._replace(l2_bytes=MIB // 4, l3_bytes=8 * MIB), SERVER._replace(is_hybrid=True)


def make_lstm_workload(N, T, D, H):
    return Workload(N, T, D, H, H, gate_count=4, stage_count=1, itemsize=4, lanes=16, region_fmas=80)


def draw_workload(seed):
    rng = np.random.default_rng(seed)
    N, T, D, H = (int(np.exp(rng.uniform(0, np.log(limit)))) for limit in (512, 2000, 1024, 2048))
    gate_count, stage_count, P = [(1, 1, H), (3, 2, H), (4, 1, H), (4, 2, max(1, H // 3))][seed % 4]
    itemsize = int(rng.choice([4, 8]))
    serial_fmas, is_frozen = H * (rng.random() < 0.1), bool(rng.random() < 0.1)
    lanes = int(rng.choice([16, 32, 64])) // itemsize
    return Workload(
        N, T, D, H, P, gate_count, stage_count, itemsize, lanes, 16 * (gate_count + 1), serial_fmas, is_frozen
    )


def predict_best_cycles(workload, thread_limit, topology=SERVER):
    return predict_cycles(workload, topology, choose_schedule(workload, topology, thread_limit))


@pytest.mark.parametrize("seed", range(60))
def test_more_threads_never_predict_a_longer_time(seed):
    workload, topology = draw_workload(seed), TOPOLOGIES[seed % 3]
    cycles = [predict_best_cycles(workload, limit, topology) for limit in range(1, 65)]
    assert cycles == sorted(cycles, reverse=True)
    choices = [(limit, runs_directions_concurrently(workload, topology, limit)) for limit in range(1, 65)]
    cycles = [predict_bidirectional_cycles(workload, topology, *choice) for choice in choices]
    assert cycles == sorted(cycles, reverse=True)


@pytest.mark.parametrize("limit", [2, 8, 64])
def test_the_directions_of_one_row_run_concurrently(limit):
    assert runs_directions_concurrently(make_lstm_workload(1, 2000, 8, 32), SERVER, limit)


@pytest.mark.parametrize("limit", [1, 2, 4, 7, 16, 64])
def test_schedules_fit_the_sizes_and_the_thread_limit(limit):
    for seed in range(150):
        workload = draw_workload(seed)
        schedule = choose_schedule(workload, TOPOLOGIES[seed % 3], limit)
        assert schedule.thread_count <= limit
        assert 1 <= schedule.groups <= schedule.row_partitions <= schedule.blocks <= workload.N
        assert 1 <= schedule.chunk <= workload.T
        assert schedule.unit_partitions == 1 or schedule.own_weights


@pytest.mark.parametrize(("sizes", "limit", "speedup"), [((20, 25, 1, 100), 8, 3), ((20, 35, 200, 200), 16, 6)])
def test_a_small_batch_runs_its_activations_in_parallel(sizes, limit, speedup):
    workload = make_lstm_workload(*sizes)
    schedule = choose_schedule(workload, SERVER, limit)
    assert schedule.groups * schedule.unit_partitions > limit // 2
    assert predict_best_cycles(workload, 1) > speedup * predict_best_cycles(workload, limit)


@pytest.mark.parametrize("N", [1, 8, 64])
def test_wide_weights_are_partitioned_until_they_fit_in_l2(N):
    workload = make_lstm_workload(N, 100, 512, 512)
    units = workload.get_partition_units(choose_schedule(workload, SERVER, 32).unit_partitions)
    assert workload.get_weight_bytes(workload.P, units) <= SERVER.l2_bytes


def test_a_tiny_pass_uses_one_thread():
    assert choose_schedule(make_lstm_workload(8, 10, 1, 20), SERVER, 64).thread_count == 1


def test_fast_cores_can_take_more_row_partitions():
    schedule = choose_schedule(make_lstm_workload(256, 365, 31, 128), SERVER._replace(is_hybrid=True), 8)
    assert schedule.row_partitions >= 2 * schedule.groups


def test_the_reduction_is_sized_by_the_bytes_of_all_totals():
    workload = make_lstm_workload(512, 500, 8, 64)
    schedule = choose_schedule(workload, SERVER, 32)
    weight_bytes = workload.get_weight_bytes(workload.D + workload.P, workload.H)
    assert weight_bytes < MIN_BYTES_PER_TASK
    assert schedule.reduction_tasks == min(32, schedule.row_partitions * weight_bytes // MIN_BYTES_PER_TASK) > 16


def test_scheduling_compiles_nothing_and_starts_no_thread():
    script = """
        import psutil
        from fastrnn.engine.schedule import choose_schedule
        from fastrnn.codegen.jit import build_listeners
        from tests.engine.test_schedule import SERVER, make_lstm_workload
        build_listeners.append(print)
        thread_count = psutil.Process().num_threads()
        assert choose_schedule(make_lstm_workload(64, 100, 512, 512), SERVER, 64).thread_count > 32
        assert psutil.Process().num_threads() == thread_count
    """
    assert processes.run(script) == ""


@pytest.mark.parametrize(("threads", "cell"), list(itertools.product([4, 8, 16, 64], CELLS)))
@pytest.mark.parametrize(("N", "T", "D", "H"), [(20, 25, 3, 100), (3, 40, 120, 300), (130, 30, 9, 70)])
def test_the_chosen_schedules_give_the_reference_results_oversubscribed(threads, cell, N, T, D, H):
    P = H // 2 if cell == "projected_lstm" else 0
    with mock.patch.object(plan, "StoredRecord", wraps=plan.StoredRecord) as stored_plans:
        assert check_configuration(Configuration(cell, DTYPES[1], N, T, D, H, P, threads=threads))
    assert stored_plans.call_args.args[0].thread_count > 1


@pytest.mark.parametrize("first_seed", range(0, 120, 30))
def test_random_schedules_of_up_to_64_threads_with_every_option(first_seed):
    for seed in range(first_seed, first_seed + 30):
        config = dataclasses.replace(draw_configuration(seed), dtype=DTYPES[1], threads=4 << seed % 5, schedule=True)
        assert check_configuration(
            dataclasses.replace(config, H=config.H + 8 * (seed % 9), P=config.P and config.P + 20)
        )


@contextlib.contextmanager
def force_division(division):
    clear_plans()
    try:
        with mock.patch.object(plan, "choose_schedule", lambda *sizes: make_schedule(*sizes[:2], division)):
            yield
    finally:
        clear_plans()


def record_probes(config, division):
    probes = {}

    def observe(call):
        probes.update({(call.kind, call.slot, index): probe for index, probe in enumerate(call.probes)})

    observers.append(observe)
    try:
        with force_division(division):
            return run_configuration(config, has_probes=True)[0] | probes
    finally:
        observers.remove(observe)


@pytest.mark.parametrize("cell", CELLS)
def test_probes_and_streams_do_not_depend_on_the_division(cell):
    P, rng = 27 * (cell == "projected_lstm"), np.random.default_rng(0)
    config = Configuration(cell, DTYPES[1], 7, 6, 5, 37, P, rows="lengths", directions=2, threads=6)
    weights, xs = draw_weights(rng, cell, 5, 37, P, DTYPES[1]), rng.standard_normal((6, 7, 5))
    results = []
    for division in Division(), Division(groups=2, unit_partitions=3):
        probes = record_probes(config, division)
        assert {("forward", 1, 0), ("backward", 1, 0)} <= probes.keys()
        with force_division(division):
            stream = Stream(CELLS[cell], weights, Options(threads=2))
            results.append(probes | {"stream": np.array([stream.step(x) for x in xs])})
    expected, actual = results
    for key in (key for key, value in expected.items() if value is not None):
        np.testing.assert_allclose(actual[key], expected[key], atol=1e-10)
