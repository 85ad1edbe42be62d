"""Symbolic scalars and their arithmetic, with the language's promotion rules."""

from __future__ import annotations

import copy
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import ir
from .. import dtypes
from ..program import limits, moments
from ..program.builder import current
from ..program.diagnostics import describe, reject
from . import literals
from .foreign import from_tvm

_LITERALS = (int, float, np.integer, np.floating, np.bool_)
_BITWISE = {ir.BitwiseAnd: ir.And, ir.BitwiseOr: ir.Or, ir.BitwiseXor: ir.NE}
_MIRRORED = {ir.LT: ir.GT, ir.LE: ir.GE, ir.GT: ir.LT, ir.GE: ir.LE, ir.EQ: ir.EQ, ir.NE: ir.NE}


def _operator(kind: type, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> Any:
        if kind in (ir.EQ, ir.NE) and (other is None or isinstance(other, str | type)):
            return NotImplemented
        return binary(kind, other, self) if reflected else binary(kind, self, other)

    return apply


class Operand:
    """Python's operators, for scalars and for anything that applies them lane by lane."""

    __array_ufunc__ = None  # A NumPy scalar on the left leaves the operator to us.

    __add__, __radd__ = _operator(ir.Add), _operator(ir.Add, True)
    __sub__, __rsub__ = _operator(ir.Sub), _operator(ir.Sub, True)
    __mul__, __rmul__ = _operator(ir.Mul), _operator(ir.Mul, True)
    __truediv__, __rtruediv__ = _operator(ir.Div), _operator(ir.Div, True)
    __floordiv__, __rfloordiv__ = _operator(ir.FloorDiv), _operator(ir.FloorDiv, True)
    __mod__, __rmod__ = _operator(ir.FloorMod), _operator(ir.FloorMod, True)
    __and__, __rand__ = _operator(ir.BitwiseAnd), _operator(ir.BitwiseAnd, True)
    __or__, __ror__ = _operator(ir.BitwiseOr), _operator(ir.BitwiseOr, True)
    __xor__, __rxor__ = _operator(ir.BitwiseXor), _operator(ir.BitwiseXor, True)
    __lshift__, __rlshift__ = _operator(ir.LShift), _operator(ir.LShift, True)
    __rshift__, __rrshift__ = _operator(ir.RShift), _operator(ir.RShift, True)
    __lt__, __le__, __gt__, __ge__ = _operator(ir.LT), _operator(ir.LE), _operator(ir.GT), _operator(ir.GE)
    __eq__, __ne__ = _operator(ir.EQ), _operator(ir.NE)

    def lanewise(self, function: Callable[..., Any], *operands: Any) -> Any:
        raise NotImplementedError

    def astype(self, dtype: Any) -> Any:
        return cast(self, dtype)

    def __neg__(self) -> Any:
        return elementwise(functools.partial(computed, _negative), self)

    def __pos__(self) -> Any:
        return self

    def __invert__(self) -> Any:
        return elementwise(functools.partial(computed, _invert), self)

    def __abs__(self) -> Any:
        return elementwise(magnitude, self)

    def __round__(self) -> Any:
        return elementwise(functools.partial(_whole, "rint"), self)

    def __floor__(self) -> Any:
        return elementwise(functools.partial(_whole, "floor"), self)

    def __ceil__(self) -> Any:
        return elementwise(functools.partial(_whole, "ceil"), self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        a, b = once(self), once(other)
        return a // b, a % b

    def __pow__(self, other: Any) -> Any:
        return elementwise(power, self, other)

    def __rpow__(self, other: Any) -> Any:
        return elementwise(power, other, self)

    def __hash__(self) -> int:
        return id(self)


class Untyped(NamedTuple):
    """What is known of a value whose width comes from Python's numbers alone, and so yields to a wider type."""

    numbers: frozenset[literals.Number]
    widened: Callable[[], Value]  #: The same computation in 64 bits.
    is_whole: bool = False  #: It is a float that comes from a power of integers, whose every digit may be wanted.


class Value(Operand):
    """A scalar of the kernel. `depth` and `size` measure its expression, so that runaway ones are refused early."""

    untyped: Untyped | None = None
    condition: Value | None = None  #: Its truth, where that is simpler than a comparison with zero.

    def __init__(self, expr: ir.Expr, *parts: Any) -> None:
        self.expr = expr
        moments.note(expr)
        self.held = ir.dtype_of(expr)
        #: The type by the rules of promotion. It is narrower than `held` only where a shift widened the operands.
        self.nominal = self.held
        self.depth = self.size = 1
        for part in parts:
            if isinstance(part, Value):
                self.depth, self.size = max(self.depth, part.depth + 1), self.size + part.size
        if self.depth > limits.EXPRESSION_DEPTH or self.size > limits.EXPRESSION_SIZE:
            raise reject(
                f"this expression is too large: {self.size} operations, {self.depth} deep "
                f"(the limits are {limits.EXPRESSION_SIZE} and {limits.EXPRESSION_DEPTH})",
                "give parts of it names inside the kernel, or accumulate in a loop",
            )

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self.nominal)

    @property
    def name(self) -> str:
        return str(self)

    def held_in(self, name: ir.Var, is_stable: bool) -> Value:
        """This value once it is bound to a name. It `is_stable` if evaluating it again would give the same."""
        named = Value(name)
        named.nominal, named.untyped = self.nominal, self.untyped
        if self.condition is not None and is_stable:
            named.condition = self.condition
        return named

    def __tvm_ffi_object__(self) -> ir.Expr:
        return ir.cast(self.expr, self.nominal)

    @property
    def value(self) -> Any:
        """The Python number of a constant."""
        if type(self.expr) not in (ir.IntImm, ir.FloatImm):
            raise reject(
                f"`{self}` is known only when the kernel runs, but Python needs its value now",
                "use T.cast, T.min, T.max or T.if_then_else; put `if` and `for` in the kernel itself or in a @T.macro",
            )
        is_rounded = self.untyped is not None and self.held == "float32"
        return (convert(self, "float64") if is_rounded else self).expr.value

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __index__(self) -> int:
        if ir.dtypes.is_float(self.held):
            raise reject(f"`{self}` is a {self.held}, where an integer is needed", "convert it with T.cast")
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return ir.show(self.expr)


def is_literal(value: Any) -> bool:
    return isinstance(value, _LITERALS)


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Operand | ir.Expr)


