"""MMA. Which lane holds which element is taken from "Matrix Fragments" in the PTX ISA, never from the compiler."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ... import ir
from ...ir import dtypes, ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action
from .matrices import Fragments, warp_gemm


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
