"""Operators, casts and elementwise functions as LLVM instructions.

Every operand has a defined result: integers wrap, a division by zero gives zero, and a shift by the width or more
shifts everything out. So no input can trap, or license LLVM to drop a bounds check.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ... import ir
from ...ir import dtypes
from .builder import SSA, Function, constant, llvm_type
from .narrow import round_to, widen

_FLOAT = {ir.Add: "fadd", ir.Sub: "fsub", ir.Mul: "fmul", ir.Div: "fdiv", ir.Mod: "frem"}
_INTEGER = {
    ir.Add: "add", ir.Sub: "sub", ir.Mul: "mul", ir.BitwiseAnd: "and", ir.BitwiseOr: "or", ir.BitwiseXor: "xor",
    ir.And: "and", ir.Or: "or",
}  # fmt: skip
_PREDICATES = {ir.EQ: "eq", ir.NE: "ne", ir.LT: "lt", ir.LE: "le", ir.GT: "gt", ir.GE: "ge"}
_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "round", "copysign", "fma")},
    **{"abs": "fabs", "max_nan": "maximum", "min_nan": "minimum"},
}
_OPERATORS = {"divide": ir.Div, "fmod": ir.Mod, "max_nan": ir.Max, "min_nan": ir.Min}


def cast(out: Function, value: SSA, dtype: str) -> SSA:
    if value.dtype == dtype:
        return value
    value = widen(out, value)
    if dtypes.is_narrow_float(dtype):
        return round_to(out, cast(out, value, "float32"), dtype)
    if dtype == "bool":
        return binary(out, ir.NE, value, constant(0, value.dtype))
    if value.type == llvm_type(dtype):
        return SSA(value.text, dtype)
    narrower = value.dtype != "bool" and dtypes.bits(dtype) < dtypes.bits(value.dtype)
    if dtypes.is_float(value.dtype):
        if not dtypes.is_float(dtype):
            return cast(out, _truncate(out, value, dtype == "uint64"), dtype)
        instruction = "fptrunc" if narrower else "fpext"
    elif dtypes.is_float(dtype):
        instruction = "sitofp" if dtypes.is_signed(value.dtype) else "uitofp"
    else:
        instruction = "trunc" if narrower else "sext" if dtypes.is_signed(value.dtype) else "zext"
    return out.value(f"{instruction} {value.typed} to {llvm_type(dtype)}", dtype)


def _truncate(out: Function, value: SSA, unsigned: bool) -> SSA:
    """A float as a 64-bit integer. One that does not fit gives the least int64."""
    limit = constant(2.0**63, value.dtype)
    fits = binary(out, ir.LT, function(out, "abs", [value]), limit)
    result = out.select(fits.text, out.value(f"fptosi {value.typed} to i64", "int64"), constant(-(2**63), "int64"))
    if not unsigned:
        return result
    large = out.call(f"llvm.fptoui.sat.i64.f{dtypes.bits(value.dtype)}", "int64", value)
    return out.select(binary(out, ir.GE, value, limit).text, large, result)


def binary(out: Function, kind: type, a: SSA, b: SSA) -> SSA:
    if not dtypes.is_float(a.dtype):
        return _integer_binary(out, kind, a, b)
    result = _float_binary(out, kind, widen(out, a), widen(out, b))
    return result if kind in _PREDICATES else round_to(out, result, a.dtype)


def _float_binary(out: Function, kind: type, a: SSA, b: SSA) -> SSA:
    if kind in _PREDICATES:
        return out.value(f"fcmp {'u' if kind is ir.NE else 'o'}{_PREDICATES[kind]} {a.typed}, {b.text}", "bool")
    if kind in _FLOAT:
        return out.value(f"{_FLOAT[kind]} {a.typed}, {b.text}", a.dtype)
    if kind in (ir.Min, ir.Max):
        best = out.select(_float_binary(out, ir.LT if kind is ir.Min else ir.GT, a, b).text, a, b)
        return out.select(out.let(f"fcmp uno {b.typed}, 0.0"), a, best)
    if kind is ir.FloorDiv:
        return function(out, "floor", [_float_binary(out, ir.Div, a, b)])
    if kind is ir.FloorMod:
        rest = _float_binary(out, ir.Mod, a, b)
        return out.select(_rounded_up(out, rest, b), _float_binary(out, ir.Add, rest, b), rest)
    raise ir.error(f"`{ir.BINARY[kind]}` needs integers, but its operands are floats.", "Cast or reinterpret them.")


def _rounded_up(out: Function, rest: SSA, divisor: SSA) -> str:
    """Whether the truncating division that left this remainder gave more than the floor."""
    zero = constant(0, rest.dtype)
    differ = binary(out, ir.NE, binary(out, ir.LT, rest, zero), binary(out, ir.LT, divisor, zero))
    return binary(out, ir.And, differ, binary(out, ir.NE, rest, zero)).text


def _integer_binary(out: Function, kind: type, a: SSA, b: SSA) -> SSA:
    sign = "s" if dtypes.is_signed(a.dtype) else "u"
    if kind in _PREDICATES:
        predicate = ("" if kind in (ir.EQ, ir.NE) else sign) + _PREDICATES[kind]
        return out.value(f"icmp {predicate} {a.typed}, {b.text}", "bool")
    if a.dtype == "bool" and kind not in (ir.And, ir.Or, ir.BitwiseAnd, ir.BitwiseOr, ir.BitwiseXor):
        return cast(out, _integer_binary(out, kind, cast(out, a, "int8"), cast(out, b, "int8")), "bool")
    if kind in _INTEGER:
        return out.value(f"{_INTEGER[kind]} {a.typed}, {b.text}", a.dtype)
    if kind in (ir.Min, ir.Max):
        return out.call(f"llvm.{sign}{ir.BINARY[kind]}.{a.type}", a.dtype, a, b)
    if kind in (ir.LShift, ir.RShift):
        return _shift(out, "shl" if kind is ir.LShift else "ashr" if sign == "s" else "lshr", a, b)
    return _divide(out, kind, a, b)


def _shift(out: Function, instruction: str, a: SSA, count: SSA) -> SSA:
    width = dtypes.bits(a.dtype)
    shifted = out.value(f"{instruction} {a.typed}, {count.text}", a.dtype)
    if count.text.isdigit() and int(count.text) < width:
        return shifted
    emptied = out.value(f"ashr {a.typed}, {width - 1}", a.dtype) if instruction == "ashr" else constant(0, a.dtype)
    return out.select(out.let(f"icmp ult {count.typed}, {width}"), shifted, emptied)


def _divide(out: Function, kind: type, a: SSA, b: SSA) -> SSA:
    signed, zero = dtypes.is_signed(a.dtype), constant(0, a.dtype)
    if b.text.isdigit() and int(b.text) > 0:
        return _divide_safely(out, kind, a, b)
    by_zero = out.let(f"icmp eq {b.typed}, 0")
    by_minus_one = out.let(f"icmp eq {b.typed}, -1") if signed else "false"
    result = _divide_safely(out, kind, a, out.select(out.let(f"or i1 {by_zero}, {by_minus_one}"), SSA("1", a.dtype), b))
    if kind in (ir.Mod, ir.FloorMod):
        return result
    return out.select(by_zero, zero, out.select(by_minus_one, binary(out, ir.Sub, zero, a), result))


def _divide_safely(out: Function, kind: type, a: SSA, b: SSA) -> SSA:
    """By a divisor that is neither 0 nor -1."""
    sign, quotient = "s" if dtypes.is_signed(a.dtype) else "u", kind in (ir.Div, ir.FloorDiv)
    truncates = kind in (ir.Div, ir.Mod) or sign == "u"
    if not truncates and b.text.isdigit() and int(b.text).bit_count() == 1:
        step = int(b.text)
        return out.value(
            f"ashr {a.typed}, {step.bit_length() - 1}" if quotient else f"and {a.typed}, {step - 1}", a.dtype
        )
    result = out.value(f"{sign}{'div' if quotient else 'rem'} {a.typed}, {b.text}", a.dtype)
    if truncates:
        return result
    rest = out.value(f"srem {a.typed}, {b.text}", a.dtype) if quotient else result
    floored = binary(out, ir.Add, result, constant(-1, a.dtype) if quotient else b)
    return out.select(_rounded_up(out, rest, b), floored, result)


def reinterpret(out: Function, value: SSA, dtype: str) -> SSA:
    if dtype == "bool":
        return cast(out, SSA(value.text, "bool" if value.dtype == "bool" else "uint8"), dtype)
    if value.dtype == "bool":
        value = cast(out, value, "uint8")
    return out.value(f"bitcast {value.typed} to {llvm_type(dtype)}", dtype)


def function(out: Function, name: str, operands: Sequence[SSA]) -> SSA:
    """One of `ops.MATH`."""
    dtype = operands[0].dtype
    if not dtypes.is_float(dtype):
        return _integer_function(out, name, operands)
    result = _float_function(out, name, [widen(out, each) for each in operands])
    return result if result.dtype == "bool" else round_to(out, result, dtype)


def unfused(out: Function, name: str, operands: Sequence[SSA]) -> SSA:
    """A function of floats that LLVM may not merge with the operations around it."""

    def fence(value: SSA) -> SSA:
        return out.call(f"llvm.arithmetic.fence.f{dtypes.bits(value.dtype)}", value.dtype, value)

    return fence(function(out, name, [*map(fence, operands)]))


def _float_function(out: Function, name: str, operands: Sequence[SSA]) -> SSA:
    x, dtype = operands[0], operands[0].dtype
    if name in _INTRINSICS:
        return out.call(f"llvm.{_INTRINSICS[name]}.f{dtypes.bits(dtype)}", dtype, *operands)
    if name in _OPERATORS:
        return binary(out, _OPERATORS[name], *operands)
    if name == "neg":
        return out.value(f"fneg {x.typed}", dtype)
    if name == "isnan":
        return binary(out, ir.NE, x, x)
    if name in ("isinf", "isfinite"):
        return binary(out, ir.EQ if name == "isinf" else ir.LT, function(out, "abs", [x]), constant(math.inf, dtype))
    if name == "rsqrt":
        return binary(out, ir.Div, constant(1, dtype), function(out, "sqrt", [x]))
    if name == "exp10":  # Not every C library has it.
        return function(out, "pow", [constant(10, dtype), x])
    if name in ("exp", "exp2") and dtype == "float32":
        return _exponential(out, x, name == "exp2")
    if name in ("popcount", "clz", "dp4a"):
        raise ir.error(f"T.{name} needs integers, but was given floats.", "Cast or reinterpret them.")
    symbol = name + ("f" if dtype == "float32" else "")
    types = ", ".join(each.type for each in operands)
    out.module.globals[symbol] = f"declare {x.type} @{symbol}({types}) nounwind willreturn memory(none)"
    return out.call(symbol, dtype, *operands)


def _exponential(out: Function, x: SSA, base_two: bool) -> SSA:
    """2**n times a series in what is left. Unlike a call to the C library, this vectorises."""

    def number(value: float) -> SSA:
        return constant(value, "float32")

    def multiply_add(a: SSA, b: SSA, c: SSA) -> SSA:
        return out.call("llvm.fmuladd.f32", "float32", a, b, c)

    limit = 152 if base_two else 105  # Past it, the result is zero or infinite. A NaN passes both tests.
    x = out.select(binary(out, ir.GT, x, number(limit)).text, number(limit), x)
    x = out.select(binary(out, ir.LT, x, number(-limit)).text, number(-limit), x)
    rounder = number(1.5 * 2**23)  # Adding it leaves the nearest integer in the low bits.
    shifted = multiply_add(x, number(1 if base_two else math.log2(math.e)), rounder)
    n = binary(out, ir.Sub, shifted, rounder)
    if base_two:
        rest = binary(out, ir.Mul, binary(out, ir.Sub, x, n), number(math.log(2)))
    else:
        coarse = round(math.log(2) * 2**12) / 2**12  # Few enough bits that its product with n is exact.
        rest = multiply_add(n, number(coarse - math.log(2)), multiply_add(n, number(-coarse), x))
    result = number(1 / math.factorial(7))
    for power in reversed(range(7)):
        result = multiply_add(result, rest, number(1 / math.factorial(power)))
    whole = out.let(f"sub i32 {reinterpret(out, shifted, 'int32').text}, {0x4B400000}")
    half = out.let(f"ashr i32 {whole}, 1")
    for exponent in (half, out.let(f"sub i32 {whole}, {half}")):  # In two steps, to reach subnormals and infinity.
        scale = out.value(f"shl i32 {out.let(f'add i32 {exponent}, 127')}, 23", "int32")
        result = binary(out, ir.Mul, result, reinterpret(out, scale, "float32"))
    return result


def _integer_function(out: Function, name: str, operands: Sequence[SSA]) -> SSA:
    x, dtype = operands[0], operands[0].dtype
    if name in _OPERATORS:
        return binary(out, _OPERATORS[name], *operands)
    if name in ("isnan", "isinf", "isfinite"):
        return constant(name == "isfinite", "bool")
    if name in ("floor", "ceil", "trunc", "rint", "round") or (name == "abs" and not dtypes.is_signed(dtype)):
        return x
    if name == "neg":
        return binary(out, ir.Sub, constant(0, dtype), x)
    if name == "fma":
        return binary(out, ir.Add, binary(out, ir.Mul, x, operands[1]), operands[2])
    if name == "popcount":
        return out.call(f"llvm.ctpop.{x.type}", dtype, x)
    if name in ("abs", "clz"):
        return out.call(f"llvm.{'abs' if name == 'abs' else 'ctlz'}.{x.type}", dtype, x, constant(False, "bool"))
    if name == "dp4a":
        a, b = (
            out.let(f"sext <4 x i8> {out.let(f'bitcast {word.typed} to <4 x i8>')} to <4 x i32>")
            for word in operands[:2]
        )
        products = out.let(f"mul <4 x i32> {a}, {b}")
        total = out.value(f"call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> {products})", operands[2].dtype)
        return binary(out, ir.Add, total, operands[2])
    return cast(out, function(out, name, [cast(out, each, "float64") for each in operands]), dtype)
