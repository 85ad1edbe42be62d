"""A mask costs a comparison for each element, yet most tiles lie wholly on one side of it."""

from __future__ import annotations

import dataclasses
from typing import Any

from .. import ir
from ..ir import ops
from .driver import Compilation, kernel_pass
from .normalize_loops import inline_indices


@kernel_pass
def skip_masks(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Applies a mask on an accumulator only to the tiles that it cuts."""
    accumulators = {call.args[2].source for call in ir.calls(kernel.body, ops.GEMM)}

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        loop = ir.ParallelLoop.of(stmt)
        if loop is None:
            return None
        masked = _mask(inline_indices(loop.body, set(loop.indices)))
        if (
            masked is None
            or masked[0].buffer not in accumulators
            or any(ir.as_int(extent) is None for extent in loop.extents)
        ):
            return stmt
        store, condition, holds, value = masked
        untouched = _throughout(condition, holds, loop, here)
        if untouched is None:
            return stmt
        whole = ir.same(list(store.indices), list(loop.indices)) and ir.same(
            ir.shape_of(store.buffer), list(loop.extents)
        )
        if ir.same(value, ir.load(store.buffer, store.indices)):
            plain = None
        elif whole and type(value) in (ir.IntImm, ir.FloatImm):
            plain = ops.FILL.stmt(ir.whole(store.buffer), value)
        else:
            plain = compilation.clone(
                dataclasses.replace(loop, body=ir.store(store.buffer, store.indices, value)).stmt()
            )
        return ir.if_then(here.decide(ir.negate(untouched)), stmt, plain)

    return ir.rewrite_knowing(kernel.body, facts, visit) if accumulators else kernel.body


def _mask(body: ir.Stmt) -> tuple[ir.Stmt, ir.Expr, bool, ir.Expr] | None:
    """For a store of a constant under a condition: the store, the condition, its value where nothing is masked, and what is stored there."""
    if type(body) is ir.IfThenElse and body.else_case is None and type(store := body.then_case) is ir.Store:
        return store, body.condition, False, ir.load(store.buffer, store.indices)
    if type(body) is not ir.Store:
        return None
    choice = body.value.value if type(body.value) is ir.Cast else body.value
    if ir.op_of(choice) is not ops.IF_THEN_ELSE and type(choice) is not ir.Select:
        return None
    condition, *arms = (
        ir.args(choice) if ir.op_of(choice) else (choice.condition, choice.true_value, choice.false_value)
    )
    weights = [abs(arm.value) if type(arm) in (ir.IntImm, ir.FloatImm) else -1 for arm in arms]
    holds = weights[0] < weights[1]
    return (body, condition, holds, ir.cast(arms[not holds], ir.dtype_of(body.buffer))) if max(weights) >= 0 else None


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
    return (
        ir.le(0, (rest + int(moving.low)).expr(ir.dtype_of(condition.a)))
        if moving.variables <= set(loop.indices)
        else None
    )
