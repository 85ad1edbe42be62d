"""Shared memory allocation, by liveness analysis: buffers whose live ranges do not overlap get the same bytes.

write(A); read(A); write(B); read(B)   ->   the same, with both A and B at offset 0
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...hardware.copies import BulkCopies
from ...ir import Effect, ops
from ..analysis import budgets
from ..analysis.ordering import late_accesses, synchronizes_by_hand
from ..analysis.tensor_memory import operands_until
from ..building import allocations, regions
from ..driver import Compilation, kernel_pass
from ..economy import Crowded, Economy, OutOfSharedMemory, StageLimit

_LONGEST_SWIZZLE = 1024  # The bytes after which any swizzle repeats. The hardware swizzles by the address.
_LEAST_BAND = 256  # With fewer bytes to a band, a conversion would cost more than a stage is worth.
_WORTH_SHARING = 2048  # Sharing costs barriers, so smaller buffers get memory of their own while it lasts.


@dataclass
class _LiveRange:
    """A buffer's claim on shared memory: its bytes, from the `first` statement that uses it to the `last`."""

    buffer: ir.Buffer
    size: int
    alignment: int
    stages: int
    first: float = math.inf
    last: float = -math.inf
    offset: int = 0


@kernel_pass
def plan_shared(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Kernel:
    """Gives each shared buffer its offset, reusing the memory of those that are finished."""
    body = allocations.without_unused(kernel.body)
    by_hand = synchronizes_by_hand(kernel, compilation) or compilation.configs.get("tl.disable_thread_storage_sync")
    ranges = _live_ranges(body, bool(by_hand), compilation)
    blocks = (kernel.options.min_blocks or 1) if budgets.hint_line(kernel, "min_blocks") else 1
    limit = compilation.target.shared_bytes_among(blocks)
    total = _place(ranges, _WORTH_SHARING)
    if total > limit and (total := _place(ranges, 0)) > limit:
        refusal = _refusal(kernel, ranges, total, limit, compilation)
        economy = _next_economy(kernel, ranges, limit, compilation)
        raise Crowded(refusal, economy) if economy else refusal
    body = allocations.annotate(body, {live.buffer: {"offset": live.offset} for live in ranges})
    return dataclasses.replace(kernel, body=body).with_options(shared_bytes=total)


def _live_ranges(body: ir.Stmt, by_hand: bool, compilation: Compilation) -> list[_LiveRange]:
    moved = {access.buffer for access in ir.accesses(ir.calls(body, ops.BULK_COPY)) if access.scope == "shared"}
    declared, bulk, ranges = allocations.declared(body, "shared", "barrier"), BulkCopies.of(compilation.target), {}
    for buffer, notes in declared.items():
        size, alignment = allocations.footprint(buffer, notes.layout)
        ranges[buffer] = _LiveRange(
            buffer, size, max(alignment, bulk.alignment if bulk and buffer in moved else 0), notes.stages or 1
        )
    (liveness := _Liveness(ranges, body)).visit(body)
    for buffer, live in ranges.items():
        if ir.scope_of(buffer) == "barrier" or (by_hand and _is_concurrent(buffer, body, compilation)):
            live.first, live.last = -math.inf, math.inf
        elif declared[buffer].produced:  # The producer runs ahead of everything that the text puts before it.
            live.first = -math.inf
    for buffer, end in operands_until(body).items():
        is_ordered = end is not None and not compilation.configs.get("tl.disable_thread_storage_sync")
        ranges[buffer].first, ranges[buffer].last = -math.inf, liveness.times[end] if is_ordered else math.inf
    for live in map(ranges.__getitem__, ir.Storage(body).by_address(body)):
        live.first, live.last = -math.inf, math.inf
        live.alignment = max(live.alignment, min(_LONGEST_SWIZZLE, 1 << (max(live.size, 128) - 1).bit_length()))
    return list(ranges.values())


def _is_concurrent(buffer: ir.Buffer, body: ir.Stmt, compilation: Compilation) -> bool:
    """Whether a buffer of a hand-synchronised kernel may be in use at a time that its place in the text hides."""
    if compilation.configs.get("tl.disable_thread_storage_sync") and buffer.name not in compilation.own_buffers:
        return True
    storage = ir.Storage(body)
    return buffer in storage.touched([*ir.find(body, ir.AttrStmt), *ir.calls_that_may(body, Effect.STARTS_BULK_COPY)])


class _Liveness:
    """Numbers the statements, and finds the first and last at which each buffer holds something."""

    def __init__(self, ranges: dict[ir.Buffer, _LiveRange], body: ir.Stmt) -> None:
        self.ranges, self.body, self.storage, self.clock = ranges, body, ir.Storage(body), 0
        self.times: dict[ir.Stmt | None, int] = {}
        #: The tiles whose bulk stores all lie ahead, so that no wait is for them yet.
        self.unsent = {self.storage.of(each.buffer) for each in late_accesses(body, Effect.AWAITS_BULK_COPIES)}
        self.unsent -= {self.storage.of(each.buffer) for each in late_accesses(body, Effect.AWAITS_COPIES)}

    def touch(self, buffers: set[ir.Buffer], first: int, last: int) -> None:
        for buffer in buffers & self.ranges.keys():
            live = self.ranges[buffer]
            live.first, live.last = min(live.first, first), max(live.last, last)

    def visit(self, stmt: ir.Stmt) -> None:
        self.clock += 1
        start = self.times[stmt] = self.clock
        if ir.is_collective(stmt) or not ir.blocks_of(stmt):
            late = {self.storage.of(access.buffer) for access in late_accesses(self.body, ir.effects_of(stmt))}
            self.touch(self.storage.touched(stmt) | late - self.unsent, start, start)
            self.unsent -= self.storage.touched(stmt)
            return
        self.touch(self.storage.touched(ir.own_exprs(stmt)), start, start)
        if type(stmt) in (ir.For, ir.While):
            self.unsent -= self.storage.touched(stmt)
        for child in ir.blocks_of(stmt):
            self.visit(child)
        if type(stmt) in (ir.For, ir.While):
            self.touch(self.carried(stmt), start, self.clock)

    def carried(self, loop: ir.Stmt) -> set[ir.Buffer]:
        """The buffers whose contents may pass from one iteration to the next."""
        fresh = set(ir.defined_in(loop.body))
        seen: set[ir.Buffer] = set()
        for stmt in ir.statements(loop.body):
            fresh |= _overwritten(stmt) - seen
            seen |= self.storage.touched(stmt)
        sums = [call for call in ir.calls(loop, ops.BULK_COPY) if ir.attrs(call).automatic and ir.attrs(call).combiner]
        fresh -= self.storage.read(sums)  # The wait for each is in the next iteration.
        return self.storage.touched(loop) - (set() if ir.has_jump(loop.body) else fresh)


def _overwritten(stmt: ir.Stmt) -> set[ir.Buffer]:
    loop = ir.ParallelLoop.of(stmt)
    if loop is None or type(loop.body) is not ir.Store or loop.options.asynchronous:
        return set()
    store = loop.body
    return {store.buffer} - ir.variables(store.value) if regions.stores_whole(loop, store) else set()


def _place(ranges: list[_LiveRange], smallest_shared: int) -> int:
    """Give each buffer the first offset that is free for its whole life, and return the bytes used."""
    placed: list[_LiveRange] = []
    for live in sorted(ranges, key=lambda live: (-live.alignment, -live.size)):
        live.offset = 0
        for other in sorted(placed, key=lambda other: other.offset):
            apart = live.last < other.first or other.last < live.first
            if apart and min(live.size, other.size) >= smallest_shared:
                continue
            if live.offset + live.size > other.offset:
                live.offset = max(live.offset, allocations.round_up(other.offset + other.size, live.alignment))
        placed.append(live)
    return max((live.offset + live.size for live in placed), default=0)


def _next_economy(kernel: ir.Kernel, ranges: list[_LiveRange], limit: int, compilation: Compilation) -> Economy | None:
    """The cheapest saving that is left."""
    economy, notes = compilation.economy, allocations.declared(kernel.body, "shared", "barrier")
    if not economy.no_staging and ir.calls(kernel.body, ops.BULK_COPY):
        return economy._replace(no_staging=True)
    asked = [
        live for live in ranges if live.buffer.name not in compilation.own_buffers and not notes[live.buffer].scratch
    ]
    free = limit - _place(asked, 0)
    band = min(free, compilation.divisible_bytes // 2, (economy.conversion_bytes or limit) // 2)
    if band >= _LEAST_BAND:
        return economy._replace(conversion_bytes=band)
    if free < 0 and not economy.no_producer and any(each.produced for each in notes.values()):
        return economy._replace(no_producer=True)
    line = ir.location(kernel.span)
    most = min([max(live.stages for live in ranges), *(x.stages for x in economy.stage_limits if x.line == line)])
    stages = next((count for count in range(most - 1, 0, -1) if _place(_with_stages(asked, count), 0) <= limit), None)
    if stages is None:
        return None
    reason = (
        f"as the block would need {limit - free} bytes of shared memory, and it has {limit} on {compilation.target}"
    )
    reason = reason if free < 0 else "to leave the compiler some shared memory"
    # What was given up so far may fit again.
    return Economy(stage_limits=(*economy.stage_limits, StageLimit(line, stages, reason)))


def _with_stages(ranges: list[_LiveRange], most: int) -> list[_LiveRange]:
    return [dataclasses.replace(live, size=live.size // live.stages * min(live.stages, most)) for live in ranges]


def _refusal(kernel: ir.Kernel, ranges: list[_LiveRange], total: int, limit: int, compilation: Compilation) -> Any:
    target = compilation.target
    if total <= target.shared_bytes:
        reason = f"a block needs {total} bytes of shared memory, and {target} has {limit} for each"
        unmet = budgets.unmet_residency(kernel, reason, "ask for fewer blocks, or use smaller tiles")
        return OutOfSharedMemory(unmet.message, unmet.filename, unmet.lineno, unmet.fix)
    ranges = sorted(ranges, key=lambda live: -live.size)
    lines = [f"this kernel needs {total} bytes of shared memory, and {target} allows {target.shared_bytes}:"]
    for live in ranges[:12]:
        stages = f" ({live.stages} stages of {live.size // live.stages})" if live.stages > 1 else ""
        line = ir.location(live.buffer.span)[1]
        lines.append(f"    {live.buffer.name}: {live.size} bytes{stages}, line {line}")
    return OutOfSharedMemory("\n".join(lines), *ir.location(ranges[0].buffer.span), fix="use smaller tiles")
