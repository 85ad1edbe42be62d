"""Functions that go by bits: reinterpretation, packing of vectors, stochastic rounding, and steps between floats."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ... import ir
from .. import dtypes
from ..program.builder import active_builder
from ..program.diagnostics import describe, reject
from ..values import scalars
from ..values.scalars import Value, call, choose, convert, elementwise, once, scalar, unify
from ..values.vectors import Vector, is_vector


def _same_bits(value: Value, held: str) -> Value:
    if value.held == held:
        return value
    if "float" not in value.held + held:
        return convert(value, held)
    if type(value.expr) in (ir.IntImm, ir.FloatImm) and ir.dtypes.bits(held) >= 8:
        number = np.asarray(value.expr.value, ir.dtypes.to_numpy(value.held)).view(ir.dtypes.to_numpy(held)).item()
        if number == number:  # A NaN would lose its payload as a constant.
            return Value(ir.const(number, held))
    return call(ir.ops.REINTERPRET, value, dtype=held)


def _unsigned(value: Value) -> Value:
    return _same_bits(value, f"uint{ir.dtypes.bits(value.held)}")


def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another type. Lanes of a vector lie from the low bits up."""
    if isinstance(value, str) and not isinstance(dtype, str):
        value, dtype = dtype, value
    kind = dtypes.dtype(dtype)
    vector = value.as_vector() if is_vector(value) else Vector.of([scalar(value)])
    lanes = [scalar(vector.lane(at)) for at in range(vector.count)]
    old, new = ir.dtypes.bits(lanes[0].held), kind.bits
    if kind.lanes > len(lanes):
        lanes = [*map(once, lanes)]
    if len(lanes) == 1 and lanes[0].held in ("int32", "uint32") and new * kind.lanes < 32 and _is_shifted(lanes[0]):
        old = new * kind.lanes
        lanes = [convert(lanes[0], f"uint{old}")]
    if old * len(lanes) != new * kind.lanes and not (len(lanes) > 1 and old == new):
        if {old * len(lanes), new * kind.lanes} != {4, 8}:
            raise reject(
                f"the {old * len(lanes)} bits of {lanes[0].held} cannot be read as the {new * kind.lanes} of {kind}",
                "cast to a type of that width first",
            )
        return _same_bits(convert(_unsigned(lanes[0]), f"uint{new}"), kind.held)  # A lone nibble sits in a byte.
    if old < new:
        parts = [lanes[start : start + new // old] for start in range(0, len(lanes), new // old)]
        lanes = [_pack(part, old, new) for part in parts]
    elif old > new:
        lanes = [convert(_unsigned(lane) >> shift, f"uint{new}") for lane in lanes for shift in range(0, old, new)]
    lanes = [_same_bits(lane, kind.held) for lane in lanes]
    return lanes[0] if len(lanes) == 1 else Vector.of(lanes)


def _is_shifted(value: Value) -> bool:
    """A shift widens narrow integers to 32 bits, which must not stop them being read as the narrow type."""
    builder = active_builder.get()
    return bool(ir.find(builder.sources(value.expr) if builder else value.expr, (ir.LShift, ir.RShift)))


def _pack(lanes: list[Value], old: int, new: int) -> Value:
    word = convert(0, f"uint{max(new, 32)}")
    for position, lane in enumerate(lanes):
        shifted = convert(_unsigned(lane), word.held) << (position * old)
        word = word | shifted if position else shifted
    return convert(word, f"uint{new}")


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Any:
    """Convert a value. With `round="rs"` it is rounded stochastically, by the random bits `rbits`."""
    if round in ("", "rn"):
        return scalars.cast(value, dtype)
    if round != "rs":
        raise reject(f"the rounding mode {describe(round)} is not supported", 'use "rn" (the default) or "rs"')
    held = dtypes.dtype(dtype).held
    if rbits is None or not ir.dtypes.is_float(held) or ir.dtypes.bits(held) > 16:
        raise reject('round="rs" needs `rbits` and a float type narrower than float32', "pass rbits=T.rng_rand()")
    noise = _settled("noise", convert(rbits, "uint32"))
    if not is_vector(value):
        return _stochastic(value, held, noise)
    vector = value.as_vector()
    turns = [lane * 32 // vector.count for lane in range(vector.count)]
    rotated = [noise >> turn | noise << (32 - turn) if turn else noise for turn in turns]
    return Vector.of([_stochastic(vector.lane(lane), held, bits) for lane, bits in enumerate(rotated)])


def _settled(name: str, value: Value) -> Value:
    builder = active_builder.get()
    return builder.bind(name, value) if builder else value


def _stochastic(operand: Any, held: str, noise: Value) -> Value:
    """Round the magnitude up with a probability equal to its distance from the value below, in steps of `held`."""
    info = ml_dtypes.finfo(ir.dtypes.to_numpy(held))
    value = _settled("exact", convert(operand, "float32"))
    exponent = scalars.binary(ir.Max, convert(_unsigned(value) >> 23 & 255, "int32"), 127 + info.minexp)
    step = _settled("step", _same_bits(scalars.binary(ir.Min, exponent, 254) << 23, "float32") * 2.0**-info.nmant)
    steps = _settled("steps", abs(value) / step)
    below = _settled("below", call(ir.ops.MATH["floor"], steps, dtype="float32"))
    chance = convert((noise ^ noise >> 16) & 0xFFFF, "float32") * 2.0**-16
    rounded = choose(steps - below + chance >= 1.0, below + 1.0, below, lazy=False) * step
    return convert(call(ir.ops.MATH["copysign"], rounded, value, dtype="float32"), held)


def Cast(dtype: Any, value: Any) -> Any:
    """`cast` with the dtype first."""
    return scalars.cast(value, dtype)


def _wide_float(value: Value, what: str) -> Value:
    held = scalars.as_float(value)
    if ir.dtypes.bits(held.held) < 16:
        raise reject(f"{what} has no form for {held.held}", "cast the operands to float32")
    return _settled("value", held)


def nextafter(x1: Any, x2: Any) -> Any:
    """The value next to `x1` in the direction of `x2`, as in C."""

    def apply(*operands: Any) -> Value:
        start, goal = (_wide_float(each, "T.nextafter") for each in unify(*operands))
        bits, goal_bits, sign = _unsigned(start), _unsigned(goal), 1 << ir.dtypes.bits(start.held) - 1
        one, top = convert(1, bits.held), convert(sign, bits.held)
        own, other = _settled("magnitude", bits & ~top), _settled("magnitude", goal_bits & ~top)
        is_inward = (own > other) | ((bits ^ goal_bits) >= top)
        moved = choose(own == 0, goal_bits & top | one, choose(is_inward, bits - one, bits + one))
        result = _same_bits(choose((bits == goal_bits) | ((own | other) == 0), goal_bits, moved), start.held)
        return choose((start != start) | (goal != goal), start + goal, result)

    return elementwise(apply, x1, x2)


def ldexp(x1: Any, x2: Any) -> Any:
    """`x1 * 2**x2` for a whole `x2`, rounded once, as in C."""

    def apply(operand: Any, power: Any) -> Value:
        value = _wide_float(scalar(operand), "T.ldexp")
        wide = dtypes.promote(value.held, "float32")
        info, result = np.finfo(wide), convert(value, wide)
        # Each factor must be a normal number, and only the last may make the product subnormal.
        most, least, down = info.maxexp - 1, info.minexp, info.minexp + info.nmant + 1
        bounded = scalars.binary(ir.Min, scalars.binary(ir.Max, power, 2 * down + least), 3 * most)
        left = _settled("exponent", convert(bounded, "int32"))
        for is_last in (False, False, True):
            step = left if is_last else _settled("step", choose(left > most, most, choose(left < least, down, 0)))
            result = result * _same_bits(convert(step + most, f"int{info.bits}") << info.nmant, wide)
            left = left if is_last else _settled("exponent", left - step)
        return convert(result, value.held)

    return elementwise(apply, x1, x2)
