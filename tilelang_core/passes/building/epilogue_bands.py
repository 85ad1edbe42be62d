"""An elementwise epilogue for a few rows of its tile, so that many blocks can share one tile's.

copy(c, C[row :+ 128, ...])      becomes      copy(c_band, C[row + first :+ 8, ...])
"""

from __future__ import annotations

from ... import ir
from ...ir import ops
from . import allocations, regions


class _NotElementwise(Exception):
    pass


def with_inputs(before: list[ir.Stmt], after: list[ir.Stmt], given: list[ir.Buffer]) -> list[ir.Stmt]:
    """The statements `after`, behind those of `before` that they need for anything but the values of `given`."""
    kept, needed = list(after), ir.variables(after)
    for stmt in reversed(before):
        written = {access.buffer for access in ir.accesses(stmt) if access.writes}
        if (written - set(given) | set(ir.defined_in(stmt))) & needed:
            kept.insert(0, stmt)
            needed |= ir.variables(stmt)
    return kept


def _stays_in_its_row(tensor: ir.Buffer, body: list[ir.Stmt], storage: ir.Storage) -> bool:
    """Whether each element of a result is used for one row of the tile only, since nothing orders the bands.

    That holds in one parallel loop, and among copies of one fixed region.
    """
    uses = [each for each in ir.accesses(body) if storage.of(each.buffer).same_as(tensor)]
    places = [[each.buffer, *each.starts, *(each.extents or ())] for each in uses]
    is_fixed = all(each.extents is not None and ir.is_arithmetic(each.starts) for each in uses)
    is_alone = sum(tensor in storage.touched(stmt) for stmt in ir.shared_work(body)) == 1
    return (is_fixed or is_alone) and all(ir.same(place, places[0]) for place in places)


def in_band(
    body: list[ir.Stmt], storage: ir.Storage, shape: tuple[int, int], first: ir.Expr, rows: int
) -> list[ir.Stmt] | str:
    """The statements for `rows` rows from `first`, or why rows depend on each other.

    Every tile of this shape becomes a fragment of the band's, with the name that it had. No fragment keeps its layout.
    """
    tiles = {
        tile: ir.buffer(tile.name, [rows, shape[1]], ir.dtype_of(tile), "fragment")
        for tile in allocations.declared(body, "fragment", "shared")
        if tuple(ir.static_shape(tile)) == shape
    }

    results = {buffer for buffer in storage.written(body) if ir.scope_of(buffer) == "global"}
    for tensor in sorted(results, key=lambda buffer: buffer.name):
        if not _stays_in_its_row(tensor, body, storage):
            return f"its epilogue uses `{tensor.name}` at several places"

    def part(region: ir.Region) -> ir.Region:
        if region.source in tiles and regions.is_whole(region):
            return ir.whole(tiles[region.source])
        if ir.scope_of(region.source) != "global" or tuple(map(ir.as_int, regions.tile_shape(region))) != shape:
            raise _NotElementwise
        extents = ir.extents(region)
        extents[regions.long_axes(region)[0]] = rows
        return ir.region(region.source, regions.element(region, [first, 0]), extents)

    def narrowed(loop: ir.ParallelLoop) -> ir.Stmt:
        if tuple(map(ir.as_int, loop.extents)) != shape:
            raise _NotElementwise
        for access in ir.accesses(loop.body):
            is_own = access.extents is None and ir.same(access.starts, list(loop.indices))
            is_free = access.scope == "global" or not access.writes or access.buffer in ir.defined_in(loop.body)
            if not (is_own if access.buffer in tiles else is_free):
                raise _NotElementwise
        i, j = loop.indices

        def own(node: ir.Expr) -> ir.Expr:
            if type(node) is ir.Load:
                return ir.load(tiles[node.source], [i, j]) if node.source in tiles else node
            return ir.Store(tiles[node.buffer], node.value, [i, j], node.span) if node.buffer in tiles else node

        moved = ir.substitute(loop.body, {i: ir.add(first, i)})
        return ir.ParallelLoop((i, j), (rows, shape[1]), ir.replace(moved, (ir.Load, ir.Store), own)).stmt()

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is ir.AllocBuffer:
            is_free = stmt.buffer in tiles or ir.scope_of(stmt.buffer) == "fragment"
            return ir.allocate(tiles.get(stmt.buffer, stmt.buffer), zeroed=ir.attrs(stmt).zeroed) if is_free else stmt
        if not storage.touched(stmt) & {*tiles, *results}:
            return stmt
        if type(stmt) is ir.IfThenElse and not storage.touched(stmt.condition) & {*tiles, *results}:
            return None
        try:
            if loop := ir.ParallelLoop.of(stmt):
                return narrowed(loop)
            operands = ir.args(stmt) if (op := ir.op_of(stmt)) in (ops.COPY, ops.FILL) else []
            result = op and operands and op.stmt(*(part(x) if type(x) is ir.Region else x for x in operands))
            if not result or ir.variables(result) & tiles.keys():
                raise _NotElementwise
            return result
        except _NotElementwise:
            refused.append(stmt)
            return stmt

    refused: list[ir.Stmt] = []
    banded = [ir.rewrite(stmt, visit) for stmt in body]
    return f"line {ir.location(refused[0].span)[1]} is not elementwise on the whole tile" if refused else banded
