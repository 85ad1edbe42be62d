"""The layouts of the shared tiles that an instruction finds by address, and not by index."""

from __future__ import annotations

from ... import ir
from ...ir import ops
from ...layout.shared import row_major, swizzled
from .diagnostics import reject


def settled_layouts(dropped: dict[ir.Buffer, str], body: ir.Body) -> list[ir.Stmt]:
    """Annotations for those that have none: swizzled if a GEMM reads the tile, and otherwise row-major."""
    if not ir.calls_that_may(body, ir.Effect.BY_ADDRESS):
        return []
    storage, added = ir.Storage(body), []
    annotated = {storage.of(call.args[0]): ir.attrs(call).layout for call in ir.calls(body, ops.ANNOTATE_LAYOUT)}
    multiplied = storage.read(ir.calls(body, ops.GEMM, ops.TMEM_GEMM))
    for stmt in ir.walk(body):
        for tile in storage.by_address(ir.own_exprs(stmt)):
            if tile not in annotated:
                shape, bits = ir.static_shape(tile), ir.dtypes.bits(ir.dtype_of(tile))
                annotated[tile] = swizzled(shape, bits) if tile in multiplied else row_major(shape)
                with ir.at(stmt.span):
                    added.append(ops.ANNOTATE_LAYOUT.stmt(tile, layout=annotated[tile]))
            reason = dropped.get(tile)
            if storage.is_viewed(tile) and annotated[tile] != row_major(annotated[tile].shape):
                reason = "it cannot have its layout, since a view shares its memory"
            if reason:
                fix = "give the tile a regular layout of its own shape, and no view"
                raise reject(f"this goes by addresses in `{tile.name}`, but {reason}", fix, stmt.span)
    return added
