"""The CPU that kernels are compiled for, and the one table of vector widths and tile shapes."""

import os
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from fastrnn.codegen.compat import get_host_cpu_features, get_setting


class Tiles(NamedTuple):
    """A register tile is `rows` by `vectors` accumulators, beside `vectors` loads of B and a broadcast of A."""

    name: str
    vector_bytes: int
    registers: int
    rows: int
    vectors: int


TILES = {
    tiles.name: tiles
    for tiles in (
        Tiles("avx512", vector_bytes=64, registers=32, rows=6, vectors=4),
        Tiles("avx2", vector_bytes=32, registers=16, rows=6, vectors=2),
        Tiles("sse2", vector_bytes=16, registers=16, rows=4, vectors=2),  # no FMA: products need registers too
        Tiles("neon", vector_bytes=16, registers=32, rows=6, vectors=4),
    )
}
CACHE_LINE = 64


class Target(NamedTuple):
    """What LLVM needs to know to emit machine code."""

    triple: str
    cpu: str
    features: str

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def _get_numba_target() -> Target:
    """Numba's own target, so that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES apply."""
    cpu, features = get_setting("CPU_NAME"), get_setting("CPU_FEATURES")
    cpu = llvm.get_host_cpu_name() if cpu is None else cpu
    features = get_host_cpu_features() if features is None else features
    return Target(llvm.get_process_triple(), cpu, features)


def _choose_tiles(target: Target) -> Tiles:
    """LLVM splits vectors that are too wide, so FASTRNN_TILES can run any row of the table on any CPU."""
    if forced := os.environ.get("FASTRNN_TILES"):
        if forced not in TILES:
            raise ValueError(f"FASTRNN_TILES is {forced!r}; expected one of {', '.join(TILES)}")
        return TILES[forced]
    if target.is_arm:
        return TILES["neon"]
    if target.has("avx512f"):
        return TILES["avx512"]
    return TILES["avx2" if target.has("avx2") and target.has("fma") else "sse2"]


def _read_l2_bytes() -> int:
    """One core's L2 capacity where Linux tells it, otherwise a common size."""
    try:
        return 1024 * int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().rstrip("K"))
    except (OSError, ValueError):
        return 1 << 20


TARGET = _get_numba_target()
TILE = _choose_tiles(TARGET)
HAS_BFLOAT16 = TILE.name == "avx512" and TARGET.has("avx512bf16")
L2_BYTES = _read_l2_bytes()
