"""Blackwell's tensor memory: its tiles, the GEMMs that accumulate there, their scales and their arrivals."""

from __future__ import annotations

import math
from typing import Any

from .... import ir
from ... import dtypes
from ...control.loops import parallel
from ...program.builder import in_kernel
from ...program.diagnostics import reject
from ...values.buffers import Buffer, Region, region_of, shape_text
from ...values.scalars import constant, convert, index, static_int
from ..allocation import scratch
from ..asynchrony import barrier_of
from ..copies import tile_operation
from ..gemm import GemmWarpPolicy, emit_gemm, gemm
from ..warps import bare, sync_threads

_CHUNK = 128  # The words of scales that one instruction copies.


def alloc_tmem(shape: Any, dtype: Any) -> Buffer:
    """A tile in tensor memory, which GEMMs accumulate in and `T.copy` reads and writes."""
    made = scratch(in_kernel("T.alloc_tmem").hint("tmem"), shape, dtype, "tmem")
    if made.ndim < 2 or made.shape[-2] % 64:
        raise reject(
            f"a tile in tensor memory needs a multiple of 64 rows, but this has the shape {shape_text(made.shape)}",
            "make the last axis but one 64, 128 or 256 long",
        )
    if dtypes.dtype(dtype).lanes > 1 or made.dtype == "bool" or made.dtype.bits not in (8, 16, 32):
        raise reject(f"tensor memory holds numbers of 8, 16 or 32 bits, not {made.dtype}")
    return made


def deallocate_tmem(tmem: Any) -> None:
    """Accepted and not needed: a block frees its tensor memory when it ends."""
    _in("tmem", tmem, "the operand of T.deallocate_tmem")


def _in(space: str, operand: Any, what: str) -> Region:
    region = region_of(operand, what)
    if region.buffer.space != space:
        message = f"{what}, `{region.buffer.name}`, is in {region.buffer.space} memory"
        raise reject(message, f"allocate it with T.alloc_{space}")
    return region


def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """One arrival, in this block or in both of its pair, once the GEMMs that these threads started have finished."""
    barrier = barrier_of(mbar, "a GEMM into tensor memory")
    tile_operation("T.tcgen05_mma_arrive").emit(ir.ops.TMEM_COMMIT.stmt(barrier, pair=bool(arrive_2cta)))


def tcgen05_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    *,
    mbar: Any = None,
    use_2cta: bool = False,
    annotations: Any = None,
) -> None:
    """Start adding `A @ B` to `C` in tensor memory. `mbar` gets one arrival when that has finished."""
    if region_of(C, "operand C of T.gemm").buffer.space == "fragment" and mbar is None and not use_2cta:
        gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum)
        return
    _in("tmem", C, "the result of T.tcgen05_gemm")
    emit_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, asynchronous=True, pair=bool(use_2cta))
    if mbar is not None:
        tcgen05_mma_arrive(mbar, use_2cta)


def _scaled(A: Any, B: Any, C: Any, scales: Any, flags: Any, k_start: Any, covered: Any, **options: Any) -> None:
    """`flags` are the two transpositions and whether to clear."""
    _in("tmem", C, "the result of a GEMM with scales")
    tiles = [_in("tmem", each, "a tile of scales").place() for each in scales]
    granularity = [static_int(each, "the granularity of scales", 1) for each in covered]
    start = convert(index(k_start, "k_start"), "int32").expr
    emit_gemm(A, B, C, flags[0], flags[1], 0, flags[2], scales=[*tiles, start], granularity=granularity, **options)


def tcgen05_gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA_tmem: Any,
    SFB_tmem: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: Any = False,
    wg_wait: int = 0,
    mbar: Any = None,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
) -> None:
    """`T.tcgen05_gemm`, with a scale for each run of so many elements along K. This tile's K starts at `k_start`."""
    flags, covered = (transpose_A, transpose_B, clear_accum), (sf_a_granularity_k, sf_b_granularity_k)
    _scaled(A, B, C, (SFA_tmem, SFB_tmem), flags, k_start, covered, asynchronous=True, pair=bool(use_2cta))
    if mbar is not None:
        tcgen05_mma_arrive(mbar, use_2cta)


def gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA: Any,
    SFB: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    mbar: Any = None,
    use_2cta: bool = False,
    sf_layout: str | None = None,
    annotations: Any = None,
) -> None:
    """`T.tcgen05_gemm_blockscaled`, and a wait for it."""
    if use_2cta or sf_layout is not None:
        raise reject("T.gemm_blockscaled takes neither use_2cta nor sf_layout", "use T.tcgen05_gemm_blockscaled")
    flags, covered = (transpose_A, transpose_B, clear_accum), (sf_a_granularity_k, sf_b_granularity_k)
    _scaled(A, B, C, (SFA, SFB), flags, k_start, covered)
    if mbar is not None:
        tcgen05_mma_arrive(mbar)


def _scale_words(operand: Any, what: str) -> tuple[Region, int]:
    region = _in("shared", operand, f"the source of {what}")
    words = constant(region.extents[-1]) or 0
    if not words or words % _CHUNK or constant(math.prod(region.extents)) != words or region.dtype.bits != 32:
        raise reject(
            f"{what} takes one row of a multiple of {_CHUNK} words of 32 bits, but got {operand} of {region.dtype}",
            "pack four scales in each T.uint32, and slice one stage, as in scales[stage, :]",
        )
    return region, words


def tcgen05_sf_warp_transpose(smem_src: Any) -> None:
    """Transpose each 128 words of scales, as 4 rows of 32, into the order that `T.tcgen05_cp_warpx4` reads."""
    region, words = _scale_words(smem_src, "T.tcgen05_sf_warp_transpose")
    tile_operation("T.tcgen05_sf_warp_transpose", region)
    region, shape = region.fixed(), (words // _CHUNK, 32, 4)
    held = scratch(f"{region.buffer.name}_transposed", shape, region.dtype, "fragment")
    with parallel(*shape) as (chunk, row, column):
        held[chunk, row, column] = region.at([chunk * _CHUNK + column * 32 + row])
    sync_threads()
    with parallel(*shape) as (chunk, row, column):
        region.at([chunk * _CHUNK + row * 4 + column]).store(held[chunk, row, column])


def tcgen05_cp_warpx4(smem_src: Any, tmem_dst: Any, tmem_col_offset: Any = 0, *, use_2cta: bool = False) -> None:
    """Start copying transposed scales to tensor memory, where each 128 words take four columns."""
    source, words = _scale_words(smem_src, "T.tcgen05_cp_warpx4")
    target, columns = _in("tmem", tmem_dst, "the destination of T.tcgen05_cp_warpx4"), words // 32
    offset, room = index(tmem_col_offset, "tmem_col_offset"), constant(target.extents[-1]) or 0
    fits = 0 <= (constant(offset) or 0) <= room - columns
    if not fits or target.dtype.bits != 32 or target.buffer.shape[-2] % _CHUNK:
        raise reject(
            f"{words} words of scales do not fit in {tmem_dst} from column {offset}",
            f"give them {columns} columns of a tile of 128 rows and T.uint32",
        )
    starts, extents = [*target.starts[:-1], target.starts[-1] + offset], [*target.extents[:-2], _CHUNK, columns]
    copy = ir.ops.TMEM_SCALES.stmt(source.place(), Region(target.buffer, starts, extents).place(), pair=bool(use_2cta))
    tile_operation("T.tcgen05_cp_warpx4", source).emit(copy)


_NOT_NEEDED = "The compiler fences each access of tensor memory itself."
tcgen05_before_thread_sync = bare("tcgen05_before_thread_sync", ir.ops.TCGEN05_FENCE, _NOT_NEEDED, before=True)
tcgen05_after_thread_sync = bare("tcgen05_after_thread_sync", ir.ops.TCGEN05_FENCE, _NOT_NEEDED)
