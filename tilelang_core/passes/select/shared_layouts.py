"""Swizzling against bank conflicts, for the shared tiles whose layout no GEMM or annotation has pinned.

Before:  tile = shared(64, 64); for i, j in parallel: B[i, j] = tile[j, i]
After:   the same, and `tile` has a swizzled layout
"""

from __future__ import annotations

from ... import ir
from ...ir import ops
from ...layout.shared import for_transposing, row_major, swizzled
from ..analysis.loads import pipelined
from ..building import allocations
from ..driver import Compilation, kernel_pass


@kernel_pass
def lay_out_shared(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Swizzles the shared tiles that threads walk down the columns of, and leaves the others row-major."""
    storage, chosen = ir.Storage(kernel.body), allocations.layouts(kernel.body, "shared")
    addressed = {call.args[0].source for call in ir.calls(kernel.body, ops.ADDRESS_OF)}
    by_columns = _walked_by_columns(kernel.body)
    # GEMMs and bulk copies know only the hardware's own swizzles.
    is_free = not ir.calls(kernel.body, ops.GEMM, ops.TMEM_GEMM, ops.BULK_COPY) and not pipelined(kernel.body)
    for buffer in allocations.declared(kernel.body, "shared"):
        shape = ir.static_shape(buffer)
        layout, reason, where = row_major(shape), "row-major, since nothing asks for more", buffer.span
        if storage.is_viewed(buffer):
            reason = "row-major, since a view shares its memory"
            if chosen.get(buffer, layout) != layout:
                compilation.warn(f"`{buffer.name}` is {reason}; its annotated layout is not used", buffer.span)
        elif buffer in chosen:
            continue
        elif buffer in by_columns and buffer not in addressed:
            better = (for_transposing if is_free else swizzled)(shape, ir.dtypes.bits(ir.dtype_of(buffer)))
            if better.swizzle:
                layout, where = better, by_columns[buffer]
                reason = "swizzled, since neighbouring threads touch different rows"
        chosen[buffer] = layout
        compilation.record(buffer, layout, reason, where)
    return allocations.with_layouts(kernel.body, chosen)


def _walked_by_columns(body: ir.Stmt) -> dict[ir.Buffer, ir.Span]:
    """The shared tiles that a loop transposes or that may meet an accumulator, each with the first such line."""
    has_gemms = bool(ir.calls(body, ops.GEMM, ops.TMEM_COPY))
    lines: dict[ir.Buffer, ir.Span] = {}
    for stmt in filter(ir.is_collective, ir.walk(body)):
        found, loop = ir.accesses(stmt), ir.ParallelLoop.of(stmt)
        meets_accumulator = has_gemms and any(access.scope == "fragment" for access in found)
        fastest = loop.indices[-1] if loop and len(loop.indices) > 1 else None
        for access in found:
            is_matrix = access.scope == "shared" and len(access.starts) > 1
            if is_matrix and (meets_accumulator or fastest in ir.variables(access.starts[-2])):
                lines.setdefault(access.buffer, stmt.span)
    return lines
