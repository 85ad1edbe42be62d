"""The host's arithmetic as C++, with the meaning that `launch/expressions.py` gives it.

An integer is an `Int` of 128 bits, so that only `wrap` makes it wrap. A float is a `double` that is rounded to its
dtype after each operation. The helpers are in `launcher.hpp`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ... import scalars
from ..launch.blame import at_caller
from ..launch.expressions import MAY_WRAP, Expression

_FORMS = {
    "Add": "({} + {})", "Sub": "({} - {})", "EQ": "({} == {})", "NE": "({} != {})", "LT": "({} < {})",
    "LE": "({} <= {})", "GT": "({} > {})", "GE": "({} >= {})", "And": "({} && {})", "Or": "({} || {})", "Not": "(!{})",
    "neg": "(-{})", "isnan": "std::isnan({})", "isinf": "std::isinf({})", "isfinite": "std::isfinite({})",
}  # fmt: skip
_INTEGER_FORMS = {
    **_FORMS, "Mul": "times({}, {})", "FloorDiv": "floor_div({}, {})", "FloorMod": "floor_mod({}, {})",
    "Div": "({} / divisor({}))", "Mod": "({} % divisor({}))", "LShift": "shift_left({}, {})",
    "RShift": "shift_right({}, {})", "BitwiseAnd": "({} & {})", "BitwiseOr": "({} | {})", "BitwiseXor": "({} ^ {})",
    "BitwiseNot": "(~{})", "Min": "least({}, {})", "Max": "most({}, {})", "abs": "magnitude({})",
    "pow": "power({}, {})",
}  # fmt: skip
#: Any other function of floats has its name in C++ too.
_FLOAT_FORMS = {
    **_FORMS, "Mul": "({} * {})", "Div": "({} / {})", "divide": "({} / {})", "Mod": "std::fmod({}, {})",
    "FloorDiv": "float_floor_div({}, {})", "FloorMod": "float_floor_mod({}, {})", "Min": "std::fmin({}, {})",
    "Max": "std::fmax({}, {})", "max_nan": "max_nan({}, {})", "min_nan": "min_nan({}, {})",
    "rsqrt": "(1 / std::sqrt({}))", "exp10": "std::pow(10.0, {})", "fma": "({} * {} + {})",
}  # fmt: skip
_FLOAT_FORMATS = {"float16": "Float16", "bfloat16": "BFloat16", "float32": "Float32", "float64": "Float64"}


def float_format(dtype: str) -> str:
    """The helper that has `round`, `bits` and `from_bits` for a dtype."""
    if dtype not in _FLOAT_FORMATS:
        raise at_caller(f"a C launcher cannot hold a scalar of dtype {dtype}", fix="declare the scalar as float32")
    return _FLOAT_FORMATS[dtype]


def is_float(node: Expression) -> bool:
    return scalars.is_float(node[1]) if isinstance(node, list) else isinstance(node, float)


def _number(value: float) -> str:
    if isinstance(value, float):
        text = "NAN" if math.isnan(value) else "INFINITY" if math.isinf(value) else repr(abs(value))
        return f"double({'-' * (math.copysign(1, value) < 0)}{text})"
    return f"Int({int(value)})" if abs(value) < 2**31 else f"({'-' * (value < 0)}Int({abs(value)}ull))"


def _wrapped(text: str, dtype: str) -> str:
    if dtype == "bool":
        return f"({text} & 1)"
    return f"wrap({text}, {scalars.bits(dtype)}, {str(scalars.is_signed(dtype)).lower()})"


def cpp(node: Expression, spell: Callable[[str], str], exact: bool = True) -> str:
    """C++ for an expression. Integers wrap as on the device, unless `exact`, which suits sizes."""
    if not isinstance(node, list):
        return _number(node)
    operator, dtype, *operands = node
    if operator == "var":
        return f"{float_format(dtype)}::round({spell(operands[0])})" if is_float(node) else spell(operands[0])
    if operator == "reinterpret":
        source, value = operands[0][1], cpp(operands[0], spell, exact=False)
        raw = f"{float_format(source)}::bits({value})" if scalars.is_float(source) else value
        return f"{float_format(dtype)}::from_bits({raw})" if is_float(node) else _wrapped(raw, dtype)
    parts = [cpp(operand, spell, exact) for operand in operands]
    if operator == "Select":
        return f"({parts[0]} ? {parts[1]} : {parts[2]})"
    if is_float(node):
        values = [part if is_float(each) else f"double({part})" for part, each in zip(parts, operands, strict=True)]
        form = "{}" if operator == "Cast" else _FLOAT_FORMS.get(operator)
        text = form.format(*values) if form else f"std::{operator}({', '.join(values)})"
        return f"{float_format(dtype)}::round({text})"
    if operator == "Cast":
        whole = f"truncated({parts[0]})" if is_float(operands[0]) else f"Int({parts[0]})"
        return f"({parts[0]} != 0)" if dtype == "bool" else whole if exact else _wrapped(whole, dtype)
    if operator in ("popcount", "clz"):
        return f"{'set_bits' if operator == 'popcount' else 'leading_zeros'}({parts[0]}, {scalars.bits(dtype)})"
    text = _INTEGER_FORMS["Not" if dtype == "bool" and operator == "BitwiseNot" else operator].format(*parts)
    return text if exact or operator not in MAY_WRAP else _wrapped(text, dtype)
