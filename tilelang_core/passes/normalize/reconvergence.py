"""Reconvergence. Barriers and conversions need all the threads, so none can follow a jump that only some of them take.

if tx >= 32: T.thread_return()   ->   if tx >= 32: goes_on = False
T.copy(A, S)                          if not tx >= 32: T.copy(A, S)
"""

from __future__ import annotations

from collections.abc import Callable

from ... import ir
from ...ir import ops
from ..analysis.divergence import Divergence
from ..driver import Compilation, kernel_pass

IsJump = Callable[[ir.Stmt], bool]


@kernel_pass
def rejoin_threads(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Turns `continue` and returns that only some threads take into branches, where the threads share tiles."""
    if not ir.find(kernel.body, ir.Continue) and not ir.calls(kernel.body, ops.THREAD_RETURN):
        return kernel.body
    divergence = Divergence.of(kernel)

    def is_uneven(stmt: ir.Stmt, is_jump: IsJump) -> bool:
        splits = type(stmt) is ir.AttrStmt or divergence.varies(ir.own_exprs(stmt))
        return _jumps(stmt, is_jump) and (splits or any(is_uneven(child, is_jump) for child in ir.blocks_of(stmt)))

    def branched(body: ir.Body, is_jump: IsJump) -> ir.Body:
        goes_on = compilation.scratch("goes_on", [1], "bool", "var")
        rest = _branched(ir.statements(body), is_jump, goes_on, kernel.thread)
        return [ir.allocate(goes_on), ir.store(goes_on, [0], True), rest]

    def visit(stmt: ir.Stmt) -> ir.Body:
        if ir.is_collective(stmt):
            return stmt
        if type(stmt) not in (ir.For, ir.While) or not is_uneven(stmt.body, _is_continue):
            return None
        if not _scopes(stmt) & {"shared", "fragment"} and not any(map(ir.is_collective, ir.walk(stmt))):
            return None
        return ir.map_blocks(stmt, lambda body: branched(ir.rewrite(body, visit), _is_continue))

    stmts = ir.statements(ir.rewrite(kernel.body, visit))
    first = next((at for at, stmt in enumerate(stmts) if divergence.returns_unevenly(stmt)), len(stmts))
    # A barrier does not wait for threads that have returned, but their part of a tile is gone with them.
    rest = stmts[first + 1 :]
    misses_parts = "fragment" in _scopes(rest) and ir.Kind.SYNC not in map(ir.kind_of, ir.walk(rest))
    if misses_parts or _shares_after_return(stmts[first:], False):  # `settle_threads` decides what the others share.
        return ir.seq([stmts[:first], branched(stmts[first:], _is_return)])
    return ir.seq(stmts)


def _shares_after_return(stmts: list[ir.Stmt], returned: bool) -> bool:
    """Whether shared work can come after a return."""
    for stmt in stmts:
        returns = bool(ir.calls(stmt, ops.THREAD_RETURN))
        if ir.is_collective(stmt):
            if returned:
                return True
        elif type(stmt) in (ir.For, ir.While, ir.IfThenElse, ir.AttrStmt):
            again = returned or (returns and type(stmt) in (ir.For, ir.While))
            if any(_shares_after_return(ir.statements(arm), again) for arm in ir.blocks_of(stmt)):
                return True
        returned = returned or returns
    return False


def _is_return(stmt: ir.Stmt) -> bool:
    return ir.op_of(stmt) is ops.THREAD_RETURN


def _is_continue(stmt: ir.Stmt) -> bool:
    return type(stmt) is ir.Continue


def _scopes(body: ir.Body) -> set[str]:
    return {ir.scope_of(name) for name in ir.variables(body) if ir.is_buffer(name)}


def _jumps(stmt: ir.Stmt, is_jump: IsJump) -> bool:
    """Whether a statement has such a jump that leaves it."""
    inner = () if type(stmt) in (ir.For, ir.While) and is_jump is _is_continue else ir.blocks_of(stmt)
    return is_jump(stmt) or any(_jumps(child, is_jump) for child in inner)


def _breaking(loop: ir.Stmt, goes_on: ir.Buffer) -> ir.Stmt:
    """A loop in which a return clears the flag and breaks instead."""
    if ir.is_collective(loop):
        raise ir.error(
            "a thread that returns inside T.Parallel leaves its part of the later tile work undone",
            "use `continue`, which ends only the iteration",
            loop.span,
        )

    def visit(stmt: ir.Stmt) -> ir.Body:
        if _is_return(stmt):
            return [ir.store(goes_on, [0], False), ir.Break(stmt.span)]
        if type(stmt) in (ir.For, ir.While) and _jumps(stmt, _is_return):
            return [_breaking(stmt, goes_on), ir.if_then(ir.negate(ir.load(goes_on, [0])), ir.Break(stmt.span))]
        return stmt if type(stmt) in (ir.For, ir.While) else None

    return ir.map_blocks(loop, lambda body: ir.rewrite(body, visit))


def _branched(stmts: list[ir.Stmt], is_jump: IsJump, goes_on: ir.Buffer, thread: ir.Var) -> ir.Body:
    """With what follows a jump under a flag; or under the jump's own test, which may tell which threads remain."""
    position = next((at for at, stmt in enumerate(stmts) if _jumps(stmt, is_jump)), None)
    if position is None:
        return stmts
    stmt = stmts[position]
    with ir.at(stmt.span):
        if is_jump(stmt):
            return [stmts[:position], ir.store(goes_on, [0], False)]
        stays, rest = ir.load(goes_on, [0]), _branched(stmts[position + 1 :], is_jump, goes_on, thread)
        if type(stmt) in (ir.For, ir.While):
            return [stmts[:position], _breaking(stmt, goes_on), ir.if_then(stays, rest)]
        group, first_arm = ir.ThreadGroup.of(stmt), ir.statements(ir.blocks_of(stmt)[0])
        always = any(map(is_jump, first_arm)) and not any(_jumps(arm, is_jump) for arm in ir.blocks_of(stmt)[1:])
        if always and group:
            stays = ir.binary(ir.Or, ir.lt(thread, group.first), ir.le(group.first + group.count, thread))
        elif always and ir.is_arithmetic(stmt.condition):
            stays = ir.negate(stmt.condition)
        marked = ir.map_blocks(stmt, lambda child: _branched(ir.statements(child), is_jump, goes_on, thread))
        return [stmts[:position], marked, ir.if_then(stays, rest)]
