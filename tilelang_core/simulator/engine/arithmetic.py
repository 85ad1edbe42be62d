"""Operators and functions on lanes of values, rounded as their dtype rounds."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import ir
from ...ir import dtypes

Function = Callable[..., Any]

_NATIVE = {"bool", "float32", "float64", *(f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64))}
_OPERATORS: dict[type, Function] = {
    ir.Add: operator.add, ir.Sub: operator.sub, ir.Mul: operator.mul, ir.FloorDiv: operator.floordiv,
    ir.FloorMod: operator.mod, ir.Min: np.fmin, ir.Max: np.fmax, ir.EQ: operator.eq, ir.NE: operator.ne,
    ir.LT: operator.lt, ir.LE: operator.le, ir.GT: operator.gt, ir.GE: operator.ge, ir.LShift: operator.lshift,
    ir.RShift: operator.rshift, ir.BitwiseAnd: operator.and_, ir.BitwiseOr: operator.or_, ir.BitwiseXor: operator.xor,
    ir.And: operator.and_, ir.Or: operator.or_,
}  # fmt: skip
_COMBINERS = {
    "sum": np.add, "max": np.fmax, "min": np.fmin,
    "bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor,
}  # fmt: skip


def binary(kind: type, dtype: str) -> Function:
    if dtype in _NATIVE and kind in _OPERATORS:
        return _OPERATORS[kind]
    return functools.partial(ir.apply_binary, kind)


@functools.cache
def caster(source: str, target: str) -> Function:
    numpy_type = dtypes.to_numpy(target)
    if source == target:
        return lambda value: value
    widens = target == "float32" and dtypes.is_float(source)
    narrows = source == "float32" and target in ("float16", "bfloat16")
    if widens or narrows or ({source, target} <= _NATIVE and not dtypes.is_float(source)):
        return lambda value: value.astype(numpy_type)
    return lambda value: dtypes.convert(value, target)


def working_type(dtype: str) -> str:
    """The dtype in which values of this one are combined."""
    return "float32" if dtypes.is_float(dtype) and dtype != "float64" else dtype


def combiner(name: str, nan: bool = False) -> Any:
    """The NumPy ufunc of a combiner."""
    return {"max": np.maximum, "min": np.minimum}[name] if nan and name in ("max", "min") else _COMBINERS[name]


def bits_of(value: Any) -> Any:
    return value.view(f"u{value.dtype.itemsize}")


def to_tf32(values: Any) -> Any:
    """Tensor cores ignore the last 13 bits of a float32."""
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def _leading_zeros(value: Any) -> Any:
    bits, width = bits_of(value), 8 * value.dtype.itemsize
    for shift in (1, 2, 4, 8, 16, 32)[: width.bit_length() - 1]:
        bits = bits | bits >> shift
    return width - np.bitwise_count(bits)


def _dot_quarters(a: Any, b: Any, total: Any) -> Any:
    a, b = a.astype(np.int32), b.astype(np.int32)
    return total + sum((a << shift >> 24) * (b << shift >> 24) for shift in (0, 8, 16, 24))


def _round_away(value: Any) -> Any:
    whole = np.trunc(value)
    return np.where(np.abs(value - whole) >= 0.5, whole + np.sign(value), whole)


_ON_INTEGERS: dict[str, Function] = {
    "abs": np.abs, "neg": np.negative, "popcount": lambda x: np.bitwise_count(bits_of(x)), "clz": _leading_zeros,
    "dp4a": _dot_quarters, "max_nan": np.maximum, "min_nan": np.minimum, "fma": lambda x, y, z: x * y + z,
    "fmod": np.fmod, **dict.fromkeys(("floor", "ceil", "trunc", "rint", "round"), np.positive),
}  # fmt: skip
_ON_FLOATS: dict[str, Function] = {
    "exp10": lambda x: np.power(10.0, x), "rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf, "d"),
    "round": _round_away, "neg": np.negative, "max_nan": np.maximum, "min_nan": np.minimum,
    "fma": lambda x, y, z: (x.astype(np.longdouble) * y + z).astype(np.float64),
}  # fmt: skip


def function(name: str, dtype: str, result: str) -> Function:
    """A function of `ops.MATH` on operands of `dtype`. Floats are computed in float64 and then rounded."""
    if not dtypes.is_float(dtype) and name in _ON_INTEGERS:
        exact = _ON_INTEGERS[name]
        return lambda *values: dtypes.convert(exact(*values), result)
    wide = _ON_FLOATS.get(name) or getattr(np, name)
    narrow = caster("bool" if result == "bool" else "float64", result)
    return lambda *values: narrow(wide(*[value.astype(np.float64) for value in values]))


def fold_at(elements: Any, index: Any, values: Any, fold: Any) -> Any:
    """Fold values into elements one after another, and give what each found. With no `fold` they replace them."""
    order = np.argsort(index, kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    lengths = np.diff(starts, append=len(index))
    old = np.empty_like(values)
    if lengths.max() <= len(starts):
        for rank in range(lengths.max()):
            turn = order[starts[lengths > rank] + rank]
            old[turn] = elements[index[turn]]
            elements[index[turn]] = values[turn] if fold is None else fold(old[turn], values[turn])
        return old
    for start, length in zip(starts, lengths, strict=True):
        queue = order[start : start + length]
        running = np.concatenate([elements[index[queue[:1]]], values[queue]])
        if fold is not None:
            running = fold.accumulate(running, dtype=running.dtype)
        old[queue] = running[:-1]
        elements[index[queue[:1]]] = running[-1:]
    return old
