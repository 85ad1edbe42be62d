"""Index arithmetic in a normal form: a constant plus multiples of atoms, each with known bounds.

Layouts split and join indices by `//`, `%` and `^`. Here those operators cancel as far as the bounds allow, so that
`(thread % 4 * 2 + r * 8) // 8` is `r`, a constant once its loop is unrolled. An `Index` is a mathematical integer;
`Facts` decides which of the program's expressions may be read as one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from . import build, intervals
from . import nodes as n


@dataclass(eq=False, slots=True)
class Atom:
    """A term that does not split further: an expression of the program, or an operator on two indices."""

    kind: Any
    operands: Any
    key: Any
    variables: frozenset[n.Var]
    low: float
    high: float
    multiple: int = 1

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def expr(self, dtype: str) -> n.Expr:
        if self.kind is None:
            return build.cast(self.operands, dtype)
        a, b = self.operands
        kind = self.kind
        if kind in (n.FloorDiv, n.FloorMod) and a.low >= 0 and b.low > 0 and (b.terms or b.const & (b.const - 1)):
            kind = n.Div if kind is n.FloorDiv else n.Mod  # The same value, without the correction for signs.
        return build.binary(kind, a.expr(dtype), b.expr(dtype))


def _compound(kind: type, a: Index, b: Index, low: float, high: float, multiple: int = 1) -> Index:
    key = (kind, a.key, b.key)
    return Index.atom(Atom(kind, (a, b), key, a.variables | b.variables, low, high, multiple))


class Index:
    """`const + sum(factor * atom)`. Operands may be Python integers."""

    __slots__ = ("const", "high", "low", "terms")

    def __init__(self, terms: dict[Atom, int], const: int = 0) -> None:
        self.terms, self.const = terms, const
        low: float = const
        high: float = const
        for atom, factor in terms.items():
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
        self.low, self.high = low, high

    @staticmethod
    def of(value: Index | int) -> Index:
        return value if isinstance(value, Index) else Index({}, int(value))

    @staticmethod
    def atom(atom: Atom) -> Index:
        return Index({}, int(atom.low)) if atom.low == atom.high else Index({atom: 1})

    @property
    def bounds(self) -> intervals.Interval:
        return self.low, self.high

    @property
    def key(self) -> Any:
        return frozenset(self.terms.items()), self.const

    @property
    def variables(self) -> frozenset[n.Var]:
        return frozenset().union(*(atom.variables for atom in self.terms))

    @property
    def value(self) -> int | None:
        """The value, if it is a constant."""
        return None if self.terms else self.const

    @property
    def multiple(self) -> int:
        """A number that always divides this one; 0 for zero."""
        return math.gcd(self.const, *(factor * atom.multiple for atom, factor in self.terms.items()))

    def residue(self, modulus: int) -> Index:
        """A value that equals this one modulo `modulus`, without the remainders that make no difference to that."""
        total = Index({}, self.const)
        for atom, factor in self.terms.items():
            inner = modulus // math.gcd(factor, modulus)
            if atom.kind is n.FloorMod and not atom.operands[1].terms and atom.operands[1].const % inner == 0:
                total += atom.operands[0].residue(inner) * factor
            elif atom.kind is n.Mul:
                total += _expanded(*(operand.residue(inner) for operand in atom.operands)) * factor
            else:
                total += Index({atom: factor})
        terms = {atom: factor % modulus for atom, factor in total.terms.items() if factor * atom.multiple % modulus}
        return Index(terms, total.const % modulus)

    def split(self, variables: Iterable[n.Var]) -> tuple[Index, Index]:
        """The part that depends on these variables, and the rest."""
        chosen = frozenset(variables)
        part = Index({atom: factor for atom, factor in self.terms.items() if atom.variables & chosen})
        return part, self - part

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.const + other) if other else self
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            if total := terms.get(atom, 0) + factor:
                terms[atom] = total
            else:
                del terms[atom]
        return Index(terms, self.const + other.const)

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            if other.terms and self.terms:
                bounds = intervals.ordered(n.Mul, self.bounds, other.bounds)
                return _compound(n.Mul, self, other, *bounds, self.multiple * other.multiple)
            return self * other.const if self.terms else other * self.const
        if other == 1:
            return self
        return Index({atom: factor * other for atom, factor in self.terms.items()} if other else {}, self.const * other)

    __rmul__ = __mul__

    def _divide(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest` such that this is `whole * divisor + rest`, with what divides evenly in `whole`."""
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = Index({atom: factor for atom, factor in self.terms.items() if factor % divisor}, self.const % divisor)
        carry = intervals.floor(rest.low, divisor)
        if math.isinf(carry) or carry != intervals.floor(rest.high, divisor):
            carry = 0
        return Index(whole, self.const // divisor + int(carry)), rest - int(carry) * divisor

    def _low_digit(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A factor `unit` of the divisor such that this is `upper * unit + lower` with `0 <= lower < unit`."""
        for unit in sorted({math.gcd(factor, divisor) for factor in self.terms.values()} - {1}, reverse=True):
            upper, lower = self._divide(unit)
            if lower.low >= 0 and lower.high < unit:
                return unit, upper, lower
        return None

    def _aligned(self, divisor: int) -> tuple[Index, Index] | None:
        """This as `start + small`, where the small part cannot carry the start past a multiple of the divisor."""
        units = {math.gcd(factor * atom.multiple, divisor) for atom, factor in self.terms.items() if atom.multiple > 1}
        for unit in sorted(units - {1}, reverse=True):
            terms = {atom: factor for atom, factor in self.terms.items() if factor * atom.multiple % unit}
            small = Index(terms, self.const % unit)
            if small.low >= 0 and 0 < small.high < unit:
                return self - small, small
        return None

    def _lone(self, kind: type) -> tuple[Index, int] | None:
        """The operands, if this is just one such operator with a constant on its right."""
        if self.const == 0 and len(self.terms) == 1:
            ((atom, factor),) = self.terms.items()
            if factor == 1 and atom.kind is kind and not atom.operands[1].terms:
                return atom.operands[0], atom.operands[1].const
        return None

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self.joined()._divide(divisor)
        if rest.low >= 0 and rest.high < divisor:
            return whole
        if digit := rest._low_digit(divisor):
            return whole + digit[1] // (divisor // digit[0])
        if parts := rest._aligned(divisor):
            return whole + parts[0] // divisor
        if inner := rest._lone(n.FloorDiv):
            return whole + inner[0] // (inner[1] * divisor)
        if (inner := rest._lone(n.FloorMod)) and inner[1] % divisor == 0:
            return whole + inner[0] // divisor % (inner[1] // divisor)
        bounds = intervals.floor(rest.low, divisor), intervals.floor(rest.high, divisor)
        multiple = rest.multiple // divisor if rest.multiple % divisor == 0 else 1
        return whole + _compound(n.FloorDiv, rest, Index.of(divisor), *bounds, multiple)

    def __mod__(self, divisor: int) -> Index:
        if self.multiple % divisor == 0:
            return Index({})
        _, rest = self.joined()._divide(divisor)
        if rest.low >= 0 and rest.high < divisor:
            return rest
        if digit := rest._low_digit(divisor):
            unit, upper, lower = digit
            return upper % (divisor // unit) * unit + lower
        if parts := rest._aligned(divisor):
            return parts[0] % divisor + parts[1]
        if (inner := rest._lone(n.FloorMod)) and inner[1] % divisor == 0:
            return inner[0] % divisor
        multiple = math.gcd(rest.multiple, divisor)
        return _compound(n.FloorMod, rest, Index.of(divisor), 0, divisor - multiple, multiple)

    def __xor__(self, other: Index | int) -> Index:
        other = Index.of(other)
        if not self.terms and not other.terms:
            return Index.of(self.const ^ other.const)
        if self.value == 0 or other.value == 0:
            return self + other
        return _compound(n.BitwiseXor, self, other, *intervals.bitwise(self.bounds, other.bounds))

    __rxor__ = __xor__

    def extreme(self, kind: type, other: Index) -> Index:
        """`Min` or `Max` of two indices."""
        gap = other - self
        if gap.low >= 0 or gap.high <= 0:
            return self if (gap.low >= 0) == (kind is n.Min) else other
        bounds = intervals.ordered(kind, self.bounds, other.bounds)
        return _compound(kind, self, other, *bounds, math.gcd(self.multiple, other.multiple))

    def joined(self) -> Index:
        """With neighbouring digits put back together: `x // 4 % 8 * 4 + x % 4` is `x % 32`."""
        if len(self.terms) < 2:
            return self
        digits = [(atom, digit) for atom in self.terms if (digit := _as_digit(atom))]
        for lower, (base, step, size) in digits:
            for upper, (other, other_step, other_size) in digits:
                factor = self.terms[lower]
                if size and (other_step, self.terms[upper]) == (step * size, factor * size) and other.key == base.key:
                    rest = Index({a: f for a, f in self.terms.items() if a is not lower and a is not upper}, self.const)
                    both = base // step % (size * other_size) if other_size else base // step
                    result = rest + both * factor
                    if len(result.terms) < len(self.terms):
                        return result.joined()
        return self

    def expr(self, dtype: str = "int32") -> n.Expr:
        joined = self.joined()
        total = None
        for atom, factor in sorted(joined.terms.items(), key=lambda term: (term[1] < 0, -abs(term[1]))):
            if total is None and factor < 0:
                total, joined = build.const(joined.const, dtype), Index({})
            term = build.mul(atom.expr(dtype), build.const(abs(factor), dtype))
            total = term if total is None else build.binary(n.Add if factor > 0 else n.Sub, total, term)
        if total is None:
            return build.const(joined.const, dtype)
        return build.binary(n.Add if joined.const > 0 else n.Sub, total, build.const(abs(joined.const), dtype))


def _expanded(a: Index, b: Index) -> Index:
    """A product as a sum of products of atoms."""
    total = a * b.const + (b - b.const) * a.const
    for (left, times), (right, factor) in itertools.product(a.terms.items(), b.terms.items()):
        total += Index({left: 1}) * Index({right: 1}) * (times * factor)
    return total


def _as_digit(atom: Atom) -> tuple[Index, int, int] | None:
    """The atom as `base // step % size`, where a size of 0 means no remainder is taken."""
    if atom.kind not in (n.FloorDiv, n.FloorMod) or atom.operands[1].terms:
        return None
    base, constant = atom.operands[0], atom.operands[1].const
    if atom.kind is n.FloorDiv:
        return base, constant, 0
    return (*(base._lone(n.FloorDiv) or (base, 1)), constant)
