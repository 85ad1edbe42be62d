"""Expressions that a kernel's helpers build with TVM's own functions, such as `tirx.const` and `tirx.reinterpret`."""

from __future__ import annotations

import sys

from ... import ir
from ..program import moments
from ..program.builder import Builder, active_builder, is_symbol
from ..program.diagnostics import reject

# Kernels annotate such helpers with the name that earlier releases of TVM gave to expressions.
vars(sys.modules["tvm.tirx"]).setdefault("PrimExpr", ir.Expr)

_LET = sys.modules["tvm.tirx"].Let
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
    expr = ir.replace(expr, (ir.Call, ir.LShift, ir.RShift), _translate)
    bound, builder = {let.var for let in ir.find(expr, _LET)}, active_builder.get()
    if not bound or builder is None:
        return expr
    if not all(builder.is_live(name) or is_symbol(name) for name in ir.variables(expr) - bound):
        return expr  # It is to be part of an outer `Let`.
    for call in ir.find(expr, ir.Call):
        if ir.variables(call) & bound:
            moments.cancel(call, parts=False)
    return _once(_without_lets(expr, builder), builder)


def _once(expr: ir.Expr, builder: Builder) -> ir.Expr:
    """Under a name, if evaluating it has an effect."""
    if ir.is_pure(expr):
        return expr
    name = builder.scalar("value", ir.dtype_of(expr))
    builder.emit(ir.bind(name, expr))
    return name


def _without_lets(expr: ir.Expr, builder: Builder) -> ir.Expr:
    if type(expr) is _LET:
        value = _once(_without_lets(expr.value, builder), builder)
        return _without_lets(ir.substitute(expr.body, {expr.var: value}), builder)
    return ir.map_operands(expr, lambda part: _without_lets(part, builder)) if ir.find(expr, _LET) else expr
