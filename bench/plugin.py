"""The `run_benchmark` fixture, which also writes pytest-benchmark's records and pytest's summary."""

import warnings
from dataclasses import asdict
from importlib import metadata

import numpy as np
import pytest

from bench.runner import MAX_THREAD_COUNT, run_rounds, wait_until_idle
from bench.tables import Row, describe_machine, format_markdown, group_by_table

ROWS = pytest.StashKey[list[Row]]()
PACKAGES = ("fastrnn", "numpy", "numba", "torch", "jax", "onnxruntime")
# The headline tables and those with close ratios run longer, to average over the load of a shared machine.
ROW_SECONDS = {
    "workloads": 10,
    "programs": 10,
    "modules": 6,
    "threads": 6,
    "float64": 6,
    "pytorch": 3,
    "random": 0.3,
    "user-lstm": 6,
}
DEFAULT_ROW_SECONDS = 1.5


def _measure_idle_peak(dtype):
    from fastrnn.engine.peak import measure_peak  # Plain `pytest` loads this file too.

    wait_until_idle()
    return measure_peak(dtype, MAX_THREAD_COUNT)


@pytest.fixture
def run_benchmark(record, pytestconfig):
    """Call once per test, with lists of `Implementation`. The ratio is the fastest peer over the slowest subject."""

    def run_and_record(table, row, subjects, peers, **details):
        seconds = pytestconfig.getoption("race_seconds")
        if seconds is None:
            seconds = ROW_SECONDS.get(table, DEFAULT_ROW_SECONDS)
        return record(table, row, run_rounds(subjects, peers, seconds), **details)

    return run_and_record


@pytest.fixture
def record(benchmark, pytestconfig):
    """Call once per test, with a list of `Timing`."""

    def record_row(table, row, timings, *, flops=None, dtype=np.float32, **details):
        result = Row(table, row, timings, flops, _measure_idle_peak(np.dtype(dtype)) if flops else None, **details)
        pytestconfig.stash.setdefault(ROWS, []).append(result)

        # Only fastrnn's time becomes the record's statistics, so a slower peer is never reported as a regression.
        # pytest-benchmark has no public way to accept samples timed elsewhere.
        benchmark.group = table
        benchmark.extra_info.update(asdict(result))
        benchmark._mode = "interleaved"
        stats = benchmark._make_stats(iterations=1)
        for sample in result.slowest_fastrnn_timing.samples:
            stats.update(sample)
        return result

    return record_row


@pytest.hookimpl(wrapper=True)
def pytest_benchmark_compare_machine_info():
    # Comparing with a run from another machine or version should warn, not fail.
    with warnings.catch_warnings(action="default"):
        return (yield)


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["versions"] = {
        name: distribution.version for name in PACKAGES for distribution in metadata.distributions(name=name)
    }
    machine_info["threads"] = MAX_THREAD_COUNT
    # The clock varies between runs, and would make every comparison warn of a different machine.
    machine_info["cpu"] = {key: value for key, value in machine_info["cpu"].items() if not key.startswith("hz_")}


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter, config):
    try:
        return (yield)
    finally:  # After pytest-benchmark's own table, which raises when it finds a regression.
        tables = group_by_table(config.stash.get(ROWS, []))
        for table, rows in tables.items():
            terminalreporter.section(table)
            terminalreporter.write_line(format_markdown(rows))
        if tables:
            terminalreporter.write_line("\n" + describe_machine(config._benchmarksession.get_machine_info()))
