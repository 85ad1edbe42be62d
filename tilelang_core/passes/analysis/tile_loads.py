"""The statements that fill one fixed part of a shared tile from global memory, and do nothing else.

A load is made of pieces: copies, fills, and parallel loops that gather. It is one piece, or a loop whose iterations
fill adjacent parts, as the pages of a cache do, or a branch whose two arms fill the same part. So it replaces the same
elements each time that it runs, whatever the data.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ... import ir
from ...ir import ops
from ...ir.memo import by_node
from ..building import regions


class _Part(NamedTuple):
    """A box of a tile, whose corner may depend on the indices of the loops around its pieces."""

    tile: ir.Buffer
    starts: list[ir.Index]
    extents: list[int]


@by_node
def loaded_region(stmt: ir.Stmt) -> ir.Region | None:
    """The part of a shared tile that a statement replaces, if it is a load."""
    if type(stmt) not in (ir.For, ir.IfThenElse) and ir.op_of(stmt) is not ops.COPY:
        return None
    part = _part(stmt, ir.Facts())
    if part is None or any(start.terms for start in part.starts):
        return None
    read = [access for access in ir.accesses(stmt) if access.reads]
    if not any(access.scope == "global" for access in read) or any(each.buffer.same_as(part.tile) for each in read):
        return None
    return ir.region(part.tile, [start.const for start in part.starts], part.extents)


def loaded_tile(stmt: ir.Stmt) -> ir.Buffer | None:
    region = loaded_region(stmt)
    return None if region is None else region.source


def loaded_bytes(load: ir.Stmt) -> int:
    return regions.bytes_of(loaded_region(load))


def is_plain_copy(stmt: ir.Stmt) -> bool:
    """Whether a statement copies from a tensor, or fills, without combining and without a wait of the program's."""
    if ir.op_of(stmt) not in (ops.COPY, ops.FILL) or ir.attrs(stmt).combiner or ir.any_attr(stmt, "asynchronous"):
        return False
    is_from_tensor = ir.op_of(stmt) is ops.FILL or ir.scope_of(ir.args(stmt)[0].source) == "global"
    return is_from_tensor and ir.is_pure(ir.args(stmt))


def _target(piece: ir.Stmt) -> ir.Region:
    return ir.args(piece)[1 if ir.op_of(piece) is ops.COPY else 0]


def _part(block: ir.Stmt, facts: ir.Facts, in_parallel: bool = False) -> _Part | None:
    """What a block of names and then one statement fills."""
    *binds, stmt = ir.statements(block) or [None]
    for bind in binds:
        if type(bind) is not ir.Bind or not ir.is_pure(bind.value):
            return None
        if ir.dtype_of(bind.var) in ("int32", "int64") and ir.is_arithmetic(bind.value):
            facts.define(bind.var, facts.index(bind.value))
    if in_parallel:
        is_store = type(stmt) is ir.Store and ir.is_pure(stmt)
        return _box(ir.region(stmt.buffer, stmt.indices), facts) if is_store else None
    if loop := ir.ParallelLoop.of(stmt):
        part = _part(loop.body, facts, in_parallel=True)
        if part and any(len(start.variables & set(loop.indices)) > 1 for start in part.starts):
            return None
        for index, extent in zip(loop.indices, loop.extents, strict=True):
            part = part and _repeated(part, index, ir.as_int(extent))
        return part
    if type(stmt) is ir.For and not ir.attrs(stmt).stages:
        part = _part(stmt.body, facts)
        return part and _repeated(part, stmt.loop_var, ir.as_int(stmt.extent))
    if type(stmt) is ir.IfThenElse and stmt.else_case is not None and ir.is_pure(stmt.condition):
        a, b = _part(stmt.then_case, facts), _part(stmt.else_case, facts)
        agree = a and b and a.tile.same_as(b.tile) and a.extents == b.extents
        return a if a and b and agree and all(x.key == y.key for x, y in zip(a.starts, b.starts, strict=True)) else None
    return _box(_target(stmt), facts) if stmt is not None and is_plain_copy(stmt) else None


def _box(region: ir.Region, facts: ir.Facts) -> _Part | None:
    if ir.scope_of(region.source) != "shared" or not regions.is_static(region):
        return None
    return _Part(region.source, list(map(facts.index, ir.starts(region))), [each.value for each in ir.extents(region)])


def _repeated(part: _Part, index: ir.Var, count: int | None) -> _Part | None:
    """The parts of a loop's iterations as one, if each follows the last along one axis."""
    moving = [axis for axis, start in enumerate(part.starts) if index in start.variables]
    if not count or len(moving) != 1:
        return part if count == 1 and not moving else None
    (axis,), starts, extents = moving, list(part.starts), list(part.extents)
    starts[axis] -= ir.Facts().index(index) * extents[axis]
    extents[axis] *= count
    return None if index in starts[axis].variables else _Part(part.tile, starts, extents)


