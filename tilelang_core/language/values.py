"""Symbolic scalars and their arithmetic, with the language's promotion rules."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ir
from . import dtypes, limits
from .diagnostics import describe, reject
from .foreign import from_tvm

_LITERALS = (int, float, np.integer, np.floating, np.bool_)
_BITWISE = {ir.BitwiseAnd: ir.And, ir.BitwiseOr: ir.Or, ir.BitwiseXor: ir.NE}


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
        return elementwise(_negative, self)

    def __pos__(self) -> Any:
        return self

    def __invert__(self) -> Any:
        return elementwise(_invert, self)

    def __abs__(self) -> Any:
        return elementwise(magnitude, self)

    def __round__(self) -> Any:
        return elementwise(functools.partial(_whole, "rint"), self)

    def __floor__(self) -> Any:
        return elementwise(functools.partial(_whole, "floor"), self)

    def __ceil__(self) -> Any:
        return elementwise(functools.partial(_whole, "ceil"), self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        from .builder import once  # Statements are built on values.

        a, b = once(self), once(other)
        return a // b, a % b

    def __pow__(self, other: Any) -> Any:
        return elementwise(power, self, other)

    def __rpow__(self, other: Any) -> Any:
        return elementwise(power, other, self)

    def __hash__(self) -> int:
        return id(self)


class Value(Operand):
    """A scalar of the kernel. `depth` and `size` measure its expression, so that runaway ones are refused early."""

    def __init__(self, expr: ir.Expr, *parts: Any) -> None:
        self.expr = expr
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
        return self.expr.value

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
        raise reject(f"expected a number or a scalar of the kernel, but got {describe(value)}", _scalar_fix(value))
    if isinstance(value, float | np.floating):
        return Value(ir.const(value, "float64" if like == "float64" else "float32"))
    if isinstance(value, bool | np.bool_):
        return Value(ir.const(value, "bool"))
    value = int(value)
    for name in ("int32", *(["uint32"] if like == "uint32" else []), "int64", "uint64"):
        low, high = ir.dtypes.limits(name)
        if low <= value <= high:
            return Value(ir.const(value, name))
    raise reject(f"the integer {value} does not fit in 64 bits", "write it as a float")


def _scalar_fix(value: Any) -> str:
    if type(value).__module__.startswith(("torch", "numpy")):
        return "pass the tensor as a parameter of the kernel, or take a Python number from it with .item()"
    return "an operation that gives no value cannot be used as one" if value is None else "pass one number"


def expr_of(value: Any) -> ir.Expr:
    return scalar(value).expr


def index(value: Any, what: str = "an index") -> Value:
    """An integer as int32 or int64."""
    held = scalar(value)
    if held.held in ("int32", "int64"):
        return held
    if ir.dtypes.is_float(held.held):
        raise reject(f"{what} must be an integer, but `{held}` is a {held.held}", "use // or T.cast(value, T.int32)")
    return convert(held, "int64" if held.held in ("uint32", "uint64") and _needs_64(held) else "int32")


def _needs_64(value: Value) -> bool:
    return value.held == "uint64" or (constant(value) or 0) >= 2**31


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
    return held if held.held == "bool" else binary(ir.NE, held, 0)


def convert(value: Any, held: str) -> Value:
    """One scalar in one of the IR's types."""
    if isinstance(value, Value) and value.held == held:
        return value if value.nominal == held else Value(value.expr, value)
    if isinstance(value, float) and held != "bool":
        return Value(ir.const(value, held) if ir.dtypes.is_float(held) else ir.cast(ir.const(value, "float64"), held))
    source = scalar(value)
    if source.held == "handle":
        raise reject("an address from T.access_ptr cannot be converted", "pass it straight to T.call_extern")
    return truth(source) if held == "bool" else Value(ir.cast(source.expr, held), source)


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
    like = next((operand.held for operand in operands if isinstance(operand, Value)), None)
    values = [scalar(operand, like) for operand in operands]
    common = values[0].held
    for value in values:
        if value.held in ("handle", "void"):
            raise reject(f"`{value}` is not a number", "pass an address straight to T.call_extern")
        common = dtypes.promote(common, value.held)
    return [convert(value, common) for value in values]


