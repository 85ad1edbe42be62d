"""MMA and MFMA. Which lane holds which element is taken from the vendors' tables, never from the compiler.

NVIDIA's are in the PTX ISA, under "Matrix Fragments" for `mma` and `wgmma`, "Shared Memory Matrix Layout" and "Matrix
Descriptor Format". AMD's are in the CDNA instruction set references, under "Matrix Fused Multiply-Add".
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ... import ir
from ...errors import SimulationError
from ...ir import dtypes, ops
from ..engine import arithmetic
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Lanes, worst
from ..memory.places import Place
from .warps import require_whole


class Fragments:
    """A matrix spread over lanes: the row and the column of each element of each lane."""

    def __init__(self, rows: Any, columns: Any) -> None:
        self.lanes, self.length = rows.shape
        self.shape = int(rows.max()) + 1, int(columns.max()) + 1
        self._places = (rows * self.shape[1] + columns).reshape(-1)
        self._holders = np.argsort(self._places)

    def gather(self, values: Any) -> Any:
        """The matrix of each warp, from its lanes' elements."""
        return values.reshape(-1, len(self._places)).take(self._holders, axis=1).reshape(-1, *self.shape)

    def scatter(self, matrices: Any) -> Any:
        return matrices.reshape(-1, len(self._places)).take(self._places, axis=1).reshape(-1, self.length)


def _quads(threads: int, elements: int) -> tuple[Any, Any, Any]:
    """PTX's terms: the first row of a thread (its group of four, in its warp's 16 rows), its place in that group, and
    the number of the element."""
    thread, element = np.indices((threads, elements))
    return thread // 32 * 16 + thread % 32 // 4, thread % 4, element


@functools.cache
def nvidia_a(m: int, k: int, bits: int) -> Fragments:
    threads, packed = max(2 * m, 32), max(32 // bits, 1)
    group, place, element = _quads(threads, m * k // threads)
    register, halves = element // packed, min(m // 8, 2)
    return Fragments(group + 8 * (register % halves), packed * (place + 4 * (register // halves)) + element % packed)


@functools.cache
def nvidia_b(k: int, bits: int) -> Fragments:
    packed = max(32 // bits, 1)
    group, place, element = _quads(32, k // 4)
    return Fragments(packed * (place + 4 * (element // packed)) + element % packed, group)


@functools.cache
def nvidia_c(m: int, n: int) -> Fragments:
    threads = max(2 * m, 32)
    group, place, element = _quads(threads, m * n // threads)
    return Fragments(group + 8 * (element // 2 % 2), 8 * (element // 4) + 2 * place + element % 2)


@functools.cache
def amd_operands(size: int, k: int, bits: int) -> tuple[Fragments, Fragments, Fragments]:
    """A, B and C of a square MFMA. A lane has one row of A, or one column of B and C."""
    lane, element = np.indices((64, size * k // 64))
    depth = lane // size * element.shape[1] + element
    a, b = Fragments(lane % size, depth), Fragments(depth, lane % size)
    lane, element = np.indices((64, size * size // 64))
    if bits == 64:
        return a, b, Fragments(4 * element + lane // size, lane % size)
    return a, b, Fragments(4 * (64 // size * (element // 4) + lane // size) + element % 4, lane % size)


def multiply(a: Any, b: Any, c: Any, dtype: str, tf32: bool) -> Any:
    """a @ b + c as `dtype`; c may be None. Products are exact, and are summed in at least the accumulator's width."""
    if tf32:
        a, b = (arithmetic.to_tf32(each) if each.dtype == np.float32 else each for each in (a, b))
    if dtypes.is_float(dtype):
        working = arithmetic.working_type(dtype)
        product = a.astype(working) @ b.astype(working)
    elif max(a.dtype.itemsize, b.dtype.itemsize) == 1:
        working, product = "int64", (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    else:
        working, product = "int64", a.astype(np.int64) @ b.astype(np.int64)
    return arithmetic.caster(working, dtype)(product if c is None else product + c.astype(working))


def product_taint(a: Any, b: Any, c: Any, shape: tuple[int, ...]) -> Any:
    """An undefined element of A spoils its row of the result, and one of B its column."""
    rows = None if a is None else a.max(axis=-1, keepdims=True)
    taint = worst(worst(rows, None if b is None else b.max(axis=-2, keepdims=True)), c)
    return None if taint is None else np.broadcast_to(taint, shape)


def operand_registers(compiler: Compiler, region: ir.Region, fragments: Fragments, action: str) -> Place:
    place = compiler.place(region, action)
    if place.length != fragments.length:
        message = f"the {action} takes {fragments.length} elements of {place.name} from each thread, not {place.length}"
        raise place.site.error(SimulationError, message)
    return place


def gather(fragments: Fragments, values: Any, taint: Any) -> tuple[Any, Any]:
    return fragments.gather(values), None if taint is None else fragments.gather(taint)


@handles(ops.MMA, ops.MFMA)
def _warp_product(compiler: Compiler, call: ir.Call) -> Action:
    m, n, k = (int(size) for size in ir.attrs(call)["shape"])
    a_bits, b_bits, c_bits = (dtypes.bits(ir.dtype_of(region)) for region in call.args)
    nvidia = ir.op_of(call) is ops.MMA
    tables = (nvidia_a(m, k, a_bits), nvidia_b(k, b_bits), nvidia_c(m, n)) if nvidia else amd_operands(m, k, c_bits)
    action = "MMA" if nvidia else "MFMA"
    places = [operand_registers(compiler, *each, action) for each in zip(call.args, tables, strict=True)]
    result, table = places[2], tables[2]

    def product(lanes: Lanes) -> None:
        require_whole(lanes, table.lanes, result.site)
        operands = [gather(each, *place.read(lanes)) for place, each in zip(places, tables, strict=True)]
        (a, a_taint), (b, b_taint), (c, c_taint) = operands
        taint = product_taint(a_taint, b_taint, c_taint, c.shape)
        values = table.scatter(multiply(a, b, c, result.dtype, tf32=nvidia))
        result.write(lanes, values, None if taint is None else table.scatter(taint))

    return product
