"""The mixed-precision product: operands rounded to bfloat16, and accumulation in float64."""

import numpy as np

from reference.cells import Array


def round_to_bfloat16(values: Array) -> Array:
    """Keep eight significant bits, rounding to nearest and ties to even."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def product(A: Array, B: Array) -> Array:
    return round_to_bfloat16(A.astype(np.float64)) @ round_to_bfloat16(B.astype(np.float64))
