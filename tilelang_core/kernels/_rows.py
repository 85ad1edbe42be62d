"""Kernels that are bound by memory and work on elements or rows."""

import torch

import tilelang_core as tilelang
import tilelang_core.language as T

from ._long_rows import LOG2_E, streamed_softmax
from ._odd_rows import staged_softmax


@tilelang.jit(out_idx=-1)
def add(
    M: int, N: int, dtype: str = "bfloat16", block_M: int = 4, block_N: int = 512, threads: int = 128
) -> T.PrimFunc:
    """C = A + B."""

    @T.prim_func
    def add(A: T.Tensor((M, N), dtype), B: T.Tensor((M, N), dtype), C: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            for i, j in T.Parallel(block_M, block_N):
                row = by * block_M + i
                column = bx * block_N + j
                C[row, column] = A[row, column] + B[row, column]

    return add


@tilelang.jit(out_idx=-1, pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def softmax(
    M: int,
    N: int,
    dtype: str = "bfloat16",
    block_M: int | None = None,
    threads: int | None = None,
    block_bytes: int = 224 * 1024,
) -> T.PrimFunc:
    """The softmax of each row. A row stays in registers, so it is read once; by default a thread holds about 32 values.

    Unless `block_M` is given, longer rows are streamed, and keep up to `block_bytes` in shared memory. Short odd rows
    are staged there, if `threads` is not given either.
    """
    longest = 16384 if N % 8 == 0 else 8192
    if block_M is None and longest < N:
        return streamed_softmax(M, N, dtype, threads, block_bytes)
    if block_M is None and threads is None and N % 2 and N * getattr(torch, dtype).itemsize < 4096:
        return staged_softmax(M, N, dtype)
    rounded = 1 << (N.bit_length() - 1)
    threads = threads or min(max(rounded // 32, 128), 512)
    block_M = block_M or max(threads * 16 // rounded, 1)

    @T.prim_func
    def softmax(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            x = T.alloc_fragment((block_M, N), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.copy(X[bx * block_M, 0], x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] = T.exp2((x[i, j] - peak[i]) * LOG2_E)
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] *= 1.0 / total[i]
            T.copy(x, Y[bx * block_M, 0])

    return softmax


@tilelang.jit(out_idx=-1)
def rms_norm(
    M: int, N: int, dtype: str = "bfloat16", epsilon: float = 1e-6, block_M: int = 1, threads: int = 256
) -> T.PrimFunc:
    """Each row divided by its root mean square, times the weights W."""

    @T.prim_func
    def rms_norm(X: T.Tensor((M, N), dtype), W: T.Tensor((N,), dtype), Y: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            x = T.alloc_fragment((block_M, N), "float32")
            squares = T.alloc_fragment((block_M, N), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.copy(X[bx * block_M, 0], x)
            for i, j in T.Parallel(block_M, N):
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, total, dim=1)
            for i in T.Parallel(block_M):
                total[i] = T.rsqrt(total[i] / N + epsilon)
            for i, j in T.Parallel(block_M, N):
                x[i, j] *= total[i] * W[j]
            T.copy(x, Y[bx * block_M, 0])

    return rms_norm


@tilelang.jit(out_idx=-1)
def cumsum(
    M: int, N: int, dtype: str = "float32", block_M: int = 4, block_N: int = 512, threads: int = 128
) -> T.PrimFunc:
    """The inclusive sums along each row, a tile at a time, with a carry from tile to tile."""

    @T.prim_func
    def cumsum(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            tile = T.alloc_shared((block_M, block_N), "float32")
            carry = T.alloc_fragment((block_M,), "float32")

            T.clear(carry)
            for k in T.serial(T.ceildiv(N, block_N)):
                T.copy(X[bx * block_M, k * block_N], tile)
                T.cumsum(tile, dim=1)
                for i, j in T.Parallel(block_M, block_N):
                    Y[bx * block_M + i, k * block_N + j] = tile[i, j] + carry[i]
                for i in T.Parallel(block_M):
                    carry[i] += tile[i, block_N - 1]

    return cumsum


@tilelang.jit(out_idx=[-2, -1])
def topk_routing(tokens: int, experts: int, k: int, block_M: int = 16, threads: int = 128) -> T.PrimFunc:
    """For each token, its `k` best experts and their softmax weights, best first. A tie goes to the lower number."""

    @T.prim_func
    def topk_routing(
        Logits: T.Tensor((tokens, experts), "float32"),
        Weights: T.Tensor((tokens, k), "float32"),
        Chosen: T.Tensor((tokens, k), "int32"),
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, block_M), threads=threads) as bx:
            logits = T.alloc_fragment((block_M, experts), "float32")
            powers = T.alloc_fragment((block_M, experts), "float32")
            candidates = T.alloc_fragment((block_M, experts), "int32")
            peak = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")
            best = T.alloc_fragment((block_M,), "float32")
            winner = T.alloc_fragment((block_M,), "int32")

            T.copy(Logits[bx * block_M, 0], logits)
            T.reduce_max(logits, peak, dim=1)
            for i, j in T.Parallel(block_M, experts):
                powers[i, j] = T.exp(logits[i, j] - peak[i])
            T.reduce_sum(powers, total, dim=1)

            for place in T.serial(k):
                T.reduce_max(logits, best, dim=1)
                for i, j in T.Parallel(block_M, experts):
                    candidates[i, j] = T.if_then_else(logits[i, j] == best[i], j, experts)
                T.reduce_min(candidates, winner, dim=1)
                for i, j in T.Parallel(block_M, experts):
                    logits[i, j] = T.if_then_else(j == winner[i], -T.infinity("float32"), logits[i, j])
                for i in T.Parallel(block_M):
                    Weights[bx * block_M + i, place] = T.exp(best[i] - peak[i]) / total[i]
                    Chosen[bx * block_M + i, place] = winner[i]

    return topk_routing
