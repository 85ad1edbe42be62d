"""IEEE operations with a stated rounding, for devices that round only to the nearest value."""

from __future__ import annotations

from typing import Any

from ... import ir
from ...ir import ops


def without_roundings(body: ir.Stmt, device: Any) -> ir.Stmt:
    """With every `ieee` call in ordinary operations."""

    def value(node: Any) -> Any:
        return to_nearest(ir.map_operands(node, value), device)

    def visit(stmt: ir.Stmt) -> ir.Stmt:
        return ir.map_blocks(ir.map_exprs(stmt, value), lambda child: ir.rewrite(child, visit))

    return ir.rewrite(body, visit) if ir.calls(body, ops.IEEE) else body


def to_nearest(call: Any, device: Any, where: ir.Span | None = None) -> ir.Expr:
    """An `ieee` call in ordinary operations; anything else as it is. `+`, `-` and `*` become a whole `fma`."""
    if ir.op_of(call) is not ops.IEEE:
        return call
    name, rounding, dtype = ir.attrs(call).operation, ir.attrs(call).rounding, ir.dtype_of(call)
    if rounding != "rn":
        raise ir.error(f"{device} has no rounding {rounding!r}", 'use "rn", or run on an NVIDIA GPU', where)
    operands, one = list(call.args), ir.const(1.0, dtype)
    if name == "rsqrt":
        root = ops.MATH["sqrt"](ir.cast(operands[0], "float64"), dtype="float64")
        return ir.cast(ops.MATH["divide"](ir.const(1.0, "float64"), root, dtype="float64"), dtype)
    name, operands = {
        "add": ("fma", [operands[-1], one, operands[0]]),
        "sub": ("fma", [operands[-1], ir.const(-1.0, dtype), operands[0]]),
        "mul": ("fma", [*operands, ir.const(-0.0, dtype)]),
        "div": ("divide", operands),
        "rcp": ("divide", [one, *operands]),
    }.get(name, (name, operands))
    return ops.MATH[name](*operands, dtype=dtype, unfused=True)
