"""Accumulator initialisation (beta = 0): an asynchronous GEMM can overwrite its accumulator, which saves clearing it.

Before:  clear(C); for k: gemm(A, B, C)
After:   for k: gemm(A, B, C, accumulate=k > 0)
"""

from __future__ import annotations

import dataclasses

from ... import ir
from ...ir import ops
from ..analysis.gemm import Gemm, asynchronous_family
from ..building import regions
from ..driver import Compilation, kernel_pass


@kernel_pass
def fold_clears(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Folds the clearing of an accumulator into the first asynchronous GEMM that adds to it."""
    if not asynchronous_family(compilation.target) or not ir.calls(kernel.body, ops.GEMM):
        return kernel.body
    return _Folder(ir.Storage(kernel.body), compilation).block(kernel.body, facts)


class _Folder:
    def __init__(self, storage: ir.Storage, compilation: Compilation) -> None:
        self.storage, self.compilation = storage, compilation

    def block(self, body: ir.Stmt, facts: ir.Facts) -> ir.Body:
        pending, result = ir.statements(body), []
        while pending:
            stmt = pending.pop(0)
            # A skipped mask leaves its clear in the else arm, and the GEMM must then add to what the other stored.
            masked = type(stmt) is ir.IfThenElse and stmt.else_case is not None and ir.is_arithmetic(stmt.condition)
            buffer = _cleared(stmt.else_case if masked else stmt)
            accumulate = stmt.condition if masked else ir.expr(False)
            is_spare = buffer is not None and self.is_first_added_to(buffer, pending)
            rest = self.first_use(pending, buffer, accumulate, facts) if is_spare else None
            if buffer is not None and isinstance(rest, str):
                self.compilation.remark(
                    f"`{buffer.name}` is cleared here, and not by its first GEMM: {rest}", stmt.span
                )
            if not isinstance(rest, list):
                result.append(stmt if ir.is_collective(stmt) else ir.descend(stmt, facts, self.block))
            else:
                pending = rest
                with ir.at(stmt.span):
                    result.append(ir.if_then(stmt.condition, stmt.then_case) if masked else None)
            facts = facts.after(stmt)
        return result

    def is_first_added_to(self, buffer: ir.Buffer, stmts: list[ir.Stmt]) -> bool:
        """Whether nothing reads the zeros before an asynchronous GEMM adds to them."""
        uses = (each for stmt in stmts for each in ir.accesses(stmt) if self.storage.of(each.buffer).same_as(buffer))
        gemm = next((Gemm.of(each.call) for each in uses), None)
        return bool(gemm and gemm.in_background and gemm.c.buffer.same_as(buffer) and ir.as_int(gemm.accumulate) == 1)

    def first_use(
        self, stmts: list[ir.Stmt], buffer: ir.Buffer, accumulate: ir.Expr, facts: ir.Facts
    ) -> list[ir.Stmt] | str:
        """The statements with that GEMM adding only if `accumulate`, or why it may not be the first to run."""
        at, stmt = next(
            (at, stmt) for at, stmt in enumerate(stmts) if buffer in self.storage.touched(stmt) or ir.has_jump(stmt)
        )
        if gemm := Gemm.of(stmt):
            with ir.at(stmt.span):
                return [*stmts[:at], dataclasses.replace(gemm, accumulate=accumulate).stmt(), *stmts[at + 1 :]]
        is_loop = type(stmt) is ir.For and not ir.is_collective(stmt)
        if ir.has_jump(stmt.body if is_loop else stmt):
            return "a break, continue or return may skip that GEMM"
        if not is_loop:
            return "that GEMM runs under a condition"
        if facts.exact(stmt.extent).low < 1:
            line = ir.location(stmt.span)[1]
            return f"the loop at line {line} may not run; if it always does, use clear_accum in its first iteration"
        accumulate = ir.binary(ir.Or, accumulate, ir.lt(0, stmt.loop_var))
        body = self.first_use(ir.statements(stmt.body), buffer, accumulate, facts.inside(stmt))
        return body if isinstance(body, str) else [*stmts[:at], ir.map_blocks(stmt, lambda _: body), *stmts[at + 1 :]]


def _cleared(stmt: ir.Stmt) -> ir.Buffer | None:
    """The fragment that a statement sets wholly to zero."""
    if ir.op_of(stmt) is not ops.FILL or ir.attrs(stmt).given:
        return None
    region, value = ir.args(stmt)
    is_zero = type(value) in (ir.IntImm, ir.FloatImm) and value.value == 0
    return region.source if is_zero and ir.scope_of(region.source) == "fragment" and regions.is_whole(region) else None
