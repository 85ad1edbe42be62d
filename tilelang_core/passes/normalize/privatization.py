"""Privatization: groups of threads that each keep their own values in one fragment get a fragment each.

T.clear(acc)               ->   if tx < 128: T.clear(acc_2)
if tx < 128: use(acc)           if tx >= 128: T.clear(acc_3)
else: use(acc)                  if tx < 128: use(acc_2) else: use(acc_3)
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ... import ir
from ...ir import ops
from ..analysis.divergence import Divergence
from ..analysis.fragment_owners import Group, contains, handed_over, is_within, leaves, owners
from ..analysis.ordering import synchronizes_by_hand
from ..driver import Compilation, kernel_pass
from .bind_target import LANGUAGE_WARP


@kernel_pass
def separate_copies(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Gives each group of threads that keeps values of its own in a fragment a fragment of its own."""
    body, block = kernel.body, facts.group
    if len(ir.find(body, ir.AttrStmt)) < 2 or not (held := several_owners(body, block, ir.Storage(body).read)):
        return body
    joint = handed_over(body, block, synchronizes_by_hand(kernel, compilation))
    held = {buffer: groups for buffer, groups in held.items() if buffer not in joint}
    return one_for_each_owner(confined_to_owners(body, held, block, Divergence.of(kernel)), held, block, compilation)


def several_owners(body: ir.Stmt, block: Group, used: Callable[[Any], set[ir.Buffer]]) -> dict[ir.Buffer, list[Group]]:
    """The owners of the fragments that have several, and that are `used` only inside those."""
    held = {buffer: groups for buffer, groups in owners(body, block).items() if len(groups) > 1}
    for stmt, group, _ in leaves(body, block):
        for buffer in used(stmt) & held.keys():
            if not is_within(group, held[buffer]):
                del held[buffer]
    return held


def confined_to_owners(
    body: ir.Stmt, held: dict[ir.Buffer, list[Group]], block: Group, divergence: Divergence
) -> ir.Stmt:
    """With shared work on a fragment that a smaller group holds given to that group. That may narrow more owners."""
    storage = ir.Storage(body)
    accumulators = {storage.of(call.args[2].source) for call in ir.calls(body, ops.GEMM)}

    def visit(stmt: ir.Stmt, group: Group) -> ir.Body:
        if type(stmt) is ir.Store and not is_within(group, held.get(storage.of(stmt.buffer), [group])):
            inside = [owner for owner in held[storage.of(stmt.buffer)] if contains(group, owner)]
            if inside and ir.is_pure(stmt) and not divergence.varies(stmt):
                return [ir.ThreadGroup(*owner, stmt).stmt() for owner in inside]
        if not ir.is_collective(stmt):
            inner = ir.ThreadGroup.of(stmt)
            return ir.map_blocks(stmt, lambda child: visit(child, (inner.first, inner.count) if inner else group))
        fragments = storage.touched(stmt) & set(held)
        for buffer in sorted(fragments, key=lambda buffer: (buffer not in accumulators, buffer.name)):
            inside = [owner for owner in held[buffer] if owner != group and contains(group, owner)]
            if inside and (buffer in accumulators or all(count % LANGUAGE_WARP == 0 for _, count in inside)):
                if len(inside) > 1:
                    _check_repeatable(stmt, buffer, storage)
                return [ir.ThreadGroup(*owner, stmt).stmt() for owner in inside]
        return stmt

    return visit(body, block)


def _check_repeatable(stmt: ir.Stmt, fragment: ir.Buffer, storage: ir.Storage) -> None:
    """Each owner is about to run a statement, so it must not update memory that they share."""
    updated = storage.read(stmt) & storage.written(stmt)
    if common := sorted(each.name for each in updated if ir.scope_of(each) in ("global", "shared")):
        raise ir.error(
            f"several groups of threads each have their own `{fragment.name}`, so each would update `{common[0]}` here",
            "move this into the groups, or update that in a loop of its own",
            stmt.span,
        )


def one_for_each_owner(body: ir.Stmt, buffers: Iterable[ir.Buffer], block: Group, compilation: Compilation) -> ir.Stmt:
    """With each group's own copy of these fragments as a buffer of its own, so that they never come to share one."""
    storage, copies = ir.Storage(body), defaultdict[ir.Buffer, dict[Group, ir.Buffer]](dict)
    held = several_owners(body, block, storage.touched)
    for buffer in sorted(held.keys() & buffers, key=lambda buffer: buffer.name):
        for owner in () if storage.is_viewed(buffer) else held[buffer]:
            copy = copies[buffer][owner] = ir.Var(compilation.fresh(buffer.name), buffer.ty, buffer.span)
            if buffer.name in compilation.layouts:
                compilation.layouts[copy.name] = dataclasses.replace(compilation.layouts[buffer.name], name=copy.name)

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is ir.AllocBuffer and stmt.buffer in copies:
            return [ir.allocate(copy, **ir.attrs(stmt).given) for copy in copies[stmt.buffer].values()]
        if not (group := ir.ThreadGroup.of(stmt)):
            return None
        here = group.first, group.count
        own = {name: copy for name, each in copies.items() for owner, copy in each.items() if contains(owner, here)}
        return ir.substitute(ir.map_blocks(stmt, lambda child: ir.rewrite(child, visit)), own)

    return ir.rewrite(body, visit) if copies else body
