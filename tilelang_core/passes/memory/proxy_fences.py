"""Proxy fences, between threads' own accesses of memory and those of bulk copies and asynchronous GEMMs.

A barrier does not order an ordinary access before an asynchronous one unless a proxy fence lies between them too. That
holds for a read before an engine's write as for a write before any read. The other way round, waiting is enough.

For shared memory the thread that made the access fences, after the last such access before it tells others to go on.
For global memory the thread that starts the copy fences, since the access may have been any block's.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ... import ir
from ...ir import Effect, ops
from ...ir.memo import by_node
from ..analysis.ordering import is_proxied, late_accesses, surely_has, synchronizes_by_hand
from ..building import allocations
from ..driver import Compilation
from .hazards import overlap

_BARRIERS = Effect.WARP_BARRIER | Effect.GROUP_BARRIER | Effect.BLOCK_BARRIER | Effect.CLUSTER_BARRIER
_SIGNALS = _BARRIERS | Effect.SIGNALS | Effect.EXITS  #: After these, another thread may start an asynchronous access.
_SIGNALS_OR_STARTS = _SIGNALS | Effect.ATOMIC | Effect.ASYNC_PROXY
_COPIES = (ops.BULK_COPY, ops.BOX_LOAD, ops.BOX_STORE)  #: Each starts with its source and its target.
_NOT_ORDINARY = Effect.ASYNC_PROXY | Effect.AWAITS_GEMMS | Effect.STARTS_COPY


class _Bytes(NamedTuple):
    """An access of these bytes of shared memory."""

    span: range
    writes: bool


_ByteSet = frozenset[_Bytes]


class _Ahead(NamedTuple):
    """The asynchronous accesses that may follow a point of the program."""

    exposed: _ByteSet = frozenset()  #: This thread may start or allow them before its next fence.
    unguarded: _ByteSet = frozenset()  #: No barrier of the whole block comes first, so any signal may allow them.

    def joined(self, other: _Ahead) -> _Ahead:
        return _Ahead(self.exposed | other.exposed, self.unguarded | other.unguarded)

    def fenced(self) -> _Ahead:
        return self._replace(exposed=frozenset())


def with_proxy_fences(kernel: ir.Kernel, body: ir.Stmt, compilation: Compilation) -> ir.Stmt:
    """`body` is the kernel's, with its barriers placed."""
    if not ir.calls_that_may(body, Effect.ASYNC_PROXY):
        return body
    body = _for_tensors(kernel, body, compilation)
    return ir.seq(_SharedFences(kernel, body, compilation).block(body, _Ahead(), _Ahead(), whole=True)[0])


def _for_tensors(kernel: ir.Kernel, body: ir.Stmt, compilation: Compilation) -> ir.Stmt:
    """Marks each copy of a tensor that threads access too as `fenced`."""
    storage = ir.Storage(body)
    ordinary = [access for access in ir.accesses(body) if access.scope == "global" and not is_proxied(access)]
    touched = {storage.of(access.buffer) for access in ordinary}
    written = {storage.of(access.buffer) for access in ordinary if access.writes}
    addressed = {call.args[0] for call in ir.calls(body, ops.FROM_ADDRESS) if not kernel.options.consumers}

    def needs_fence(copy: Any) -> bool:
        source, target = (region.source for region in ir.args(copy)[:2])
        tensor, rivals = (source, written) if ir.scope_of(source) == "global" else (target, touched)
        return storage.of(tensor) in rivals or bool(rivals and compilation.variant.aliased) or bool(written & addressed)

    def mark(call: ir.Call) -> ir.Expr:
        op = ir.op_of(call)
        return op(*call.args, **ir.attrs(call).given, fenced=True) if op in _COPIES and needs_fence(call) else call

    return ir.replace(body, ir.Call, mark) if any(map(needs_fence, ir.calls(body, *_COPIES))) else body


