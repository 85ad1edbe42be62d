"""mma.sp and wgmma.sp. Which thread holds which metadata is taken from "Sparse matrix storage" in the PTX ISA."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ... import ir
from ...errors import SimulationError
from ...ir import dtypes, ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Lanes, single, uniform
from ..engine.operands import LaneOperand
from ..memory.records import Actor
from .matrices import Fragments, expanded, gather, gemm_taint, multiply, operand_registers
from .mma import nvidia_a, nvidia_b, nvidia_c
from .warps import require_whole
from .wgmma import WarpGroupGemm


@functools.cache
def _holders(rows: int, bits: int, selector: int) -> tuple[Any, Any]:
    """For each 16 bits of each row's metadata, the thread that gives them and the half of its register."""
    row, unit = np.indices((rows, 4 if bits == 8 else 2))
    quad, is_lower = row // 16 * 32 + row % 8 * 4, row % 16 // 8
    if bits == 8:
        return quad + unit // 2 * 2 + is_lower, unit % 2
    return quad + 2 * selector + unit, is_lower


class _Metadata:
    """The last two operands of an instruction."""

    def __init__(self, compiler: Compiler, call: ir.Call, rows: int, dtype: str, action: str) -> None:
        self.registers = LaneOperand(compiler, call.args[-2], action)
        self._selector = compiler.defined(call.args[-1], "selects the threads that give metadata")
        self._rows, self._bits = rows, dtypes.bits(dtype)

    def expand(self, lanes: Lanes, kept: Any, taint: Any, read: tuple[Any, Any]) -> tuple[Any, Any]:
        """The dense matrices and their taint, from those of the kept elements and what the registers hold."""
        selector, site = uniform(self._selector(lanes)), self.registers.site
        if selector.ndim or single(selector) not in ((0,) if self._bits == 8 else (0, 1)):
            raise site.error(SimulationError, f"the {site.action} has no sparsity selector {selector}")
        thread, half = _holders(self._rows, self._bits, single(selector))
        words, spoiled = (
            each if each is None else each.reshape(-1, 2 * self._rows, 2)[:, thread, half] for each in read
        )
        return expanded(kept.reshape(-1, *kept.shape[-2:]), taint, words, spoiled)


@handles(ops.MMA_SP)
def _mma_sp(compiler: Compiler, call: ir.Call) -> Action:
    (m, n, k), dtype = ir.attrs(call).shape, ir.dtype_of(call.args[0])
    tables: list[Fragments] = [nvidia_a(m, k // 2, dtypes.bits(dtype)), nvidia_b(k, dtypes.bits(dtype)), nvidia_c(m, n)]
    places = [operand_registers(compiler, *each, "sparse MMA") for each in zip(call.args, tables, strict=False)]
    metadata, result = _Metadata(compiler, call, m, dtype, "sparse MMA"), places[2]

    def gemm(lanes: Lanes) -> None:
        require_whole(lanes, 32, result.site)
        kept, (b, b_taint), (c, c_taint) = (gather(t, *p.read(lanes)) for p, t in zip(places, tables, strict=True))
        a, a_taint = metadata.expand(lanes, *kept, metadata.registers.read(lanes))
        taint = gemm_taint(a_taint, b_taint, c_taint, c.shape)
        values = tables[2].scatter(multiply(a, b, c, result.dtype, tf32=True))
        result.write(lanes, values, None if taint is None else tables[2].scatter(taint))

    return gemm


@handles(ops.WGMMA_SP)
class _SparseWarpGroupGemm(WarpGroupGemm):
    sparsity = 2

    def __init__(self, compiler: Compiler, call: ir.Call) -> None:
        super().__init__(compiler, call)
        self._metadata = _Metadata(compiler, call, 64, ir.attrs(call).a_dtype, "WGMMA")

    def left(self, lanes: Lanes, actor: Actor) -> tuple[Any, Any]:
        place = self._metadata.registers
        array, index = self.take(lanes, place, accumulator=False)
        return self._metadata.expand(lanes, *super().left(lanes, actor), array.read(lanes, place.site, index, actor))
