"""Expressions that a kernel's helpers build with TVM's own functions, such as `tirx.const` and `tirx.reinterpret`."""

from __future__ import annotations

import sys

from ... import ir
from ..program.diagnostics import reject

# Kernels annotate such helpers with the name that earlier releases of TVM gave to expressions.
vars(sys.modules["tvm.tirx"]).setdefault("PrimExpr", ir.Expr)

_SAME = {**ir.ops.MATH, "reinterpret": ir.ops.REINTERPRET, "if_then_else": ir.ops.IF_THEN_ELSE}
_SAME |= {"fabs": ir.ops.MATH["abs"], "nearbyint": ir.ops.MATH["rint"]}


def _translate(node: ir.Expr) -> ir.Expr:
    dtype = ir.dtype_of(node)
    if type(node) is not ir.Call:
        wide = f"{'u' * ir.dtypes.is_unsigned(dtype)}int{max(32, ir.dtypes.bits(dtype))}"
        return ir.cast(ir.binary(type(node), ir.cast(node.a, wide), ir.cast(node.b, wide)), dtype)
    family, _, name = str(node.op.name).rpartition(".")
    if family == "tl":
        return node
    if name not in _SAME:
        raise reject(f"TVM's operation `{name}` is not part of the language", "use the functions of T instead")
    if name == "reinterpret" and "float" not in dtype + ir.dtype_of(node.args[0]):
        return ir.cast(node.args[0], dtype)
    return _SAME[name](*node.args, dtype=dtype)


def from_tvm(expr: ir.Expr) -> ir.Expr:
    """The same value in our operations."""
    if ir.dtype_of(expr) not in ir.dtypes.NAMES:
        raise reject(f"a TVM expression of type {ir.dtype_of(expr)} cannot be used", "build it with the functions of T")
    return ir.replace(expr, (ir.Call, ir.LShift, ir.RShift), _translate)
