"""GEMMs and dot products."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from ... import ir
from ..program.builder import in_kernel
from ..program.diagnostics import describe, reject
from ..values.buffers import Element, Region, element_of, region_of, shape_text
from ..values.scalars import call, constant, logical_not, static_int
from .asynchrony import barrier_of
from .bits import reinterpret
from .copies import tile_operation


class GemmWarpPolicy(enum.IntEnum):
    """How the warps divide the result. It affects speed only."""

    Square = 0
    FullRow = 1
    FullCol = 2


def _matrix(operand: Any, role: str, spaces: tuple[str, ...], transposed: Any = False) -> tuple[Region, int, int]:
    """An operand with its rows and columns, after any transposition."""
    region = region_of(operand, f"operand {role} of T.gemm")
    if region.buffer.space not in spaces:
        raise reject(
            f"operand {role} of T.gemm, `{region.buffer.name}`, is in {region.buffer.space} memory",
            f"allocate it with {' or '.join(f'T.alloc_{space}' for space in spaces)}, and T.copy the data",
        )
    sizes = [constant(extent) for extent in region.extents]
    if len(sizes) < 2 or None in sizes or any(size != 1 for size in sizes[:-2]) or isinstance(operand, Element):
        raise reject(
            f"operand {role} of T.gemm must be a matrix of constant size in the last two axes, but is {operand}",
            "slice it, as in A[stage, :, :]",
        )
    rows, columns = region.extents[-2:]
    return (region, columns, rows) if transposed else (region, rows, columns)


def emit_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: Any,
    transpose_B: Any,
    policy: Any,
    clear_accum: Any,
    *E: Region,
    scales: Sequence[ir.Expr] = (),
    **options: Any,
) -> None:
    c, rows, columns = _matrix(C, "C", ("fragment",) if E else ("fragment", "tmem"))
    in_tmem = c.buffer.space == "tmem"
    a, m, k = _matrix(A, "A", ("shared", c.buffer.space), transpose_A)
    b, inner, n = _matrix(B, "B", ("shared",) if in_tmem else ("shared", "fragment"), transpose_B)
    k, n = k * (2 if E else 1), n * (2 if options.get("pair") else 1)
    if (k, m, n) != (inner, rows, columns):
        raise reject(
            f"T.gemm cannot multiply `{a.buffer.name}` ({m}x{k}{', transposed' * bool(transpose_A)}) by "
            f"`{b.buffer.name}` ({inner}x{n}{', transposed' * bool(transpose_B)}) "
            f"into `{c.buffer.name}` ({rows}x{columns})",
            "the shapes must be (M, K), (K, N) and (M, N); transpose_A takes (K, M) and transpose_B takes (N, K)"
            + "; with use_2cta each block holds half of B's N" * bool(options.get("pair")),
        )
    kinds = [operand.dtype for operand in (a, b, c)]
    if "bool" in kinds or (not kinds[2].is_float() and (kinds[0].is_float() or kinds[1].is_float())):
        raise reject(f"T.gemm cannot add {kinds[0]} times {kinds[1]} into {kinds[2]}", "accumulate in T.float32")
    if c.buffer is a.buffer or c.buffer is b.buffer:
        raise reject(f"`{c.buffer.name}` is both an operand and the result of T.gemm", "copy it to another fragment")
    if constant(policy) not in (0, 1, 2):
        raise reject(f"policy must be a T.GemmWarpPolicy, but is {describe(policy)}")
    builder = tile_operation("T.gemm", a, b, c, *E)
    options |= {"transpose_a": bool(transpose_A), "transpose_b": bool(transpose_B)}
    operands = a.place(), b.place(), c.place(), logical_not(clear_accum).expr
    if in_tmem:
        builder.emit(ir.ops.TMEM_GEMM.stmt(*operands, *scales, **options))
    else:
        builder.emit(ir.ops.GEMM.stmt(*operands, *(each.place() for each in E), policy=int(policy), **options))


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    mbar: Any = None,
    wg_wait: int = 0,
    annotations: Any = None,
) -> None:
    """Add `A @ B` to `C`, a fragment or a tile in tensor memory, or with `clear_accum` overwrite it."""
    in_tmem, packed = region_of(C, "operand C of T.gemm").buffer.space == "tmem", static_int(k_pack, "k_pack", 1)
    if mbar is not None and not in_tmem:
        raise reject("`mbar` of T.gemm is for a result in Blackwell's tensor memory", "leave it out")
    hints: dict[str, Any] = {"k_pack": packed} if packed > 1 and not in_tmem else {}
    emit_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, **hints)
    if mbar is not None:
        in_kernel("T.gemm").emit(ir.ops.TMEM_COMMIT.stmt(barrier_of(mbar, "T.gemm")))


def wgmma_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    annotations: Any = None,
) -> None:
    """Start a GEMM that may finish as late as `T.wait_wgmma`."""
    _matrix(C, "C", ("fragment",))
    emit_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, asynchronous=True)


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Any = None,
) -> None:
    """A GEMM whose left operand keeps two of every four elements (one of two, if they have 32 bits).

    Each group has four bits of `E`, the first group lowest: two bits for the place of each element that was kept.
    """
    a, m, kept = _matrix(A_sparse, "A", ("shared", "fragment"), transpose_A)
    e, rows, words = _matrix(E, "E", ("shared", "fragment"), transpose_E)
    group, per_word = 2 if a.dtype.bits == 32 else 4, e.dtype.bits // 4
    if not e.dtype.is_integer() or rows != m or words * per_word * group != 2 * kept:
        raise reject(
            f"the metadata of a {m}x{kept} sparse operand of {a.dtype} is "
            f"{shape_text([m, 2 * kept // group])} groups of four bits, but E is {rows}x{words} of {e.dtype}"
        )
    emit_gemm(A_sparse, B, C, transpose_A, transpose_B, policy, clear_accum, e, transpose_metadata=bool(transpose_E))


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Add to the int32 `C` the dot product of the four int8 elements that start at `A` and at `B`."""
    in_kernel("T.dp4a")
    total = element_of(C, "the result of T.dp4a")
    words = []
    for operand in (A, B):
        region = region_of(operand, "an operand of T.dp4a")
        if region.dtype != "int8" or total.held != "int32":
            raise reject(f"T.dp4a adds int8 products into int32, not {region.dtype} into {total.held}")
        words.append(reinterpret(region.run(4), "int32"))
    total.store(call(ir.ops.MATH["dp4a"], *words, total, dtype="int32"))
