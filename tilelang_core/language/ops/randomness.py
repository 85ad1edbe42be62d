"""Random numbers for each thread: Philox 4x32 with 10 rounds, in plain arithmetic, numbered as cuRAND numbers it."""

from __future__ import annotations

import math
from typing import Any

from ... import ir
from ..control.launch import flat_thread
from ..control.loops import nested
from ..program.builder import Builder, in_kernel
from ..program.diagnostics import describe, reject
from ..values.scalars import Value, choose, convert
from .allocation import variable
from .arithmetic import FUNCTIONS

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_GENERATOR = "curandStatePhilox4_32_10_t"


def _halves(value: Any) -> list[Value]:
    return [convert(value, "uint32"), convert(value >> 32, "uint32")]


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _GENERATOR) -> None:
    """Start this thread's stream `off` numbers into sequence `seq`, which by default is its number in the grid."""
    builder = in_kernel("T.rng_init")
    if generator != _GENERATOR:
        raise reject(f"the generator {describe(generator)} is not supported", f"use {_GENERATOR!r}, the default")
    if seq is None:
        (x, y, z), (columns, rows, _) = builder.launch.blocks, builder.launch.grid
        seq = ((convert(z, "int64") * rows + y) * columns + x) * builder.launch.threads + flat_thread("T.rng_init")
    given = {"seed": seed, "sequence": seq, "position": off}
    builder.launch.state["random"] = [
        variable(f"random_{name}", "uint64", value, generator=True) for name, value in given.items()
    ]


def _philox(builder: Builder, counter: list[Value], key: list[Value]) -> list[Any]:
    words = [variable("random_word", "uint32", word) for word in counter]
    with nested(10) as (turn,):
        keys = [half + convert(turn, "uint32") * step for half, step in zip(key, _KEY_STEPS, strict=True)]
        products = [convert(words[2 * n], "uint64") * convert(_MULTIPLIERS[n], "uint64") for n in range(2)]
        (low0, high0), (low1, high1) = (_halves(builder.bind("product", product)) for product in products)
        words[0].store(high1 ^ words[1] ^ keys[0])
        words[2].store(high0 ^ words[3] ^ keys[1])
        words[1].store(low1)
        words[3].store(low0)
    return words


def rng_rand() -> Value:
    """The next uint32 of this thread's stream."""
    builder = in_kernel("T.rng_rand")
    if "random" not in builder.launch.state:
        raise reject("T.rng_rand is called before T.rng_init", "call T.rng_init(seed) first")
    seed, sequence, position = builder.launch.state["random"]
    words = _philox(builder, [*_halves(position >> 2), *_halves(sequence)], _halves(seed))
    result = words[3]
    for place in (2, 1, 0):
        result = choose(convert(position, "uint32") & 3 == place, words[place], result, lazy=False)
    result = builder.bind("random", result)
    position.store(position + 1)
    return result


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """A float that is uniform over (0, 1], or with `dist="normal"` standard normal."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise reject(f"T.rng_rand_float takes bit=32 or 64 and dist='uniform' or 'normal', not {bit!r} and {dist!r}")
    if dist == "normal":
        radius, turn = rng_rand_float(bit), rng_rand_float(bit)
        return FUNCTIONS["sqrt"](-2.0 * FUNCTIONS["log"](radius)) * FUNCTIONS["cos"](turn * (2 * math.pi))
    if bit == 32:
        return convert(rng_rand(), "float32") * 2.0**-32 + 2.0**-33
    whole = convert(rng_rand(), "uint64") ^ convert(rng_rand(), "uint64") << 21
    return convert(whole, "float64") * Value(ir.const(2.0**-53, "float64")) + 2.0**-54
