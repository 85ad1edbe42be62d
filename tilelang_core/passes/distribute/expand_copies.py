"""Lowering of copies and fills to parallel loops, which layout inference and vectorization treat like the user's own.

T.copy(A[r : r + 64, :], S)   ->   for i, j in T.Parallel(64, n): S[i, j] = A[r + i, j]
"""

from __future__ import annotations

from ... import ir
from ...ir import ops
from ..building.copy_loops import as_loop
from ..driver import Compilation, kernel_pass


@kernel_pass
def expand_copies(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Turns each remaining copy and fill into a parallel loop."""

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Stmt | None:
        if not ir.calls(stmt, ops.COPY, ops.FILL):
            return stmt
        return None if ir.blocks_of(stmt) else as_loop(stmt, here, compilation)

    return ir.rewrite_knowing(kernel.body, facts, visit)
