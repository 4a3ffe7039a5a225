"""The CPU and memory limits of this process's Linux control groups, version 1 or 2.

Slurm and systemd put the limit on a nested group, so every group from the process's own to the root counts.
"""

import math
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def _list_directories(controller: str, root: Path) -> Iterator[Path]:
    """The directories of the process's groups and their ancestors. In a container, some of them do not exist."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, relative = root / "sys/fs/cgroup" / (controllers and controller), Path(group.lstrip("/"))
            yield from (mount / path for path in (relative, *relative.parents))


def _read_limits(controller: str, root: Path, *file_groups: tuple[str, ...]) -> Iterator[list[int]]:
    """The integers in each group of files, for each directory that has these files and sets a limit."""
    for directory in _list_directories(controller, root):
        for names in file_groups:
            try:
                values = [int(word) for name in names for word in (directory / name).read_text().split()]
            except (OSError, ValueError):  # no such controller, or "max"
                continue
            if values and values[0] > 0:
                yield values


def get_cpu_quota(root: Path = ROOT) -> float:
    """The number of CPUs that the process may keep busy, or infinity."""
    limits = _read_limits("cpu", root, ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min((max(1, quota // period) for quota, period in limits), default=math.inf)


def get_memory_limit(root: Path = ROOT) -> float:
    """The bytes that the process may use, or infinity."""
    limits = _read_limits("memory", root, ("memory.max",), ("memory.limit_in_bytes",))
    return min((limit for (limit,) in limits), default=math.inf)
