"""Groups of threads that wait for each other run side by side, whatever their order in the text.

A barrier for all the threads between two such roles would hang: the first waits for the second, which waits at the
barrier. So the roles are enclosed in one statement, and conversions and barriers go around that.
"""

from __future__ import annotations

from ... import ir
from ...ir import Effect
from ..analysis.ordering import is_barrier


def enclosed(body: ir.Body, group: tuple[int, int]) -> ir.Stmt:
    """With each run of roles, from the first that waits, inside a group of all the threads."""
    if not ir.calls_that_may(body, Effect.WAITS_FOR_GROUP):
        return ir.seq(body)
    stmts, result = [_enclosed_inside(stmt, group) for stmt in ir.statements(body)], []
    while stmts:
        length = _run_length(stmts) if ir.calls_that_may(_roles(stmts[0]), Effect.WAITS_FOR_GROUP) else 1
        run, stmts = stmts[:length], stmts[length:]
        declarations = [stmt for stmt in run if type(stmt) is ir.AllocBuffer]
        rest = [stmt for stmt in run if type(stmt) is not ir.AllocBuffer]
        if length > 1 and ir.variables(stmts).isdisjoint(ir.defined_in(rest)):
            run = [*declarations, ir.ThreadGroup(*group, rest, run[0].span).stmt()]
        result += run
    return ir.seq(result)


def _enclosed_inside(stmt: ir.Stmt, group: tuple[int, int]) -> ir.Stmt:
    if ir.is_collective(stmt):
        return stmt
    inner = ir.ThreadGroup.of(stmt)
    return ir.map_blocks(stmt, lambda child: enclosed(child, (inner.first, inner.count) if inner else group))


def _roles(stmt: ir.Stmt) -> list[ir.Stmt]:
    return ir.find(stmt, ir.AttrStmt)


def _run_length(stmts: list[ir.Stmt]) -> int:
    """The statements up to the last role that comes before anything which all the threads do together."""
    length = 1
    for position, stmt in enumerate(stmts):
        if is_for_all(stmt):
            break
        length = position + 1 if _roles(stmt) else length
    return length


def is_for_all(stmt: ir.Stmt) -> bool:
    """Whether a statement has work or a barrier for all the threads that reach it."""
    if ir.is_collective(stmt) or is_barrier(stmt, Effect.BLOCK_BARRIER | Effect.CLUSTER_BARRIER):
        return True
    return not ir.ThreadGroup.of(stmt) and any(map(is_for_all, ir.blocks_of(stmt)))
