"""Whether only some threads of a block return."""

from __future__ import annotations

from ... import ir
from ...ir import ops


def returns_unevenly(stmt: ir.Stmt, divergence: ir.Divergence) -> bool:
    if not ir.calls(stmt, ops.THREAD_RETURN) or is_return(stmt):
        return False
    splits = type(stmt) is ir.AttrStmt or ir.is_collective(stmt) or divergence.splits(stmt)
    return splits or any(returns_unevenly(child, divergence) for child in ir.blocks_of(stmt))


def is_return(stmt: ir.Stmt) -> bool:
    return ir.op_of(stmt) is ops.THREAD_RETURN
