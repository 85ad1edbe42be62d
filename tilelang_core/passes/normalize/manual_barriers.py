"""What a program that has turned automatic barriers off counts on.

Where every role of a block has as many barriers, they are the whole block's. And once a thread has gone past a copy
from a shared tile to a tensor, all of the tile has been read, as if that thread had waited for a bulk store. Such a
copy also sees what its own threads have just written; and in a kernel with tensor memory, all that they have.

if tx < 128: write(S); sync_threads()      ->   if tx < 128: write(S); barrier of all 256 threads
else: sync_threads(); read(S)                   else: barrier of all 256 threads; read(S)
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ... import ir
from ...ir import Effect, ops
from ..analysis.ordering import is_barrier
from ..building import allocations
from ..driver import Compilation


def settled(kernel: ir.Kernel, body: ir.Body, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """`body` is the kernel's, with its groups of threads settled."""
    if not compilation.configs.get("tl.disable_thread_storage_sync"):
        return body
    has_tmem = bool(allocations.declared(kernel.body, "tmem"))
    body = _across_roles(ir.seq(body), kernel.threads, compilation)
    relays = set(_after_own_writes(body))

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if ir.op_of(stmt) is not ops.COPY or any(threads % compilation.target.warp_size for threads in here.group):
            return None
        is_store = [ir.scope_of(region.source) for region in ir.args(stmt)] == ["shared", "global"]
        return (
            [ops.SYNC_THREADS.stmt() if has_tmem or stmt in relays else None, stmt, ops.SYNC_THREADS.stmt()]
            if is_store
            else stmt
        )

    return ir.rewrite_knowing(body, facts, visit)


def _after_own_writes(body: ir.Body) -> Iterator[ir.Stmt]:
    """The copies from a tile that shared work earlier in the same block has written, with no barrier since."""
    fresh: set[ir.Buffer] = set()
    for stmt in ir.statements(body):
        if ir.op_of(stmt) is ops.COPY and ir.args(stmt)[0].source in fresh:
            yield stmt
        if is_barrier(stmt, Effect.BLOCK_BARRIER | Effect.GROUP_BARRIER):
            fresh.clear()
        elif ir.is_collective(stmt):
            fresh |= {access.buffer for access in ir.accesses(stmt) if access.writes}
        else:
            for child in ir.blocks_of(stmt):
                yield from _after_own_writes(child)


def _across_roles(body: ir.Stmt, threads: int, compilation: Compilation) -> ir.Stmt:
    """Only the barriers that a role passes exactly once count: those in no loop or branch of its own."""
    lanes, result = compilation.target.warp_size, []
    for are_roles, run in itertools.groupby(ir.statements(body), lambda stmt: bool(ir.ThreadGroup.of(stmt))):
        stmts, passed = list(run), np.zeros(threads, int)
        groups = list(_barriers(stmts, None)) if are_roles else []
        for group in groups:
            passed[group.first : group.first + group.count] += 1
        in_warps = all(group.first % lanes == 0 and group.count % lanes == 0 for group in groups)
        meet = groups and in_warps and compilation.has("named_barriers") and passed.min() == passed.max()
        result.append(_widened(stmts, threads) if meet else stmts)
    return ir.seq(result)


def _barriers(body: ir.Body, group: ir.ThreadGroup | None) -> Iterator[ir.ThreadGroup]:
    """The group of each such barrier."""
    for stmt in ir.statements(body):
        if inner := ir.ThreadGroup.of(stmt):
            yield from _barriers(inner.body, inner)
        elif group and ir.op_of(stmt) is ops.SYNC_THREADS:
            yield group


def _widened(body: ir.Body, threads: int) -> ir.Stmt:
    def visit(stmt: ir.Stmt) -> ir.Body:
        if ir.op_of(stmt) is ops.SYNC_THREADS:
            return ops.NAMED_BARRIER.stmt(0, threads, wait=True)
        return None if ir.ThreadGroup.of(stmt) else stmt

    return ir.rewrite(body, visit)
