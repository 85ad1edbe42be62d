"""Copies and fills as parallel loops, which layout inference and vectorisation then treat like the user's own."""

from __future__ import annotations

from ... import ir
from ...ir import ops
from ..building.copy_loops import as_loop
from ..driver import Compilation, kernel_pass


@kernel_pass
def expand_copies(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Turns each remaining copy and fill into a parallel loop."""

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Stmt | None:
        return as_loop(stmt, here, compilation) if ir.op_of(stmt) in (ops.COPY, ops.FILL) else None

    return ir.rewrite_knowing(kernel.body, facts, visit)
