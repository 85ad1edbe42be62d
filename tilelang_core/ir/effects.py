"""What statements read and write.

Pipelining, the placement of waits and barriers, and the reuse of shared memory all start from here.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from . import build, ops, traverse
from . import nodes as n
from .memo import by_node
from .registry import Effect, Kind, Op, args, does, kind_of, op_of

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

    def by_address(self, root: Any) -> list[n.Buffer]:
        """The shared tiles whose elements an instruction finds by address."""
        calls = [call for call in traverse.calls_that_may(root, Effect.BY_ADDRESS) if does(call, Effect.BY_ADDRESS)]
        named = (self.of(each.source) for call in calls for each in args(call) if type(each) is n.Region)
        return [buffer for buffer in dict.fromkeys(named) if n.scope_of(buffer) == "shared"]


def written_by(body: n.Stmt, program: n.Stmt) -> set[n.Buffer]:
    """The buffers whose storage a part of a program may write, through any view or tensor map."""
    storage, stored = Storage(program), {call.args[1] for call in traverse.calls(body, ops.TMA_STORE)}
    maps = (bind.value for bind in traverse.find(program, n.Bind) if bind.var in stored) if stored else ()
    return storage.written(body).union(storage.of(made.args[0]) for made in maps)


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


def jumps(stmt: n.Stmt) -> set[type]:
    """Which of `Break` and `Continue` can leave a statement."""
    if type(stmt) in (n.Break, n.Continue):
        return {type(stmt)}
    inner = [] if type(stmt) in (n.For, n.While) else traverse.blocks_of(stmt)
    return {kind for child in inner for kind in jumps(child)}


@by_node
def has_jump(body: build.Body) -> bool:
    """Whether control can leave these statements other than at their end."""
    stmts = build.statements(body)
    return any(map(jumps, stmts)) or bool(traverse.calls_that_may(stmts, Effect.EXITS))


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
