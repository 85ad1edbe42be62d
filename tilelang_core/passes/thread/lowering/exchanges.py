"""A conversion between two layouts whose elements stay within their warps, as shuffles."""

from __future__ import annotations

from .... import ir
from ....ir import ops
from ....layout.algebra import REGISTER, THREAD
from ....layout.transfer import source_registers
from .context import Lowering


def lower_exchange(loop: ir.ParallelLoop, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    """A shuffle sends the same register of every lane, so there is one for each register that any lane wants."""
    target, source = loop.body.buffer, loop.body.value.source
    new, old, lanes = lowering.layout(target), lowering.layout(source), lowering.warp_size
    wanted, steps = source_registers(old, new, lanes), []
    assert wanted is not None
    for register, choices in enumerate(wanted):
        element = [ir.Index.of(each) for each in new.index(facts.thread, register)]
        lane = ir.Index.of(old.position(THREAD, element) + old.replica(facts.thread)) % lanes
        place = ir.Index.of(old.position(REGISTER, element)).expr()
        for choice in choices:
            sent, value = ir.load(lowering.physical(source), [choice]), ir.var("received", ir.dtype_of(source))
            steps.append(
                ir.bind(value, ops.SHUFFLE(sent, lane.expr(), lanes, -1, dtype=ir.dtype_of(source), mode="idx"))
            )
            keep = ir.store(lowering.physical(target), [register], value)
            steps.append(keep if choice == choices[0] else ir.if_then(ir.eq(place, choice), keep))
    return steps
