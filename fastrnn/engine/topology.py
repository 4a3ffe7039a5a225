"""The CPUs that this process may use, and their caches."""

import ctypes
import functools
import os
import platform
from pathlib import Path
from typing import NamedTuple

import threadpoolctl

from fastrnn.codegen.target import L2_BYTES
from fastrnn.codegen.team import MAX_THREADS
from fastrnn.engine import cgroups

DEVICES = Path("/sys/devices")
DEFAULT_L3_BYTES = 32 << 20
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class Topology(NamedTuple):
    cpu_count: int  # logical CPUs
    core_count: int  # physical cores
    l2_bytes: int  # of one core
    l3_bytes: int
    is_hybrid: bool  # some cores are faster than others


def get_openmp_cpus() -> frozenset[int]:
    """The CPUs that a loaded OpenMP runtime binds its threads to. It has then bound the main thread to only one."""
    if not (hasattr(os, "sched_getaffinity") and any(map(os.environ.get, _BINDING_VARIABLES))):
        return frozenset()
    cpus: set[int] = set()
    for controller in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        library = controller.dynlib
        for place in range(library.omp_get_num_places() if hasattr(library, "omp_get_num_places") else 0):
            indices = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, indices)
            cpus.update(indices)
    return frozenset(cpus)


def _read_attribute(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def read_linux_topology(cpus: frozenset[int], devices: Path = DEVICES) -> Topology:
    directories = [devices / f"system/cpu/cpu{cpu}" for cpu in sorted(cpus)]
    cores = {_read_attribute(path / "topology/thread_siblings_list") or path.name for path in directories}
    capacities = {_read_attribute(path / "cpu_capacity") for path in directories}
    l3_kibibytes = _read_attribute(directories[0] / "cache/index3/size").removesuffix("K")
    l3_bytes = 1024 * int(l3_kibibytes) if l3_kibibytes.isdecimal() else DEFAULT_L3_BYTES
    is_hybrid = len(capacities) > 1 or (devices / "cpu_atom").exists()
    return Topology(len(cpus), len(cores), L2_BYTES, l3_bytes, is_hybrid)


def _query_topology() -> Topology:
    import psutil  # it takes 20 ms to import, and Linux does without it

    cpu_count, process = os.cpu_count() or 1, psutil.Process()
    core_count = psutil.cpu_count(logical=False) or cpu_count
    # Intel's efficiency cores have one hardware thread beside the others' two, and Apple's chips all have two kinds.
    is_hybrid = cpu_count % core_count != 0 or (platform.system(), platform.machine()) == ("Darwin", "arm64")
    usable_count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else cpu_count
    return Topology(usable_count, min(core_count, usable_count), L2_BYTES, DEFAULT_L3_BYTES, is_hybrid)


@functools.cache
def get_topology() -> Topology:
    """As it was at the first call, within the CPU affinity and the CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = read_linux_topology(frozenset(os.sched_getaffinity(0)) | get_openmp_cpus())
    else:
        topology = _query_topology()
    cpu_count = int(min(topology.cpu_count, cgroups.get_cpu_quota(), MAX_THREADS))
    return topology._replace(cpu_count=cpu_count, core_count=min(topology.core_count, cpu_count))
