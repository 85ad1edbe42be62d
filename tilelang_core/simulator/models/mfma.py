"""MFMA. Which lane holds which element is taken from "Matrix Fused Multiply-Add" in AMD's CDNA instruction set
references, never from the compiler."""

from __future__ import annotations

import functools

import numpy as np

from ... import ir
from ...ir import dtypes, ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action
from .matrices import Fragments, warp_gemm


@functools.cache
def _operands(size: int, k: int, bits: int) -> tuple[Fragments, Fragments, Fragments]:
    """A, B and C of a square MFMA. A lane has one row of A, or one column of B and C."""
    lane, element = np.indices((64, size * k // 64))
    depth = lane // size * element.shape[1] + element
    a, b = Fragments(lane % size, depth), Fragments(depth, lane % size)
    lane, element = np.indices((64, size * size // 64))
    if bits == 64:
        return a, b, Fragments(4 * element + lane // size, lane % size)
    return a, b, Fragments(4 * (64 // size * (element // 4) + lane // size) + element % 4, lane % size)


@handles(ops.MFMA)
def _mfma(compiler: Compiler, call: ir.Call) -> Action:
    m, _, k = ir.attrs(call).shape
    return warp_gemm(compiler, call, _operands(m, k, dtypes.bits(ir.dtype_of(call.args[2]))), "MFMA", tf32=False)
