"""What is known about integers at a point of the program, and rewriting with that knowledge.

Only indices, bounds and guards are ever given to `Facts`. Even there an expression that could wrap is left whole:
its bounds must fit its dtype, or be unknown only because they depend on run-time sizes, which the launch keeps
small enough.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tvm_ffi

from .. import scalars as dtypes
from . import build, intervals, ops, traverse
from . import nodes as n
from .affine import Atom, Index
from .registry import Kind, kind_of, op_of
from .structure import Kernel, ThreadGroup

_INDEX_TYPES = ("int32", "int64")
_RECENT_FACTS = 24


class Facts:
    """The ranges of variables, and the inequalities that hold here."""

    def __init__(self, sizes: Iterable[n.Var] = (), multiples: Mapping[str, int] | None = None) -> None:
        self._values: dict[n.Var, Index] = {}
        self._nonnegative: tuple[Index, ...] = ()
        self._thread: n.Var | None = None
        #: The threads that run this code, as (first, count).
        self.group = (0, 1)
        for size in sizes:
            self.declare(size, 0, math.inf, (multiples or {}).get(size.name, 1))

    def declare(self, name: n.Var, low: float, high: float, multiple: int = 1) -> Index:
        """Give a variable its range, `high` included."""
        atom = Atom(None, name, hash(name), frozenset((name,)), low, high, multiple)
        index = self._values[name] = Index.atom(atom)
        return index

    def define(self, name: n.Var, value: Index) -> None:
        """Read a variable as this value."""
        self._values[name] = value

    def counter(self, name: str, extent: int) -> tuple[n.Var, Index]:
        """A new loop variable."""
        variable = build.var(name)
        return variable, self.declare(variable, 0, extent - 1)

    @property
    def thread(self) -> Index:
        """The thread's number within its group."""
        return self._values[self._thread] - self.group[0]

    def index(self, node: Any) -> Index:
        """An integer expression, modulo the range of its dtype."""
        kind = type(node)
        if kind is n.IntImm:
            return Index({}, node.value)
        if kind is n.Var and (known := self._values.get(node)) is not None:
            return known
        dtype = n.dtype_of(node)
        if dtype in _INDEX_TYPES:
            if kind is n.Add:
                return self.index(node.a) + self.index(node.b)
            if kind is n.Sub:
                return self.index(node.a) - self.index(node.b)
            if kind is n.Mul:
                return self.index(node.a) * self.index(node.b)
            if kind in (n.Min, n.Max):
                return self._extreme(kind, self.exact(node.a), self.exact(node.b))
            if kind in n.BINARY and (result := self._digits(kind, node)) is not None:
                return result
            if kind is n.Cast and (n.dtype_of(node.value), dtype) == _INDEX_TYPES:
                return self.exact(node.value)
        return self._whole(node, *self._range(node, dtype))

    def exact(self, node: Any) -> Index:
        """An integer expression with its true value."""
        index = self.index(node)
        if type(node) in (n.Var, n.IntImm):
            return index
        low, high = dtypes.limits(n.dtype_of(node))
        finite = [(atom, factor) for atom, factor in index.terms.items() if not math.isinf(atom.high - atom.low)]
        bounded = index if len(finite) == len(index.terms) else Index(dict(finite), index.const)
        modest = bounded is index or high > 2**32 or max(map(abs, index.terms.values())) < intervals.HASH_IN_AN_INDEX
        if modest and low <= bounded.low and bounded.high <= high:
            return index
        return self._whole(node, low, high, math.gcd(index.multiple, 2**30))

    def _extreme(self, kind: type, a: Index, b: Index) -> Index:
        """A clamp falls away under the test that makes it idle, as in `X[min(i, n - 1)] if i < n else 0`."""
        for low, high in ((a, b), (b, a)) if self._nonnegative else ():
            if self.nonnegative(high - low):
                return low if kind is n.Min else high
        return a.extreme(kind, b)

    def _digits(self, kind: type, node: Any) -> Index | None:
        right = self.index(node.b)
        constant = right.value
        if kind is n.BitwiseXor:
            left = self.exact(node.a)
            return left ^ right if min(left.low, right.low) >= 0 and max(left.high, right.high) < 2**30 else None
        if constant is None or constant < 0:
            return None
        if kind is n.LShift:
            return self.index(node.a) * 2**constant if constant < 31 else None
        if kind is n.RShift:
            return self.exact(node.a) // 2**constant if constant < 31 else None
        if kind is n.BitwiseAnd:
            return self.exact(node.a) % (constant + 1) if constant & (constant + 1) == 0 else None
        left = self.exact(node.a)
        if constant and (kind is n.FloorDiv or (kind is n.Div and left.low >= 0)):
            return left // constant
        if constant and (kind is n.FloorMod or (kind is n.Mod and left.low >= 0)):
            return left % constant
        return None

    def _range(self, node: Any, dtype: str) -> tuple[float, float, int]:
        """The bounds and a divisor of an expression that stays whole."""
        low, high = dtypes.limits(dtype)
        if values := [self.exact(arm) for arm in intervals.arms(node)]:
            least, most = min(value.low for value in values), max(value.high for value in values)
            if low <= least and most <= high:
                return least, most, math.gcd(*(value.multiple for value in values)) or 1
        elif type(node) in (n.FloorMod, n.Mod, n.FloorDiv, n.Div, n.BitwiseAnd):
            left, right = self.exact(node.a).bounds, self.exact(node.b).bounds
            low, high = intervals.binary(type(node), left, right, coarse=True) or (low, high)
        return low, high, 1

    def _whole(self, node: Any, low: float, high: float, multiple: int = 1) -> Index:
        used = traverse.find(node, n.Var)
        key = (tvm_ffi.structural_hash(node), *map(hash, used))
        if defined := {name: self._values[name] for name in used if self.is_defined(name)}:
            node = traverse.substitute(node, {name: value.expr(n.dtype_of(name)) for name, value in defined.items()})
            key, used = (*key, *(value.key for value in defined.values())), traverse.find(node, n.Var)
        return Index({Atom(None, node, key, frozenset(used), low, high, multiple): 1})

    def is_defined(self, name: n.Var) -> bool:
        """Whether a variable is read as something other than itself."""
        value = self._values.get(name)
        if value is None:
            return False
        terms = [(atom.key, factor) for atom, factor in value.terms.items()]
        return value.const != 0 or terms != [(hash(name), 1)]

    def simplify(self, node: Any) -> n.Expr:
        """An index in its normal form."""
        dtype = n.dtype_of(node)
        return self.index(node).expr(dtype) if dtype in _INDEX_TYPES else self._whole(node, 0, 1).expr(dtype)

    def nonnegative(self, value: Index) -> bool:
        """Whether `value >= 0` can be proved."""
        if value.low >= 0:
            return True
        for fact in self._nonnegative:
            for atom, factor in fact.terms.items():
                times = value.terms.get(atom, 0) // factor
                if times > 0 and (value - fact * times).low >= 0:
                    return True
        return (undivided := _undivided(value)) is not None and self.nonnegative(undivided)

    def margin(self, condition: Any) -> Index | None:
        """For an ordering of integers, a value that is at least 0 exactly when it holds."""
        kind = type(condition)
        if kind not in (n.LT, n.LE, n.GT, n.GE) or n.dtype_of(condition.a) not in _INDEX_TYPES:
            return None
        gap = self.exact(condition.b) - self.exact(condition.a)
        return (gap if kind in (n.LT, n.LE) else gap * -1) - int(kind in (n.LT, n.GT))

    def decide(self, condition: Any) -> n.Expr:
        """A condition without the comparisons whose outcome is known."""
        kind = type(condition)
        if kind in (n.And, n.Or):
            return build.binary(kind, self.decide(condition.a), self.decide(condition.b))
        if kind is n.Not:
            return build.negate(self.decide(condition.a))
        if (margin := self.margin(condition)) is not None:
            if (holds := self.nonnegative(margin)) or self.nonnegative(-1 - margin):
                return build.expr(holds)
        elif kind in (n.EQ, n.NE) and n.dtype_of(condition.a) in _INDEX_TYPES:
            gap = self.exact(condition.b) - self.exact(condition.a)
            if gap.value == 0 or gap.low > 0 or gap.high < 0:
                return build.expr((gap.value == 0) == (kind is n.EQ))
        return condition

    def _with(self, fact: Index) -> Facts:
        if fact.low >= 0 or any(map(n.is_buffer, fact.variables)):  # What a load gave may change.
            return self
        fact -= fact.const % ((fact - fact.const).multiple or 1)  # `7 - 4 * i >= 0` means `4 - 4 * i >= 0`.
        facts = copy.copy(self)
        facts._nonnegative = (fact, *self._nonnegative[:_RECENT_FACTS])
        return facts if (undivided := _undivided(fact)) is None else facts._with(undivided)

    def given(self, condition: Any, holds: bool = True) -> Facts:
        """These facts and one more."""
        kind = type(condition)
        if kind is (n.And if holds else n.Or):
            return self.given(condition.a, holds).given(condition.b, holds)
        if kind is n.Not:
            return self.given(condition.a, not holds)
        if holds and kind is n.EQ and type(condition.a) is n.FloorMod and n.as_int(condition.b) == 0:
            name, divisor = condition.a.a, n.as_int(condition.a.b)
            if type(name) is n.Var and divisor and divisor > 0 and not self.is_defined(name):
                facts, old = copy.copy(self), self.index(name)
                facts._values = dict(self._values)
                facts.declare(name, old.low, old.high, math.lcm(old.multiple, divisor))
                return facts
        margin = self.margin(condition)
        return self if margin is None else self._with(margin if holds else -1 - margin)

    def _counting(self, name: n.Var, extent: Any) -> Facts:
        count = self.exact(extent)
        index = self.declare(name, 0, max(count.high - 1, 0))
        return self._with(count - 1 - index) if count.terms else self

    def inside(self, stmt: n.Stmt) -> Facts:
        """The facts within a loop, kernel or thread group."""
        if type(stmt) is n.For:
            return self._counting(stmt.loop_var, stmt.extent)
        if kernel := Kernel.of(stmt):
            return self.in_kernel(kernel)
        return self._in_group(group.first, group.count) if (group := ThreadGroup.of(stmt)) else self

    def in_kernel(self, kernel: Kernel) -> Facts:
        facts = copy.copy(self)
        facts._thread = kernel.thread
        for block, size in zip(kernel.blocks, kernel.grid, strict=True):
            facts = facts._counting(block, build.expr(size))
        return facts._in_group(0, kernel.threads)

    def _in_group(self, first: int, count: int) -> Facts:
        facts = copy.copy(self)
        facts._values, facts.group = dict(self._values), (first, count)
        facts.declare(self._thread, first, first + count - 1)
        return facts

    def after(self, stmt: n.Stmt) -> Facts:
        """The facts for the rest of the block."""
        if type(stmt) is n.Bind and n.dtype_of(stmt.var) in _INDEX_TYPES:
            value = self.exact(stmt.value)
            name = self.declare(stmt.var, value.low, value.high, value.multiple or 1)
            for fact in self._nonnegative:  # An upper bound of the value is one of its name.
                if value.terms and all(fact.terms.get(atom) == -factor for atom, factor in value.terms.items()):
                    return self._with(fact + value - name)
        return self.given(stmt.value.args[0]) if op_of(stmt) is ops.ASSUME else self


