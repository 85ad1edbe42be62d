"""The integer arithmetic of a lowered program as Python functions, which take numbers or NumPy arrays alike."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ... import ir
from ...ir import dtypes, ops

#: By the `hash` of each variable. A private array is one variable, and any other buffer a function of an index.
Values = Mapping[int, Any]
#: It raises one of `UNKNOWN` if it needs a value that is not known.
Formula = Callable[[Values], Any]
UNKNOWN = (KeyError, ArithmeticError, ValueError)
#: Stands for whatever is never followed, such as a float.
OPAQUE = 0


def _choose(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b) if type(condition) is np.ndarray else a if condition else b


_OPERATORS: dict[type, Callable[..., Any]] = {
    ir.Add: operator.add, ir.Sub: operator.sub, ir.Mul: operator.mul, ir.Div: operator.floordiv, ir.Mod: operator.mod,
    ir.FloorDiv: operator.floordiv, ir.FloorMod: operator.mod, ir.LShift: operator.lshift, ir.RShift: operator.rshift,
    ir.EQ: operator.eq, ir.NE: operator.ne, ir.LT: operator.lt, ir.LE: operator.le, ir.GT: operator.gt,
    ir.GE: operator.ge, ir.And: operator.and_, ir.Or: operator.or_, ir.BitwiseAnd: operator.and_,
    ir.BitwiseOr: operator.or_, ir.BitwiseXor: operator.xor,
    ir.Min: lambda a, b: _choose(a < b, a, b), ir.Max: lambda a, b: _choose(a > b, a, b),
}  # fmt: skip


def formula(expr: Any) -> Formula:
    """Integers do not wrap: what steers a loop or finds an element seldom does."""
    kind, op = type(expr), ir.op_of(expr)
    if (constant := 0 if op is ops.CLUSTER_RANK else ir.as_int(expr)) is not None:
        return lambda _: constant
    if kind is ir.Var:
        return operator.itemgetter(hash(expr))
    if dtypes.is_float(ir.dtype_of(expr)):
        return operator.itemgetter(OPAQUE)
    if kind is ir.Load:
        return element(expr.source, expr.indices[-1] if expr.indices else 0)
    if kind in _OPERATORS:
        apply, a, b = _OPERATORS[kind], formula(expr.a), formula(expr.b)
        return lambda values: apply(a(values), b(values))
    if kind is ir.Select or op is ops.IF_THEN_ELSE:
        condition, a, b = map(formula, ir.operands(expr))
        return lambda values: _choose(condition(values), a(values), b(values))
    if kind in (ir.Not, ir.BitwiseNot):
        a = formula(expr.a)
        return (lambda values: a(values) == 0) if kind is ir.Not else lambda values: ~a(values)
    if kind is ir.Cast or op in (ops.CHECKED, ops.SHUFFLE):
        a = formula(ir.operands(expr)[0])
        return lambda values: a(values) + 0
    return operator.itemgetter(OPAQUE)


def element(buffer: ir.Buffer, index: Any) -> Formula:
    key = hash(buffer)
    if ir.scope_of(buffer) in ir.PRIVATE:
        return operator.itemgetter(key)
    place = formula(index)
    return lambda values: values[key](place(values))


def value_of(compute: Formula, values: Values, otherwise: Any = None) -> Any:
    try:
        return compute(values)
    except UNKNOWN:
        return otherwise


def names_in(root: Any) -> frozenset[int]:
    return frozenset(map(hash, ir.variables(root)))


def _noise(index: Any) -> Any:
    return (index * 2654435761 >> 11) % 4093


class Guesses(dict[int, Any]):
    """Values that always give an answer: a variable is what it was last defined as, and unknown data is noise."""

    def __init__(self, known: Values, definitions: Mapping[int, Formula], memories: frozenset[int]) -> None:
        super().__init__(known)
        self._definitions, self._memories = definitions, memories
        self.is_guess = False

    def __missing__(self, key: int) -> Any:
        self[key] = _noise if key in self._memories else 0  # A definition that uses itself starts from this.
        if key in self._definitions:
            self[key] = value_of(self._definitions[key], self, 0)
        else:
            self.is_guess |= key in self._memories or key == OPAQUE
        return self[key]
