"""Gives a block another tile of the grid than its own."""

from __future__ import annotations

from ... import ir
from ...ir import ops


def in_panels(number: ir.Expr, grid: list[ir.Expr], narrow: int, panel: int) -> list[ir.Expr]:
    """The first two block indices of a tile, walking strips that are `panel` wide along the `narrow` axis."""
    size, length = grid[narrow], grid[1 - narrow]
    if (known := ir.as_int(size)) is not None:
        panel = min(panel, known)
    start = ir.mul(ir.floordiv(number, ir.mul(length, panel)), panel)
    within = ir.floormod(number, ir.mul(length, panel))
    width = panel if known is not None and known % panel == 0 else ir.maximum(ir.minimum(ir.sub(size, start), panel), 1)
    indices = [ir.add(start, ir.floormod(within, width)), ir.floordiv(within, width)]
    return indices if narrow == 0 else indices[::-1]


def tile_body(kernel: ir.Kernel, indices: dict[int, ir.Expr]) -> ir.Body:
    """The body for the tile with these block indices."""
    names = {kernel.blocks[axis]: ir.var(f"{kernel.blocks[axis].name}_tile") for axis in indices}
    binds: list[ir.Body] = []
    for axis, value in indices.items():
        name, size = names[kernel.blocks[axis]], kernel.grid[axis]
        clamped = ir.maximum(ir.minimum(value, ir.sub(size, 1)), 0)  # Only so that later passes see the bounds.
        binds.append(ir.bind(name, clamped))
        binds.append(None if ir.as_int(size) else ops.ASSUME.stmt(ir.lt(name, size)))
    return [binds, ir.substitute(ir.seq(kernel.body), names)]
