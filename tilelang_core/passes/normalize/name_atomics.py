"""Let-binding: what must be evaluated once gets a name, since later passes copy and simplify indices and conditions.

B[T.atomic_add(n[0], 1, return_prev=True)] = x   ->   old = atomic(n[0], 1); B[old] = x
T.fill(A[0:8], A[3])                             ->   operand = A[3]; T.fill(A[0:8], operand)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ... import ir
from ...ir import ops
from ..driver import Compilation, kernel_pass


@kernel_pass
def name_atomics(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Gives a name to each atomic that is part of a larger expression, so that it runs exactly once."""

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is ir.While or not ir.calls(ir.own_exprs(stmt), ops.ATOMIC):
            return None
        namer = _Namer(stmt.value if type(stmt) in (ir.Bind, ir.Evaluate) else None)
        named = ir.map_exprs(stmt, lambda node: namer.named(node, ir.expr(True)))
        return [namer.binds, ir.map_blocks(named, lambda child: ir.rewrite(child, visit))]

    return ir.rewrite(kernel.body, visit) if ir.calls(kernel.body, ops.ATOMIC) else kernel.body


@kernel_pass
def name_operands(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Reads a tile operation's scalar operands before it starts, if they come from a fragment or from its result."""
    storage = ir.Storage(kernel.body)

    def visit(stmt: ir.Stmt) -> ir.Body:
        if ir.kind_of(stmt) is not ir.Kind.TILE:
            return None

        def is_at_risk(node: ir.Expr) -> bool:
            return any(ir.scope_of(each) == "fragment" or each in storage.written(stmt) for each in storage.read(node))

        binds, named = with_named_operands(stmt, is_at_risk)
        return [binds, named] if binds else stmt

    return ir.rewrite(kernel.body, visit)


def with_named_operands(work: ir.Stmt, is_chosen: Callable[[ir.Expr], Any]) -> tuple[list[ir.Stmt], ir.Stmt]:
    """Bindings for the chosen scalar operands of a tile operation or extents of a parallel loop; and that with them."""
    binds: list[ir.Stmt] = []

    def name(node: Any) -> Any:
        if type(node) is ir.Region:
            return ir.map_operands(node, name)
        if not is_chosen(node):
            return node
        binds.append(ir.bind(ir.var("operand", ir.dtype_of(node)), node))
        return binds[-1].var

    if loop := ir.ParallelLoop.of(work):
        return binds, dataclasses.replace(loop, extents=tuple(map(name, loop.extents))).stmt()
    return binds, ir.evaluate(ir.map_operands(work.value, name))


class _Namer:
    def __init__(self, outermost: Any) -> None:
        self.outermost = outermost
        self.binds: list[ir.Stmt] = []
        self.names: dict[Any, ir.Var] = {}  # `B[atomic] += 1` holds one node twice.

    def bind(self, stem: str, value: ir.Expr, reached: ir.Expr) -> ir.Var:
        name = ir.var(stem, ir.dtype_of(value))
        self.binds.append(ir.bind(name, ir.if_then_else(reached, value, ir.const(0, ir.dtype_of(value)))))
        return name

    def named(self, node: Any, reached: ir.Expr) -> Any:
        """`reached` is the condition under which the program evaluates `node`."""
        kind, op = type(node), ir.op_of(node)
        if node in self.names or not ir.calls(node, ops.ATOMIC):
            return self.names.get(node, node)
        if op is ops.IF_THEN_ELSE or kind in (ir.And, ir.Or):
            first, *rest = ir.args(node) if op else (node.a, node.b)
            test = self.bind("test", self.named(first, reached), reached)
            outcomes = [ir.negate(test)] if kind is ir.Or else [test, ir.negate(test)]
            arms = [self.named(arm, ir.all_of([reached, holds])) for arm, holds in zip(rest, outcomes, strict=False)]
            return ir.if_then_else(test, *arms) if op else ir.binary(kind, test, *arms)
        rebuilt = ir.map_operands(node, lambda operand: self.named(operand, reached))
        if op is not ops.ATOMIC or node.same_as(self.outermost):
            return rebuilt
        self.names[node] = self.bind("old", rebuilt, reached)
        return self.names[node]
