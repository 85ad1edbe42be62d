"""Legalization of the program's own bulk copies: threads do those that the target's copy engine cannot.

bulk_copy(A[i, 0:3], tile, barrier)      becomes      copy(A[i, 0:3], tile); sync_threads()
"""

from __future__ import annotations

from ... import ir
from ...hardware.copies import BulkCopies
from ...ir import ops
from ..building import allocations
from ..driver import Compilation, kernel_pass


@kernel_pass
def settle_bulk_copies(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Replaces each of the program's bulk copies that the copy engine cannot do by an ordinary copy."""
    layouts, bulk = allocations.layouts(kernel.body, "shared"), BulkCopies.of(compilation.target)
    name = bulk.name if bulk else str(ops.BULK_WAIT.needs).upper()

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        op = ir.op_of(stmt)
        if op and op.optional and op.needs not in compilation.target.features:
            return []
        if op is not ops.BULK_COPY:
            return None
        reason = bulk.refusal(stmt, layouts, here, compilation) if bulk else f"{name} is absent or turned off"
        if not reason:
            return stmt
        if ir.attrs(stmt).cluster_mask:
            raise ir.error(
                f"this multicast needs {name}, which cannot do it: {reason}",
                "copy a tile whose rows are multiples of 16 bytes",
            )
        compilation.remark(f"threads do this copy, not {name}: {reason}")
        # Whoever arrives next speaks for the whole group, so the group must have finished.
        return [ops.COPY.stmt(*ir.args(stmt)[:2], combiner=ir.attrs(stmt).combiner), ops.SYNC_THREADS.stmt()]

    body = ir.rewrite_knowing(kernel.body, facts, visit)
    return bulk.with_stores_awaited(body, compilation) if bulk else body
