"""C's spelling of types, constants and operators."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...ir import dtypes

#: The integer types that source defines for itself, since it includes no header.
INTEGERS = {
    "int8_t": "signed char", "uint8_t": "unsigned char", "int16_t": "short", "uint16_t": "unsigned short",
    "int32_t": "int", "uint32_t": "unsigned", "int64_t": "long long", "uint64_t": "unsigned long long",
}  # fmt: skip

#: Structures that hold the bits of a float, and convert explicitly to and from `float`.
NARROW_FLOATS = {
    "float16": "half_t", "bfloat16": "bfloat16_t", "float8_e4m3fn": "fp8_e4_t", "float8_e5m2": "fp8_e5_t",
    "float8_e4m3fnuz": "fp8_e4_fnuz_t", "float8_e5m2fnuz": "fp8_e5_fnuz_t", "float8_e4m3": "fp8_e4_ieee_t",
    "float8_e8m0fnu": "fp8_e8_t", "float4_e2m1fn": "fp4_e2_t",
}  # fmt: skip

#: The type of a value. A four-bit one takes a byte until it is stored.
TYPES = {
    **{name.removesuffix("_t"): name for name in INTEGERS},
    **NARROW_FLOATS,
    "bool": "bool", "int32": "int", "int4": "int8_t", "uint4": "uint8_t", "float32": "float", "float64": "double",
    "handle": "auto",
}  # fmt: skip

KEYWORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    compl concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default
    delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq defined linux unix NULL NAN INFINITY TL_DEVICE assert offsetof printf tl""".split()  # noqa: SIM905
)

CONDITIONAL, OR, AND, BITWISE, EQUALITY, ORDER, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(11)
_LEVELS = {
    "||": OR, "&&": AND, "|": BITWISE, "^": BITWISE, "&": BITWISE, "==": EQUALITY, "!=": EQUALITY, "<": ORDER,
    "<=": ORDER, ">": ORDER, ">=": ORDER, "<<": SHIFT, ">>": SHIFT, "+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT,
    "%": PRODUCT,
}  # fmt: skip


class Code(NamedTuple):
    """An expression, and how tightly its outermost operator binds."""

    text: str
    level: int = ATOM

    def __str__(self) -> str:
        return self.text

    def at(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


def infix(a: Code, symbol: str, b: Code) -> Code:
    """Parentheses go where C needs them, and among shifts and bitwise operators, whose order few readers know."""
    level = _LEVELS[symbol]
    if level in (BITWISE, SHIFT):
        left, right = UNARY, UNARY
    elif level in (EQUALITY, ORDER):
        left, right = SUM, SUM
    elif level in (OR, AND):
        left, right = (level if a.level == level else EQUALITY), (level if b.level == level else EQUALITY)
    else:
        left, right = level, level + 1
    return Code(f"{a.at(left)} {symbol} {b.at(right)}", level)


def prefix(symbol: str, operand: Code) -> Code:
    return Code(symbol + operand.at(ATOM), UNARY)


def call(function: str, *arguments: Code | str | int) -> Code:
    return Code(f"{function}({', '.join(map(str, arguments))})")


def conditional(condition: Code, a: Code, b: Code) -> Code:
    return Code(f"{condition.at(EQUALITY)} ? {a.at(EQUALITY)} : {b.at(EQUALITY)}", CONDITIONAL)


def storage_type(dtype: str) -> str:
    """The element type of an array. Four-bit elements lie two to a byte."""
    return "uint8_t" if dtypes.bits(dtype) == 4 else TYPES[dtype]


def bits_type(dtype: str) -> str:
    return f"uint{max(dtypes.bits(dtype), 8)}_t"


def _signed(text: str) -> Code:
    return Code(text, UNARY if text.startswith("-") else ATOM)


def integer(value: int, dtype: str = "int32") -> Code:
    """A constant of exactly this type."""
    if dtype == "bool":
        return Code("true" if value else "false")
    if dtypes.bits(dtype) < 32:
        return call(TYPES[dtype], value)
    suffix = {"int32": "", "uint32": "u", "int64": "ll", "uint64": "ull"}[dtype]
    if value < 0 and value == dtypes.limits(dtype)[0]:  # Its magnitude is no literal of this type.
        return Code(f"{value + 1}{suffix} - 1", SUM)
    return _signed(f"{value:#x}{suffix}" if dtypes.is_unsigned(dtype) and value > 0xFFFF else f"{value}{suffix}")


def floating(value: float, dtype: str = "float32") -> Code:
    """A float or a double, by the shortest digits that give it."""
    if not math.isfinite(value):
        special = _signed("tl::nan()" if math.isnan(value) else "tl::inf()" if value > 0 else "-tl::inf()")
        return special if dtype == "float32" else call("double", special)
    return _signed(f"{np.float32(value)!s}f" if dtype == "float32" else repr(float(value)))


def string(text: str) -> str:
    """A string literal. Octal escapes have a fixed length, so the next character cannot join one."""
    simple = {ord('"'): '\\"', ord("\\"): "\\\\", ord("\n"): "\\n"}
    escaped = (simple.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in text.encode())
    return '"' + "".join(escaped).replace("??", "?\\?") + '"'
