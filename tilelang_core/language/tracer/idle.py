"""Tensors and sizes that a program mentions to no effect. A call may pass None for them, so no mention may stay."""

from __future__ import annotations

from ... import ir
from ..program.builder import is_symbol


def without_idle(body: list[ir.Stmt], outputs: list[ir.Buffer]) -> ir.Body:
    """Without the assumptions, unused names and unused views that alone mention a tensor or a run-time size."""
    passive = {stmt: name for stmt in ir.walk(body) if (name := _declared(stmt)) is not None}
    if not passive and not ir.calls(body, ir.ops.ASSUME):
        return body

    def is_passive(stmt: ir.Stmt) -> bool:
        return ir.op_of(stmt) is ir.ops.ASSUME or stmt in passive

    values = {name: _with_sizes(ir.variables(stmt)) - {name} for stmt, name in passive.items()}
    used = ir.variables([*outputs, ir.rewrite(body, lambda stmt: [] if is_passive(stmt) else None)])
    for name in reversed(values):
        if name in used:
            used |= values[name]
    used = _with_sizes(used)
    # Outside kernels, `assert` is an assumption too, and may be the only use of a size that a tensor gives.
    mentioned = ir.variables([kernel.body for stmt in ir.walk(body) if (kernel := ir.Kernel.of(stmt))])
    mentioned |= _with_sizes({name for name in values if ir.is_buffer(name)})
    idle = {name for name in mentioned - used if is_symbol(name) or _is_tensor(name)}
    if not idle:
        return body
    for name, sources in values.items():
        if sources & idle:
            idle.add(name)
    return ir.rewrite(body, lambda stmt: [] if is_passive(stmt) and ir.variables(stmt) & idle else None)


def _declared(stmt: ir.Stmt) -> ir.Var | None:
    """The name or the view of a tensor that a statement declares, if it does nothing else."""
    if type(stmt) is ir.Bind:
        return stmt.var if ir.is_pure(stmt.value) else None
    return ir.args(stmt)[0] if ir.op_of(stmt) is ir.ops.VIEW and _is_tensor(ir.args(stmt)[0]) else None


def _with_sizes(names: set[ir.Var]) -> set[ir.Var]:
    return names | ir.variables([[name.ty.shape, name.ty.strides] for name in names if ir.is_buffer(name)])


def _is_tensor(name: ir.Var) -> bool:
    return ir.is_buffer(name) and ir.scope_of(name) == "global"
