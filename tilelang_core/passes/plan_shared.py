"""Places shared buffers in the block's memory. Those whose lives do not overlap share it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from .. import ir
from ..ir import ops
from ..layout.algebra import Layout
from . import allocations
from .driver import Compilation, kernel_pass

_WORTH_SHARING = 2048  # Sharing costs barriers, so smaller buffers get memory of their own while it lasts.


@dataclass
class _Tenant:
    buffer: ir.Buffer
    size: int
    alignment: int
    stages: int
    first: float = math.inf
    last: float = -math.inf
    offset: int = 0


def synchronizes_by_hand(kernel: ir.Kernel, compilation: Compilation) -> bool:
    """Whether the program orders its own groups of threads, so that the text's order says little about time."""
    barriers = allocations.declared(kernel.body, "barrier")
    own = any(buffer.name not in compilation.own_buffers for buffer in barriers)
    return own or bool(ir.calls(kernel.body, ops.NAMED_BARRIER))


@kernel_pass
def plan_shared(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Kernel:
    """Gives each shared buffer its offset, reusing the memory of those that are finished."""
    body, tenants = allocations.without_unused(kernel.body), {}
    moved = {access.buffer for call in ir.calls(body, ops.TMA_COPY) for access in ir.accesses(call)}
    for buffer, notes in allocations.declared(body, "shared", "barrier").items():
        size, alignment = allocations.footprint(buffer, Layout.parse(notes["layout"]) if "layout" in notes else None)
        tenants[buffer] = _Tenant(
            buffer,
            size,
            max(alignment, 128 if buffer in moved and ir.scope_of(buffer) == "shared" else 0),
            notes.get("stages", 1),
        )
    _Lives(tenants, body).visit(body)
    by_hand = synchronizes_by_hand(kernel, compilation) or compilation.configs.get("tl.disable_thread_storage_sync")
    for buffer, notes in allocations.declared(body, "shared", "barrier").items():
        if ir.scope_of(buffer) == "barrier" or (by_hand and _is_concurrent(buffer, body, compilation)):
            tenants[buffer].first, tenants[buffer].last = -math.inf, math.inf
        elif notes.get("produced"):  # The producer runs ahead of everything that the text puts before it.
            tenants[buffer].first = -math.inf
    limit = compilation.target.shared_bytes
    total = _place(list(tenants.values()), _WORTH_SHARING)
    if total > limit and (total := _place(list(tenants.values()), 0)) > limit:
        raise _too_much(list(tenants.values()), total, compilation)
    body = allocations.annotate(body, {buffer: {"offset": tenant.offset} for buffer, tenant in tenants.items()})
    return dataclasses.replace(kernel, body=body, options={**kernel.options, "shared_bytes": total})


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
        fresh, seen = set(ir.defined_in(loop.body)), set()
        for stmt in ir.statements(loop.body):
            fresh |= _overwritten(stmt) - seen
            seen |= self.storage.touched(stmt)
        return self.storage.touched(loop) - (set() if ir.has_jump(loop.body) else fresh)


def _overwritten(stmt: ir.Stmt) -> set[ir.Buffer]:
    loop = ir.ParallelLoop.of(stmt)
    if loop is None or type(loop.body) is not ir.Store or loop.options.get("asynchronous"):
        return set()
    store = loop.body
    whole = ir.same(list(store.indices), list(loop.indices)) and ir.same(ir.shape_of(store.buffer), list(loop.extents))
    return {store.buffer} - ir.variables(store.value) if whole else set()


def late_accesses(body: ir.Stmt) -> dict[ir.Op | None, list[ir.Access]]:
    """For each kind of wait, the asynchronous accesses of shared memory that may last until it."""
    loops = [loop for loop in ir.find(body, ir.For) if ir.attrs(loop).get("asynchronous")]
    loads = ir.accesses([*loops, *ir.calls(body, ops.CP_ASYNC)])
    stores = ir.accesses(ir.calls(body, ops.TMA_COPY))
    return {
        ops.CP_ASYNC_WAIT: [access for access in loads if access.writes and access.scope == "shared"],
        ops.BULK_WAIT: [access for access in stores if access.reads and access.scope == "shared"],
    }


def _place(tenants: list[_Tenant], smallest_shared: int) -> int:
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
    lines = [
        f"this kernel needs {total} bytes of shared memory, and {compilation.target} allows {compilation.target.shared_bytes}:"
    ]
    for tenant in tenants[:12]:
        stages = f" ({tenant.stages} stages of {tenant.size // tenant.stages})" if tenant.stages > 1 else ""
        lines.append(
            f"    {tenant.buffer.name}: {tenant.size} bytes{stages}, line {ir.location(tenant.buffer.span)[1]}"
        )
    return ir.error("\n".join(lines), "use smaller tiles or fewer stages", tenants[0].buffer.span)
