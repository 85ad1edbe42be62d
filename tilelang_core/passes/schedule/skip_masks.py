"""Loop versioning for masks: a mask costs a comparison for each element, yet most tiles lie wholly on one side of it.

Before:  for i, j: S[i, j] = 0 if row + i >= column + j else -inf
After:   if row < column + N - 1: the same loop;  else: fill(S, 0)
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from ... import ir
from ...ir import ops
from ..building import regions
from ..building.inlining import inline_indices
from ..driver import Compilation, kernel_pass


@kernel_pass
def skip_masks(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Applies a mask on an accumulator only to the tiles that it cuts."""
    accumulators = {call.args[2].source for call in ir.calls(kernel.body, ops.GEMM)}

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        loop = ir.ParallelLoop.of(stmt)
        if loop is None:
            return None
        mask = _mask(inline_indices(loop.body, set(loop.indices)))
        if mask is None or mask.store.buffer not in accumulators:
            return stmt
        is_static = all(ir.as_int(extent) is not None for extent in loop.extents)
        untouched = _throughout(mask.condition, mask.holds, loop, here) if is_static else None
        if untouched is None:
            if reason := _obstacle(mask.condition, loop, is_static):
                compilation.remark(f"this mask is applied to every tile, even to those that it does not cut: {reason}")
            return stmt
        plain = _unmasked(loop, mask, compilation)
        return ir.if_then(here.decide(ir.negate(untouched)), stmt, plain)

    return ir.rewrite_knowing(kernel.body, facts, visit) if accumulators else kernel.body


class _Mask(NamedTuple):
    """A store that, wherever `condition` is `holds`, masks nothing and leaves `value`."""

    store: ir.Store
    condition: ir.Expr
    holds: bool
    value: ir.Expr


def _mask(body: ir.Stmt) -> _Mask | None:
    """A store under a condition, or of a choice. Of two arms, the constant of greater magnitude is the mask."""
    if type(body) is ir.IfThenElse and body.else_case is None and type(store := body.then_case) is ir.Store:
        return _Mask(store, body.condition, False, ir.load(store.buffer, store.indices))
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
    value = ir.cast(arms[0] if holds else arms[1], ir.dtype_of(body.buffer))
    return _Mask(body, condition, holds, value) if max(weights) >= 0 else None


def _obstacle(condition: ir.Expr, loop: ir.ParallelLoop, is_static: bool) -> str | None:
    """Why a tile cannot be tested as a whole. None if the condition is about the data, and not about positions."""
    loads, indices = ir.find(condition, ir.Load), set(loop.indices)
    if not ir.variables(condition) & indices or ir.variables(loads) & indices:
        return None
    if not is_static:
        return "the extents of its loop are not constants"
    if loads:
        return f"its condition reads `{loads[0].source.name}`; read that into a plain variable before the loop"
    return "what it keeps must be given by <, <=, > or >= on sums of multiples of the indices, joined by `and`"


def _unmasked(loop: ir.ParallelLoop, mask: _Mask, compilation: Compilation) -> ir.Body:
    """What the loop does to a tile that the mask does not cut."""
    store, value = mask.store, mask.value
    if ir.same(value, ir.load(store.buffer, store.indices)):
        return None
    if regions.stores_whole(loop, store) and type(value) in (ir.IntImm, ir.FloatImm):
        return ops.FILL.stmt(ir.whole(store.buffer), value)
    return compilation.clone(dataclasses.replace(loop, body=ir.store(store.buffer, store.indices, value)).stmt())


def _throughout(condition: Any, holds: bool, loop: ir.ParallelLoop, facts: ir.Facts) -> ir.Expr | None:
    """A condition on the tile under which `condition` is `holds` at every element."""
    if type(condition) is (ir.And if holds else ir.Or):
        parts = [_throughout(part, holds, loop, facts) for part in (condition.a, condition.b)]
        return None if parts[0] is None or parts[1] is None else ir.all_of(parts)
    for index, extent in zip(loop.indices, loop.extents, strict=True):
        facts.declare(index, 0, extent.value - 1)
    margin = facts.margin(condition) if ir.is_arithmetic(condition) else None
    if margin is None:
        return None
    moving, rest = (margin if holds else -1 - margin).split(loop.indices)
    if not moving.variables <= set(loop.indices):
        return None
    return ir.le(0, (rest + int(moving.low)).expr(ir.dtype_of(condition.a)))
