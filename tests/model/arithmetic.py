"""Arithmetic in a column's own type."""

import math
import operator
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa

from model.records import ArithmeticRefused


def calculate(arrow, operation, *operands):
    if pa.types.is_floating(arrow):
        width = np.float32 if arrow.bit_width == 32 else np.float64
        with np.errstate(all="ignore"):
            return float(operation(*map(width, operands)))
    if operation is operator.truediv and operands[1] == 0:
        raise ArithmeticRefused("division by zero")
    exact = operation(*map(Fraction, operands))
    return to_decimal(arrow, exact) if pa.types.is_decimal(arrow) else to_integer(arrow, exact)


def to_integer(arrow, exact):
    result, limit = math.trunc(exact), 2 ** (arrow.bit_width - 1)
    if not -limit <= result < limit:
        raise ArithmeticRefused("overflow")
    return result


def to_decimal(arrow, exact):
    if 10 ** exact.denominator.bit_length() % exact.denominator:
        raise ArithmeticRefused("endless decimal quotient")
    units = math.floor(abs(exact) * 10**arrow.scale + Fraction(1, 2))
    if units >= 10**arrow.precision:
        raise ArithmeticRefused("overflow")
    return Decimal(f"{-units if exact < 0 else units}E-{arrow.scale}")
