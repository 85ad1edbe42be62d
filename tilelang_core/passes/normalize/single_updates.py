"""`total[0] += x` in memory, where all the threads that come to it have the same `x`, adds it once.

They would race to do so, so it is left to the first of them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import ir
from ...ir import ops
from ..analysis.divergence import Divergence
from ..analysis.fragment_owners import leaves
from ..analysis.uniformity import Uniformity


def updated_once(kernel: ir.Kernel, warp_size: int) -> ir.Stmt:
    storage = ir.Storage(kernel.body)
    stores = (stmt for stmt, _, _ in leaves(kernel.body, (0, kernel.threads)) if type(stmt) is ir.Store)
    in_memory = (store for store in stores if ir.scope_of(store.buffer) in ("shared", "global"))
    updates = {store for store in in_memory if storage.of(store.buffer) in storage.read(store)}
    if not updates or kernel.threads == 1:
        return ir.seq(kernel.body)
    return _Elector(kernel, updates, warp_size).block(kernel.body, np.arange(kernel.threads))[0]


class _Elector:
    """`active` has the threads that come here together."""

    def __init__(self, kernel: ir.Kernel, updates: set[ir.Stmt], warp_size: int) -> None:
        self.updates, self.uniformity, self.divergence = updates, Uniformity(kernel, warp_size), Divergence.of(kernel)

    def block(self, body: ir.Body, active: Any) -> tuple[ir.Stmt, Any]:
        """The statements, and the threads that reach their end; None if run-time values pick those."""
        result = []
        for stmt in ir.statements(body):
            if active is not None and len(active):
                stmt, active = self.statement(stmt, active)
            result.append(stmt)
        return ir.seq(result), active

    def statement(self, stmt: ir.Stmt, active: Any) -> tuple[ir.Stmt, Any]:
        if stmt in self.updates:
            return self.update(stmt, active), active
        if type(stmt) in (ir.Break, ir.Continue) or ir.op_of(stmt) is ops.THREAD_RETURN:
            return stmt, active[:0]
        if self.updates.isdisjoint(ir.walk(stmt)) and not ir.has_jump(stmt):
            return stmt, active
        if type(stmt) not in (ir.For, ir.While):
            return self.branch(stmt, active)
        if self.divergence.returns_unevenly(stmt):
            return stmt, None
        if self.uniformity.trips(stmt).differs(active):
            return stmt, active
        return ir.map_blocks(stmt, lambda body: self.block(body, active)[0]), active

    def branch(self, stmt: ir.Stmt, active: Any) -> tuple[ir.Stmt, Any]:
        holds = None
        if group := ir.ThreadGroup.of(stmt):
            holds = (group.first <= active) & (active < group.first + group.count)
        elif type(stmt) is ir.IfThenElse and (test := self.uniformity.of(stmt.condition, stmt)).differs(active):
            if test.table is None:
                return stmt, None if ir.has_jump(stmt) else active
            holds = test.table[active]
        arms = [active, active] if holds is None else [active[holds], active[~holds]]
        ends = []

        def visit(body: ir.Body) -> ir.Stmt:
            body, end = self.block(body, arms.pop(0))
            ends.append(end)
            return body

        stmt = ir.map_blocks(stmt, visit)
        if any(end is None for end in ends):
            return stmt, None
        ends = [end for end in ends + arms if len(end)]
        if holds is None and not all(np.array_equal(end, ends[0]) for end in ends):
            return stmt, None
        return stmt, np.unique(np.concatenate([active[:0], *ends]))

    def update(self, store: ir.Stmt, active: Any) -> ir.Stmt:
        parts = ir.own_exprs(store)
        if len(active) == 1 or any(self.uniformity.of(part, store).differs(active) for part in parts):
            return store
        if ir.is_pure(parts):
            return ir.ThreadGroup(int(active[0]), 1, store).stmt()
        binds = []  # A shuffle or a vote still needs all of the threads.

        def name(call: ir.Call) -> ir.Expr:
            if ir.is_pure(call):
                return call
            binds.append(ir.bind(ir.var("operand", ir.dtype_of(call)), call))
            return binds[-1].var

        guards = [*ir.find(parts, (ir.And, ir.Or)), *ir.calls(parts, ops.IF_THEN_ELSE)]
        if not ir.is_pure(guards):
            return store
        alone = ir.map_exprs(store, lambda part: ir.replace(part, ir.Call, name))
        return ir.seq(binds, ir.ThreadGroup(int(active[0]), 1, alone).stmt())
