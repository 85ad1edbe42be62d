"""Loop versioning for masks: a mask costs a comparison for each element, yet most tiles lie wholly on one side of it.

Before:  for i, j: S[i, j] = 0 if row + i >= column + j else -inf
After:   if row < column + N - 1: the same loop;  else: fill(S, 0)

The last tiles of a loop, of which a mask keeps nothing, are not computed at all: see `removed_tiles`.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

from ... import ir
from ...ir import ops
from ..analysis import loads
from ..analysis.divergence import Divergence
from ..analysis.grids import GridDependence
from ..building import regions
from ..building.inlining import without_names
from ..driver import Compilation, kernel_pass
from . import removed_tiles

_CONNECTIVES = {ir.And: ir.And, ir.BitwiseAnd: ir.And, ir.Or: ir.Or, ir.BitwiseOr: ir.Or}


@kernel_pass
def skip_masks(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Applies a mask on an accumulator only to the tiles that it cuts, and does not compute those that it removes."""
    accumulators = {call.args[2].source for call in ir.calls(kernel.body, ops.GEMM)}

    def shorten(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        return _shortened(kernel, stmt, accumulators, here, compilation) if loads.stages_of(stmt) else None

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        loop = ir.ParallelLoop.of(stmt)
        if loop is None:
            return None
        mask = _mask(without_names(loop.body))
        if mask is None or mask.store.buffer not in accumulators:
            return stmt
        is_static = all(ir.as_int(extent) is not None for extent in loop.extents)
        untouched = _throughout(mask.condition, mask.holds, loop, here) if is_static else None
        if untouched is None:
            if reason := _obstacle(mask.condition, loop, is_static, here):
                compilation.remark(f"this mask is applied to every tile, even to those that it does not cut: {reason}")
            return stmt
        if Divergence.of(kernel).varies(untouched):  # Tile work must not lie in a branch at which threads part.
            return stmt
        plain = _unmasked(loop, mask, compilation)
        return ir.if_then(here.decide(ir.negate(untouched)), stmt, plain)

    if not accumulators:
        return kernel.body
    return ir.rewrite_knowing(ir.rewrite_knowing(kernel.body, facts, shorten), facts, visit)


def _shortened(
    kernel: ir.Kernel, outer: ir.For, accumulators: set[ir.Buffer], facts: ir.Facts, compilation: Compilation
) -> ir.Body:
    """A loop that may come to tiles of which a mask keeps nothing, split at the first of them. Else None."""
    here = facts.inside(outer)
    for stmt in ir.statements(outer.body):
        loop, here = ir.ParallelLoop.of(stmt), here.after(stmt)
        mask = _mask(without_names(loop.body)) if loop and None not in map(ir.as_int, loop.extents) else None
        if loop is None or mask is None or mask.store.buffer not in accumulators:
            continue
        removed = _throughout(mask.condition, not mask.holds, loop, here)
        if removed is None or not _may_run_past(GridDependence(kernel), outer, removed := here.decide(removed)):
            continue
        both = None
        if type(mask.replacement) in (ir.IntImm, ir.FloatImm) and regions.stores_whole(loop, mask.store):
            with ir.at(stmt.span):
                fill = ops.FILL.stmt(ir.whole(mask.store.buffer), mask.replacement)
            both = removed_tiles.split(kernel, outer, stmt, removed, fill, facts, compilation)
        cost = "are loaded and multiplied all the same"
        if both:
            cost = f"skip the GEMM into `{mask.store.buffer.name}`, but not the work after the mask"
        compilation.remark(
            f"the tiles that this mask removes {cost}, since a NaN in them would show; "
            "end the pipelined loop at the last tile that it keeps, as in T.ceildiv(length, block)",
            stmt.span,
        )
        if both:
            return both
    return None


def _may_run_past(uses: GridDependence, loop: ir.For, removed: ir.Expr) -> bool:
    """Whether a mask moves with a loop whose length takes no account of it: a constant, or a size beside data."""
    by_data = [any(map(ir.is_buffer, uses.expanded(each))) for each in (loop.extent, removed)]
    return loop.loop_var in uses.expanded(removed) and (bool(ir.as_int(loop.extent)) or by_data == [False, True])


class _Mask(NamedTuple):
    """A store that, wherever `condition` is `holds`, masks nothing and leaves `value`. Elsewhere: `replacement`."""

    store: ir.Store
    condition: ir.Expr
    holds: bool
    value: ir.Expr
    replacement: ir.Expr


def _mask(body: ir.Stmt) -> _Mask | None:
    """A store under a condition, or of a choice. Of two arms, the constant of greater magnitude is the mask."""
    if type(body) is ir.IfThenElse and body.else_case is None and type(store := body.then_case) is ir.Store:
        return _Mask(store, body.condition, False, ir.load(store.buffer, store.indices), store.value)
    if type(body) is not ir.Store:
        return None
    choice = body.value.value if type(body.value) is ir.Cast else body.value
    if ir.op_of(choice) is ops.IF_THEN_ELSE:
        condition, *arms = ir.args(choice)
    elif type(choice) is ir.Select:
        condition, arms = choice.condition, [choice.true_value, choice.false_value]
    else:
        return None
    weights = [abs(arm.value) if type(arm) in (ir.IntImm, ir.FloatImm) else -1 for arm in arms]
    holds = weights[0] < weights[1]
    value, replacement = (ir.cast(arm, ir.dtype_of(body.buffer)) for arm in (arms if holds else arms[::-1]))
    return _Mask(body, condition, holds, value, replacement) if max(weights) >= 0 else None


def _obstacle(condition: ir.Expr, loop: ir.ParallelLoop, is_static: bool, facts: ir.Facts) -> str | None:
    """Why a tile cannot be tested as a whole. None if the condition is about the data, and not about positions."""
    read, indices = ir.find(condition, ir.Load), set(loop.indices)
    if not ir.variables(condition) & indices or ir.variables(read) & indices:
        return None
    if not is_static:
        return "the extents of its loop are not constants"
    if own := [load.source for load in read if not _is_common(load, facts)]:
        return f"its condition reads `{own[0].name}`; read that into a plain variable before the loop"
    return "what it keeps must be given by <, <=, > or >= on sums of multiples of the indices"


def _unmasked(loop: ir.ParallelLoop, mask: _Mask, compilation: Compilation) -> ir.Body:
    """What the loop does to a tile that the mask does not cut."""
    store, value = mask.store, mask.value
    if ir.same(value, ir.load(store.buffer, store.indices)):
        return None
    if regions.stores_whole(loop, store) and type(value) in (ir.IntImm, ir.FloatImm):
        return ops.FILL.stmt(ir.whole(store.buffer), value)
    return compilation.clone(dataclasses.replace(loop, body=ir.store(store.buffer, store.indices, value)).stmt())


def _is_common(load: ir.Load, facts: ir.Facts) -> bool:
    """Whether every thread can read an element, even if the mask would not have, and reads the same."""
    if ir.scope_of(load.source) == "shared":
        return ir.as_int(regions.inside(load.source, load.indices, facts)) == 1
    return ir.scope_of(load.source) == "global"


def _throughout(condition: Any, holds: bool, loop: ir.ParallelLoop, facts: ir.Facts) -> ir.Expr | None:
    """A condition on the tile under which `condition` is `holds` at every element."""
    if type(condition) is ir.Not:
        return _throughout(condition.a, not holds, loop, facts)
    if (kind := _CONNECTIVES.get(type(condition))) and ir.dtype_of(condition) == "bool":
        a, b = (_throughout(part, holds, loop, facts) for part in (condition.a, condition.b))
        if (kind is ir.And) == holds:
            return None if a is None or b is None else ir.binary(ir.And, a, b)
        return a if a is None or b is None else ir.binary(ir.Or, a, b)
    if not ir.is_pure(condition) or not all(_is_common(load, facts) for load in ir.find(condition, ir.Load)):
        return None
    if ir.variables(condition).isdisjoint(loop.indices):
        return condition if holds else ir.negate(condition)
    for index, extent in zip(loop.indices, loop.extents, strict=True):
        facts.declare(index, 0, extent.value - 1)
    if (margin := facts.margin(condition)) is None:
        return None
    moving, rest = (margin if holds else -1 - margin).split(loop.indices)
    least, dtype = rest + int(moving.low), ir.dtype_of(condition.a)
    may_wrap = any(math.isfinite(end) and abs(end) > ir.dtypes.limits(dtype)[1] for end in least.bounds)
    if may_wrap or not moving.variables <= set(loop.indices):
        return _by_extremes(condition, holds, loop, facts)
    return ir.le(0, least.expr(dtype))


def _by_extremes(comparison: Any, holds: bool, loop: ir.ParallelLoop, facts: ir.Facts) -> ir.Expr | None:
    """The same for sides that come from data, and may wrap: neither does within the tile, and their ends compare so."""
    ends, checks, dtype = [], [], ir.dtype_of(comparison.a)
    for side in (comparison.a, comparison.b):
        moving, rest = facts.index(side).split(loop.indices)
        if not moving.variables <= set(loop.indices) or max(map(abs, moving.bounds)) >= 2**30:
            return None
        ends.append([(rest + int(end)).expr(dtype) for end in moving.bounds])
        checks += [facts.decide(ir.le(*ends[-1]))] if moving.terms else []
    (a_low, a_high), (b_low, b_high), is_less = *ends, type(comparison) in (ir.LT, ir.LE)
    closest = ir.binary(type(comparison), *((a_high, b_low) if is_less == holds else (a_low, b_high)))
    return ir.all_of([*checks, closest if holds else ir.negate(closest)])
