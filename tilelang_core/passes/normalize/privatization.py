"""Where each fragment lives: in which group of threads, or in shared memory if registers cannot hold it."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from ... import ir
from ...ir import ops
from ..analysis.fragment_owners import Group, contains, leaves, owners
from ..driver import Compilation, kernel_pass


@kernel_pass
def separate_copies(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Gives each group of threads that keeps values of its own in a fragment a fragment of its own."""
    body, storage = kernel.body, ir.Storage(kernel.body)
    if len(ir.find(body, ir.AttrStmt)) < 2:
        return body
    held = {buffer: groups for buffer, groups in owners(body, facts.group).items() if len(groups) > 1}
    for stmt, group, _ in leaves(body, facts.group):
        for buffer in storage.read(stmt) & held.keys():
            if not any(contains(owner, group) for owner in held[buffer]):
                del held[buffer]
    if not held:
        return body
    return one_for_each_owner(
        confined_to_owners(body, held, facts.group, ir.Divergence(kernel)), set(held), facts.group, compilation
    )


def confined_to_owners(
    body: ir.Stmt, held: dict[ir.Buffer, list[Group]], block: Group, divergence: ir.Divergence
) -> ir.Stmt:
    """With shared work on a fragment that a smaller group holds given to that group. That may narrow more owners."""
    storage = ir.Storage(body)
    products = {storage.of(call.args[2].source) for call in ir.calls(body, ops.GEMM)}

    def visit(stmt: ir.Stmt, group: Group) -> ir.Body:
        if type(stmt) is ir.Store and not any(
            contains(owner, group) for owner in held.get(storage.of(stmt.buffer), [group])
        ):
            inside = [owner for owner in held[storage.of(stmt.buffer)] if contains(group, owner)]
            if inside and ir.is_pure(stmt) and not divergence.varies(stmt):
                return [ir.ThreadGroup(*owner, stmt).stmt() for owner in inside]
        if not ir.is_collective(stmt):
            inner = ir.ThreadGroup.of(stmt)
            return ir.map_blocks(stmt, lambda child: visit(child, (inner.first, inner.count) if inner else group))
        fragments = storage.touched(stmt) & set(held)
        for buffer in sorted(fragments, key=lambda buffer: (buffer not in products, buffer.name)):
            inside = [owner for owner in held[buffer] if owner != group and contains(group, owner)]
            if inside and (buffer in products or all(count % 32 == 0 for _, count in inside)):
                return [ir.ThreadGroup(*owner, stmt).stmt() for owner in inside]
        return stmt

    return visit(body, block)


def one_for_each_owner(body: ir.Stmt, buffers: set[ir.Buffer], block: Group, compilation: Compilation) -> ir.Stmt:
    """With each group's own copy of these fragments as a buffer of its own, so that they never come to share one."""
    held, storage = owners(body, block), ir.Storage(body)
    buffers = {buffer for buffer in buffers if len(held[buffer]) > 1 and not storage.is_viewed(buffer)}
    for stmt, group, _ in leaves(body, block):
        buffers -= {
            each for each in storage.touched(stmt) & buffers if not any(contains(owner, group) for owner in held[each])
        }
    if not buffers:
        return body
    copies: dict[ir.Buffer, dict[Group, ir.Buffer]] = defaultdict(dict)
    for buffer in sorted(buffers, key=lambda buffer: buffer.name):
        for owner in held[buffer]:
            copy = copies[buffer][owner] = ir.Var(compilation.fresh(buffer.name), buffer.ty, buffer.span)
            if buffer.name in compilation.layouts:
                compilation.layouts[copy.name] = dataclasses.replace(compilation.layouts[buffer.name], name=copy.name)

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is ir.AllocBuffer and stmt.buffer in copies:
            return [ir.allocate(copy, **ir.attrs(stmt)) for copy in copies[stmt.buffer].values()]
        if not (group := ir.ThreadGroup.of(stmt)):
            return None
        here = group.first, group.count
        own = {name: copy for name, each in copies.items() for owner, copy in each.items() if contains(owner, here)}
        return ir.substitute(ir.map_blocks(stmt, lambda child: ir.rewrite(child, visit)), own)

    return ir.rewrite(body, visit)
