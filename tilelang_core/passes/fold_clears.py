"""WGMMA can overwrite its accumulator, which saves setting it to zero."""

from __future__ import annotations

import dataclasses

from .. import ir
from ..ir import ops
from . import regions
from .driver import Compilation, kernel_pass
from .products import Product


@kernel_pass
def fold_clears(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Folds the clearing of an accumulator into the first WGMMA product that adds to it."""
    storage = ir.Storage(kernel.body)

    def first_use(stmts: list[ir.Stmt], start: int, buffer: ir.Buffer) -> int | None:
        later = (
            at for at in range(start, len(stmts)) if buffer in storage.touched(stmts[at]) or ir.has_jump(stmts[at])
        )
        return next(later, None)

    def folded(stmt: ir.Stmt, buffer: ir.Buffer, accumulate: ir.Expr, here: ir.Facts) -> ir.Stmt | None:
        """The statement with its first product on `buffer` adding only if `accumulate`; None if that is not its first use."""
        if product := Product.of(stmt):
            fits = product.is_wgmma and product.c.buffer.same_as(buffer) and ir.as_int(product.accumulate) == 1
            with ir.at(stmt.span):
                return dataclasses.replace(product, accumulate=accumulate).stmt() if fits else None
        if type(stmt) is not ir.For or ir.is_collective(stmt) or here.exact(stmt.extent).low < 1:
            return None
        body = ir.statements(stmt.body)
        uses = [at for at, each in enumerate(body) if buffer in storage.touched(each)]
        inner = (
            None
            if ir.has_jump(body) or not uses
            else folded(body[uses[0]], buffer, ir.binary(ir.Or, accumulate, ir.lt(0, stmt.loop_var)), here.inside(stmt))
        )
        return None if inner is None else ir.map_blocks(stmt, lambda _: [body[: uses[0]], inner, body[uses[0] + 1 :]])

    def block(body: ir.Stmt, here: ir.Facts) -> ir.Body:
        stmts, result = ir.statements(body), []
        for position, stmt in enumerate(stmts):
            stmt = stmts[position]
            masked = type(stmt) is ir.IfThenElse and stmt.else_case is not None and ir.is_arithmetic(stmt.condition)
            buffer = _cleared(stmt.else_case if masked else stmt)
            at = None if buffer is None else first_use(stmts, position + 1, buffer)
            user = None if at is None else folded(stmts[at], buffer, stmt.condition if masked else ir.expr(False), here)
            if at is None or user is None:
                result.append(stmt if ir.is_collective(stmt) else ir.descend(stmt, here, block))
            else:
                stmts[at] = user
                with ir.at(stmt.span):
                    result.append(ir.if_then(stmt.condition, stmt.then_case) if masked else None)
            here = here.after(stmt)
        return result

    return block(kernel.body, facts) if compilation.has("wgmma") and ir.calls(kernel.body, ops.GEMM) else kernel.body


def _cleared(stmt: ir.Stmt) -> ir.Buffer | None:
    if ir.op_of(stmt) is not ops.FILL or ir.attrs(stmt):
        return None
    region, value = ir.args(stmt)
    is_zero = type(value) in (ir.IntImm, ir.FloatImm) and value.value == 0
    return region.source if is_zero and ir.scope_of(region.source) == "fragment" and regions.is_whole(region) else None
