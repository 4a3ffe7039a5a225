"""exp, sigmoid and tanh on vectors, within four units in the last place, for small results too. NaN stays NaN.

All three write exp(rate x) as 2^n (R + r) / (R - r), with n the integer nearest to rate x / ln 2 and r what is left of
x. R is even in r, so it takes half the terms of a polynomial for exp, and sigmoid and tanh have to divide anyway.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from fastrnn.codegen.lowering import multiply_add, primitive
from fastrnn.codegen.vector import VectorType, make_vector_rule

LN2 = math.log(2)
LN2_HIGH = 0.693359375  # nine bits, so that its product with n is exact without FMA
LN2_LOW = -2.1219444005469058277e-4


class _Format(NamedTuple):
    bits: int
    mantissa_bits: int
    bias: int
    degree: int  # of R in r^2; the lowest whose error is under half a unit in the last place


FORMATS = {"f32": _Format(32, 23, 127, degree=2), "f64": _Format(64, 52, 1023, degree=5)}


def _compute_coefficients(degree: int) -> list[float]:
    """R(r) = r coth(r / 2) in powers of r^2, lowest first. Past its leading 2 it is interpolated on |r| <= ln 2 / 2."""
    squares = (1 + np.polynomial.chebyshev.chebpts1(degree)) / 2 * (LN2 / 2) ** 2
    rest = np.zeros(degree)
    # Lambert's continued fraction for (R - 2) / r^2 has no cancellation, and ten levels are more than float64 needs.
    for odd in range(21, 1, -2):
        rest = 1 / (2 * odd + squares * rest)
    return [2.0, *np.polynomial.polynomial.polyfit(squares, rest, degree - 1)]


def _make_constant(like: ir.Value, value: float) -> ir.Constant:
    return like.type([float(value)] * like.type.count)


def _emit_exp_parts(
    builder: ir.IRBuilder, x: ir.Value, rate: int, exact_tails: bool
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """2^n, r and R. With `exact_tails`, r keeps its accuracy for large n, and 2^n reaches 0 and infinity."""
    form = FORMATS[x.type.element.intrinsic_name]
    lowest, highest = (-form.bias, form.bias + 1) if exact_tails else (-form.mantissa_bits - 5, form.mantissa_bits + 5)
    for comparison, limit in zip("<>", sorted((lowest * LN2 / rate, highest * LN2 / rate)), strict=True):
        bound = _make_constant(x, limit)  # compare and select: minnum and maxnum would drop NaN
        x = builder.select(builder.fcmp_ordered(comparison, x, bound), bound, x)

    # Adding this number rounds to an integer, and leaves the biased exponent of 2^n in the low bits.
    rounder = _make_constant(x, 1.5 * 2**form.mantissa_bits + form.bias)
    rounded = multiply_add(builder, x, _make_constant(x, rate / LN2), rounder)
    n = builder.fsub(rounded, rounder)
    integers = ir.VectorType(ir.IntType(form.bits), x.type.count)
    power = builder.shl(builder.bitcast(rounded, integers), integers([form.mantissa_bits] * x.type.count))

    r = x
    for part in (LN2_HIGH, LN2_LOW) if exact_tails else (LN2,):
        r = multiply_add(builder, n, _make_constant(x, -part / rate), r)
    # This is R(rate r) / rate, which leaves the ratio as it is and saves multiplying r.
    *rest, R = (_make_constant(x, c * rate ** (2 * k - 1)) for k, c in enumerate(_compute_coefficients(form.degree)))
    square = builder.fmul(r, r)
    for coefficient in reversed(rest):
        R = multiply_add(builder, R, square, coefficient)
    return builder.bitcast(power, x.type), r, R


def emit_exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    power, r, R = _emit_exp_parts(builder, x, 1, exact_tails=True)
    return builder.fmul(power, builder.fdiv(builder.fadd(R, r), builder.fsub(R, r)))


def _emit_denominator(builder: ir.IRBuilder, power: ir.Value, r: ir.Value, R: ir.Value) -> ir.Value:
    """(exp(rate x) + 1) (R - r)."""
    return multiply_add(builder, power, builder.fadd(R, r), builder.fsub(R, r))


def emit_sigmoid(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """1 / (1 + e^-x), which reaches exactly 0 and 1."""
    power, r, R = _emit_exp_parts(builder, x, -1, exact_tails=True)
    return builder.fdiv(builder.fsub(R, r), _emit_denominator(builder, power, r, R))


def emit_tanh(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """(e^2x - 1) / (e^2x + 1), which reaches exactly -1 and 1."""
    power, r, R = _emit_exp_parts(builder, x, 2, exact_tails=False)
    less, more = builder.fsub(power, _make_constant(x, 1)), builder.fadd(power, _make_constant(x, 1))
    # (exp(2x) - 1) (R - r), gathered so that nothing cancels near zero.
    numerator = multiply_add(builder, less, R, builder.fmul(more, r))
    return builder.fdiv(numerator, _emit_denominator(builder, power, r, R))


@primitive
def exp(x: VectorType) -> Any:
    """e^x. Results within a factor of 1.5 of the ends of the normal range become 0 or infinity."""
    return make_vector_rule(x, emit_exp)
