"""A parallel loop as the iterations of one thread."""

from __future__ import annotations

from collections.abc import Callable

from .... import ir
from ....layout.algebra import REGISTER
from .context import Lowering, unrolled
from .exchanges import lower_exchange

_MOST_UNROLLED = 16  # Rounds of a loop that touches no fragment; a longer one is unrolled in part.
#: A role with so few registers would spill what it loads in more rounds than this, if all were written out.
_FEW_REGISTERS, _RATIONED_ROUNDS = 32, 4
Lower = Callable[[ir.Body, ir.Facts], ir.Stmt]


def lower_loop(loop: ir.ParallelLoop, lowering: Lowering, facts: ir.Facts, lower: Lower) -> ir.Body:
    """Rounds of vector loops over this thread's iterations, masked where the layout is padded or replicated."""
    layout = loop.options.layout
    if loop.options.exchanges:
        return lower_exchange(loop, lowering, facts)
    for family in lowering.compilation.target.families:
        if (whole := family.lower_loop(loop, layout, lowering, facts)) is not None:
            return whole
    found = ir.accesses(loop.body)
    registers = layout.on(REGISTER)
    width = registers[0].size if registers and registers[0].step == 1 else 1
    width = min(width & -width, 32)
    rounds = layout.extent(REGISTER) // width
    outer, round_index = facts.counter("r", rounds)
    inner, lane_index = facts.counter("e", width)
    checks = []
    iteration = layout.index(facts.thread, round_index * width + lane_index)
    for name, index, size in zip(loop.indices, iteration, layout.shape, strict=True):
        facts.define(name, index := ir.Index.of(index))
        if index.high >= size:
            checks.append(ir.lt(index.expr(), size))
    body = loop.body
    if layout.replicas:
        first = ir.eq(ir.Index.of(layout.replica(facts.thread)).expr(), 0)
        if any(access.writes and access.scope == "fragment" for access in found):
            body = ir.rewrite(body, lambda stmt: ir.if_then(first, stmt) if _is_effect(stmt) else None)
        else:
            checks.insert(0, first)
    body = lower(ir.if_then(ir.all_of(checks), body), facts)
    if (asynchronous := loop.options.asynchronous) or width > 1:
        body = ir.loop(inner, width, body, ir.ForKind.VECTORIZED, independent=True, asynchronous=asynchronous)
    has_functions = any(ir.op_of(call) is not ir.ops.IF_THEN_ELSE for call in ir.find(loop.body, ir.Call))
    room = 1 if has_functions else 2  # Without functions the code is short, so more loads can fly.
    if any(access.scope == "fragment" for access in found):
        return unrolled(outer, rounds, body)
    loads = not asynchronous and any(access.scope == "global" and access.reads for access in found)
    if loads and rounds > _RATIONED_ROUNDS and lowering.registers(facts) <= _FEW_REGISTERS:
        return ir.loop(outer, rounds, body, unroll_factor=2)
    if rounds > _MOST_UNROLLED * room:
        return ir.loop(outer, rounds, body, unroll_factor=4 * room)
    return unrolled(outer, rounds, body)


def _is_effect(stmt: ir.Stmt) -> bool:
    """Whether a statement must be done by only one of the threads that run its iteration."""
    if type(stmt) is ir.Store:
        return ir.scope_of(stmt.buffer) in ("global", "shared")
    return ir.may(stmt, ir.Effect.OBSERVABLE)
