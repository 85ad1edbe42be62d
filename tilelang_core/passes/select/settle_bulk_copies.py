"""Legalization of the program's own bulk copies: threads do those that the target's copy engine cannot.

bulk_copy(A[i, 0:3], tile, barrier)      becomes      copy(A[i, 0:3], tile); sync_threads()
bulk_copy(A[i, n :+ 64], tile, barrier)  becomes      either, by whether `n` turns out to be aligned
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
        if bulk and ir.attrs(stmt).cluster_mask and not compilation.has("multicast"):
            raise ir.error(
                f"{compilation.target} has no multicast", "have each block load the tile, with no cluster_mask"
            )
        reason = bulk.refusal(stmt, layouts, here, compilation) if bulk else f"{name} is absent or turned off"
        if not reason:
            return stmt
        if ir.attrs(stmt).cluster_mask:
            raise ir.error(
                f"this multicast needs {name}, which cannot do it: {reason}",
                "copy a tile whose rows are multiples of 16 bytes",
            )
        # Whoever arrives next speaks for the whole group, so the group must have finished.
        by_threads = [ops.COPY.stmt(*ir.args(stmt)[:2], combiner=ir.attrs(stmt).combiner), ops.SYNC_THREADS.stmt()]
        is_aligned, aligned = _if_aligned(stmt)
        if bulk and ir.as_int(is_aligned) is None and not bulk.refusal(aligned, layouts, here, compilation):
            compilation.remark(f"threads do this copy, not {name}, whenever its rows do not start on 16 bytes")
            return ir.if_then(is_aligned, aligned, by_threads)
        compilation.remark(f"threads do this copy, not {name}: {reason}")
        return by_threads

    body = ir.rewrite_knowing(kernel.body, facts, visit)
    return bulk.with_stores_awaited(body, compilation) if bulk else body


def _if_aligned(copy: ir.Stmt) -> tuple[ir.Expr, ir.Stmt]:
    """Whether a copy's rows start on 16 bytes of the tensor, and the copy in a form that shows it if they do."""
    operands = list(ir.args(copy))
    at = next(at for at, region in enumerate(operands) if ir.scope_of(region.source) == "global")
    tensor, unit = operands[at], max(128 // ir.dtypes.bits(ir.dtype_of(operands[at])), 1)
    *others, start = ir.starts(tensor)
    rounded = ir.mul(ir.floordiv(start, unit), unit)
    operands[at] = ir.region(tensor.source, [*others, rounded], ir.extents(tensor))
    return ir.eq(ir.floormod(start, unit), 0), ops.BULK_COPY.stmt(*operands, **ir.attrs(copy).given)
