"""A fragment's owners, the groups of threads that hold it; and what it takes to keep one in shared memory."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ... import ir
from ...ir.memo import by_node
from ..building import allocations
from .divergence import Divergence

Group = tuple[int, int]


def contains(outer: Group, inner: Group) -> bool:
    return outer[0] <= inner[0] and sum(inner) <= sum(outer)


def is_within(group: Group, groups: Iterable[Group]) -> bool:
    return any(contains(outer, group) for outer in groups)


def leaves(body: ir.Body, group: Group) -> Iterator[tuple[ir.Stmt, Group, bool]]:
    """Each statement's own part, with its group of threads and whether they share its work."""
    for stmt in ir.statements(body):
        if ir.is_collective(stmt) or not ir.blocks_of(stmt):
            yield stmt, group, ir.is_collective(stmt)
            continue
        inner = ir.ThreadGroup.of(stmt)
        for expr in ir.own_exprs(stmt):
            yield expr, group, False
        yield from leaves(ir.blocks_of(stmt), (inner.first, inner.count) if inner else group)


@by_node
def owners(body: ir.Body, group: Group) -> dict[ir.Buffer, list[Group]]:
    """The groups that hold each fragment: the narrowest that write it together. Each has a copy of its own."""
    uses: dict[ir.Buffer, list[tuple[ir.Access, Group, bool]]] = defaultdict(list)
    storage, homes = ir.Storage(body), {}
    for stmt, here, collective in leaves(body, group):
        if type(stmt) is ir.AllocBuffer:
            homes[stmt.buffer] = here
        for access in (access for access in ir.accesses(stmt) if access.scope == "fragment"):
            uses[storage.of(access.buffer)].append((access, here, collective))
    unset = storage.read(body) - storage.written(body)
    return {
        buffer: [homes.get(buffer, group)] if buffer in unset else _owners_for(uses[buffer], group)
        for buffer in allocations.declared(body, "fragment")
    }


def _owners_for(uses: list[tuple[ir.Access, Group, bool]], block: Group) -> list[Group]:
    writers = {group for access, group, collective in uses if collective and access.writes}
    groups = {group for _, group, _ in uses} - {block}
    roles = sorted(g for g in groups if not is_within(g, groups - {g}))
    are_apart = all(sum(a) <= b[0] for a, b in itertools.pairwise(roles))
    writing = [role for role in roles if any(access.writes and contains(role, group) for access, group, _ in uses)]
    if are_apart and all(is_within(group, writing) for access, group, _ in uses if access.reads):
        writers.update(writing)  # Whoever reads it keeps a value of their own there, if only by scalar code.
    return sorted(g for g in writers if not any(g != other and contains(g, other) for other in writers)) or [block]


def handed_over(body: ir.Stmt, block: Group, by_hand: bool) -> dict[ir.Buffer, ir.Span]:
    """The fragments with several owners that must be one all the same, since values pass from one group to another.

    A group reads what only another has written; or, unless they run side by side, writes what only another reads.
    """
    held = {buffer: groups for buffer, groups in owners(body, block).items() if len(groups) > 1}
    storage, found = ir.Storage(body), {}
    writers: dict[ir.Buffer, dict[Group, ir.Span]] = defaultdict(dict)
    readers: dict[ir.Buffer, set[Group]] = defaultdict(set)
    for stmt, group, _ in leaves(body, block) if held else ():
        for buffer in storage.read(stmt) & held.keys():
            readers[buffer].add(group)
            if writers[buffer] and not _meets(group, writers[buffer]) and not _is_cleared_first(stmt, buffer):
                found[buffer] = getattr(stmt, "span", buffer.span)
        for buffer in storage.written(stmt) & held.keys():
            writers[buffer].setdefault(group, getattr(stmt, "span", buffer.span))
    accumulators = {storage.of(call.args[2].source) for call in ir.calls(body, ir.ops.GEMM)}
    for buffer in () if by_hand else held.keys() - accumulators:
        for group, where in writers[buffer].items():
            owner = next((each for each in held[buffer] if contains(each, group)), group)
            if readers[buffer] and not _meets(owner, readers[buffer]):
                found[buffer] = where
    return found


def _meets(group: Group, others: Iterable[Group]) -> bool:
    return any(group[0] < sum(other) and other[0] < sum(group) for other in others)


def _is_cleared_first(stmt: ir.Stmt, buffer: ir.Buffer) -> bool:
    """Whether a statement that reads a fragment may give it its values itself."""
    if ir.op_of(stmt) is ir.ops.GEMM:
        return stmt.value.args[2].source.same_as(buffer)
    first = next((access for access in ir.accesses(stmt) if access.buffer.same_as(buffer)), None)
    return first is not None and first.writes and (first.call is not None or not first.reads)


def refuse_if_layout_shows(fragment: ir.Buffer, reason: str, body: ir.Body, divergence: Divergence) -> None:
    """A fragment loses its annotated layout. The loops that would have followed that must not depend on it."""
    storage = ir.Storage(body)
    for stmt in ir.shared_work(body):
        loop = ir.ParallelLoop.of(stmt)
        if loop and not loop.options.layout and fragment in storage.touched(stmt) and divergence.shows_in(stmt):
            raise ir.error(
                f"this loop depends on which thread runs an iteration, but `{fragment.name}` {reason}, "
                "so its layout is not used",
                "give the layout to the loop as loop_layout, or remove it if any will do",
                stmt.span,
            )


def in_shared(body: ir.Stmt, shared: dict[ir.Buffer, ir.Buffer], divergence: Divergence, group: Group) -> ir.Stmt:
    """With shared buffers in the place of fragments. A store that every thread made to its own copy is made by one."""
    buffers = set(shared.values())

    def visit(stmt: ir.Stmt, first: int, count: int) -> ir.Body:
        if inner := ir.ThreadGroup.of(stmt):
            first, count = inner.first, inner.count
        elif ir.is_collective(stmt) or (ir.blocks_of(stmt) and divergence.splits(stmt)):
            return stmt
        elif type(stmt) is ir.Store and stmt.buffer in buffers and count > 1 and not divergence.varies(stmt):
            return ir.ThreadGroup(first, 1, stmt).stmt()
        return ir.map_blocks(stmt, lambda child: visit(child, first, count))

    return ir.rewrite(ir.substitute(body, shared), lambda stmt: visit(stmt, *group))
