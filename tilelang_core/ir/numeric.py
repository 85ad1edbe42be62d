"""The arithmetic of the IR on NumPy arrays: the one definition that constant folding and tables share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import scalars as dtypes
from . import nodes as n


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FUNCTIONS: dict[type, Callable[[Any, Any], Any]] = {
    n.Add: np.add, n.Sub: np.subtract, n.Mul: np.multiply, n.Div: _divide, n.Mod: np.fmod,
    n.FloorDiv: np.floor_divide, n.FloorMod: np.mod, n.Min: np.fmin, n.Max: np.fmax,
    n.EQ: np.equal, n.NE: np.not_equal, n.LT: np.less, n.LE: np.less_equal, n.GT: np.greater, n.GE: np.greater_equal,
    n.And: np.logical_and, n.Or: np.logical_or, n.LShift: np.left_shift, n.RShift: np.right_shift,
    n.BitwiseAnd: np.bitwise_and, n.BitwiseOr: np.bitwise_or, n.BitwiseXor: np.bitwise_xor,
}  # fmt: skip


def apply_binary(kind: type, a: Any, b: Any) -> np.ndarray[Any, Any]:
    """A binary operator on two arrays of one dtype."""
    dtype = a.dtype
    with np.errstate(all="ignore"):
        if dtype.kind in "iub" or (dtype.kind == "f" and dtype.itemsize >= 4):
            return np.asarray(_FUNCTIONS[kind](a, b))
        wide = np.float32 if dtypes.is_float(dtype.name) else np.int8
        result = np.asarray(_FUNCTIONS[kind](a.astype(wide), b.astype(wide)))
    return result if kind in n.COMPARISONS else dtypes.convert(result, dtype.name)


def tabulate(node: n.Expr, values: Mapping[n.Var, Any]) -> np.ndarray[Any, Any]:
    """Evaluate operators over arrays of values. Raises `KeyError` on a load, a call or an unknown variable."""
    kind = type(node)
    if kind is n.Var:
        return np.asarray(values[node], dtypes.to_numpy(n.dtype_of(node)))
    if kind in (n.IntImm, n.FloatImm):
        return np.asarray(node.value, dtypes.to_numpy(n.dtype_of(node)))
    if kind in _FUNCTIONS:
        return apply_binary(kind, tabulate(node.a, values), tabulate(node.b, values))
    if kind in (n.Not, n.BitwiseNot):
        return dtypes.convert(~tabulate(node.a, values), n.dtype_of(node))
    if kind is n.Cast:
        return dtypes.convert(tabulate(node.value, values), n.dtype_of(node))
    if kind is n.Select:
        return np.where(*(tabulate(part, values) for part in (node.condition, node.true_value, node.false_value)))
    raise KeyError(kind.__name__)
