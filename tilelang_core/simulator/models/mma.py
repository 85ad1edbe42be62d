"""MMA. Which lane holds which element is taken from "Matrix Fragments" in the PTX ISA, never from the compiler."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ... import ir
from ...ir import dtypes, ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Lanes
from ..engine.operands import LaneOperand
from .matrices import Fragments, gather, gemm_taint, multiply, warp_gemm
from .warps import require_whole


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


@handles(ops.MMA)
def _mma(compiler: Compiler, call: ir.Call) -> Action:
    m, n, k = ir.attrs(call).shape
    a_bits, b_bits, _ = (dtypes.bits(ir.dtype_of(region)) for region in call.args)
    return warp_gemm(compiler, call, (nvidia_a(m, k, a_bits), nvidia_b(k, b_bits), nvidia_c(m, n)), "MMA", tf32=True)


@handles(ops.WARP_FMA)
def _warp_fma(compiler: Compiler, call: ir.Call) -> Action:
    (m, n, _), pitches = ir.attrs(call).shape, ir.attrs(call).pitches
    places = [LaneOperand(compiler, region, "product") for region in call.args]
    group, place, element = _quads(32, m * n // 32)
    tile, across = element // 4, n // 8
    sums = Fragments(
        16 * (tile // across) + group + 8 * (element // 2 % 2), 8 * (tile % across) + 2 * place + element % 2
    )
    group, place, element = _quads(32, m // 4)
    left = Fragments(group + 8 * (element // 2), 2 * place + element % 2)
    group, place, element = _quads(32, n // 4)
    right = Fragments(2 * place + element % 2, group + 8 * (element // 2))
    a_used, b_used = (
        np.arange(table.length) // run * pitch + np.arange(table.length) % run
        for table, run, pitch in zip((left, right), (4, 2), pitches, strict=True)
    )

    def product(lanes: Lanes) -> None:
        require_whole(lanes, sums.lanes, places[2].site)
        (a, a_taint), (b, b_taint), (c, c_taint) = (
            gather(table, *(each if each is None else each[:, used] for each in operand.read(lanes)))
            for operand, table, used in zip(places, (left, right, sums), (a_used, b_used, slice(None)), strict=True)
        )
        taint, values = gemm_taint(a_taint, b_taint, c_taint, c.shape), multiply(a, b, c, "float32", tf32=False)
        places[2].write(lanes, sums.scatter(values), None if taint is None else sums.scatter(taint))

    return product
