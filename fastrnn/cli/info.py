"""`fastrnn info`: the configuration of this installation, for bug reports and benchmarks."""

import argparse
import platform

from fastrnn.cli import get_package_version
from fastrnn.codegen.cache import get_cache_directory
from fastrnn.codegen.target import L2_BYTES, TARGET, TILE
from fastrnn.engine import memory, threads
from fastrnn.engine.host import is_openmp_safe
from fastrnn.engine.topology import get_topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(arguments: argparse.Namespace) -> None:
    topology = get_topology()
    torch_runtime = "PyTorch's OpenMP team, if PyTorch has one" if is_openmp_safe() else "it too"
    fields = {
        "CPU target": f"{TILE.name} ({TARGET.cpu or 'generic'}, {TARGET.triple})",
        "register tile": f"{TILE.rows} rows by {TILE.vectors} vectors of {TILE.vector_bytes} bytes",
        "L2 cache": f"{L2_BYTES // 1024} KiB",
        "usable CPUs": f"{topology.cpu_count}, on {topology.core_count} physical cores",
        "threads": threads.get_num_threads(),
        "thread runtime": f"fastrnn's own pool; fastrnn.torch uses {torch_runtime}",
        "memory budget": f"{memory.get_memory_budget() / 1e6:.0f} MB",
        "cache directory": get_cache_directory() or "none",
        "python": platform.python_version(),
    }
    fields |= {package: get_package_version(package) for package in ("fastrnn", "numpy", "numba", "llvmlite", "torch")}
    for name, value in fields.items():
        print(f"{name:<16}{value}")
