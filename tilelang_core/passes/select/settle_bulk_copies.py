"""The program's own TMA copies, where the copy engine cannot do them."""

from __future__ import annotations

from ... import ir
from ...ir import ops
from ..analysis import tma
from ..analysis.ordering import with_stores_awaited
from ..building import allocations
from ..driver import Compilation, kernel_pass


@kernel_pass
def settle_bulk_copies(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Replaces each T.tma_copy that TMA cannot do by an ordinary copy."""
    layouts = allocations.layouts(kernel.body, "shared")

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        op = ir.op_of(stmt)
        if op in (ops.BULK_WAIT, ops.BULK_COMMIT) and not compilation.has("tma"):
            return []
        if op in (ops.WGMMA_WAIT, ops.WGMMA_COMMIT, ops.WGMMA_FENCE) and not compilation.has("wgmma"):
            return []
        if op is not ops.TMA_COPY:
            return None
        transfer, options = tma.plan(stmt, layouts, here, compilation), ir.attrs(stmt)
        if not isinstance(transfer, str) and (transfer.box or not options.keys() & {"combiner", "cluster_mask"}):
            return stmt
        reason = transfer if isinstance(transfer, str) else "it is a single row"
        if options.get("cluster_mask"):
            raise ir.error(
                f"this multicast needs TMA, which cannot do it: {reason}",
                "copy a tile whose rows are multiples of 16 bytes",
            )
        compilation.remark(f"threads do this copy, not TMA: {reason}")
        # Whoever arrives next speaks for the whole group, so the group must have finished.
        return [ops.COPY.stmt(*ir.args(stmt)[:2], combiner=options.get("combiner")), ops.SYNC_THREADS.stmt()]

    return with_stores_awaited(ir.rewrite_knowing(kernel.body, facts, visit), compilation)
