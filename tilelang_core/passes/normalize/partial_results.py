"""A variable that a parallel loop accumulates into holds, in each thread, only that thread's share of the iterations.

That serves a program which goes on to combine the shares. One that never does takes a share for the whole.
"""

from __future__ import annotations

import math

from ... import ir
from ...ir import Effect, ops
from ..analysis.divergence import Divergence

_EXCHANGES = Effect.ATOMIC | Effect.CROSS_LANE | Effect.BLOCK_BARRIER | Effect.EXTERNAL


def check(kernel: ir.Kernel) -> None:
    """Raises where a share is stored as if it were the loop's result."""
    storage = ir.Storage(kernel.body)
    generators = {each.buffer for each in ir.find(kernel.body, ir.AllocBuffer) if ir.attrs(each).generator}
    for stmt in ir.shared_work(kernel.body):
        if (loop := ir.ParallelLoop.of(stmt)) is None:
            continue
        outer = storage.written(stmt) - set(ir.defined_in(stmt)) - generators
        for buffer in sorted((each for each in outer if ir.scope_of(each) in ir.PRIVATE), key=lambda each: each.name):
            is_sum = _reads_first(loop.body, buffer, storage)
            is_share = is_sum or _is_flag(loop.body, buffer, storage)
            if is_share and (use := _Share(kernel, stmt, buffer).misuse()) is not None:
                raise ir.error(
                    f"each thread has its own `{buffer.name}`, which after line {ir.location(stmt.span)[1]} holds only "
                    "the iterations that the thread ran, but this takes it for the result of all of them",
                    ("accumulate into a T.alloc_reducer" if is_sum else "combine flags with x = T.syncthreads_or(x)")
                    + ", or store the values in a fragment and reduce that",
                    use.span,
                )


def _reads_first(body: ir.Body, buffer: ir.Buffer, storage: ir.Storage) -> bool | None:
    """Whether an iteration reads the buffer before it writes it; None if it does neither."""
    for stmt in ir.statements(body):
        arms = ir.blocks_of(stmt)
        if buffer in storage.read(ir.own_exprs(stmt) if arms else stmt):
            return True
        found = {_reads_first(arm, buffer, storage) for arm in arms}
        if True in found or False in found or (not arms and buffer in storage.written(stmt)):
            return True in found
    return None


def _is_flag(body: ir.Body, buffer: ir.Buffer, storage: ir.Storage) -> bool:
    """Whether only some iterations set a variable, and none reads it, as in `if A[i] < 0: found = 1`."""
    is_unread = ir.scope_of(buffer) == "var" and buffer not in storage.read(body)
    return is_unread and not _always_writes(body, buffer, storage)


def _always_writes(body: ir.Body, buffer: ir.Buffer, storage: ir.Storage) -> bool:
    return any(
        all(_always_writes(arm, buffer, storage) for arm in (stmt.then_case, stmt.else_case))
        if type(stmt) is ir.IfThenElse
        else buffer in storage.written(stmt)
        for stmt in ir.statements(body)
    )


