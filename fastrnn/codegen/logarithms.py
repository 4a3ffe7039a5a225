"""log, log1p, expm1 and power on vectors. NaN stays NaN, and subnormal arguments count as zero.

log is within two units in the last place over all positive floats, and log1p and expm1 within six over their domains.
power(a, b) is exp(b log a), so its error is up to 6 + 3 |b log a| units.
"""

import math
from typing import Any

from llvmlite import ir

from fastrnn.codegen.activations import FORMATS, LN2_HIGH, LN2_LOW

_SERIES_TERMS = {32: 5, 64: 11}  # of atanh(s) for |s| <= 0.172; the first one left out is under half a unit


def emit_log(v: Any, x: ir.Value) -> ir.Value:
    """With x = 2^n m and m within a factor of sqrt(2) of 1, log x = n log 2 + 2 atanh((m - 1) / (m + 1))."""
    builder, form = v.builder, FORMATS[x.type.element.intrinsic_name]
    integers = ir.VectorType(ir.IntType(form.bits), x.type.count)

    def get_bits(value: ir.Value | float) -> ir.Value:
        return builder.bitcast(v.as_vector(value), integers)

    shift, rounder = integers([form.mantissa_bits] * x.type.count), 2.0**form.mantissa_bits
    biased = builder.lshr(builder.add(get_bits(x), builder.sub(get_bits(1), get_bits(math.sqrt(0.5)))), shift)
    m = builder.bitcast(builder.add(builder.sub(get_bits(x), builder.shl(biased, shift)), get_bits(1)), x.type)
    # The low bits of this float are the exponent. AVX2 has no conversion from 64-bit integers.
    n = v.subtract(builder.bitcast(builder.or_(biased, get_bits(rounder)), x.type), rounder + form.bias)

    f = v.subtract(m, 1)
    s = v.divide(f, v.add(f, 2))
    square, series = v.multiply(s, s), v.as_vector(0)
    for k in range(_SERIES_TERMS[form.bits] - 1, 0, -1):
        series = v.multiply(v.add(series, 2 / (2 * k + 1)), square)
    log_m = v.subtract(f, v.multiply(s, v.subtract(f, series)))  # 2 s = f - s f, and f is exact
    result = v.add(v.multiply(n, LN2_HIGH), v.add(v.multiply(n, LN2_LOW), log_m))
    result = v.select(v.compare("<", x, math.inf), result, x)
    return v.select(v.compare("<=", x, 0), v.select(v.compare("==", x, 0), -math.inf, math.nan), result)


def emit_log1p(v: Any, x: ir.Value) -> ir.Value:
    """The quotient cancels the rounding error of 1 + x."""
    u = v.add(x, 1)
    result = v.multiply(emit_log(v, u), v.divide(x, v.subtract(u, 1)))
    return v.select(v.builder.or_(v.compare("==", u, 1), v.compare("==", x, math.inf)), x, result)


def emit_expm1(v: Any, x: ir.Value) -> ir.Value:
    t = v.tanh(v.multiply(x, 0.5))
    near_zero = v.divide(v.add(t, t), v.subtract(1, t))
    return v.select(v.compare("<", v.absolute(x), 0.5), near_zero, v.subtract(v.exp(x), 1))


def emit_power(v: Any, a: ir.Value, b: ir.Value) -> ir.Value:
    rounder = 2.0 ** FORMATS[a.type.element.intrinsic_name].mantissa_bits

    def is_integer(value: ir.Value) -> ir.Value:
        size = v.absolute(value)
        is_exact = v.compare("==", v.subtract(v.add(size, rounder), rounder), size)
        return v.builder.or_(is_exact, v.compare(">=", size, rounder))

    base = v.absolute(a)
    size = v.select(v.compare("==", base, 1), 1, v.exp(v.multiply(b, emit_log(v, base))))
    signed = v.select(is_integer(v.multiply(b, 0.5)), size, v.negate(size))
    if_negative = v.select(is_integer(b), signed, v.select(v.compare("==", base, math.inf), size, math.nan))
    return v.select(v.compare("==", b, 0), 1, v.select(v.compare("<", a, 0), if_negative, size))