def binary(kind: type, a: Any, b: Any) -> Any:
    def apply(left: Any, right: Any) -> Value:
        left, right = (each if is_literal(each) else scalar(each) for each in (left, right))
        result = _binary(kind, left, right)
        if result.held in ("int32", "uint32") and isinstance(left, Value) and isinstance(right, Value):
            nominal = dtypes.promote(left.nominal, right.nominal)
            result.nominal = nominal if nominal in ("int8", "uint8", "int16", "uint16") else result.held
        return result

    return elementwise(apply, a, b)


def _binary(kind: type, left: Any, right: Any) -> Value:
    if kind in (ir.LShift, ir.RShift):
        return _shift(kind, scalar(left), scalar(right))
    a, b = unify(left, right)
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
    held = [operand if type(operand) is ir.Region else expr_of(operand) for operand in operands]
    return Value(op(*held, dtype=dtype, **attributes), *operands)


def _negative(value: Value) -> Value:
    if type(value.expr) is ir.FloatImm:
        return Value(ir.const(-value.expr.value, value.held))
    if ir.dtypes.is_float(value.held):
        return call(ir.ops.MATH["neg"], value, dtype=value.held)
    return _binary(ir.Sub, convert(0, value.held), value)


def _invert(value: Value) -> Value:
    if value.held == "bool":
        return logical_not(value)
    if ir.dtypes.is_float(value.held):
        raise reject(f"`~` needs an integer, but `{value}` is a {value.held}", "use T.reinterpret to reach the bits")
    known = constant(value)
    return Value(ir.BitwiseNot(value.expr) if known is None else ir.const(~known, value.held), value)


def magnitude(operand: Any) -> Value:
    value = scalar(operand)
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
    return convert(call(ir.ops.MATH[rounding], value, dtype=value.held), "int32")


def as_float(value: Value) -> Value:
    return value if ir.dtypes.is_float(value.held) else convert(value, "float32")


def power(base: Any, exponent: Any) -> Value:
    """Small constant powers are products, which keeps integers exact."""
    known = constant(exponent)
    if known is not None and 0 <= known <= 8 and is_pure(scalar(base).expr, loads=True):
        result = convert(1, scalar(base).held) if known == 0 else scalar(base)
        for _ in range(known - 1):
            result = _binary(ir.Mul, result, base)
        return result
    a, b = map(as_float, unify(base, exponent))
    return call(ir.ops.MATH["pow"], a, b, dtype=a.held)


def logical_not(operand: Any) -> Value:
    value = truth(operand)
    return Value(ir.negate(value.expr), value)


def logical(kind: type, left: Any, right: Any) -> Value:
    a, b = truth(left), truth(right)
    return Value(ir.binary(kind, a.expr, b.expr), a, b)


def choose(condition: Any, then: Any, otherwise: Any, *, lazy: bool = True) -> Any:
    """One of two values in their common type. If `lazy`, only the chosen one is evaluated."""

    def pick(test: Any, left: Any, right: Any) -> Value:
        test, (a, b) = truth(test), unify(left, right)
        if lazy and constant(test) is None:
            return call(ir.ops.IF_THEN_ELSE, test, a, b, dtype=a.held)
        return Value(ir.select(test.expr, a.expr, b.expr), test, a, b)

    return elementwise(pick, condition, then, otherwise)


def is_pure(expr: ir.Expr, *, loads: bool = False) -> bool:
    """Whether evaluating an expression has no effect and, unless `loads` are allowed, reads no memory."""
    for node in ir.find(expr, ir.Call if loads else (ir.Call, ir.Load)):
        op = ir.op_of(node)
        if op is None or op.kind is not ir.Kind.PURE:
            return False
    return True
