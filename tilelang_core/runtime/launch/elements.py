"""Dtypes as the host meets them: in torch tensors, and as the bits of a scalar argument."""

from __future__ import annotations

import functools
import re
from typing import Any

import ml_dtypes
import numpy as np
import torch

_STORED_AS = {"int4": "int8", "uint4": "uint8", "float4_e2m1fn": "float4_e2m1fn_x2", "float8_e4m3": "float8_e4m3fn"}
_FORMATS = {
    "bool": "?", "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I",
    "int64": "q", "uint64": "Q", "float32": "f", "float64": "d", "int4": "b", "uint4": "B",
}  # fmt: skip


@functools.cache
def bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)
    return int(width.group()) if width else 8


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_narrow_float(dtype: str) -> bool:
    return is_float(dtype) and bits(dtype) < 32


def integer_range(dtype: str) -> tuple[int, int]:
    if dtype == "bool":
        return 0, 1
    width = bits(dtype)
    return (0, 2**width - 1) if dtype.startswith("u") else (-(2 ** (width - 1)), 2 ** (width - 1) - 1)


def torch_dtype(dtype: str) -> torch.dtype:
    """The dtype of a tensor that holds these elements. Four-bit elements lie two to a byte along the last axis."""
    return getattr(torch, _STORED_AS.get(dtype, dtype))


def accepted_dtypes(dtype: str, written: bool) -> tuple[torch.dtype, ...]:
    """The tensors that can stand for these elements. Bytes serve for packed types and for masks."""
    own = torch_dtype(dtype)
    if bits(dtype) == 4 or dtype == "bool":
        return own, torch.int8, torch.uint8
    return (own, torch.bool) if dtype in ("int8", "uint8") and not written else (own,)


def _numpy(dtype: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def _as_float(value: float, dtype: str) -> np.ndarray[Any, Any]:
    with np.errstate(all="ignore"):
        array = np.asarray(value, np.float32 if bits(dtype) <= 32 else np.float64)
        if dtype in ("float8_e4m3fn", "float4_e2m1fn"):
            largest = float(ml_dtypes.finfo(_numpy(dtype)).max)
            array = np.asarray(np.clip(array, -largest, largest))
        elif dtype == "float8_e8m0fnu":  # ml_dtypes has NaN for zero and for what is negative.
            return np.asarray(torch.from_numpy(array).to(torch_dtype(dtype)).view(torch.uint8)).view(_numpy(dtype))
        return array.astype(_numpy(dtype))


def convert(value: Any, dtype: str) -> Any:
    """A Python number after a cast, by the rules of the IR."""
    if is_float(dtype):
        return float(_as_float(value, dtype))
    if dtype == "bool":
        return bool(value)
    low, high = integer_range(dtype)
    return (int(value) - low) % (high - low + 1) + low


def to_bits(value: Any, dtype: str) -> int:
    if not is_float(dtype):
        return int(value) % 2 ** bits(dtype)
    array = _as_float(value, dtype)
    return int(array.view(f"u{array.itemsize}"))


def reinterpret(value: Any, source: str, dtype: str) -> Any:
    raw = to_bits(value, source)
    if not is_float(dtype):
        return convert(raw, dtype)
    return float(np.asarray(raw, f"u{_numpy(dtype).itemsize}").view(_numpy(dtype)))


def struct_format(dtype: str) -> str:
    """How `struct` packs a scalar argument. A float narrower than 32 bits is given as its bits."""
    return _FORMATS.get(dtype) or ("H" if bits(dtype) == 16 else "B")


def from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """A tensor that shares the array's memory, even if only `ml_dtypes` knows its type."""
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