def simplest(value: Any) -> Any:
    """An int32 or bool constant as Python's own; anything else as it is."""
    if isinstance(value, Value) and type(value.expr) is ir.IntImm and value.held in ("int32", "bool"):
        return bool(value.expr.value) if value.held == "bool" else int(value.expr.value)
    return value


def constant(value: Any) -> int | None:
    """The Python integer for an integer known while tracing, else None."""
    if isinstance(value, Value):
        return ir.as_int(value.expr)
    if isinstance(value, ir.Expr):
        return ir.as_int(value)
    return int(value) if isinstance(value, numbers.Integral) else None


def scalar(value: Any, like: str | None = None) -> Value:
    """A scalar or a Python number as a `Value`. A number keeps all its digits where the type `like` has room."""
    if isinstance(value, Value):
        return value
    if isinstance(value, ir.Expr):
        return Value(from_tvm(value))
    if not is_literal(value):
        if hasattr(value, "as_scalar"):
            return value.as_scalar()
        if hasattr(value, "asobject"):  # What `==` and `!=` give on TVM's own expressions.
            return scalar(value.asobject())
        raise reject(f"expected a number or a scalar of the kernel, but got {describe(value)}", _scalar_fix(value))
    number = literals.plain(value)
    is_like = like == "float64" if isinstance(number, float) else like == "uint32" and number >= 0
    made = Value(ir.const(number, literals.type_of(number, str(like) if is_like else "bool")))
    if made.held in ("int32", "int64", "float32"):
        wide = "float64" if made.held == "float32" else "int64"
        made.untyped = Untyped(frozenset([number]), lambda: Value(ir.const(number, wide)))
    return made


