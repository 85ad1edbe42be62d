"""What the expressions mean that Python lets no class overload: `and`, `or`, `in`, `a if c else b`, and builtins."""

from __future__ import annotations

import builtins
import copy
import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any

from ... import ir
from ..control.loops import serial
from ..ops.allocation import variable
from ..program.builder import Builder, is_stable
from ..program.diagnostics import describe, reject
from ..values import scalars
from ..values.buffers import Buffer
from ..values.scalars import Value, is_literal, is_symbolic, once, scalar, simplest, truth
from .readings import reading

Thunk = Callable[[], Any]


def _is(a: Any, b: Any) -> Any:
    for value, flag in ((a, b), (b, a)):
        if isinstance(flag, bool) and isinstance(value, Value) and value.held == "bool":
            return simplest(value == flag)
    return a is b or (b is None and isinstance(a, Buffer) and a.is_none)


def _is_late(key: Any) -> bool:
    """Whether it is, or holds, a value that only the running kernel has."""
    return any(map(_is_late, key)) if isinstance(key, tuple) else is_symbolic(key)


def check_key(container: Any, key: Any) -> None:
    """Python finds a value of the kernel in a dict or a set only as the same object, and would take it for absent."""
    is_missed = isinstance(container, dict | set | frozenset) and _is_late(key) and key not in container
    if is_missed and any(isinstance(each, numbers.Number | tuple) for each in container):
        raise reject(
            f"`{key}` is known only when the kernel runs, so Python cannot look it up in a {type(container).__name__}",
            "compare it in an `if`, or put the table in a tensor",
        )


def _in(item: Any, group: Any) -> Any:
    if not is_symbolic(item):
        check_key(group, item)
        return item in group
    item = once(item)
    return functools.reduce(functools.partial(scalars.logical, ir.Or), (item == each for each in group), scalar(False))


def _not(value: Any) -> Any:
    return simplest(scalars.logical_not(value)) if is_symbolic(value) else not value


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt,
    "GtE": operator.ge, "Is": _is, "IsNot": lambda a, b: _not(_is(a, b)), "In": _in,
    "NotIn": lambda a, b: _not(_in(a, b)),
}  # fmt: skip


def _extreme(python: Callable[..., Any], kind: type, *operands: Any, **options: Any) -> Any:
    items = list(operands[0]) if len(operands) == 1 else operands
    if options or not any(map(is_symbolic, items)):
        return python(items, **options)
    return functools.reduce(functools.partial(scalars.binary, kind), items)


def _quantifier(kind: type, conditions: Any) -> Any:
    """`any` or `all`. Python's own conditions end the search as they do in Python."""
    decisive = kind is ir.Or
    found = scalar(not decisive)
    for condition in conditions:
        test = decided(condition)
        if test is decisive:
            return decisive
        found = scalars.logical(kind, found, test)
    return simplest(found)


def _conversion(python: type, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], Value) and type(operands[0].expr) not in (ir.IntImm, ir.FloatImm):
        return truth(operands[0]) if python is bool else scalars.as_python(operands[0], python)
    return python(*operands)


_BUILTINS: dict[int, Callable[..., Any]] = {
    id(builtins.range): serial,
    id(builtins.min): functools.partial(_extreme, builtins.min, ir.Min),
    id(builtins.max): functools.partial(_extreme, builtins.max, ir.Max),
    id(builtins.any): functools.partial(_quantifier, ir.Or),
    id(builtins.all): functools.partial(_quantifier, ir.And),
    **{id(python): functools.partial(_conversion, python) for python in (int, float, bool)},
}


def decided(condition: Any) -> bool | Value:
    """A condition as a Python bool if it is known while tracing."""
    if isinstance(condition, Buffer):
        condition.as_scalar()
    return simplest(truth(condition)) if is_symbolic(condition) else bool(condition)


