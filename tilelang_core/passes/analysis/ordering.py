"""Where the order of the text is not the order in time: asynchronous accesses, and synchronization by hand."""

from __future__ import annotations

from collections import Counter

from ... import ir
from ...ir import ops
from ..building import allocations
from ..driver import Compilation


def synchronizes_by_hand(kernel: ir.Kernel, compilation: Compilation) -> bool:
    """Whether the program orders its own groups of threads, so that the text's order says little about time."""
    barriers = allocations.declared(kernel.body, "barrier")
    own = any(buffer.name not in compilation.own_buffers for buffer in barriers)
    return own or bool(ir.calls(kernel.body, ops.NAMED_BARRIER))


def late_accesses(body: ir.Stmt) -> dict[ir.Op | None, list[ir.Access]]:
    """For each kind of wait, the asynchronous accesses that may last until it."""
    loops = [loop for loop in ir.find(body, ir.For) if ir.attrs(loop).get("asynchronous")]
    loads = ir.accesses([*loops, *ir.calls(body, ops.CP_ASYNC)])
    stores = ir.accesses([call for call in ir.calls(body, ops.TMA_COPY) if len(call.args) == 2])
    return {
        ops.CP_ASYNC_WAIT: [access for access in loads if access.writes and access.scope == "shared"],
        ops.BULK_WAIT: [access for access in stores if access.op is ops.TMA_COPY],
    }


def is_asynchronous(call: ir.Call | None) -> bool:
    op = ir.op_of(call)
    return op is ops.TMA_COPY or (op is ops.GEMM and bool(ir.attrs(call).get("background")))


def is_proxied(access: ir.Access) -> bool:
    """Whether the engine makes this access. It does not read the indices of its own operands."""
    return is_asynchronous(access.call)


def with_stores_awaited(body: ir.Stmt, compilation: Compilation) -> ir.Stmt:
    """If the kernel uses a tensor that it stores by TMA again, waiting for the store lasts until that has landed."""
    storage = ir.Storage(body)
    tensors = [access for access in ir.accesses(body) if access.scope == "global"]
    uses = Counter(storage.of(access.buffer) for access in tensors)
    stored = [storage.of(access.buffer) for access in tensors if access.writes and is_proxied(access)]
    if not any(uses[buffer] > 1 or compilation.variant.aliased for buffer in stored):
        return body

    def visit(stmt: ir.Stmt) -> ir.Body:
        if ir.op_of(stmt) is not ops.BULK_WAIT:
            return None
        return [ops.BULK_WAIT.stmt(pending=ir.attrs(stmt).get("pending", 0)), ops.FENCE.stmt(kind="proxy_global")]

    return ir.rewrite(body, visit)