def _undivided(value: Index) -> Index | None:
    """For `a // d + b`, the value `a + d * b`, which is negative exactly when that is."""
    for atom, factor in value.terms.items():
        if atom.kind is n.FloorDiv and factor == 1 and math.isinf(atom.high):
            dividend, divisor = atom.operands
            return dividend + (value - Index({atom: 1})) * divisor.const
    return None


def descend(stmt: n.Stmt, facts: Facts, visit: Callable[[n.Stmt, Facts], build.Body]) -> n.Stmt:
    """`map_blocks`, giving `visit` the facts that hold at each statement directly inside."""
    if type(stmt) is n.IfThenElse:
        arms = iter((True, False))
        return traverse.map_blocks(stmt, lambda arm: visit(arm, facts.given(stmt.condition, next(arms))))
    here = facts.inside(stmt)

    def step(child: n.Stmt) -> build.Body:
        nonlocal here
        result = visit(child, here)
        here = here.after(child)
        return result

    return traverse.map_blocks(stmt, step)


def rewrite_knowing(body: build.Body, facts: Facts, rule: Callable[[n.Stmt, Facts], build.Body]) -> n.Stmt:
    """`rewrite`, giving `rule` the facts that hold at each statement."""

    def visit(stmt: n.Stmt, here: Facts) -> build.Body:
        result = None if type(stmt) is n.SeqStmt else rule(stmt, here)
        return descend(stmt, here, visit) if result is None else result

    root = build.seq(body)
    with build.at(root.span):
        return build.seq(visit(root, facts))


def is_pure(node: Any) -> bool:
    """Whether evaluating an expression has no effect and involves no other thread. It may load."""
    return all(kind_of(call) is Kind.PURE for call in traverse.find(node, n.Call))


def divisions(node: Any) -> list[n.Expr]:
    """The divisions and remainders in it."""
    return traverse.find(node, (n.FloorDiv, n.FloorMod, n.Div, n.Mod))


def slow_divisions(node: Any) -> list[n.Expr]:
    """The divisions and remainders of indices in it that are no shift or mask."""
    found = divisions(node)
    return [each for each in found if n.dtype_of(each) in _INDEX_TYPES and (n.as_int(each.b) or 0).bit_count() != 1]


def is_arithmetic(node: Any) -> bool:
    """Whether an expression gives the same value wherever it is evaluated."""
    return is_pure(node) and not traverse.find(node, (n.Load, n.Region))
