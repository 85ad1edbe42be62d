"""WGMMA can overwrite its accumulator, which saves setting it to zero."""

from __future__ import annotations

import dataclasses

from ... import ir
from ...ir import ops
from ..analysis.gemm import Gemm, asynchronous_family
from ..building import regions
from ..driver import Compilation, kernel_pass


@kernel_pass
def fold_clears(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Folds the clearing of an accumulator into the first WGMMA GEMM that adds to it."""
    if not asynchronous_family(compilation.target) or not ir.calls(kernel.body, ops.GEMM):
        return kernel.body
    return _Folder(ir.Storage(kernel.body)).block(kernel.body, facts)


class _Folder:
    def __init__(self, storage: ir.Storage) -> None:
        self.storage = storage

    def block(self, body: ir.Stmt, facts: ir.Facts) -> ir.Body:
        pending, result = ir.statements(body), []
        while pending:
            stmt = pending.pop(0)
            # A skipped mask leaves its clear in the else arm, and the GEMM must then add to what the other stored.
            masked = type(stmt) is ir.IfThenElse and stmt.else_case is not None and ir.is_arithmetic(stmt.condition)
            buffer = _cleared(stmt.else_case if masked else stmt)
            accumulate = stmt.condition if masked else ir.expr(False)
            rest = None if buffer is None else self.first_use(pending, buffer, accumulate, facts)
            if rest is None:
                result.append(stmt if ir.is_collective(stmt) else ir.descend(stmt, facts, self.block))
            else:
                pending = rest
                with ir.at(stmt.span):
                    result.append(ir.if_then(stmt.condition, stmt.then_case) if masked else None)
            facts = facts.after(stmt)
        return result

    def first_use(
        self, stmts: list[ir.Stmt], buffer: ir.Buffer, accumulate: ir.Expr, facts: ir.Facts
    ) -> list[ir.Stmt] | None:
        """The statements with their first use of `buffer` adding only if `accumulate`; None if that is no GEMM."""
        for at, stmt in enumerate(stmts):
            if buffer in self.storage.touched(stmt) or ir.has_jump(stmt):
                user = self.folded(stmt, buffer, accumulate, facts)
                return None if user is None else [*stmts[:at], user, *stmts[at + 1 :]]
        return None

    def folded(self, stmt: ir.Stmt, buffer: ir.Buffer, accumulate: ir.Expr, facts: ir.Facts) -> ir.Stmt | None:
        """The same for one statement: the GEMM itself, or a loop that is sure to reach it."""
        if gemm := Gemm.of(stmt):
            fits = gemm.in_background and gemm.c.buffer.same_as(buffer) and ir.as_int(gemm.accumulate) == 1
            with ir.at(stmt.span):
                return dataclasses.replace(gemm, accumulate=accumulate).stmt() if fits else None
        if type(stmt) is not ir.For or ir.is_collective(stmt):
            return None
        if facts.exact(stmt.extent).low < 1 or ir.has_jump(stmt.body):
            return None
        accumulate = ir.binary(ir.Or, accumulate, ir.lt(0, stmt.loop_var))
        body = self.first_use(ir.statements(stmt.body), buffer, accumulate, facts.inside(stmt))
        return None if body is None else ir.map_blocks(stmt, lambda _: body)


def _cleared(stmt: ir.Stmt) -> ir.Buffer | None:
    """The fragment that a statement sets wholly to zero."""
    if ir.op_of(stmt) is not ops.FILL or ir.attrs(stmt):
        return None
    region, value = ir.args(stmt)
    is_zero = type(value) in (ir.IntImm, ir.FloatImm) and value.value == 0
    return region.source if is_zero and ir.scope_of(region.source) == "fragment" and regions.is_whole(region) else None
