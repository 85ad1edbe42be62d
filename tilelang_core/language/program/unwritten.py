"""Fragments that a kernel reads before it writes them. On a GPU they would hold whatever their registers last did."""

from __future__ import annotations

from ... import ir
from ...ir import ops
from .diagnostics import reject

_ON_TILES = (ops.COPY, ops.FILL, ops.GEMM, ops.REDUCE, ops.SCAN)


def check_reads(body: list[ir.Stmt]) -> None:
    """Refuse the first such read, unless its value goes nowhere."""
    storage = ir.Storage(body)
    unwritten = {each for each in storage.read(body) - storage.written(body) if ir.scope_of(each) == "fragment"}
    for stmt in _with_consequences(body, storage) if unwritten else ():
        if names := sorted(buffer.name for buffer in storage.read(ir.own_exprs(stmt)) & unwritten):
            raise reject(
                f"this reads the fragment `{names[0]}`, which nothing in the kernel writes",
                "give it its values first, with T.copy, T.fill or T.clear",
                stmt.span,
            )


def with_zeros(body: list[ir.Stmt]) -> list[ir.Stmt]:
    """A fragment whose first use is to update it starts as zeros, with a remark at that use."""
    storage, seen = ir.Storage(body), set[ir.Buffer]()
    early: dict[ir.Buffer, ir.Stmt] = {}
    for stmt in ir.walk(body):
        if ir.kind_of(stmt) is not ir.Kind.DECLARATION:
            used = storage.touched(ir.own_exprs(stmt) if ir.blocks_of(stmt) else stmt)
            fresh = {buffer for buffer in used - seen if ir.scope_of(buffer) == "fragment"}
            early |= dict.fromkeys(fresh and fresh & _updated(stmt, storage), stmt)
            seen |= used

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is not ir.AllocBuffer or stmt.buffer not in early:
            return None
        zeroed = ir.allocate(stmt.buffer, **ir.attrs(stmt).given, zeroed=True)
        with ir.at(early[stmt.buffer].span):
            message = f"this updates `{stmt.buffer.name}`, which has no values yet: call T.clear on it first"
            return [zeroed, ops.REMARK.stmt(message=message)]

    return ir.statements(ir.rewrite(body, visit)) if early else body


def _updated(stmt: ir.Stmt, storage: ir.Storage) -> set[ir.Buffer]:
    """The buffers whose new values surely come from their old ones."""
    op = ir.op_of(stmt)
    if op is ops.GEMM:
        return storage.written(stmt) if ir.as_int(ir.args(stmt)[3]) else set()
    if op is ops.REDUCE:
        return set() if ir.attrs(stmt).clear else storage.written(stmt)
    return storage.read(stmt) & storage.written(stmt) if type(stmt) is ir.Store else set()


def _with_consequences(body: list[ir.Stmt], storage: ir.Storage) -> list[ir.Stmt]:
    """All the statements but those that only set on-chip values which none of the others uses."""
    stmts = [stmt for stmt in ir.walk(body) if ir.kind_of(stmt) is not ir.Kind.DECLARATION]
    results = {stmt: _results(stmt, storage) for stmt in stmts}
    found: list[ir.Stmt] = []
    while True:
        own = [expr for stmt in found for expr in ir.own_exprs(stmt)]
        needed = {storage.of(name) for name in ir.variables(own)}
        more = [stmt for stmt, names in results.items() if names is None or names & needed]
        if len(more) == len(found):
            return found
        found = more


def _results(stmt: ir.Stmt, storage: ir.Storage) -> set[ir.Var] | None:
    """The names and on-chip buffers that a statement sets; None if it does anything else."""
    is_on_tiles = ir.op_of(stmt) in _ON_TILES
    if not ir.is_pure(ir.args(stmt) if is_on_tiles else ir.own_exprs(stmt)):
        return None
    if type(stmt) is ir.Bind:
        return {stmt.var}
    written = storage.written(stmt) if is_on_tiles or type(stmt) is ir.Store else set()
    return written if written and all(ir.scope_of(each) != "global" for each in written) else None
