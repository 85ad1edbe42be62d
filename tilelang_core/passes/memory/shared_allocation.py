"""Places shared buffers in the block's memory. Those whose lives do not overlap share it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from ... import ir
from ...ir import ops
from ..analysis import budgets
from ..analysis.async_accesses import late_accesses
from ..analysis.hand_ordering import synchronizes_by_hand
from ..building import allocations, regions
from ..driver import Compilation, kernel_pass

_WORTH_SHARING = 2048  # Sharing costs barriers, so smaller buffers get memory of their own while it lasts.


@dataclass
class _Tenant:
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
    tenants = _tenants(body, bool(by_hand), compilation)
    blocks = kernel.options["min_blocks"] if budgets.hint_line(kernel, "min_blocks") else 1
    limit = compilation.target.shared_bytes_among(blocks)
    total = _place(tenants, _WORTH_SHARING)
    if total > limit and (total := _place(tenants, 0)) > compilation.target.shared_bytes:
        raise _too_much(tenants, total, compilation)
    if total > limit:
        reason = f"a block needs {total} bytes of shared memory, and {compilation.target} has {limit} for each"
        raise budgets.unmet_residency(kernel, reason, "ask for fewer blocks, or use smaller tiles or fewer stages")
    body = allocations.annotate(body, {tenant.buffer: {"offset": tenant.offset} for tenant in tenants})
    return dataclasses.replace(kernel, body=body, options={**kernel.options, "shared_bytes": total})


def _tenants(body: ir.Stmt, by_hand: bool, compilation: Compilation) -> list[_Tenant]:
    moved = {access.buffer for access in ir.accesses(ir.calls(body, ops.TMA_COPY)) if access.scope == "shared"}
    declared, tenants = allocations.declared(body, "shared", "barrier"), {}
    for buffer, notes in declared.items():
        size, alignment = allocations.footprint(buffer, allocations.layout_in(notes))
        tenants[buffer] = _Tenant(buffer, size, max(alignment, 128 if buffer in moved else 0), notes.get("stages", 1))
    _Lives(tenants, body).visit(body)
    for buffer, tenant in tenants.items():
        if ir.scope_of(buffer) == "barrier" or (by_hand and _is_concurrent(buffer, body, compilation)):
            tenant.first, tenant.last = -math.inf, math.inf
        elif declared[buffer].get("produced"):  # The producer runs ahead of everything that the text puts before it.
            tenant.first = -math.inf
    return list(tenants.values())


def _is_concurrent(buffer: ir.Buffer, body: ir.Stmt, compilation: Compilation) -> bool:
    """Whether a buffer of a hand-synchronised kernel may be in use at a time that its place in the text hides."""
    if compilation.configs.get("tl.disable_thread_storage_sync") and buffer.name not in compilation.own_buffers:
        return True
    storage = ir.Storage(body)
    groups = [stmt for stmt in ir.find(body, ir.AttrStmt) if buffer in storage.touched(stmt)]
    return bool(groups) or any(buffer in storage.touched(call) for call in ir.calls(body, ops.TMA_COPY))


class _Lives:
    """Numbers the statements, and finds the first and last at which each buffer holds something."""

    def __init__(self, tenants: dict[ir.Buffer, _Tenant], body: ir.Stmt) -> None:
        self.tenants, self.storage, self.clock = tenants, ir.Storage(body), 0
        self.late = late_accesses(body)

    def touch(self, buffers: set[ir.Buffer], first: int, last: int) -> None:
        for buffer in buffers & self.tenants.keys():
            tenant = self.tenants[buffer]
            tenant.first, tenant.last = min(tenant.first, first), max(tenant.last, last)

    def visit(self, stmt: ir.Stmt) -> None:
        self.clock += 1
        start = self.clock
        if ir.is_collective(stmt) or not ir.blocks_of(stmt):
            found = ir.accesses(stmt) + self.late.get(ir.op_of(stmt), [])
            self.touch({self.storage.of(access.buffer) for access in found}, start, start)
            return
        self.touch(self.storage.touched(ir.own_exprs(stmt)), start, start)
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
        return self.storage.touched(loop) - (set() if ir.has_jump(loop.body) else fresh)


def _overwritten(stmt: ir.Stmt) -> set[ir.Buffer]:
    loop = ir.ParallelLoop.of(stmt)
    if loop is None or type(loop.body) is not ir.Store or loop.options.get("asynchronous"):
        return set()
    store = loop.body
    return {store.buffer} - ir.variables(store.value) if regions.stores_whole(loop, store) else set()


def _place(tenants: list[_Tenant], smallest_shared: int) -> int:
    """Give each tenant the first offset that is free for its whole life, and return the bytes used."""
    placed: list[_Tenant] = []
    for tenant in sorted(tenants, key=lambda tenant: (-tenant.alignment, -tenant.size)):
        tenant.offset = 0
        for other in sorted(placed, key=lambda other: other.offset):
            apart = tenant.last < other.first or other.last < tenant.first
            if apart and min(tenant.size, other.size) >= smallest_shared:
                continue
            if tenant.offset + tenant.size > other.offset:
                tenant.offset = max(tenant.offset, allocations.round_up(other.offset + other.size, tenant.alignment))
        placed.append(tenant)
    return max((tenant.offset + tenant.size for tenant in placed), default=0)


def _too_much(tenants: list[_Tenant], total: int, compilation: Compilation) -> Exception:
    tenants.sort(key=lambda tenant: -tenant.size)
    target = compilation.target
    lines = [f"this kernel needs {total} bytes of shared memory, and {target} allows {target.shared_bytes}:"]
    for tenant in tenants[:12]:
        stages = f" ({tenant.stages} stages of {tenant.size // tenant.stages})" if tenant.stages > 1 else ""
        line = ir.location(tenant.buffer.span)[1]
        lines.append(f"    {tenant.buffer.name}: {tenant.size} bytes{stages}, line {line}")
    return ir.error("\n".join(lines), "use smaller tiles or fewer stages", tenants[0].buffer.span)