class _Share:
    """Follows one thread's share through the names, variables and local arrays that are computed from it."""

    def __init__(self, kernel: ir.Kernel, loop: ir.Stmt, buffer: ir.Buffer) -> None:
        self.kernel, self.loop, self.buffer = kernel, loop, buffer
        in_loops = set(ir.find(ir.shared_work(kernel.body), ir.Store))
        #: The stores that give each thread its own copy of a fragment.
        self.own_copies = {
            store
            for store in set(ir.find(kernel.body, ir.Store)) - in_loops
            if ir.scope_of(store.buffer) == "fragment" and not ir.variables(list(store.indices))
        }
        self.holders = self.derived({buffer})
        self.of_thread = self.derived({kernel.thread})
        self.is_combined = False
        self.stores: list[ir.Stmt] = []

    def derived(self, names: set[ir.Var]) -> set[ir.Var]:
        known = 0
        while known != (known := len(names)):
            for stmt in (stmt for stmt in ir.walk(self.kernel.body) if not ir.blocks_of(stmt)):
                if names & ir.variables(stmt):
                    names |= {each.buffer for each in ir.accesses(stmt) if each.writes and each.scope in ir.PRIVATE}
                    names |= {stmt.buffer} if stmt in self.own_copies else set()
                    names |= {stmt.var} if type(stmt) is ir.Bind else set()
        return names

    def misuse(self) -> ir.Stmt | None:
        """The first store of the share to a place that does not depend on the thread, if nothing combines shares."""
        self.visit(ir.seq(self.kernel.body), None, 0, self.kernel.threads)
        return None if self.is_combined else next(iter(self.stores), None)

    def visit(self, stmt: ir.Stmt, loop: ir.Stmt | None, iterations: float, threads: int) -> None:
        """`loop` is the enclosing parallel loop, of so many `iterations` on so many `threads`."""
        if stmt.same_as(self.loop) and threads == 1:
            self.is_combined = True
        if loop is None and (parallel := ir.ParallelLoop.of(stmt)):
            loop, iterations = stmt, math.prod(ir.as_int(extent) or math.inf for extent in parallel.extents)
        if group := ir.ThreadGroup.of(stmt):
            threads = group.count
        if self.holders & ir.variables(ir.own_exprs(stmt)):
            self.note(stmt, loop, iterations <= threads)
        if type(stmt) is ir.IfThenElse and loop is None and threads > 1:
            for store in ir.find(self.arm_without_share(stmt), ir.Store):
                is_common = ir.scope_of(store.buffer) in ("global", "shared")
                if is_common and not Divergence.of(self.kernel).varies(list(store.indices)):
                    self.stores.append(store)
        for child in ir.blocks_of(stmt):
            self.visit(child, loop, iterations, threads)

    def arm_without_share(self, branch: ir.Stmt) -> list[ir.Stmt]:
        """What a thread runs if its iterations changed nothing, as after `if not found`. Another's may have."""
        outside = set(ir.find(self.kernel.body, ir.Store)) - set(ir.find(self.loop, ir.Store))
        starts = [store.value for store in outside if store.buffer.same_as(self.buffer)]
        if len(starts) != 1 or ir.variables(starts) or ir.variables(branch.condition) != {self.buffer}:
            return []
        tests = ir.replace(branch.condition, ir.Load, lambda _: starts[0])
        taken = ir.as_int(ir.Facts().decide(tests))
        return [] if taken is None else ir.blocks_of(branch)[not taken :][:1]

    def note(self, stmt: ir.Stmt, loop: ir.Stmt | None, one_each: bool) -> None:
        calls = ir.calls_that_may(ir.own_exprs(stmt), _EXCHANGES) + ir.calls(ir.own_exprs(stmt), ops.REDUCE_UPDATE)
        is_tile_atomic = ir.op_of(stmt) in (ops.COPY, ops.FILL) and ir.attrs(stmt).combiner
        if is_tile_atomic or any(self.holders & ir.variables(call) for call in calls):
            self.is_combined = True
        for access in () if ir.blocks_of(stmt) else ir.accesses(stmt):
            if not access.writes or access.scope in ir.PRIVATE or stmt in self.own_copies:
                continue
            moves = loop is not None and not ir.variables(access.starts).isdisjoint(ir.defined_in(loop))
            # With one iteration for each thread, an array of the thread's own serves as the iteration's.
            is_iterations = moves and one_each and (self.loop.same_as(loop) or ir.scope_of(self.buffer) == "local")
            is_own_copy = access.scope == "fragment" and loop is None
            if is_iterations or is_own_copy or (self.of_thread | self.holders) & ir.variables(access.starts):
                self.is_combined = True
            elif loop is None or not self.only_advances(loop):
                self.stores.append(stmt)

    def only_advances(self, loop: ir.Stmt) -> bool:
        """Whether a loop steps the buffer on by itself, as a random generator's, and adds no iteration to it."""
        steps = [store for store in ir.find(loop, ir.Store) if store.buffer.same_as(self.buffer)]
        indices = {each.loop_var for each in ir.find(loop, ir.For) if each.kind == ir.ForKind.PARALLEL}
        of_iteration = self.derived(indices)
        return bool(steps) and of_iteration.isdisjoint(ir.variables(steps))
