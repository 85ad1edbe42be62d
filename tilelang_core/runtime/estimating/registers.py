"""A guess at a kernel's registers and spills, for when the device's compiler has not been asked."""

from __future__ import annotations

from typing import Any, NamedTuple

from ... import ir
from ...hardware.target import Target
from ...ir import ops
from ...targets.backends import Origin, Resources

#: What a thread needs beside its arrays: addresses, counters and values on their way.
_OTHER_REGISTERS = 24


class Pressure(NamedTuple):
    words: float  #: The most of a thread's arrays that are live together.
    origin: Origin  #: Where the largest array is declared.


def pressure(kernel: ir.Kernel) -> Pressure:
    """An array is live from its first access to its last, and throughout a loop that reads it before writing it."""
    spans: dict[ir.Buffer, list[int]] = {}
    clock = 0

    def visit(body: Any) -> None:
        nonlocal clock
        for stmt in ir.statements(body):
            is_loop = type(stmt) is ir.While or (type(stmt) is ir.For and stmt.kind == ir.ForKind.SERIAL)
            start = clock = clock + 1
            is_whole = not ir.blocks_of(stmt) or (type(stmt) is ir.For and not is_loop)
            if not is_whole:
                visit(ir.blocks_of(stmt))
            inner = set(ir.defined_in(stmt)) if is_whole else ()
            for buffer in dict.fromkeys(each.buffer for each in ir.accesses(stmt) if each.scope == "local"):
                if is_whole and buffer not in inner:
                    spans.setdefault(buffer, [clock, clock])[1] = clock
                elif is_loop and buffer in spans and spans[buffer][0] < start:
                    spans[buffer][1] = clock + 1

    visit(kernel.body)
    live = (sum(ir.bytes_of(each) for each, (a, b) in spans.items() if a <= at < b) for at, _ in spans.values())
    arrays = [stmt for stmt in ir.find(kernel.body, ir.AllocBuffer) if stmt.buffer in spans]
    largest = max(arrays, key=lambda stmt: ir.bytes_of(stmt.buffer), default=kernel)
    return Pressure(max(live, default=0) / 4, ir.location(largest.span))


def guessed_resources(kernel: ir.Kernel, target: Target, words: float) -> Resources:
    warps = -(-kernel.threads // target.warp_group) * (kernel.options.min_blocks or 1)
    launched = min(target.most_registers - 1, target.registers_per_lane // warps & -target.register_unit)
    traded = [ir.attrs(call).count for call in ir.calls(kernel.body, ops.SET_MAX_REGISTERS)]
    needed = int(words) + _OTHER_REGISTERS
    spilled = 4 * max(0, needed - max([launched, *traded]))
    return Resources(launched if traded else min(needed, launched), spilled, spilled)
