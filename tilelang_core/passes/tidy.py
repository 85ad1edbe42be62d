"""Removes what the lowering left unused, so that the generated source is short."""

from __future__ import annotations

from collections import Counter

from .. import ir
from . import allocations
from .driver import Compilation, kernel_pass


@kernel_pass
def tidy(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Drops unused names and buffers, empty branches and assumptions."""
    uses = Counter(ir.find(kernel.body, ir.Var))

    def block(body: ir.Stmt) -> list[ir.Stmt]:
        kept = []
        for stmt in reversed(ir.statements(body)):
            stmt = ir.map_blocks(stmt, block)
            inner = ir.blocks_of(stmt)
            is_empty = bool(inner) and not ir.statements(inner) and type(stmt) is not ir.While
            is_unused = type(stmt) is ir.Bind and uses[stmt.var] == 1
            if (is_empty or is_unused or ir.op_of(stmt) is ir.ops.ASSUME) and (
                ir.op_of(stmt) is ir.ops.ASSUME or ir.is_pure(ir.own_exprs(stmt))
            ):
                uses.subtract(ir.find(ir.own_exprs(stmt), ir.Var))
            else:
                kept.append(stmt)
        return kept[::-1]

    return allocations.without_unused(block(kernel.body))
