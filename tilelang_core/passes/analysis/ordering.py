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
    found, facts, storage = set(), ir.Facts(), ir.Storage(kernel.body)
    loops = [each for each in ir.find(kernel.body, ir.For) if each.kind != ir.ForKind.PARALLEL]
    if kernel.options.persistent:  # Its outermost loop goes over the program's blocks.
        inner = set(ir.find([each.body for each in loops], ir.For))
        loops = [each for each in loops if each in inner]
    for loop in [*loops, *ir.find(kernel.body, ir.While)]:
        spans = {each.loop_var: each.extent for each in ir.find(loop.body, ir.For) if each.kind == ir.ForKind.PARALLEL}
        stores = [each for each in ir.accesses(loop.body) if each.scope == "global" and each.writes and not each.reads]
        if not stores:
            continue
        counter = [loop.loop_var] if type(loop) is ir.For else []
        changing = storage.written(loop)
        for bind in ir.find(loop.body, ir.Bind):
            if ir.dtype_of(bind.var) in ("int32", "int64") and ir.is_arithmetic(bind.value):
                facts.define(bind.var, facts.index(bind.value))
            if not ir.variables(bind.value).isdisjoint([*counter, *changing]):
                changing = changing | {bind.var}
        for store in stores:
            slides, leaves = False, False
            for axis, start in enumerate(map(facts.index, store.starts)):
                own = [(ir.as_int(count) or 1) for name, count in spans.items() if _step(start, name) == 1]
                reach = (ir.as_int(store.extents[axis]) or math.inf) if store.extents else max(own, default=1)
                moving = start.split([*counter, *changing])[0]
                is_steady = all(atom.kind is None and atom.variables == {*counter} for atom in moving.terms)
                slides |= 0 < moving.multiple < reach
                leaves |= is_steady and moving.multiple >= reach
            if slides and not leaves:
                found.add(store.buffer)
    return found


def _step(index: ir.Index, name: ir.Var) -> float:
    """How far an index moves with a variable. It is infinite if that is not one number."""
    moving = index.split([name])[0].terms
    return sum(factor if atom.kind is None else math.inf for atom, factor in moving.items())
