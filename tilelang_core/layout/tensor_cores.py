"""Which lane holds which element of an `mma.sync` tile, and swizzles, as arithmetic that programs index with.

A tile is 32 bytes deep. A lane's elements are its slots, and a row of B is one of its columns. Like the layouts, these
functions work on integers, NumPy arrays and a kernel's values alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import ir
from .annotations import ProgramLayout, make_linear_layout, make_swizzled_layout


def _bits(dtype: Any) -> int:
    return ir.dtypes.bits(str(dtype).removeprefix("torch."))


def a_element(lane: Any, slot: Any, bits: int) -> tuple[Any, Any]:
    """The row and the k of a slot."""
    run = max(32 // bits, 1)
    return lane // 4 + slot // run % 2 * 8, (lane % 4 + slot // (2 * run) * 4) * run + slot % run


def b_element(lane: Any, slot: Any, bits: int) -> tuple[Any, Any]:
    run, per_tile = max(32 // bits, 1), 64 // bits
    return lane // 4 + slot // per_tile * 8, (lane % 4 + slot % per_tile // run * 4) * run + slot % run


def c_element(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
    """The row and the column of a lane's element of the result."""
    return thread_id // 4 + local_id // 2 % 2 * 8, local_id // 4 * 8 + thread_id % 4 * 2 + local_id % 2


def holder(operand: str, row: Any, column: Any, bits: int) -> tuple[Any, Any]:
    """The inverse of those three: the lane and the slot of an element of "a", "b" or "c"."""
    run = 2 if operand == "c" else max(32 // bits, 1)
    lane, half = row % 8 * 4 + column // run % 4, column // (4 * run)
    if operand == "b":
        return lane, row // 8 * (64 // bits) + half * run + column % run
    return lane, (half * (1 if bits == 64 else 2) + row // 8) * run + column % run


def _holder_of(operand: str, bits: int) -> Callable[[Any, Any], tuple[Any, Any]]:
    return functools.partial(holder, operand, bits=bits)


a_of_32_bits, a_of_16_bits, a_of_8_bits = (_holder_of("a", bits) for bits in (32, 16, 8))
b_of_32_bits, b_of_16_bits, b_of_8_bits = (_holder_of("b", bits) for bits in (32, 16, 8))


def matrix_row(lane: Any, bits: int, rows_first: bool) -> tuple[Any, Any]:
    """Where a lane's 16 bytes start when `ldmatrix` loads 16 rows of 32 bytes, as four matrices in either order."""
    low, high = lane // 8 % 2, lane // 16
    down, across = (low, high) if rows_first else (high, low)
    return down * 8 + lane % 8, across * (128 // bits)


def get_ldmatrix_offset(
    matrix: str, row_idx: Any, col_idx: Any, stride: Any, dtype: Any = "float16", transposed: bool = False
) -> tuple[Any, Any]:
    """The row and the column of element `col_idx` of the 16 bytes that the lane `row_idx` names."""
    if _bits(dtype) != 16 and transposed != (matrix == "B"):
        raise ir.error(f"ldmatrix cannot transpose {dtype}", "store the operand with K as its last axis")
    row, column = matrix_row(row_idx, _bits(dtype), not transposed)
    return row, column + col_idx


def get_mma_micro_size(dtype: Any) -> tuple[int, int, int]:
    """The m, n and k of an emitter's tile."""
    return 16, 16, 32 if _bits(dtype) == 8 else 16


def get_swizzle_layout(row_idx: Any, col_idx: Any, row_size: Any, dtype: Any, swizzle_bytes: Any = None) -> Any:
    """The panel, the row and the column within the panel where a swizzled tile has an element."""
    bits = _bits(dtype)
    row_bytes = int(row_size) * bits // 8
    width = min(row_bytes, 128) if swizzle_bytes is None else int(swizzle_bytes)
    if width not in (32, 64, 128) or row_bytes % width:
        raise ir.error(f"rows of {row_bytes} bytes have no swizzle of {width}", "swizzle 32, 64 or 128 bytes of a row")
    unit, ways = 128 // bits, width // 16
    chunk = (col_idx // unit % ways) ^ (row_idx % 8 // (8 // ways))
    return col_idx // (unit * ways), row_idx, chunk * unit + col_idx % unit


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> ProgramLayout:
    """Swizzled, or row-major if the tile `is_smooth`: its rows are in an order that is free of conflicts already."""
    return (make_linear_layout if is_smooth else make_swizzled_layout)(shared_buf)
