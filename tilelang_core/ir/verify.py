"""Checks that a pass left a well-formed program. A failure is a fault of the compiler, not of the user."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from . import build, ops, traverse
from . import nodes as n
from .attributes import Attributes
from .effects import accesses
from .options import AllocationOptions, KernelOptions, LoopOptions
from .printer import listing
from .registry import OPERATIONS, REGISTRY, attrs, op_of
from .structure import Kernel, ParallelLoop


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


_LOOPS = {kind: f"{kind.name.lower()} loop" for kind in n.ForKind}
_SCOPES = ("global", "shared", "fragment", "local", "var", "barrier", "tmem")


def constructs(func: n.PrimFunc) -> Iterator[tuple[str, Attributes, n.Stmt]]:
    """What the kernels are made of: each call by its operation, loop by its kind and buffer in use by its scope."""
    uses = Counter(traverse.find(func.body, n.Var))

    def visit(stmt: n.Stmt) -> Iterator[tuple[str, Attributes, n.Stmt]]:
        inside = traverse.blocks_of(stmt)
        if loop := ParallelLoop.of(stmt):
            inside = [loop.body]
        if type(stmt) is n.For:
            yield _LOOPS[stmt.kind], attrs(stmt), stmt
        elif type(stmt) is n.AllocBuffer and uses[stmt.buffer] > 1:
            yield n.scope_of(stmt.buffer), attrs(stmt), stmt
        for call in traverse.find(traverse.own_exprs(stmt), n.Call):
            yield REGISTRY[call.op.name].name, attrs(call), stmt
        for child in inside:
            yield from visit(child)

    for kernel in traverse.kernels(func):
        yield "kernel", kernel.options, kernel.stmt()
        yield from visit(kernel.body)


def construct_names(names: Collection[str]) -> frozenset[str]:
    """These names of constructs and of their attributes, as in "kernel.cluster", once they are known to exist."""
    records = {op.name: op.attributes for op in OPERATIONS} | {"kernel": KernelOptions}
    records |= dict.fromkeys(_LOOPS.values(), LoopOptions) | dict.fromkeys(_SCOPES, AllocationOptions)
    known = {*records, *(f"{name}.{key}" for name, record in records.items() for key in record.declared)}
    for name in set(names) - known:
        raise ValueError(f"the IR has no `{name}`; did you mean `{difflib.get_close_matches(name, known, 1, 0)[0]}`?")
    return frozenset(names)
