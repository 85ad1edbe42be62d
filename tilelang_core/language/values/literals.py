"""The types that Python's numbers take. A number keeps its value until it meets a type that can hold it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

from ... import ir
from ..dtypes import promote
from ..program.diagnostics import reject

Number = int | float


def plain(number: Number | np.generic) -> Number:
    return number.item() if isinstance(number, np.generic) else number


def _rounded(number: Number, held: str) -> float:
    return float(ir.dtypes.convert(float(number), held))


@functools.lru_cache(maxsize=1024)
def fits(number: Number, held: str) -> bool:
    """Whether a type has exactly this value."""
    low, high = ir.dtypes.limits(held)
    return bool(low <= number <= high) and (not ir.dtypes.is_float(held) or _rounded(number, held) == number)


def is_long_integer(number: Number) -> bool:
    """Whether a number is one that an integer type holds and float32 does not."""
    return abs(number) < 2**64 and number == int(number) and not fits(number, "float32")


@functools.lru_cache(maxsize=1024, typed=True)
def type_of(number: Number, other: str = "bool") -> str:
    """The type that a number takes beside a value of the type `other`."""
    if isinstance(number, bool):
        return "bool"
    if isinstance(number, float):
        is_lost = 0 < abs(number) < math.inf and abs(_rounded(number, "float32")) in (0, math.inf)
        is_wide = other == "float64" or is_lost or (ir.dtypes.is_integer(other) and is_long_integer(number))
        return "float64" if is_wide else "float32"
    if ir.dtypes.is_float(other):
        return next((held for held in (other, "float32") if fits(number, held)), "float64")
    for held in ("uint32" if other == "uint32" else "int32", "int64", "uint64"):
        if fits(number, held):
            return held
    raise reject(f"the integer {number} does not fit in 64 bits", "write it as a float")


def common_type(held: str, numbers: Iterable[Number]) -> str:
    """The type in which values of the type `held` are combined with these numbers."""
    common = held
    for number in sorted(numbers, key=lambda number: not isinstance(number, float)):
        is_like_held = isinstance(number, float) or not ir.dtypes.is_float(common)
        common = promote(common, type_of(number, held if is_like_held else common))
    return common
