"""Gives a block another tile of the grid than its own."""

from __future__ import annotations

from collections.abc import Callable

from ... import ir
from ...ir import ops
from ..driver import Compilation

#: The block indices of a tile, by axis, from its place in the order in which tiles start.
Walk = Callable[[ir.Expr], dict[int, ir.Expr]]


def multiprocessors_of(compilation: Compilation) -> ir.Var:
    """The run-time size in which a launch gives the multiprocessors of its card."""
    size = next((size for size in compilation.sizes if size.name == ir.MULTIPROCESSORS), None)
    if size is None:
        compilation.sizes.append(size := ir.var(ir.MULTIPROCESSORS))
    return size


def walk(kernel: ir.Kernel, narrow: int, panel: int) -> Walk:
    """Along the `narrow` axis first, in strips that are `panel` wide unless that is 0."""
    grid = [ir.expr(size) for size in kernel.grid]
    plane = ir.mul(grid[0], grid[1])

    def locate(tile: ir.Expr) -> dict[int, ir.Expr]:
        number, layer = ir.floormod(tile, plane), ir.floordiv(tile, plane)
        if panel:
            x, y = in_panels(number, grid, narrow, panel)
            return {0: x, 1: y, 2: layer}
        return {narrow: ir.floormod(number, grid[narrow]), 1 - narrow: ir.floordiv(number, grid[narrow]), 2: layer}

    return locate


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