def map_pieces(load: ir.Stmt, facts: ir.Facts, rule: Callable[[ir.Stmt, ir.Facts], ir.Body]) -> ir.Stmt:
    """A load with `rule` applied to each piece."""
    return ir.rewrite_knowing(load, facts, lambda stmt, here: rule(stmt, here) if ir.is_collective(stmt) else None)


def pieces(load: ir.Stmt, facts: ir.Facts) -> list[tuple[ir.Stmt, ir.Facts]]:
    """Each piece of a load, with what is known there."""
    found: list[tuple[ir.Stmt, ir.Facts]] = []

    def note(piece: ir.Stmt, here: ir.Facts) -> ir.Stmt:
        found.append((piece, here))
        return piece

    map_pieces(load, facts, note)
    return found


def only_moves(load: ir.Stmt) -> bool:
    """Whether a load takes runs of a tensor's last axis as they are, or zeros, as asynchronous copies can."""
    gather = as_gather(load, loaded_region(load))
    facts, last = ir.Facts(), gather.indices[-1]

    def is_run(value: ir.Expr) -> bool:
        if ir.op_of(value) is ops.IF_THEN_ELSE:
            return all(map(is_run, ir.args(value)[1:]))
        if type(value) is not ir.Load:
            return type(value) in (ir.IntImm, ir.FloatImm) and value.value == 0
        step = facts.index(value.indices[-1]).split([last])[0]
        return ir.scope_of(value.source) == "global" and step.key == facts.index(last).key

    return is_run(gather.body.value)


def by_threads(load: ir.Stmt) -> ir.Stmt:
    """A load as the threads' own asynchronous copies. Other threads may do it, so a layout that it had goes.

    Pages go in one loop, since each may be too small to share out.
    """
    is_paged = any(loop.kind != ir.ForKind.PARALLEL for loop in ir.find(load, ir.For))

    def start(piece: ir.Stmt) -> ir.Body:
        if gather := ir.ParallelLoop.of(piece):
            return gather.with_options(asynchronous=True, layout=None).stmt()
        if ir.op_of(piece) is ops.COPY:
            return ops.COPY.stmt(*ir.args(piece), **ir.attrs(piece).replace(asynchronous=True, layout=None).given)
        return None

    return ir.rewrite(as_gather(load, loaded_region(load)).stmt() if is_paged else load, start)


def as_gather(load: ir.Stmt, target: ir.Region) -> ir.ParallelLoop:
    """One parallel loop that writes to `target` what a load writes to its part of the tile."""
    region = loaded_region(load)
    indices = regions.counters(regions.tile_shape(region) or [1])
    offsets = indices if regions.long_axes(region) else []
    value = _value(load, regions.element(region, offsets), ir.Facts())
    store = ir.store(target.source, regions.element(target, offsets), value)
    return ir.ParallelLoop(tuple(indices), tuple(regions.tile_shape(region) or [1]), store, span=load.span)


def _value(block: ir.Stmt, element: list[ir.Expr], facts: ir.Facts) -> ir.Expr:
    """What a part of a load writes to an element that it fills."""
    *binds, stmt = ir.statements(block)
    part = _part(block, facts, type(stmt) is ir.Store)
    assert part is not None
    offsets = [ir.sub(at, start.expr()) for at, start in zip(element, part.starts, strict=True)]
    if type(stmt) is ir.For:
        loop = ir.ParallelLoop.of(stmt)
        body, counters = (loop.body, list(loop.indices)) if loop else (stmt.body, [stmt.loop_var])
        inner, values = _part(body, facts, loop is not None), {}
        assert inner is not None
        for index in counters:
            axis = next((axis for axis, start in enumerate(inner.starts) if index in start.variables), None)
            values[index] = ir.const(0, ir.dtype_of(index))
            if axis is not None:
                values[index] = ir.cast(ir.floordiv(offsets[axis], inner.extents[axis]), ir.dtype_of(index))
        value = ir.substitute(_value(body, element, facts), values)
    elif type(stmt) is ir.IfThenElse:
        value = ir.if_then_else(stmt.condition, *(_value(arm, element, facts) for arm in ir.blocks_of(stmt)))
    elif ir.op_of(stmt) is ops.COPY:
        source, target = ir.args(stmt)
        value = ir.load(source.source, regions.element(source, [offsets[axis] for axis in regions.long_axes(target)]))
    else:
        value = stmt.value if type(stmt) is ir.Store else ir.args(stmt)[1]
    for bind in reversed(binds):
        value = ir.substitute(value, {bind.var: bind.value})
    return ir.cast(value, ir.dtype_of(part.tile))
