"""What the tracer can prove about integers: the length of a slice, and the sign of an index."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ... import ir
from ...ir.intervals import Interval, ordered

#: A sum of products: each sorted tuple of factors (named by their text) with its coefficient.
Polynomial = dict[tuple[str, ...], int]
_ANY: Interval = (-math.inf, math.inf)
_MOST_TERMS = 64
_MOST_STEPS = 8


class TracedIntegers:
    """The definitions and ranges of the integers of one trace."""

    def __init__(self) -> None:
        self.definitions: dict[ir.Var, ir.Expr] = {}  #: Bindings that read no memory.
        self.ranges: dict[ir.Var, Interval] = {}
        self._polynomials: dict[ir.Var, Polynomial] = {}
        self.negatives: set[ir.Var] = set()  #: The names of what is negative as written.

    def define(self, name: ir.Var, value: ir.Expr) -> None:
        self.definitions[name] = value
        if ir.dtypes.is_integer(ir.dtype_of(name)):
            self.ranges[name] = self.bounds(value)
            self._polynomials[name] = self.polynomial(value)
            if self.is_written_negative(value):
                self.negatives.add(name)

    def is_written_negative(self, expr: ir.Expr) -> bool:
        """Whether every term has a minus sign, as in `-2`, `-i` and `-1 - i`. No variable's range has a say."""
        kind, negative = type(expr), self.is_written_negative
        if kind is ir.IntImm:
            return bool(expr.value < 0)
        if kind is ir.Cast:
            return negative(expr.value)
        if kind is ir.BitwiseNot:  # `~i` is `-1 - i`.
            return not negative(expr.a)
        if kind is ir.Add:
            return negative(expr.a) and negative(expr.b)
        if kind in (ir.Sub, ir.FloorDiv):
            return negative(expr.a) and not negative(expr.b)
        if kind is ir.Mul:
            return negative(expr.a) != negative(expr.b)
        return expr in self.negatives

    def difference(self, a: ir.Expr, b: ir.Expr) -> int | None:
        """`a - b`, if it is a constant."""
        terms = _combine(self.polynomial(a), self.polynomial(b), -1)
        return terms.get((), 0) if set(terms) <= {()} else None

    def reaches(self, expr: ir.Expr, *marks: ir.Expr) -> bool:
        """Whether a value is provably no less than the least of these, as `min(i + 8, n)` is for `i + 4` and `n`."""
        limits = [self.polynomial(mark) for mark in marks]
        gaps = ([_combine(arm, limit, -1) for limit in limits] for arm in self._arms(expr, _MOST_STEPS))
        return all(any(set(gap) <= {()} and gap.get((), 0) >= 0 for gap in each) for each in gaps)

    def _arms(self, expr: ir.Expr, steps: int) -> list[Polynomial]:
        """The values of which an expression is the least."""
        kind = type(expr) if steps else None
        if kind is ir.Var and expr in self.definitions:
            arms = self._arms(self.definitions[expr], steps - 1)
        elif kind is ir.Min:
            arms = self._arms(expr.a, steps - 1) + self._arms(expr.b, steps - 1)
        elif kind is ir.Add:
            arms = [_combine(a, b, 1) for a in self._arms(expr.a, steps - 1) for b in self._arms(expr.b, steps - 1)]
        elif kind is ir.Sub:
            arms = [_combine(a, self.polynomial(expr.b), -1) for a in self._arms(expr.a, steps - 1)]
        else:
            arms = []
        return arms if 1 < len(arms) <= _MOST_STEPS else [self.polynomial(expr)]

    def polynomial(self, expr: ir.Expr) -> Polynomial:
        kind = type(expr)
        if kind is ir.IntImm:
            return {(): expr.value} if expr.value else {}
        if kind is ir.Var:
            return self._polynomials.get(expr, {(f"{expr.name}@{hash(expr)}",): 1})
        if kind is ir.Cast and {ir.dtype_of(expr), ir.dtype_of(expr.value)} <= {"int32", "int64", "uint32", "uint64"}:
            return self.polynomial(expr.value)
        if kind not in (ir.Add, ir.Sub, ir.Mul, ir.FloorDiv):
            return {(ir.show(expr),): 1}
        a, b = self.polynomial(expr.a), self.polynomial(expr.b)
        if len(a) * len(b) > _MOST_TERMS or any(len(term) > 8 for term in (*a, *b)):
            return {(ir.show(expr),): 1}
        if kind is ir.Mul:
            product: Polynomial = {}
            for term, scale in a.items():
                product = _combine(product, {tuple(sorted(term + other)): b[other] for other in b}, scale)
            return product
        if kind is not ir.FloorDiv:
            return _combine(a, b, 1 if kind is ir.Add else -1)
        if set(b) != {()} or b[()] < 0:
            return {(ir.show(expr),): 1}
        rest = sorted((term, scale % b[()]) for term, scale in a.items() if scale % b[()])
        remainder: Polynomial = {(f"{hash(tuple(rest))}//{b[()]}",): 1} if any(term for term, _ in rest) else {}
        return _combine(remainder, {term: scale // b[()] for term, scale in a.items()}, 1)

    def bounds(self, expr: ir.Expr) -> Interval:
        """The least and the greatest value, as far as the ranges of indices tell."""
        kind = type(expr)
        if kind is ir.IntImm:
            return expr.value, expr.value
        if kind is ir.Var:
            return self.ranges.get(expr, _ANY)
        if kind not in (ir.Add, ir.Sub, ir.Mul):
            return _ANY
        low, high = ordered(kind, self.bounds(expr.a), self.bounds(expr.b))
        return (low if abs(low) < 2**63 else -math.inf), (high if abs(high) < 2**63 else math.inf)

    def tabulate(self, expr: ir.Expr, given: Mapping[ir.Var, Any]) -> Any:
        """The values of an expression that depends only on the `given` variables, else None."""
        needed, pending = set(), [expr]
        while pending:
            for name in ir.variables(pending.pop()):
                if name not in given and name not in needed:
                    if name not in self.definitions:
                        return None
                    needed.add(name)
                    pending.append(self.definitions[name])
        tables = dict(given)
        try:
            for name, value in self.definitions.items() if needed else ():
                if name in needed:
                    tables[name] = ir.tabulate(value, tables)
            return ir.tabulate(expr, tables)
        except KeyError:
            return None


def _combine(a: Polynomial, b: Polynomial, scale: int) -> Polynomial:
    total = dict(a)
    for term, coefficient in b.items():
        total[term] = total.get(term, 0) + scale * coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}
