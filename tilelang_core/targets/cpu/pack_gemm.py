"""Packing of GEMM operands: each GEMM is left with on-chip operands of one dtype, and contiguous rows of B.

T.gemm(A, B, C, transpose_B=True)   ->   B_packed[i, j] = B[j, i]; T.gemm(A, B_packed, C)
"""

from __future__ import annotations

from typing import Any

from ... import ir
from ...ir import dtypes, ops
from ...passes.analysis.gemm import Gemm
from ...passes.analysis.sparsity import densified
from ...passes.driver import Compilation, kernel_pass


@kernel_pass
def expand_sparse_operands(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Writes out the left operand of each sparse GEMM, which becomes a dense one."""

    def visit(stmt: ir.Stmt) -> ir.Body:
        if (gemm := Gemm.of(stmt)) is None or gemm.metadata is None:
            return None
        expansion, dense = densified(gemm, compilation)
        return [expansion, dense.stmt()]

    return ir.rewrite(kernel.body, visit)


@kernel_pass
def pack_gemm_operands(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Copies the operands of each GEMM into the dtype and order that the processor multiplies fastest."""
    return ir.rewrite(kernel.body, lambda stmt: _pack(stmt, compilation) if ir.op_of(stmt) is ops.GEMM else None)


def _working_dtype(*operands: ir.Region) -> str:
    names = [ir.dtype_of(operand) for operand in operands]
    bits = max(32, *map(dtypes.bits, names))
    if any(map(dtypes.is_float, names)):
        return "float64" if "float64" in names else "float32"
    return f"int{bits}"


def _pack(stmt: ir.Stmt, compilation: Compilation) -> Any:
    a, b, c, accumulate = ir.args(stmt)
    options, dtype = ir.attrs(stmt), _working_dtype(a, b, c)
    before: list[ir.Stmt] = []

    def packed(region: ir.Region, transpose: bool, overwritten: bool) -> ir.Region:
        if ir.dtype_of(region) == dtype and ir.scope_of(region.source) != "global" and not (transpose or overwritten):
            return region
        shape = [ir.as_int(extent) for extent in ir.extents(region)[-2:]][:: -1 if transpose else 1]
        tile = ir.buffer(compilation.fresh(f"{region.source.name}_packed"), shape, dtype, "local")
        indices = (ir.var("i"), ir.var("j"))
        *leading, row, column = ir.starts(region)
        down, across = indices[:: -1 if transpose else 1]
        element = ir.load(region.source, [*leading, ir.add(row, down), ir.add(column, across)])
        copy = ir.loop(indices[0], shape[0], ir.loop(indices[1], shape[1], ir.store(tile, indices, element)))
        before.extend((ir.allocate(tile), copy))
        return ir.whole(tile)

    for region in (a, b, c):
        if any(ir.as_int(extent) is None for extent in ir.extents(region)):
            raise ir.error(f"T.gemm needs constant sizes, but was given {ir.show(region)}.", "Use whole tiles.")
    left = packed(a, False, a.source.same_as(c.source))
    right = packed(b, options.transpose_b, b.source.same_as(c.source))
    sums = packed(c, False, False)
    gemm = ops.GEMM.stmt(left, right, sums, accumulate, transpose_a=options.transpose_a)
    return [before, gemm, None if sums is c else ops.COPY.stmt(sums, c)]
