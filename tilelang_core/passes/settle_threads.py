"""Where a program mixes code for one thread with operations that threads share.

Shared work is dealt out among all the threads of a group, so all of them must reach it, with the same operands.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from .. import ir
from ..ir import ops
from . import allocations
from .driver import Compilation, kernel_pass
from .expand_copies import as_loop

_FEW = 16
_ALONE = (ops.COPY, ops.FILL, ops.REDUCE, ops.SCAN)  # What one thread can do whole.


@kernel_pass
def settle_threads(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Decides which threads share each tile operation, and leaves to each thread what differs between them."""
    body = kernel.body
    if kernel.thread in ir.variables(body) or ir.calls(body, ops.THREAD_RETURN):
        while private := _per_thread_fragments(kernel):
            kernel = dataclasses.replace(kernel, body=_as_local(kernel.body, private, compilation))
        body = _after_returns(ir.statements(kernel.body), kernel.thread)
        body = _Settler(kernel, compilation).block(body, facts, np.arange(kernel.threads), False)
    return _on_one_warp(body, facts, compilation) if compilation.narrowed else body


def _on_one_warp(body: ir.Stmt, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """With the shared work of groups that have no barrier given to their first warp, which needs none."""
    lanes = compilation.target.warp_size

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        first, count = here.group
        if not ir.is_collective(stmt):
            return None
        if here.group not in compilation.narrowed:
            return stmt
        if ir.op_of(stmt) in (ops.REDUCE, ops.FINALIZE_REDUCER):
            compilation.remark(
                f"{compilation.target} has no barrier for threads {first} to {first + count - 1}, "
                "so their first warp does all the work that they share"
            )
        return ir.ThreadGroup(first, min(count, lanes - first % lanes), stmt).stmt()

    return ir.rewrite_knowing(body, facts, visit)


def _after_returns(stmts: list[ir.Stmt], thread: ir.Var) -> ir.Body:
    """With the shared work that follows a group's return under the condition that picks the other threads."""
    for position, stmt in enumerate(stmts):
        group, rest = ir.ThreadGroup.of(stmt), stmts[position + 1 :]
        if not group or ops.THREAD_RETURN not in map(ir.op_of, ir.statements(group.body)):
            continue
        if any(map(ir.is_collective, ir.walk(rest))):
            with ir.at(stmt.span):
                stay = ir.binary(ir.Or, ir.lt(thread, group.first), ir.le(group.first + group.count, thread))
                return [stmts[: position + 1], ir.if_then(stay, _after_returns(rest, thread))]
    return stmts


def _per_thread_fragments(kernel: ir.Kernel) -> dict[ir.Buffer, ir.Span]:
    """The fragments in which threads store values of their own at the same index. Each must have its own copy."""
    if not allocations.declared(kernel.body, "fragment"):
        return {}
    storage, divergence = ir.Storage(kernel.body), ir.Divergence(kernel)
    found: dict[ir.Buffer, ir.Span] = {}
    shared: set[ir.Buffer] = set()

    def search(stmt: ir.Stmt, many: bool, uneven: bool) -> None:
        if ir.is_collective(stmt):
            if ir.op_of(stmt) not in _ALONE or (ir.op_of(stmt) in _ALONE[:2] and ir.attrs(stmt).get("combiner")):
                shared.update(storage.written(stmt) if type(stmt) is ir.For else storage.touched(stmt))
            elif many and ir.op_of(stmt) is ops.COPY and _is_own_copy(stmt, divergence):
                found.setdefault(storage.of(ir.args(stmt)[1].source), stmt.span)
            return
        if type(stmt) is ir.Store or ir.op_of(stmt) in _ALONE:
            for access in (each for each in ir.accesses(stmt) if each.writes and each.scope == "fragment"):
                if divergence.varies(access.starts):
                    shared.add(storage.of(access.buffer))
                elif many and (uneven or divergence.varies(stmt)):
                    found.setdefault(storage.of(access.buffer), stmt.span)
        elif group := ir.ThreadGroup.of(stmt):
            many = many and group.count > 1
        elif type(stmt) is ir.IfThenElse and type(stmt.condition) is ir.EQ and divergence.varies(stmt.condition):
            many = False  # It may pick the one thread that stores for all.
        elif type(stmt) in (ir.IfThenElse, ir.For, ir.While):
            uneven = uneven or divergence.splits(stmt)
        for child in ir.blocks_of(stmt):
            search(child, many, uneven)

    search(kernel.body, kernel.threads > 1, False)
    return {buffer: where for buffer, where in found.items() if buffer not in shared}


def _is_own_copy(copy: ir.Stmt, divergence: ir.Divergence) -> bool:
    """Whether each thread loads a few elements of its own into the same place of a fragment."""
    source, target = ir.args(copy)
    is_small = ir.scope_of(target.source) == "fragment" and math.prod(ir.static_shape(target.source)) <= _FEW
    return is_small and divergence.varies(source) and not divergence.varies(target)


def _as_local(body: ir.Stmt, private: dict[ir.Buffer, ir.Span], compilation: Compilation) -> ir.Stmt:
    renamed = {}
    for buffer, where in private.items():
        compilation.remark(f"threads store different values in `{buffer.name}`, so each has its own copy of it", where)
        compilation.layouts.pop(buffer.name, None)
    for buffer in [*private, *(view for view, base in ir.Storage(body).bases.items() if base in private)]:
        with ir.at(buffer.span):
            renamed[buffer] = ir.buffer(buffer.name, ir.shape_of(buffer), ir.dtype_of(buffer), "local")
    return ir.substitute(allocations.annotate(body, {buffer: {"layout": None} for buffer in private}), renamed)


def _conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    return _conjuncts(condition.a) + _conjuncts(condition.b) if type(condition) is ir.And else [condition]


class _Settler:
    """`active` has the numbers of the threads that may be here; `uneven` says that run-time values pick among them."""

    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.compilation = compilation
        self.tables: dict[ir.Var, Any] = {kernel.thread: np.arange(kernel.threads)}
        self.values: dict[ir.Var, ir.Expr] = {}
        for bind in (stmt for stmt in ir.walk(kernel.body) if type(stmt) is ir.Bind and ir.is_pure(stmt.value)):
            if any(name in self.tables or name in self.values for name in ir.variables(bind.value)):
                if (table := self.table(bind.value)) is not None:
                    self.tables[bind.var] = table
                else:
                    self.values[bind.var] = bind.value

    def table(self, node: Any) -> Any:
        """The value in each thread, if the thread index alone decides it."""
        names = ir.variables(node)
        if not names or not names <= self.tables.keys():
            return None
        try:
            return ir.tabulate(node, self.tables)
        except KeyError:
            return None

    def differs(self, node: Any, active: Any) -> bool:
        """Whether the thread index enters a value in a way that can tell these threads apart."""
        if len(active) < 2 or not any(name in self.tables or name in self.values for name in ir.variables(node)):
            return False
        if not ir.is_pure(node):  # A shuffle or a vote may make the threads agree.
            return False
        if type(node) is not ir.Region and (table := self.table(node)) is not None:
            return len(np.unique(table[active])) > 1
        if type(node) is ir.Var:
            return self.differs(self.values[node], active)
        parts = []
        ir.map_operands(node, lambda part: parts.append(part) or part)  # type: ignore[func-returns-value]
        return any(self.differs(part, active) for part in parts)

    def block(self, body: ir.Body, facts: ir.Facts, active: Any, uneven: bool) -> ir.Stmt:
        return ir.rewrite_knowing(body, facts, lambda stmt, here: self.visit(stmt, here, active, uneven))

    def visit(self, stmt: ir.Stmt, facts: ir.Facts, active: Any, uneven: bool) -> ir.Body:
        if ir.is_collective(stmt):
            return self.shared_work(stmt, facts, active, uneven)
        if not any(map(ir.is_collective, ir.walk(stmt))):
            return stmt
        if group := ir.ThreadGroup.of(stmt):
            inside = active[(group.first <= active) & (active < group.first + group.count)]
            if len(inside) < group.count:
                return self.confined(group.body, facts, inside, uneven, (group.first, group.count))
            return ir.descend(stmt, facts, lambda child, here: self.block(child, here, inside, uneven))
        if type(stmt) is ir.IfThenElse and self.differs(stmt.condition, active):
            return self.branch(stmt, facts, active, uneven)
        uneven = uneven or any(self.differs(node, active) for node in ir.own_exprs(stmt))
        return ir.descend(stmt, facts, lambda child, here: self.block(child, here, active, uneven))

    def branch(self, stmt: ir.Stmt, facts: ir.Facts, active: Any, uneven: bool) -> ir.Body:
        chosen, rest = active, []
        for part in _conjuncts(self.values.get(stmt.condition, stmt.condition)):
            if (table := self.table(part)) is None:
                rest.append(part)
            else:
                chosen = chosen[table[chosen]]
        others = active if rest else np.setdiff1d(active, chosen)
        then = self.confined(stmt.then_case, facts, chosen, uneven or any(self.differs(p, chosen) for p in rest))
        otherwise = self.confined(stmt.else_case, facts, others, uneven or bool(rest))
        adjacent = all(len(arm) == 0 or arm[-1] - arm[0] + 1 == len(arm) for arm in (chosen, others))
        if adjacent and not rest and all(ir.ThreadGroup.of(each) for each in ir.statements([then, otherwise])):
            return [then, otherwise]
        return ir.if_then(stmt.condition, then, otherwise)

    def confined(
        self, body: ir.Body, facts: ir.Facts, active: Any, uneven: bool, within: tuple[int, int] | None = None
    ) -> ir.Body:
        """Code that only these threads reach, as a group if they are adjacent; otherwise as the group `within`."""
        if not len(active) or not ir.statements(body):
            return []
        first, count = int(active[0]), len(active)
        group = (first, count) if active[-1] - first + 1 == count else within or facts.group
        if group == facts.group:
            return self.block(body, facts, active, uneven)
        stmt = ir.ThreadGroup(*group, body).stmt()
        return ir.descend(stmt, facts, lambda child, here: self.block(child, here, active, uneven))

    def shared_work(self, stmt: ir.Stmt, facts: ir.Facts, active: Any, uneven: bool) -> ir.Body:
        op, scattered = ir.op_of(stmt), len(active) < facts.group[1]
        loop = ir.ParallelLoop.of(stmt)
        own = any(self.differs(ir.expr(node), active) for node in (() if loop else ir.args(stmt)))
        if op is ops.TMA_COPY or not (own or uneven or scattered):
            return stmt
        in_memory = all(access.scope != "fragment" for access in ir.accesses(stmt))
        if op in (ops.COPY, ops.FILL) and in_memory and (own or not ir.attrs(stmt).get("combiner")):
            if op is ops.FILL and not (uneven or scattered or self.differs(ir.args(stmt)[0], active)):
                return stmt
            self.compilation.remark("the threads do not all come here with the same operands, so each works alone")
            return as_loop(stmt, facts, self.compilation, private=True)
        if scattered:
            listed = ", ".join(map(str, active[:4])) + (", ..." if len(active) > 4 else "")
            raise ir.error(
                f"threads share this work, but those that reach it ({listed}) are not adjacent",
                "pick adjacent threads, as `if tx < 32` does, or give each thread a T.serial loop",
            )
        self.compilation.remark(
            f"{facts.group[1]} threads share this work, so it is right only if all come here with the same operands"
        )
        return stmt