def _numbers(operands: Any) -> list[literals.Number]:
    """The Python numbers among operands, and within those that are untyped."""
    plain = [literals.plain(operand) for operand in operands if is_literal(operand)]
    return plain + [n for each in operands if isinstance(each, Value) and each.untyped for n in each.untyped.numbers]


def _is_whole(value: Any) -> bool:
    return isinstance(value, Value) and value.untyped is not None and value.untyped.is_whole


def _is_typed_float(value: Any) -> bool:
    return isinstance(value, Value) and value.untyped is None and ir.dtypes.is_float(value.held)


def untyped(value: Value, widen: Callable[[], Value], *operands: Any, is_whole: bool = False) -> Value:
    """A value that `widen` computes again, as of now, if it meets a type of 64 bits."""
    moment = moments.now()

    @functools.cache
    def widened() -> Value:
        with moments.as_of(moment):
            return widen()

    made = Value(value.expr) if type(value) is not Value else copy.copy(value)
    made.untyped = Untyped(frozenset(_numbers(operands)), widened, is_whole or any(map(_is_whole, operands)))
    return made


def computed(function: Callable[..., Value], *operands: Any) -> Value:
    """`function(*operands)`, which is untyped if no operand of its kind has a type."""
    operands = tuple(operand if is_literal(operand) else scalar(operand) for operand in operands)
    result = function(*operands)
    typed = [operand.held for operand in operands if not is_literal(operand) and operand.untyped is None]
    if result.held == "float32" and not any(map(ir.dtypes.is_float, typed)):
        wide = "float64"
    elif result.held in ("int32", "int64") and not typed:
        wide = "int64"
    else:
        return result

    def widen() -> Value:
        return function(*(convert(operand, wide) for operand in operands))

    return scalar(widen().value) if type(result.expr) is ir.IntImm else untyped(result, widen, *operands)


def _scalar_fix(value: Any) -> str:
    if type(value).__module__.startswith(("torch", "numpy")):
        return "pass the tensor as a parameter of the kernel, or take a Python number from it with .item()"
    return "an operation that gives no value cannot be used as one" if value is None else "pass one number"


def index(value: Any, what: str = "an index") -> Value:
    """An integer as int32 or int64."""
    held = scalar(value)
    if held.held in ("int32", "int64"):
        return held
    if ir.dtypes.is_float(held.held):
        raise reject(f"{what} must be an integer, but `{held}` is a {held.held}", "use // or T.cast(value, T.int32)")
    is_long = held.held == "uint64" or (held.held == "uint32" and (constant(held) or 0) >= 2**31)
    return convert(held, "int64" if is_long else "int32")


def static_int(value: Any, what: str, least: int | None = None) -> int:
    """An integer that must be known while tracing."""
    known = constant(value)
    if known is None:
        raise reject(f"{what} must be a compile-time integer, but is {describe(value)}", "use a Python int or T.const")
    if least is not None and known < least:
        raise reject(f"{what} must be at least {least}, but is {known}")
    return known


def truth(value: Any) -> Value:
    held = scalar(value)
    if held.condition is not None:
        return held.condition
    return held if held.held == "bool" else binary(ir.NE, held, 0)


def convert(value: Any, held: str) -> Value:
    """One scalar in one of the IR's types."""
    if is_literal(value) and ir.dtypes.is_float(held):
        return Value(ir.const(value, held))
    if isinstance(value, float | np.floating):
        return Value(ir.const(value != 0, held) if held == "bool" else ir.cast(ir.const(value, "float64"), held))
    if isinstance(value, int) and held != "bool" and -(2**63) <= value < 2**64:
        return Value(ir.const(value, held))
    if isinstance(value, Value) and value.untyped and _is_outgrown(value, held):
        value = value.untyped.widened()
    if isinstance(value, Value) and value.held == held:
        return value if value.nominal == held and value.untyped is None else Value(value.expr, value)
    source = scalar(value)
    if source.held == "handle":
        raise reject("an address from T.access_ptr cannot be converted", "pass it straight to T.call_extern")
    return truth(source) if held == "bool" else Value(ir.cast(source.expr, held), source)


