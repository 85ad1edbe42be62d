"""Loop coalescing: a loop and the one inside it become one loop, which can then load ahead across both.

Before:  for k in range(n): before; for part in range(2): work(k, part)
After:   for step in range(2 * n): if step % 2 == 0: before; work(step // 2, step % 2)
"""

from __future__ import annotations

import math

from ... import ir


def coalesced(outer: ir.For, inner: ir.For, facts: ir.Facts, storage: ir.Storage) -> ir.For | None:
    """The two as one loop with the options of the outer, if that means the same. `inner` is directly in `outer`."""
    stmts, count = ir.statements(outer.body), ir.as_int(inner.extent)
    most = facts.exact(outer.extent).high
    if not count or ir.has_jump([outer.body, inner.body]) or (math.isfinite(most) and most * count >= 2**31):
        return None
    # An index into registers must stay a constant of an unrolled loop.
    names = {inner.loop_var, *ir.defined_in(inner.body)}
    held = [each.starts for each in ir.accesses(inner) if each.scope in ("fragment", "local")]
    moving = names - {each.loop_var for each in ir.find(inner.body, ir.For)}
    if ir.variables([index for starts in held for index in starts]) & moving:
        return None
    step, written, body = ir.var("step", ir.dtype_of(outer.loop_var)), storage.written(outer), []
    part = ir.cast(ir.floormod(step, count), ir.dtype_of(inner.loop_var))
    turn = 0
    for stmt in stmts:
        if stmt.same_as(inner):
            body.append(inner.body)
            turn = count - 1
        elif type(stmt) is ir.Bind and ir.is_pure(stmt) and storage.read(stmt).isdisjoint(written):
            body.append(stmt)
        elif ir.blocks_of(stmt) or not ir.defined_in(stmt):
            with ir.at(stmt.span):
                body.append(ir.if_then(ir.eq(part, turn), stmt))
        else:
            return None
    values = {outer.loop_var: ir.floordiv(step, count), inner.loop_var: part}
    extent = ir.mul(outer.extent if facts.exact(outer.extent).low >= 0 else ir.maximum(outer.extent, 0), count)
    with ir.at(outer.span):
        return ir.loop(step, extent, ir.substitute(ir.seq(body), values), **ir.attrs(outer).given)
