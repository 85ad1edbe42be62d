"""Named barriers whose numbers are only names: a block has 16, and a program may call one 100."""

from __future__ import annotations

from ... import ir
from ...ir import ops
from .diagnostics import reject

_BARRIERS = 16


def renumbered(body: list[ir.Stmt]) -> list[ir.Stmt]:
    """With a free barrier in the place of each number that the hardware lacks."""
    calls = ir.calls(body, ops.NAMED_BARRIER)
    numbers = [ir.as_int(call.args[0]) for call in calls]
    names = sorted({number for number in numbers if number is not None and number >= _BARRIERS})
    if not names:
        return body
    free = [number for number in range(1, _BARRIERS) if number not in numbers]
    if None in numbers or len(free) < len(names):
        stmt = next(
            each for each in ir.walk(body) if ir.op_of(each) and each.value in calls[numbers.index(names[-1]) :]
        )
        raise reject(f"no barrier is known to be free for the id {names[-1]}", "use ids from 0 to 15", stmt.span)
    chosen = dict(zip(names, free, strict=False))

    def rename(call: ir.Call) -> ir.Expr:
        if ir.op_of(call) is not ops.NAMED_BARRIER or (number := ir.as_int(call.args[0])) not in chosen:
            return call
        return ops.NAMED_BARRIER(chosen[number or 0], call.args[1], **ir.attrs(call).given)

    return [ir.replace(stmt, ir.Call, rename) for stmt in body]
