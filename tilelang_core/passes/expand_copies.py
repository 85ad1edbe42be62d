"""Copies and fills as parallel loops, which layout inference and vectorisation then treat like the user's own."""

from __future__ import annotations

from .. import ir
from ..ir import ops
from . import regions
from .driver import Compilation, kernel_pass


@kernel_pass
def expand_copies(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Turns each remaining copy and fill into a parallel loop."""

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Stmt | None:
        return as_loop(stmt, here, compilation) if ir.op_of(stmt) in (ops.COPY, ops.FILL) else None

    return ir.rewrite_knowing(kernel.body, facts, visit)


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
        if source.source.same_as(target.source) and may_overlap(source, target, facts):
            return _through_scratch(source, target, options, private, facts, compilation)
    elif not ir.is_arithmetic(value):  # The loop may overwrite what the value loads.
        value = ir.var("value", ir.dtype_of(source))
        before.append(ir.bind(value, source))
    element, dtype = regions.element(target, indices), ir.dtype_of(target)
    if combiner := options.get("combiner"):
        place, order = ir.region(target.source, element), options.get("order")
        write = ir.evaluate(ops.ATOMIC(place, ir.cast(value, dtype), dtype=dtype, combiner=combiner, order=order))
    else:
        write = ir.store(target.source, element, value)
    hints = {key: options.get(key) for key in ("asynchronous", "coalesced_width", "layout")}
    body = ir.if_then(within(target, element), write)
    return ir.seq(before, regions.tile_loop(indices, extents, body, private, **hints))


def may_overlap(a: ir.Region, b: ir.Region, facts: ir.Facts) -> bool:
    """Whether two regions of one on-chip buffer might share elements at different offsets."""
    if ir.scope_of(a.source) == "global" or regions.static_extents(b) is None or ir.same(a, b):
        return False
    for first, second in ((a, b), (b, a)):
        for start, extent, other in zip(ir.starts(first), ir.extents(first), ir.starts(second), strict=True):
            if facts.nonnegative(facts.exact(other) - facts.exact(start) - facts.exact(extent)):
                return False
    return True


def _through_scratch(
    source: ir.Region,
    target: ir.Region,
    options: dict[str, object],
    private: bool,
    facts: ir.Facts,
    compilation: Compilation,
) -> ir.Stmt:
    """A copy within one buffer reads everything before it writes."""
    shape, scope = regions.tile_shape(target) or [1], "local" if private else "fragment"
    held = compilation.scratch(f"{source.source.name}_moved", shape, ir.dtype_of(source), scope)
    steps = ops.COPY.stmt(source, ir.whole(held)), ops.COPY.stmt(ir.whole(held), target, **options)
    return ir.seq(ir.allocate(held), [as_loop(step, facts, compilation) for step in steps])
