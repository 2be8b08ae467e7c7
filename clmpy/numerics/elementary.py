"""exp, log and the normal Mills ratio without branches or calls, so that loops vectorise.

Numba would call the C library one value at a time, which costs several times as much. Each
function is good to a few units in the last place. Scalar functions that other files' kernels
call belong here, since this file is part of every kernel's cache key.
"""

import math

from clmpy.numerics.compiled import from_bits, inlined, polynomial, to_bits

_LN2_HIGH = math.ldexp(math.floor(math.ldexp(math.log(2), 32)), -32)  # k * this is exact
_LN2_LOW = 1.9082149292705877e-10  # log 2 - _LN2_HIGH
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(14))
_ATANH_SERIES = tuple(2 / (2 * k + 1) for k in range(11))
# (t + 5) Φ(-t) / φ(t) in powers of (t - 5) / (t + 5): a Chebyshev fit at 50 digits, off by 5e-17.
_MILLS_SERIES = (
    1.9280810471531575, -1.66786659518896, 1.2415470615738775, -0.7859110755465564,
    0.4136447157321585, -0.17325473408686237, 0.05212550242204108, -0.007503282824110726,
    -0.001999962068763271, 0.0013658591836822514, -0.00014883252059344195,
    -0.00012473575030704642, 4.1812674011026156e-05, 9.975019887056722e-06,
    -6.940506858753588e-06, -8.364769829555506e-07, 1.0865133209531299e-06,
    9.714014063729512e-08, -1.6895078588786814e-07, -1.7716963082651302e-08,
    2.3233082810126316e-08, 3.314020668482012e-09, -1.9658975117262993e-09,
    -3.5573872689803867e-10,
)  # fmt: skip


@inlined
def exp(x: float) -> float:
    """Return eˣ for x < 709, and 0 where it would be subnormal."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    k = shifted - _ROUNDER
    remainder = x - k * _LN2_HIGH - k * _LN2_LOW
    value = polynomial(remainder, _EXP_SERIES) * from_bits((to_bits(shifted) + 1023) << 52)
    return 0.0 if x < -708.0 else value


@inlined
def log(x: float) -> float:
    """Return log x for a positive, finite x that is not subnormal."""
    biased = (to_bits(x) - _SQRT_HALF_BITS + (1023 << 52)) & (0x7FF << 52)
    mantissa = from_bits(to_bits(x) - biased + (1023 << 52))  # in [√½, √2)
    k = from_bits(biased >> 52 | 0x433 << 52) - (2.0**52 + 1023)
    s = (mantissa - 1) / (mantissa + 1)
    return k * math.log(2) + s * polynomial(s * s, _ATANH_SERIES)


@inlined
def mills_ratio(t: float) -> float:
    """Return Φ(-t) / φ(t) for a finite t ≥ 0."""
    inverse = 1 / (t + 5)
    return polynomial((t - 5) * inverse, _MILLS_SERIES) * inverse
