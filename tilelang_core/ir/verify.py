"""Checks that a pass left a well-formed program. A failure is a fault of the compiler, not of the user."""

from __future__ import annotations

from collections.abc import Iterable

from . import build, ops, traverse
from . import nodes as n
from .effects import accesses
from .printer import listing
from .registry import op_of
from .structure import Kernel


def verify(func: n.PrimFunc, sizes: Iterable[n.Var], after: str) -> None:
    """Every statement has a span, uses only names that are in scope, and gives each buffer one index an axis."""

    def check(condition: bool, stmt: n.Stmt, problem: str) -> None:
        if not condition:
            raise AssertionError(f"after {after}: {problem} in\n{listing(stmt).text.splitlines()[0]}")

    def block(body: n.Stmt, visible: set[n.Var]) -> None:
        visible = set(visible)
        for stmt in build.statements(body):
            check(stmt.span is not None, stmt, "no source line")
            if op_of(stmt) in (ops.VIEW, ops.FROM_ADDRESS):
                visible.add(stmt.value.args[0])
            unknown = traverse.variables(traverse.own_exprs(stmt) + ([stmt.buffer] if type(stmt) is n.Store else []))
            check(unknown <= visible, stmt, f"undefined {[name.name for name in unknown - visible]}")
            if not traverse.blocks_of(stmt):
                for access in accesses(stmt):
                    check(len(access.starts) == len(n.shape_of(access.buffer)), stmt, f"rank of {access.buffer.name}")
            if type(stmt) in (n.Bind, n.AllocBuffer):
                visible.add(stmt.var if type(stmt) is n.Bind else stmt.buffer)
            inner = {stmt.loop_var} if type(stmt) is n.For else set()
            if kernel := Kernel.of(stmt):
                inner = {*kernel.blocks, kernel.thread}
            for child in traverse.blocks_of(stmt):
                block(child, visible | inner)

    block(func.body, {*func.params, *sizes})
