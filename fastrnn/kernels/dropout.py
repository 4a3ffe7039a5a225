"""Dropout from a stored mask, or from a hash of the position, which any span can draw again with nothing stored."""

from numpy import uint32, uint64

from fastrnn.codegen.jit import inline_function, python_entry_point
from fastrnn.codegen.values import Flags, View3D
from fastrnn.codegen.view import make_strided_view


@inline_function
def _mix_bits(key: uint64, value: int) -> uint64:
    """One round of SplitMix64."""
    bits = key + (uint64(value) + uint64(1)) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> uint64(27)) * uint64(0x94D049BB133111EB)
    return bits ^ bits >> uint64(31)


@inline_function
def _hash_column(key: uint32, j: int) -> uint32:
    """Chris Wellons's lowbias32, which LLVM vectorises because it needs only 32-bit multiplies."""
    bits = uint32(key + uint32(j) * uint32(0x9E3779B9))
    bits = uint32(uint32(bits ^ bits >> uint32(16)) * uint32(0x7FEB352D))
    bits = uint32(uint32(bits ^ bits >> uint32(15)) * uint32(0x846CA68B))
    return uint32(bits ^ bits >> uint32(16))


@python_entry_point
def apply_hashed_dropout(
    values: View3D, N: int, steps: int, width: int, start: int, seed: int, layer: int, ratio: float
) -> None:
    """Zero a share `ratio` of a dense sequence that begins at time `start`, and scale the rest up, in place."""
    threshold, scale = uint32(min(ratio * 2.0**32, 2.0**32 - 1)), 1 / (1 - ratio) if ratio < 1 else 0.0
    layer_key = _mix_bits(_mix_bits(uint64(0), seed), layer)
    for t in range(steps):
        step_key = _mix_bits(layer_key, start + t)
        for n in range(N):
            row, key = make_strided_view(values[n, t], 1), uint32(_mix_bits(step_key, n))
            for j in range(width):
                row[j] *= scale if _hash_column(key, j) >= threshold else 0.0


@python_entry_point
def apply_dropout_mask(values: View3D, N: int, steps: int, width: int, start: int, mask: Flags, ratio: float) -> None:
    """As `apply_hashed_dropout`, but keep values[n, t, j] where mask[(start + t) N + n, j] is true. Both are dense."""
    scale = 1 / (1 - ratio) if ratio < 1 else 0.0
    for t in range(steps):
        for n in range(N):
            row, flags = make_strided_view(values[n, t], 1), make_strided_view(mask[(start + t) * N + n], 1)
            for j in range(width):
                row[j] *= scale if flags[j] else 0.0
