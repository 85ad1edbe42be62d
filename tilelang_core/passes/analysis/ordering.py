"""Where the order of the text is not the order in time: asynchronous accesses, and synchronization by hand."""

from __future__ import annotations

import math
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


def rewritten_tensors(kernel: ir.Kernel) -> set[ir.Buffer]:
    """Those with a store that may slide in a loop by less than it covers. So other threads store its elements again."""
    found, storage = set(), ir.Storage(kernel.body)
    loops = [each for each in ir.find(kernel.body, ir.For) if each.kind != ir.ForKind.PARALLEL]
    if kernel.options.persistent:  # Its outermost loop goes over the program's blocks.
        inner = set(ir.find([each.body for each in loops], ir.For))
        loops = [each for each in loops if each in inner]
    for loop in [*loops, *ir.find(kernel.body, ir.While)]:
        stores = [each for each in ir.accesses(loop.body) if each.scope == "global" and each.writes and not each.reads]
        found |= {store.buffer for store in filter(_Iteration(loop, storage).slides, stores)} if stores else set()
    return found


class _Iteration:
    """What changes from one iteration of a loop to the next, and what within one."""

    def __init__(self, loop: ir.Stmt, storage: ir.Storage) -> None:
        self.counter = {loop.loop_var} if type(loop) is ir.For else set()
        self.changing, self.facts = self.counter | storage.written(loop), ir.Facts()
        inner = ir.find(loop.body, ir.For)
        self.within = {each.loop_var for each in inner}
        self.parallel = {each.loop_var for each in inner if each.kind == ir.ForKind.PARALLEL}
        for stmt in ir.find(loop.body, (ir.For, ir.Bind)):
            if type(stmt) is ir.For:
                self.facts = self.facts.inside(stmt)
                continue
            if ir.dtype_of(stmt.var) in ("int32", "int64") and ir.is_arithmetic(stmt.value):
                self.facts.define(stmt.var, self.facts.index(stmt.value))
            if ir.variables(stmt.value) & self.changing:
                self.changing.add(stmt.var)

    def slides(self, store: ir.Access) -> bool:
        """Indices that each parallel iteration takes from data are not followed."""
        starts, slides = list(map(self.facts.index, store.starts)), False
        if not store.extents and not any(start.variables & self.parallel for start in starts):
            return False
        for start, extent in zip(starts, store.extents or [ir.const(1)] * len(starts), strict=True):
            moving, rest = start.split(self.changing)
            spread, mixed = rest.split(self.within)[0], moving.split(self.parallel)[0]
            reach = spread.high - spread.low + (ir.as_int(extent) or math.inf)
            is_steady = all(atom.kind is None and atom.variables == self.counter for atom in moving.terms)
            if is_steady and moving.multiple >= reach:
                return False
            wraps = bool(mixed.terms) and not any(map(ir.is_buffer, mixed.variables))
            slides |= wraps or 0 < moving.multiple < reach
        return slides