def _fence() -> ir.Stmt:
    return ops.FENCE.stmt(kind="proxy_shared")


def _is_fence(stmt: ir.Stmt) -> bool:
    return ir.op_of(stmt) is ops.FENCE and ir.attrs(stmt).kind in ("proxy_async", "proxy_shared")


def _clash(ordinary: _ByteSet, asynchronous: _ByteSet) -> bool:
    return any((a.writes or b.writes) and overlap(a.span, b.span) for a in ordinary for b in asynchronous)


class _SharedFences:
    """Goes through a kernel backwards. Each method gives the new statements, and what lies ahead before them."""

    def __init__(self, kernel: ir.Kernel, body: ir.Stmt, compilation: Compilation) -> None:
        self.kernel, self.storage, self.spans = kernel, ir.Storage(body), allocations.spans(body)
        self.ordinary = by_node(self._ordinary)  # A loop is gone through several times.
        self.copied = self.uses(late_accesses(body, Effect.AWAITS_COPIES))
        self.waits_for_copies = surely_has(body, Effect.AWAITS_COPIES)
        self.signalled = ir.variables(ir.calls_that_may(body, Effect.ARRIVES_AFTER_COPIES))
        self.has_flags = bool(ir.calls(body, ops.ATOMIC_LOAD) or ir.find(body, ir.While))
        has_peers = kernel.options.cluster and not kernel.options.consumers
        by_hand = synchronizes_by_hand(kernel, compilation) or has_peers or bool(ir.calls(body, ops.ATOMIC_LOAD))
        #: Where the program orders its own threads, their place in the text does not say when accesses happen.
        self.anytime = self.asynchronous(body) if by_hand else frozenset()

    def uses(self, accesses: Iterable[ir.Access]) -> _ByteSet:
        owners = ((self.storage.of(access.buffer), access.writes) for access in accesses)
        return frozenset(_Bytes(self.spans[buffer], writes) for buffer, writes in owners if buffer in self.spans)

    def asynchronous(self, root: Any) -> _ByteSet:
        started = ir.accesses(ir.calls_that_may(root, Effect.ASYNC_PROXY))
        return self.uses(access for access in started if ir.may(access.call, Effect.ASYNC_PROXY))

    def _ordinary(self, root: Any) -> _ByteSet:
        """A thread's asynchronous copy is an ordinary write, which happens at the wait for it."""
        if type(root) is ir.For and ir.attrs(root).asynchronous and self.waits_for_copies:
            return self.uses(access for access in ir.accesses(root) if not access.writes)
        made = self.uses(access for access in ir.accesses(root) if not ir.does(access.call, _NOT_ORDINARY))
        waits = ir.calls(root, ops.MBARRIER_WAIT)
        landed = ir.calls_that_may(root, Effect.AWAITS_COPIES) or any(w.args[0].source in self.signalled for w in waits)
        return made | self.copied if landed else made

    def signals(self, root: Any) -> list[ir.Call]:
        found = ir.calls_that_may(root, _SIGNALS_OR_STARTS)
        return [call for call in found if ir.may(call, _SIGNALS) or (self.has_flags and ir.op_of(call) is ops.ATOMIC)]

    def block(self, body: ir.Body, ahead: _Ahead, jumped: _Ahead, whole: bool) -> tuple[list[ir.Body], _Ahead]:
        """`jumped` is what lies ahead of a break or continue. With `whole`, a barrier here is that of all threads."""
        result = []
        for stmt in reversed(ir.statements(body)):
            with ir.at(stmt.span):
                new, ahead = self.statement(stmt, ahead, jumped, whole)
            result.append(new)
        return result[::-1], ahead

    def statement(self, stmt: ir.Stmt, ahead: _Ahead, jumped: _Ahead, whole: bool) -> tuple[ir.Body, _Ahead]:
        if _is_fence(stmt):
            return stmt, ahead.fenced()
        if type(stmt) in (ir.Break, ir.Continue):
            return stmt, jumped
        if ir.is_collective(stmt) or not ir.blocks_of(stmt):
            return self.simple(stmt, ahead, whole)
        if type(stmt) in (ir.For, ir.While):
            return self.loop(stmt, ahead, whole)
        return self.branch(stmt, ahead, jumped, whole)

    def simple(self, stmt: ir.Stmt, ahead: _Ahead, whole: bool) -> tuple[ir.Body, _Ahead]:
        if ahead.exposed and _clash(self.ordinary(stmt), ahead.exposed):
            return [stmt, _fence()], self.before(stmt, ahead.fenced(), whole)
        return stmt, self.before(stmt, ahead, whole)

    def before(self, root: Any, ahead: _Ahead, whole: bool) -> _Ahead:
        """What lies ahead of a statement or expressions that run once."""
        if not ir.calls_that_may(root, _SIGNALS_OR_STARTS):
            return ahead
        started = self.asynchronous(root)
        exposed, unguarded = ahead.exposed | started, ahead.unguarded | started
        for signal in self.signals(root):
            freed = ir.any_attr(signal, "frees") or ()
            refilled = {_Bytes(span, True) for buffer, span in self.spans.items() if buffer.name in freed}
            exposed |= unguarded | self.anytime | refilled
            if whole and ir.does(signal, Effect.BLOCK_BARRIER):
                unguarded = frozenset()
        return _Ahead(exposed, unguarded)

    def arm(self, body: ir.Body, test: _ByteSet, ahead: _Ahead, jumped: _Ahead, whole: bool) -> tuple[ir.Body, _Ahead]:
        """A block that starts just after a condition has made the accesses `test`."""
        stmts, ahead = self.block(body, ahead, jumped, whole)
        return ([_fence(), stmts], ahead.fenced()) if _clash(test, ahead.exposed) else (stmts, ahead)

    def branch(self, stmt: ir.Stmt, ahead: _Ahead, jumped: _Ahead, whole: bool) -> tuple[ir.Body, _Ahead]:
        if group := ir.ThreadGroup.of(stmt):
            everyone = group.count == (self.kernel.options.consumers or self.kernel.threads)
            body, inside = self.block(group.body, ahead, jumped, whole and everyone)
            return ir.map_blocks(stmt, lambda _: body), ahead.joined(inside)
        if stmt.else_case is not None and all(map(self.signals, ir.blocks_of(stmt))):  # Threads may meet across arms.
            ahead = ahead.joined(_Ahead(unguarded=self.asynchronous(stmt)))
        test = self.ordinary(stmt.condition)
        (then, a), (otherwise, b) = (
            self.arm(arm, test, ahead, jumped, whole) for arm in (stmt.then_case, stmt.else_case)
        )
        return ir.if_then(stmt.condition, then, otherwise), self.before(stmt.condition, a.joined(b), whole)

    def loop(self, stmt: ir.Stmt, ahead: _Ahead, whole: bool) -> tuple[ir.Body, _Ahead]:
        """What only the statements after a loop need is fenced once, after it."""
        if not self.signals(stmt) and not self.asynchronous(stmt):
            return self.simple(stmt, ahead, whole)
        own = ir.own_exprs(stmt)
        test, end, previous = self.ordinary(own), ahead.fenced(), None
        while end != previous:
            body, start = self.arm(stmt.body, test, end, end, whole)
            previous, end = end, end.joined(self.before(own, start, False))
        stmts = ir.statements(body)
        fences = [] if ir.has_jump(stmts) else [at for at, each in enumerate(stmts) if _is_fence(each)]
        unfenced = test.union(*map(self.ordinary, stmts[max(fences, default=0) :]))
        rewritten = ir.map_blocks(stmt, lambda _: stmts)
        return ([rewritten, _fence()], end) if _clash(unfenced, ahead.exposed) else (rewritten, end.joined(ahead))