class Expressions:
    """The part of a frame that evaluates them. An operand that may be skipped comes as a function."""

    builder: Builder

    @staticmethod
    def builtin(function: Any) -> Any:
        return _BUILTINS.get(id(function), function)

    negate = staticmethod(_not)

    def _guarded(self, operand: Thunk) -> tuple[Any, list[ir.Stmt]]:
        """An operand that is not always evaluated, and the statements that it needs first."""
        block = self.builder.open("branch")
        result = operand()
        if not isinstance(result, Value) or is_stable(result.expr):
            return result, self.builder.close(block)
        if result.held not in ir.dtypes.NAMES:
            raise reject(f"`{result}` is not a number", "put it under an `if` statement")
        name = ir.var(self.builder.unique("operand", for_good=False), result.held)
        self.builder.append(ir.bind(name, result.expr))
        statements = self.builder.close(block)
        return (result, []) if len(statements) == 1 else (Value(name), statements)

    def _select(self, condition: Value, then: Thunk, otherwise: Thunk, join: Callable[[Any, Any], Any]) -> Any:
        """`join` of two operands; or, if one needs statements, a branch that stores the chosen one in a variable."""
        (a, before_a), (b, before_b) = self._guarded(then), self._guarded(otherwise)
        if not before_a and not before_b:
            return join(a, b)
        test = self.builder.adopt(condition.expr)
        if not is_symbolic(a) and not is_symbolic(b):
            self.builder.append(ir.if_then(test, before_a, before_b))
            return join(a, b)
        arms = scalars.unify(a, b)
        result = variable("chosen", arms[0].held)
        stores = [ir.store(result.buffer.var, [0], arm.expr) for arm in arms]
        self.builder.append(ir.if_then(test, [before_a, stores[0]], [before_b, stores[1]]))
        return reading(result)

    def choose(self, condition: Any, then: Thunk, otherwise: Thunk) -> Any:
        test = decided(condition)
        if isinstance(test, bool):
            return then() if test else otherwise()
        return self._select(test, then, otherwise, functools.partial(scalars.choose, test))

    def connect(self, is_and: bool, left: Any, *operands: Thunk) -> Any:
        """`and` or `or`, which give one of their operands."""
        for operand in operands:
            if isinstance(left, Value) and left.held != "bool":
                left = once(left)
            test = decided(left) if is_symbolic(left) else bool(left)
            if isinstance(test, Value):
                left = self._either(is_and, scalar(left), test, operand)
            elif test != is_and:
                return left
            else:
                left = operand()
        return left

    def connect_tests(self, is_and: bool, left: Any, *operands: Thunk) -> Any:
        """`and` or `or` as a condition."""
        tests = [lambda operand=operand: decided(operand()) for operand in operands]
        return self.connect(is_and, decided(left) if is_symbolic(left) else left, *tests)

    def _either(self, is_and: bool, left: Value, test: Value, operand: Thunk) -> Any:
        def right() -> Any:
            value = operand()
            if is_symbolic(value) or is_literal(value):
                return value
            if left.held == "bool":
                return decided(value)
            raise reject(f"this chooses between `{left}` and {describe(value)} when the kernel runs", "use a number")

        def join(a: Any, b: Any) -> Any:
            other = a if is_and else b
            condition = scalars.logical(ir.And if is_and else ir.Or, test, other)
            if left.held == scalar(other).held == "bool":
                return simplest(condition)
            chosen = copy.copy(scalars.choose(test, a, b))
            chosen.condition = condition
            return chosen

        def kept() -> Any:
            return (not is_and) if left.held == "bool" else left

        return self._select(test, right, kept, join) if is_and else self._select(test, kept, right, join)

    def compare(self, operators: tuple[str, ...], left: Any, *operands: Thunk) -> Any:
        right = operands[0]()
        if len(operators) == 1:
            return _COMPARISONS[operators[0]](left, right)
        right = once(right)
        first = _COMPARISONS[operators[0]](left, right)
        return self.connect(True, first, lambda: self.compare(operators[1:], right, *operands[1:]))
