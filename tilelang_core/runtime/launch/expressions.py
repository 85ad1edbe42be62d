"""The arithmetic that the host does for a launch, as JSON, and its translation to Python.

An expression is a number, `["var", dtype, name]`, or `[operator, dtype, *operands]`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ... import scalars

Expression = Any

_INFIX = {
    "Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%", "LShift": "<<", "RShift": ">>",
    "EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "And": "and", "Or": "or",
    "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^",
}  # fmt: skip
MAY_WRAP = {"Add", "Sub", "Mul", "LShift", "BitwiseNot", "neg", "abs", "pow"}
_INTEGER_FORMS = {
    "Min": "min({}, {})", "Max": "max({}, {})", "Div": "truncdiv({}, {})", "Mod": "truncmod({}, {})",
    "Not": "(not {})", "BitwiseNot": "(~{})", "neg": "(-{})", "abs": "abs({})", "pow": "int({} ** {})",
    "isnan": "math.isnan({})", "isinf": "math.isinf({})", "isfinite": "math.isfinite({})",
}  # fmt: skip
_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "divide": np.divide, "Mod": np.fmod,
    "FloorDiv": np.floor_divide, "FloorMod": np.mod, "Min": np.fmin, "Max": np.fmax, "neg": np.negative,
    "max_nan": np.maximum, "min_nan": np.minimum, "erf": math.erf, "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10.0**x, "fma": lambda x, y, z: x * y + z,
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    **{name: getattr(np, name) for name in """
        exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
        floor ceil trunc rint abs pow atan2 fmod copysign hypot""".split()},  # noqa: SIM905
}  # fmt: skip
#: What the host can compute.
OPERATORS = {*_INFIX, *_INTEGER_FORMS, *_FLOAT_FUNCTIONS, "Cast", "Select", "reinterpret", "popcount", "clz"}


def _truncdiv(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _float_function(name: str, dtype: str, *operands: float) -> float:
    with np.errstate(all="ignore"):
        return scalars.convert_number(_FLOAT_FUNCTIONS[name](*map(np.float64, operands)), dtype)


#: The names that translated expressions use.
HELPERS = {
    "math": math,
    "convert": scalars.convert_number,
    "to_bits": scalars.to_bits,
    "reinterpret": scalars.reinterpret,
    "truncdiv": _truncdiv,
    "truncmod": lambda a, b: a - _truncdiv(a, b) * b,
    "float_function": _float_function,
}


def is_variable(node: Expression) -> bool:
    return isinstance(node, list) and node[0] == "var"


def names_in(node: Expression) -> set[str]:
    if not isinstance(node, list):
        return set()
    return {node[2]} if is_variable(node) else set().union(*map(names_in, node[2:]))


def is_linear(node: Expression, name: str) -> bool:
    """Whether the expression is `a * name + b`, for an `a` and a `b` that do not involve the name."""
    if is_variable(node) or name not in names_in(node):
        return True
    operator, _, *operands = node
    if operator == "Mul" and all(name in names_in(operand) for operand in operands):
        return False
    return operator in ("Add", "Sub", "Mul", "Cast") and all(is_linear(operand, name) for operand in operands)


def python(node: Expression, spell: Callable[[str], str], exact: bool = False) -> str:
    """Python source for an expression. Integers wrap as on the device, unless `exact`, which suits sizes."""
    if isinstance(node, float):
        return f"float({str(node)!r})"
    if not isinstance(node, list):
        return f"({int(node)})" if node < 0 else str(int(node))
    operator, dtype, *operands = node
    if operator == "var":
        return f"convert({spell(operands[0])}, {dtype!r})" if scalars.is_float(dtype) else spell(operands[0])
    if operator == "reinterpret":
        return f"reinterpret({python(operands[0], spell)}, {operands[0][1]!r}, {dtype!r})"
    parts = [python(operand, spell, exact) for operand in operands]
    if operator == "Select":
        return f"({parts[1]} if {parts[0]} else {parts[2]})"
    if operator == "Cast":
        return f"int({parts[0]})" if exact and "int" in dtype else f"convert({parts[0]}, {dtype!r})"
    if scalars.is_float(dtype):
        return f"float_function({operator!r}, {dtype!r}, {', '.join(parts)})"
    if operator in ("popcount", "clz"):
        raw = f"to_bits({parts[0]}, {dtype!r})"
        return f"{raw}.bit_count()" if operator == "popcount" else f"({scalars.bits(dtype)} - {raw}.bit_length())"
    if dtype == "bool" and operator == "BitwiseNot":
        operator = "Not"
    form = f"({{}} {_INFIX[operator]} {{}})" if operator in _INFIX else _INTEGER_FORMS[operator]
    if exact or operator not in MAY_WRAP:
        return form.format(*parts)
    low, high = scalars.limits(dtype)
    return f"((({form.format(*parts)} + {-low}) & {high - low}) - {-low})"


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> Callable[[Mapping[str, Any]], Any]:
    return eval(f"lambda values: {source}", dict(HELPERS))


def evaluate(node: Expression, values: Mapping[str, Any], exact: bool = True) -> Any:
    if not isinstance(node, list):
        return node
    if is_variable(node):
        return values[node[2]]
    return _compiled(python(node, lambda name: f"values[{name!r}]", exact))(values)


def describe(node: Expression) -> str:
    """An expression as a user would write it."""
    text = python(node, str, exact=True)
    return text[1:-1] if text.startswith("(") else text
