"""What statements read and write, and what differs between threads.

Pipelining, the placement of waits and barriers, and the reuse of shared memory all start from here.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from . import build, ops, traverse
from . import nodes as n
from .memo import by_node
from .registry import Effect, Kind, Op, args, kind_of, may, op_of
from .structure import Kernel, ParallelLoop, ThreadGroup

ATOMICS = (ops.ATOMIC, ops.ATOMIC_LOAD, ops.ATOMIC_STORE, ops.ATOMIC_VECTOR)
PRIVATE = ("local", "var")


class Access(NamedTuple):
    """One read or write of an element or a region, and the call that makes it, if any."""

    buffer: n.Buffer
    reads: bool
    writes: bool
    starts: list[n.Expr]
    extents: list[n.Expr] | None  #: None for the load or store of one element.
    call: n.Call | None

    @property
    def scope(self) -> str:
        return n.scope_of(self.buffer)

    @property
    def op(self) -> Op | None:
        return op_of(self.call)


@by_node
def accesses(root: Any) -> list[Access]:
    """Every access in a node or list of nodes, in the order of evaluation."""
    if type(root) in (list, n.SeqStmt, n.For, n.IfThenElse):  # By parts, of which a pass leaves most as they were.
        parts = root if type(root) is list else [*traverse.own_exprs(root), *traverse.blocks_of(root)]
        return [access for part in parts for access in accesses(part)]
    return [access for node in traverse.find(root, (n.Load, n.Store, n.Call)) for access in _own_accesses(node)]


@by_node
def _own_accesses(node: Any) -> list[Access]:
    if type(node) is n.Load:
        return [Access(node.source, True, False, list(node.indices), None, None)]
    if type(node) is n.Store:
        return [Access(node.buffer, False, True, list(node.indices), None, None)]
    found, op = [], op_of(node)
    for position, operand in enumerate(args(node) if op else ()):
        if op and type(operand) is n.Region and (effect := op.effect(position)):
            box = n.starts(operand), n.extents(operand)
            found.append(Access(operand.source, "r" in effect, "w" in effect, *box, node))
    return found


class Storage:
    """Sees through views, to the buffers that own the memory."""

    def __init__(self, root: Any) -> None:
        self.bases: dict[n.Buffer, n.Buffer] = {}
        for call in traverse.calls(root, ops.VIEW):
            view, base = call.args
            self.bases[view] = self.of(base)

    def of(self, buffer: n.Buffer) -> n.Buffer:
        return self.bases.get(buffer, buffer)

    def is_viewed(self, buffer: n.Buffer) -> bool:
        return buffer in self.bases or buffer in self.bases.values()

    def read(self, root: Any) -> set[n.Buffer]:
        return {self.of(access.buffer) for access in accesses(root) if access.reads}

    def written(self, root: Any) -> set[n.Buffer]:
        return {self.of(access.buffer) for access in accesses(root) if access.writes}

    def touched(self, root: Any) -> set[n.Buffer]:
        return {self.of(access.buffer) for access in accesses(root)}


@by_node
def is_collective(stmt: n.Stmt) -> bool:
    """Whether the threads of the group share this statement's work."""
    if type(stmt) is n.For:
        return bool(stmt.kind == n.ForKind.PARALLEL)
    if kind_of(stmt) is not Kind.TILE:
        return False
    return not any(type(arg) is n.Region and n.scope_of(arg.source) in PRIVATE for arg in stmt.value.args)


def shared_work(body: build.Body) -> list[n.Stmt]:
    """The outermost statements whose work the threads share."""
    found = []
    for stmt in build.statements(body):
        found += [stmt] if is_collective(stmt) else shared_work(traverse.blocks_of(stmt))
    return found


@by_node
def has_jump(body: build.Body) -> bool:
    """Whether control can leave these statements other than at their end."""

    def escapes(stmt: n.Stmt) -> bool:
        if type(stmt) in (n.Break, n.Continue):
            return True
        return type(stmt) not in (n.For, n.While) and any(map(escapes, traverse.blocks_of(stmt)))

    stmts = build.statements(body)
    return any(map(escapes, stmts)) or bool(traverse.calls_that_may(stmts, Effect.EXITS))


@by_node
def defined_in(root: Any) -> list[n.Var]:
    """The variables and buffers that statements introduce."""
    names = []
    for node in traverse.find(root, (n.Bind, n.For, n.AllocBuffer, n.Call)):
        if type(node) is n.Bind:
            names.append(node.var)
        elif type(node) is n.For:
            names.append(node.loop_var)
        elif type(node) is n.AllocBuffer:
            names.append(node.buffer)
        elif op_of(node) in (ops.VIEW, ops.FROM_ADDRESS):
            names.append(node.args[0])
    return names


