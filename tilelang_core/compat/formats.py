"""The questions that scripts ask about dtypes, and about the metadata of `T.gemm_sp`.

That has four bits for each group of elements along K, row-major, the first group lowest.
"""

from __future__ import annotations

from typing import Any

import torch

from ..language import dtypes

_TYPES = ("float32", "tfloat32", "int32", "float16", "bfloat16", "int8", "uint8", "float8_e4m3fn", "float8_e4m3")
#: For each dtype, how many elements of a group are kept, and the size of the group.
GROUP_CONFIG = {dtypes.dtype(name): (1, 2) if "32" in name else (2, 4) for name in (*_TYPES, "float8_e5m2")}


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """How many dense elements one element of the metadata describes."""
    return dtypes.dtype(meta_dtype).bits // 4 * GROUP_CONFIG[dtypes.dtype(a_dtype)][1]


def get_e_replicate_factor(a_dtype: Any) -> int:
    """How many threads hold each word of metadata in the hardware's sparse GEMM."""
    return 1 if dtypes.dtype(a_dtype).bits <= 8 else 2


def map_torch_type(name: Any) -> torch.dtype:
    return dtypes.dtype(name).as_torch()


def is_float8_dtype(name: Any) -> bool:
    return "float8" in str(name)
