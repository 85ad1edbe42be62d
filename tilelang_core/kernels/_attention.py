"""Attention with an online softmax. Scores stay unscaled, so that scaling and exponent cost one multiply-add."""

import math
from typing import Any

import tilelang_core as tilelang
import tilelang_core.language as T

LOG2_E = math.log2(math.e)
FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
BY_ROWS = T.GemmWarpPolicy.FullRow
BY_COLUMNS = T.GemmWarpPolicy.FullCol


@T.macro
def _online_softmax(scores: Any, peak: Any, total: Any, acc: Any, scale: float) -> None:
    """Turn a tile of scores into powers of two below the running peak, and bring `total` and `acc` to that peak."""
    rows, columns = scores.shape
    shrink = T.alloc_fragment((rows,), "float32")
    tile_total = T.alloc_fragment((rows,), "float32")

    T.copy(peak, shrink)
    T.reduce_max(scores, peak, dim=1, clear=False)
    for i in T.Parallel(rows):
        shrink[i] = T.exp2(shrink[i] * scale - peak[i] * scale)
    for i, j in T.Parallel(rows, columns):
        scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
    T.reduce_sum(scores, tile_total, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * shrink[i] + tile_total[i]
    for i, j in T.Parallel(rows, acc.shape[1]):
        acc[i, j] *= shrink[i]


@tilelang.jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def attention(
    batch: int,
    heads: int,
    length: int,
    dim: int,
    causal: bool = False,
    dtype: str = "bfloat16",
    block_M: int = 128,
    block_N: int = 128,
    stages: int = 2,
    threads: int = 256,
) -> T.PrimFunc:
    """softmax(Q @ K.T / sqrt(dim)) @ V, and each row's log-sum-exp, which the backward pass needs."""
    shape = (batch, heads, length, dim)
    scale = LOG2_E / math.sqrt(dim)
    tiles = tilelang.cdiv(length, block_M)

    @T.prim_func
    def attention(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
        LogSumExp: T.Tensor(shape[:3], "float32"),
    ) -> None:
        with T.Kernel(tiles, heads, batch, threads=threads) as (bx, h, b):
            Q_shared = T.alloc_shared((block_M, dim), dtype)
            K_shared = T.alloc_shared((block_N, dim), dtype)
            V_shared = T.alloc_shared((block_N, dim), dtype)
            Out_shared = T.alloc_shared((block_M, dim), dtype)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            # Causal tiles grow longer down the matrix. The longest start first, so the short ones fill the last wave.
            first = (tiles - 1 - bx if causal else bx) * block_M
            keys = T.min(first + block_M, length) if causal else length
            T.copy(Q[b, h, first, 0], Q_shared)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))

            for k in T.Pipelined(T.ceildiv(keys, block_N), num_stages=stages):
                T.copy(K[b, h, k * block_N, 0], K_shared)
                T.gemm(Q_shared, K_shared, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                if causal or length % block_N:
                    for i, j in T.Parallel(block_M, block_N):
                        visible = k * block_N + j <= (first + i if causal else length - 1)
                        scores[i, j] = T.if_then_else(visible, scores[i, j], -T.infinity("float32"))
                _online_softmax(scores, peak, total, acc, scale)
                T.copy(scores, weights)
                T.copy(V[b, h, k * block_N, 0], V_shared)
                T.gemm(weights, V_shared, acc, policy=BY_ROWS)

            for i, j in T.Parallel(block_M, dim):
                acc[i, j] /= total[i]
            T.copy(acc, Out_shared)
            T.copy(Out_shared, Out[b, h, first, 0])
            for i in T.Parallel(block_M):
                LogSumExp[b, h, first + i] = (T.log2(total[i]) + peak[i] * scale) / LOG2_E

    return attention


@tilelang.jit(out_idx=[-3, -2, -1], pass_configs=FAST_MATH)
def attention_backward(
    batch: int,
    heads: int,
    length: int,
    dim: int,
    causal: bool = False,
    dtype: str = "bfloat16",
    block_M: int = 64,
    block_N: int = 128,
    stages: int = 2,
    threads: int = 256,
) -> T.PrimFunc:
    """The gradients of `attention` for Q, K and V, from its inputs, its outputs and the gradient of Out.

    A block owns `block_N` keys and walks over the queries, so its scores and its part of dQ are transposed. Every
    block adds to dQ, which is therefore summed in float32 between a launch that clears it and one that rounds it.
    """
    shape = (batch, heads, length, dim)
    scale = 1 / math.sqrt(dim)

    @T.prim_func
    def attention_backward(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
        LogSumExp: T.Tensor(shape[:3], "float32"),
        dOut: T.Tensor(shape, dtype),
        dQ: T.Tensor(shape, dtype),
        dK: T.Tensor(shape, dtype),
        dV: T.Tensor(shape, dtype),
    ) -> None:
        Delta = T.alloc_global(shape[:3], "float32")
        Exponent = T.alloc_global(shape[:3], "float32")
        dQ_sum = T.alloc_global(shape, "float32")

        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=threads) as (bx, h, b):
            products = T.alloc_fragment((block_M, dim), "float32")
            sums = T.alloc_fragment((block_M,), "float32")
            for i, j in T.Parallel(block_M, dim):
                row = bx * block_M + i
                products[i, j] = T.cast(Out[b, h, row, j], "float32") * dOut[b, h, row, j]
                dQ_sum[b, h, row, j] = 0.0
            T.reduce_sum(products, sums, dim=1)
            T.copy(sums, Delta[b, h, bx * block_M])
            for i in T.Parallel(block_M):
                Exponent[b, h, bx * block_M + i] = LogSumExp[b, h, bx * block_M + i] * LOG2_E

        with T.Kernel(T.ceildiv(length, block_N), heads, batch, threads=threads) as (bx, h, b):
            K_shared = T.alloc_shared((block_N, dim), dtype)
            V_shared = T.alloc_shared((block_N, dim), dtype)
            Q_shared = T.alloc_shared((block_M, dim), dtype)
            dOut_shared = T.alloc_shared((block_M, dim), dtype)
            dscores_shared = T.alloc_shared((block_N, block_M), dtype)
            exponent = T.alloc_shared((block_M,), "float32")
            delta = T.alloc_shared((block_M,), "float32")
            scores = T.alloc_fragment((block_N, block_M), "float32")
            dweights = T.alloc_fragment((block_N, block_M), "float32")
            weights = T.alloc_fragment((block_N, block_M), dtype)
            dscores = T.alloc_fragment((block_N, block_M), dtype)
            dq = T.alloc_fragment((dim, block_M), "float32")
            dk = T.alloc_fragment((block_N, dim), "float32")
            dv = T.alloc_fragment((block_N, dim), "float32")

            T.copy(K[b, h, bx * block_N, 0], K_shared)
            T.copy(V[b, h, bx * block_N, 0], V_shared)
            T.clear(dk)
            T.clear(dv)

            for q in T.Pipelined(
                bx * block_N // block_M if causal else 0, T.ceildiv(length, block_M), num_stages=stages
            ):
                T.copy(Q[b, h, q * block_M, 0], Q_shared)
                T.copy(dOut[b, h, q * block_M, 0], dOut_shared)
                T.copy(Exponent[b, h, q * block_M], exponent)
                T.copy(Delta[b, h, q * block_M], delta)

                T.gemm(K_shared, Q_shared, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                T.gemm(V_shared, dOut_shared, dweights, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                for j, i in T.Parallel(block_N, block_M):
                    scores[j, i] = T.exp2(scores[j, i] * (scale * LOG2_E) - exponent[i])
                if causal or length % block_N:
                    for j, i in T.Parallel(block_N, block_M):
                        visible = bx * block_N + j <= (q * block_M + i if causal else length - 1)
                        scores[j, i] = T.if_then_else(visible, scores[j, i], 0.0)
                for j, i in T.Parallel(block_N, block_M):
                    dscores[j, i] = scores[j, i] * (dweights[j, i] - delta[i])
                T.copy(scores, weights)

                T.gemm(weights, dOut_shared, dv, policy=BY_ROWS)
                T.gemm(dscores, Q_shared, dk, policy=BY_ROWS)
                T.copy(dscores, dscores_shared)
                T.gemm(K_shared, dscores_shared, dq, transpose_A=True, clear_accum=True)
                for j, i in T.Parallel(dim, block_M):
                    T.atomic_add(dQ_sum[b, h, q * block_M + i, j], dq[j, i])

            for j, i in T.Parallel(block_N, dim):
                dk[j, i] *= scale
            T.copy(dk, dK[b, h, bx * block_N, 0])
            T.copy(dv, dV[b, h, bx * block_N, 0])

        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=threads) as (bx, h, b):
            for i, j in T.Parallel(block_M, dim):
                dQ[b, h, bx * block_M + i, j] = dQ_sum[b, h, bx * block_M + i, j] * scale

    return attention_backward


@tilelang.jit(out_idx=-1, pass_configs=FAST_MATH)
def mla_decode(
    batch: int,
    heads: int,
    length: int,
    dim: int = 512,
    rope_dim: int = 64,
    dtype: str = "bfloat16",
    block_H: int = 64,
    block_N: int = 64,
    stages: int = 2,
    threads: int = 256,
) -> T.PrimFunc:
    """One decoding step of multi-head latent attention: all heads share one cache, which is both keys and values.

    The output tile is too wide for one warp group's registers, so the warps split columns and share the weights.
    """
    scale = LOG2_E / math.sqrt(dim + rope_dim)

    @T.prim_func
    def mla_decode(
        Q: T.Tensor((batch, heads, dim), dtype),
        Q_rope: T.Tensor((batch, heads, rope_dim), dtype),
        Cache: T.Tensor((batch, length, dim), dtype),
        K_rope: T.Tensor((batch, length, rope_dim), dtype),
        Out: T.Tensor((batch, heads, dim), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(heads, block_H), batch, threads=threads) as (bx, b):
            Q_shared = T.alloc_shared((block_H, dim), dtype)
            Q_rope_shared = T.alloc_shared((block_H, rope_dim), dtype)
            cache = T.alloc_shared((block_N, dim), dtype)
            K_rope_shared = T.alloc_shared((block_N, rope_dim), dtype)
            weights = T.alloc_shared((block_H, block_N), dtype)
            scores = T.alloc_fragment((block_H, block_N), "float32")
            acc = T.alloc_fragment((block_H, dim), "float32")
            peak = T.alloc_fragment((block_H,), "float32")
            total = T.alloc_fragment((block_H,), "float32")

            T.copy(Q[b, bx * block_H, 0], Q_shared)
            T.copy(Q_rope[b, bx * block_H, 0], Q_rope_shared)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))

            for k in T.Pipelined(T.ceildiv(length, block_N), num_stages=stages):
                T.copy(Cache[b, k * block_N, 0], cache)
                T.copy(K_rope[b, k * block_N, 0], K_rope_shared)
                T.gemm(Q_shared, cache, scores, transpose_B=True, policy=BY_COLUMNS, clear_accum=True)
                T.gemm(Q_rope_shared, K_rope_shared, scores, transpose_B=True, policy=BY_COLUMNS)
                if length % block_N:
                    for i, j in T.Parallel(block_H, block_N):
                        scores[i, j] = T.if_then_else(k * block_N + j < length, scores[i, j], -T.infinity("float32"))
                _online_softmax(scores, peak, total, acc, scale)
                T.copy(scores, weights)
                T.gemm(weights, cache, acc, policy=BY_COLUMNS)

            for i, j in T.Parallel(block_H, dim):
                acc[i, j] /= total[i]
            T.copy(acc, Q_shared)
            T.copy(Q_shared, Out[b, bx * block_H, 0])

    return mla_decode
