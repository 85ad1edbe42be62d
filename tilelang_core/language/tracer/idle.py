"""Tensors and sizes that a program mentions to no effect. A call may pass None for them, so no mention may stay."""

from __future__ import annotations

from ... import ir
from ..program.builder import is_symbol


def without_idle(body: list[ir.Stmt], outputs: list[ir.Buffer]) -> ir.Body:
    """Without the assumptions and unused names that are the only mention of a tensor or of a run-time size."""
    binds = [bind for bind in ir.find(body, ir.Bind) if ir.is_pure(bind.value)]
    if not binds and not ir.calls(body, ir.ops.ASSUME):
        return body

    def is_passive(stmt: ir.Stmt) -> bool:
        return ir.op_of(stmt) is ir.ops.ASSUME or (type(stmt) is ir.Bind and stmt.var in values)

    values = {bind.var: ir.variables(bind.value) for bind in binds}
    used = ir.variables([*outputs, ir.rewrite(body, lambda stmt: [] if is_passive(stmt) else None)])
    for name in reversed(values):
        if name in used:
            used |= values[name]
    used |= ir.variables([[name.ty.shape, name.ty.strides] for name in used if ir.is_buffer(name)])
    # Outside kernels, `assert` is an assumption too, and may be the only use of a size that a tensor gives.
    mentioned = ir.variables([kernel.body for stmt in ir.walk(body) if (kernel := ir.Kernel.of(stmt))])
    idle = {name for name in mentioned - used if is_symbol(name) or _is_tensor(name)}
    if not idle:
        return body
    for name, sources in values.items():
        if sources & idle:
            idle.add(name)
    return ir.rewrite(body, lambda stmt: [] if is_passive(stmt) and ir.variables(stmt) & idle else None)


def _is_tensor(name: ir.Var) -> bool:
    return ir.is_buffer(name) and ir.scope_of(name) == "global"
