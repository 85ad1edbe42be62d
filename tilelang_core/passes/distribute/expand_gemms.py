"""Register tiling of GEMMs, for the instructions that read their operands from registers: one step of k at a time.

Before:  gemm(A_shared, B_shared, C)
After:   for step in unroll(K / 16): a = A_shared[:, step]; b = B_shared[step, :]; gemm(a, b, C)
"""

from __future__ import annotations

import dataclasses

from ... import ir
from ...ir import ops
from ..analysis.gemm import Gemm, GemmOperand
from ..driver import Compilation, kernel_pass


@kernel_pass
def expand_products(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Loads the shared operands of warp-level GEMMs into registers, a step of K at a time."""

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        gemm = Gemm.of(stmt)
        if gemm is None or (family := gemm.family(compilation.target)).reads_shared:
            return None
        instruction = gemm.instruction(compilation.target)
        (m, n, k), depth = gemm.size, instruction.shape[2]
        layouts = instruction.tiled((m, n, depth), gemm.warps, here.group[1])
        step = ir.var("step")
        loads, operands = [], []
        for operand, layout, dtype in zip((gemm.a, gemm.b), layouts, instruction.dtypes, strict=False):
            if ir.scope_of(operand.buffer) == "fragment":
                operands.append(_part(operand, step, k // depth))
                continue
            held = compilation.scratch(f"{operand.buffer.name}_operand", layout.shape, dtype, "fragment")
            compilation.record(held, layout, f"the {family.name} GEMM needs it")
            loads += [ir.allocate(held, layout=layout), operand.load_into(held, ir.mul(step, layout.shape[1]))]
            operands.append(GemmOperand(ir.whole(held), True))
        metadata = _part(gemm.metadata, step, k // depth) if gemm.metadata else None
        part = dataclasses.replace(gemm, a=operands[0], b=operands[1], metadata=metadata, accumulate=ir.expr(True))
        zero = ir.const(0, instruction.dtypes[2])
        clear = ir.if_then(ir.negate(gemm.accumulate), ops.FILL.stmt(gemm.c.region, zero))
        return [clear, ir.loop(step, k // depth, [loads, part.stmt()], ir.ForKind.UNROLLED)]

    return ir.rewrite_knowing(kernel.body, facts, visit)


def _part(operand: GemmOperand, step: ir.Var, steps: int) -> GemmOperand:
    """What one step of k takes of a fragment."""
    rows, depth = operand.shape[0], operand.shape[1].value // steps
    extents = (rows, depth) if operand.depth_last else (depth, rows)
    return GemmOperand(ir.region(operand.buffer, operand.element(0, ir.mul(step, depth)), extents), operand.depth_last)