def _is_outgrown(value: Value, held: str) -> bool:
    """Whether an untyped value would lose something that the type `held` has room for."""
    if value.held != "float32":
        return value.held == "int32" and ir.dtypes.bits(held) == 64
    is_long = _is_whole(value) or any(map(literals.is_long_integer, _numbers([value])))
    return held == "float64" or (ir.dtypes.is_integer(held) and is_long)


def cast(value: Any, dtype: Any) -> Any:
    held = dtypes.dtype(dtype).held
    return elementwise(lambda lane: convert(lane, held), value)


def elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function of scalars, lane by lane if an operand is a vector."""
    for operand in operands:
        if isinstance(operand, Operand) and not isinstance(operand, Value):
            return operand.lanewise(function, *operands)
    return function(*operands)


def unify(*operands: Any) -> list[Value]:
    """Scalars in their common type."""
    given = [operand if is_literal(operand) else scalar(operand) for operand in operands]
    common = "bool"
    for value in (each for each in given if isinstance(each, Value)):
        if value.held in ("handle", "void"):
            raise reject(f"`{value}` is not a number", "pass an address straight to T.call_extern")
        common = dtypes.promote(common, value.held)
    common = literals.common_type(common, _numbers(given))
    return [convert(value, common) for value in given]


def binary(kind: type, a: Any, b: Any) -> Any:
    def apply(left: Any, right: Any) -> Value:
        left, right = (each if is_literal(each) else scalar(each) for each in (left, right))
        if kind in (ir.LShift, ir.RShift):
            result = computed(lambda shifted: _shift(kind, scalar(shifted), scalar(right)), left)
        else:
            result = computed(functools.partial(_binary, kind), left, right)
        if result.held in ("int32", "uint32") and isinstance(left, Value) and isinstance(right, Value):
            nominal = dtypes.promote(left.nominal, right.nominal)
            result.nominal = nominal if nominal in ("int8", "uint8", "int16", "uint16") else result.held
        return result

    return elementwise(apply, a, b)


def _compared(kind: type, value: Value, number: literals.Number) -> Value:
    """An integer against a finite number, exactly."""
    whole = math.ceil(number) if kind in (ir.LT, ir.GE) else math.floor(number)
    if kind in (ir.EQ, ir.NE) and whole != number:
        return scalar(kind is ir.NE)
    if not literals.fits(whole, "uint64" if value.held == "uint64" else "int64"):
        return scalar(kind is ir.NE or kind in ((ir.LT, ir.LE) if whole > 0 else (ir.GT, ir.GE)))
    a, b = unify(value, whole)
    return Value(ir.binary(kind, a.expr, b.expr), a, b)


def _unified_for(kind: type, left: Any, right: Any) -> list[Value]:
    unsigned = [each.held for each in (left, right) if isinstance(each, Value) and each.held in ("uint32", "uint64")]
    negative = [n for n in _numbers([left, right]) if isinstance(n, int) and n < 0] if unsigned else []
    if negative and kind in _BITWISE and min(negative) >= -(2**31):  # A mask such as ~15 is meant as bits.
        left, right = (convert(each, unsigned[0]) if _numbers([each]) else each for each in (left, right))
    a, b = unify(left, right)
    if negative and a.held == "uint64" and kind not in (ir.Add, ir.Sub, ir.Mul, *_BITWISE):
        raise reject(f"no type holds both {negative[0]} and a uint64", "cast the uint64 to T.int64")
    return [a, b]


def _binary(kind: type, left: Any, right: Any) -> Value:
    for test, value, number in ((kind, left, right), (_MIRRORED.get(kind, kind), right, left)):
        is_exact = kind in _MIRRORED and isinstance(value, Value) and is_literal(number) and abs(number) < math.inf
        if is_exact and value.held in ir.dtypes.NAMES and ir.dtypes.is_integer(value.held):
            return _compared(test, value, literals.plain(number))
    if kind in _MIRRORED and not any(map(_is_typed_float, (left, right))):
        left, right = (convert(each, "float64") if _is_whole(each) else each for each in (left, right))
    a, b = _unified_for(kind, left, right)
    if a.held == "bool":
        if kind in _BITWISE:
            kind = _BITWISE[kind]
        elif kind not in (ir.EQ, ir.NE):
            a, b = convert(a, "int32"), convert(b, "int32")
    if ir.dtypes.is_float(a.held):
        if kind in _BITWISE or kind in (ir.FloorDiv, ir.FloorMod, ir.Mod):
            fix = "use T.reinterpret to reach the bits" if kind in _BITWISE else "use T.floor(a / b) or T.fmod(a, b)"
            raise reject(f"`{ir.BINARY[kind]}` needs integers, but `{left}` and `{right}` give {a.held}", fix)
    elif kind in (ir.Div, ir.FloorDiv, ir.FloorMod, ir.Mod):
        if kind is ir.Div and not ir.dtypes.is_unsigned(a.held):
            raise reject(f"`/` on the integers `{a}` and `{b}` is ambiguous", "use //, or cast one side to a float")
        check_divisor(b)
    elif kind in (ir.EQ, ir.NE) and type(a.expr) is ir.Var and a.expr.same_as(b.expr):
        return scalar(kind is ir.EQ)
    return Value(ir.binary(kind, a.expr, b.expr), a, b)


def check_divisor(value: Any) -> None:
    if constant(value) == 0:
        raise reject("an integer is divided by zero", "check the sizes that the divisor comes from")


def _shift(kind: type, a: Value, b: Value) -> Value:
    if ir.dtypes.is_float(a.held) or ir.dtypes.is_float(b.held):
        raise reject(f"a shift needs integers, but got {a.held} and {b.held}", "use T.reinterpret to reach the bits")
    width = max(32, ir.dtypes.bits(a.held), ir.dtypes.bits(b.held))
    if not 0 <= (constant(b) or 0) < width:
        raise reject(f"a {width}-bit value is shifted by {b}", f"shift by 0 to {width - 1}, or cast to a wider type")
    held = f"{'u' * ir.dtypes.is_unsigned(a.held)}int{width}"
    return Value(ir.binary(kind, convert(a, held).expr, convert(b, held).expr), a, b)


def call(op: ir.Op, *operands: Any, dtype: str, **attributes: Any) -> Value:
    """An operation that gives a value. Operands are scalars or the IR's regions."""
    held = [operand if type(operand) is ir.Region else scalar(operand).expr for operand in operands]
    return Value(op(*held, dtype=dtype, **attributes), *operands)


