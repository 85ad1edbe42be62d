"""Which values of a traced program depend on its data, and which of them decide how much work it does."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ... import ir
from ...ir import dtypes, ops

_ARITHMETIC = (ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Min, ir.Max, ir.Call)
_MATH = frozenset(ops.MATH.values())


def is_flop(node: Any) -> bool:
    is_arithmetic = type(node) in _ARITHMETIC and (type(node) is not ir.Call or ir.op_of(node) in _MATH)
    return is_arithmetic and dtypes.is_float(ir.dtype_of(node))


def flops_in(root: Any) -> list[Any]:
    return list(filter(is_flop, ir.find(root, _ARITHMETIC)))


def has_work(root: Any) -> bool:
    """Whether these nodes hold anything that is counted."""
    return (
        any(access.scope == "global" for access in ir.accesses(root))
        or bool(ir.calls(root, *ops.TILE_GEMMS, ops.REDUCE, ops.SCAN))
        or bool(flops_in(root))
    )


class Steering:
    def __init__(self, func: ir.PrimFunc) -> None:
        self.storage = ir.Storage(func.body)
        #: The variables and on-chip buffers whose values come from a tensor.
        self._from_data: set[ir.Var] = set()
        #: Those on which a loop's length, a branch or a steered index depends.
        self.variables: set[ir.Var] = ir.variables([list(kernel.grid) for kernel in ir.kernels(func)])
        #: For each tensor whose accesses the data chooses, the axes along which it does.
        self.axes: dict[ir.Buffer, set[int]] = defaultdict(set)
        known = None
        while known != (known := (len(self._from_data), len(self.variables))):
            self._block(func.body, False)

    def is_data(self, root: Any) -> bool:
        return any(
            self.storage.of(name) in self._from_data or (ir.is_buffer(name) and ir.scope_of(name) == "global")
            for name in ir.variables(root)
        )

    def chooses(self, node: Any) -> bool:
        """Whether this is a conditional value whose work the data decides."""
        return ir.op_of(node) is ops.IF_THEN_ELSE and self.is_data(node.args[0]) and has_work(list(node.args)[1:])

    def ends_by_data(self, stmt: ir.Stmt) -> bool:
        """Whether the data may decide that control leaves this statement by a jump."""
        branches = (each for each in ir.walk(stmt) if type(each) is ir.IfThenElse)
        return ir.has_jump(stmt) and any(ir.has_jump(each) and self.is_data(each.condition) for each in branches)

    def controls(self, stmt: ir.Stmt) -> bool:
        """Whether the data decides how often the inside of this statement runs."""
        is_loop = type(stmt) in (ir.For, ir.While)
        return self.is_data(ir.own_exprs(stmt)) or (is_loop and self.ends_by_data(stmt.body))

    def _block(self, body: Any, is_chosen: bool) -> None:
        for stmt in ir.statements(body):
            self._statement(stmt, is_chosen)
            is_chosen = is_chosen or self.ends_by_data(stmt)

    def _statement(self, stmt: ir.Stmt, is_chosen: bool) -> None:
        exprs, inner = ir.own_exprs(stmt), ir.blocks_of(stmt)
        assigned = {stmt.var} if type(stmt) is ir.Bind else self.storage.written(stmt)
        if inner:
            if has_work(stmt) or ir.has_jump(inner) or assigned & self.variables:
                self._steer(exprs)
            if type(stmt) is ir.For and (ir.has_jump(inner) or self.controls(stmt)):
                self.variables.add(stmt.loop_var)
        else:
            if self.is_data(exprs) or (is_chosen and type(stmt) is not ir.Bind):
                self._from_data |= assigned
            if assigned & self.variables and type(stmt) in (ir.Bind, ir.Store):
                self._steer(exprs)
        choices = [call.args[0] for call in ir.calls(exprs, ops.IF_THEN_ELSE) if self.chooses(call)]
        self._steer(choices)
        for access in ir.accesses(exprs if inner else stmt):
            self._steer(access.extents or [])
            if access.scope == "global" and (is_chosen or choices or self.is_data(access.starts)):
                for axis, start in enumerate(access.starts):
                    if self.is_data(start) or ir.variables(start) & self.variables:
                        self.axes[access.buffer].add(axis)
                        self._steer(start)
        for child in inner:
            self._block(child, is_chosen or self.controls(stmt))

    def _steer(self, root: Any) -> None:
        """Of buffers, only a thread's own are followed."""
        names = ir.variables(root)
        self.variables |= {name for name in names if not ir.is_buffer(name) or ir.scope_of(name) in ir.PRIVATE}
