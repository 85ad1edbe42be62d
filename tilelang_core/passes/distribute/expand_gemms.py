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
        first, loads, operands = ir.mul(step, depth), [], []
        for operand, layout, dtype in zip((gemm.a, gemm.b), layouts, instruction.dtypes, strict=False):
            if ir.scope_of(operand.buffer) == "fragment":
                extents = layout.shape if operand.depth_last else layout.shape[::-1]
                region = ir.region(operand.buffer, operand.element(0, first), extents)
                operands.append(GemmOperand(region, operand.depth_last))
                continue
            held = compilation.scratch(f"{operand.buffer.name}_operand", layout.shape, dtype, "fragment")
            compilation.record(held, layout, f"the {family.name} GEMM needs it")
            loads += [ir.allocate(held, layout=layout), operand.load_into(held, first)]
            operands.append(GemmOperand(ir.whole(held), True))
        part = dataclasses.replace(gemm, a=operands[0], b=operands[1], accumulate=ir.expr(True)).stmt()
        zero = ir.const(0, instruction.dtypes[2])
        clear = ir.if_then(ir.negate(gemm.accumulate), ops.FILL.stmt(gemm.c.region, zero))
        return [clear, ir.loop(step, k // depth, [loads, part], ir.ForKind.UNROLLED)]

    return ir.rewrite_knowing(kernel.body, facts, visit)
