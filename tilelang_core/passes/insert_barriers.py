"""Places the barriers and proxy fences that shared (and reused global) memory needs.

Each statement is summarised by the accesses that come before its first barrier and after its last, so that a barrier
goes as far out and as late as it can.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from .. import ir
from ..ir import ops
from .driver import Compilation, kernel_pass
from .hazards import Hazards, Touch

_BARRIERS = (ops.SYNC_THREADS, ops.SYNC_GRID)


@dataclass
class _Summary:
    stmt: ir.Body
    head: set[Touch] = field(default_factory=set)  #: What earlier accesses can meet.
    tail: set[Touch] = field(default_factory=set)  #: What later accesses can meet.
    separates: bool = False  #: It always passes a barrier.
    added: bool = False  #: A barrier was put inside it.


def insert_barriers(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Adds a barrier wherever one thread's access could meet another's, and fences before asynchronous readers."""
    func = _place(func, compilation)
    return ir.with_body(func, func.body, synchronized=True)


@kernel_pass
def _place(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    hazards = Hazards(kernel, compilation)
    body = _with_fences(kernel.body, hazards, compilation)
    return _Placer(hazards, compilation).block(body, facts).stmt


def _with_fences(body: ir.Stmt, hazards: Hazards, compilation: Compilation) -> ir.Stmt:
    """TMA and WGMMA see a thread's ordinary writes to shared memory only after that thread's proxy fence."""
    storage = hazards.storage
    readers = [
        call
        for call in ir.calls(body, ops.GEMM, ops.TMA_COPY)
        if ir.op_of(call) is ops.TMA_COPY or ir.attrs(call).get("instruction") == "wgmma"
    ]
    proxied = {buffer for buffer in storage.touched(readers) if ir.scope_of(buffer) == "shared"}
    if not proxied:
        return body
    loaded = [hazards.spans[buffer] for buffer in storage.written(readers) if buffer in hazards.spans]
    proxied |= {
        buffer
        for buffer, span in hazards.spans.items()
        if any(span.start < other.stop and other.start < span.stop for other in loaded)
    }
    copied = proxied & {storage.of(access.buffer) for access in hazards.late[ops.CP_ASYNC_WAIT]}
    signalled = {call.args[0].source for call in ir.calls(body, ops.CP_ASYNC_ARRIVE)}

    def visit(stmt: ir.Stmt) -> ir.Body:
        op = ir.op_of(stmt)
        if copied and (op is ops.CP_ASYNC_WAIT or (op is ops.MBARRIER_WAIT and ir.args(stmt)[0].source in signalled)):
            return [stmt, ops.FENCE.stmt(kind="proxy_async")]
        inner = [] if ir.is_collective(stmt) else list(ir.walk(stmt))
        if any(
            ir.is_collective(each) or (each_op := ir.op_of(each)) and each_op.kind is ir.Kind.SYNC for each in inner
        ):
            return None
        if op is ops.TMA_COPY or not storage.written(stmt) & proxied or ir.has_jump(stmt):
            return None if ir.has_jump(stmt) else stmt
        waited = type(stmt) is ir.For and ir.attrs(stmt).get("asynchronous") and compilation.has("cp_async")
        return (
            stmt
            if waited and hazards.late[ops.CP_ASYNC_WAIT] and ir.calls(body, ops.CP_ASYNC_WAIT)
            else [stmt, ops.FENCE.stmt(kind="proxy_async")]
        )

    return ir.rewrite(body, visit)


class _Placer:
    def __init__(self, hazards: Hazards, compilation: Compilation) -> None:
        self.hazards, self.compilation = hazards, compilation

    def meets(self, earlier: set[Touch], later: set[Touch]) -> bool:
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
            changing = set(ir.defined_in(loop))
            ends = (
                result.tail | {touch for stmt, part in parts for touch in part.tail}
                if ir.has_jump(body)
                else result.tail
            )
            carried = {dataclasses.replace(touch, pattern=None) if touch.shifts & changing else touch for touch in ends}
            self.scan(parts, barriers, carried)
            result = self.scan(parts, barriers, set())
            result.tail |= ends if ir.has_jump(body) else set()
        stmts = []
        for position, (stmt, part) in enumerate(parts):
            with ir.at(stmt.span):
                stmts.append([ops.SYNC_THREADS.stmt() if position in barriers else None, part.stmt])
        result.stmt, result.added = stmts, bool(barriers) or any(part.added for _, part in parts)
        return result

    def scan(self, parts: list[tuple[ir.Stmt, _Summary]], barriers: set[int], pending: set[Touch]) -> _Summary:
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
            for inner in ir.walk(stmt):
                facts = (
                    facts.inside(inner)
                    if type(inner) is ir.For
                    else facts.after(inner)
                    if type(inner) is ir.Bind
                    else facts
                )
            touches = set(self.hazards.touches(loop.body, facts, loop))
            return _Summary(stmt, touches, touches)
        if not ir.blocks_of(stmt):
            return self.simple(stmt, facts)
        if group := ir.ThreadGroup.of(stmt):
            return self.group(stmt, group, facts)
        own = set(self.hazards.touches(ir.own_exprs(stmt), facts))
        result = self.branch(stmt, own, facts) if type(stmt) is ir.IfThenElse else self.loop(stmt, own, facts)
        if result.added and self.hazards.divergence.splits(stmt) and not _is_for_all(stmt):
            return self.divergent(stmt, facts)
        return result

    def simple(self, stmt: ir.Stmt, facts: ir.Facts) -> _Summary:
        op = ir.op_of(stmt)
        if op in _BARRIERS or (op is ops.SYNC_CLUSTER and not ir.attrs(stmt)) or ir.calls(stmt, ops.SYNC_COUNT):
            own = set(self.hazards.touches(stmt, facts))
            return _Summary(stmt, own, {touch for touch in own if touch.writes}, separates=True)
        if op in self.hazards.late:
            return _Summary(
                stmt, tail=set(self.hazards.describe([whole(access) for access in self.hazards.late[op]], facts))
            )
        touches = set(self.hazards.touches(stmt, facts))
        if op is ops.WGMMA_WAIT:
            return _Summary(stmt, tail=touches)
        if op is ops.TMA_COPY:  # Its barrier or wait orders what follows.
            return _Summary(stmt, head=touches)
        if op is ops.FINALIZE_REDUCER and touches:
            return _Summary(
                stmt, touches, {dataclasses.replace(touch, writes=False) for touch in touches}, separates=True
            )
        return _Summary(stmt, touches, touches)

    def branch(self, stmt: ir.Stmt, own: set[Touch], facts: ir.Facts) -> _Summary:
        arms = []
        for body, holds in ((stmt.then_case, True), (stmt.else_case, False)):
            arm = self.block(body, facts.given(stmt.condition, holds))
            if self.meets(own, arm.head):
                arm = _Summary([ops.SYNC_THREADS.stmt(), arm.stmt], set(), arm.tail, True, True)
            arms.append(arm)
        a, b = arms
        result = ir.if_then(stmt.condition, a.stmt, b.stmt)
        return _Summary(
            result, own | a.head | b.head, own | a.tail | b.tail, a.separates and b.separates, a.added or b.added
        )

    def loop(self, stmt: ir.Stmt, own: set[Touch], facts: ir.Facts) -> _Summary:
        # The condition is read before the body, and that of a while loop again after it.
        test = [ir.bind(ir.var("test", ir.dtype_of(node)), node) for node in ir.own_exprs(stmt)] if own else []
        body = self.block([test, stmt.body, test if type(stmt) is ir.While else None], facts.inside(stmt), stmt)
        stmts = [each for each in ir.statements(body.stmt) if not any(each.same_as(added) for added in test)]
        runs = type(stmt) is ir.For and facts.exact(stmt.extent).low >= 1 and not ir.has_jump(stmt.body)
        changing = set(ir.defined_in(stmt))
        head, tail = (
            {dataclasses.replace(t, pattern=None) if t.shifts & changing else t for t in side | own}
            for side in (body.head, body.tail)
        )
        return _Summary(ir.map_blocks(stmt, lambda _: stmts), head, tail, runs and body.separates, body.added)

    def group(self, stmt: ir.Stmt, group: ir.ThreadGroup, facts: ir.Facts) -> _Summary:
        inner = facts.inside(stmt)
        body = self.block(group.body, inner)
        if body.added and not can_synchronize(inner.group, self.compilation):
            return self.divergent(stmt, facts)
        touches = self.everything(group.body, inner)
        return _Summary(dataclasses.replace(group, body=body.stmt).stmt(), touches, touches)

    def everything(self, body: ir.Stmt, facts: ir.Facts) -> set[Touch]:
        """All the accesses of some statements, whatever barriers they hold."""
        touches: set[Touch] = set()

        def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Stmt | None:
            if ir.is_collective(stmt) or not ir.blocks_of(stmt):
                part = self.summarize(stmt, here)
                touches.update(part.head, part.tail)
                return stmt
            touches.update(self.hazards.touches(ir.own_exprs(stmt), here))
            return None

        ir.rewrite_knowing(body, facts, visit)
        changing = set(ir.defined_in(body))
        return {dataclasses.replace(touch, pattern=None) if touch.shifts & changing else touch for touch in touches}

    def divergent(self, stmt: ir.Stmt, facts: ir.Facts) -> _Summary:
        """Not every thread comes here, so a barrier cannot go inside. Move the condition in past it, if that can be done."""
        spread = _spread_condition(stmt, self.hazards.divergence)
        if spread is not None:
            return self.block(spread, facts)
        if not ir.calls(stmt, ops.SYNC_WARP, ops.NAMED_BARRIER, ops.MBARRIER_WAIT):
            self.compilation.remark(
                "threads take different paths here, so no barrier can go inside; if they exchange data through memory, order it yourself and check with the simulator"
            )
        touches = self.everything(stmt, facts)
        return _Summary(stmt, touches, touches)


def whole(access: ir.Access) -> ir.Access:
    shape = ir.shape_of(access.buffer)
    return access._replace(starts=[ir.const(0)] * len(shape), extents=shape)


def can_synchronize(group: tuple[int, int], compilation: Compilation) -> bool:
    """Whether the hardware has a barrier for just these threads."""
    (first, count), lanes = group, compilation.target.warp_size
    one_warp = first // lanes == (first + count - 1) // lanes
    return one_warp or (compilation.has("named_barriers") and first % lanes == 0 and count % lanes == 0)


def _is_for_all(stmt: ir.Stmt) -> bool:
    """A branch around shared work or a barrier is one that the program has all threads agree on."""
    return any(ir.is_collective(inner) or ir.op_of(inner) in _BARRIERS for inner in ir.walk(stmt))


def _spread_condition(stmt: ir.Stmt, divergence: ir.Divergence) -> ir.Body:
    """The same work with the condition on each simple statement and not around them all; None if there is no gain."""
    if type(stmt) not in (ir.IfThenElse, ir.AttrStmt) or ir.has_jump(stmt):
        return None
    group = ir.ThreadGroup.of(stmt)
    if group:
        thread = divergence.thread
        test, arms = ir.all_of([ir.le(group.first, thread), ir.lt(thread, group.first + group.count)]), [group.body]
    else:
        test, arms = stmt.condition, ir.blocks_of(stmt)
    taken = ir.var("taken", "bool")
    divergence.varying.add(taken)

    def guarded(body: ir.Body, condition: ir.Expr) -> list[ir.Body]:
        result: list[ir.Body] = []
        for each in ir.statements(body):
            with ir.at(each.span):
                if (
                    type(each) is ir.Bind
                    and ir.is_arithmetic(each.value)
                    or type(each) is ir.AllocBuffer
                    or ir.op_of(each) is ops.VIEW
                ):
                    result.append(each)
                elif type(each) is ir.Bind:
                    divergence.varying.add(each.var)
                    result.append(ir.bind(each.var, ir.if_then_else(condition, each.value, 0)))
                elif (
                    type(each) in (ir.For, ir.IfThenElse)
                    and not ir.is_collective(each)
                    and not divergence.splits(each)
                    and not ir.has_jump(ir.blocks_of(each))
                ):
                    result.append(ir.map_blocks(each, lambda child: guarded(child, condition)))
                elif type(each) is ir.IfThenElse and not ir.has_jump(each):
                    inner = ir.var("taken", "bool")
                    divergence.varying.add(inner)
                    result.append(ir.bind(inner, ir.all_of([condition, each.condition])))
                    result += [
                        guarded(each.then_case, inner),
                        guarded(each.else_case, ir.all_of([condition, ir.negate(inner)])),
                    ]
                else:
                    result.append(
                        ir.ThreadGroup(group.first, group.count, each).stmt()
                        if group and condition is taken
                        else ir.if_then(condition, each)
                    )
        return result

    spread = ir.seq([guarded(arm, condition) for arm, condition in zip(arms, (taken, ir.negate(taken)), strict=False)])
    if type(spread) is type(stmt) and len(arms) == 1 and ir.same(ir.blocks_of(spread), arms):
        return None
    return [ir.bind(taken, test), spread]
