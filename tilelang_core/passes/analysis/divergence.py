"""Divergence analysis: which values may differ between threads, and where threads may take different paths.

It gives one answer for the whole kernel, and quickly. `uniformity` says which threads agree, at each statement.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ... import ir
from ...ir import Effect, ops
from ...ir.memo import by_node


class Divergence:
    """The variables and private buffers of a kernel whose values may differ between the threads that see them."""

    def __init__(self, body: ir.Stmt, thread: ir.Var, threads: int) -> None:
        self.thread, self._storage = thread, ir.Storage(body)
        self.varying: set[ir.Var] = {thread} | self._left_by_groups(body, threads)
        known = 0
        while known != len(self.varying):
            known = len(self.varying)
            self._visit(body, False)

    @staticmethod
    def of(kernel: ir.Kernel) -> Divergence:
        """The analysis of a kernel. All who ask share it, so none may add to `varying`."""
        return _analysed(ir.seq(kernel.body), kernel.thread, kernel.threads)

    def _left_by_groups(self, body: ir.Stmt, count: int) -> set[ir.Buffer]:
        """The private buffers that one group of threads writes, and that its threads and others then read together."""
        readers: dict[ir.Buffer, set[range]] = defaultdict(set)
        edges: dict[ir.Buffer, set[int]] = defaultdict(set)  # Where the groups that write it start and stop.

        def visit(stmt: ir.Stmt, threads: range) -> None:
            if group := ir.ThreadGroup.of(stmt):
                threads = range(group.first, group.first + group.count)
            inner = ir.blocks_of(stmt)
            for access in ir.accesses(ir.own_exprs(stmt) if inner else stmt):
                if access.scope in ir.PRIVATE and access.reads:
                    readers[self._storage.of(access.buffer)].add(threads)
                if access.scope in ir.PRIVATE and access.writes:
                    edges[self._storage.of(access.buffer)] |= {threads.start, threads.stop}
            for child in inner:
                visit(child, threads)

        if ir.find(body, ir.AttrStmt):
            visit(body, range(count))
        return {name for name in edges if any(edge in group[1:] for group in readers[name] for edge in edges[name])}

    def varies(self, root: Any) -> bool:
        """Whether anything that these nodes use may differ between threads."""
        return any(
            ir.may(node, Effect.VARIES) or self._storage.of(node) in self.varying
            for node in ir.find(root, (ir.Var, ir.Call))
        )

    def shows_in(self, loop: ir.Stmt, ignoring: Iterable[ir.Var] | None = None) -> bool:
        """Whether a parallel loop can tell which thread runs an iteration, by default `ignoring` what it writes."""
        own = {*ir.defined_in(loop), *(self._storage.written(loop) if ignoring is None else ignoring)}
        return bool((ir.variables(loop) - own) & self.varying or ir.calls_that_may(loop, Effect.CROSS_LANE))

    def splits(self, stmt: ir.Stmt) -> bool:
        """Whether threads may take different paths at this branch or loop."""
        if self.varies(ir.own_exprs(stmt)):
            return True
        return type(stmt) in (ir.For, ir.While) and self._leaves_unevenly(stmt.body, False)

    def returns_unevenly(self, stmt: ir.Stmt) -> bool:
        """Whether only some of the threads that reach a statement may return in it."""
        if not ir.calls(stmt, ops.THREAD_RETURN) or ir.op_of(stmt) is ops.THREAD_RETURN:
            return False
        splits = type(stmt) is ir.AttrStmt or ir.is_collective(stmt) or self.splits(stmt)
        return splits or any(map(self.returns_unevenly, ir.blocks_of(stmt)))

    def _leaves_unevenly(self, stmt: ir.Stmt, uneven: bool) -> bool:
        if type(stmt) in (ir.Break, ir.Continue, ir.For, ir.While):
            return uneven and type(stmt) in (ir.Break, ir.Continue)
        uneven = uneven or type(stmt) is ir.AttrStmt or (type(stmt) is ir.IfThenElse and self.varies(stmt.condition))
        return any(self._leaves_unevenly(child, uneven) for child in ir.blocks_of(stmt))

    def _visit(self, stmt: ir.Stmt, uneven: bool) -> None:
        kind = type(stmt)
        if kind is ir.Bind and self.varies(stmt.value):
            self.varying.add(stmt.var)
        if kind in (ir.Store, ir.Evaluate, ir.Bind):
            for access in ir.accesses(stmt):
                if access.writes and access.scope in ir.PRIVATE and (uneven or self.varies(stmt)):
                    self.varying.add(self._storage.of(access.buffer))
            if ir.op_of(stmt) is ops.FROM_ADDRESS and self.varies(stmt):
                self.varying.add(stmt.value.args[0])
            return
        if loop := ir.ParallelLoop.of(stmt):
            self.varying.update(loop.indices)
            uneven = True
        elif kind is not ir.SeqStmt and (self.splits(stmt) or _is_branch(ir.ThreadGroup.of(stmt))):
            uneven = True
        for child in ir.blocks_of(stmt):
            self._visit(child, uneven)


_analysed = by_node(Divergence)


def _is_branch(group: ir.ThreadGroup | None) -> bool:
    """Whether a group is a branch on the thread index, rather than a role with its own control flow."""
    return group is not None and not any(
        ir.is_collective(stmt) or ir.op_of(stmt) is ops.MBARRIER_WAIT for stmt in ir.walk(group.body)
    )
