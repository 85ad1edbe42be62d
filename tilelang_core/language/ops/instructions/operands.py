"""What the instructions take: registers, addresses, and PTX's names for shapes and types."""

from __future__ import annotations

import math
import re
from typing import Any

from .... import ir
from ... import dtypes
from ...program.builder import Builder, in_kernel
from ...program.diagnostics import describe, reject
from ...values.buffers import Address, Element, Region, region_of
from ...values.scalars import constant, index
from ..allocation import view

ABBREVIATIONS = {
    "float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64", "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2", "int8": "int8", "uint8": "uint8", "int32": "int32",
}  # fmt: skip
_DTYPES = {short: name for name, short in ABBREVIATIONS.items()}
_DTYPES |= {"tf32": "float32", "f16": "float16", "f32": "float32", "s8": "int8", "u8": "uint8", "s32": "int32"}
#: The types that the tensor cores multiply with each other, and those that they add the products into.
_PRODUCTS = {
    ("float16",): ("float32", "float16"),
    ("bfloat16",): ("float32",),
    ("float32",): ("float32",),
    ("float64",): ("float64",),
    ("float8_e4m3fn", "float8_e5m2"): ("float32", "float16"),
    ("int8", "uint8"): ("int32",),
}


def by_each_thread(what: str) -> Builder:
    builder = in_kernel(what)
    if builder.inside("parallel"):
        raise reject(
            f"{what} is one instruction of each thread, so it cannot be inside T.Parallel",
            "use T.serial or T.unroll, and index by T.get_thread_binding()",
        )
    return builder


def shape_named(text: Any, what: str) -> tuple[int, int, int]:
    if not (found := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", str(text))):
        raise reject(f"the shape of {what} cannot be {describe(text)}", 'write it as PTX does, such as "m16n8k16"')
    m, n, k = map(int, found.groups())
    return m, n, k


def product_types(what: str, *names: Any) -> tuple[str, str, str]:
    """The dtypes of A, B and C, from their names or PTX's abbreviations."""
    a, b, c = (_DTYPES.get(str(name)) or dtypes.dtype(name).held for name in names)
    if not any(a in factors and b in factors and c in sums for factors, sums in _PRODUCTS.items()):
        raise reject(f"{what} has no form that adds {a} times {b} into {c}", "use T.gemm, which converts its operands")
    return a, b, c


def address_in(space: str, operand: Any, what: str) -> Element:
    """The element that an address, or a buffer, slice or element in its place, starts at."""
    region = operand.region if isinstance(operand, Address) else region_of(operand, what)
    if region.buffer.space != space:
        raise reject(
            f"{what} must be in {space} memory, but `{region.buffer.name}` is in {region.buffer.space} memory",
            f"allocate it with T.alloc_{space}",
        )
    if region.dtype.bits < 8:
        raise reject(f"{what} has elements of {region.dtype}, which have no addresses", "view them as uint8")
    return Element(region.buffer, region.starts)


def registers(operand: Any, offset: Any, dtype: str, count: int, what: str) -> ir.Region:
    """`count` registers' elements of `dtype`, from `offset` elements of a thread's own array on."""
    start = address_in("local", operand, what)
    array, shape, width = start.buffer, ir.static_shape(start.buffer.var), ir.dtypes.bits(dtype)
    first = index(offset, f"the offset of {what}")
    first += sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(start.indices))
    size, known = math.prod(shape) * array.dtype.bits // width, constant(first)
    if known is not None and known * array.dtype.bits % 32:
        raise reject(f"{what} starts in the middle of a register, at element {known} of {array}")
    if array.dtype.held != dtype or len(shape) > 1:
        first = first * array.dtype.bits // width
        array = view(array, [size], dtype)
    if not 0 <= (constant(first) or 0) <= size - count:
        raise reject(
            f"{what} takes {count} elements of {dtype} from element {first} on, but `{start.buffer.name}` holds {size}",
            "enlarge it, or correct the offset",
        )
    return Region(array, [first], [count]).place()
