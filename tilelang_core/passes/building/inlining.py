"""Forward substitution: puts the values of named indices where they are used."""

from __future__ import annotations

from ... import ir

_MOST_NAMES = 8


def inline_indices(body: ir.Stmt, moving: set[ir.Var]) -> ir.Stmt:
    """Replace the names of integers and conditions that are plain arithmetic on the loop's indices."""
    values: dict[ir.Var, ir.Expr] = {}
    for stmt in ir.walk(body):
        if type(stmt) is ir.For:
            moving.add(stmt.loop_var)
        elif type(stmt) is ir.Bind and ir.dtype_of(stmt.var) in ("int32", "int64", "bool"):
            value = ir.substitute(stmt.value, values)
            used = ir.find(value, ir.Var)
            if ir.is_arithmetic(value) and len(used) <= 32 and moving.intersection(used):
                values[stmt.var] = value
    if not values:
        return body
    unbound = ir.rewrite(body, lambda stmt: [] if type(stmt) is ir.Bind and stmt.var in values else None)
    return ir.substitute(unbound, values)


def without_names(body: ir.Stmt) -> ir.Stmt:
    """The last statement of a block that has only a few names before it, with their values written out."""
    *binds, last = ir.statements(body) or [body]
    if len(binds) > _MOST_NAMES or not all(type(bind) is ir.Bind and ir.is_pure(bind.value) for bind in binds):
        return body
    for bind in reversed(binds):
        last = ir.substitute(last, {bind.var: bind.value})
    return last
