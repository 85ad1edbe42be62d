"""Fragment placement: each stays in the registers of the threads that compute it, or is demoted to shared memory.

if tx < 32: T.copy(A, f)   ->   if tx < 32: T.copy(A, f)
T.copy(f, B)                    if tx < 32: T.copy(f, B)
"""

from __future__ import annotations

import math

from ... import ir
from ...ir import ops
from ..analysis.divergence import Divergence
from ..analysis.fragment_owners import (
    Group,
    contains,
    handed_over,
    in_shared,
    is_within,
    leaves,
    owners,
    refuse_if_layout_shows,
)
from ..analysis.ordering import synchronizes_by_hand
from ..building import allocations
from ..driver import Compilation, kernel_pass
from .privatization import confined_to_owners, one_for_each_owner, several_owners

_MOST_ROUNDS = 8
_SEPARATE = "is written by separate groups of threads"
_Reasons = dict[ir.Buffer, tuple[str, ir.Span]]  #: Why each fragment leaves the registers, and at which line.


@kernel_pass
def place_fragments(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Confines work on a fragment to the threads that hold it, and moves to shared memory those that none can."""
    body, block = ir.seq(kernel.body), facts.group
    if not allocations.declared(body, "fragment"):
        return body
    if not ir.find(body, ir.AttrStmt):
        return _demote(body, _unplaceable(body, block), kernel, compilation)
    joint = handed_over(body, block, synchronizes_by_hand(kernel, compilation))
    torn = {buffer: (_SEPARATE, where) for buffer, where in joint.items()} | _pooled(body, block)
    while True:
        body = _demote(body, torn, kernel, compilation)
        confined = _confined(body, kernel)
        moved = _out_of_reach(confined, kernel) | _unplaceable(confined, block)
        if not (torn := _torn(body, confined, moved, block)):
            break
    # One that each group keeps for itself needs a shared buffer for each.
    if moved and (apart := one_for_each_owner(confined, moved, block, compilation)) is not confined:
        confined, moved = apart, _out_of_reach(apart, kernel) | _unplaceable(apart, block)
    return _demote(confined, moved, kernel, compilation)


def _confined(body: ir.Stmt, kernel: ir.Kernel) -> ir.Stmt:
    block, divergence = (0, kernel.threads), Divergence.of(kernel)
    for _ in range(_MOST_ROUNDS):
        if body is (body := confined_to_owners(body, owners(body, block), block, divergence)):
            break
    return body


def _torn(body: ir.Stmt, confined: ir.Stmt, moved: _Reasons, block: Group) -> _Reasons:
    """The fragments that confining gave to several groups, though they are to stay one. It must start again."""
    held, storage = owners(body, block), ir.Storage(body)
    own = {buffer: groups for buffer, groups in held.items() if len(groups) > 1}
    for stmt, group, collective in leaves(body, block):  # What each group computes from its own is its own too.
        for buffer in storage.read(stmt) & own.keys() if collective else ():
            if sum(contains(group, owner) for owner in own[buffer]) > 1:
                own |= dict.fromkeys(storage.written(stmt) & held.keys(), own[buffer])
    separable = several_owners(confined, block, storage.touched)
    return {
        buffer: moved.get(buffer, (_SEPARATE, buffer.span))
        for buffer, groups in owners(confined, block).items()
        if len(groups) > 1 and (buffer not in own or (buffer in moved and buffer not in separable))
    }


def _pooled(body: ir.Stmt, block: Group) -> _Reasons:
    """The fragments that several groups fill in together, for work of all their threads to read."""
    held, storage = owners(body, block), ir.Storage(body)
    accumulators = {storage.of(call.args[2].source) for call in ir.calls(body, ops.GEMM)}
    found = {}
    for stmt, group, collective in leaves(body, block):
        for buffer in storage.read(stmt) & (held.keys() - accumulators) if collective else ():
            if sum(contains(group, owner) for owner in held[buffer]) < 2:
                continue
            if ir.op_of(stmt) is ops.FINALIZE_REDUCER:
                message = f"separate groups of threads update the reducer `{buffer.name}`, which this would combine"
                raise ir.error(message, "give each group a reducer, and finalize it in that group", stmt.span)
            if storage.written(stmt) != {buffer}:
                found[buffer] = _SEPARATE, stmt.span
    return found


def _unplaceable(body: ir.Stmt, block: Group) -> _Reasons:
    """The fragments that cannot stay in registers."""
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


def _out_of_reach(body: ir.Stmt, kernel: ir.Kernel) -> _Reasons:
    """The fragments that scalar code uses where no owner comes by whole, to hand over the elements of other threads."""
    block, found = (0, kernel.threads), {}
    held, storage = owners(body, block), ir.Storage(body)
    if all(groups == [block] for groups in held.values()):
        return {}
    divergence = Divergence(body, kernel.thread, kernel.threads)

    def search(stmt: ir.Stmt, whole: set[Group], is_uneven: bool) -> None:
        if ir.is_collective(stmt):
            return
        for access in ir.accesses(ir.own_exprs(stmt) if ir.blocks_of(stmt) else stmt):
            buffer = storage.of(access.buffer)
            is_apart = buffer in held and whole.isdisjoint(held[buffer])
            if is_apart and (access.writes or math.prod(ir.static_shape(buffer)) > 1):
                found[buffer] = "is used by only some of the threads that computed it", stmt.span
        if group := ir.ThreadGroup.of(stmt):
            whole = whole if is_uneven else whole | {(group.first, group.count)}
        elif ir.blocks_of(stmt):
            is_uneven = is_uneven or (divergence.splits(stmt) and not ir.shared_work(stmt))
        for child in ir.statements(ir.blocks_of(stmt)):
            search(child, whole, is_uneven)

    for stmt in ir.statements(body):
        search(stmt, {block}, False)
    return found


def _can_use(held: list[Group], group: Group, collective: bool) -> bool:
    """Whether a group can use a fragment in registers. Shared work needs a whole owner; owners need one layout."""
    if len({count for _, count in held}) > 1:
        return False
    return group in held if collective else is_within(group, held)


def _demote(body: ir.Stmt, moved: _Reasons, kernel: ir.Kernel, compilation: Compilation) -> ir.Stmt:
    """With these fragments, and their views, as shared buffers."""
    if not moved:
        return body
    divergence = Divergence.of(kernel)
    for buffer, (reason, where) in moved.items():
        if buffer in allocations.layouts(body, "fragment"):
            refuse_if_layout_shows(buffer, reason, body, divergence)
        compilation.warn(f"fragment `{buffer.name}` {reason}, so it is kept in shared memory", where)
        compilation.layouts.pop(buffer.name, None)
        compilation.own_buffers.add(buffer.name)
    return in_shared(*allocations.rescoped(body, moved, "shared"), divergence, (0, kernel.threads))
