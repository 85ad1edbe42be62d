"""Warp-level products read their operands from registers, one step of k at a time."""

from __future__ import annotations

import dataclasses

from ... import ir
from ...ir import ops
from ..analysis.gemm import Operand, Product, load_operand, tiled
from ..driver import Compilation, kernel_pass


@kernel_pass
def expand_products(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Loads the shared operands of warp-level products into registers, a step of K at a time."""

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        product = Product.of(stmt)
        if product is None or product.is_wgmma:
            return None
        instruction = product.instruction(compilation.target)
        (m, n, k), depth = product.size, instruction.shape[2]
        layouts = tiled(instruction, (m, n, depth), product.options["warps"], here.group[1])
        step = ir.var("step")
        first, loads, operands = ir.mul(step, depth), [], []
        for operand, layout, dtype in zip((product.a, product.b), layouts, product.options["types"], strict=False):
            if ir.scope_of(operand.buffer) == "fragment":
                extents = layout.shape if operand.depth_last else layout.shape[::-1]
                region = ir.region(operand.buffer, operand.element(0, first), extents)
                operands.append(Operand(region, operand.depth_last))
                continue
            held = compilation.scratch(f"{operand.buffer.name}_operand", layout.shape, dtype, "fragment")
            compilation.record(held, layout, f"the {instruction.op.name} product needs it")
            loads += [ir.allocate(held, layout=str(layout)), load_operand(operand, held, first)]
            operands.append(Operand(ir.whole(held), True))
        part = dataclasses.replace(product, a=operands[0], b=operands[1], accumulate=ir.expr(True)).stmt()
        zero = ir.const(0, instruction.c_dtype)
        clear = ir.if_then(ir.negate(product.accumulate), ops.FILL.stmt(product.c.region, zero))
        return [clear, ir.loop(step, k // depth, [loads, part], ir.ForKind.UNROLLED)]

    return ir.rewrite_knowing(kernel.body, facts, visit)
