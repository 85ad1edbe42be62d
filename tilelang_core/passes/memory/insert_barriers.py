"""Barrier insertion, for shared and reused global memory; and then the proxy fences.

    S[tx] = x; y = S[tx ^ 1]   ->   S[tx] = x; T.sync_threads(); y = S[tx ^ 1]

Each statement is summarised by the accesses that come before its first barrier and after its last, so that a barrier
goes as far out and as late as it can.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from ... import ir
from ...ir import Effect, ops
from ..analysis.divergence import Divergence
from ..analysis.ordering import is_barrier, late_accesses, surely_has
from ..driver import Compilation, kernel_pass
from .hazards import Hazards, SharedAccess
from .proxy_fences import with_proxy_fences


@dataclass
class _Summary:
    stmt: ir.Body
    head: set[SharedAccess] = field(default_factory=set)  #: What earlier accesses can meet.
    tail: set[SharedAccess] = field(default_factory=set)  #: What later accesses can meet.
    separates: bool = False  #: It always passes a barrier.
    added: bool = False  #: A barrier was put inside it.


def insert_barriers(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Adds a barrier wherever one thread's access could meet another's, and the fences that asynchronous work needs."""
    func = _place(func, compilation)
    return ir.with_body(func, func.body, synchronized=True)


@kernel_pass
def _place(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    hazards = Hazards(kernel, compilation)
    body = ir.seq(_Placer(hazards, compilation).block(kernel.body, facts).stmt)
    return with_proxy_fences(kernel, body, compilation)


def _over_time(accesses: set[SharedAccess], scope: ir.Stmt) -> set[SharedAccess]:
    """The accesses over all the runs of `scope`. One that shifts with a variable defined there has no one thread."""
    changing = set(ir.defined_in(scope))
    return {dataclasses.replace(access, pattern=None) if access.shifts & changing else access for access in accesses}


class _Placer:
    def __init__(self, hazards: Hazards, compilation: Compilation) -> None:
        self.hazards, self.compilation = hazards, compilation

    def meets(self, earlier: set[SharedAccess], later: set[SharedAccess]) -> bool:
        return any(self.hazards.conflict(a, b) for b in later for a in earlier)

    def block(self, body: ir.Body, facts: ir.Facts, loop: ir.Stmt | None = None) -> _Summary:
        """`loop`, if given, repeats the block."""
        parts = []
        for stmt in ir.statements(body):
            with ir.at(stmt.span):
                parts.append((stmt, self.summarize(stmt, facts)))
            facts = facts.after(stmt)
        barriers: set[int] = set()
        result = self.scan(parts, barriers, set())
        if loop is not None:
            # A jump may end an iteration after any statement.
            early = {access for _, part in parts for access in part.tail} if ir.has_jump(body) else set()
            self.scan(parts, barriers, _over_time(result.tail | early, loop))
            result = self.scan(parts, barriers, set())
            result.tail |= early
        stmts = []
        for position, (stmt, part) in enumerate(parts):
            with ir.at(stmt.span):
                stmts.append([ops.SYNC_THREADS.stmt() if position in barriers else None, part.stmt])
        result.stmt, result.added = stmts, bool(barriers) or any(part.added for _, part in parts)
        return result

    def scan(self, parts: list[tuple[ir.Stmt, _Summary]], barriers: set[int], pending: set[SharedAccess]) -> _Summary:
        """Go through a block once, after the `pending` accesses, adding to the positions that need `barriers`."""
        result, pending = _Summary(None), set(pending)
        for position, (_, part) in enumerate(parts):
            if position in barriers or self.meets(pending, part.head):
                barriers.add(position)
                pending, result.separates = set(), True
            if not result.separates:
                result.head |= part.head
            pending = set(part.tail) if part.separates else pending | part.tail
            result.separates |= part.separates
        result.tail = pending
        return result

    def summarize(self, stmt: ir.Stmt, facts: ir.Facts) -> _Summary:
        if loop := ir.ParallelLoop.of(stmt):
            if not any(map(self.hazards.is_tracked, ir.accesses(loop.body))):
                return _Summary(stmt)
            for inner in ir.walk(stmt):
                if type(inner) is ir.For:
                    facts = facts.inside(inner)
                elif type(inner) is ir.Bind:
                    facts = facts.after(inner)
            accesses = set(self.hazards.describe(ir.accesses(loop.body), facts, loop))
            return _Summary(stmt, accesses, accesses)
        if not ir.blocks_of(stmt):
            return self.simple(stmt, facts)
        if group := ir.ThreadGroup.of(stmt):
            return self.group(stmt, group, facts)
        own = set(self.hazards.describe(ir.accesses(ir.own_exprs(stmt)), facts))
        result = self.branch(stmt, own, facts) if type(stmt) is ir.IfThenElse else self.loop(stmt, own, facts)
        if result.added and self.hazards.divergence.splits(stmt) and not _is_for_all(stmt):
            return self.divergent(stmt, facts)
        return result

    def simple(self, stmt: ir.Stmt, facts: ir.Facts) -> _Summary:
        accesses = set(self.hazards.describe(ir.accesses(stmt), facts))
        is_whole_barrier = ir.does(stmt, Effect.CLUSTER_BARRIER) and not ir.attrs(stmt).given
        if is_whole_barrier or surely_has(stmt, Effect.BLOCK_BARRIER):
            return _Summary(stmt, accesses, {access for access in accesses if access.writes}, separates=True)
        if ir.does(stmt, Effect.AWAITS_COPIES | Effect.AWAITS_BULK_COPIES):
            finished = map(_anywhere, late_accesses(self.hazards.kernel.body, ir.effects_of(stmt)))
            return _Summary(stmt, tail=set(self.hazards.describe(finished, facts)))
        if ir.does(stmt, Effect.AWAITS_GEMMS):
            return _Summary(stmt, tail=accesses)
        if ir.does(stmt, Effect.STARTS_BULK_COPY):  # Its barrier or wait orders what follows.
            return _Summary(stmt, head=accesses)
        if ir.op_of(stmt) is ops.FINALIZE_REDUCER and accesses:
            reads = {dataclasses.replace(access, writes=False) for access in accesses}
            return _Summary(stmt, accesses, reads, separates=True)
        return _Summary(stmt, accesses, accesses)

    def branch(self, stmt: ir.Stmt, own: set[SharedAccess], facts: ir.Facts) -> _Summary:
        arms = []
        for body, holds in ((stmt.then_case, True), (stmt.else_case, False)):
            arm = self.block(body, facts.given(stmt.condition, holds))
            if self.meets(own, arm.head):
                arm = _Summary([ops.SYNC_THREADS.stmt(), arm.stmt], tail=arm.tail, separates=True, added=True)
            arms.append(arm)
        a, b = arms
        result = ir.if_then(stmt.condition, a.stmt, b.stmt)
        head, tail = own | a.head | b.head, own | a.tail | b.tail
        return _Summary(result, head, tail, a.separates and b.separates, a.added or b.added)

    def loop(self, stmt: ir.Stmt, own: set[SharedAccess], facts: ir.Facts) -> _Summary:
        # The condition is read before the body, and that of a while loop again after it.
        test = [ir.bind(ir.var("test", ir.dtype_of(node)), node) for node in ir.own_exprs(stmt)] if own else []
        body = self.block([test, stmt.body, test if type(stmt) is ir.While else None], facts.inside(stmt), stmt)
        stmts = [each for each in ir.statements(body.stmt) if not any(each.same_as(added) for added in test)]
        runs = type(stmt) is ir.For and facts.exact(stmt.extent).low >= 1 and not ir.has_jump(stmt.body)
        head, tail = _over_time(body.head | own, stmt), _over_time(body.tail | own, stmt)
        return _Summary(ir.map_blocks(stmt, lambda _: stmts), head, tail, runs and body.separates, body.added)

    def group(self, stmt: ir.Stmt, group: ir.ThreadGroup, facts: ir.Facts) -> _Summary:
        inner = facts.inside(stmt)
        body = self.block(group.body, inner)
        if body.added and not _can_synchronize(inner.group, self.compilation):
            return self.divergent(stmt, facts)
        return _Summary(dataclasses.replace(group, body=body.stmt).stmt(), *self.everything(group.body, inner))

    def everything(self, body: ir.Stmt, facts: ir.Facts) -> tuple[set[SharedAccess], set[SharedAccess]]:
        """The head and the tail of some statements, whatever barriers they hold."""
        head: set[SharedAccess] = set()
        tail: set[SharedAccess] = set()

        def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Stmt | None:
            if ir.is_collective(stmt) or not ir.blocks_of(stmt):
                part = self.summarize(stmt, here)
                head.update(part.head, part.tail)
                tail.update(part.tail, () if ir.does(stmt, Effect.STARTS_BULK_COPY) else part.head)
                return stmt
            own = self.hazards.describe(ir.accesses(ir.own_exprs(stmt)), here)
            head.update(own)
            tail.update(own)
            return None

        ir.rewrite_knowing(body, facts, visit)
        return _over_time(head, body), _over_time(tail, body)

    def divergent(self, stmt: ir.Stmt, facts: ir.Facts) -> _Summary:
        """Not every thread comes here, so a barrier cannot go inside unless the condition moves in past it."""
        predicated = _predicated(stmt, self.hazards.divergence)
        if predicated is not None:
            return self.block(predicated, facts)
        if ir.ThreadGroup.of(stmt) and ir.shared_work(stmt) and self.uses_scratch(stmt):
            raise self.compilation.no_barrier(facts.inside(stmt).group)
        if not surely_has(stmt, Effect.WARP_BARRIER | Effect.WAITS_FOR_GROUP):
            self.compilation.warn(
                "threads take different paths here, so no barrier can go inside; if they exchange data through memory, "
                "order it yourself and check with the simulator"
            )
        return _Summary(stmt, *self.everything(stmt, facts))

    def uses_scratch(self, stmt: ir.Stmt) -> bool:
        """Whether it writes shared memory of the compiler's own, which the program has no way to order."""
        written = self.hazards.storage.written(stmt)
        return any(ir.scope_of(each) == "shared" and each.name in self.compilation.own_buffers for each in written)


def _anywhere(access: ir.Access) -> ir.Access:
    shape = ir.shape_of(access.buffer)
    return access._replace(starts=[ir.const(0)] * len(shape), extents=shape)


def _can_synchronize(group: tuple[int, int], compilation: Compilation) -> bool:
    """Whether the hardware has a barrier for just these threads."""
    (first, count), lanes = group, compilation.target.warp_size
    one_warp = first // lanes == (first + count - 1) // lanes
    return one_warp or (compilation.has("named_barriers") and first % lanes == 0 and count % lanes == 0)


def _is_for_all(stmt: ir.Stmt) -> bool:
    """A branch around shared work or a barrier is one that the program has all threads agree on."""
    return any(ir.is_collective(inner) or is_barrier(inner) for inner in ir.walk(stmt))


def _predicated(stmt: ir.Stmt, divergence: Divergence) -> ir.Body:
    """The same work with the condition on each simple statement and not around them all; None if there is no gain."""
    if type(stmt) not in (ir.IfThenElse, ir.AttrStmt) or ir.has_jump(stmt):
        return None
    group = ir.ThreadGroup.of(stmt)
    if group:
        thread = divergence.thread
        test, arms = ir.all_of([ir.le(group.first, thread), ir.lt(thread, group.first + group.count)]), [group.body]
    else:
        test, arms = stmt.condition, ir.blocks_of(stmt)
    predicator = _Predicator(divergence, group)
    taken = predicator.taken
    predicated = ir.seq(*map(predicator.block, arms, (taken, ir.negate(taken))))
    if type(predicated) is type(stmt) and len(arms) == 1 and ir.same(ir.blocks_of(predicated), arms):
        return None
    return [ir.bind(taken, test), predicated]


class _Predicator:
    """Puts a condition on each statement that does something, so that all threads reach the points between them."""

    def __init__(self, divergence: Divergence, group: ir.ThreadGroup | None) -> None:
        self.divergence, self.group = divergence, group
        self.taken = self.new_condition()  #: The outermost one, which stands for `group` if there is one.

    def new_condition(self) -> ir.Var:
        name = ir.var("taken", "bool")
        self.divergence.varying.add(name)
        return name

    def block(self, body: ir.Body, condition: ir.Expr) -> ir.Body:
        return ir.rewrite(body, lambda stmt: self.statement(stmt, condition)) if ir.statements(body) else []

    def statement(self, stmt: ir.Stmt, condition: ir.Expr) -> ir.Body:
        kind = type(stmt)
        if kind is ir.AllocBuffer or ir.op_of(stmt) is ops.VIEW or (kind is ir.Bind and ir.is_arithmetic(stmt.value)):
            return stmt
        if kind is ir.Bind:
            self.divergence.varying.add(stmt.var)
            return ir.bind(stmt.var, ir.if_then_else(condition, stmt.value, 0))
        if kind in (ir.For, ir.IfThenElse) and self.all_can_enter(stmt):
            return ir.map_blocks(stmt, lambda child: self.block(child, condition))
        if kind is ir.IfThenElse and not ir.has_jump(stmt):
            inner = self.new_condition()
            return [
                ir.bind(inner, ir.all_of([condition, stmt.condition])),
                self.block(stmt.then_case, inner),
                self.block(stmt.else_case, ir.all_of([condition, ir.negate(inner)])),
            ]
        if self.group and condition is self.taken and ir.ThreadGroup.of(stmt):
            return _predicated(stmt, self.divergence) or stmt
        if self.group and condition is self.taken:
            return ir.ThreadGroup(self.group.first, self.group.count, stmt).stmt()
        return ir.if_then(condition, stmt)

    def all_can_enter(self, stmt: ir.Stmt) -> bool:
        return not (ir.is_collective(stmt) or self.divergence.splits(stmt) or ir.has_jump(ir.blocks_of(stmt)))
