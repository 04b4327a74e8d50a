"""Elementary functions of vectors, within a few units in the last place. LLVM's take one lane at a time."""

import math

import numpy as np

from stagewise.runtime.kernel import inline
from stagewise.runtime.simd import ROUNDING_BIAS, Vector, multiply_add, reinterpret, splat, to_floats

_LOG_2, _ROOT_2 = math.log(2), math.sqrt(2)
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first's multiples are exact
_EXP_SERIES = tuple(1 / math.factorial(k) for k in reversed(range(14)))
_ATANH_SERIES = tuple(2 / (2 * k + 1) for k in reversed(range(10)))


@inline
def _evaluate_polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    """Take an even number of coefficients, the highest first. Two dependency chains overlap."""
    odd, even, square = splat(coefficients[0]), splat(coefficients[1]), x * x
    for k in range(2, len(coefficients), 2):
        odd, even = (
            multiply_add(odd, square, coefficients[k]),
            multiply_add(even, square, coefficients[k + 1]),
        )
    return multiply_add(odd, x, even)


@inline
def log(x: Vector) -> Vector:
    """Return ln x for positive, normal x: with x = 2^e m and m near 1, ln m = 2 atanh((m - 1) / (m + 1))."""
    exponent = (reinterpret(x * _ROOT_2, np.int64) >> 52) - 1023
    mantissa = reinterpret(reinterpret(x, np.int64) - (exponent << 52), np.float64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return to_floats(exponent) * _LOG_2 + ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio)


@inline
def exp(x: Vector) -> Vector:
    """Return exp x for x within ±700: with x = e ln 2 + r and r near 0, it is 2^e exp r."""
    biased = multiply_add(x, 1 / _LOG_2, ROUNDING_BIAS)
    exponent = biased - ROUNDING_BIAS
    remainder = multiply_add(exponent, -_LOG_2_LOW, multiply_add(exponent, -_LOG_2_HIGH, x))
    bits = reinterpret(_evaluate_polynomial(_EXP_SERIES, remainder), np.int64)
    return reinterpret(bits + (reinterpret(biased, np.int64) << 52), np.float64)