def _negative(value: Value) -> Value:
    if type(value.expr) is ir.FloatImm:
        return Value(ir.const(-value.expr.value, value.held))
    if ir.dtypes.is_float(value.held):
        return call(ir.ops.MATH["neg"], value, dtype=value.held)
    if constant(value) is None and value.held.startswith("int"):  # An index tells this from `0 - value`.
        return _binary(ir.Mul, value, convert(-1, value.held))
    return _binary(ir.Sub, convert(0, value.held), value)


def _invert(value: Value) -> Value:
    if value.held == "bool":
        return logical_not(value)
    if ir.dtypes.is_float(value.held):
        raise reject(f"`~` needs an integer, but `{value}` is a {value.held}", "use T.reinterpret to reach the bits")
    known = constant(value)
    return Value(ir.BitwiseNot(value.expr) if known is None else ir.const(~known, value.held), value)


def magnitude(operand: Any) -> Value:
    return computed(_magnitude, scalar(operand))


def _magnitude(value: Value) -> Value:
    if type(value.expr) in (ir.IntImm, ir.FloatImm):
        return Value(ir.const(abs(value.expr.value), value.held))
    if value.held == "bool" or ir.dtypes.is_unsigned(value.held):
        return value
    return call(ir.ops.MATH["abs"], value, dtype=value.held)


