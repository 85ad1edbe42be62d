"""Dead code elimination: removes what the lowering left unused, so that the generated source is short.

a = tx * 4; b = a + 1; B[tx] = 0   ->   B[tx] = 0
"""

from __future__ import annotations

from collections import Counter

from ... import ir
from ..building import allocations
from ..driver import Compilation, kernel_pass


@kernel_pass
def tidy(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Drops unused names and buffers, empty branches and assumptions."""
    uses = Counter(map(hash, ir.find(kernel.body, ir.Var)))

    def is_useless(stmt: ir.Stmt) -> bool:
        if ir.op_of(stmt) is ir.ops.ASSUME:
            return True
        inner = ir.blocks_of(stmt)
        is_empty = bool(inner) and not ir.statements(inner) and type(stmt) is not ir.While
        is_unused = type(stmt) is ir.Bind and uses[hash(stmt.var)] == 1
        return (is_empty or is_unused) and ir.is_pure(ir.own_exprs(stmt))

    def block(body: ir.Stmt) -> list[ir.Stmt]:
        """Backwards, so that a name whose last user goes is seen to be unused."""
        kept = []
        for stmt in reversed(ir.statements(body)):
            stmt = ir.map_blocks(stmt, block)
            if is_useless(stmt):
                uses.subtract(map(hash, ir.find(ir.own_exprs(stmt), ir.Var)))
            else:
                kept.append(stmt)
        return kept[::-1]

    return allocations.without_unused(block(kernel.body))
