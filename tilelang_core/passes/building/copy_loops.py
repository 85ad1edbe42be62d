"""A copy or a fill as a parallel loop."""

from __future__ import annotations

import math

from ... import ir
from ...ir import ops
from ..driver import Compilation
from . import regions

_MOST_STAGED = 2**14
_PIECE, _OWN_PIECE = 2048, 8  # The elements of a longer copy that a group, or one thread, moves at a time.


def as_loop(stmt: ir.Stmt, facts: ir.Facts, compilation: Compilation, private: bool = False) -> ir.Stmt:
    """A copy or fill as a parallel loop. With `private`, or a local operand, each thread does all of it."""
    private = private or not ir.is_collective(stmt)
    options, is_copy = ir.attrs(stmt), ir.op_of(stmt) is ops.COPY
    source, target = ir.args(stmt) if is_copy else ir.args(stmt)[::-1]
    extents = regions.tile_shape(target)
    indices = regions.counters(extents)
    for index, extent in zip(indices, extents, strict=True):
        facts = facts.inside(ir.loop(index, extent, None))

    def within(region: ir.Region, element: list[ir.Expr]) -> ir.Expr:
        """Global accesses are guarded later; a slice that runs off an on-chip buffer is guarded here."""
        if ir.scope_of(region.source) == "global":
            return ir.expr(True)
        return regions.inside(region.source, element, facts)

    value, before = source, []
    if is_copy:
        element = regions.element(source, indices)
        value = ir.if_then_else(within(source, element), ir.load(source.source, element), 0)
        if may_overlap(source, target, facts, compilation):
            if shape := _staging_shape(target, facts):
                return _through_scratch(stmt, shape, private, facts, compilation)
            if _is_shift(source, target) and not options.combiner:
                return _in_pieces(source, target, private, compilation)
            if source.source.same_as(target.source):
                _refuse_known_overlap(source, target, facts)
    elif not ir.is_arithmetic(value):  # The loop may overwrite what the value loads.
        value = ir.var("value", ir.dtype_of(source))
        before.append(ir.bind(value, source))
    element, dtype = regions.element(target, indices), ir.dtype_of(target)
    if combiner := options.combiner:
        place, order = ir.region(target.source, element), ir.any_attr(stmt, "order")
        write = ir.evaluate(ops.ATOMIC(place, ir.cast(value, dtype), dtype=dtype, combiner=combiner, order=order))
    else:
        write = ir.store(target.source, element, value)
    hints = {key: ir.any_attr(stmt, key) for key in ("asynchronous", "coalesced_width", "layout")}
    body = ir.if_then(within(target, element), write)
    return ir.seq(before, regions.tile_loop(indices, extents, body, private, **hints))


def may_overlap(a: ir.Region, b: ir.Region, facts: ir.Facts, compilation: Compilation) -> bool:
    """Whether two regions of one buffer, its views or aliased tensors might share elements at different offsets."""
    if ir.scope_of(a.source) != ir.scope_of(b.source) or ir.same(a, b):
        return False
    if not a.source.same_as(b.source):
        storage = ir.Storage(compilation.func.body)
        may_alias = compilation.variant.aliased or not compilation.target.is_gpu  # Only GPUs have that variant.
        is_aliased = may_alias and ir.scope_of(a.source) == "global"
        return is_aliased or bool(storage.of(a.source).same_as(storage.of(b.source)))
    axes = regions.long_axes(a)
    if axes == regions.long_axes(b) and all(ir.same(ir.starts(a)[axis], ir.starts(b)[axis]) for axis in axes):
        return False  # They are the same elements or have none in common.
    for first, second in ((a, b), (b, a)):
        for start, extent, other in zip(ir.starts(first), ir.extents(first), ir.starts(second), strict=True):
            if facts.nonnegative(facts.exact(other) - facts.exact(start) - facts.exact(extent)):
                return False
    return True