def _whole(rounding: str, operand: Any) -> Any:
    """Python's `round`, `math.floor` and `math.ceil`, which give integers."""
    value = scalar(operand)
    if not ir.dtypes.is_float(value.held):
        return simplest(value)
    if type(value.expr) is ir.FloatImm:
        return int(getattr(np, rounding)(value.value))
    return as_python(computed(lambda exact: call(ir.ops.MATH[rounding], exact, dtype=exact.held), value), int)


def as_python(value: Value, python: type) -> Value:
    """`int(value)` or `float(value)`. Like a literal, the result has 32 bits until it meets a type with more."""
    narrow, wide = ("int32", "int64") if python is int else ("float32", "float64")
    if ir.dtypes.is_float(value.held) == (python is float):
        return value if ir.dtypes.bits(value.held) >= 32 else convert(value, narrow)
    return untyped(convert(value, narrow), lambda: convert(value, wide))


def as_float(value: Value) -> Value:
    return value if ir.dtypes.is_float(value.held) else convert(value, "float32")


def power(base: Any, exponent: Any) -> Value:
    """Small constant powers are products. Other powers of integers are floats, but exact where they become integers."""
    base, exponent = once(base), once(exponent)
    known, held = constant(exponent), [scalar(each).held for each in (base, exponent)]

    def product(factor: Value) -> Value:
        factors = [factor] * (known or 0)
        return functools.reduce(functools.partial(_binary, ir.Mul), factors) if factors else convert(1, factor.held)

    def general(*operands: Any) -> Value:
        a, b = map(as_float, unify(*operands))
        return call(ir.ops.MATH["pow"], a, b, dtype=a.held)

    def exactly() -> Value:
        near = general(convert(base, "float64"), convert(exponent, "float64"))
        return choose(scalar(exponent) < 0, near, call(ir.ops.MATH["rint"], near, dtype="float64"))

    if known is not None and 0 <= known <= (64 if held[0] in ("int64", "uint64") else 8):
        return computed(product, scalar(base))
    result = computed(general, base, exponent)
    return result if any(map(ir.dtypes.is_float, held)) else untyped(result, exactly, base, exponent, is_whole=True)


def logical_not(operand: Any) -> Value:
    value = truth(operand)
    return Value(ir.negate(value.expr), value)


def logical(kind: type, left: Any, right: Any) -> Value:
    a, b = truth(left), truth(right)
    if constant(b) == (kind is ir.Or):
        return b
    return Value(ir.binary(kind, a.expr, b.expr), a, b)


def choose(condition: Any, then: Any, otherwise: Any, *, lazy: bool = True) -> Any:
    """One of two values in their common type. If `lazy`, only the chosen one is evaluated."""

    def pick(test: Any, left: Any, right: Any) -> Value:
        test = truth(test)
        known = constant(test)

        def select(*arms: Any) -> Value:
            are_addresses = all(isinstance(arm, Value) and arm.held == "handle" for arm in arms)
            a, b = arms if are_addresses else unify(*arms)
            if lazy and known is None:
                return call(ir.ops.IF_THEN_ELSE, test, a, b, dtype=a.held)
            if lazy:
                moments.cancel((b if known else a).expr)
            return Value(ir.select(test.expr, a.expr, b.expr), test, a, b)

        return computed(select, left, right)

    return elementwise(pick, condition, then, otherwise)


def once(value: Any) -> Any:
    """An operand that an expression may repeat: under a name if evaluating it has an effect, as an atomic does."""
    has_effect = isinstance(value, Value) and not ir.is_pure(value.expr)
    return current().bind("value", value) if has_effect else value


def position(value: Any, what: str) -> Value:
    """An index or a bound, as an int32 if that holds every value of its type and else as an int64."""
    held = scalar(value)
    return convert(held, "int64") if held.held == "uint32" and constant(held) is None else index(held, what)
