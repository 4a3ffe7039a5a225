"""`pytest` runs tests/, and `pytest --benchmark` runs bench/."""

import os
import secrets
from pathlib import Path

BENCH_DIRECTORY = Path(__file__).parent / "bench"
TESTS_DIRECTORY = Path(__file__).parent / "tests"

# Not a conftest of bench/, which can load after pytest-benchmark has already asked about the machine.
pytest_plugins = ["bench.plugin"]


def pytest_addoption(parser):
    group = parser.getgroup("fastrnn")
    group.addoption("--benchmark", action="store_true", help="run the benchmarks instead of the tests")
    group.addoption("--race-seconds", type=float, help="time per row beyond the first three rounds, for every table")
    group.addoption("--race-seed", type=int, default=secrets.randbelow(10**6), help="seed of the random configurations")


def pytest_configure(config):
    # Tests may run in several processes at once, where workers that spin while idle would starve the others.
    # Benchmarks keep the default that users have.
    if not config.getoption("benchmark"):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_report_header(config):
    return f"configuration seed:  {config.getoption('race_seed')}" if config.getoption("benchmark") else None


def _is_selected(path, config):
    return path.is_relative_to(BENCH_DIRECTORY) == config.getoption("benchmark")


def pytest_ignore_collect(collection_path, config):
    # Not even imported: the benchmarks load heavy peers. None leaves the decision to pytest's own rules.
    is_source = (
        collection_path.suffix == ".py" or collection_path.parent == TESTS_DIRECTORY
    )  # a directory loads its conftest
    return True if is_source and not _is_selected(collection_path, config) else None


def pytest_collection_modifyitems(config, items):
    # Files named on the command line are collected regardless.
    config.hook.pytest_deselected(items=[item for item in items if not _is_selected(item.path, config)])
    items[:] = [item for item in items if _is_selected(item.path, config)]
