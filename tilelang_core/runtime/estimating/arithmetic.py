"""The instructions that an expression takes, once the device's compiler has unrolled, hoisted and fused."""

from __future__ import annotations

from typing import Any

from ... import ir
from ...ir import dtypes, ops

#: The instructions of a function, and those among them of the special unit: when it is exact, and when it is `fast`.
_FUNCTIONS = {
    ("exp2", "rsqrt"): ((4, 1), (1, 1)),
    ("exp", "exp10", "sqrt"): ((8, 1), (2, 1)),
    ("divide",): ((10, 1), (1.5, 0.5)),
    ("log", "log2", "log10", "log1p", "expm1", "sin", "cos"): ((25, 0), (2, 1)),
    ("tanh",): ((15, 2), (1, 1)),
    ("erf", "sinh", "cosh", "tan", "asin", "acos", "atan", "hypot"): ((26, 1), (26, 1)),
    ("pow", "atan2", "fmod", "asinh", "acosh", "atanh"): ((60, 2), (30, 2)),
    ("floor", "ceil", "trunc", "rint", "round", "popcount", "clz"): ((1, 1), (1, 1)),
    ("abs", "neg"): ((0, 0), (0, 0)),
}
_COSTS = {ops.MATH[name]: costs for names, costs in _FUNCTIONS.items() for name in names}
_DIVISIONS = (ir.Div, ir.Mod, ir.FloorDiv, ir.FloorMod)
_SUMS = (ir.Add, ir.Sub)
_AT_FULL_RATE = (ir.Add, ir.Sub, ir.Mul, ir.Div)


def is_slow(node: Any) -> bool:
    return type(node) not in _AT_FULL_RATE and ir.op_of(node) not in _COSTS


def instructions(node: Any, parent: Any) -> tuple[float, float]:
    """Those of one operator, without its operands, and how many of them are the special unit's."""
    kind, op, dtype = type(node), ir.op_of(node), ir.dtype_of(node)
    is_float = dtypes.is_float(dtype) if dtype not in ("void", "handle") else False
    width = 2 if dtype.endswith("64") else 1
    if op in _COSTS or (kind is ir.Div and is_float):
        issued, special = _COSTS[op or ops.MATH["divide"]][bool(ir.any_attr(node, "fast"))]
        return issued * width**2, special
    if op in (ops.REINTERPRET, ops.CHECKED) or ir.kind_of(node) is ir.Kind.DECLARATION:
        return 0, 0
    if kind is ir.Cast:
        was_float = dtypes.is_float(ir.dtype_of(node.value))
        return float(is_float or was_float), 0.5 * (is_float != was_float)
    if kind in _DIVISIONS:
        divisor = ir.as_int(node.b)
        return (20 * width**2, 1) if divisor is None else (width * (4 if divisor & (divisor - 1) else 1), 0)
    if kind is ir.Mul and type(parent) in _SUMS:
        return 0, 0
    return width, 0
