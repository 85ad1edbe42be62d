"""`ldmatrix` and `stmatrix`: a warp's moves of 8x8 matrices."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ... import ir
from ...ir import ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Lanes
from ..engine.operands import LaneOperand
from .copies import sized
from .warps import require_whole

_WARP = 32
_ROW_BYTES = 16


@functools.cache
def _matrix_bytes(matrices: int, transpose: bool) -> Any:
    """For each byte of each lane's registers in turn, its place among the warp's rows of 16 bytes.

    Lanes 8j to 8j + 7 give the rows of matrix j. Register j of lane l holds the 16-bit elements 2 (l % 4) and the next
    of row l // 4 of that matrix, or of its transpose.
    """
    lane, matrix, half, byte = np.indices((_WARP, matrices, 2, 2))
    row, column = lane // 4, 2 * (lane % 4) + half
    if transpose:
        row, column = column, row
    return ((8 * matrix + row) * _ROW_BYTES + 2 * column + byte).reshape(-1)


def _rearrange(values: Any, taint: Any, order: Any, target: LaneOperand) -> tuple[Any, Any]:
    """Permute the bytes of each warp, into runs of the target's elements."""
    width = target.safe.dtype.itemsize
    moved = np.ascontiguousarray(values).view(np.uint8).reshape(-1, len(order)).take(order, axis=1)
    if taint is not None:
        taint = taint.repeat(values.dtype.itemsize).reshape(-1, len(order)).take(order, axis=1)
        taint = taint.reshape(-1, target.length, width).max(axis=2)
    return moved.view(target.safe.dtype).reshape(-1, target.length), taint


@handles(ops.LDMATRIX, ops.STMATRIX)
def _move_matrices(compiler: Compiler, call: ir.Call) -> Action:
    loads = ir.op_of(call) is ops.LDMATRIX
    own, row = call.args if loads else reversed(call.args)
    registers = sized(LaneOperand(compiler, own, "write" if loads else "read"), (4, 8, 16)).aligned(4)
    extents = [*ir.extents(row)[:-1], ir.const(8 * _ROW_BYTES // ir.dtypes.bits(ir.dtype_of(row)))]
    rows = LaneOperand(
        compiler, ir.region(row.source, ir.starts(row), extents), "ldmatrix" if loads else "stmatrix"
    ).aligned()
    matrices = registers.bytes // 4
    order = _matrix_bytes(matrices, ir.attrs(call).transpose)
    inverse = np.argsort(order)

    def addressing(lanes: Lanes) -> Lanes:
        require_whole(lanes, _WARP, rows.site)
        return lanes if matrices == 4 else lanes.where(lanes.threads % _WARP < 8 * matrices)

    if loads:
        return lambda lanes: registers.write(lanes, *_rearrange(*rows.read(addressing(lanes)), order, registers))
    return lambda lanes: rows.write(addressing(lanes), *_rearrange(*registers.read(lanes), inverse, rows))
