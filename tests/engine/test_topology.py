"""Counting CPUs and reading limits, from mock sysfs and cgroup files."""

import math

import pytest

from fastrnn.engine import cgroups, threads
from fastrnn.engine.topology import Topology, read_linux_topology


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def write_cgroups(root, membership, files):
    write_files(root, {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": v for name, v in files.items()})


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/slurm/job/step", {"slurm/job/cpu.max": "400000 100000", "slurm/job/step/cpu.max": "max 100000"}, 4),
        ("0::/slurm/job", {"slurm/cpu.max": "300000 100000", "slurm/job/cpu.max": "800000 100000"}, 3),
        ("0::/a/path/of/the/host", {"cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ("0::/", {}, math.inf),
    ],
)
def test_the_cpu_quota_is_the_lowest_in_the_hierarchy(membership, files, expected, tmp_path):
    write_cgroups(tmp_path, membership, files)
    assert cgroups.get_cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/user/service", {"user/memory.max": "5000", "user/service/memory.max": "max"}),
        ("1:cpu:/\n4:memory:/job", {"memory/memory.limit_in_bytes": 2**62, "memory/job/memory.limit_in_bytes": 5000}),
    ],
)
def test_the_memory_limit_is_the_lowest_in_the_hierarchy(membership, files, tmp_path):
    write_cgroups(tmp_path, membership, files)
    assert cgroups.get_memory_limit(tmp_path) == 5000


def test_a_system_without_control_groups_has_no_limits(tmp_path):
    assert cgroups.get_cpu_quota(tmp_path) == cgroups.get_memory_limit(tmp_path) == math.inf


@pytest.mark.parametrize(("cpus", "core_count", "is_hybrid"), [(range(8), 4, True), ((0, 1, 4), 2, False)])
def test_hardware_threads_of_one_core_count_once(cpus, core_count, is_hybrid, tmp_path):
    for cpu in range(8):
        files = {
            "topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}",
            "cpu_capacity": 1024 if cpu % 4 < 2 else 400,
            "cache/index3/size": "16384K",
        }
        write_files(tmp_path / f"system/cpu/cpu{cpu}", files)
    topology = read_linux_topology(frozenset(cpus), tmp_path)
    assert topology == Topology(len(cpus), core_count, topology.l2_bytes, 16 << 20, is_hybrid)


def test_every_cpu_is_a_core_where_the_files_are_missing(tmp_path):
    assert read_linux_topology(frozenset(range(6)), tmp_path)[:2] == (6, 6)


@pytest.mark.parametrize(("value", "expected"), [("1", 1), ("6", 6), ("64", 8), ("3,2", 3), ("", 4), ("0", 4)])
def test_the_default_is_the_physical_cores_or_omp_num_threads(value, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    monkeypatch.setattr(threads, "get_topology", lambda: Topology(8, 4, 1 << 20, 32 << 20, False))
    assert threads._get_default_thread_count() == expected