class Divergence:
    """The variables and private buffers of a kernel whose values may differ between the threads that see them."""

    def __init__(self, kernel: Kernel) -> None:
        self.thread = kernel.thread
        self.varying: set[n.Var] = {kernel.thread}
        self._storage = Storage(kernel.body)
        self.varying |= self._left_by_groups(kernel)
        known = 0
        while known != len(self.varying):
            known = len(self.varying)
            self._visit(build.seq(kernel.body), False)

    def _left_by_groups(self, kernel: Kernel) -> set[n.Buffer]:
        """The private buffers that one group of threads writes, and that its threads and others then read together."""
        uses: dict[n.Buffer, set[tuple[bool, range]]] = {}

        def visit(stmt: n.Stmt, threads: range) -> None:
            if group := ThreadGroup.of(stmt):
                threads = range(group.first, group.first + group.count)
            inner = traverse.blocks_of(stmt)
            for access in accesses(traverse.own_exprs(stmt) if inner else stmt):
                if access.scope in PRIVATE:
                    effects = {(False, threads)} if access.reads else set()
                    effects |= {(True, threads)} if access.writes else set()
                    uses.setdefault(self._storage.of(access.buffer), set()).update(effects)
            for child in inner:
                visit(child, threads)

        def straddles(readers: range, writers: range) -> bool:
            return any(edge in readers[1:] for edge in (writers.start, writers.stop))

        if traverse.find(kernel.body, n.AttrStmt):
            visit(build.seq(kernel.body), range(kernel.threads))
        return {
            buffer
            for buffer, found in uses.items()
            if any(straddles(a, b) for is_write, a in found if not is_write for writes, b in found if writes)
        }

    def varies(self, root: Any) -> bool:
        """Whether anything that these nodes use may differ between threads."""
        return any(
            may(node, Effect.VARIES) or self._storage.of(node) in self.varying
            for node in traverse.find(root, (n.Var, n.Call))
        )

    def shows_in(self, loop: n.Stmt, ignoring: Iterable[n.Var] | None = None) -> bool:
        """Whether a parallel loop can tell which thread runs an iteration, by default `ignoring` what it writes."""
        own = {*defined_in(loop), *(self._storage.written(loop) if ignoring is None else ignoring)}
        return bool((traverse.variables(loop) - own) & self.varying or traverse.calls_that_may(loop, Effect.CROSS_LANE))

    def splits(self, stmt: n.Stmt) -> bool:
        """Whether threads may take different paths at this branch or loop."""
        if self.varies(traverse.own_exprs(stmt)):
            return True
        return type(stmt) in (n.For, n.While) and self._leaves_unevenly(stmt.body, False)

    def _leaves_unevenly(self, stmt: n.Stmt, uneven: bool) -> bool:
        if type(stmt) in (n.Break, n.Continue, n.For, n.While):
            return uneven and type(stmt) in (n.Break, n.Continue)
        uneven = uneven or type(stmt) is n.AttrStmt or (type(stmt) is n.IfThenElse and self.varies(stmt.condition))
        return any(self._leaves_unevenly(child, uneven) for child in traverse.blocks_of(stmt))

    def _visit(self, stmt: n.Stmt, uneven: bool) -> None:
        kind = type(stmt)
        if kind is n.Bind and self.varies(stmt.value):
            self.varying.add(stmt.var)
        if kind in (n.Store, n.Evaluate, n.Bind):
            for access in accesses(stmt):
                if access.writes and access.scope in PRIVATE and (uneven or self.varies(stmt)):
                    self.varying.add(self._storage.of(access.buffer))
            if op_of(stmt) is ops.FROM_ADDRESS and self.varies(stmt):
                self.varying.add(stmt.value.args[0])
            return
        if loop := ParallelLoop.of(stmt):
            self.varying.update(loop.indices)
            uneven = True
        elif kind is not n.SeqStmt and (self.splits(stmt) or is_branch(ThreadGroup.of(stmt))):
            uneven = True
        for child in traverse.blocks_of(stmt):
            self._visit(child, uneven)


def is_branch(group: ThreadGroup | None) -> bool:
    """Whether a group is a branch on the thread index, rather than a role with its own control flow."""
    return group is not None and not any(
        is_collective(stmt) or op_of(stmt) is ops.MBARRIER_WAIT for stmt in traverse.walk(group.body)
    )
