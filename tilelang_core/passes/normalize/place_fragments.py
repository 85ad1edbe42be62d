"""Where each fragment lives: in which group of threads, or in shared memory if registers cannot hold it."""

from __future__ import annotations

from typing import Any

from ... import ir
from ...ir import ops
from ..analysis.fragment_owners import Group, contains, in_shared, leaves, owners, refuse_if_layout_shows
from ..building import allocations
from ..driver import Compilation, kernel_pass
from .privatization import confined_to_owners, one_for_each_owner


@kernel_pass
def place_fragments(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Confines work on a fragment to the threads that hold it, and moves to shared memory those that none can."""
    body = ir.seq(kernel.body)
    if not allocations.declared(body, "fragment"):
        return body
    if ir.find(body, ir.AttrStmt) and (pooled := _pooled(body, facts.group)):
        body = _demote(body, pooled, ir.Divergence(kernel), facts.group, compilation)
    for _ in range(8 if ir.find(body, ir.AttrStmt) else 0):
        narrowed = confined_to_owners(body, owners(body, facts.group), facts.group, ir.Divergence(kernel))
        if narrowed is body:
            break
        body = narrowed
    moved = _unplaceable(body, facts.group)
    if moved and (apart := one_for_each_owner(body, set(moved), facts.group, compilation)) is not body:
        body, moved = apart, _unplaceable(apart, facts.group)
    return _demote(body, moved, ir.Divergence(kernel), facts.group, compilation) if moved else body


def _pooled(body: ir.Stmt, block: Group) -> dict[ir.Buffer, tuple[str, Any]]:
    """The fragments that several groups fill in together, for work of all their threads to read."""
    held, storage = owners(body, block), ir.Storage(body)
    products = {storage.of(call.args[2].source) for call in ir.calls(body, ops.GEMM)}
    found = {}
    for stmt, group, collective in leaves(body, block):
        for buffer in storage.read(stmt) & (held.keys() - products) if collective else ():
            if sum(contains(group, owner) for owner in held[buffer]) < 2:
                continue
            if ir.op_of(stmt) is ops.FINALIZE_REDUCER:
                message = f"separate groups of threads update the reducer `{buffer.name}`, which this would combine"
                raise ir.error(message, "give each group a reducer, and finalize it in that group", stmt.span)
            if storage.written(stmt) != {buffer}:
                found[buffer] = "is written by separate groups of threads", stmt.span
    return found


def _unplaceable(body: ir.Stmt, block: Group) -> dict[ir.Buffer, tuple[str, Any]]:
    """The fragments that cannot stay in registers, each with the reason and its line."""
    held, storage = owners(body, block), ir.Storage(body)
    found = {}
    for view, base in storage.bases.items():
        if base in held and ir.dtypes.bits(ir.dtype_of(view)) != ir.dtypes.bits(ir.dtype_of(base)):
            found[base] = "is viewed with elements of another width", view.span
    for stmt, group, collective in leaves(body, block):
        for access in ir.accesses(stmt) if held else ():
            buffer = storage.of(access.buffer)
            if buffer not in held:
                continue
            where = stmt.span if isinstance(stmt, ir.Stmt) else buffer.span
            if access.op in (*ir.ATOMICS, ops.ADDRESS_OF):
                found[buffer] = "needs an address", where
            elif not _can_use(held[buffer], group, collective):
                found[buffer] = "is used by threads other than those that computed it", where
    return found


def _can_use(held: list[Group], group: Group, collective: bool) -> bool:
    """Whether a group can use a fragment in registers. Shared work needs a whole owner; owners need one layout."""
    if len({count for _, count in held}) > 1:
        return False
    return group in held if collective else any(contains(owner, group) for owner in held)


def _demote(
    body: ir.Stmt,
    moved: dict[ir.Buffer, tuple[str, Any]],
    divergence: ir.Divergence,
    group: Group,
    compilation: Compilation,
) -> ir.Stmt:
    """With these fragments, and their views, as shared buffers."""
    storage, renamed = ir.Storage(body), {}
    for buffer, (reason, where) in moved.items():
        if buffer in allocations.layouts(body, "fragment"):
            refuse_if_layout_shows(buffer, reason, body, divergence)
        compilation.remark(f"fragment `{buffer.name}` {reason}, so it is kept in shared memory", where)
        compilation.layouts.pop(buffer.name, None)
        compilation.own_buffers.add(buffer.name)
    for buffer in [*moved, *(view for view, base in storage.bases.items() if base in moved)]:
        with ir.at(buffer.span):
            renamed[buffer] = ir.buffer(buffer.name, ir.shape_of(buffer), ir.dtype_of(buffer), "shared")
    body = allocations.annotate(body, {buffer: {"layout": None} for buffer in moved})
    return in_shared(body, renamed, divergence, group)
