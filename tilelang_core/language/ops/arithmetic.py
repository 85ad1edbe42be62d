"""Functions of scalars. Those with a plain Python meaning give Python numbers for Python numbers."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from ... import ir
from .. import dtypes
from ..program.builder import Builder, current, in_kernel, is_symbol
from ..program.diagnostics import check_keywords, describe, named, reject
from ..values import scalars
from ..values.scalars import (
    Value,
    binary,
    call,
    constant,
    convert,
    elementwise,
    is_literal,
    once,
    scalar,
    simplest,
    unify,
)

_TESTS = ("isnan", "isinf", "isfinite")
_ROUNDINGS = ("floor", "ceil", "trunc", "rint", "round")


def _function(name: str, op: str | None = None, **attributes: Any) -> Callable[..., Any]:
    """An elementwise function of floats. Integers become float32, except that rounding leaves them alone."""
    definition = ir.ops.MATH[op or name]

    def apply(*operands: Any) -> Value:
        held = unify(*operands)
        if definition.name in _ROUNDINGS and not ir.dtypes.is_float(held[0].held):
            return held[0]
        held = [scalars.as_float(operand) for operand in held]
        if definition.name in _ROUNDINGS[:3] and type(held[0].expr) is ir.FloatImm and math.isfinite(held[0].value):
            return convert(math.copysign(getattr(math, definition.name)(held[0].value), held[0].value), held[0].held)
        return call(definition, *held, dtype="bool" if name in _TESTS else held[0].held, **attributes)

    def function(*operands: Any, **keywords: Any) -> Any:
        names = (("x1", "x2") if "x2" in keywords else ("x", "y", "z"))[: len(definition.operands)]
        check_keywords(name, keywords, names[len(operands) :])
        operands += tuple(keywords[each] for each in names if each in keywords)
        if len(operands) != len(definition.operands):
            raise reject(f"T.{name} takes {len(definition.operands)} operands, but got {len(operands)}")
        return elementwise(functools.partial(scalars.computed, apply), *operands)

    return named(name, f"The function {definition.name}, as in C.", function)


_PLAIN = (
    "exp exp2 exp10 expm1 log log2 log10 log1p sqrt rsqrt erf sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh floor ceil trunc isnan isinf isfinite atan2 fmod copysign hypot fma"
)
_APPROXIMATE = "exp exp10 log log2 log10 sin cos tan"
#: The functions that differ only in their names.
FUNCTIONS = {
    **{name: _function(name) for name in _PLAIN.split()},
    **{f"__{name}": _function(f"__{name}", name, fast=True) for name in _APPROXIMATE.split()},
    "nearbyint": _function("nearbyint", "rint"),
    "fma2": _function("fma2", "fma"),
    "fast_divide": _function("fast_divide", "divide", fast=True),
}


def round(x: Any, rounding_mode: str = "ties-to-even") -> Any:
    """The nearest integer. Ties go to the even one, or with "ties-away-from-zero" outwards."""
    modes = {"ties-to-even": "rint", "ties-away-from-zero": "round"}
    if rounding_mode not in modes:
        raise reject(f"the rounding mode {describe(rounding_mode)} is unknown", f"use {' or '.join(map(repr, modes))}")
    return _function("round", modes[rounding_mode])(x)


def sigmoid(x: Any) -> Any:
    def apply(operand: Any) -> Value:
        value = scalars.as_float(scalar(operand))
        wide = convert(value, dtypes.promote(value.held, "float32"))
        return convert(1.0 / (1.0 + FUNCTIONS["exp"](-wide)), value.held)

    return elementwise(functools.partial(scalars.computed, apply), x)


def abs(x: Any) -> Any:
    return builtins.abs(x) if is_literal(x) else elementwise(scalars.magnitude, x)


def pow(x: Any, y: Any) -> Any:
    return elementwise(scalars.power, x, y)


def _extreme(kind: type, python: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    if all(isinstance(operand, int) for operand in operands):
        return python(operands)
    return functools.reduce(functools.partial(binary, kind), operands)


def min(a: Any, b: Any, *others: Any) -> Any:
    """The smaller value; a NaN is ignored."""
    return _extreme(ir.Min, builtins.min, (a, b, *others))


def max(a: Any, b: Any, *others: Any) -> Any:
    """The larger value; a NaN is ignored."""
    return _extreme(ir.Max, builtins.max, (a, b, *others))


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    return min(max(dst, min_val), max_val)


def clamp_symmetric(x: Any, limit: Any) -> Any:
    """The value, kept between `-limit` and `limit`."""
    limit = once(limit)
    return clamp(x, -limit, limit)


def infinity(dtype: Any) -> Value:
    """Plus infinity; in a type that has none, its greatest value."""
    held = dtypes.dtype(dtype).held
    return Value(ir.const(ir.dtypes.identity("min", held), held))


def max_value(dtype: Any) -> Value:
    """The greatest finite value."""
    held = dtypes.dtype(dtype).held
    return Value(ir.const(ir.dtypes.limits(held)[1], held))


def min_value(dtype: Any) -> Value:
    """The least finite value."""
    held = dtypes.dtype(dtype).held
    return Value(ir.const(ir.dtypes.limits(held)[0], held))


def _integers(what: str, *operands: Any) -> None:
    for operand in operands:
        if not scalars.is_symbolic(operand) and constant(operand) is None:
            raise reject(f"{what} needs integers, but got {describe(operand)}", "use // rather than / for sizes")
    scalars.check_divisor(operands[-1])


def floordiv(a: Any, b: Any) -> Any:
    _integers("T.floordiv", a, b)
    return a // b


def floormod(a: Any, b: Any) -> Any:
    _integers("T.floormod", a, b)
    return a % b


def ceildiv(lhs: Any, rhs: Any) -> Any:
    """The quotient, rounded up."""
    _integers("T.ceildiv", lhs, rhs)
    lhs, rhs = simplest(lhs), simplest(once(rhs))
    is_unsigned = any(isinstance(each, Value) and ir.dtypes.is_unsigned(each.held) for each in (lhs, rhs))
    is_size = isinstance(rhs, Value) and type(rhs.expr) is ir.Var and is_symbol(rhs.expr)
    if is_unsigned or is_size or (constant(rhs) or 0) > 0:
        return (lhs + (rhs - 1)) // rhs
    return 0 - -lhs // rhs  # With a leading minus sign, an index would count from the end.


def align_up(x: Any, y: Any) -> Any:
    """The least multiple of `y` that is at least `x`."""
    y = once(y)
    return ceildiv(x, y) * y


def _truncated(kind: type, a: Any, b: Any) -> Any:
    _integers("a truncating division", a, b)

    def apply(left: Any, right: Any) -> Value:
        x, y = unify(left, right)
        return Value(ir.binary(kind, x.expr, y.expr), x, y)

    return simplest(elementwise(functools.partial(scalars.computed, apply), a, b))


def truncdiv(a: Any, b: Any) -> Any:
    """The quotient, rounded towards zero."""
    return _truncated(ir.Div, a, b)


def truncmod(a: Any, b: Any) -> Any:
    """The remainder of `truncdiv`."""
    return _truncated(ir.Mod, a, b)


def _counting(name: str) -> Callable[[Any], Any]:
    def apply(operand: Any) -> Value:
        value = scalar(operand)
        if not ir.dtypes.is_integer(value.held):
            raise reject(f"T.{name} needs an integer, but `{value}` is a {value.held}", "use T.reinterpret first")
        width = ir.dtypes.bits(value.held)
        wide = value if width >= 32 else convert(convert(value, f"uint{width}"), "uint32")
        count = call(ir.ops.MATH[name], wide, dtype=wide.held)
        return convert(count - (32 - width) if name == "clz" and width < 32 else count, value.held)

    return lambda x: elementwise(apply, x)


popcount, clz = _counting("popcount"), _counting("clz")


#: Operators as functions. The packed forms work on vectors, as every operator does.
OPERATORS = {
    "shift_left": operator.lshift, "shift_right": operator.rshift, "bitwise_and": operator.and_,
    "bitwise_or": operator.or_, "bitwise_xor": operator.xor, "bitwise_not": operator.invert,
    "add2": operator.add, "sub2": operator.sub, "mul2": operator.mul, "abs2": abs, "max2": max, "min2": min,
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "EQ": operator.eq, "NE": operator.ne,
    "LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge,
}  # fmt: skip


def And(*conditions: Any) -> Any:
    return simplest(functools.reduce(functools.partial(scalars.logical, ir.And), conditions, scalar(True)))


def Or(*conditions: Any) -> Any:
    return simplest(functools.reduce(functools.partial(scalars.logical, ir.Or), conditions, scalar(False)))


def Not(condition: Any) -> Any:
    return simplest(scalars.logical_not(condition))


def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    """One of two values. Only the chosen one is evaluated."""
    return scalars.choose(cond, t, f)


def Select(condition: Any, true_value: Any, false_value: Any) -> Any:
    """One of two values. Both may be evaluated."""
    return scalars.choose(condition, true_value, false_value, lazy=False)


def index_to_coordinates(index: Any, shape: Any) -> list[Any]:
    """The indices of the element at this row-major position."""
    coordinates, index = [], once(index)
    for size in reversed(list(shape)):
        coordinates.append(index % size)
        index = index // size
    return coordinates[::-1]


def assume(cond: Any = None) -> None:
    """State a fact. The launch checks it if it is about the call's sizes and scalars alone."""
    test = scalars.truth(True if cond is None else cond)
    if constant(test) == 0:
        raise reject("T.assume is given a condition that is false", "check the sizes that the kernel was compiled for")
    if constant(test) is not None:
        return
    builder = current("T.assume")
    condition = builder.adopt(test.expr)
    if builder.block.kind == "kernel" and (on_host := _for_the_host(builder, condition)) is not None:
        builder.append(ir.ops.ASSUME.stmt(on_host), builder.stack[-2])
    builder.append(ir.ops.ASSUME.stmt(condition))


def _for_the_host(builder: Builder, condition: ir.Expr) -> ir.Expr | None:
    """A condition that every thread of the kernel reaches, in terms of the call's sizes and scalars if it has such."""
    sources = builder.sources(condition)
    own = set(builder.block.declared)
    if ir.find(sources, (ir.Load, ir.Call)) or ir.calls(builder.block.statements, ir.ops.THREAD_RETURN):
        return None
    if len(sources) > 16 or not (own & ir.variables(sources)) <= builder.bound.keys():
        return None
    for _ in sources:
        condition = ir.substitute(condition, builder.bound)
    return condition


def evaluate(value: Any) -> None:
    """Make an expression a statement."""
    if isinstance(value, Value) and not ir.is_pure(value.expr):
        in_kernel("T.evaluate").emit(ir.evaluate(value.expr))
