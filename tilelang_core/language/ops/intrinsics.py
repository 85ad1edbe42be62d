"""Names that stand for one machine instruction: sized accesses, bit searches and arithmetic with a stated rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ... import ir
from ..dtypes import promote
from ..program.builder import in_kernel
from ..program.diagnostics import describe, reject
from ..values.buffers import Buffer, Region, region_of
from ..values.scalars import Value, as_float, call, choose, convert, elementwise, scalar, truth, unify
from ..values.vectors import Vector
from .allocation import scratch, view
from .arithmetic import FUNCTIONS, popcount
from .arithmetic import max as maximum
from .bits import reinterpret

_ROUNDINGS = ("rn", "rz", "ru", "rd")


def _run(operand: Any, bits: int, space: str, what: str) -> Region:
    """The elements that fill so many bits, from the start of a buffer, a slice or an element."""
    region = region_of(operand, f"the operand of {what}").fixed()
    if region.buffer.space != space or bits % region.dtype.bits:
        raise reject(f"{what} moves {bits} bits of {space} memory, which {operand} of {region.dtype} does not start")
    return region.run(bits // region.dtype.bits)


def _only_if(condition: Any, what: str) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if condition is None else in_kernel(what).when(truth(condition))


def _registers(run: Region, bits: int) -> tuple[Buffer, Buffer]:
    """Room for a run, as its elements and as words."""
    held = scratch("elements", run.extents[-1:], run.dtype.held, "local")
    return held, view(held, [bits // 32], "uint32")


def _sized_load(name: str, bits: int, space: str) -> Callable[..., Any]:
    def load(src: Any, pred: Any = None) -> Any:
        """Adjacent elements as one uint32 or a vector of them; zeros if `pred` is false."""
        run = _run(src, bits, space, f"T.{name}")
        held, words = _registers(run, bits)
        if pred is not None:
            words[:] = 0
        with _only_if(pred, f"T.{name}"):
            held[:] = run
        return words[0] if bits == 32 else Vector.of([words[word] for word in range(bits // 32)])

    return load


def _sized_store(name: str, bits: int, space: str) -> Callable[..., None]:
    def store(dst: Any, value: Any, pred: Any = None) -> None:
        """Write these bits over adjacent elements, unless `pred` is false."""
        run = _run(dst, bits, space, f"T.{name}")
        held, words = _registers(run, bits)
        words[:] = reinterpret(value, "uint32" if bits == 32 else f"uint32x{bits // 32}")
        with _only_if(pred, f"T.{name}"):
            run.store(held)

    return store


def _read_only(load_or_buf: Any, index: Any = None) -> Value:
    """An element of a tensor. The device compiler itself picks the read-only cache where it may."""
    return scalar(load_or_buf if index is None else load_or_buf[index])


def _first_set(value: Any) -> Value:
    """The position of the lowest set bit, from 1; or 0 if there is none."""
    bits = in_kernel("T.__ffs").bind("bits", scalar(value))
    return convert(choose(bits == 0, 0, popcount(bits ^ (bits - convert(1, bits.held))), lazy=False), "int32")


def _nth_set(mask: Any, base: Any, offset: Any) -> Value:
    """The position of the `offset`-th set bit, counting up or down from the bit `base`; all ones if there is none."""
    bind = in_kernel("T.__fns").bind
    bits, first = bind("bits", convert(mask, "uint32")), bind("base", convert(base, "int32"))
    count = bind("count", convert(offset, "int32"))

    def below(position: Any) -> Value:
        return convert(popcount(bits & ((convert(1, "uint32") << position) - 1)), "int32")

    own = convert(bits >> first & 1, "int32")
    from_base = below(first) + choose(count > 0, count, count + own + 1)
    rank, found = bind("rank", choose(count == 0, own * (below(first) + 1), from_base)), convert(0, "int32")
    for width in (16, 8, 4, 2, 1):
        found = bind("position", found + choose(below(found + width) < rank, width, 0))
    return convert(choose((rank >= 1) & (rank <= convert(popcount(bits), "int32")), found, -1), "uint32")


def _rounded(name: str, instruction: str, arity: int) -> Callable[..., Value]:
    def function(*operands: Any, rounding_mode: str = "rn") -> Value:
        """One IEEE operation that is never fused or approximated."""
        *values, mode = operands if len(operands) > arity else (*operands, rounding_mode)
        if len(values) != arity or not isinstance(mode, str) or mode not in _ROUNDINGS:
            raise reject(f"T.{name} takes {arity} values and one of {_ROUNDINGS}, but got {describe((*values, mode))}")
        held = [as_float(value) for value in unify(*values)]
        kind = held[0].held
        if kind not in ("float32", "float64") or (kind, instruction) == ("float64", "rsqrt"):
            raise reject(f"T.{name} has no form for {kind}", "cast the operands to float32")
        return call(ir.ops.IEEE, *held, dtype=kind, operation=instruction, rounding=mode)

    return function


def _product(x: Any, y: Any) -> Any:
    """A product that is rounded to its type, and never fused with a sum."""

    def apply(*operands: Any) -> Value:
        held = [as_float(value) for value in unify(*operands)]
        wide = [convert(value, promote(value.held, "float32")) for value in held]
        return convert(INTRINSICS["ieee_mul"](*wide), held[0].held)

    return elementwise(apply, x, y)


def _fixed_point_product(x: Any, y: Any, q: Any, s: Any) -> Value:
    """`x * y * 2**s`, where `y` has `q` fraction bits, as an int32. A tie rounds up."""
    shift = in_kernel("T.q_multiply_shift").bind("shift", convert(q - s, "int64"))
    product = convert(x, "int64") * convert(y, "int64") << maximum(-shift, 0)
    return convert(product + (convert(1, "int64") << maximum(shift, 0) >> 1) >> maximum(shift, 0), "int32")


def _prefetch(addr: Any, eviction_policy: Any = None) -> None:
    """Accepted, with a remark."""
    in_kernel("a prefetch").remark("this prefetch is ignored: the caches are left to the device")


_SIZES = {"g": ("global", (32, 64, 128, 256)), "s": ("shared", (32, 64, 128))}
_IEEE = {"add": 2, "sub": 2, "mul": 2, "fdiv": 2, "frcp": 1, "fsqrt": 1, "frsqrt": 1}

#: Everything here, by its name in the language.
INTRINSICS: dict[str, Callable[..., Any]] = {
    **{
        f"{verb}{letter}{bits}": make(f"{verb}{letter}{bits}", bits, space)
        for verb, make in (("ld", _sized_load), ("st", _sized_store))
        for letter, (space, sizes) in _SIZES.items()
        for bits in sizes
    },
    **{f"ieee_{name}": _rounded(f"ieee_{name}", name.removeprefix("f"), arity) for name, arity in _IEEE.items()},
    "ieee_fmaf": _rounded("ieee_fmaf", "fma", 3),
    "fast_rcp": lambda x: FUNCTIONS["fast_divide"](1.0, x),
    "__ldg": _read_only,
    "__ffs": _first_set,
    "__fns": _nth_set,
    "fmul": _product,
    "q_multiply_shift": _fixed_point_product,
    **dict.fromkeys(("prefetch_l1", "prefetch_l2", "prefetchu_l1"), _prefetch),
}