def _staging_shape(target: ir.Region, facts: ir.Facts) -> list[int] | None:
    """The shape of registers that can hold all of a copy. A long one within a tensor has none."""
    sizes, extents = ir.shape_of(target.source), ir.extents(target)
    most = [facts.exact(extents[axis]).high for axis in regions.long_axes(target)]
    if not regions.is_static(target) and ir.scope_of(target.source) != "global":
        most = [min(count, sizes[axis].value) for count, axis in zip(most, regions.long_axes(target), strict=True)]
    if ir.scope_of(target.source) != "global" or math.prod(most) <= _MOST_STAGED:
        return [max(int(count), 1) for count in most] or [1]
    return None


def _is_shift(source: ir.Region, target: ir.Region) -> bool:
    """Whether every element moves within its tensor by the same distance."""
    return source.source.same_as(target.source) and regions.long_axes(source) == regions.long_axes(target)


def _in_pieces(source: ir.Region, target: ir.Region, private: bool, compilation: Compilation) -> ir.Stmt:
    """A long shift. It starts at the end towards which it moves, so that no piece overwrites a later one's source."""
    size, extents = _OWN_PIECE if private else _PIECE, [ir.cast(n, "int64") for n in regions.tile_shape(target)]
    held = compilation.scratch("moved", [size], ir.dtype_of(source), "local" if private else "fragment")
    count, ahead, piece = ir.var("count", "int64"), ir.var("ahead", "bool"), ir.var("piece", "int64")
    total, is_ahead = ir.const(1, "int64"), ir.expr(False)
    for extent in extents:
        total = ir.mul(total, ir.binary(ir.Max, extent, 0))
    for old, new in reversed(list(zip(ir.starts(source), ir.starts(target), strict=True))):
        is_ahead = ir.binary(ir.Or, ir.lt(old, new), ir.all_of([ir.eq(old, new), is_ahead]))

    def step(is_load: bool) -> ir.Stmt:
        (slot,) = regions.counters([ir.const(size)])
        order = ir.add(ir.mul(piece, size), ir.cast(slot, "int64"))
        number, place = ir.select(ahead, ir.sub(ir.sub(count, 1), order), order), list[ir.Expr]()
        for extent in reversed(extents[1:]):
            number, place = ir.floordiv(number, extent), [ir.floormod(number, extent), *place]
        element = regions.element(source if is_load else target, [number, *place])
        load, store = ir.load(source.source, element), ir.store(target.source, element, ir.load(held, [slot]))
        move = ir.if_then(ir.lt(order, count), ir.store(held, [slot], load) if is_load else store)
        return regions.tile_loop([slot], [ir.const(size)], move, private)

    pieces = ir.loop(piece, ir.floordiv(ir.add(count, size - 1), size), [step(True), step(False)])
    return ir.seq(ir.allocate(held), ir.bind(count, total), ir.bind(ahead, is_ahead), pieces)


def _refuse_known_overlap(source: ir.Region, target: ir.Region, facts: ir.Facts) -> None:
    starts = zip(ir.starts(source), ir.starts(target), strict=True)
    shifts = [(facts.exact(b) - facts.exact(a)).value for a, b in starts]
    if any(shifts) and None not in shifts and regions.is_static(target):
        raise ir.error(
            f"this copy within `{source.source.name}` overwrites its own source, and has over {_MOST_STAGED} elements",
            "copy it a tile at a time, or into another tensor",
        )


def _through_scratch(
    copy: ir.Stmt, shape: list[int], private: bool, facts: ir.Facts, compilation: Compilation
) -> ir.Stmt:
    """A copy within one buffer reads everything before it writes."""
    (source, target), scope = ir.args(copy), "local" if private else "fragment"
    held = compilation.scratch(f"{source.source.name}_moved", shape, ir.dtype_of(source), scope)
    part = ir.region(held, [0] * len(shape), regions.tile_shape(target) or [1])
    steps = ops.COPY.stmt(source, part), ops.COPY.stmt(part, target, **ir.attrs(copy).given)
    return ir.seq(ir.allocate(held), [as_loop(step, facts, compilation) for step in steps])
