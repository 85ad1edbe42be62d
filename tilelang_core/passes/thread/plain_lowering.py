"""The plainest way to give a program to threads, for telling whether it races whatever the compiler does."""

from __future__ import annotations

import dataclasses
import functools

from ... import ir
from ...ir import ops
from ..analysis.divergence import Divergence


def plainly(func: ir.PrimFunc, in_runs: bool) -> ir.PrimFunc:
    """With fragments in shared memory, and a barrier after every statement that all the threads of a group reach.

    Threads take the iterations of a parallel loop in turn, or with `in_runs` each takes neighbouring ones.
    """
    fragments = [name for name in ir.variables(func.body) if ir.is_buffer(name) and ir.scope_of(name) == "fragment"]
    with ir.at(func.span):
        shared = {name: ir.buffer(name.name, ir.shape_of(name), ir.dtype_of(name), "shared") for name in fragments}
    body = ir.rewrite(func.body, lambda stmt: (kernel := ir.Kernel.of(stmt)) and _kernel(kernel, in_runs))
    return ir.with_body(func, ir.substitute(body, shared), synchronized=True)


def _kernel(kernel: ir.Kernel, in_runs: bool) -> ir.Stmt:
    divergence = Divergence.of(kernel)

    def block(body: ir.Body, first: int, count: int) -> ir.Body:
        barrier = ops.SYNC_THREADS.stmt()
        return [barrier, [[statement(stmt, first, count), barrier] for stmt in ir.statements(body)]]

    def statement(stmt: ir.Stmt, first: int, count: int) -> ir.Body:
        if loop := ir.ParallelLoop.of(stmt):
            is_kept = ir.calls(stmt, ops.REDUCE_UPDATE, ops.SYNC_THREADS) or ir.has_jump(loop.body)
            return stmt if is_kept else _dealt_out(loop, ir.sub(kernel.thread, first), count, in_runs)
        if type(stmt) is ir.Store and ir.scope_of(stmt.buffer) == "fragment" and not divergence.varies(stmt):
            return ir.ThreadGroup(first, 1, stmt).stmt()
        if group := ir.ThreadGroup.of(stmt):
            first, count = group.first, group.count
        if divergence.splits(stmt) and not ir.shared_work(stmt):
            return stmt
        return ir.map_blocks(stmt, lambda child: block(child, first, count))

    return dataclasses.replace(kernel, body=block(kernel.body, 0, kernel.threads)).stmt()


def _dealt_out(loop: ir.ParallelLoop, thread: ir.Expr, threads: int, in_runs: bool) -> ir.Stmt:
    extents = [ir.maximum(ir.cast(extent, "int64"), 0) for extent in loop.extents]
    total, turn = functools.reduce(ir.mul, extents), ir.var("turn", "int64")
    turns = ir.ceildiv(total, threads)
    number = rest = ir.add(ir.mul(thread, turns), turn) if in_runs else ir.add(ir.mul(turn, threads), thread)
    binds = []
    for index, extent in zip(reversed(loop.indices), reversed(extents), strict=True):
        binds.append(ir.bind(index, ir.cast(ir.floormod(rest, extent), ir.dtype_of(index))))
        rest = ir.floordiv(rest, extent)
    return ir.loop(turn, turns, ir.if_then(ir.lt(number, total), [binds, loop.body]))
