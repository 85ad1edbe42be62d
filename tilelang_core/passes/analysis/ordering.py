"""Where the order of the text is not the order in time: asynchronous accesses, and synchronization by hand."""

from __future__ import annotations

from typing import Any

from ... import ir
from ...ir import Effect, ops
from ..building import allocations
from ..driver import Compilation


def synchronizes_by_hand(kernel: ir.Kernel, compilation: Compilation, surely: bool = False) -> bool:
    """Whether the program may order its own groups of threads, so that the text's order says little about time."""
    barriers = allocations.declared(kernel.body, "barrier")
    own = any(buffer.name not in compilation.own_buffers for buffer in barriers)
    return own or bool((surely_has if surely else ir.calls_that_may)(kernel.body, Effect.GROUP_BARRIER))


def synchronizations(root: ir.Stmt) -> list[ir.Call]:
    """The calls that order threads or asynchronous work, or that do not say."""
    return [call for call in ir.find(root, ir.Call) if ir.kind_of(call) is ir.Kind.SYNC or ir.may(call, Effect.UNKNOWN)]


def surely_has(root: Any, effects: Effect) -> bool:
    return any(ir.does(call, effects) for call in ir.calls_that_may(root, effects))


def is_barrier(stmt: ir.Stmt, kinds: Effect = Effect.BLOCK_BARRIER) -> bool:
    """Whether a statement is a barrier of one of these kinds, and not an expression that counts threads."""
    return ir.does(stmt, kinds) and ir.dtype_of(stmt.value) == "void"


def late_accesses(body: ir.Stmt, wait: Effect) -> list[ir.Access]:
    """The asynchronous accesses that may last until a statement with these effects."""
    found = []
    if Effect.AWAITS_COPIES in wait:
        loops = [loop for loop in ir.find(body, ir.For) if ir.attrs(loop).asynchronous]
        loads = ir.accesses([*loops, *ir.calls_that_may(body, Effect.STARTS_COPY)])
        found += [access for access in loads if access.writes and access.scope == "shared"]
    if Effect.AWAITS_BULK_COPIES in wait:  # One that has a barrier completes on that instead.
        stores = [call for call in ir.calls(body, ops.BULK_COPY) if len(call.args) == 2]
        found += filter(is_proxied, ir.accesses([*stores, *ir.calls(body, ops.BOX_STORE)]))
    return found


def is_proxied(access: ir.Access) -> bool:
    """Whether an engine makes this access. It does not read the indices of its own operands."""
    return ir.does(access.call, Effect.ASYNC_PROXY)
