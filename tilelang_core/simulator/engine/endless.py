"""Loops in which nothing changes what decides whether they go on, so that a second iteration never has a last."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ... import ir
from ...ir import ops
from .compiler import Compiler
from .lanes import Lanes

#: With one of these a loop may end in a way that its conditions do not show.
_ESCAPES = (ops.DEVICE_ASSERT, ops.CALL_EXTERN, ops.FROM_ADDRESS, ops.VIEW)


def endless_test(compiler: Compiler, loop: ir.While) -> Callable[[Lanes], bool] | None:
    """Whether lanes that have finished an iteration are sure to go on for ever; None if they never are."""
    deciding = _with_definitions([loop.condition, *_guards(loop.body)], loop.body)
    if ir.calls(loop, *_ESCAPES) or not all(map(ir.is_pure, deciding)):
        return None
    root, read = compiler.program.root, ir.accesses(deciding)
    waits = any(ir.kind_of(call) is ir.Kind.SYNC or ir.op_of(call) in ir.ATOMICS for call in ir.find(loop, ir.Call))
    if waits and any(access.scope not in ir.PRIVATE for access in read):
        return None  # Other threads may change it.
    pairs = [(a, b) for a in read for b in ir.accesses(loop) if b.writes]
    if any(root(a.buffer).same_as(root(b.buffer)) and not _are_apart(a, b) for a, b in pairs):
        return None
    tensors = {(root(a.buffer), root(b.buffer)) for a, b in pairs if a.scope == b.scope == "global"}
    slots = [(compiler.slot(a), compiler.slot(b)) for a, b in tensors if not a.same_as(b)]
    return lambda lanes: all(lanes.values[a].storage is not lanes.values[b].storage for a, b in slots)


def _is_jump(stmt: ir.Stmt) -> bool:
    return type(stmt) in (ir.Break, ir.Continue) or ir.op_of(stmt) is ops.THREAD_RETURN


def _guards(body: ir.Stmt) -> Iterator[ir.Expr]:
    """The conditions and extents around each jump."""
    for stmt in ir.walk(body):
        if ir.blocks_of(stmt) and any(map(_is_jump, ir.walk(stmt))):
            yield from ir.own_exprs(stmt)


def _with_definitions(nodes: list[Any], body: ir.Stmt) -> list[Any]:
    values = {stmt.var: stmt.value for stmt in ir.find(body, ir.Bind)}
    for node in nodes:
        nodes += [values.pop(name) for name in ir.variables(node) if name in values]
    return nodes


def _are_apart(a: ir.Access, b: ir.Access) -> bool:
    """Whether these are different elements of one buffer, at constant indices."""
    indices = [[ir.as_int(start) for start in access.starts] for access in (a, b)]
    is_known = a.extents is None and b.extents is None and None not in (*indices[0], *indices[1])
    return a.buffer.same_as(b.buffer) and is_known and indices[0] != indices[1]
