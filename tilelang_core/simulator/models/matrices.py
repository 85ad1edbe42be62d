"""What all GEMMs share: matrices spread over the lanes' registers, and the arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import ir
from ...errors import SimulationError
from ...ir import dtypes
from ..engine import arithmetic
from ..engine.compiler import Compiler
from ..engine.lanes import Action, Lanes, worst
from ..engine.operands import LaneOperand
from .warps import require_whole


class Fragments:
    """A matrix spread over lanes: the row and the column of each element of each lane."""

    def __init__(self, rows: Any, columns: Any) -> None:
        self.lanes, self.length = rows.shape
        self.shape = int(rows.max()) + 1, int(columns.max()) + 1
        self._places = (rows * self.shape[1] + columns).reshape(-1)
        self._holders = np.argsort(self._places)

    def gather(self, values: Any) -> Any:
        """The matrix of each warp, from its lanes' elements."""
        return values.reshape(-1, len(self._places)).take(self._holders, axis=1).reshape(-1, *self.shape)

    def scatter(self, matrices: Any) -> Any:
        return matrices.reshape(-1, len(self._places)).take(self._places, axis=1).reshape(-1, self.length)


def multiply(a: Any, b: Any, c: Any, dtype: str, tf32: bool) -> Any:
    """a @ b + c as `dtype`; c may be None. Products are exact, and are summed in at least the accumulator's width."""
    if tf32:
        a, b = (arithmetic.to_tf32(each) if each.dtype == np.float32 else each for each in (a, b))
    if dtypes.is_float(dtype):
        working = arithmetic.working_type(dtype)
        product = a.astype(working) @ b.astype(working)
    elif max(a.dtype.itemsize, b.dtype.itemsize) == 1:
        working, product = "int64", (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    else:
        working, product = "int64", a.astype(np.int64) @ b.astype(np.int64)
    return arithmetic.caster(working, dtype)(product if c is None else product + c.astype(working))


def expanded(kept: Any, taint: Any, metadata: Any, metadata_taint: Any) -> tuple[Any, Any]:
    """Sparse matrices written out, with a taint for each row. Two bits of `metadata` place each element."""
    bits, is_wide = 8 * metadata.dtype.itemsize, kept.dtype.itemsize == 4
    places = metadata.astype(np.int64)[..., None] >> np.arange(0, bits, 4 if is_wide else 2) & 3
    places, column = places.reshape(kept.shape), np.arange(kept.shape[-1])
    dense = np.zeros((*kept.shape[:-1], 2 * len(column)), kept.dtype)
    np.put_along_axis(dense, column * 2 + places // 2 if is_wide else column // 2 * 4 + places, kept, -1)
    return dense, worst(*(each if each is None else each.max(-1, keepdims=True) for each in (taint, metadata_taint)))


def gemm_taint(a: Any, b: Any, c: Any, shape: tuple[int, ...]) -> Any:
    """An undefined element of A spoils its row of the result, and one of B its column."""
    rows = None if a is None else a.max(axis=-1, keepdims=True)
    taint = worst(worst(rows, None if b is None else b.max(axis=-2, keepdims=True)), c)
    return None if taint is None else np.broadcast_to(taint, shape)


def operand_registers(compiler: Compiler, region: ir.Region, fragments: Fragments, action: str) -> LaneOperand:
    place = LaneOperand(compiler, region, action)
    if place.length != fragments.length:
        message = f"the {action} takes {fragments.length} elements of {place.name} from each thread, not {place.length}"
        raise place.site.error(SimulationError, message)
    return place


def gather(fragments: Fragments, values: Any, taint: Any) -> tuple[Any, Any]:
    return fragments.gather(values), None if taint is None else fragments.gather(taint)


def warp_gemm(compiler: Compiler, call: ir.Call, tables: tuple[Fragments, ...], action: str, tf32: bool) -> Action:
    """An instruction by which one warp adds A @ B to C, with a table for each of the three."""
    places = [operand_registers(compiler, *each, action) for each in zip(call.args, tables, strict=True)]
    result, table = places[2], tables[2]

    def gemm(lanes: Lanes) -> None:
        require_whole(lanes, table.lanes, result.site)
        operands = [gather(each, *place.read(lanes)) for place, each in zip(places, tables, strict=True)]
        (a, a_taint), (b, b_taint), (c, c_taint) = operands
        taint = gemm_taint(a_taint, b_taint, c_taint, c.shape)
        values = table.scatter(multiply(a, b, c, result.dtype, tf32))
        result.write(lanes, values, None if taint is None else table.scatter(taint))

    return gemm
