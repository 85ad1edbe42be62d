"""The dtypes, for the compiler (as `ir.dtypes`) and for the launch, which runs without TVM.

A dtype is its name, such as "bfloat16". There are no vector types.
"""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

import numpy as np

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3", "float8_e8m0fnu")

_BITS = {
    "bool": 8,
    **{f"{sign}int{width}": width for sign in ("", "u") for width in (4, 8, 16, 32, 64)},
    **{f"float{width}": width for width in (16, 32, 64)},
    "bfloat16": 16,
    **dict.fromkeys(FLOAT8, 8),
    "float4_e2m1fn": 4,
}
NAMES = tuple(_BITS)
_IN_TORCH = {"int4": "int8", "uint4": "uint8", "float4_e2m1fn": "float4_e2m1fn_x2", "float8_e4m3": "float8_e4m3fn"}


def bits(dtype: str) -> int:
    """The width of one element in memory. Four-bit elements lie two to a byte, the first in the low half."""
    return _BITS[dtype]


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_narrow_float(dtype: str) -> bool:
    return is_float(dtype) and bits(dtype) < 32


def working(dtype: str) -> str:
    """The dtype in which values are computed and folded: float32 for a narrower float."""
    return "float32" if is_narrow_float(dtype) else dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def is_integral(dtype: str) -> bool:
    return dtype == "bool" or is_integer(dtype)


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def is_unsigned(dtype: str) -> bool:
    return dtype.startswith("uint")


@functools.cache
def to_numpy(dtype: str) -> np.dtype[Any]:
    """A launch imports `ml_dtypes` only if it has a scalar of a type that NumPy lacks."""
    return np.dtype(getattr(np, dtype, None) or getattr(importlib.import_module("ml_dtypes"), dtype, dtype))


def torch_name(dtype: str) -> str:
    """The dtype of a tensor that holds these elements. Four-bit elements lie two to a byte along the last axis."""
    return _IN_TORCH.get(dtype, dtype)


def struct_format(dtype: str) -> str:
    """How `struct` packs a scalar argument. A float narrower than 32 bits is given as its bits."""
    whole = {4: "b", 8: "b", 16: "h", 32: "i", 64: "q"}[bits(dtype)]
    return {"bool": "?", "float32": "f", "float64": "d"}.get(dtype, whole if is_signed(dtype) else whole.upper())


@functools.cache
def limits(dtype: str) -> tuple[Any, Any]:
    """The least and the greatest finite value."""
    if dtype == "bool":
        return 0, 1
    if is_float(dtype):
        import ml_dtypes

        info = ml_dtypes.finfo(to_numpy(dtype))
        return float(info.min), float(info.max)
    width = bits(dtype)
    return (0, 2**width - 1) if is_unsigned(dtype) else (-(2 ** (width - 1)), 2 ** (width - 1) - 1)


def wrap(value: int, dtype: str) -> int:
    """`value` modulo the range of an integer type."""
    low, high = limits(dtype)
    return (value - low) % (high - low + 1) + low


def convert(values: Any, dtype: str) -> np.ndarray[Any, Any]:
    """What a cast gives on every target.

    Floats round to nearest even, through float32 when the result is narrower. float8_e4m3fn and float4_e2m1fn
    saturate; the other types overflow to infinity, or to NaN if they have none. float8_e8m0fnu is as in torch: it
    ignores the sign, rounds ties up, and has its least value for zero. Floats become integers by truncation, and
    integers wrap.
    """
    array = np.asarray(values)
    if array.dtype.name == dtype:
        return array
    with np.errstate(all="ignore"):
        if array.dtype.name in ("int4", "uint4"):
            array = array.astype(np.int8)
        if is_narrow_float(dtype):
            array = array.astype(np.float32)
            if dtype in ("float8_e4m3fn", "float4_e2m1fn"):
                array = np.clip(array, *limits(dtype))
            elif dtype == "float8_e8m0fnu":
                return _power_of_two(array)
        elif is_integer(dtype) and is_float(array.dtype.name):
            array = array.astype(np.float64).astype(np.uint64 if dtype == "uint64" else np.int64)
        return np.asarray(array).astype(to_numpy(dtype))


def _power_of_two(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    bits = np.abs(array).view(np.uint32)
    code = np.where(bits <= 2**22, 0, np.minimum((bits + 2**22) >> 23, 255))
    return code.astype(np.uint8).view(to_numpy("float8_e8m0fnu"))


def _rounded(value: float, dtype: str) -> np.ndarray[Any, Any]:
    with np.errstate(all="ignore"):
        array = np.asarray(value, working(dtype))
    return convert(array, dtype) if bits(dtype) < 32 else array


def convert_number(value: Any, dtype: str) -> Any:
    """`convert`, from a Python number to a Python number."""
    if is_float(dtype):
        return float(_rounded(value, dtype))
    return bool(value) if dtype == "bool" else wrap(int(value), dtype)


def to_bits(value: Any, dtype: str) -> int:
    if not is_float(dtype):
        return int(value) % 2 ** bits(dtype)
    array = _rounded(value, dtype)
    return int(array.view(f"u{array.itemsize}"))


def reinterpret(value: Any, source: str, dtype: str) -> Any:
    raw = to_bits(value, source)
    if not is_float(dtype):
        return convert_number(raw, dtype)
    return float(np.asarray(raw, f"u{to_numpy(dtype).itemsize}").view(to_numpy(dtype)))


def identity(combiner: str, dtype: str) -> int | float:
    """The value that leaves others unchanged under "sum", "max", "min", "bitand", "bitor" or "bitxor"."""
    if combiner == "bitand":
        return wrap(-1, dtype)
    if combiner not in ("max", "min"):
        return 0
    has_infinity = is_float(dtype) and (bits(dtype) >= 16 or dtype == "float8_e5m2")
    low, high = (-math.inf, math.inf) if has_infinity else limits(dtype)
    return low if combiner == "max" else high
