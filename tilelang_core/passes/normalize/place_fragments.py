"""Where each fragment lives: in which group of threads, or in shared memory if registers cannot hold it."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any

from ... import ir
from ...ir import ops
from ..analysis.fragment_homes import Group, contains, homes, in_shared, leaves, refuse_if_layout_shows
from ..building import allocations
from ..driver import Compilation, kernel_pass


@kernel_pass
def separate_copies(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Gives each group of threads that keeps values of its own in a fragment a fragment of its own."""
    body, storage = kernel.body, ir.Storage(kernel.body)
    if len(ir.find(body, ir.AttrStmt)) < 2:
        return body
    held = {buffer: groups for buffer, groups in homes(body, facts.group).items() if len(groups) > 1}
    for stmt, group, _ in leaves(body, facts.group):
        for buffer in storage.read(stmt) & held.keys():
            if not any(contains(home, group) for home in held[buffer]):
                del held[buffer]
    if not held:
        return body
    return _one_for_each_home(
        _narrowed(body, held, facts.group, ir.Divergence(kernel)), set(held), facts.group, compilation
    )


@kernel_pass
def place_fragments(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Confines work on a fragment to the threads that hold it, and moves to shared memory those that none can."""
    body = ir.seq(kernel.body)
    if not allocations.declared(body, "fragment"):
        return body
    if ir.find(body, ir.AttrStmt) and (pooled := _pooled(body, facts.group)):
        body = _demote(body, pooled, ir.Divergence(kernel), facts.group, compilation)
    for _ in range(8 if ir.find(body, ir.AttrStmt) else 0):
        narrowed = _narrowed(body, homes(body, facts.group), facts.group, ir.Divergence(kernel))
        if narrowed is body:
            break
        body = narrowed
    moved = _homeless(body, facts.group)
    if moved and (apart := _one_for_each_home(body, set(moved), facts.group, compilation)) is not body:
        body, moved = apart, _homeless(apart, facts.group)
    return _demote(body, moved, ir.Divergence(kernel), facts.group, compilation) if moved else body


def _pooled(body: ir.Stmt, block: Group) -> dict[ir.Buffer, tuple[str, Any]]:
    """The fragments that several groups fill in together, for work of all their threads to read."""
    held, storage = homes(body, block), ir.Storage(body)
    products = {storage.of(call.args[2].source) for call in ir.calls(body, ops.GEMM)}
    found = {}
    for stmt, group, collective in leaves(body, block):
        for buffer in storage.read(stmt) & (held.keys() - products) if collective else ():
            if sum(contains(group, home) for home in held[buffer]) < 2:
                continue
            if ir.op_of(stmt) is ops.FINALIZE_REDUCER:
                message = f"separate groups of threads update the reducer `{buffer.name}`, which this would combine"
                raise ir.error(message, "give each group a reducer, and finalize it in that group", stmt.span)
            if storage.written(stmt) != {buffer}:
                found[buffer] = "is written by separate groups of threads", stmt.span
    return found


def _narrowed(body: ir.Stmt, held: dict[ir.Buffer, list[Group]], block: Group, divergence: ir.Divergence) -> ir.Stmt:
    """With shared work on a fragment that a smaller group holds given to that group. That may narrow more homes."""
    storage = ir.Storage(body)
    products = {storage.of(call.args[2].source) for call in ir.calls(body, ops.GEMM)}

    def visit(stmt: ir.Stmt, group: Group) -> ir.Body:
        if type(stmt) is ir.Store and not any(
            contains(home, group) for home in held.get(storage.of(stmt.buffer), [group])
        ):
            inside = [home for home in held[storage.of(stmt.buffer)] if contains(group, home)]
            if inside and ir.is_pure(stmt) and not divergence.varies(stmt):
                return [ir.ThreadGroup(*home, stmt).stmt() for home in inside]
        if not ir.is_collective(stmt):
            inner = ir.ThreadGroup.of(stmt)
            return ir.map_blocks(stmt, lambda child: visit(child, (inner.first, inner.count) if inner else group))
        fragments = storage.touched(stmt) & set(held)
        for buffer in sorted(fragments, key=lambda buffer: (buffer not in products, buffer.name)):
            inside = [home for home in held[buffer] if home != group and contains(group, home)]
            if inside and (buffer in products or all(count % 32 == 0 for _, count in inside)):
                return [ir.ThreadGroup(*home, stmt).stmt() for home in inside]
        return stmt

    return visit(body, block)


def _homeless(body: ir.Stmt, block: Group) -> dict[ir.Buffer, tuple[str, Any]]:
    """The fragments that cannot stay in registers, each with the reason and its line."""
    held, storage = homes(body, block), ir.Storage(body)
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
            elif not _is_at_home(held[buffer], group, collective):
                found[buffer] = "is used by threads other than those that computed it", where
    return found


def _one_for_each_home(body: ir.Stmt, buffers: set[ir.Buffer], block: Group, compilation: Compilation) -> ir.Stmt:
    """With each group's own copy of these fragments as a buffer of its own, so that they never come to share one."""
    held, storage = homes(body, block), ir.Storage(body)
    buffers = {buffer for buffer in buffers if len(held[buffer]) > 1 and not storage.is_viewed(buffer)}
    for stmt, group, _ in leaves(body, block):
        buffers -= {
            each for each in storage.touched(stmt) & buffers if not any(contains(home, group) for home in held[each])
        }
    if not buffers:
        return body
    copies: dict[ir.Buffer, dict[Group, ir.Buffer]] = defaultdict(dict)
    for buffer in sorted(buffers, key=lambda buffer: buffer.name):
        for home in held[buffer]:
            copy = copies[buffer][home] = ir.Var(compilation.fresh(buffer.name), buffer.ty, buffer.span)
            if buffer.name in compilation.layouts:
                compilation.layouts[copy.name] = dataclasses.replace(compilation.layouts[buffer.name], name=copy.name)

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is ir.AllocBuffer and stmt.buffer in copies:
            return [ir.allocate(copy, **ir.attrs(stmt)) for copy in copies[stmt.buffer].values()]
        if not (group := ir.ThreadGroup.of(stmt)):
            return None
        here = group.first, group.count
        own = {name: copy for name, each in copies.items() for home, copy in each.items() if contains(home, here)}
        return ir.substitute(ir.map_blocks(stmt, lambda child: ir.rewrite(child, visit)), own)

    return ir.rewrite(body, visit)


def _is_at_home(held: list[Group], group: Group, collective: bool) -> bool:
    """Whether a group can use a fragment in registers. Shared work needs all of a home, and homes need one layout."""
    if len({count for _, count in held}) > 1:
        return False
    return group in held if collective else any(contains(home, group) for home in held)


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
